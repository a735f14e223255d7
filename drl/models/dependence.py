"""A test of whether residuals can be predicted, with a sequence's steps as one cluster."""

from __future__ import annotations

import torch
from scipy.stats import chi2
from torch import Tensor


def dependence(residuals: Tensor, regressors: Tensor, mask: Tensor) -> tuple[float, float]:
    """The largest variance of a residual column that the regressors explain, and a p-value.

    The shapes are (n, T, columns), (n, T, regressors) and (n, T). Each column gets a score test
    that needs no equal variances, and Bonferroni's rule joins them.
    """
    count = int(mask.sum())
    if count < 2:
        return 0.0, 1.0
    y, x = (
        (v.double() - v[mask].double().mean(0)) * mask[..., None] for v in (residuals, regressors)
    )
    variances, directions = torch.linalg.eigh(x[mask].T @ x[mask] / count)
    kept = variances > 1e-8
    if not kept.any():
        return 0.0, 1.0
    x = x @ (directions[:, kept] / variances[kept].sqrt())
    shares, pvalues = [], []
    for column in y.unbind(-1):
        scores = (x * column[..., None]).sum(1)
        total = scores.sum(0)
        statistic = total @ torch.linalg.pinv(scores.T @ scores, hermitian=True) @ total
        shares.append((total / count).square().sum().item())
        pvalues.append(float(chi2.sf(statistic.item(), len(total))))
    return max(shares), min(1.0, min(pvalues) * len(pvalues))
