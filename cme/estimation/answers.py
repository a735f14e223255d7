"""Where a question can be answered in two ways, both are, and they are set against each other:
with and without the given propensities, or from an experiment and from another log."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from cme.actions import Discrete
from cme.compute.blocks import by_row, one_blas_thread
from cme.data.columns import label_text
from cme.data.given import Sources
from cme.data.units import by_cluster
from cme.estimation.counterfactual import Counterfactual, counterfactuals
from cme.estimation.over_time import with_circumstances
from cme.inference.scores import effective_size
from cme.nuisance.circumstances import has_circumstances
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question
from cme.results.display import shown

DISAGREEMENT = 2.5  # standard errors beyond which two estimates of one value disagree
POWER = 0.84  # standard errors more, for a gap to pass that limit 4 times in 5
SOURCES_DISAGREEMENT = 3.0  # the same for the furthest two of several
NEGLIGIBLE = 0.5  # of an answer's own standard error: a smaller gap changes no decision
HELD_PENALTY = 1_000.0  # in rows: it leaves given propensities all but as they are
SOURCE_ROWS = 25  # effective rows that a source needs for its own answer to be compared


@one_blas_thread()
def answer(nuisances: Nuisances, questions: Sequence[Question]) -> list[Counterfactual]:
    """Answers questions on one population."""
    sources = nuisances.log.sources
    if has_circumstances(nuisances.log):
        found = counterfactuals(nuisances, with_circumstances(nuisances, questions))
    elif sources is not None and 0 < sources.randomized.mean() < 1:
        trial = by_row(partial(np.take, sources.randomized), sources.codes)
        both = counterfactuals(
            nuisances, [q.using(rows) for q in questions for rows in (trial, ~trial)]
        )
        found = list(map(_borrow, both[::2], both[1::2]))
    elif nuisances.log.propensity is not None:
        twins = [way for q in questions for way in (q, q.with_estimated_propensities(nuisances))]
        both = counterfactuals(nuisances, twins)
        found = list(map(_cross_check, both[::2], both[1::2]))
    else:
        found = counterfactuals(
            nuisances, [q.with_estimated_propensities(nuisances) for q in questions]
        )
    found = [_with_sources(each, sources) for each in found] if sources else found
    return [replace(each, question=q) for each, q in zip(found, questions, strict=True)]


def _gap(first: Counterfactual, second: Counterfactual) -> tuple[float, float]:
    """The difference between two answers to one question, and its standard error."""
    return first.value - second.value, float(np.linalg.norm((first.scores - second.scores).terms))


def _cross_check(given: Counterfactual, estimated: Counterfactual) -> Counterfactual:
    gap, error = _gap(estimated, given)
    if abs(gap) <= max(DISAGREEMENT * error, NEGLIGIBLE * given.scores.sampling_error):
        return given
    # Balancing trims the heaviest weights, whose rows are the ones that show a hidden cause. Only
    # for discrete actions do the propensities reach the target without it.
    if isinstance(given.nuisances.space, Discrete) and given.question.on_log is not None:
        (given,) = counterfactuals(given.nuisances, [replace(given.question, penalty=HELD_PENALTY)])
    return given.warned(
        "propensities_disagree",
        f"Without the propensities the estimate would be {shown(estimated.value)}, not "
        f"{shown(given.value)}. Either the logger saw something that the context lacks, and "
        "they correct for it, or the propensities are wrong: check them.",
    )


def _borrow(experiment: Counterfactual, observed: Counterfactual) -> Counterfactual:
    """Moves the experiment's answer toward the other log's, less the more they disagree.

    A bias too small to detect can always hide in the other log, so the scores' spread and the
    diagnostics remain the experiment's.
    """
    (gap, error), own = _gap(observed, experiment), experiment.scores.terms
    # The share that minimises the squared error, with gap² − error² standing for the squared bias.
    share = np.clip(own @ (own - observed.scores.terms) / (max(gap**2, error**2) or 1.0), 0, 1)
    share *= observed.diagnostics.reliable
    weights = (1 - share) * experiment.weights + share * observed.weights
    result = replace(experiment, weights=weights, scores=experiment.scores + share * gap)
    both = (
        f"The observational rows give {shown(observed.value)} and the experiment "
        f"{shown(experiment.value)}"
    )
    if abs(gap) > DISAGREEMENT * error:
        sign = f"{both}, {abs(gap) / error:.1f} standard errors apart."
    elif action := _biased_action(experiment, observed):
        sign = f"{both}, but {action}."
    else:
        return result.noted(
            f"{both}, which agree within chance. That does not clear the observational rows: only "
            f"a bias in their answer of {shown((DISAGREEMENT + POWER) * error, 2)} or more would "
            "show 4 times in 5."
        )
    return result.warned(
        "experiment_disagrees",
        f"{sign} The observational rows are probably confounded by something outside the context. "
        f"They get {share:.0%} of the weight. To be free of them, fit the experiment alone.",
    )


def _biased_action(experiment: Counterfactual, observed: Counterfactual) -> str | None:
    """The action on whose outcome the two differ beyond chance, in words.

    A hidden cause flatters the actions that it favours and wrongs the others, so that most of its
    bias cancels in a policy's value, and shows far sooner in one action's.
    """
    nuisances, sides = experiment.nuisances, (observed.weights, experiment.weights)
    if not isinstance(nuisances.space, Discrete):
        return None
    cells, count, residuals = (
        nuisances.data.cells.codes,
        nuisances.space.n_cells,
        nuisances.outcome.residuals,
    )
    compared, means, terms = np.ones(count, dtype=bool), [], []
    for weights in sides:
        total, square, moved = (
            np.bincount(cells, weights * v, count) for v in (1, weights, residuals)
        )
        compared &= total**2 > SOURCE_ROWS * square
        total = np.where(total, total, np.inf)
        means.append(moved / total)
        mean, size = (by_row(partial(np.take, each), cells) for each in (means[-1], total))
        terms.append(weights / size * (residuals - mean))
    if not compared.any():
        return None
    gaps, change, groups = means[0] - means[1], terms[0] - terms[1], nuisances.log.groups
    if groups is None:
        variances = np.bincount(cells, change**2, count)
    else:
        own = (
            by_cluster(change * (cells == c), groups) if compared[c] else 0 for c in range(count)
        )
        variances = np.array([np.sum(each**2) for each in own])
    sizes = compared * np.abs(gaps) / np.sqrt(np.where(variances, variances, np.inf))
    errors, gap = sizes[cell := sizes.argmax()], gaps[cell]
    if errors <= -ndtri(ndtr(-DISAGREEMENT) / compared.sum()):  # Bonferroni
        return None
    return (
        f"under the action {label_text(nuisances.space.levels[cell])} their outcomes are "
        f"{shown(abs(gap), 2)} {'higher' if gap > 0 else 'lower'}, by {errors:.1f} standard errors"
    )


def _with_sources(result: Counterfactual, sources: Sources) -> Counterfactual:
    rows, residuals, groups = [], result.nuisances.outcome.residuals, result.nuisances.log.groups
    direct = result.value - result.weights @ residuals / len(residuals)
    for code, randomized in enumerate(sources.randomized):
        own = sources.codes == code
        weights = result.weights * own
        # What this source alone would add to the model's prediction, and the error of that.
        shares = weights / (weights.sum() or np.nan)
        shift, size = shares @ residuals, effective_size(weights)
        error = np.linalg.norm(by_cluster(shares * (residuals - shift), groups))
        rows.append((own.sum(), randomized, weights.mean(), size, direct + shift, error))
    names = ["rows", "randomized", "weight", "effective_sample_size", "value", "stderr"]
    table = pd.DataFrame(rows, index=pd.Index(sources.names, name="source"), columns=names)
    result = replace(result, diagnostics=replace(result.diagnostics, sources=table))
    large = table.effective_sample_size > SOURCE_ROWS
    if len(peers := table[large & (table.randomized == table.randomized.all())]) > 1:
        low, high = peers.loc[peers.value.idxmin()], peers.loc[peers.value.idxmax()]
        if high.value - low.value > SOURCES_DISAGREEMENT * np.hypot(low.stderr, high.stderr):
            return result.warned(
                "sources_disagree",
                f"The sources '{low.name}' and '{high.name}' disagree ({shown(low.value)} "
                f"against {shown(high.value)}). One may be confounded, or outcomes differ between "
                "them: evaluate them apart, or add the source to the context.",
            )
    return result
