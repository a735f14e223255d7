"""∇J(θ) = E[Q(x, a) ∇log π(a|x)], with Q from the embedding."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from cme.actions import ActionSpace, Discrete
from cme.actions.targets import Target
from cme.checks.overlap import MAX_UNSUPPORTED
from cme.compute.design import Design, PerRow, together
from cme.compute.products import Block, Split
from cme.data.table import TableLike
from cme.features.link import Link
from cme.nuisance.levels import LevelEffects
from cme.nuisance.outcome import OutcomeRegression
from cme.nuisance.question import PENALTY
from cme.nuisance.weights import cell_ridge
from cme.policies import ActionDraws, ParametricPolicy, PolicyLike


def residual_fit(
    outcome: OutcomeRegression, share: np.ndarray, residuals: np.ndarray, penalty: float = PENALTY
) -> tuple[np.ndarray, np.ndarray]:
    """The ridge fit to residuals r with starting weights s, and what it leaves of them.

    It gives γ = (Φᵀ diag(s) Φ + λI)⁻¹Φᵀ diag(s) r, (C, r, 1), and sᵢ(rᵢ − φᵢᵀγ), (n,). `share` is
    the policy's probability of each logged action. The doubly robust correction Σ wᵢrᵢ equals μᵀγ
    plus the sum of the latter, so γ can be added to the model.
    """
    log, design, cells = outcome.data.log, outcome.data.design, outcome.data.cells
    start = share * log.weights * outcome.seen
    if log.propensity is not None:
        start = start * outcome.data.space.reference(log.action) / log.propensity
    start = start / (start.mean() or 1.0)
    gram = design.gram(start, cells)
    cross = design.cross((start * residuals)[:, None], cells)
    together("Fitting residuals", gram, cross)
    total, square = cells.sums(start), cells.sums(start**2)
    gamma = cell_ridge(gram.value, total=total, square=square, penalty=penalty).solve(cross.value)
    return gamma, start * (residuals - design.apply(gamma, cells).value.joined()[:, 0])


def _predict(
    coefficients: np.ndarray, levels: LevelEffects, block: Block, target: Target, folds: Split
) -> PerRow:
    """On one block: Q at each of the target's actions, by each row's held-out coefficients."""
    of_target = coefficients[..., 0][:, target.cells].swapaxes(1, 2)
    q = np.hstack([layer.apply(of_target, folds) for layer, _ in block.under(target)])
    return PerRow([q + levels(block.host_x, target.cells[None], folds.codes) if levels else q])


@dataclass(frozen=True, eq=False)
class _Drawn:
    """A policy's draws on some logged rows: all of them in memory, or a block of a Dask table."""

    space: ActionSpace
    policy: ParametricPolicy
    X: TableLike
    draws: ActionDraws
    target: Target
    features: Design | Block
    folds: Split

    @classmethod
    def of(
        cls,
        space: ActionSpace,
        policy: ParametricPolicy,
        X: TableLike,
        seed: int,
        features: Design | Block,
        folds: Split,
    ) -> _Drawn:
        draws = policy.draw(X, np.random.default_rng(seed))
        return cls(
            space, policy, X, draws, target=space.from_draws(draws), features=features, folds=folds
        )

    def q(self, coefficients: np.ndarray, levels: LevelEffects) -> np.ndarray:
        """Q at the drawn actions, (n, S)."""
        step = partial(_predict, coefficients, levels)
        if isinstance(self.features, Block):
            q = step(self.features, target=self.target, folds=self.folds).joined()
        else:
            q = self.features.sum(step, target=self.target, folds=self.folds).value.joined()
        if isinstance(self.space, Discrete):  # one column a cell, not one a draw
            return np.take_along_axis(q, self.space.encode(self.draws.actions), axis=1)
        return q


def _on_block(
    step: Callable[..., Any],
    space: ActionSpace,
    policy: ParametricPolicy,
    block: Block,
    folds: Split,
    uniforms: np.ndarray,
    **columns: np.ndarray,
) -> Any:
    """`step` on one block of a Dask table, with the policy's draws there."""
    seed = int(uniforms[0] * 2**53)  # each pass sees the same draws, and blocks see different ones
    return step(
        _Drawn.of(space, policy, block.data, seed=seed, features=block, folds=folds), **columns
    )


def _over_log(
    outcome: OutcomeRegression, policy: PolicyLike, step: Callable[..., Any], **columns: np.ndarray
) -> Any:
    """`step(drawn, **columns)`, summed over the log. In float64, for finite differences."""
    if not all(hasattr(policy, name) for name in ("parameters", "draw", "score")):
        raise ValueError(
            "A gradient needs a policy with parameters, draw and score: see cme.policies."
        )
    data = outcome.data
    log, space, design, folds = data.log, data.space, data.design, data.folds
    policy = space.checked(policy)
    if design.featurizer.dtype != "float64":
        design = replace(design, featurizer=replace(design.featurizer, dtype="float64"))
    if log.table.in_memory:
        drawn = _Drawn.of(
            space, policy, log.table.raw, seed=data.settings.seed, features=design, folds=folds
        )
        return step(drawn, **columns)
    on_block = partial(_on_block, step, space, policy)
    return design.sum(on_block, folds=folds, uniforms=log.uniforms, **columns).value


def _mean(outcome: OutcomeRegression, total: Any, outside: float) -> Any:
    """A sum in standard units as a mean in the outcome's. `outside` counts unsupported rows."""
    if (share := outside / outcome.data.log.n_rows) > MAX_UNSUPPORTED:
        warnings.warn(
            f"{share:.0%} of this policy's actions lie beyond anything in the log, "
            "so its gradient is a guess. Check evaluate(policy).diagnostics.",
            stacklevel=4,
        )
    return total * outcome.scale / outcome.data.log.n_rows


def _value(
    coefficients: np.ndarray, levels: LevelEffects, drawn: _Drawn, weights: np.ndarray
) -> tuple[float, float]:
    """Σᵢ weightᵢ Σₐ π(a | xᵢ) Q(xᵢ, a), and the summed probability of actions beyond the log."""
    values = np.sum(drawn.draws.probabilities * drawn.q(coefficients, levels), axis=1)
    return float(weights @ values), float(drawn.target.outside.sum())


def embedding_value(outcome: OutcomeRegression, policy: PolicyLike) -> float:
    """J(θ) = E[Σₐ π(a | x) Q(x, a)], whose gradient is the uncorrected `policy_gradient`."""
    step = partial(_value, outcome.predictor.coefficients, outcome.predictor.level_effects)
    total, outside = _over_log(outcome, policy, step, weights=outcome.data.log.weights)
    return float(outcome.centre + _mean(outcome, total, outside))


def _share(drawn: _Drawn, action: np.ndarray) -> PerRow:
    return PerRow([drawn.target.share(action)])


def _gradient(
    coefficients: np.ndarray,
    levels: LevelEffects,
    correction: tuple[Link, np.ndarray] | None,
    drawn: _Drawn,
    weights: np.ndarray,
    action: np.ndarray | None = None,
    leftover: np.ndarray | None = None,
) -> tuple[np.ndarray, float]:
    """Σᵢ weightᵢ Σₐ π Q ∇log π on some rows, and the summed probability of actions beyond the log.

    With a `correction` (link, γ), Q is link(the model) + φᵀγ. `leftover` is from `residual_fit`.
    """
    policy = drawn.policy
    draws = drawn.draws
    q = drawn.q(coefficients, levels)
    if correction:
        link, gamma = correction
        q = link(q) + drawn.q(np.broadcast_to(gamma, coefficients.shape), LevelEffects())
    mass = weights[:, None] * draws.probabilities
    total = policy.score(drawn.X, draws.actions, mass * draws.advantages(q))
    if isinstance(drawn.space, Discrete) and leftover is not None:
        # The starting weights move with the policy too.
        logged = drawn.space.levels[action][:, None]
        total = total + policy.score(drawn.X, logged, leftover[:, None])
    return np.array(total, dtype=float), float(drawn.target.outside.sum())


def policy_gradient(outcome: OutcomeRegression, policy: PolicyLike, corrected: bool) -> np.ndarray:
    """∇J(θ), shaped like the policy's parameters. If `corrected`, it is doubly robust."""
    log, predictor, correction = outcome.data.log, outcome.predictor, None
    columns = {"weights": log.weights}
    share = np.ones_like(log.weights)
    if corrected:
        if isinstance(outcome.data.space, Discrete):
            share = _over_log(outcome, policy, _share, action=log.action).joined()
        residuals = (outcome.y - outcome.centre) / outcome.scale - outcome.kernel_predictions
        gamma, leftover = residual_fit(outcome, share, residuals)
        correction = predictor.link, gamma
        columns |= {"action": log.action, "leftover": leftover}
    step = partial(_gradient, predictor.coefficients, predictor.level_effects, correction)
    total, outside = _over_log(outcome, policy, step, **columns)
    return np.asarray(_mean(outcome, total, outside))
