"""Step 2 of the method: one log's features, from the user's kernel or from the learned one."""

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
SINGLE_ROWS = 3_000  # past this, float32 features save time worth having


@dataclass(frozen=True, eq=False)
class KernelProblem:
    """What a kernel is learned from. Every row with an outcome and a weight counts alike.

    `sample_x` holds the encoded contexts of the log's sample. `folds` and `cells` give each row's
    fold and its discrete action.
    """

    log: Log
    space: ActionSpace
    settings: Settings
    outcome: StandardOutcome
    sample_x: np.ndarray
    folds: Split
    cells: Split

    def solve(self) -> tuple[LearnedFeatures | KernelFeatures, LevelFit]:
        """The features, and the outcome's level effects that go with them."""
        log = self.log
        max_width = most_features(self.folds.shape[0], self.space.n_cells)
        if self.settings.kernel is not None and log.encoder.columns:
            given = self._full_features(max_width)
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
            most_features=int(TERMS_SHARE * max_width),
        )

        # The features that every log gets, from a part of that sample.
        x = x[:SHAPE_ROWS]
        action = log.action[rows[:SHAPE_ROWS]]
        base, geometry = self._base(found, x=x, action=action, max_width=max_width)

        # The level effects, from every row.
        levels = problem.levels(
            found,
            self.featurizer(base),
            folds=self.folds,
            cells=self.cells,
            budget=self.settings.budget,
        )
        z = np.hstack([x, self.space.vectors(action)])
        features = LearnedFeatures.fit(
            base, geometry, found=found.terms, further_terms=levels.terms, z=z
        )
        return features, levels

    def _groups(self, rows: np.ndarray) -> np.ndarray | None:
        """A label for each of some `rows`, equal where they share their noise. In a large catalogue
        an item's rows share whatever its features do not show, which is no pattern to be found."""
        if self.log.groups is not None:
            return self.log.groups[rows]
        if isinstance(self.space, Catalogue) and len(self.space.ids) > MANY_ITEMS:
            return np.unique(self.log.action[rows], axis=0, return_inverse=True)[1].ravel()
        return None

    def featurizer(self, features: FeatureMap) -> Featurizer:
        """From the log's rows to these features: in float32, for a long log's learned kernel."""
        is_single = self.log.n_rows > SINGLE_ROWS and self.settings.kernel is None
        dtype = "float32" if is_single else "float64"
        return Featurizer(features, self.log.encoder, self.settings.backend, dtype)

    @cached_property
    def _as_numbers(self) -> Callable[[np.ndarray], np.ndarray]:
        """From encoded actions to (n, m) columns for the search: a dose's or a slate's vector, or
        an indicator for each of the commonest discrete actions. Of two, one is enough."""
        if not isinstance(self.space, Discrete):
            return np.asarray
        commonest = np.sort(np.argsort(-self.space.counts, kind="stable")[:SEARCHED_ACTIONS])
        return partial(_indicators, commonest if len(commonest) > 2 else commonest[1:])

    @cached_property
    def _searched_outcome(self) -> np.ndarray:
        """(n,): the outcome in standard units. Where some actions have no column in the search,
        each action's mean is taken out, shrunk by one row."""
        outcome = self.outcome
        if self.space.n_cells <= SEARCHED_ACTIONS:
            return outcome.values
        totals = self.cells.sums(outcome.weights * outcome.values)
        means = totals / (self.cells.sums(outcome.weights) + 1)
        return outcome.values - by_row(partial(np.take, means), self.cells.codes)

    def _base(
        self, found: FoundTerms, *, x: np.ndarray, action: np.ndarray, max_width: int
    ) -> tuple[Features, Geometry]:
        """The features that every log gets, and which columns and directions matter.

        A Gaussian kernel on all the columns gets its full rank, and a pilot fit to shape it, if it
        explains some of what the `found` terms left or the log is too short to tell. Otherwise a
        small one is kept in reserve. `x` and `action` are the first rows that were searched.
        """
        v = self.space.vectors(action)
        z = np.hstack([x, v])
        rng = np.random.default_rng(self.settings.seed)
        rank = gaussian_rank(self.log)
        used = sum(term.width for term in found.terms)
        room = max(max_width - used, int((1 - TERMS_SHARE) * max_width))
        of_terms = found.geometry(z, n_context=x.shape[1])
        if len(z) > SHORT_ROWS:
            trial = GaussianFeatures.fit(z, of_terms.relevance, min(rank, room, TRIAL_RANK), rng)
            residuals = found.unshared[: len(x)].astype(float)
            if not finds_more(trial, z, cells=self.space.cells(action), residuals=residuals):
                plain = Geometry.plain(of_terms.relevance)
                spare = Features.fit(x, v, plain, rank=min(rank, SPARE_RANK), most=room, rng=rng)
                return spare, of_terms
        full = self._full_features(room)
        assert isinstance(full, Features)
        return full, Geometry(full.relevance, np.hstack([full.directions, of_terms.directions]))

    def _full_features(self, room: int) -> Features | KernelFeatures:
        """At most `room` features: of the user's kernel, or else of a Gaussian one at full rank."""
        return choose_features(
            self.log,
            self.space,
            column=self.outcome.column,
            room=room,
            kernel=self.settings.kernel,
            seed=self.settings.seed,
        )


def _indicators(codes: np.ndarray, action: np.ndarray) -> np.ndarray:
    """(n, len(codes)): whether each row's action has each of the `codes`."""
    return (action[:, None] == codes).astype(np.float32)
