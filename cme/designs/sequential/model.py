"""What is learned from a log of episodes before any policy is named."""

from __future__ import annotations

import logging
import warnings
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cme.actions import Discrete
from cme.actions.targets import Target, Vectors
from cme.compute.ridge import Ridge
from cme.designs.sequential import checks
from cme.designs.sequential.behaviour import Behaviour
from cme.designs.sequential.features import StateFeatures
from cme.designs.sequential.heldout import Halves
from cme.designs.sequential.limits import RewardLimits
from cme.designs.sequential.log import Bounds, EpisodeLog
from cme.designs.sequential.metric import Metric
from cme.designs.sequential.recursion import Systems
from cme.designs.sequential.steps import Decisions, Steps
from cme.designs.sequential.support import DoseRange, Regions
from cme.features.given import KernelFeatures
from cme.kernels import Kernel

logger = logging.getLogger("cme")

PILOT_ROWS = 20_000  # directions, bandwidth, penalties and checks settle by then
HELD_NUMBERS = 45_000_000  # features kept for the recursions: some 150,000 rows, in 180 MB
RANKS, ROWS_A_FEATURE = (20, 250), 10  # more follow finer detail; the time grows as their square
SUMS_NUMBERS = 2_500_000  # actions × rank², which lowers the rank when actions are many
BANDWIDTHS = (0.9, 0.55, 0.33)  # in units of the states' spread; held-out error picks one
LANDMARK_ROWS = 4_000  # the rows among which landmarks are sought
TRIAL_STEPS = 8  # of the logger's values, which stand for any policy's in these choices
TRIAL_PENALTIES = np.array([[1e-3, 1.0, 0.3], [1.0, 30.0, 1.0]])

Features = StateFeatures | KernelFeatures


@dataclass(frozen=True, eq=False)
class EpisodeModel:
    """`systems` hold whole episodes: all of them, or as many as `HELD_NUMBERS` allows."""

    log: EpisodeLog
    horizon: int
    discount: float
    bounds: Bounds
    features: Features
    penalties: np.ndarray
    systems: Systems
    behaviour: Behaviour | None
    findings: checks.LogFindings
    seed: int

    @classmethod
    def fit(
        cls,
        log: EpisodeLog,
        asked: int | None,
        discount: float,
        kernel: Kernel | None,
        seed: int,
        shareable: bool = False,
    ) -> EpisodeModel:
        """`asked` is the user's horizon. With `shareable`, no landmark is a logged row."""
        rng, time, space = np.random.default_rng(seed), log.timeline, log.space
        horizon, discount = time.horizon(asked), float(discount)
        width = max(len(log.encoder.labels), 1) + RANKS[1]
        places = time.shuffled(log.drawn, HELD_NUMBERS // width)

        logger.info("Finding what matters in the state")
        pilot = Steps.of(log, places[:PILOT_ROWS])
        actions = space.indicators(log.action[pilot.rows])
        metric = Metric.fit(pilot, actions, rng)
        most = min(len(places) // ROWS_A_FEATURE, (SUMS_NUMBERS / space.n_cells) ** 0.5)
        rank = int(np.clip(most, *RANKS))
        candidates = _candidates(log, pilot, metric, kernel, rank, rng, shareable)
        features, halves, penalties = _choose(pilot, candidates, horizon, discount)
        # Penalties chosen for a noisy reward would pass the state's own motion off as memory.
        loose = np.minimum(penalties, TRIAL_PENALTIES[:, : penalties.shape[1]])
        findings = checks.check_log(halves, features, loose, metric, actions)
        for message in (*log.warnings, *time.overreach(horizon, discount), *findings.warnings):
            warnings.warn(message, stacklevel=3)

        logger.info("Factoring the ridge systems")
        steps = halves.steps if len(places) == len(pilot) else Steps.of(log, places)
        steps = steps if steps is halves.steps else steps.with_features(features)
        penalties, behaviour = penalties[:, features.blocks], None
        systems = Systems.factor(steps, np.ones(len(steps)), penalties)
        if isinstance(space, Discrete):
            regions = Regions.fit(steps, metric.columns, rng)
            behaviour = Behaviour.fit(steps.states(features), features.blocks, regions)
        bounds = log.bounds(horizon, discount)
        parts = features, penalties, systems, behaviour, findings
        return cls(log, horizon, discount, bounds, *parts, seed)

    @property
    def steps(self) -> Steps:
        return self.systems.steps

    def half(self, which: int) -> EpisodeModel:
        """The same features and penalties, with the systems of one half of the episodes."""
        time, drawn = self.log.timeline, self.log.drawn
        log = replace(self.log, drawn=drawn[self.log.halves[drawn] == which])
        steps = Steps.of(log, time.shuffled(log.drawn, len(self.steps))).with_features(
            self.features
        )
        return replace(
            self, log=log, systems=Systems.factor(steps, np.ones(len(steps)), self.penalties)
        )

    @cached_property
    def leverage(self) -> np.ndarray:
        """By place in the timeline: how far each row draws the fit toward itself."""
        steps, leverage = self.steps, np.zeros(self.log.table.n_rows, np.float32)
        for cell, covariance in zip(steps.cells, self.systems.every.covariance(), strict=True):
            phi = steps.phi[cell]
            own = np.einsum("nr,nr->n", phi @ covariance.astype(phi.dtype), phi)
            leverage[steps.places[cell]] = steps.weight[cell] * own
        return leverage

    @cached_property
    def limits(self) -> RewardLimits:
        return RewardLimits.fit(self.steps, self.systems.every)

    def decisions(self, steps: Steps, target: Target) -> Decisions:
        policy = steps.under(target, self.features)
        return replace(policy, excess=self.limits.excess(policy.phi))

    def unsupported(self, target: Target) -> np.ndarray:
        """For each held row, the target's probability of an action that the log lacks there."""
        own = target[self.steps.rows]
        if isinstance(own, Vectors):
            return self._doses.unsupported(own)
        return np.sum(own.probabilities * ~self._supported[:, own.cells], axis=1)

    @cached_property
    def _supported(self) -> np.ndarray:
        assert self.behaviour is not None
        return self.behaviour.regions.supported(self.steps.x)

    @cached_property
    def _doses(self) -> DoseRange:
        doses, states = self.steps.vectors, self.steps.states(self.features)
        halves = Halves.of(states, self.features.blocks, np.ones(len(states), bool))
        return DoseRange.of(doses, halves.residuals(doses, halves.tune(doses)))


def _candidates(
    log: EpisodeLog,
    pilot: Steps,
    metric: Metric,
    kernel: Kernel | None,
    rank: int,
    rng: np.random.Generator,
    shareable: bool,
) -> list[Features]:
    some = rng.permutation(len(pilot))[:LANDMARK_ROWS]
    if kernel is not None:
        frame, doses = log.table.take(pilot.rows[some]), pilot.vectors[some].astype(float)
        return [KernelFeatures.fit(kernel, log.encoder, frame, doses, rank, rng)]
    z = np.hstack([pilot.x, pilot.vectors])[some]
    episodes = log.timeline.episode[pilot.places[some]] if shareable else None
    return [
        StateFeatures.fit(z, metric.columns, metric.directions, each, rank, rng, episodes=episodes)
        for each in BANDWIDTHS
    ]


def _choose(
    pilot: Steps, candidates: list[Features], horizon: int, discount: float
) -> tuple[Features, Halves, np.ndarray]:
    """The features and penalties that best predict the reward plus the next state's value."""
    used = ~pilot.cut if horizon > 1 else np.ones(len(pilot), bool)
    trials = [Halves.of(pilot.with_features(each), each.blocks, used) for each in candidates]
    steps, values = trials[len(trials) // 2].steps, np.zeros(len(pilot))
    pooled = Ridge.factor(steps.gram(np.ones(len(steps))).sum(axis=0), TRIAL_PENALTIES[0, -1])
    for _ in range(min(horizon, TRIAL_STEPS)):
        target = steps.reward + discount * np.where(steps.cut, values, steps.ahead(values))
        values = steps.phi @ pooled.solve(steps.cross(target).sum(axis=0)).astype(steps.phi.dtype)
    target = target[:, None]
    errors = [
        (used * pilot.weight) @ trial.residuals(target, TRIAL_PENALTIES)[:, 0] ** 2
        for trial in trials
    ]
    best = int(np.argmin(errors))
    return candidates[best], trials[best], trials[best].tune(target)
