"""What is learned from a log of episodes before any policy is named."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cme.actions import Discrete
from cme.actions.targets import Target, Vectors
from cme.compute.design import progress
from cme.compute.ridge import Ridge
from cme.designs.sequential.behaviour import ActionForests, Behaviour
from cme.designs.sequential.follow_up import StepHoles, thin_follow_up
from cme.designs.sequential.limits import RewardLimits
from cme.designs.sequential.log import Bounds, EpisodeLog
from cme.designs.sequential.past.memory import Memory
from cme.designs.sequential.pilot import RANKS, EpisodeFeatures, Pilot
from cme.designs.sequential.recursion import Systems
from cme.designs.sequential.steps import Decisions, Steps
from cme.errors import Argument, InputError
from cme.features.terms import Term
from cme.findings import Finding
from cme.kernels import Kernel
from cme.nuisance.regions import Regions
from cme.nuisance.support import Support

HELD_NUMBERS = 45_000_000  # features kept for the recursions: some 150,000 rows, in 180 MB
HISTORIES = "auto", "none", "full"
DOSE_MARGIN = 0.002  # the share of the logged doses, the least plausible, that are strays


@dataclass(frozen=True, eq=False)
class EpisodeProblem:
    """The settings under which a log's model is fitted.

    With `shareable`, it holds no logged row.
    """

    discount: float
    kernel: Kernel | None
    seed: int
    shareable: bool = False

    def pilot(self, log: EpisodeLog, known_means: Sequence[Term] = ()) -> Pilot:
        """The features and penalties for this log, chosen on some of its episodes."""
        progress.info("Finding what matters in the state")
        return Pilot.fit(
            log,
            n_rows=len(_held_places(log)),
            discount=self.discount,
            kernel=self.kernel,
            shareable=self.shareable,
            known_means=list(known_means),
            rng=np.random.default_rng(self.seed),
        )

    def model(self, plain: Pilot, history: str) -> EpisodeModel:
        """The model, with the summaries of the past that `history` calls for.

        `plain` is the pilot of the context alone. A user's kernel has no place for a history.
        """
        if history not in HISTORIES:
            problem = f" must be 'auto', 'none' or 'full', not {history!r}."
            raise InputError(Argument("history"), problem)
        if history == "full" and self.kernel is not None:
            problem = " reads the context alone. Add the history as columns, or leave out "
            raise InputError("Your own ", Argument("kernel"), problem, Argument("history"), ".")
        pilot, memory = plain, plain.tests.measure()
        needed: list[str] | None = None if history == "full" else []
        has_trait = False
        names: list[str] = []
        may_add = plain.tests.has_past and not (self.kernel or memory.late_rewards)
        if history == "auto" and may_add:
            regressions = plain.regressions()
            needed = regressions.needed()
            has_trait = regressions.show_lasting_trait()
        if needed is None or needed:
            log, names = plain.summaries.added(needed)
            pilot = self.pilot(log, plain.level_means)
            memory = replace(pilot.tests.measure(), lasting_trait=has_trait)
        return EpisodeModel.fit(
            pilot, memory=memory, history=names, discount=self.discount, seed=self.seed
        )


def _held_places(log: EpisodeLog) -> np.ndarray:
    """The places in the timeline of as many whole episodes as the recursions may hold."""
    width = max(len(log.rows.encoder.labels), 1) + log.history.shape[1] + RANKS[1]
    return log.timeline.places_of(log.drawn, HELD_NUMBERS // width)


@dataclass(frozen=True, eq=False)
class EpisodeModel:
    """The parts of an evaluation that are the same for every policy.

    Attributes:
        penalties: (2, r), for the shared part and for each action's own.
        systems: The factored ridge systems, of all episodes or as many as `HELD_NUMBERS` allows.
        behaviour: The model of the logging policy, for discrete actions.
        step_holes: The discrete actions that the log lacks at some steps alone.
        history: The names of the summaries of the past that the state holds.
        memory: What that state still lacks.
        follow_up: A finding, if some kind of episode is not followed to the horizon.
    """

    log: EpisodeLog
    discount: float
    bounds: Bounds
    features: EpisodeFeatures
    penalties: np.ndarray
    systems: Systems
    behaviour: Behaviour | None
    step_holes: StepHoles | None
    history: list[str]
    memory: Memory
    follow_up: list[Finding]
    seed: int

    @classmethod
    def fit(
        cls, pilot: Pilot, *, memory: Memory, history: list[str], discount: float, seed: int
    ) -> EpisodeModel:
        """Factors the ridge systems on the pilot's features, and models the logging policy."""
        progress.info("Factoring the ridge systems")
        log, features, steps = pilot.log, pilot.features, pilot.halves.steps
        if len(places := _held_places(log)) > len(steps):
            steps = Steps.of(log, places).with_features(features)
        penalties, behaviour, step_holes = pilot.penalties[:, features.blocks], None, None
        if isinstance(log.space, Discrete):
            order = steps.sample(len(steps), np.random.default_rng(seed))
            regions = Regions.fit(
                steps.x[order], steps.cell[order], log.space.n_cells, columns=pilot.metric.columns
            )
            forests = ActionForests.fit(steps, pilot.metric, order=order, seed=seed)
            behaviour = Behaviour.fit(steps.states(features), features.blocks, regions, forests)
            step_holes = StepHoles.fit(steps, regions, order=order, horizon=log.horizon)
        follow_up = thin_follow_up(
            steps,
            pilot.metric.columns,
            horizon=log.horizon,
            discount=discount,
            rng=np.random.default_rng(seed),
        )
        return cls(
            log=log,
            discount=discount,
            bounds=log.bounds(discount),
            features=features,
            penalties=penalties,
            systems=Systems.factor(steps, np.ones(len(steps)), penalties),
            behaviour=behaviour,
            step_holes=step_holes,
            history=history,
            memory=memory,
            follow_up=follow_up,
            seed=seed,
        )

    @property
    def steps(self) -> Steps:
        return self.systems.steps

    @property
    def horizon(self) -> int:
        return self.log.horizon

    @property
    def offset(self) -> float:
        """What the log's offset adds to a whole return."""
        return self.log.offset * float(np.sum(self.discount ** np.arange(self.horizon)))

    @property
    def findings(self) -> list[Finding]:
        """What is wrong with the model, whatever the policy."""
        return [
            *self.log.timeline.horizon_findings(self.horizon, self.discount),
            *self.follow_up,
            *self.memory.findings,
        ]

    def half(self, which: int) -> EpisodeModel:
        """The same features and penalties, with the systems of one half of the episodes."""
        drawn = self.log.drawn
        log = replace(self.log, drawn=drawn[self.log.halves[drawn] == which])
        steps = Steps.of(log, log.timeline.places_of(log.drawn, len(self.steps)))
        steps = steps.with_features(self.features)
        systems = Systems.factor(steps, np.ones(len(steps)), self.penalties)
        return replace(self, log=log, systems=systems)

    @cached_property
    def leverage(self) -> np.ndarray:
        """Each row's leverage w φᵀ(ΦᵀΦ + Λ)⁻¹φ, by place in the timeline; 0 if it is not held."""
        steps = self.steps
        leverage = np.zeros(len(self.log.timeline.order), np.float32)
        for cell, covariance in zip(steps.cells, self.systems.every.covariance(), strict=True):
            phi = steps.phi[cell]
            unweighted = np.einsum("nr,nr->n", phi @ covariance.astype(phi.dtype), phi)
            leverage[steps.places[cell]] = steps.weight[cell] * unweighted
        return leverage

    @cached_property
    def limits(self) -> RewardLimits:
        return RewardLimits.fit(self.steps, self.systems.every)

    def decisions(self, steps: Steps, target: Target) -> Decisions:
        policy = steps.under(target, self.features)
        return replace(policy, excess=self.limits.excess(policy.phi))

    def unsupported(self, target: Target) -> np.ndarray:
        """For each held row, the target's probability of an action that the log lacks there."""
        on_held = target[self.steps.rows]
        if not isinstance(on_held, Vectors):
            return np.sum(on_held.probabilities * ~self._supported[:, on_held.cells], axis=1)
        support = self._dose_support
        scores = support.scores(support.expected, on_held.actions)
        is_far = np.any(scores < support.floors(DOSE_MARGIN)[:, :, None], axis=0)
        return np.maximum(np.sum(on_held.probabilities * is_far, axis=1), on_held.outside)

    def unsupported_by_step(self, target: Target, visits: np.ndarray) -> np.ndarray:
        """(horizon,): the share of the target's decisions that the log supports at other steps, but
        not at that one. Each held row counts by the target's `visits` (n,) to states like its own.

        The visits are smoothed over the features, since none reach the row that follows a hole.
        """
        steps = self.steps
        if self.step_holes is None or not (holes := self.step_holes.at(steps)).any():
            return np.zeros(self.horizon)
        ridge = Ridge.factor(self.systems.gram.sum(axis=0), 1.0)
        visits = np.maximum(steps.phi @ ridge.solve(steps.cross(visits / steps.weight).sum(0)), 0)
        visits = steps.weight * visits
        on_held = target[steps.rows]
        in_holes = on_held.probabilities * (holes & self._supported)[:, on_held.cells]
        lacking = np.bincount(steps.step, visits * in_holes.sum(axis=1), self.horizon)
        every = np.bincount(steps.step, visits, self.horizon)
        return (lacking / np.where(every > 0, every, 1))[: self.horizon]

    @cached_property
    def _supported(self) -> np.ndarray:
        assert self.behaviour is not None
        return self.behaviour.regions.supported(self.steps.x)

    @cached_property
    def _dose_support(self) -> Support:
        steps = self.steps
        return Support.fit(
            self.log.space, steps.x, steps.vectors, folds=steps.half, owners=[], seed=self.seed
        )
