"""What `InstrumentalEffect` and `ProximalEffect` share: the questions that they answer."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import check_is_fitted

from cme.checks.control import default_control
from cme.data.columns import ColumnLike, Label, numbers, to_pandas
from cme.data.subgroups import Subgroups
from cme.designs.two_stage.answers import TwoStageAnswers
from cme.designs.two_stage.one_step import completed
from cme.designs.two_stage.roles import CheckedRoles
from cme.errors import Argument, InputError
from cme.findings import Finding
from cme.inference.bootstrap import draw_peaks
from cme.nuisance.outcome import mean_bounds
from cme.nuisance.settings import Settings
from cme.results.dose_response import DoseResponse
from cme.results.estimate import Estimate, Estimates

FEWEST_SUBGROUP_ROWS = 50  # fewer cannot fill the folds of both stages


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
