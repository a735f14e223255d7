"""A test that several estimates are equal, such as the effects in subgroups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import fdtrc

from cme.inference.scores import Scores
from cme.results.display import Json, Result, plain, pvalue_text
from cme.results.estimate.interval import LEVEL
from cme.results.estimate.single import Estimate


@dataclass(frozen=True, repr=False)
class EqualityTest(Result):
    """Welch's test that k estimates share one true value.

    Attributes:
        statistic: Wald's Q = (Cθ)ᵀ (CΣCᵀ)⁻¹ (Cθ), where C takes the first estimate from the others.
        pvalue: By Welch's F, which allows for errors that are themselves uncertain.
        n_estimates: k.
    """

    statistic: float
    pvalue: float
    n_estimates: int

    @classmethod
    def of(cls, estimates: Sequence[Estimate]) -> EqualityTest:
        k = len(estimates)
        errors = np.array([each.stderr for each in estimates])
        contrasts = np.eye(k)[1:] - np.eye(k)[0]
        gaps = contrasts @ [each.value for each in estimates]
        covariance = contrasts @ (np.outer(errors, errors) * _correlation(estimates)) @ contrasts.T
        statistic = float(gaps @ np.linalg.pinv(covariance, hermitian=True) @ gaps)

        # Welch (1951): F = Q / (k − 1) / (1 + 2 (k − 2) Λ) on k − 1 and 1 / 3Λ degrees of freedom,
        # where Λ, the `uncertainty`, is Σ (1 − share)² / degrees / (k² − 1).
        shares = errors**-2 / np.sum(errors**-2)
        degrees = np.array([each.degrees_of_freedom for each in estimates])
        uncertainty = max(np.sum((1 - shares) ** 2 / degrees), 1e-9) / (k**2 - 1)
        ratio = statistic / (k - 1) / (1 + 2 * (k - 2) * uncertainty)
        return cls(statistic, float(fdtrc(k - 1, 1 / (3 * uncertainty), ratio)), n_estimates=k)

    def lines(self) -> list[str]:
        verdict = "differ" if self.pvalue <= LEVEL else "show no clear difference"
        return [f"The {self.n_estimates} estimates {verdict} ({pvalue_text(self.pvalue)})"]

    def to_dict(self) -> Json:
        return dict(plain(vars(self)))


def paired_scores(estimates: Sequence[Estimate]) -> list[Scores]:
    """The estimates' scores, if all have them for the same units. Otherwise none."""
    scores = [each.by_row for each in estimates if each.by_row]
    is_paired = all(each.units.matches(scores[0].units) for each in scores)
    return scores if is_paired and len(scores) == len(estimates) else []


def _correlation(estimates: Sequence[Estimate]) -> np.ndarray:
    """(k, k): of the estimates' errors. Estimates of different units are independent."""
    scores = paired_scores(estimates)
    if not scores:
        return np.eye(len(estimates))
    terms = [each.terms for each in scores]
    products = np.array([[float(first @ second) for first in terms] for second in terms])
    sizes = np.sqrt(np.diag(products))
    correlation = products / np.maximum(np.outer(sizes, sizes), np.finfo(float).tiny)
    np.fill_diagonal(correlation, 1)
    return correlation
