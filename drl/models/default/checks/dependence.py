"""A test of whether residuals can be predicted, with a sequence's steps as one cluster."""

from __future__ import annotations

import torch
from scipy.stats import chi2
from torch import Tensor


def dependence(residuals: Tensor, regressors: Tensor, owner: Tensor) -> tuple[float, float]:
    """The largest variance of a residual column that the regressors explain, and a p-value.

    The shapes are (rows, columns) and (rows, regressors); `owner` is each row's sequence. Each
    column gets a score test that needs no equal variances, and Bonferroni's rule joins them.
    """
    count = len(owner)
    if count < 2 or not residuals.shape[1]:
        return 0.0, 1.0
    y, x = (values.double() - values.double().mean(0) for values in (residuals, regressors))
    variances, directions = torch.linalg.eigh(x.T @ x / count)
    kept = variances > 1e-8
    if not kept.any():
        return 0.0, 1.0
    x = x @ (directions[:, kept] / variances[kept].sqrt())
    shares, pvalues = [], []
    for column in y.unbind(-1):
        scores = x.new_zeros(int(owner.max()) + 1, x.shape[1])
        scores.index_add_(0, owner, x * column[:, None])
        total = scores.sum(0)
        statistic = total @ torch.linalg.pinv(scores.T @ scores, hermitian=True) @ total
        shares.append((total / count).square().sum().item())
        pvalues.append(float(chi2.sf(statistic.item(), len(total))))
    return max(shares), min(1.0, min(pvalues) * len(pvalues))
