"""From --always, --policy, --policy-probs and --baseline to the evaluator's policies."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias
from unicodedata import category

import numpy as np
import pandas as pd

from cme.actions import Continuous, Discrete
from cme.data.circumstances import allowed_table
from cme.data.columns import label_text, labels, numbers
from evaluation.cli.logs import LoadedLog, by_action, one_or_many
from evaluation.cli.messages import in_flags
from evaluation.cli.options import split
from evaluation.cli.roles import Role
from evaluation.report.answers.policies import NamedPolicy
from evaluation.report.logs import LogColumns
from evaluation.report.parts.shares import followers
from evaluation.report.privacy.disclosure import LoggedValues, is_few, left_out, too_few_rows
from evaluation.report.text.wording import THE_LOG, listed
from evaluation.tables.names import Request, fold
from evaluation.tables.preview import first_rows

MAX_DEFAULT_ACTIONS = 100
DOSE_QUANTILES = np.linspace(0.05, 0.95, 10)

LoggedAction: TypeAlias = pd.Series | pd.DataFrame
"""The action that each row took. It is a frame for doses of several columns."""


class _PercentSignError(ValueError):
    """A dose that is a number, but in another unit than the log's."""


@dataclass(frozen=True, kw_only=True)
class PolicyRequest:
    """The policies that the flags name.

    Attributes:
        always: From --always: actions or doses, each to be given to everyone.
        columns: From --policy: columns that hold an action for each row.
        prefixes: From --policy-probs: the prefixes of columns of probabilities.
        baseline: From --baseline: what the others are compared with, in place of the log.
    """

    always: list[str]
    columns: list[str]
    prefixes: list[str]
    baseline: str | None

    @property
    def is_empty(self) -> bool:
        return not (self.always or self.columns or self.prefixes)

    def check(self, action_type: str) -> None:
        if self.prefixes and action_type == "continuous":
            raise ValueError(
                "--policy-probs needs discrete actions, and these are doses. Use --policy, or pass "
                "--action-type discrete."
            )

    def role(self, action: Role) -> Role:
        """The columns of --policy, which are read as those of the logged action are."""
        names = [name for text in self.columns for name in _column_names(text, action)]
        return replace(action, flag="--policy", names=names)

    def resolve(
        self, log: LoadedLog, action_type: str
    ) -> tuple[dict[str, Any], NamedPolicy | None]:
        """The policies by name, in the forms that an evaluator takes, and the baseline."""
        self.check(action_type)
        action = log.columns.action
        constant = _for_everyone(log, action_type, None if self.is_empty else self.always)
        by_row = {
            text: one_or_many(log.frame[_column_names(text, log.roles.action)])
            for text in self.columns
        }
        _check_policies("--policy", by_row, action, action_type)
        tables = by_action(log.frame, self.prefixes, log.roles.names(), "--policy-probs")
        random = {f"{prefix}*": table for prefix, table in tables.items()}
        _check_policies("--policy-probs", random, action, action_type)

        for name in by_row:
            if name in (THE_LOG, *constant, *random):
                raise ValueError(f"--policy {name!r} has another policy's name. Rename the column.")
        policies = constant | by_row | random
        baseline = None
        if self.baseline is not None:
            baseline = _baseline(self.baseline, policies, log, action_type)
        if action_type == "discrete":
            policies = self._without_rare(policies, baseline, log.columns)
        if baseline and list(policies) == [baseline.name]:
            problem = f"--baseline {self.baseline!r} is the only policy."
            raise ValueError(f"{problem} Name another to compare.")
        return policies, baseline

    def _without_rare(
        self, policies: dict[str, Any], baseline: NamedPolicy | None, log: LogColumns
    ) -> dict[str, Any]:
        """The policies that enough rows followed. A rare one that a flag names is refused."""
        every = policies | ({baseline.name: baseline.policy} if baseline else {})
        sizes = {name: log.informative[followers(log, each)].sum() for name, each in every.items()}
        rare = [name for name in every if is_few(sizes[name])]
        kept = {name: policy for name, policy in policies.items() if name not in rare}
        for name in rare:
            is_named = not self.is_empty or (baseline and name == baseline.name)
            if is_named or not kept:
                raise too_few_rows(f"The policy {name!r}", sizes[name])
        if rare:
            warnings.warn(left_out(f"{len(rare):,} of the {len(policies):,} actions"), stacklevel=2)
        return kept


def where_open(policies: dict[str, Any], log: LogColumns) -> dict[str, Any]:
    """From policies of one action for everyone, those that can be followed: where the action is
    closed, the row gets one of its open actions at random."""
    assert log.allowed is not None
    levels = labels(log.action, "action")[1]
    allowed = pd.DataFrame(allowed_table(log.allowed, levels, len(log.action)), columns=levels)
    at_random = allowed.div(allowed.sum(axis=1), axis=0)
    kept = {}
    for name, action in policies.items():
        if allowed[action].all():
            kept[name] = action
            continue
        probabilities = at_random.copy()
        probabilities.loc[allowed[action]] = 1.0 * (allowed.columns == action)
        kept[f"{name.removeprefix('always ')} if open"] = probabilities
    if list(kept) != list(policies):
        remark = "Where a policy's action was not open, it takes one of the open ones at random."
        warnings.warn(remark, stacklevel=2)
    return kept


def _baseline(text: str, policies: dict[str, Any], log: LoadedLog, action_type: str) -> NamedPolicy:
    """What --baseline names: one of the policies, or else an action, or else a column."""
    action = log.columns.action
    for name in (text, f"{text}*"):
        if name in policies:
            return NamedPolicy(name, policies[name])
    try:
        return NamedPolicy(*_for_everyone(log, action_type, [text]).popitem())
    except _PercentSignError:
        raise
    except ValueError:
        pass  # it may be a column
    try:
        names = _column_names(text, log.roles.action)
        policy = one_or_many(log.read_more(replace(log.roles.action, names=names)))
    except ValueError as error:
        expected = "a dose"
        if action_type != "continuous":
            levels = [repr(label_text(level)) for level in action.unique()]
            expected = f"an action ({listed(levels, most=6)})"
        problem = f"--baseline {text!r} must be {expected} or a column of them."
        raise ValueError(f"{problem} {error}") from None
    _check_policies("--baseline", {text: policy}, action, action_type)
    return NamedPolicy(text, policy)


def _for_everyone(log: LoadedLog, action_type: str, always: Sequence[str] | None) -> dict[str, Any]:
    """Policies of one action for everyone, by name.

    They are those of `always` or, for None, each logged action or a range of the logged doses.
    """
    action = log.columns.action
    if action_type == "continuous":
        if always is None:
            doses = _usual_doses(action)
        else:
            doses = [_parse_dose(text, log) for text in always]
        return {f"always {_dose_text(dose)}": dose for dose in doses}
    space = Discrete.fit(action)[0]
    if always is None and len(space.levels) > MAX_DEFAULT_ACTIONS:
        raise ValueError(
            f"The log has {len(space.levels):,} actions, too many to evaluate each (the limit is "
            f"{MAX_DEFAULT_ACTIONS}). Name some with --always or, if they are amounts, pass "
            "--action-type continuous."
        )
    levels = space.levels if always is None else space.levels[space.codes(always)]
    return {f"always {label_text(level)}": level for level in levels.tolist()}


def _dose_text(dose: Any) -> str:
    return ", ".join(f"{part:z.12g}" for part in np.ravel(dose))


def _parse_dose(text: str, log: LoadedLog) -> Any:
    """A number or, for doses of several columns, an array of them. As in a file, a currency sign
    is dropped and 15% is 0.15."""
    logged = pd.DataFrame(log.columns.action)
    n_columns = logged.shape[1]
    parts = ["".join(c for c in part if category(c) != "Sc").strip() for part in text.split(",")]
    plain = [re.sub(r"\s*%$", "e-2", part) for part in parts]
    values = pd.to_numeric(plain, errors="coerce").astype(float)
    if len(values) != n_columns or not np.isfinite(values).all():
        expected = "a number such as 2.5"
        if n_columns > 1:
            expected = f"{n_columns} numbers separated by commas"
        raise ValueError(f"The actions are doses, so --always takes {expected}, not {text!r}.")
    for part, value, (name, doses) in zip(parts, values, logged.items(), strict=True):
        _check_percent_sign(part, value, doses, str(name), log)
    return values if n_columns > 1 else float(values[0])


def _check_percent_sign(
    text: str, dose: float, logged: pd.Series, name: str, log: LoadedLog
) -> None:
    """Refuse a `dose` whose `text` has or lacks a percent sign by mistake, and so is off by a
    factor of 100 from the doses that are `logged` in the column of that `name`."""
    has_sign, greatest = text.endswith("%"), logged.abs().max()
    if has_sign and greatest > 1 and not _is_in_percent(name, log):
        raise _PercentSignError(
            f"The dose {text} is {dose:g}, but column {name!r} holds plain numbers, some "
            "over 1. Write the dose as the column does, without the percent sign."
        )
    if not has_sign and abs(dose) >= 1 and abs(dose) > greatest and _is_in_percent(name, log):
        raise _PercentSignError(
            f"Column {name!r} holds percentages, so the dose {text} would be {dose:,.0%}. "
            f"Write {text}% or {dose / 100:g}."
        )


def _is_in_percent(name: str, log: LoadedLog) -> bool:
    """Whether the file writes a column's numbers with a percent sign."""
    top = first_rows(log.path, Request([name]), log.options)
    columns = (
        cells
        for title, cells in zip(top.column_names, top.columns, strict=True)
        if fold(title) == fold(name)
    )
    return any(str(cell).rstrip().endswith("%") for cells in columns for cell in cells.to_pylist())


def _usual_doses(action: LoggedAction) -> list[float]:
    """Where a dose-response curve is given by default: at the logged `DOSE_QUANTILES`."""
    if action.ndim > 1:
        raise ValueError("Doses of several columns have no one curve. Name --always or --policy.")
    return list(LoggedValues(numbers(action, "action")).quantiles(DOSE_QUANTILES).tolist())


def _check_policies(
    flag: str, policies: dict[str, Any], action: LoggedAction, action_type: str
) -> None:
    """Refuse policies that the evaluator would refuse: before the fit, and naming their flag."""
    if not policies:
        return
    space = (Continuous.fit(action) if action_type == "continuous" else Discrete.fit(action))[0]
    for name, values in policies.items():
        try:
            space.from_values(values, len(action))
        except ValueError as error:
            raise ValueError(f"{flag} {name.removesuffix('*')!r}: {in_flags(error)}") from None


def _column_names(text: str, action: Role) -> list[str]:
    """The columns that one --policy names: as many as --action does."""
    n_columns = len(action.names)
    names = split(text) if n_columns > 1 else [text]
    if len(names) != n_columns:
        raise ValueError(f"--policy {text!r} must name {n_columns} columns, as --action does.")
    return names
