"""What did a rollout do, where units started at different times?"""

from __future__ import annotations

from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from cme.compute.blocks import one_blas_thread
from cme.data.columns import ColumnLike, label_text
from cme.data.log import Seed
from cme.data.table import TableLike
from cme.designs.panel import checks
from cme.designs.panel.attrition import uneven_attrition
from cme.designs.panel.averages import Averager
from cme.designs.panel.cohort import compare, compare_by_lag
from cme.designs.panel.context import ContextModel
from cme.designs.panel.long import LongTable
from cme.designs.panel.shift import shifting_mix
from cme.designs.panel.table import Panel
from cme.errors import Argument, InputError
from cme.findings import announce
from cme.kernels import Kernel
from cme.nuisance.settings import Settings
from cme.results.estimate import Estimates
from cme.results.events import EventStudy, Pretrend


class PanelEffect(BaseEstimator):
    """Difference in differences with staggered starts, balanced on the context by the kernel.

    Each cohort of units that start together is compared with the units not yet treated, on the
    change since just before its start. The context is read in each unit's earliest period.

    Args:
        random_state: Fixes every draw.
        controls: "not_yet" compares with all the units that are still untreated, and "never" only
            with those that are never seen treated.
        greater_is_better: As in `PolicyEvaluator`, like the arguments that follow.

    Attributes:
        effect_: The average effect over the treated unit-periods. Its `scores` are by unit.
        units_: The sorted units.
        starts_: How many units start in each period.
        sizes_: For each lag of the event study, how many units are `treated` and `control` in it.

    Examples:
        >>> unit, time = np.indices((40, 6)).reshape(2, -1)
        >>> on = time >= np.array([2, 4, 9, 9])[unit % 4]
        >>> y = unit + time**2 + 3 * on + 0.05 * np.random.default_rng(0).normal(size=240)
        >>> panel = PanelEffect().fit(None, y, treatment=on, unit=unit, time=time)
        >>> round(panel.effect_.value, 1)
        3.0
    """

    def __init__(
        self,
        random_state: Seed = None,
        controls: str = "not_yet",
        greater_is_better: bool = True,
        outcome_model: str | BaseEstimator = "auto",
        device: str | None = None,
        memory_limit: int | str | None = None,
        kernel: Kernel | None = None,
    ) -> None:
        self.random_state = random_state
        self.controls = controls
        self.greater_is_better = greater_is_better
        self.outcome_model = outcome_model
        self.device = device
        self.memory_limit = memory_limit
        self.kernel = kernel

    @one_blas_thread()
    def fit(
        self,
        X: TableLike,
        y: ColumnLike,
        treatment: ColumnLike = None,
        unit: ColumnLike = None,
        time: ColumnLike = None,
        groups: ColumnLike = None,
        sample_weight: ColumnLike = None,
    ) -> Self:
        """Learn from a long table. A unit may lack some periods, or have several rows in one.

        Args:
            X: (n, d) contexts with which trends may differ, or None.
            y: (n,) outcomes. A unit's rows in one period are averaged, and NaN is a gap.
            treatment: True on the rows where the unit is under treatment. It must not end.
            unit: Labels each row's unit.
            time: Numbers or dates. Each different one is a period.
            groups: Labels units that are not independent, such as the counties of one state.
            sample_weight: How much each unit counts, such as its population, on each of its rows.
        """
        if self.controls not in ("not_yet", "never"):
            problem = f" must be 'not_yet' or 'never', not {self.controls!r}."
            raise InputError(Argument("controls"), problem)

        # Step 1: one outcome for each unit and period.
        long = LongTable.check(
            X,
            y=y,
            treatment=treatment,
            unit=unit,
            time=time,
            groups=groups,
            sample_weight=sample_weight,
        )
        panel = Panel.of(long, against_never=self.controls == "never")
        checks.refuse_without_contrast(panel)
        mistakes = checks.likely_mistakes(long)
        announce(mistakes, stacklevel=3)

        # Steps 2 and 3: the kernel, the model of the trends, and the balancing weights.
        settings = Settings.of(self, panel.contexts)
        context = ContextModel.fit(panel, settings) if panel.contexts.shape[1] else None

        # Step 4: each cohort's effect in each period, added up by the time since the start.
        lags, by_lag = compare_by_lag(panel, context)
        before = by_lag.total(lags < 0)
        after = by_lag.total(lags >= 0)
        if not after.treated.any():
            raise checks.no_contrast()
        is_used = by_lag.treated.any(axis=0)
        sums = {lag: by_lag.total(lags == lag) for lag in lags[is_used].tolist()}

        # Step 5: the test of the earlier lags. Their average is the best sign of a steady drift.
        averager = Averager(panel, context, self.greater_is_better)
        earlier = [averager.estimate(sums[lag], f"lag {lag}") for lag in sums if lag < 0]
        pretrend = Pretrend.of(
            [each for each in earlier if each.reliable],
            average=averager.estimate(before, "before the start") if earlier else None,
            seed=settings.seed,
        )
        findings = [*checks.diverging(pretrend), *uneven_attrition(panel), *mistakes]
        findings += shifting_mix(long, averager, by_lag, seed=settings.seed)
        findings += context.findings(after.treated) if context else []
        averager = replace(averager, findings=tuple(findings))

        # Step 6: a drift that the test may have missed, and the average effect's allowance for it.
        drift, detrended = averager.steady_drift(before, after)
        averager = averager.allowing_for(drift)
        effect = averager.estimate(after, "effect on the treated")
        pretrend = replace(pretrend, drift=drift, detrended=detrended)
        notes = [*checks.left_out(panel, after), pretrend.caveat()]

        self.effect_ = effect.with_notes(*notes)
        self.units_ = panel.units.ids.to_numpy()
        self.starts_ = panel.cohort_sizes()
        sizes = {
            "treated": np.count_nonzero(by_lag.treated, axis=0),
            "control": np.count_nonzero(by_lag.controls, axis=0),
        }
        self.sizes_ = pd.DataFrame(sizes, index=pd.Index(lags, name="lag"))[is_used]
        self.n_features_in_ = long.frame.shape[1]
        self._averager = averager
        self._by_lag = {lag: averager.dated_estimate(sums[lag], f"lag {lag}") for lag in sums}
        self._pretrend = pretrend
        return self

    def cohort_effects(self) -> Estimates:
        """By (start, period): the effect in that period on the units that started then. Each is a
        change since the last period before the start, so those before it should show nothing."""
        check_is_fitted(self)
        panel = self._averager.panel
        periods = panel.periods.tolist()
        effects = Estimates()
        for start in panel.starts:
            sums = compare(panel, start, self._averager.context)
            for period in np.flatnonzero(sums.treated.any(axis=0)).tolist():
                name = f"start {label_text(periods[start])}, in {label_text(periods[period])}"
                effect = self._averager.dated_estimate(sums.total([period]), name)
                effects[periods[start], periods[period]] = effect
        return effects

    def event_study(self) -> EventStudy:
        """The average effect by the number of periods since the start, with a joint band. Lag −1
        is the base of every comparison, and the lags before it should show nothing."""
        check_is_fitted(self)
        return EventStudy(self._by_lag)

    def pretrend(self) -> Pretrend:
        """Did the cohorts move in parallel with their controls before they started? The result
        also gives the steady drift that the test may have missed, and the effect without it."""
        check_is_fitted(self)
        return self._pretrend
