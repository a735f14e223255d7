"""What did a rollout do, where units started at different times?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from cme.checks.size import MIN_GROUPS
from cme.compute.blocks import one_blas_thread
from cme.data.columns import ColumnLike, label_text
from cme.data.log import Seed
from cme.data.table import TableLike
from cme.data.units import Units, by_cluster
from cme.designs.panel.cohort import Cohort, CohortPeriod
from cme.designs.panel.table import Panel
from cme.errors import Argument, InputError
from cme.findings import Finding
from cme.inference.scores import Scores
from cme.kernels import Kernel
from cme.nuisance.settings import Settings
from cme.results.diagnostics import Diagnostics
from cme.results.estimate import Estimate
from cme.results.events import EventStudy, Pretrend

PRETREND_LEVEL = 0.02  # parallel trends are marked unreliable this often
JUDGED_SHARE = 0.1  # a cohort with less of the treated unit-periods cannot spoil the average
ASSUMPTION = (
    "Without the treatment, units of like context are taken to have moved in parallel, and no unit "
    "to have responded before its start."
)


class PanelEffect(BaseEstimator):
    """Difference in differences with staggered starts, balanced on the context by the kernel.

    Each cohort of units that start together is compared with the units not yet treated, on the
    change since just before its start. The context is read in that period too.

    Args:
        random_state: Fixes every draw.
        greater_is_better: As in `PolicyEvaluator`, like the arguments that follow.

    Attributes:
        effect_: The average effect over the treated unit-periods. Its `scores` are by unit.
        units_: The sorted units.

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
        greater_is_better: bool = True,
        device: str | None = None,
        memory_limit: int | str | None = None,
        kernel: Kernel | None = None,
    ) -> None:
        self.random_state = random_state
        self.greater_is_better = greater_is_better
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
    ) -> Self:
        """Learn from a long table. A unit may lack some periods, or have several rows in one.

        Args:
            X: (n, d) contexts with which trends may differ, or None.
            y: (n,) outcomes. A unit's rows in one period are averaged, and NaN is a gap.
            treatment: True on the rows where the unit is under treatment. It must not end.
            unit: Labels each row's unit.
            time: Numbers or dates. Each different one is a period.
            groups: Labels units that are not independent, such as the counties of one state.
        """
        # Step 1: one outcome for each unit and period.
        panel = Panel.check(X, y=y, treatment=treatment, unit=unit, time=time, groups=groups)
        settings = Settings.of(self, panel.contexts)

        # Step 2: each cohort's effect in each period.
        cohorts = {start: Cohort.fit(panel, start, settings) for start in panel.starts}
        by_cohort = {start: list(cohort.comparisons()) for start, cohort in cohorts.items()}
        comparisons = [each for own in by_cohort.values() for each in own]
        if not (after := [each for each in comparisons if each.lag >= 0]):
            raise InputError(
                "No unit starts its ",
                Argument("treatment"),
                " after a period in which it was seen, while two others are still untreated. "
                "Mark only the periods from each unit's start on, and not all of its rows.",
            )

        # Step 3: the averages by the time since the start, and the test of the earlier ones.
        by_lag = {
            lag: self._average([c for c in comparisons if c.lag == lag], panel.units, f"lag {lag}")
            for lag in sorted({each.lag for each in comparisons})
        }
        earlier = [each for lag, each in by_lag.items() if lag < 0]
        self._pretrend = Pretrend.of(earlier, seed=settings.seed)

        # Step 4: the average over all the treated unit-periods, with the checks of the design.
        effect = self._average(after, panel.units, "effect on the treated")
        findings, notes = _diverging(self._pretrend), _left_out(panel, after, len(earlier))
        for start, own in by_cohort.items():
            if _count([each for each in own if each.lag >= 0]) >= JUDGED_SHARE * _count(after):
                subject = f"Those who start at {label_text(panel.periods[start])}"
                findings += [finding.about(subject) for finding in cohorts[start].overlap()]
        self.effect_ = replace(
            effect, diagnostics=effect.diagnostics.with_findings(findings).with_notes(*notes)
        )
        self._by_lag = {
            lag: replace(each, diagnostics=each.diagnostics.with_findings(findings))
            for lag, each in by_lag.items()
        }
        self.units_, self.n_features_in_ = panel.units.ids.to_numpy(), panel.contexts.shape[1]
        return self

    def _average(self, comparisons: Sequence[CohortPeriod], units: Units, name: str) -> Estimate:
        """Each comparison counts by its share of the units, which is itself an estimate."""
        shares = [Scores.of(each.is_treated, units) for each in comparisons]
        parts = [each.effect * share for each, share in zip(comparisons, shares, strict=True)]
        scores = sum(parts[1:], parts[0]) / sum(shares[1:], shares[0])
        treated = np.any([each.is_treated for each in comparisons], axis=0)
        controls = np.any([each.is_control for each in comparisons], axis=0)
        sizes = {"treated": _independent(treated, units), "control": _independent(controls, units)}
        checks = Diagnostics.of(
            _few_units(sizes), effective_sample_size=min(sizes.values()), assumption=ASSUMPTION
        )
        means = [each.untreated_mean for each in comparisons]
        baseline = float(np.average(means, weights=[share.mean for share in shares]))
        scores = replace(scores, units=units)
        estimate = Estimate.of(scores, checks, name, self.greater_is_better, baseline=baseline)
        # The few on one side carry most of the error, however many the other side has.
        degrees = min(estimate.degrees_of_freedom, max(min(sizes.values()) - 1, 1))
        return replace(estimate, degrees_of_freedom=degrees)

    def event_study(self) -> EventStudy:
        """The average effect by the number of periods since the start, with a joint band. Lag −1
        is the base of every comparison, and the lags before it should show nothing."""
        check_is_fitted(self)
        return EventStudy(self._by_lag)

    def pretrend(self) -> Pretrend:
        """Did the cohorts move in parallel with their controls before they started?"""
        check_is_fitted(self)
        return self._pretrend


def _count(comparisons: Sequence[CohortPeriod]) -> int:
    return sum(int(each.is_treated.sum()) for each in comparisons)


def _independent(mask: np.ndarray, units: Units) -> int:
    return int(np.count_nonzero(by_cluster(mask, units.clusters)))


def _few_units(sizes: dict[str, int]) -> list[Finding]:
    return [
        Finding(
            f"few_{side}_units",
            f"The answer rests on {size} independent {side} unit{'s' * (size != 1)}, too few to "
            f"measure its error. At least {MIN_GROUPS} are needed.",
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


def _left_out(panel: Panel, after: Sequence[CohortPeriod], n_earlier: int) -> list[str]:
    is_on = np.arange(len(panel.periods)) >= panel.start[:, None]
    notes, total = [], int(np.sum(is_on & ~np.isnan(panel.y)))
    if unused := total - _count(after):
        notes.append(
            f"{unused:,} of the {total:,} treated unit-periods are left out: the unit was not seen "
            "just before its start, or no others were still untreated."
        )
    if not n_earlier:
        notes.append("With one period before the start, earlier trends cannot be tested.")
    return notes
