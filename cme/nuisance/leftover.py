"""What the outcome model has missed, as far as its held-out residuals show it.

Every list of screens has a blind spot. A pattern that the search only half fits still gives itself
away, since some terms land on its columns. So the rows are dealt into a grid on each term's
variables, and on each cluster of columns that terms link. If rows of one cell share their
residuals, something is left, whatever its shape.

The cells' mean residuals f(x) are then a model of what is left. Weights w that balanced it would
have mean(w f) equal to the target's mean of f, and the gap is the bias that it leaves.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.sparse.csgraph import connected_components

from cme.compute.design import PerRow
from cme.compute.products import Block
from cme.features.levels import LevelSums
from cme.features.terms import Covariate, Direction, Level, Term, Values

CELL_ROWS = (12, 100)  # on average, in the fine grid and in the coarse one
CLUSTER_COLUMNS = (3, 4, 6, 9)  # of a cluster's columns, so many of the most relevant span a grid
PATTERN_ERRORS = 4.0  # standard errors by which a grid's cells must differ; dozens are tried
MOST_GRIDS = 4

Variables = tuple[Covariate | Direction, ...]


@dataclass(frozen=True, eq=False)
class CellGrid:
    """Cells between the `cuts` of each of the `variables`."""

    variables: Variables
    cuts: list[np.ndarray]

    @property
    def n_cells(self) -> int:
        return int(np.prod([len(own) + 1 for own in self.cuts]))

    def cells(self, values: Values) -> np.ndarray:
        """(n,): the number of each row's cell."""
        cells = np.zeros(len(values.z), np.intp)
        for variable, cuts in zip(self.variables, self.cuts, strict=True):
            cells = cells * (len(cuts) + 1) + cuts.searchsorted(values[variable])
        return cells


@dataclass(frozen=True, eq=False)
class Leftover:
    """f(x) = Σ over the `grids` of the mean residual in x's cell, which `means` holds.

    `variance` is that of the pattern that they show, as a share of the residuals'. With no grid,
    nothing was found.
    """

    grids: tuple[CellGrid, ...] = ()
    means: tuple[np.ndarray, ...] = ()
    variance: float = 0.0

    @classmethod
    def fit(
        cls,
        terms: Sequence[Term],
        relevance: np.ndarray,
        x: np.ndarray,
        residuals: np.ndarray,
        weights: np.ndarray,
    ) -> Leftover:
        """Adds grids greedily, while their cells' mean residuals differ beyond chance.

        The rows are independent: encoded contexts `x` (n, d), their held-out `residuals`, and the
        `weights` with which the model was fitted.
        """
        values = Values(x)
        roots = np.sqrt(weights / weights.mean())
        cells = dict(_grids(_spans(terms, relevance[: x.shape[1]]), values))
        remaining = roots * (residuals - np.average(residuals, weights=weights))
        total_variance = remaining.var()
        found = cls()
        while cells and len(found.grids) < MOST_GRIDS:
            sums = {
                g: LevelSums.of(codes, roots, remaining, g.n_cells) for g, codes in cells.items()
            }
            cells = {
                grid: codes for grid, codes in cells.items() if sums[grid].errors > PATTERN_ERRORS
            }
            if not cells:
                break
            grid = min(cells, key=lambda grid: sums[grid].penalty)
            codes = cells.pop(grid)
            penalty = sums[grid].penalty
            sizes = sums[grid].sizes
            effects = sums[grid].sums / (sizes + penalty)
            variance = remaining.var() / (1 + penalty)
            # Shrunken means hold only this share of the pattern, so they are scaled back up.
            share = sizes @ (sizes / (sizes + penalty)) / len(x)
            # A grid on k variables is coarse in each, and shows about 1 / k of a fine pattern.
            found = cls(
                grids=(*found.grids, grid),
                means=(*found.means, len(grid.variables) * effects / share),
                variance=found.variance + variance / total_variance,
            )
            remaining = remaining - roots * effects[codes] / share
        return found

    def __call__(self, block: Block) -> PerRow:
        """f(x) on each row of a block, in the outcome's standard units."""
        values = Values(block.host_x)
        parts = (
            means[grid.cells(values)] for grid, means in zip(self.grids, self.means, strict=True)
        )
        return PerRow([np.sum(list(parts), axis=0)])


def _spans(terms: Sequence[Term], relevance: np.ndarray) -> list[Variables]:
    """The context's variables in each term, and the leading columns of each cluster."""
    spans: list[Variables] = []
    links = np.zeros((len(relevance), len(relevance)), bool)
    for term in (term.within(len(relevance)) for term in terms):
        variables = dict.fromkeys(factor.variable for factor in term.factors)
        numeric = tuple(each for each in variables if not isinstance(each, Level))
        if numeric and len(numeric) == len(variables):
            spans.append(numeric)
            columns = list(term.columns)
            links[np.ix_(columns, columns)] = True
    order = np.argsort(-relevance, kind="stable")
    clusters = connected_components(links)[1]
    for cluster in np.flatnonzero(np.bincount(clusters) >= CLUSTER_COLUMNS[0]):
        members = [Covariate(j) for j in order[clusters[order] == cluster].tolist()]
        spans += [tuple(members[:count]) for count in CLUSTER_COLUMNS]
    return list(dict.fromkeys(spans))


def _grids(spans: list[Variables], values: Values) -> Iterator[tuple[CellGrid, np.ndarray]]:
    """A fine and a coarse grid on each span, with each row's cell."""
    n = len(values.z)

    @cache
    def sort(variable: Covariate | Direction) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(values[variable])
        return order, values[variable][order]

    @cache
    def binned(variable: Covariate | Direction, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Its cuts, and each row's bin as `CellGrid.cells` gives it, but from the sorted rows."""
        order, ordered = sort(variable)
        cuts = _cuts(ordered, count)
        sizes = np.diff(ordered.searchsorted(cuts, "right"), prepend=0, append=n)
        bins = np.empty(n, np.int32)
        bins[order] = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        return cuts, bins

    for span in spans:
        for count in sorted({round((n / rows) ** (1 / len(span))) for rows in CELL_ROWS} - {0, 1}):
            cuts, cells = [], np.zeros(n, np.int32)
            for own_cuts, bins in (binned(variable, count) for variable in span):
                cuts.append(own_cuts)
                cells *= len(own_cuts) + 1
                cells += bins
            yield CellGrid(span, cuts), cells


def _cuts(ordered: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` bins of like size. A cut lies halfway between two values, never on one."""
    at = ordered[np.arange(1, count) * len(ordered) // count]
    after = ordered[np.minimum(ordered.searchsorted(at, "right"), len(ordered) - 1)]
    before = ordered[np.maximum(ordered.searchsorted(at) - 1, 0)]
    return np.unique((at + np.where(after > at, after, before)) / 2)
