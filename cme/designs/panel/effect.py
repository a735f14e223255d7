"""What did a rollout do, where units started at different times?"""

from __future__ import annotations

from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from cme.checks.size import MIN_GROUPS
from cme.compute.blocks import one_blas_thread
from cme.data.columns import ColumnLike, label_text
from cme.data.log import Seed
from cme.data.table import TableLike
from cme.data.units import by_cluster
from cme.designs.panel.cohort import FEWEST_CONTROLS, Comparisons, compare
from cme.designs.panel.context import ContextModel
from cme.designs.panel.table import Panel
from cme.errors import Argument, InputError
from cme.estimation.allowance import LEARNED_SHARE
from cme.findings import Finding
from cme.inference.bias import Allowance, BiasSigns
from cme.inference.scores import Scores, effective_size
from cme.kernels import Kernel
from cme.nuisance.settings import Settings
from cme.results.diagnostics import Diagnostics
from cme.results.estimate import Estimate, Estimates
from cme.results.events import EventStudy, Pretrend

PRETREND_LEVEL = 0.02  # parallel trends are marked unreliable this often
ASSUMPTION = (
    "Without the treatment, units of like context are taken to have moved in parallel, and no unit "
    "to have responded before its start."
)


class PanelEffect(BaseEstimator):
    """Difference in differences with staggered starts, balanced on the context by the kernel.

    Each cohort of units that start together is compared with the units not yet treated, on the
    change since just before its start. The context is read in each unit's earliest row.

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
        panel = Panel.check(
            X,
            against_never=self.controls == "never",
            y=y,
            treatment=treatment,
            unit=unit,
            time=time,
            groups=groups,
            sample_weight=sample_weight,
        )
        _refuse_without_contrast(panel)
        settings = Settings.of(self, panel.contexts)
        context = ContextModel.fit(panel, settings) if panel.contexts.shape[1] else None
        self._panel, self._context = panel, context

        # Step 2: each cohort's effect in each period, added up by the time since the start.
        zero = panel.starts[-1]  # the column of lag 0
        by_lag = Comparisons.empty(len(panel.units), zero + len(panel.periods) - panel.starts[0])
        for start in panel.starts:
            by_lag.add(compare(panel, start, context), first_column=zero - start)
        after, before = by_lag.total(slice(zero, None)), by_lag.total(slice(zero))
        if not after.treated.any():
            raise _no_contrast()
        lags = {
            column - zero: self._estimate(
                by_lag.total(slice(column, column + 1)), f"lag {column - zero}"
            )
            for column in np.flatnonzero(by_lag.treated.any(axis=0)).tolist()
        }

        # Step 3: the test of the earlier lags. Their average is the best sign of a steady drift.
        earlier = [each for lag, each in lags.items() if lag < 0 and each.diagnostics.reliable]
        average = self._estimate(before, "before the start") if before.treated.any() else None
        self._pretrend = Pretrend.of(earlier, average=average, seed=settings.seed)

        # Step 4: the average over all the treated unit-periods, with the checks of the design.
        self._findings = _diverging(self._pretrend)
        self._findings += context.findings(after.treated) if context else []
        effect = self._checked(self._estimate(after, "effect on the treated"))
        notes = _left_out(panel, after) + ([] if average else self._pretrend.lines())
        self.effect_ = replace(effect, diagnostics=effect.diagnostics.with_notes(*notes))
        self._by_lag = {lag: self._checked(each) for lag, each in lags.items()}
        self.units_, self.n_features_in_ = panel.units.ids.to_numpy(), panel.contexts.shape[1]
        sides = {"treated": by_lag.treated, "control": by_lag.controls}
        counts = pd.DataFrame({side: np.count_nonzero(v, axis=0) for side, v in sides.items()})
        self.sizes_ = counts.set_axis(pd.Index(counts.index - zero, name="lag")).loc[list(lags)]
        sizes = np.bincount(panel.start, minlength=len(panel.periods))[: len(panel.periods)]
        self.starts_ = pd.Series(sizes, panel.periods, name="units")[sizes > 0]
        return self

    def _estimate(self, sums: Comparisons, name: str) -> Estimate:
        """From one column. Each cohort counts by its size, which is itself an estimate."""
        units, total = self._panel.units, sums.treated.sum()
        scores = Scores.of(sums.gains - sums.noise, units) / Scores.of(sums.treated, units)
        if self._context:
            signs = BiasSigns(
                correction=LEARNED_SHARE * float(sums.correction / total),
                adjustment=float(scores.mean - sums.plain / total),
            )
            noise = float(np.linalg.norm(by_cluster(sums.noise, units.clusters)) / total)
            allowance = Allowance(signs, noise=noise, faintness=self._context.faintness)
            scores = replace(scores, allowance=allowance)
        sizes = {
            side: effective_size(by_cluster(self._panel.weights * (part > 0), units.clusters))
            for side, part in {"treated": sums.treated, "control": sums.controls}.items()
        }
        checks = Diagnostics.of(
            _few_units(sizes), effective_sample_size=min(sizes.values()), assumption=ASSUMPTION
        )
        baseline = float(sums.outcomes / total - scores.mean)
        estimate = Estimate.of(scores, checks, name, self.greater_is_better, baseline=baseline)
        # The few on one side carry most of the error, however many the other side has.
        degrees = min(estimate.degrees_of_freedom, max(min(sizes.values()) - 1, 1))
        return replace(estimate, degrees_of_freedom=degrees)

    def _checked(self, estimate: Estimate) -> Estimate:
        return replace(estimate, diagnostics=estimate.diagnostics.with_findings(self._findings))

    def cohort_effects(self) -> Estimates:
        """By (start, period): the effect in that period on the units that started then. Each is a
        change since the last period before the start, so those before it should show nothing."""
        check_is_fitted(self)
        panel, effects = self._panel, Estimates()
        periods = panel.periods.tolist()
        for start in panel.starts:
            sums = compare(panel, start, self._context)
            for period in np.flatnonzero(sums.treated.any(axis=0)).tolist():
                name = f"start {label_text(periods[start])}, in {label_text(periods[period])}"
                found = self._estimate(sums.total(slice(period, period + 1)), name)
                effects[periods[start], periods[period]] = self._checked(found)
        return effects

    def event_study(self) -> EventStudy:
        """The average effect by the number of periods since the start, with a joint band. Lag −1
        is the base of every comparison, and the lags before it should show nothing."""
        check_is_fitted(self)
        return EventStudy(self._by_lag)

    def pretrend(self) -> Pretrend:
        """Did the cohorts move in parallel with their controls before they started?"""
        check_is_fitted(self)
        return self._pretrend


def _refuse_without_contrast(panel: Panel) -> None:
    if not panel.starts:
        raise _no_contrast()
    if panel.against_never and np.sum(panel.start == len(panel.periods)) < FEWEST_CONTROLS:
        problem = f"Fewer than {FEWEST_CONTROLS} units are never treated. Pass "
        raise InputError(problem, Argument("controls", "not_yet"), ".")
    if np.sum(panel.start > panel.starts[0]) < FEWEST_CONTROLS:
        raise InputError(
            f"Fewer than {FEWEST_CONTROLS} units are still untreated when the first ones start, so "
            "the treatment cannot be told from the passing of time. Add units that start later, "
            "or never.",
            argument="treatment",
        )


def _no_contrast() -> InputError:
    return InputError(
        "No unit starts its ",
        Argument("treatment"),
        " after a period in which it was seen, while two others are still untreated. "
        "Mark only the periods from each unit's start on, and not all of its rows.",
    )


def _few_units(sizes: dict[str, float]) -> list[Finding]:
    return [
        Finding(
            f"few_{side}_units",
            f"The answer rests on the equivalent of under {MIN_GROUPS} independent {side} units, "
            "too few to measure its error.",
        )
        for side, size in sizes.items()
        if size < MIN_GROUPS
    ]


def _diverging(test: Pretrend) -> list[Finding]:
    if not test.pvalue < PRETREND_LEVEL:
        return []
    problem = (
        f"The treated units were already moving apart from the others before they started (p = "
        f"{test.pvalue:.2g}), so some of this is that trend. Add the columns that set them apart."
    )
    return [Finding("pretrend", problem)]


def _left_out(panel: Panel, after: Comparisons) -> list[str]:
    is_on = np.arange(len(panel.periods)) >= panel.start[:, None]
    total = int(np.sum(is_on & ~np.isnan(panel.y)))
    if not (unused := total - round(np.sum(after.treated / panel.weights))):
        return []
    return [
        f"{unused:,} of the {total:,} treated unit-periods are left out: the unit was not seen "
        "just before its start, or no others were still untreated."
    ]
