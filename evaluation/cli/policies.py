"""From --always, --policy and --policy-probs to the policies that the evaluator takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from cme.actions import Continuous, Discrete
from cme.inputs.columns import label_text, numbers
from evaluation.cli.options import split

MAX_DEFAULT_ACTIONS = 100
DOSE_QUANTILES = np.linspace(0.05, 0.95, 10)


def for_everyone(
    action: pd.Series | pd.DataFrame, kind: str, always: Sequence[str] | None
) -> dict[str, Any]:
    """The named actions or, for None, each logged action or a range of the logged doses."""
    if kind == "continuous":
        width = pd.DataFrame(action).shape[1]
        doses = _logged_doses(action) if always is None else [_dose(a, width) for a in always]
        return {f"always {', '.join(f'{d:.12g}' for d in np.ravel(dose))}": dose for dose in doses}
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
            raise ValueError(f"{flag} {name.removesuffix('*')!r}: {error}") from None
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
