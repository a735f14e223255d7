"""∇J(θ) = E[Q(x, a) ∇log π(a|x)], with Q from the embedding."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cme.actions import Discrete
from cme.actions.targets import Target
from cme.estimation.diagnose import MAX_UNSUPPORTED
from cme.estimation.model import OutcomeModel
from cme.estimation.ridge import by_key, products
from cme.estimation.scan import Block, Scan
from cme.estimation.weights import cell_ridges, kernel_predictions, solve_cells
from cme.linalg.backend import Array, like
from cme.policies import ActionDraws, ParametricPolicy


def _predict(coefficients: Array, block: Block) -> tuple[tuple[()], tuple[Array]]:
    target = block["target"]
    parts = [
        kernel_predictions(block, phi, target.cells, coefficients)
        for phi, _ in block.layers(target)
    ]
    return (), (block.reader.backend.xp.concat(parts, axis=1),)


def _residual_sums(block: Block) -> tuple[tuple[Array, ...], tuple[()]]:
    root, n_cells = np.sqrt(block["start"])[:, None], block.reader.space.n_cells
    scaled, residuals = block.phi * block.put(root), block.put(root * block["residuals"][:, None])
    return (
        products(block.cells, n_cells, scaled),
        products(block.cells, n_cells, scaled, residuals),
    ), ()


def _fitted_residuals(gamma: Array, block: Block) -> tuple[tuple[()], tuple[Array]]:
    return (), (by_key(block.cells, lambda cell, phi: phi @ like(gamma[cell, :], phi), block.phi),)


def residual_fit(
    model: OutcomeModel, share: np.ndarray, residuals: np.ndarray, firmness: float = 1.0
) -> tuple[Array, np.ndarray]:
    """γ = (Φᵀ diag(s) Φ + λI)⁻¹ Φᵀ diag(s) r for residuals r, and sᵢ (rᵢ − φᵢᵀγ).

    The correction Σ wᵢ rᵢ equals μᵀγ plus the sum of the latter, so γ adds to the model.
    `firmness` multiplies λ.
    """
    log, space = model.log, model.space
    start = (
        share if log.propensity is None else share * space.reference(log.action) / log.propensity
    )
    start = start / (start.mean() or 1.0)
    (gram, cross), _ = model.scan.run(
        "Fitting residuals", _residual_sums, start=start, residuals=residuals
    )
    gamma = solve_cells(
        gram, cross[:, :, 0], firmness * cell_ridges(space.cells(log.action), start, space.n_cells)
    )
    fitted = model.scan.run("Fitting residuals", partial(_fitted_residuals, gamma))[1][0]
    return gamma, start * (residuals - fitted)


def _prepare(model: OutcomeModel, policy: Any) -> tuple[ParametricPolicy, ActionDraws, Target]:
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


def _q(model: OutcomeModel, coefficients: Array, draws: ActionDraws, target: Target) -> np.ndarray:
    """Q at the drawn actions, (n, S), in float64 so that finite differences can check it."""
    reader, scan = replace(model.reader, dtype="float64"), model.scan
    if reader.dtype != scan.reader.dtype:
        scan = Scan(reader, scan.table, scan.columns, scan.budget)
    q = scan.run("Predicting", partial(_predict, coefficients), target=target)[1][0]
    if isinstance(model.space, Discrete):  # one column a cell, not one a draw
        return np.take_along_axis(q, model.space.encode(draws.actions), axis=1)
    return q


def embedding_value(model: OutcomeModel, policy: Any) -> float:
    _, draws, target = _prepare(model, policy)
    q = _q(model, model.coefficients, draws, target)
    return float(model.centre + model.scale * np.mean(np.sum(draws.probabilities * q, axis=1)))


def policy_gradient(model: OutcomeModel, policy: Any, corrected: bool) -> np.ndarray:
    policy, draws, target = _prepare(model, policy)
    log, space, X = model.log, model.space, model.log.table.raw
    q, total = _q(model, model.coefficients, draws, target), 0.0
    if corrected:
        residuals = (model.y - model.centre) / model.scale - model.predictions[:, 0]
        gamma, leftover = residual_fit(model, target.share(log.action), residuals)
        in_every_fold = model.settings.backend.xp.stack([gamma[:, :, None]] * model.n_folds)
        q = model.link(q) + _q(model, in_every_fold, draws, target)
        if isinstance(space, Discrete):  # the starting weights move with the policy too
            total = policy.score(X, space.levels[log.action][:, None], leftover[:, None])
    total = total + policy.score(X, draws.actions, draws.probabilities * draws.advantages(q))
    return np.asarray(total) * model.scale / log.n_rows
