"""How units like the treated would have moved: a model of the trends, and balancing weights."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

import numpy as np
from sklearn.utils.extmath import randomized_svd

from cme.data.given import Given
from cme.data.log import MIN_ROWS
from cme.designs.panel.table import FEWEST_CONTROLS, Panel
from cme.errors import Argument, InputError
from cme.estimation.allowance import faintness
from cme.estimation.counterfactual import counterfactuals
from cme.estimation.encoding import check_log
from cme.findings import Finding, announce
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question
from cme.nuisance.regression import held_out_fit
from cme.nuisance.settings import Settings
from cme.nuisance.weights import balance

LATE_SHARE = 0.2  # of the units: the last to start, against which the others are searched
SWEEPS = 4  # of taking out the means by unit, period and lag; gaps need more than one


@dataclass(frozen=True, eq=False)
class ContextModel:
    """One kernel for all the cohorts. Its outcome is each unit's own trend, and its action is
    whether the unit starts before the last ones do.

    Attributes:
        index: (N,): the trend that each unit's context predicts, held out, with a spread of 1.
        paths: (N, T): each unit's predicted path without the treatment, but for a level of its own
            and a level for each period.
        weights: By (start, cutoff): (N,) weights under which the units that start after the cutoff
            resemble the cohort of that start, if all of them are seen.
    """

    nuisances: Nuisances
    index: np.ndarray
    paths: np.ndarray
    weights: dict[tuple[int, int], np.ndarray]

    @classmethod
    def fit(cls, panel: Panel, settings: Settings) -> ContextModel:
        # Step 2: the kernel, and the trend that it predicts for a unit that starts late.
        nuisances = _learn_kernel(panel, settings)
        index = nuisances.outcome.held_out_under(0)
        index = (index - index.mean()) / (index.std() or 1.0)

        # Step 3: for each set of controls, their regression and their weights.
        changes = np.diff(panel.y)  # (N, T − 1): into each period from the one before
        predicted = np.zeros(changes.shape)
        cutoffs = panel.cutoffs(np.arange(len(panel.periods)))
        targets = {start: _mean_features(nuisances, panel.start == start) for start in panel.starts}
        weights: dict[tuple[int, int], np.ndarray] = {}
        for cutoff in np.unique(cutoffs).tolist():
            is_control = panel.start > cutoff
            if is_control.sum() < FEWEST_CONTROLS:
                continue
            is_served = cutoffs[1:] == cutoff
            predicted[:, is_served] = _predicted(
                nuisances, changes[:, is_served], index=index, is_control=is_control
            )
            if starts := [start for start in panel.starts if start <= cutoff]:
                means = np.column_stack([targets[start] for start in starts])
                controls = nuisances.log.within(is_control).weights
                balanced = balance(nuisances.data.design, controls, target_means=means)
                for start, own in zip(starts, balanced.T, strict=True):
                    weights[start, cutoff] = own
        paths = np.pad(predicted, [(0, 0), (1, 0)]).cumsum(axis=1)
        return cls(nuisances, index=index, paths=paths, weights=weights)

    def balanced(
        self, panel: Panel, start: int, *, is_treated: np.ndarray, is_control: np.ndarray
    ) -> np.ndarray:
        """(N, T) weights under which each period's controls resemble the cohort's units in that
        period. Both (N, T) masks hold only those that are seen. Who is seen may depend on the
        context, so a comparison with gaps is balanced by itself."""
        weights = np.zeros(is_control.shape, order="F")
        cutoffs = panel.cohort_cutoffs(start).tolist()
        for period in np.flatnonzero(is_control.any(axis=0)):
            treated, controls = is_treated[:, period], is_control[:, period]
            in_full = (panel.start == start) | (panel.start > cutoffs[period])
            if np.array_equal(treated | controls, in_full):
                weights[:, period] = self.weights[start, cutoffs[period]]
                continue
            weights[:, [period]] = balance(
                self.nuisances.data.design,
                self.nuisances.log.within(controls).weights,
                target_means=_mean_features(self.nuisances, treated)[:, None],
            )
        return weights

    @property
    def faintness(self) -> float:
        log = self.nuisances.log
        return faintness(log, self.nuisances.outcome.predictor.features, log.weights)

    def findings(self, treated: np.ndarray) -> list[Finding]:
        """What is odd in the context, and whether the last to start include units like the others.
        Those count by the (N,) weights `treated`."""
        log = self.nuisances.log
        treated = treated * (log.action == 1)
        if not treated.any():
            return list(log.findings)
        population = replace(log, weights=treated / treated.mean())
        question = replace(Question.of(self.nuisances, population, False), rows=log.weights)
        [found] = counterfactuals(self.nuisances, [question])
        if "no_overlap" not in found.diagnostics.codes:
            return list(log.findings)
        column = self.nuisances.support.leading_column()
        problem = (
            f"{found.diagnostics.unsupported_share:.0%} of the treated are unlike any unit that "
            "stays untreated for long, so their trend without the treatment is a guess. "
            + ("" if column is None else f"Who starts depends most on column {column!r}. ")
            + "Keep the units that have a match."
        )
        return [*log.findings, Finding("no_overlap", problem)]


def _learn_kernel(panel: Panel, settings: Settings) -> Nuisances:
    """A one-step study of the units, from which the features and the checks of overlap come."""
    if (n_units := len(panel.units)) < MIN_ROWS:
        problem = f" needs at least {MIN_ROWS} units to adjust for, and the panel has {n_units}."
        raise InputError(Argument("X"), problem)
    if panel.against_never:
        late_start = len(panel.periods)
    else:
        late_start = int(np.quantile(panel.start, 1 - LATE_SHARE, method="higher"))
        late_start = max(late_start, panel.starts[0] + 1)
    given = Given(
        y=_own_trends(panel, seed=settings.seed),
        action=panel.start < late_start,
        groups=panel.units.clusters,
        sample_weight=panel.weights,
    )
    with warnings.catch_warnings(action="ignore"):  # some would be of the trends, as an outcome
        [(log, space)] = check_log(
            panel.contexts,
            given,
            seed=settings.seed,
            action_type="discrete",
            compact=settings.is_learned,
            is_one_step=False,
        )
    findings = tuple(each for each in log.findings if each.code != "odd_outcome")
    announce(findings, stacklevel=5)
    return Nuisances.fit(replace(log, findings=findings), space, settings)


def _own_trends(panel: Panel, *, seed: int) -> np.ndarray:
    """(N,): the first principal component of what the means by unit, by period and by time since
    the start leave. It is a slope where units drift apart, and a season where they swing."""
    unit, period = np.nonzero(~np.isnan(panel.y))
    left = panel.y[unit, period]
    lag = np.maximum(period - panel.start[unit] + 1, 0)  # 0 for every untreated period
    for _ in range(SWEEPS):
        for codes in period, lag, unit:
            means = np.bincount(codes, left) / np.maximum(np.bincount(codes), 1)
            left = left - means[codes]
    table = np.zeros(panel.y.shape)
    table[unit, period] = left
    return randomized_svd(table, 1, random_state=seed)[0][:, 0]


def _predicted(
    nuisances: Nuisances, changes: np.ndarray, *, index: np.ndarray, is_control: np.ndarray
) -> np.ndarray:
    """(N, m): the controls' regression of (N, m) `changes`, which may have gaps, on the context. It
    is a line in the index, and a held-out ridge fit to what that leaves. A gap leaves 0, which
    draws the fit toward the line, and the balancing weights make up for that."""
    data = nuisances.data
    unit_weights = nuisances.log.weights * is_control
    weights = unit_weights[:, None] * ~np.isnan(changes)
    changes = np.nan_to_num(changes)

    totals = np.maximum(weights.sum(axis=0), np.finfo(float).tiny)
    centred = index[:, None] - index @ weights / totals
    changes = changes - np.sum(weights * changes, axis=0) / totals
    squares = np.sum(weights * centred**2, axis=0) + 1  # with a penalty of one unit's worth
    line = centred * (np.sum(weights * centred * changes, axis=0) / squares)

    left = (weights > 0) * (changes - line)
    if not left.any():
        return line
    blocks = nuisances.outcome.cross_fit.blocks
    rest = held_out_fit(data.design, left, weights=unit_weights, folds=data.folds, blocks=blocks)
    return line + rest


def _mean_features(nuisances: Nuisances, rows: np.ndarray) -> np.ndarray:
    """The features' weighted mean over the units that an (N,) mask selects."""
    weights = nuisances.log.within(rows).weights
    return nuisances.data.design.target_mean(weights=weights).value[:, 0]
