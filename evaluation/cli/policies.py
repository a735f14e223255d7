"""From --always, --policy, --policy-probs and --baseline to the evaluator's policies."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cme.actions import Continuous, Discrete
from cme.data.columns import label_text, numbers
from evaluation.cli.messages import in_flags
from evaluation.cli.options import split
from evaluation.report.policies import THE_LOG, NamedPolicy
from evaluation.report.wording import listed

MAX_DEFAULT_ACTIONS = 100
DOSE_QUANTILES = np.linspace(0.05, 0.95, 10)


@dataclass(frozen=True)
class Asked:
    """What the four flags say."""

    always: list[str]
    rules: list[str]
    prefixes: list[str]
    baseline: str | None

    @property
    def nothing(self) -> bool:
        return not (self.always or self.rules or self.prefixes)

    def policies(
        self, frame: pd.DataFrame, actions: list[str], kind: str, others: Sequence[str | None]
    ) -> dict[str, Any]:
        """By name. No prefix matches the `others`, which are columns that have a role."""
        taken = one_or_many(frame, actions)
        fixed = {
            text: one_or_many(frame, policy_columns(text, len(actions))) for text in self.rules
        }
        forms = (
            for_everyone(taken, kind, None if self.nothing else self.always),
            checked("--policy", fixed, taken, kind),
            checked("--policy-probs", probabilities(frame, self.prefixes, others), taken, kind),
        )
        names = [THE_LOG, *(name for form in forms for name in form)]
        if twice := [name for name in self.rules if names.count(name) > 1]:
            raise ValueError(f"--policy {twice[0]!r} has another policy's name. Rename the column.")
        return {name: policy for form in forms for name, policy in form.items()}

    def reference(
        self,
        policies: dict[str, Any],
        actions: list[str],
        kind: str,
        frame: pd.DataFrame,
        load: Callable[[list[str]], pd.DataFrame],
    ) -> NamedPolicy | None:
        """The baseline: one of the policies; or else an action; or else a column, by `load`."""
        text, taken = self.baseline, one_or_many(frame, actions)
        if text is None:
            return None
        found = {name: policies[name] for name in (text, f"{text}*") if name in policies}
        with suppress(ValueError):
            found = found or for_everyone(taken, kind, [text])
        if not found:
            try:
                rule = one_or_many(load([text]), policy_columns(text, len(actions)))
            except ValueError as error:
                known = "a dose" if kind == "continuous" else f"an action ({_some(taken)})"
                raise ValueError(
                    f"--baseline {text!r} must be {known} or a column of them. {error}"
                ) from None
            found = checked("--baseline", {text: rule}, taken, kind)
        baseline = NamedPolicy(*next(iter(found.items())))
        if list(policies) == [baseline.name]:
            raise ValueError(f"--baseline {text!r} is the only policy. Name another to compare.")
        return baseline


def _some(action: pd.Series) -> str:
    return listed([repr(label_text(level)) for level in action.unique()], 6)


def for_everyone(
    action: pd.Series | pd.DataFrame, kind: str, always: Sequence[str] | None
) -> dict[str, Any]:
    """The named actions or, for None, each logged action or a range of the logged doses."""
    if kind == "continuous":
        width = pd.DataFrame(action).shape[1]
        doses = _logged_doses(action) if always is None else [_dose(a, width) for a in always]
        return {f"always {', '.join(f'{d:z.12g}' for d in np.ravel(dose))}": dose for dose in doses}
    space = Discrete.fit(action)[0]
    if always is None and space.n_cells > MAX_DEFAULT_ACTIONS:
        raise ValueError(
            f"The log has {space.n_cells:,} actions, too many to evaluate each (the limit is "
            f"{MAX_DEFAULT_ACTIONS}). Name some with --always or, if they are amounts, pass "
            "--action-type continuous."
        )
    levels = space.levels if always is None else space.levels[space.codes(always)]
    return {f"always {label_text(level)}": level for level in levels.tolist()}


def _dose(text: str, width: int) -> Any:
    values = pd.to_numeric(text.split(","), errors="coerce").astype(float)
    if len(values) != width or not np.isfinite(values).all():
        wanted = "a number such as 2.5" if width == 1 else f"{width} numbers separated by commas"
        raise ValueError(f"The actions are doses, so --always takes {wanted}, not {text!r}.")
    return values if width > 1 else float(values[0])


def _logged_doses(action: pd.Series | pd.DataFrame) -> list[float]:
    if action.ndim > 1:
        raise ValueError("Doses of several columns have no one curve. Name --always or --policy.")
    doses = numbers(action, "action")
    quantiles = np.quantile(doses, DOSE_QUANTILES)
    places = 2 - int(np.floor(np.log10(np.ptp(quantiles) or np.ptp(doses) or 1)))
    return list(np.unique(np.clip(quantiles.round(places), doses.min(), doses.max())).tolist())


def checked(
    flag: str, policies: dict[str, Any], action: pd.Series | pd.DataFrame, kind: str
) -> dict[str, Any]:
    """The policies, if the evaluator will take them. So an error names its flag, before the fit."""
    if not policies:
        return {}
    space = (Continuous.fit(action) if kind == "continuous" else Discrete.fit(action))[0]
    for name, values in policies.items():
        try:
            space.from_values(values, len(action))
        except ValueError as error:
            raise ValueError(f"{flag} {name.removesuffix('*')!r}: {in_flags(error)}") from None
    return policies


def policy_columns(text: str, width: int) -> list[str]:
    """The columns that one --policy names: as many as --action does."""
    names = split(text) if width > 1 else [text]
    if len(names) != width:
        raise ValueError(f"--policy {text!r} must name {width} columns, as --action does.")
    return names


def one_or_many(frame: pd.DataFrame, names: Sequence[str]) -> pd.Series | pd.DataFrame:
    return frame[list(names)] if len(names) > 1 else frame[names[0]]


def probabilities(
    frame: pd.DataFrame, prefixes: Sequence[str], taken: Sequence[str | None]
) -> dict[str, pd.DataFrame]:
    """For each prefix, its columns under the names of their actions.

    A column belongs to the longest prefix that it starts with, unless another flag has `taken` it.
    """
    columns: dict[str, list[str]] = {prefix: [] for prefix in prefixes}
    for name in frame.columns:
        starts = [prefix for prefix in prefixes if name.startswith(prefix)]
        if starts and name not in taken:
            columns[max(starts, key=len)].append(name)
    for prefix, names in columns.items():
        if not names:
            raise ValueError(f"--policy-probs {prefix!r} matches only columns with other roles.")
    return {
        f"{prefix}*": frame[names].set_axis([n[len(prefix) :].strip() for n in names], axis=1)
        for prefix, names in columns.items()
    }
