"""What `InstrumentalEffect` and `ProximalEffect` share: their inputs, and the questions that a
two-stage model answers."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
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
from cme.data.columns import ColumnLike, Label, numbers, title, to_pandas
from cme.data.given import Given, gather, table_with
from cme.data.log import Log
from cme.data.roles import RoleColumn, check_variables, encoded, refuse_two_roles
from cme.data.subgroups import Subgroups
from cme.data.table import TableLike
from cme.designs.two_stage.dose_support import DoseSupport
from cme.designs.two_stage.missing import completed
from cme.designs.two_stage.model import Intervention, TwoStageModel, WeightedScores
from cme.errors import Argument, InputError
from cme.estimation.answers import answer
from cme.estimation.counterfactual import Counterfactual
from cme.findings import Finding
from cme.inference.bootstrap import draw_peaks
from cme.inference.scores import Scores, effective_size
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


class CheckedRoles(NamedTuple):
    """A log, its treatment, and the columns of each further role in the order given."""

    log: Log
    treatment: RoleColumn
    roles: list[list[RoleColumn]]

    @property
    def variables(self) -> list[RoleColumn]:
        """The treatment, and then every role's columns."""
        return [self.treatment, *(column for role in self.roles for column in role)]

    def part(self, rows: np.ndarray) -> CheckedRoles:
        def cut(column: RoleColumn) -> RoleColumn:
            return replace(column, values=column.values[rows])

        roles = [list(map(cut, role)) for role in self.roles]
        return CheckedRoles(self.log.part(rows), cut(self.treatment), roles)


def check_roles(
    X: TableLike, given: Given, roles: Mapping[str, TableLike], seed: int, *, compact: bool = False
) -> CheckedRoles:
    """Checks a fit's arguments. `roles` holds the instrument or the proxies, by argument name."""
    required = {"y": given.y, "treatment": given.action, **roles}
    for role, columns in required.items():
        if columns is None:
            raise InputError(Argument(role), " is missing: give its value for each row.")
    common = {
        "y": given.y,
        "treatment": given.action,
        "groups": given.groups,
        "sample_weight": given.sample_weight,
    }
    table, arguments = table_with(X, common | dict(roles))
    arguments = gather(table, **arguments)
    treatments = arguments.pop("treatment")
    given = replace(given, action=treatments, **{n: arguments[n] for n in common if n in arguments})

    treatment, *more = check_variables(given.action, "treatment")
    variables = [check_variables(arguments[role], role) for role in roles]
    action = encoded([treatment]) if treatment.levels is None else treatment.values
    log = Log.check(table, action, given, seed, compact=compact)
    if more or log.y.shape[1] > 1:
        raise InputError(Argument("treatment" if more else "y"), " must be one column here.")
    checked = CheckedRoles(log, treatment, variables)
    refuse_two_roles(log, title(given.y, "y"), checked.variables)
    return checked


def log_checks(log: Log, problems: Sequence[Finding], assumption: str) -> Diagnostics:
    """The diagnostics that hold for every answer. Each answer fills in its own sample size."""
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
class TwoStageAnswers:
    """Turns a two-stage model's scores into checked estimates.

    Attributes:
        checks: The diagnostics that hold for every answer.
        bounds: The range of any mean of the outcome.
        dose_support: For doses, which of them the log can speak for.
        overlap: For levels with proxies, each level's own diagnostics.
    """

    model: TwoStageModel
    treatment: RoleColumn
    settings: Settings
    checks: Diagnostics
    bounds: tuple[float, float]
    dose_support: DoseSupport | None = None
    overlap: Sequence[Diagnostics] = ()

    def _estimate(
        self,
        found: WeightedScores,
        asked: np.ndarray,
        name: str,
        *,
        baseline: Scores | None = None,
        per: float = 1.0,
    ) -> Estimate:
        """The estimate, checked at the doses or level codes that were `asked` about.

        An effect has a `baseline`. A slope is a change divided by `per` units of the dose.
        """
        log = self.model.log
        y, weights = log.y[:, 0], np.abs(found.weights)
        change = float(found.scores.mean) * per
        findings = [
            *size.few_rows(weights),
            *size.few_groups(log.groups, weights),
            *size.few_events(y, weights),
            *heavy_tail(y, found.scores),
            *impossible(change, self.bounds, is_effect=baseline is not None),
        ]
        checks = replace(self.checks, effective_sample_size=effective_size(weights))
        if self.dose_support:
            checks = replace(checks, unsupported_share=self.dose_support.share(asked))
            if checks.reliable:  # a weak instrument supports no dose, and its own warning says why
                findings += self.dose_support.findings(asked)
        if self.overlap:
            said = {each.message for each in log.findings}
            arms = [self.overlap[code] for code in asked]
            checks = replace(checks, unsupported_share=max(arm.unsupported_share for arm in arms))
            for arm in arms:
                findings += [w for w in arm.warnings if w.unreliable and w.message not in said]
        estimate = Estimate.of(
            found.scores,
            checks.with_findings(findings),
            name,
            self.settings.greater_is_better,
            details=MeanOnly(),
        )
        return estimate if baseline is None else estimate.measured_from(baseline)

    def given_to_all(self, values: np.ndarray) -> list[Estimate]:
        """The mean outcome under each dose, or each level's code."""
        found = self.model.under([Intervention(v) for v in self.treatment.encode(values)])
        levels = self.treatment.levels
        names = [f"dose {v:g}" if levels is None else str(levels[v]) for v in values]
        return list(map(self._estimate, found, values[:, None], names))

    def contrast(self, first: float, second: float) -> Estimate:
        """The mean outcome under the `first` dose or level code, less that under the `second`."""
        values = np.array([first, second])
        levels = self.treatment.levels
        one, other = self.model.under([Intervention(v) for v in self.treatment.encode(values)])
        name = " − ".join(f"{v:g}" if levels is None else str(levels[v]) for v in values)
        gap = WeightedScores(one.scores - other.scores, one.weights - other.weights)
        return self._estimate(gap, values, name, baseline=other.scores)

    def shifted(self, start: float, end: float, name: str, per: float = 1.0) -> Estimate:
        """The change from adding `start` to everyone's dose to adding `end`, `per` some units."""
        steps = [Intervention(step / self.treatment.scale, shift=True) for step in (end, start)]
        one, other = self.model.under(steps)
        gap = WeightedScores((one.scores - other.scores) * (1 / per), one.weights - other.weights)
        assert self.dose_support is not None
        asked = self.dose_support.doses + start + end
        return self._estimate(gap, asked, name, baseline=other.scores, per=per)

    def slope(self) -> Estimate:
        """The average derivative in the dose, by a central difference."""
        step = STEP * float(self.treatment.scale[0])
        return self.shifted(-step, step, "average slope", per=2 * step)


class DeconfoundedEffect(BaseEstimator):
    """The questions that a fitted `InstrumentalEffect` or `ProximalEffect` answers."""

    control: Label
    _answers: TwoStageAnswers | None
    _effect: Estimate | None

    def _fit_checked(self, checked: CheckedRoles, settings: Settings) -> Self:
        """Settles the control and fills in missing outcomes. `_identify` then fits the design."""
        log, treatment, roles = self._checked = checked
        self._settings, self._treatment = settings, treatment
        self._answers = self._effect = None
        self.treatments_ = treatment.levels
        self.n_features_in_ = len(log.encoder.columns)
        self.control_, warnings = None, list[Finding]()
        if self.control is not None:
            code = treatment.find([self.control], "control")[0]
            self.control_ = code if treatment.levels is None else treatment.levels.tolist()[code]
        elif treatment.levels is not None:
            code, warnings = default_control(treatment.levels.tolist())
            self.control_ = treatment.levels.tolist()[code]
        self._bounds = mean_bounds(log.y[:, 0], log.seen[:, 0])
        log = completed(log, checked.variables, settings)
        log = replace(log, findings=(*log.findings, *warnings))
        self._identify(CheckedRoles(log, treatment, roles), settings)
        return self

    def _identify(self, checked: CheckedRoles, settings: Settings) -> None:
        raise NotImplementedError

    def subgroups(
        self,
        by: ColumnLike,
        treatment: Label = None,
        control: Label = None,
        *,
        only: Container[Label] | None = None,
    ) -> Estimates:
        """`effect_` within each level of `by`: a column's name, a list of names, or a label for
        each row. Each subgroup is fitted by itself. With `treatment`, it is that level's effect.
        `only` lists the subgroups that are wanted, if not all are."""
        check_is_fitted(self)
        groups = Subgroups.of(self._checked.log, by)
        effects = Estimates()
        for code, name in enumerate(groups.names):
            if only is not None and name not in only:
                continue
            if len(rows := np.flatnonzero(groups.codes == code)) < FEWEST_SUBGROUP_ROWS:
                problem = (
                    f" has {len(rows)} rows of {name!r}, too few to fit. Merge it with another."
                )
                raise InputError(Argument("by"), problem)
            part = self._checked.part(rows)
            for column in part.variables:
                if len(np.unique(column.values)) < max(2, len(column.scale) + 1):
                    problem = f" lacks one of its values where the label is {name!r}."
                    raise InputError(column.name, problem, " Merge that subgroup with another.")
            refitted = clone(self)._fit_checked(part, self._settings)
            found = refitted.effect_ if treatment is None else refitted.effect(treatment, control)
            effects[name] = replace(found, name=str(name))
        return effects

    def _model(self, needs_doses: bool = False) -> TwoStageAnswers:
        """The two-stage model's answers. It refuses a fit that has only the effect on compliers."""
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
        column = self._treatment
        control = self.control_ if control is None else control
        if control is None or (treatment is None and not column.is_binary):
            raise InputError("Name the two levels or doses to compare, as treatment= and control=.")
        second = column.find([control], "control")[0]
        first = 1 - second if treatment is None else column.find([treatment], "treatment")[0]
        if first == second:
            raise InputError(f"{treatment!r} is the control. Name another, or another control.")
        if self._answers is None and control == self.control_:
            return self.effect_
        return self._model().contrast(first, second)

    def dose_response(self, doses: ColumnLike) -> DoseResponse:
        """The mean outcome if everyone got each dose, or each level."""
        answers = self._model()
        doses = np.atleast_1d(to_pandas(doses))
        if doses.ndim > 1 or not len(doses):
            raise InputError(Argument("doses"), " must be a flat list of at least one dose.")
        values = self._treatment.find(doses, "doses")
        estimates = answers.given_to_all(values)
        peaks = draw_peaks((e.by_row for e in estimates if e.by_row), answers.settings.seed)
        return DoseResponse(values if self.treatments_ is None else doses, estimates, peaks)

    def shift(self, amount: float) -> Estimate:
        """The effect of adding `amount` to everyone's own dose."""
        answers = self._model(needs_doses=True)
        step = numbers(amount, "amount")
        if step.ndim or not step:
            raise InputError(Argument("amount"), f" must be one number, and not 0: {amount!r}.")
        return answers.shifted(0.0, float(step), f"shift of {float(step):+g}")
