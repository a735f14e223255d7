"""Uniform landmarks against randomly pivoted Cholesky, by the ridge fit's held-out error."""

from __future__ import annotations

import numpy as np
import pandas as pd
from _common import parser, rmse, seeds, show

from cme.compute.nystrom import Nystrom, choose_landmarks, pivot_landmarks
from cme.kernels import Gaussian
from evaluation.simulated.discrete import Smooth


def main() -> None:
    options, rows = parser(__doc__, []).parse_args(), []
    n, rank = (300, 20) if options.quick else (5000, 250)
    for d in (3, 6, 20):
        for seed in seeds(options, 10):
            world, rng, kernel = (
                Smooth(d, seed=seed),
                np.random.default_rng(seed),
                Gaussian(0.5 * d**0.5),
            )
            X, new = world.contexts(n, rng), world.contexts(n, rng)
            y, row = world.means(X)[:, 0] + rng.standard_normal(n), {"columns": float(d)}
            for name, points in (
                ("uniform", choose_landmarks(X, rank, rng)),
                ("pivoted", pivot_landmarks(kernel, X, rank, rng)),
            ):
                basis = Nystrom(kernel, points)
                phi = basis(X)
                beta = np.linalg.solve(phi.T @ phi + 0.3 * np.eye(basis.rank), phi.T @ y)
                row[name] = rmse(basis(new) @ beta - world.means(new)[:, 0])
            rows.append(row)
    show(f"RMSE at n = {n:,}, rank {rank}", pd.DataFrame(rows).groupby("columns").mean())


if __name__ == "__main__":
    main()
