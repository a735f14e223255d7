"""The features and penalties of a log of episodes, chosen on some of them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cme.compute.ridge import Ridge
from cme.designs.sequential.heldout import Halves
from cme.designs.sequential.log import EpisodeLog
from cme.designs.sequential.past.history import Summaries, action_columns, terms_by_step
from cme.designs.sequential.past.memory import MemoryTests
from cme.designs.sequential.past.selection import SummaryRegressions
from cme.designs.sequential.search import level_means, search
from cme.designs.sequential.state.features import BANDWIDTHS, StateFeatures, shareable_terms
from cme.designs.sequential.state.metric import LOOKAHEAD, Metric
from cme.designs.sequential.steps import Steps
from cme.features.adaptive import Geometry
from cme.features.given import KernelFeatures
from cme.features.learned import FURTHER_TERMS, LearnedFeatures
from cme.features.terms import Term
from cme.kernels import Kernel

PILOT_ROWS = 20_000  # directions, bandwidth, penalties and checks settle by then
RANKS, ROWS_A_FEATURE = (20, 250), 10  # more follow finer detail; the time grows as their square
SUMS_NUMBERS = 2_500_000  # actions × rank², which lowers the rank when actions are many
TERMS_SHARE = 0.5  # of that rank, for the features of the learned kernel's terms
WORTHWHILE = 0.05  # of the held-out error: those terms were found on both halves, and so flatter it
SEARCHED_ROWS = 4_000  # on which landmarks and the learned kernel's terms are sought
TRIAL_PENALTIES = np.ones((2, FURTHER_TERMS + 1))  # shared and own, for each block of features
TRIAL_PENALTIES[:, :3] = [[1e-3, 1.0, 0.3], [1.0, 30.0, 1.0]]

EpisodeFeatures = StateFeatures | LearnedFeatures | KernelFeatures


@dataclass(frozen=True, eq=False)
class Pilot:
    """The `features` and `penalties` that best predict the reward plus the next state's value, on
    the rows at `places`, which `halves` holds. `level_means` are the features of its codes and
    large categories."""

    log: EpisodeLog
    places: np.ndarray
    metric: Metric
    features: EpisodeFeatures
    halves: Halves
    penalties: np.ndarray
    level_means: list[Term]

    @classmethod
    def fit(
        cls,
        log: EpisodeLog,
        *,
        n_rows: int,
        discount: float,
        kernel: Kernel | None,
        shareable: bool,
        known_means: list[Term],
        rng: np.random.Generator,
    ) -> Pilot:
        """Chooses the features for recursions on `n_rows`.

        With `shareable`, they hold no logged row, and so leave the `level_means` out. A log with a
        history does not seek those again, and takes the `known_means`.
        """
        places = log.timeline.places_of(log.drawn, min(n_rows, PILOT_ROWS))
        steps = Steps.of(log, places)
        metric = Metric.fit(steps, log.space.indicators(log.rows.action[steps.rows]), rng)
        used = ~steps.cut if log.horizon > 1 else np.ones(len(steps), bool)
        most = min(n_rows // ROWS_A_FEATURE, (SUMS_NUMBERS / log.space.n_cells) ** 0.5)
        rank = int(np.clip(most, *RANKS))
        some = steps.sample(SEARCHED_ROWS, rng)
        z = np.hstack([steps.x, steps.vectors])[some]

        def trial(features: EpisodeFeatures) -> Halves:
            return Halves.of(steps.with_features(features), features.blocks, used)

        # A Gaussian kernel along the metric's directions, or the user's.
        candidates: list[EpisodeFeatures] = []
        if kernel is not None:
            frame = log.rows.table.take(steps.rows[some])
            doses = steps.vectors[some].astype(float)
            candidates.append(
                KernelFeatures.fit(
                    kernel, log.rows.encoder, frame=frame, v=doses, rank=rank, rng=rng
                )
            )
        else:
            episodes = log.timeline.episode[steps.places[some]] if shareable else None
            candidates += (
                StateFeatures.fit(
                    z,
                    metric.columns,
                    metric.directions,
                    bandwidth=b,
                    rank=rank,
                    rng=rng,
                    episodes=episodes,
                )
                for b in BANDWIDTHS
            )
        trials = list(map(trial, candidates))
        target = _logged_target(trials[len(trials) // 2].steps, log.horizon, discount)
        best = int(np.argmin([each.error(target, TRIAL_PENALTIES) for each in trials]))
        features, halves = candidates[best], trials[best]

        # The levels' means, each step's slopes if there is a history, and the learned kernel's
        # terms where they add to those.
        means = known_means
        if isinstance(base := features, StateFeatures):
            geometry = Geometry.plain(np.empty(0))
            found = search(log, steps, rows=some, most_features=int(TERMS_SHARE * rank))
            if found and not log.history.size:
                means = level_means(log, found, metric, base)
            further = [*terms_by_step(log, steps, metric), *([] if shareable else means)]
            if further:
                features = LearnedFeatures.fit(base, geometry, found=[], further_terms=further, z=z)
                halves = trial(features)
            if found and found.terms:
                terms = shareable_terms(found.terms) if shareable else found.terms
                richer = LearnedFeatures.fit(base, geometry, terms, further_terms=further, z=z)
                richer_halves = trial(richer)
                error = halves.error(steps.reward[:, None], TRIAL_PENALTIES)
                richer_error = richer_halves.error(steps.reward[:, None], TRIAL_PENALTIES)
                if richer_error < (1 - WORTHWHILE) * error:
                    features, halves = richer, richer_halves
        penalties = halves.tune(target)
        return cls(log, places, metric, features, halves, penalties=penalties, level_means=means)

    @cached_property
    def tests(self) -> MemoryTests:
        # Penalties chosen for a noisy reward would pass the state's own motion off as memory.
        loose = np.minimum(self.penalties, TRIAL_PENALTIES[:, : self.penalties.shape[1]])
        actions = action_columns(self.log, self.halves.steps.rows)
        return MemoryTests(
            self.halves, self.features, penalties=loose, metric=self.metric, actions=actions
        )

    @cached_property
    def summaries(self) -> Summaries:
        return Summaries.of(self.log, self.halves.steps, self.metric)

    def regressions(self) -> SummaryRegressions:
        """The outcomes and the actions, to be regressed on the summaries of the past."""
        found, drawn = self.summaries.at(self.places), self.halves.steps.drawn
        return self.tests.regressions({name: v[drawn] for name, v in found.items() if v.shape[1]})


def _logged_target(steps: Steps, horizon: int, discount: float) -> np.ndarray:
    """Each reward plus the logging policy's value of the next state, a few steps deep, (n, 1).

    In choosing the features, it stands for the target of any policy's Q.
    """
    values = np.zeros(len(steps))
    pooled = Ridge.factor(steps.gram(np.ones(len(steps))).sum(axis=0), TRIAL_PENALTIES[0, 2])
    for _ in range(min(horizon, LOOKAHEAD)):
        target = steps.reward + discount * np.where(steps.cut, values, steps.ahead(values))
        values = steps.phi @ pooled.solve(steps.cross(target).sum(axis=0)).astype(steps.phi.dtype)
    return target[:, None]
