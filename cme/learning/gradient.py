"""∇J(θ) = E[Q(x, a) ∇log π(a|x)], with Q from the embedding."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import partial

import numpy as np

from cme.actions import Discrete
from cme.actions.targets import Target
from cme.checks.overlap import MAX_UNSUPPORTED
from cme.linalg.design import Block, PerRow, Split, together
from cme.nuisance.outcome import OutcomeModel
from cme.nuisance.question import PENALTY
from cme.nuisance.weights import cell_ridge
from cme.policies import ActionDraws, ParametricPolicy, PolicyLike


def residual_fit(
    model: OutcomeModel, share: np.ndarray, residuals: np.ndarray, penalty: float = PENALTY
) -> tuple[np.ndarray, np.ndarray]:
    """γ = (Φᵀ diag(s) Φ + λI)⁻¹ Φᵀ diag(s) r for residuals r, (C, r, 1); and sᵢ (rᵢ − φᵢᵀγ).

    The correction Σ wᵢ rᵢ equals μᵀγ plus the sum of the latter, so γ adds to the model.
    """
    log, design, cells = model.log, model.design, model.cells
    start = share * log.weights * model.seen
    if log.propensity is not None:
        start = start * model.space.reference(log.action) / log.propensity
    start = start / (start.mean() or 1.0)
    gram, cross = design.gram(start, cells), design.cross(np.c_[start * residuals], cells)
    together("Fitting residuals", gram, cross)
    gamma = cell_ridge(gram.value, cells, start, penalty).solve(cross.value)
    return gamma, start * (residuals - design.apply(gamma, cells).value.joined()[:, 0])


def _predict(coefficients: np.ndarray, block: Block, target: Target, folds: Split) -> PerRow:
    own = coefficients[..., 0][:, target.cells].swapaxes(1, 2)
    return PerRow([np.hstack([layer.apply(own, folds) for layer, _ in block.under(target)])])


def _prepare(
    model: OutcomeModel, policy: PolicyLike
) -> tuple[ParametricPolicy, ActionDraws, Target]:
    if not all(hasattr(policy, name) for name in ("parameters", "draw", "score")):
        raise ValueError(
            "A gradient needs a policy with parameters, draw and score: see cme.policies."
        )
    if not model.log.table.in_memory:
        raise ValueError("Gradients need the log in memory. Fit on a sample of the Dask table.")
    policy = model.space.checked(policy)
    draws = policy.draw(model.log.table.raw, np.random.default_rng(model.settings.seed))
    target = model.space.from_draws(draws)
    if target.outside.mean() > MAX_UNSUPPORTED:
        warnings.warn(
            f"{target.outside.mean():.0%} of this policy's actions lie beyond anything in the log, "
            "so its gradient is a guess. Check evaluate(policy).diagnostics.",
            stacklevel=4,
        )
    return policy, draws, target


def _q(
    model: OutcomeModel, coefficients: np.ndarray, draws: ActionDraws, target: Target
) -> np.ndarray:
    """Q at the drawn actions, (n, S), in float64 so that finite differences can check it."""
    design = model.design
    if design.featurizer.dtype != "float64":
        design = replace(design, featurizer=replace(design.featurizer, dtype="float64"))
    q = design.sum(partial(_predict, coefficients), target=target, folds=model.folds).value.joined()
    if isinstance(model.space, Discrete):  # one column a cell, not one a draw
        return np.take_along_axis(q, model.space.encode(draws.actions), axis=1)
    return q


def embedding_value(model: OutcomeModel, policy: PolicyLike) -> float:
    _, draws, target = _prepare(model, policy)
    q = _q(model, model.predictor.coefficients, draws, target)
    return float(
        model.centre
        + model.scale * np.mean(model.log.weights * np.sum(draws.probabilities * q, axis=1))
    )


def policy_gradient(model: OutcomeModel, policy: PolicyLike, corrected: bool) -> np.ndarray:
    policy, draws, target = _prepare(model, policy)
    log, space, X = model.log, model.space, model.log.table.raw
    q, total = _q(model, model.predictor.coefficients, draws, target), 0.0
    if corrected:
        residuals = (model.y - model.centre) / model.scale - model.predictions[:, 0]
        gamma, leftover = residual_fit(model, target.share(log.action), residuals)
        in_every_fold = np.broadcast_to(gamma, model.predictor.coefficients.shape)
        q = model.predictor.link(q) + _q(model, in_every_fold, draws, target)
        if isinstance(space, Discrete):  # the starting weights move with the policy too
            total = policy.score(X, space.levels[log.action][:, None], leftover[:, None])
    mass = log.weights[:, None] * draws.probabilities
    total = total + policy.score(X, draws.actions, mass * draws.advantages(q))
    return np.asarray(total) * model.scale / log.n_rows
