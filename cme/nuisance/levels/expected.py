"""The effect on the outcome to expect of a small level, from its size and its regressors' means.

It is the prior mean toward which the level's own effect is shrunk, and all actions share it. The
features alone would take it as a line for each action, and carry that line's error into the levels
that lack the action.
"""

from __future__ import annotations

import numpy as np

from cme.compute.ridge import Ridge
from cme.nuisance.levels.means import LevelMeans

CURVE_PENALTY = 1.0  # in rows: the ridge penalty on each coefficient of a fit across the levels
POWERS = (1, 2, 3)


def expected_effects(
    level_means: LevelMeans, residuals: np.ndarray, *, within: list[np.ndarray]
) -> np.ndarray:
    """(levels,): the fit of the levels' mean `residuals` to a cubic in each regressor's mean m.

    With t = tanh(m / (2 sd(m))), which tames far means, and the level's `shrinkages` s₁ and s₂:

        mean residual − Σ slope · m  ≈  Σ_jk β_jk c_j s_k,    c = (1, t, t², t³, …),  s₀ = 1

    Each regressor's slope is that within the levels, so its part is no effect of the level.
    `within` holds what the means leave of each regressor, (n,) like the residuals.

    The result is 0 for a term of slopes, and where few levels are small.
    """
    rows, shrinkages = level_means.rows, level_means.shrinkages
    if not shrinkages or not level_means.means or rows.term.carrier:
        return np.zeros(len(rows.levels))
    sums = rows.sums(residuals)
    curves = [np.ones(len(sums))]
    for mean, regressor in zip(level_means.means, within, strict=True):
        # The residuals' slope on the regressor within a level may change with the level's mean.
        # It is taken as a line in that mean, shrunk toward 0 where the level is small.
        slopes = _fit_across_levels(
            np.array([np.ones(len(mean)), mean * (1 - shrinkages[0])]),
            sums=rows.sums(regressor * residuals),
            sizes=rows.sums(regressor * regressor),
        )
        sums = sums - slopes * mean * rows.sizes
        tamed = np.tanh(mean / (2 * mean.std() or 1.0))
        curves += [tamed**power for power in POWERS]
    by_size = [curve * shrinkage for curve in curves for shrinkage in shrinkages]
    return _fit_across_levels(np.array(curves + by_size), sums=sums, sizes=rows.sizes)


def _fit_across_levels(basis: np.ndarray, *, sums: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """(levels,): the ridge fit of each level's `sums` / `sizes`, weighted by its size.

    For the (k, levels) `basis` B, it is  Bᵀ (B diag(sizes) Bᵀ + λI)⁻¹ B sums,  λ = `CURVE_PENALTY`.
    """
    gram = (basis * sizes) @ basis.T
    coefficients = Ridge.factor(gram, penalty=CURVE_PENALTY).solve(basis @ sums)
    return np.asarray(coefficients @ basis)
