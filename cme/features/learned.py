"""The learned kernel's features: those that every log gets, and then the terms that it showed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Protocol

import numpy as np

from cme.compute.backend import Array, like, side_by_side
from cme.compute.blocks import groups_of
from cme.compute.products import FeatureMap, Mixing
from cme.features.adaptive import Features, GaussianFeatures, Geometry
from cme.features.terms import Term, Values

SHARED_TERMS, MODIFIERS, FURTHER_TERMS = range(6, 9)  # blocks, numbered on from those of `Features`
TERM_VARIANCE = 0.25  # of each term's features together; the other blocks have 1 each
USE_ERRORS = 2.5  # standard errors by which a kernel must explain more than chance would
TEST_PENALTY = 1.0  # in rows: the kernel's fainter directions count for less in that test


class BaseFeatures(FeatureMap, Protocol):
    """Features that terms can be added to. `blocks` numbers each one's block, from 0 to 5."""

    @property
    def blocks(self) -> np.ndarray: ...


def finds_more(
    kernel: GaussianFeatures, z: np.ndarray, cells: np.ndarray, residuals: np.ndarray
) -> bool:
    """Whether the kernel's features Φ of `z` explain the residuals r within cells, by a score test.

    Along each principal direction of Φ, a cell's Φᵀr gives a χ² on one degree of freedom. The
    leading directions are nearly linear, and lines were already fitted, so those are left out.
    """
    phi = kernel(z.astype(np.float32))
    variances, axes = np.linalg.eigh((phi.T @ phi).astype(float) / len(z))
    tested = slice(max(len(variances) - z.shape[1], len(variances) // 2))
    excess = variance = 0.0
    for _, rows in groups_of(cells):
        centred = residuals[rows] - residuals[rows].mean()
        totals = len(rows) * np.maximum(variances[tested], 0)
        shares = totals / (totals + TEST_PENALTY)
        sums = (centred.astype(np.float32) @ phi[rows]) @ axes[:, tested]
        excess += np.sum(sums**2 / (totals + TEST_PENALTY) - shares * centred.var())
        variance += 2 * np.sum((shares * centred.var()) ** 2)
    return bool(excess > USE_ERRORS * variance**0.5)


@dataclass(frozen=True, eq=False)
class LearnedFeatures:
    """[`base` | (term − `centres`) × `scales` for each term]. `blocks` numbers each feature's
    block, which has penalties of its own."""

    base: FeatureMap
    geometry: Geometry
    terms: list[Term]
    centres: np.ndarray
    scales: np.ndarray
    blocks: np.ndarray

    @classmethod
    def fit(
        cls,
        base: BaseFeatures,
        geometry: Geometry,
        found: list[Term],
        further_terms: Sequence[Term],
        z: np.ndarray,
    ) -> LearnedFeatures:
        """The base features, and each term centred and scaled on the rows `z` of [context, vector].

        A discrete action has a ridge system of its own and no column in z. So a `found` term that
        reads it loses that factor, and goes to the block of effect modifiers. The `further_terms`,
        such as levels' means, form a block too.
        """
        modifiers = [term.within(z.shape[1]) for term in found if max(term.columns) >= z.shape[1]]
        blocks = {term: SHARED_TERMS for term in found if max(term.columns) < z.shape[1]}
        blocks |= {term: MODIFIERS for term in modifiers if term.factors}
        blocks |= dict.fromkeys(further_terms, FURTHER_TERMS)
        values = Values(z)
        terms = []
        centres = [np.empty(0)]
        scales = [np.empty(0)]
        numbers = [base.blocks]
        for term, block in blocks.items():
            features = term(values)
            variance = features.var(axis=1, dtype=float).sum()
            if variance:
                terms.append(term)
                centres.append(features.mean(axis=1, dtype=float))
                scales.append(np.full(term.width, (TERM_VARIANCE / variance) ** 0.5))
                numbers.append(np.full(term.width, block))
        return cls(
            base=base,
            geometry=geometry,
            terms=terms,
            centres=np.concatenate(centres),
            scales=np.concatenate(scales),
            blocks=np.concatenate(numbers),
        )

    @property
    def width(self) -> int:
        return len(self.blocks)

    @property
    def modifiers(self) -> list[Term]:
        """The terms whose size differs by discrete action."""
        ends = self.base.width + np.cumsum([term.width for term in self.terms], dtype=int)
        return [
            t for t, end in zip(self.terms, ends, strict=True) if self.blocks[end - 1] == MODIFIERS
        ]

    def parts(self, coefficients: np.ndarray, values: Values) -> dict[Term, np.ndarray]:
        """The part of Φβ, (n,) and up to a constant, of each term that reads no more than the
        columns in `values`. β is the (r,) `coefficients`."""
        slopes = (coefficients[self.base.width :] * self.scales).astype(values.z.dtype)
        ends = np.cumsum([term.width for term in self.terms], dtype=int)
        return {
            term: slopes[end - term.width : end] @ term(values)
            for term, end in zip(self.terms, ends, strict=True)
            if max(term.columns) < values.z.shape[1]
        }

    def factored(self) -> tuple[FeatureMap, Mixing]:
        """A cheaper map Ψ and the M with Φ = ΨM, from those of the base."""
        assert isinstance(self.base, Features)
        cheaper, mixing = self.base.factored()
        return replace(self, base=cheaper), mixing

    def __call__(self, x: Array, v: Array) -> Array:
        if not self.terms:
            return self.base(x, v)
        values = Values(side_by_side([x, v]) if v.shape[1] else x)
        base = self.base.parts(x, v) if isinstance(self.base, Features) else [self.base(x, v)]
        return side_by_side(chain(base, self._of_terms(values)), self.width)

    def _of_terms(self, values: Values) -> Iterator[Array]:
        """Each term's features, (n, its width)."""
        centres = like(self.centres[:, None], values.z)
        scales = like(self.scales[:, None], values.z)
        start = 0
        for term in self.terms:
            span = slice(start, start + term.width)
            start = span.stop
            features = term(values) - centres[span, :]
            features *= scales[span, :]
            yield features.T
