"""A log from several sources: an experiment beside observational rows, and each source's answer."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from cme.actions import Discrete
from cme.checks.size import MIN_EFFECTIVE_ROWS
from cme.compute.blocks import by_row
from cme.data.columns import label_text
from cme.data.given import Sources
from cme.data.units import by_cluster
from cme.estimation.counterfactual import DISAGREEMENT, Counterfactual
from cme.inference.scores import BEYOND_CHANCE, effective_size
from cme.results.display import shown

POWER_MARGIN = 0.84  # standard errors past a test's limit, at which a gap shows 4 times in 5


def combined_with_experiment(
    *, experiment: Counterfactual, observational: Counterfactual
) -> Counterfactual:
    """The experiment's answer E, moved toward the observational one O by the share

        Cov(E, E − O) / max((O − E)², Var(O − E)),    kept between 0 and 1.

    That minimises the squared error, if (O − E)² − Var(O − E) is the square of O's bias. A bias too
    small to detect can always hide in O, so the scores' spread and the diagnostics remain E's.
    """
    gap, error = observational.gap_from(experiment)
    terms = experiment.scores.terms
    covariance = terms @ (terms - observational.scores.terms)
    share = np.clip(covariance / (max(gap**2, error**2) or 1.0), 0, 1)
    share *= observational.diagnostics.reliable
    result = replace(
        experiment,
        weights=(1 - share) * experiment.weights + share * observational.weights,
        scores=experiment.scores + share * gap,
    )

    both = (
        f"The observational rows give {shown(observational.value)} and the experiment "
        f"{shown(experiment.value)}"
    )
    if abs(gap) > DISAGREEMENT * error:
        evidence = f"{both}, {abs(gap) / error:.1f} standard errors apart."
    elif within_action := _disagreement_within_an_action(experiment, observational):
        evidence = f"{both}, but {within_action}."
    else:
        detectable = (DISAGREEMENT + POWER_MARGIN) * error
        return result.noted(
            f"{both}, which agree within chance. That does not clear the observational rows: only "
            f"a bias in their answer of {shown(detectable, 2)} or more would show 4 times in 5."
        )
    return result.warned(
        "experiment_disagrees",
        f"{evidence} The observational rows are probably confounded by something outside the "
        f"context. They get {share:.0%} of the weight. To be free of them, fit the experiment "
        "alone.",
    )


class _ResidualsByAction(NamedTuple):
    """The weighted mean residual of each of K discrete actions, under one answer's weights.

    Attributes:
        means: (K,).
        terms: (n,): each row's part in the error of its own action's mean.
        is_measured: (K,): whether the action has enough effective rows to be compared.
    """

    means: np.ndarray
    terms: np.ndarray
    is_measured: np.ndarray

    @classmethod
    def of(cls, answer: Counterfactual) -> _ResidualsByAction:
        """From an answer's weights, and its outcome model's residuals."""
        cells = answer.nuisances.data.cells
        weights = answer.weights
        residuals = answer.nuisances.outcome.residuals
        totals = cells.sums(weights)
        is_measured = totals**2 > MIN_EFFECTIVE_ROWS * cells.sums(weights * weights)
        totals = np.where(totals, totals, np.inf)
        means = cells.sums(weights * residuals) / totals
        row_total = by_row(partial(np.take, totals), cells.codes)
        row_mean = by_row(partial(np.take, means), cells.codes)
        return cls(means, weights / row_total * (residuals - row_mean), is_measured)


def _disagreement_within_an_action(
    experiment: Counterfactual, observational: Counterfactual
) -> str | None:
    """Words for the action on whose outcome the two differ most, if that is beyond chance.

    A hidden cause flatters the actions that it favours and wrongs the others, so that most of its
    bias cancels in a policy's value, and shows far sooner in one action's.
    """
    nuisances = experiment.nuisances
    if not isinstance(nuisances.space, Discrete):
        return None
    observed = _ResidualsByAction.of(observational)
    randomized = _ResidualsByAction.of(experiment)
    is_compared = observed.is_measured & randomized.is_measured
    if not is_compared.any():
        return None

    gaps = observed.means - randomized.means
    terms = observed.terms - randomized.terms
    cells = nuisances.data.cells
    if nuisances.log.groups is None:
        variances = cells.sums(terms**2)
    else:
        variances = np.zeros(len(gaps))
        for cell in np.flatnonzero(is_compared).tolist():
            by_group = by_cluster(terms * (cells.codes == cell), nuisances.log.groups)
            variances[cell] = np.sum(by_group**2)

    z = is_compared * np.abs(gaps) / np.sqrt(np.where(variances, variances, np.inf))
    worst = z.argmax()
    if z[worst] <= -ndtri(ndtr(-DISAGREEMENT) / is_compared.sum()):  # Bonferroni
        return None
    return (
        f"under the action {label_text(nuisances.space.levels[worst])} their outcomes are "
        f"{shown(abs(gaps[worst]), 2)} {'higher' if gaps[worst] > 0 else 'lower'}, by "
        f"{z[worst]:.1f} standard errors"
    )


def with_source_table(answer: Counterfactual, sources: Sources) -> Counterfactual:
    """The answer with a table of what each source alone says. It gets a warning if two sources
    disagree, among the observational ones or, if there are none, among the experiments."""
    table = _source_table(answer, sources)
    answer = replace(answer, diagnostics=replace(answer.diagnostics, sources=table))
    is_large = table.effective_sample_size > MIN_EFFECTIVE_ROWS
    compared = table[is_large & (table.randomized == table.randomized.all())]
    if len(compared) < 2:
        return answer
    low = compared.loc[compared.value.idxmin()]
    high = compared.loc[compared.value.idxmax()]
    if high.value - low.value > BEYOND_CHANCE * np.hypot(low.stderr, high.stderr):
        return answer.warned(
            "sources_disagree",
            f"The sources '{low.name}' and '{high.name}' disagree ({shown(low.value)} "
            f"against {shown(high.value)}). One may be confounded, or outcomes differ between "
            "them: evaluate them apart, or add the source to the context.",
        )
    return answer


def _source_table(answer: Counterfactual, sources: Sources) -> pd.DataFrame:
    """A row for each source. Its `value` is the model's mean prediction, corrected by the weighted
    residuals of that source alone, and its `stderr` is that of the correction."""
    residuals = answer.nuisances.outcome.residuals
    groups = answer.nuisances.log.groups
    prediction = answer.value - answer.weights @ residuals / len(residuals)
    rows = []
    for code, randomized in enumerate(sources.randomized):
        in_source = sources.codes == code
        weights = answer.weights * in_source
        shares = weights / (weights.sum() or np.nan)
        correction = shares @ residuals
        row = {
            "rows": in_source.sum(),
            "randomized": randomized,
            "weight": weights.mean(),
            "effective_sample_size": effective_size(weights),
            "value": prediction + correction,
            "stderr": np.linalg.norm(by_cluster(shares * (residuals - correction), groups)),
        }
        rows.append(row)
    return pd.DataFrame(rows, index=pd.Index(sources.names, name="source"))
