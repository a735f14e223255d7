"""The learned kernel's terms and level effects for one log, whatever its design."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cme.compute.design import Design
from cme.compute.products import Featurizer, Split
from cme.data.log import Log, searched_rows
from cme.features.levels import Categories
from cme.features.search.found import FoundTerms
from cme.features.search.rounds import find_terms
from cme.nuisance.levels import LevelFit, fit_levels

ROWS_A_FEATURE = 8  # the terms' features are bounded by the rows that are searched
SHAPE_ROWS = 10_000  # enough to fix the features' centres and scales


@dataclass(frozen=True, eq=False)
class TermProblem:
    """The search of a log's contexts for whatever confounds an exposure with an outcome.

    Attributes:
        log: Its contexts are searched. `sample_x` holds those of its sample, encoded.
        y: (n,): the outcome, standardised.
        is_counted: (n,): the rows that are read, all alike.
        exposure: For each row: the action, or whatever else is as good as random given the context.
        as_numbers: From some rows' exposures to (n, m) columns.
    """

    log: Log
    sample_x: np.ndarray
    y: np.ndarray
    is_counted: np.ndarray
    exposure: np.ndarray
    as_numbers: Callable[[np.ndarray], np.ndarray] = np.asarray

    def searched(self) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the rows on which terms are sought, and their encoded contexts."""
        usable = np.flatnonzero(self.is_counted[self.log.sample])[: searched_rows(self.log.n_rows)]
        x = self.sample_x[: usable[-1] + 1]
        return self.log.sample[usable], x if len(x) == len(usable) else x[usable]  # spares a copy

    def terms(
        self, *, other_outcomes: np.ndarray, groups: np.ndarray | None, most_features: int
    ) -> FoundTerms:
        """The terms that the `searched` rows show, with up to `most_features` features in all. The
        (n, q) `other_outcomes` and the (n,) `groups` are those rows'."""
        rows, x = self.searched()
        return find_terms(
            x,
            self.as_numbers(self.exposure[rows]),
            self.y[rows],
            other_outcomes=other_outcomes,
            categories=Categories.of(self.log.encoder, x[:SHAPE_ROWS]),
            groups=groups,
            names_groups=self.log.names_groups,
            most_features=min(most_features, len(rows) // ROWS_A_FEATURE),
        )

    def levels(
        self, found: FoundTerms, featurizer: Featurizer, *, folds: Split, cells: Split, budget: int
    ) -> LevelFit:
        """The `found` level terms' effects, from one pass over every row. The `featurizer` only
        encodes the rows, and `budget` is in bytes."""
        width = self.sample_x.shape[1]
        return fit_levels(
            found,
            Design(self.log.table.source, featurizer, budget=budget, scratch=width),
            y=self.y,
            action=self.exposure,
            as_numbers=self.as_numbers,
            is_counted=self.is_counted,
            groups=self.log.unnamed_groups,
            folds=folds,
            cells=cells,
        )
