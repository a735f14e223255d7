"""Context that differs among the rows of one unit and period, such as its customers' ages.

A unit is matched on its first mix of rows. A later shift in the mix moves its mean outcome, and the
table cannot say whether the treatment caused that shift. So a shift is reported, and not taken out.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, lsqr

from cme.data.columns import Label, label_text
from cme.data.kinds import as_floats, column_kind

N_BINS = 20  # of a number, by its quantiles; a level that would fill one gets a share of its own
PENALTY = 10.0  # in rows, so that a column of ids explains little


@dataclass(frozen=True, eq=False)
class Mix:
    """The n rows of a long table, in cells of one unit and period.

    Attributes:
        cell: (n,): each row's cell, numbered from 0.
        varying: The columns that differ within some cell. Each holds floats, or is categorical.
    """

    cell: np.ndarray
    varying: dict[Label, pd.Series]

    @classmethod
    def of(cls, frame: pd.DataFrame, cell: np.ndarray) -> Mix:
        """From the context, and (n,) numbers that tell the cells apart."""
        if not frame.shape[1] or np.bincount(cell).max() == 1:
            return cls(cell, varying={})
        _, first_rows, cell = np.unique(cell, return_index=True, return_inverse=True)
        varying = {}
        for name, column in frame.items():
            kind = column_kind(column)
            codes, levels = pd.factorize(column)
            if np.array_equal(codes, codes[first_rows[cell]]):
                continue
            if kind == "category":
                texts = pd.Categorical([label_text(level) for level in levels])
                varying[name] = pd.Series(texts.take(codes, allow_fill=True))
            else:
                varying[name] = pd.Series(as_floats(column, kind))
        return cls(cell, varying)

    def summarised(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The context, with the same values in all the rows of a cell. A number gives its mean
        there. A category gives its commonest level, and columns with the common levels' shares."""
        if not self.varying:
            return frame
        frame = frame.copy()
        for name, column in self.varying.items():
            if not isinstance(column.dtype, pd.CategoricalDtype):
                frame[name] = self._cell_means(column)
                continue
            frame[name] = self._cell_modes(column)
            shares = column.value_counts(normalize=True, sort=False)
            for level in shares.index[shares >= 1 / N_BINS]:
                is_level = (column == level).astype(float).where(column.notna())
                frame[f"{name} (share of {level})"] = self._cell_means(is_level)
        return frame

    def explained(self, y: np.ndarray) -> np.ndarray:
        """(n,): the part Σⱼ fⱼ(xⱼ) of the (n,) outcomes that the varying columns explain, or NaN
        for a gap. Each fⱼ is a step function, and their ridge fit compares only rows of one cell,
        so neither a trend nor the treatment enters it."""
        is_seen = ~np.isnan(y)
        cell = self.cell[is_seen]
        sizes = np.maximum(np.bincount(cell), 1)
        steps = sparse.hstack([_indicators(each[is_seen]) for each in self.varying.values()], "csr")

        def centred(values: np.ndarray) -> np.ndarray:
            return values - (np.bincount(cell, values) / sizes)[cell]

        within_cells = LinearOperator(
            steps.shape,
            matvec=lambda heights: centred(steps @ heights),
            rmatvec=lambda values: steps.T @ centred(values),
            dtype=float,
        )
        heights = lsqr(within_cells, centred(y[is_seen]), damp=PENALTY**0.5)[0]
        explained = np.full(len(y), np.nan)
        explained[is_seen] = steps @ heights
        return explained

    def _cell_means(self, column: pd.Series) -> np.ndarray:
        """(n,): the mean of the known values in each row's cell."""
        return column.groupby(self.cell).transform("mean").to_numpy()

    def _cell_modes(self, column: pd.Series) -> pd.Categorical:
        """(n,): the commonest level in each row's cell. Of several, it is the first as text."""
        counts = column.groupby([self.cell, column], observed=True).size()
        commonest = counts.sort_values(ascending=False, kind="stable").groupby(level=0).head(1)
        cells, levels = map(commonest.index.get_level_values, (0, 1))
        return pd.Series(levels, index=cells).reindex(self.cell).array


def _indicators(column: pd.Series) -> sparse.csr_array:
    """(n, k): of a category's levels or a number's bins. The first is for a gap."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes = column.cat.codes.to_numpy(int) + 1
    else:
        codes = np.ceil(N_BINS * column.rank(pct=True)).fillna(0).to_numpy(int)
    return sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))
