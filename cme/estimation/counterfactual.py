"""Requests become counterfactuals: weights, a value, and the terms of its variance."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from cme.estimation.diagnose import diagnose, effective_size, sample_problems
from cme.estimation.model import OutcomeModel
from cme.estimation.request import Population, Request
from cme.estimation.weights import weigh
from cme.results.diagnostics import Diagnostics

DISAGREEMENT = 2.5
"""Standard errors beyond which two estimates of one value are said to disagree."""


def by_group(values: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    return values if groups is None else np.bincount(groups, values)


@dataclass(frozen=True, eq=False)
class Counterfactual:
    """value = mean(focus · direct) + mean(weights · residuals).

    `noise_weights` give the standard error; they differ from `weights` only when an experiment
    is combined with another log. `is_logged` marks the log's own outcomes.
    """

    model: OutcomeModel
    request: Request
    weights: np.ndarray
    direct: np.ndarray
    diagnostics: Diagnostics
    noise_weights: np.ndarray
    is_logged: bool = False

    @property
    def value(self) -> float:
        direct = self.request.population.focus @ self.direct / len(self.direct)
        return float(direct + self.weights @ self.model.residuals / len(self.weights))

    def about(self, subject: str) -> Counterfactual:
        return replace(self, diagnostics=self.diagnostics.about(subject))

    def terms(self) -> np.ndarray:
        """Independent terms, one a group, whose squares sum to the value's variance."""
        population, groups = self.request.population, self.model.log.groups
        correction = self.noise_weights * self.model.residuals / len(self.weights)
        direct = population.focus * self.direct / len(self.direct)
        share = population.focus / len(self.direct)
        if population.is_log:
            return by_group(direct + correction - share * (direct.sum() + correction.sum()), groups)
        own = by_group(direct - share * direct.sum(), population.groups)
        return np.append(by_group(correction - correction.mean(), groups), own)


def logged(model: OutcomeModel) -> Counterfactual:
    """What did happen."""
    population, ones = Population.of(model), np.ones(model.log.n_rows)
    target = model.space.repeat(model.log.action)
    problems = tuple(sample_problems(model, ones))
    diagnostics = Diagnostics(not problems, problems, float(len(ones)), 0.0)
    request = Request(population, target, target, ones)
    return Counterfactual(model, request, ones, model.y - model.residuals, diagnostics, ones, True)


def answer(model: OutcomeModel, requests: list[Request]) -> list[Counterfactual]:
    """Answers requests on one population, in passes that they share as far as memory allows."""
    plans = [_plan(model, request) for request in requests]
    flat = [request for plan in plans for request in plan.values()]
    held = 80 * model.log.n_rows + 24 * model.space.n_cells * model.reader.features.width**2
    step = max(1, model.settings.budget // held)
    answers = {}
    for batch in (flat[start : start + step] for start in range(0, len(flat), step)):
        for request, weighting in zip(batch, weigh(model, batch), strict=True):
            checks, weights = diagnose(model, request, weighting), weighting.weights
            answers[request] = Counterfactual(
                model, request, weights, weighting.direct, checks, weights
            )
    return [
        _combine(request, {role: answers[part] for role, part in plan.items()})
        for request, plan in zip(requests, plans, strict=True)
    ]


def _plan(model: OutcomeModel, request: Request) -> dict[str, Request]:
    """The estimates that one answer is made from."""
    sources = model.log.sources
    if sources is not None and 0 < sources.randomized.mean() < 1:
        trial = sources.randomized[sources.codes]
        return {"experiment": request.using(trial), "observed": request.using(~trial)}
    if request.plain_tilt is not None:
        return {"all": request, "plain": request.unaided(model)}
    return {"all": request.unaided(model)}


def _gap(first: Counterfactual, second: Counterfactual) -> tuple[float, float]:
    """The difference between two answers to one request, and its standard error."""
    return first.value - second.value, float(np.linalg.norm(first.terms() - second.terms()))


def _combine(request: Request, parts: dict[str, Counterfactual]) -> Counterfactual:
    if "experiment" in parts:
        result = _borrow(parts["experiment"], parts["observed"])
    else:
        result = parts["all"]
    if "plain" in parts:
        gap, error = _gap(parts["plain"], result)
        if abs(gap) > max(DISAGREEMENT * error, 0.5 * np.linalg.norm(result.terms())):
            result = _noted(
                result,
                f"Without the propensities the estimate would be {parts['plain'].value:.4g}, not "
                f"{result.value:.4g}. Either the logger saw something that the context lacks, and "
                "they correct for it, or the propensities are wrong: check them.",
            )
    return replace(_with_sources(result), request=request)


def _noted(result: Counterfactual, note: str) -> Counterfactual:
    warnings = (*result.diagnostics.warnings, note)
    return replace(result, diagnostics=replace(result.diagnostics, warnings=warnings))


def _borrow(experiment: Counterfactual, observed: Counterfactual) -> Counterfactual:
    """Moves the experiment's answer toward the other log's, less the more they disagree.

    A bias too small to detect can always hide in the other log, so the standard error and the
    diagnostics remain the experiment's.
    """
    gap, error = _gap(observed, experiment)
    own = experiment.terms()
    # The share that minimises the squared error, with gap² − error² standing for the squared bias.
    share = np.clip(own @ (own - observed.terms()) / (max(gap**2, error**2) or 1.0), 0, 1)
    share *= observed.diagnostics.reliable
    result = replace(
        experiment, weights=(1 - share) * experiment.weights + share * observed.weights
    )
    if abs(gap) <= DISAGREEMENT * error:
        return result
    return _noted(
        result,
        f"The observational rows give {observed.value:.4g} and the experiment "
        f"{experiment.value:.4g}, {abs(gap) / error:.1f} standard errors apart. They are probably "
        f"confounded by something outside the context, so they get {share:.0%} of the weight.",
    )


def _with_sources(result: Counterfactual) -> Counterfactual:
    sources, residuals = result.model.log.sources, result.model.residuals
    if sources is None:
        return result
    rows, terms, groups = [], [], result.model.log.groups
    for code, randomized in enumerate(sources.randomized):
        own = sources.codes == code
        weights = result.weights * own
        # What this source alone would add to the model's prediction, and the error of that.
        shift = weights @ residuals / (weights.sum() or np.nan)
        terms.append(by_group(weights * (residuals - shift), groups) / (weights.sum() or np.nan))
        value = result.value + shift - result.weights @ residuals / len(residuals)
        size = effective_size(weights)
        rows.append((own.sum(), randomized, weights.mean(), size, value, np.linalg.norm(terms[-1])))
    names = ["rows", "randomized", "weight", "effective_sample_size", "value", "stderr"]
    table = pd.DataFrame(rows, index=pd.Index(sources.names, name="source"), columns=names)
    result = replace(result, diagnostics=replace(result.diagnostics, sources=table))
    peers = table[(table.effective_sample_size > 25) & (table.randomized == table.randomized.all())]
    if len(peers) > 1:
        low, high = peers.loc[peers.value.idxmin()], peers.loc[peers.value.idxmax()]
        if high.value - low.value > (DISAGREEMENT + 0.5) * np.hypot(low.stderr, high.stderr):
            return _noted(
                result,
                f"The sources '{low.name}' and '{high.name}' disagree ({low.value:.4g} against "
                f"{high.value:.4g}). One may be confounded, or outcomes differ between them: "
                "evaluate them apart, or add the source to the context.",
            )
    return result
