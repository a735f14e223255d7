"""The kernel of one log: the user's, or else one that is learned from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from cme.actions import ActionSpace, Catalogue, Discrete
from cme.compute.blocks import by_row
from cme.compute.products import FeatureMap, Featurizer, Split
from cme.data.log import Log
from cme.features.adaptive import Features, GaussianFeatures, Geometry
from cme.features.choice import PILOT_OUTCOMES, choose_features, gaussian_rank, most_features
from cme.features.given import KernelFeatures
from cme.features.learned import LearnedFeatures, finds_more
from cme.features.search.found import FoundTerms
from cme.nuisance.levels import LevelFit
from cme.nuisance.outcome import StandardOutcome
from cme.nuisance.settings import Settings
from cme.nuisance.terms import SHAPE_ROWS, TermProblem

SEARCHED_ACTIONS = 12  # of more discrete actions, the commonest have a column in the search
TERMS_SHARE = 0.6  # of the room for features, that the terms may take
SPARE_RANK = 48  # landmarks of the Gaussian kernel on all the columns, where it shows no use
TRIAL_RANK = 160  # of the kernel on which that use is tested
SHORT_ROWS = 1_500  # on so few, a test of that use sees little, and the full rank costs little
MANY_ITEMS = 50  # with fewer groups than this, a sandwich variance is too rough
SINGLE_ROWS = 5_000  # past this, float32 features save time worth having


@dataclass(frozen=True, eq=False)
class KernelProblem:
    """What a kernel is learned from. The rows are read, all alike, where the outcome's weight is
    not 0. `sample_x` holds the log's sample, encoded."""

    log: Log
    space: ActionSpace
    settings: Settings
    outcome: StandardOutcome
    sample_x: np.ndarray
    folds: Split
    cells: Split

    def solve(self) -> tuple[LearnedFeatures | KernelFeatures, LevelFit]:
        """The features, and the level effects that go with them."""
        log, settings = self.log, self.settings
        room = most_features(self.folds.shape[0], self.space.n_cells)
        if settings.kernel is not None and log.encoder.columns:
            given = self._chosen(room)
            assert isinstance(given, KernelFeatures)
            return given, LevelFit()

        # The terms, from a sample.
        problem = TermProblem(
            log=log,
            sample_x=self.sample_x,
            y=self._searched_outcome,
            is_counted=self.outcome.weights > 0,
            exposure=log.action,
            as_numbers=self._as_numbers,
        )
        rows, x = problem.searched()
        found = problem.terms(
            other_outcomes=np.delete(log.y[rows], self.outcome.column, axis=1)[:, :PILOT_OUTCOMES],
            groups=self._groups(rows),
            most_features=int(TERMS_SHARE * room),
        )

        # The features that every log gets, and the level effects, from every row.
        x, action = x[:SHAPE_ROWS], log.action[rows[:SHAPE_ROWS]]
        base, geometry = self._base(found, x, action, room)
        levels = problem.levels(
            found, self.featurizer(base), folds=self.folds, cells=self.cells, budget=settings.budget
        )
        z = np.hstack([x, self.space.vectors(action)])
        return LearnedFeatures.fit(base, geometry, found.terms, levels.terms, z), levels

    def _groups(self, rows: np.ndarray) -> np.ndarray | None:
        """Which rows share their noise. In a large catalogue, each item's rows share what its
        features do not show, and that is no pattern in those features."""
        if self.log.groups is not None:
            return self.log.groups[rows]
        if isinstance(self.space, Catalogue) and len(self.space.ids) > MANY_ITEMS:
            return np.unique(self.log.action[rows], axis=0, return_inverse=True)[1].ravel()
        return None

    def featurizer(self, features: FeatureMap) -> Featurizer:
        is_single = self.log.n_rows > SINGLE_ROWS and self.settings.kernel is None
        dtype = "float32" if is_single else "float64"
        return Featurizer(features, self.log.encoder, self.settings.backend, dtype)

    @cached_property
    def _as_numbers(self) -> Callable[[np.ndarray], np.ndarray]:
        """From encoded actions to the search's columns: a vector, or labels' indicators."""
        if not isinstance(self.space, Discrete):
            return np.asarray
        commonest = np.sort(np.argsort(-self.space.counts, kind="stable")[:SEARCHED_ACTIONS])
        return partial(_indicators, commonest if len(commonest) > 2 else commonest[1:])

    @cached_property
    def _searched_outcome(self) -> np.ndarray:
        """Where the search lacks a column for some labels, each label's mean is taken out."""
        if self.space.n_cells <= SEARCHED_ACTIONS:
            return self.outcome.values
        codes, count = self.cells.codes, self.space.n_cells
        sums, sizes = (
            np.bincount(codes, w, count)
            for w in (self.outcome.weights * self.outcome.values, self.outcome.weights)
        )
        return self.outcome.values - by_row(partial(np.take, sums / (sizes + 1)), codes)

    def _base(
        self, found: FoundTerms, x: np.ndarray, action: np.ndarray, room: int
    ) -> tuple[Features, Geometry]:
        """The features that every log gets, and which columns and directions matter.

        A Gaussian kernel on all the columns gets its full rank, and a pilot fit to shape it, if it
        explains some of what the shared terms left or the log is too short to tell. Otherwise a
        small one is kept in reserve.
        """
        v, cells = self.space.vectors(action), self.space.cells(action)
        z, left = np.hstack([x, v]), found.unshared[: len(x)].astype(float)
        rng, rank = np.random.default_rng(self.settings.seed), gaussian_rank(self.log)
        room = max(room - sum(term.width for term in found.terms), int((1 - TERMS_SHARE) * room))
        of_terms = found.geometry(z, n_context=x.shape[1])
        if len(z) > SHORT_ROWS:
            trial = GaussianFeatures.fit(z, of_terms.relevance, min(rank, room, TRIAL_RANK), rng)
            if not finds_more(trial, z, cells, left):
                plain = Geometry.plain(of_terms.relevance)
                return Features.fit(x, v, plain, min(rank, SPARE_RANK), room, rng), of_terms
        full = self._chosen(room)
        assert isinstance(full, Features)
        return full, Geometry(full.relevance, np.hstack([full.directions, of_terms.directions]))

    def _chosen(self, room: int) -> Features | KernelFeatures:
        kernel, seed = self.settings.kernel, self.settings.seed
        return choose_features(
            self.log, self.space, column=self.outcome.column, room=room, kernel=kernel, seed=seed
        )


def _indicators(codes: np.ndarray, action: np.ndarray) -> np.ndarray:
    return (action[:, None] == codes).astype(np.float32)
