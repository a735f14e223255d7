"""The units that start in one period, against those not yet treated (Callaway and Sant'Anna, 2021).

For each other period, with Δ the change in the outcome since just before the start:

    effect = mean of Δ over the cohort − (mean of m(x) over the cohort + Σ w (Δ − m(x)))

where m is the controls' regression of Δ on the context, and w balances them against the cohort.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from cme.data.given import Given
from cme.data.log import MIN_ROWS
from cme.designs.panel.table import Panel
from cme.estimation.counterfactual import counterfactuals
from cme.estimation.encoding import check_log
from cme.findings import Finding
from cme.inference.bias import Allowance
from cme.inference.scores import Scores, doubly_robust
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question
from cme.nuisance.regression import held_out_fit
from cme.nuisance.settings import Settings
from cme.nuisance.weights import balance

FEWEST_CONTROLS = 2  # one alone is its own fit, and shows no noise


@dataclass(frozen=True, eq=False)
class CohortPeriod:
    """One cohort in one period, `lag` periods after its start, or before it if that is negative.
    The scores are of all the panel's units, and the masks mark those that take part."""

    lag: int
    effect: Scores
    untreated_mean: float
    is_treated: np.ndarray
    is_control: np.ndarray


@dataclass(frozen=True, eq=False)
class Cohort:
    """`members` lists the units seen in the `base` period that start at `start` or later. With a
    context, `nuisances` hold their features as of that period."""

    panel: Panel
    start: int
    base: int
    members: np.ndarray
    nuisances: Nuisances | None

    @classmethod
    def fit(cls, panel: Panel, start: int, settings: Settings) -> Cohort:
        base = panel.base_period(start)
        members = np.flatnonzero((panel.start >= start) & ~np.isnan(panel.y[:, base]))
        cohort = cls(panel, start, base, members, nuisances=None)
        is_treated = panel.start[members] == start
        if not panel.contexts.shape[1] or len(members) < MIN_ROWS or is_treated.all():
            return cohort

        # The kernel is learned from each unit's mean slope away from the base period.
        distance = np.arange(len(panel.periods)) - base
        is_used = (np.arange(len(distance)) < panel.start[members, None]) | is_treated[:, None]
        change = np.where(is_used, panel.y[members] - panel.y[members, base, None], np.nan)
        spans = ~np.isnan(change) @ distance**2
        slope = np.nan_to_num(change) @ distance / np.maximum(spans, 1)
        clusters = panel.units.clusters
        given = Given(slope, is_treated, groups=None if clusters is None else clusters[members])
        contexts = panel.contexts.iloc[panel.row[members, base]].reset_index(drop=True)
        with warnings.catch_warnings(action="ignore"):  # each cohort would say the same
            [(log, space)] = check_log(
                contexts,
                given,
                seed=settings.seed,
                action_type="discrete",
                compact=settings.is_learned,
                is_one_step=False,
            )
        return replace(cohort, nuisances=Nuisances.of_kernel(log, space, settings))

    def overlap(self) -> list[Finding]:
        """Whether the later starters include units like the cohort's."""
        if self.nuisances is None:
            return []
        log = self.nuisances.log
        question = Question.of(self.nuisances, log.within(log.action == 1), False)
        [found] = counterfactuals(self.nuisances, [replace(question, rows=log.weights)])
        return [each for each in found.diagnostics.warnings if each.code == "no_overlap"]

    def comparisons(self) -> Iterator[CohortPeriod]:
        panel = self.panel
        for period in range(len(panel.periods)):
            change = panel.y[:, period] - panel.y[:, self.base]
            is_treated = ~np.isnan(change) & (panel.start == self.start)
            is_control = ~np.isnan(change) & (panel.start > max(period, self.start))
            if period == self.base or not is_treated.any() or is_control.sum() < FEWEST_CONTROLS:
                continue
            change = np.nan_to_num(change)
            predicted, weights = self._model_and_weights(change, is_treated, is_control)
            residuals = is_control * (change - predicted)
            residuals = is_control * (residuals - weights @ residuals / weights.sum())
            predicted = predicted + np.mean(weights * (change - predicted))

            treated = panel.units.weighted(is_treated / is_treated.mean())
            untreated = doubly_robust(
                panel.units, Scores.of(predicted, treated), weights=weights, residuals=residuals
            )
            effect = Scores.of(change, treated) - untreated
            if self.nuisances:
                allowance = Allowance.of(weights, residuals, panel.units.clusters)
                effect = replace(effect, allowance=allowance)
            yield CohortPeriod(
                lag=period - self.start,
                effect=effect,
                untreated_mean=float(panel.y[is_treated, period].mean() - effect.mean),
                is_treated=is_treated,
                is_control=is_control,
            )

    def _model_and_weights(
        self, change: np.ndarray, is_treated: np.ndarray, is_control: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each of the panel's units: m(x), held out, and w, which has a mean of 1."""
        predicted, weights = np.zeros(len(change)), 1.0 * is_control
        if self.nuisances:
            data, own = self.nuisances.data, self.members
            blocks = self.nuisances.outcome.cross_fit.blocks
            predicted[own] = held_out_fit(
                data.design, change[own], weights=weights[own], folds=data.folds, blocks=blocks
            )
            target = data.design.target_mean(weights=is_treated[own] / is_treated[own].mean())
            weights[own] = balance(data.design, weights[own], target_mean=target.value[:, 0])
        return predicted, weights / weights.mean()
