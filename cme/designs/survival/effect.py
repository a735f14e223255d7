"""What does a treatment do to the time until an event?"""

from __future__ import annotations

from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from cme.compute.blocks import one_blas_thread
from cme.data import columns
from cme.data.columns import ColumnLike, Label
from cme.data.given import Given
from cme.data.log import Log, Seed
from cme.data.subgroups import Subgroups
from cme.data.table import TableLike
from cme.designs.survival import checks
from cme.designs.survival.answers import (
    CURVE_POINTS,
    BalancedArms,
    curves_of,
    mean_losses,
    restricted_means,
    risk_gaps,
)
from cme.designs.survival.arm import Loss
from cme.designs.survival.model import SurvivalModel
from cme.designs.survival.study import Study
from cme.errors import as_attribute
from cme.estimation.arms import Arms, Estimand, check_estimand
from cme.estimation.balance import balance_between
from cme.estimation.fitting import Outcomes
from cme.estimation.levels import Pair
from cme.kernels import Kernel
from cme.learning.personal.derived import OutcomeTraces
from cme.nuisance.settings import Settings
from cme.results.estimate import Estimate, Estimates
from cme.results.survival import CurveTest, SurvivalCurves


class SurvivalEffect(BaseEstimator):
    """Effects of a discrete treatment on a censored time to an event, adjusted for the context.

    Censoring may depend on the arm and the context, and hazards need not be proportional. The
    methods take `treatment` and `control` to pick a pair of levels; with two, both may be left out.
    They take a `cause`, one of the codes in `event`, and by default count any event.

    Args:
        horizon: The time up to which the arms are compared. Choose it before seeing the curves.
        control: The level to compare against, with the default of `TreatmentEffect`.
        random_state: Fixes every draw.
        estimand: Whom to average over: "ate", "att", "atc" or "overlap", as in `TreatmentEffect`.
        greater_is_better: Whether a longer time is better. It is not, for a time to recovery.
        outcome_model: As in `PolicyEvaluator`, like the arguments that follow.

    Attributes:
        treatments_: The sorted levels.
        control_: The control level.
        causes_: The sorted codes of the events.
        counts_: For each arm: its rows, and how many had each event or were censored before the
            horizon.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> frail = rng.normal(size=2000)
        >>> treated = frail + rng.logistic(size=2000) > 0  # the drug does nothing
        >>> death, dropout = rng.exponential(5 * np.exp(-frail)), rng.exponential(10, 2000)
        >>> time, event = np.minimum(death, dropout), death < dropout
        >>> plain = SurvivalEffect(5).fit(None, time, event, treated)
        >>> adjusted = SurvivalEffect(5, random_state=0).fit(frail, time, event, treated)
        >>> plain.effect_.verdict, adjusted.effect_.verdict
        ('worse', 'no clear difference')
    """

    def __init__(
        self,
        horizon: float | None = None,
        control: Label = None,
        random_state: Seed = None,
        estimand: str = "ate",
        greater_is_better: bool = True,
        outcome_model: str | BaseEstimator = "auto",
        device: str | None = None,
        memory_limit: int | str | None = None,
        kernel: Kernel | None = None,
    ) -> None:
        self.horizon = horizon
        self.control = control
        self.random_state = random_state
        self.estimand = estimand
        self.greater_is_better = greater_is_better
        self.outcome_model = outcome_model
        self.device = device
        self.memory_limit = memory_limit
        self.kernel = kernel

    @one_blas_thread()
    def fit(
        self,
        X: TableLike,
        time: ColumnLike,
        event: ColumnLike = None,
        treatment: ColumnLike = None,
        groups: ColumnLike = None,
        sample_weight: ColumnLike = None,
        randomized: bool = False,
    ) -> Self:
        """Learn from one row a person.

        Args:
            X: (n, d) contexts, known before the treatment, or None.
            time: (n,): from the start of the treatment to the event, or to the end of follow-up.
            event: (n,): 0 or false if the row was censored then, and else its cause, such as 1.
            treatment: (n,): the level that each row got.
            groups: As in `PolicyEvaluator.fit`, like the arguments that follow.
        """
        check_estimand(self.estimand)

        # Step 1: the log, and its follow-up, checked and cut into steps.
        settings = Settings.of(self, X)
        given = Given(
            y=time,
            action=treatment,
            role="treatment",
            groups=groups,
            sample_weight=sample_weight,
            randomized=randomized,
        )
        study = Study.check(
            X, given, event=event, horizon=self.horizon, control=self.control, settings=settings
        )
        log, space, levels, follow_up = study

        # Steps 2 and 3: the kernel, the balancing weights and the hazards. Steps 4 and 5 are taken
        # for each question, in `BalancedArm.mean`.
        self._model = SurvivalModel.fit(log, space, follow_up, settings)
        self.outcomes_ = Outcomes(self._model.nuisances)
        self._follow_up = follow_up
        self._estimand = Estimand(self.estimand, levels)
        self._seed = settings.seed
        self.treatments_ = space.levels
        self.control_ = levels.name(levels.control)
        self.causes_ = follow_up.causes
        self.estimand_ = self.estimand
        self.counts_ = study.counts()
        self.n_features_in_ = len(log.encoder.columns)
        return self

    @property
    def effect_(self) -> Estimate:
        """For two levels: the difference in the restricted mean time free of any event."""
        check_is_fitted(self)
        with as_attribute():
            return self.effect()

    @property
    def effects_(self) -> Estimates:
        """The same for each level against the control."""
        check_is_fitted(self)
        levels = [level for level in self.treatments_.tolist() if level != self.control_]
        return Estimates({level: self.effect(level) for level in levels})

    def effect(self, treatment: Label = None, control: Label = None) -> Estimate:
        """The difference in the restricted mean survival time, up to the horizon."""
        first, second = self.arms(treatment, control).values()
        return first - second

    def arms(self, treatment: Label = None, control: Label = None) -> Estimates:
        """The restricted mean time free of any event under each level, the treatment's first."""
        return restricted_means(self._balanced_arms(treatment, control))

    def time_lost(
        self, cause: Label = None, treatment: Label = None, control: Label = None
    ) -> Estimates:
        """Under each level, the mean time before the horizon that is lost to a cause."""
        arms = self._balanced_arms(treatment, control)
        return mean_losses(arms, Loss.check(self._follow_up, cause=cause, is_time=True))

    def risks(
        self,
        at: float | None = None,
        cause: Label = None,
        treatment: Label = None,
        control: Label = None,
    ) -> Estimates:
        """Under each level, the cumulative incidence: the chance that the first event comes by time
        `at`, and is of this cause. By default `at` is the horizon."""
        arms = self._balanced_arms(treatment, control)
        return mean_losses(arms, Loss.check(self._follow_up, at=at, cause=cause))

    def risk_difference(
        self,
        at: float | None = None,
        cause: Label = None,
        treatment: Label = None,
        control: Label = None,
    ) -> Estimate:
        """The difference of the two `risks`."""
        first, second = self.risks(at, cause, treatment, control).values()
        return first - second

    def risk_ratio(
        self,
        at: float | None = None,
        cause: Label = None,
        treatment: Label = None,
        control: Label = None,
    ) -> Estimate:
        """The ratio of the two `risks`. It is not a hazard ratio."""
        first, second = self.risks(at, cause, treatment, control).values()
        return first / second

    def curves(
        self,
        times: ColumnLike = None,
        cause: Label = None,
        treatment: Label = None,
        control: Label = None,
    ) -> SurvivalCurves:
        """Under each level, the chance of being free of any event or, with a `cause`, that cause's
        cumulative incidence. By default the `times` are 20 even steps to the horizon."""
        arms, times = self._balanced_arms(treatment, control), self._times(times)
        curves = curves_of(arms, times, cause)
        return SurvivalCurves(curves, self.at_risk(times).reindex(list(curves)), cause)

    def at_risk(self, times: ColumnLike) -> pd.DataFrame:
        """By arm and time, how many rows were still followed and free of events just before it."""
        check_is_fitted(self)
        times = np.atleast_1d(columns.numbers(times, "times"))
        own = [np.sort(self._follow_up.time[arm.rows]) for arm in self._model.arms]
        counts = [len(each) - np.searchsorted(each, times) for each in own]
        return pd.DataFrame(counts, index=self.treatments_.tolist(), columns=times)

    def test(
        self, cause: Label = None, treatment: Label = None, control: Label = None
    ) -> CurveTest:
        """Do the two curves differ anywhere up to the horizon? It also sees curves that cross."""
        arms = self._balanced_arms(treatment, control)
        return CurveTest.of(risk_gaps(arms, cause), seed=self._seed)

    def subgroups(
        self, by: ColumnLike, treatment: Label = None, control: Label = None
    ) -> Estimates:
        """`effect` within each level of `by`: a column's name, a list of names, or a label for each
        row. The labels must be known before the treatment. Censoring may depend on them, even if
        they are not in the context."""
        pair = self._pair(treatment, control)
        subgroups = Subgroups.of(self._log, by)
        findings = []
        if not subgroups.is_context:
            findings = OutcomeTraces.of(self._one_step(pair)).in_labels(subgroups.codes)
            findings = findings or checks.made_from_events(self._follow_up, subgroups.codes)

        effects = Estimates()
        nuisances = self._model.nuisances
        for name, one_step in self._estimand.arms_by_subgroup(nuisances, pair, subgroups):
            model = self._model
            if not subgroups.is_adjusted_for(self._log):
                model = model.within(subgroups.codes == subgroups.names.index(name))
            arms = model.balanced(self._estimand, pair, one_step)
            treated, untreated = restricted_means(arms).values()
            effects[name] = replace(treated - untreated, name=str(name)).with_findings(findings)
        return effects

    def balance(self, treatment: Label = None, control: Label = None) -> pd.DataFrame:
        """Each context column in both arms, as `TreatmentEffect.balance` gives it."""
        pair = self._pair(treatment, control)
        return balance_between(self._one_step(pair), pair)

    def propensities(self, treatment: Label = None, control: Label = None) -> pd.DataFrame:
        """Each row's `arm` and `propensity` score, as `TreatmentEffect.propensities` gives them."""
        pair = self._pair(treatment, control)
        return self._estimand.propensity_table(self._model.nuisances, pair)

    @property
    def _log(self) -> Log:
        return self._model.nuisances.log

    def _pair(self, treatment: Label, control: Label) -> Pair:
        """The codes of the two levels that a question names."""
        check_is_fitted(self)
        return self._estimand.levels.pair(treatment, control)

    def _one_step(self, pair: Pair) -> Arms:
        """The weights of both arms, with their checks."""
        return self._estimand.arms(self._model.nuisances, pair)

    def _balanced_arms(self, treatment: Label, control: Label) -> BalancedArms:
        """Both arms, balanced against the estimand's population, the treatment's first."""
        pair = self._pair(treatment, control)
        return self._model.balanced(self._estimand, pair, self._one_step(pair))

    def _times(self, times: ColumnLike) -> list[float]:
        """The sorted times of a curve."""
        check_is_fitted(self)
        if times is None:
            return np.linspace(0, self._follow_up.horizon, CURVE_POINTS + 1)[1:].tolist()
        return np.unique(columns.numbers(times, "times")).astype(float).tolist()
