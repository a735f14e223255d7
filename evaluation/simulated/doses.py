"""Simulated logs with a continuous action."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.stats import norm

from evaluation.simulated.discrete import SimulatedLog


def dose_curve(n: int, seed: int, n_columns: int = 100) -> SimulatedLog:
    """Colangelo and Lee's design. The dose d for everyone is worth `dose_curve_truth(d)`."""
    rng = np.random.default_rng(seed)
    covariance = np.eye(n_columns) + 0.5 * (np.eye(n_columns, k=1) + np.eye(n_columns, k=-1))
    X = rng.standard_normal((n, n_columns)) @ np.linalg.cholesky(covariance).T
    index, noise = X @ (1 / np.arange(1, n_columns + 1) ** 2), rng.standard_normal(n)
    dose = norm.cdf(3 * index) + 0.75 * noise
    y = 1.2 * dose + 1.2 * index + dose**2 + dose * X[:, 0] + rng.standard_normal(n)
    return SimulatedLog(X, dose, y, norm.pdf(noise) / 0.75)


def dose_curve_truth(dose: Any) -> Any:
    return 1.2 * dose + dose**2
