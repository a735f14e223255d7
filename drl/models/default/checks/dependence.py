"""A test of whether residuals can be predicted, with a sequence's steps as one cluster."""

from __future__ import annotations

from typing import NamedTuple

import torch
from scipy.stats import chi2
from torch import Tensor


class Departure(NamedTuple):
    """The size of a departure from a null hypothesis, and its p-value."""

    effect: float
    pvalue: float


def dependence(residuals: Tensor, regressors: Tensor, *, clusters: Tensor) -> Departure:
    """Test whether the (rows, k) `regressors` predict any column of the (rows, ·) `residuals`.

    Each column y gets a cluster-robust score test. With x the whitened regressors and
    s_c = Σ xᵢ yᵢ over the rows whose entry in `clusters` is c,

        (Σ s_c)ᵀ (Σ s_c s_cᵀ)⁻¹ (Σ s_c) ~ χ² on k degrees of freedom.

    Bonferroni's rule joins the columns. The effect is the largest variance explained in any.
    """
    n_rows = len(clusters)
    if n_rows < 2 or not residuals.shape[1]:
        return Departure(effect=0.0, pvalue=1.0)
    y, x = _centred(residuals), _centred(regressors)
    variances, directions = torch.linalg.eigh(x.T @ x / n_rows)
    varies = variances > 1e-8
    if not varies.any():
        return Departure(effect=0.0, pvalue=1.0)
    x = x @ (directions[:, varies] / variances[varies].sqrt())

    explained, pvalues = [], []
    for column in y.unbind(-1):
        scores = x.new_zeros(int(clusters.max()) + 1, x.shape[1])
        scores.index_add_(0, clusters, x * column[:, None])
        total = scores.sum(0)
        statistic = total @ torch.linalg.pinv(scores.T @ scores, hermitian=True) @ total
        explained.append((total / n_rows).square().sum().item())
        pvalues.append(float(chi2.sf(statistic.item(), df=len(total))))
    return Departure(effect=max(explained), pvalue=min(1.0, min(pvalues) * len(pvalues)))


def most_significant(departures: list[Departure]) -> Departure:
    """The departure with the least p-value, which Bonferroni's rule multiplies by their number."""
    effect, pvalue = min(departures, key=lambda departure: departure.pvalue)
    return Departure(effect, min(1.0, len(departures) * pvalue))


def _centred(values: Tensor) -> Tensor:
    """Each column less its mean, in double precision."""
    return values.double() - values.double().mean(0)
