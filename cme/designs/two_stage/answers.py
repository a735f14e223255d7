"""What `InstrumentalEffect` and `ProximalEffect` share: their inputs, and the questions that a
two-stage model answers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn, Self

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import check_is_fitted

from cme.actions import Discrete
from cme.checks import size
from cme.checks.bounds import impossible
from cme.checks.control import default_control
from cme.checks.tails import heavy_tail
from cme.data.columns import ColumnLike, Label, numbers, title
from cme.data.given import Given, gather, table_with
from cme.data.log import Log
from cme.data.roles import RoleColumn, check_variables, encoded, refuse_two_roles
from cme.data.subgroups import Subgroups
from cme.data.table import TableLike
from cme.designs.two_stage.dose_support import DoseSupport
from cme.designs.two_stage.missing import completed
from cme.designs.two_stage.model import Intervention, TwoStageModel, Weighted
from cme.errors import Argument, InputError
from cme.estimation.answers import answer
from cme.estimation.counterfactual import Counterfactual
from cme.findings import Finding
from cme.inference.bootstrap import draw_peaks
from cme.inference.scores import effective_size
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.outcome import mean_bounds
from cme.nuisance.question import Question
from cme.nuisance.settings import Settings
from cme.results.diagnostics import Diagnostics
from cme.results.dose_response import DoseResponse
from cme.results.estimate import Estimate, Estimates

FEWEST_SUBGROUP_ROWS = 50  # fewer cannot fill the folds of both stages
STEP = 0.05  # standard deviations of the dose, to either side, over which a slope is taken


class MeanOnly:
    """The `Details` of an estimate by an instrument or proxies: it has none, and says why."""

    def _refuse(self, *_: object) -> NoReturn:
        raise ValueError(
            "An instrument or proxies give a mean alone, and already allow for a hidden cause. For "
            "distributions, weights and sensitivity, use TreatmentEffect."
        )

    weights = property(_refuse)
    distribution = embedding = sensitivity = _refuse

    def minus(self, other: object) -> MeanOnly | None:
        return self if isinstance(other, MeanOnly) else None


class Checked(NamedTuple):
    """A log, its treatment, and the columns of each further role in the order given."""

    log: Log
    treatment: RoleColumn
    roles: list[list[RoleColumn]]

    def part(self, rows: np.ndarray) -> Checked:
        def cut(column: RoleColumn) -> RoleColumn:
            return replace(column, values=column.values[rows])

        roles = [list(map(cut, role)) for role in self.roles]
        return Checked(self.log.part(rows), cut(self.treatment), roles)


def check_roles(
    X: TableLike, given: Given, roles: Mapping[str, TableLike], seed: int, *, compact: bool = False
) -> Checked:
    own = {"y": given.y, "treatment": given.action}
    for role, columns in (own | dict(roles)).items():
        if columns is None:
            raise InputError(Argument(role), " is missing: give its value for each row.")
    own |= {"groups": given.groups, "sample_weight": given.sample_weight}
    table, narrow = table_with(X, own | dict(roles))
    narrow = gather(table, **narrow)
    given = replace(
        given, action=narrow.pop("treatment"), **{n: narrow[n] for n in own if n in narrow}
    )
    treatment, *more = check_variables(given.action, "treatment")
    variables = [check_variables(narrow[role], role) for role in roles]
    action = encoded([treatment]) if treatment.levels is None else treatment.values
    log = Log.check(table, action, given, seed, compact=compact)
    if more or log.y.shape[1] > 1:
        raise InputError(Argument("treatment" if more else "y"), " must be one column here.")
    every = [treatment, *(each for role in variables for each in role)]
    refuse_two_roles(log, title(given.y, "y"), every)
    return Checked(log, treatment, variables)


def log_checks(log: Log, problems: Sequence[Finding], assumption: str) -> Diagnostics:
    """What holds for every answer of a two-stage model. Each answer fills in its own size."""
    return Diagnostics.of(
        [*problems, *log.findings], effective_sample_size=0.0, assumption=assumption
    )


def adjusted_arms(log: Log, cause: RoleColumn, settings: Settings) -> list[Counterfactual]:
    """The outcome under each level of a variable, adjusted for the context alone."""
    assert cause.levels is not None
    space, codes = Discrete.fit(cause.values)
    log = replace(log, action=codes)
    model = Nuisances.fit(log, space, settings)
    arms = answer(model, [Question.of(model, log, code) for code in space.levels])
    named = zip(arms, cause.levels.tolist(), strict=True)
    return [arm.about(f"Where the {cause.name.name} is {level!r}") for arm, level in named]


@dataclass(frozen=True, eq=False)
class Answers:
    """A two-stage model, with the `checks` that hold for all its answers and those that depend on
    the treatment asked about: the `dose_support`, or the `overlap` of each level. Any mean of
    the outcome lies within the `bounds`."""

    model: TwoStageModel
    treatment: RoleColumn
    settings: Settings
    checks: Diagnostics
    bounds: tuple[float, float]
    dose_support: DoseSupport | None = None
    overlap: Sequence[Diagnostics] = ()

    def _estimate(
        self,
        found: Weighted,
        asked: np.ndarray,
        name: str,
        baseline: float | None = None,
        per: float = 1.0,
    ) -> Estimate:
        log, weights = self.model.log, np.abs(found.weights)
        few = size.few_rows(weights) + size.few_groups(log.groups, weights)
        few += size.few_events(log.y[:, 0], weights) + heavy_tail(log.y[:, 0], found.scores)
        change = float(found.scores.mean) * per
        few += impossible(change, self.bounds, is_effect=baseline is not None)
        checks = replace(self.checks, effective_sample_size=effective_size(weights))
        if self.dose_support:
            checks = replace(checks, unsupported_share=self.dose_support.share(asked))
            # A weak instrument reaches no dose, and its own warning says why.
            few += self.dose_support.findings(asked) if checks.reliable else []
        said = {each.message for each in log.findings}
        for arm in [self.overlap[code] for code in asked] if self.overlap else []:
            checks = replace(checks, unsupported_share=arm.unsupported_share)
            few += [each for each in arm.warnings if each.unreliable and each.message not in said]
        checks, aim = checks.with_findings(few), self.settings.greater_is_better
        return Estimate.of(found.scores, checks, name, aim, baseline=baseline, details=MeanOnly())

    def given_to_all(self, values: np.ndarray) -> list[Estimate]:
        """The mean outcome under each dose, or each level's code."""
        found = self.model.under([Intervention(v) for v in self.treatment.encode(values)])
        levels = self.treatment.levels
        names = [f"dose {v:g}" if levels is None else str(levels[v]) for v in values]
        return list(map(self._estimate, found, values[:, None], names))

    def contrast(self, first: float, second: float) -> Estimate:
        values, levels = np.array([first, second]), self.treatment.levels
        one, other = self.model.under([Intervention(v) for v in self.treatment.encode(values)])
        name = " − ".join(f"{v:g}" if levels is None else str(levels[v]) for v in values)
        gap = Weighted(one.scores - other.scores, one.weights - other.weights)
        return self._estimate(gap, values, name, float(other.scores.mean))

    def shifted(self, start: float, end: float, name: str, per: float = 1.0) -> Estimate:
        """The change from adding `start` to everyone's dose to adding `end`, `per` some units."""
        steps = [Intervention(step / self.treatment.scale, shift=True) for step in (end, start)]
        one, other = self.model.under(steps)
        gap = Weighted((one.scores - other.scores) * (1 / per), one.weights - other.weights)
        assert self.dose_support is not None
        return self._estimate(
            gap, self.dose_support.doses + start + end, name, float(other.scores.mean), per
        )

    def slope(self) -> Estimate:
        step = STEP * float(self.treatment.scale[0])
        return self.shifted(-step, step, "average slope", 2 * step)


class DeconfoundedEffect(BaseEstimator):
    """The questions that a fitted `InstrumentalEffect` or `ProximalEffect` answers."""

    control: Label
    _answers: Answers | None
    _effect: Estimate | None

    def _fit_checked(self, checked: Checked, settings: Settings) -> Self:
        """What both estimators do first. Each does its own steps in `_identify`."""
        log, treatment, roles = self._checked = checked
        self._settings, self._treatment = settings, treatment
        self._answers = self._effect = None
        self.treatments_, self.n_features_in_ = treatment.levels, len(log.encoder.columns)
        self.control_, doubts = None, list[Finding]()
        if self.control is not None:
            found = treatment.find([self.control], "control")[0]
            self.control_ = found if treatment.levels is None else treatment.levels.tolist()[found]
        elif treatment.levels is not None:
            found, doubts = default_control(treatment.levels.tolist())
            self.control_ = treatment.levels.tolist()[found]
        self._bounds = mean_bounds(log.y[:, 0], log.seen[:, 0])
        log = completed(log, [treatment, *(each for role in roles for each in role)], settings)
        log = replace(log, findings=(*log.findings, *doubts))
        self._identify(Checked(log, treatment, roles), settings)
        return self

    def _identify(self, checked: Checked, settings: Settings) -> None:
        raise NotImplementedError

    def subgroups(
        self, by: ColumnLike, treatment: Label = None, control: Label = None
    ) -> Estimates:
        """`effect_` within each level of `by`: a column's name, a list of names, or a label for
        each row. Each subgroup is fitted by itself. With `treatment`, it is that level's effect."""
        check_is_fitted(self)
        groups, effects = Subgroups.of(self._checked.log, by), Estimates()
        for code, name in enumerate(groups.names):
            if len(rows := np.flatnonzero(groups.codes == code)) < FEWEST_SUBGROUP_ROWS:
                problem = (
                    f" has {len(rows)} rows of {name!r}, too few to fit. Merge it with another."
                )
                raise InputError(Argument("by"), problem)
            part = self._checked.part(rows)
            for column in part.treatment, *(each for role in part.roles for each in role):
                if len(np.unique(column.values)) < max(2, len(column.scale) + 1):
                    problem = f" lacks one of its values where the label is {name!r}."
                    raise InputError(column.name, problem, " Merge that subgroup with another.")
            own = clone(self)._fit_checked(part, self._settings)
            found = own.effect_ if treatment is None else own.effect(treatment, control)
            effects[name] = replace(found, name=str(name))
        return effects

    def _model(self, needs_doses: bool = False) -> Answers:
        check_is_fitted(self)
        if self._answers is None:
            raise InputError(
                "With a yes/no instrument and treatment, the log shows the effect on compliers "
                "and no one's mean outcome under a dose. Read effect_; the estimator's control "
                "sets its direction."
            )
        if needs_doses and self.treatments_ is not None:
            raise InputError(self._treatment.name, " has levels, not amounts that could shift.")
        return self._answers

    @property
    def effect_(self) -> Estimate:
        """For two levels, the effect of the other against the control. For doses, the average
        slope: what one more unit adds, at the doses that people had."""
        check_is_fitted(self)
        if self._effect is None:
            if self.treatments_ is not None and len(self.treatments_) > 2:
                raise AttributeError("There are several levels. Read effects_, or call effect().")
            self._effect = self._model().slope() if self.treatments_ is None else self.effect()
        return self._effect

    @property
    def effects_(self) -> Estimates:
        """Each level against the control."""
        check_is_fitted(self)
        if self.treatments_ is None:
            raise AttributeError("Doses have no levels. Read effect_, or call dose_response().")
        levels = [level for level in self.treatments_.tolist() if level != self.control_]
        return Estimates({t: self.effect(t) if len(levels) > 1 else self.effect_ for t in levels})

    def effect(self, treatment: Label = None, control: Label = None) -> Estimate:
        """The average effect of one level, or dose, against another."""
        check_is_fitted(self)
        own, control = self._treatment, self.control_ if control is None else control
        if control is None or (treatment is None and not own.is_binary):
            raise InputError("Name the two levels or doses to compare, as treatment= and control=.")
        second = own.find([control], "control")[0]
        first = 1 - second if treatment is None else own.find([treatment], "treatment")[0]
        if first == second:
            raise InputError(f"{treatment!r} is the control. Name another, or another control.")
        if self._answers is None and control == self.control_:
            return self.effect_
        return self._model().contrast(first, second)

    def dose_response(self, doses: ColumnLike) -> DoseResponse:
        """The mean outcome if everyone got each dose, or each level."""
        answers, doses = self._model(), np.atleast_1d(doses)
        if doses.ndim > 1 or not len(doses):
            raise InputError(Argument("doses"), " must be a flat list of at least one dose.")
        values = self._treatment.find(doses, "doses")
        estimates = answers.given_to_all(values)
        peaks = draw_peaks((e.by_row for e in estimates if e.by_row), answers.settings.seed)
        return DoseResponse(values if self.treatments_ is None else doses, estimates, peaks)

    def shift(self, amount: float) -> Estimate:
        """The effect of adding `amount` to everyone's own dose."""
        answers, step = self._model(needs_doses=True), numbers(amount, "amount")
        if step.ndim or not step:
            raise InputError(Argument("amount"), f" must be one number, and not 0: {amount!r}.")
        return answers.shifted(0.0, float(step), f"shift of {float(step):+g}")
