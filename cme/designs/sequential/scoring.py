"""One score an episode: the first state's value, plus the sum of weight × temporal difference."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cme.actions.targets import Target
from cme.compute.design import progress
from cme.designs.sequential.model import EpisodeModel
from cme.designs.sequential.recursion import Flow, Pair, Systems, backward, forward
from cme.designs.sequential.steps import Decisions, Steps

UNDERSMOOTHING = 0.1  # of Q's penalties: what is best for prediction leaves a mean biased
LEAST_PENALTY = 0.01  # in rows; below it the weights amplify float32's rounding
MAX_LEVERAGE = 0.5  # a residual is at most doubled for having been fitted to
BLOCK_NUMBERS, BLOCK_ROWS = 4_000_000, 16_384  # bound rows × actions × steps in the scoring pass


@dataclass(frozen=True, eq=False)
class Start:
    """Where a target's weights start. `mix` calibrates the guess at the logger, if one is needed.
    The logger's own weights start even."""

    model: EpisodeModel
    target: Target
    is_logger: bool
    mix: np.ndarray | None = None
    scale: float = 1.0

    @classmethod
    def fit(cls, model: EpisodeModel, target: Target, policy: Decisions, is_logger: bool) -> Start:
        start = cls(model, target, is_logger)
        if model.behaviour and model.log.rows.propensity is None and not is_logger:
            start = replace(start, mix=model.behaviour.calibrate(model.steps, policy.table()))
        return start

    def __call__(self, steps: Steps, policy: Decisions) -> np.ndarray:
        log, behaviour = self.model.log, self.model.behaviour
        action = log.rows.action[steps.rows]
        share = self.scale * self.target[steps.rows].share(action)
        if behaviour and self.mix is not None:
            return share / behaviour.propensities(steps, policy.table(), self.mix)
        if log.rows.propensity is None or self.is_logger:
            return share
        return share * log.space.reference(action) / log.rows.propensity[steps.rows]


@dataclass(frozen=True, eq=False)
class Plan:
    """A target's Q and weights at every step, as coefficients."""

    start: Start
    share: np.ndarray
    flow: Flow
    q: Pair

    @classmethod
    def fit(cls, model: EpisodeModel, target: Target, is_logger: bool = False) -> Plan:
        progress.info("Following a policy through %s steps", model.horizon)
        policy = model.decisions(model.steps, target)
        start = Start.fit(model, target, policy, is_logger)
        share = start(model.steps, policy)
        # Scaled to sum to its effective size, so that the penalties still count in rows.
        scale = share.sum() / (share @ share or 1.0)
        start, share = replace(start, scale=scale), scale * share
        systems, lacking = balancing(model, share), model.unsupported(target) * (not is_logger)
        flow = forward(systems, policy, lacking, model.horizon, model.discount)
        q = backward(model.systems, policy, model.bounds, len(flow.going), model.discount)
        return cls(start, share, flow, q)

    @cached_property
    def seen(self) -> np.ndarray | None:
        """The episodes' own returns, if the target is the logger and the log shows them whole."""
        model = self.start.model
        return model.log.returns(model.discount) if self.start.is_logger else None

    def terms(self, steps: Steps) -> np.ndarray:
        """(n, 3): each row's first value, its correction, and its discounted weight."""
        model, weights = self.start.model, self.flow.coefficients
        left = np.arange(len(self.flow.going), 0, -1)
        low, high = model.bounds.low[left], model.bounds.high[left]
        policy = model.decisions(steps, self.start.target)

        values = policy.values(self.q.every, low, high)
        later = np.zeros_like(values)
        later[:, :-1] = model.discount * steps.ahead(values[:, 1:])
        onward = steps.apply(self.q.linked)
        excess = np.take_along_axis(model.limits.excess(steps.phi), steps.cell[:, None], axis=1)
        q = np.clip(steps.apply(self.q.every) - excess, low, high)
        difference = steps.reward[:, None] + later + steps.cut[:, None] * onward - q
        surprise = steps.donors[:, None] * (later - onward)

        own, handed = steps.apply(weights.every), steps.apply(weights.linked)
        share, fade = self.start(steps, policy), model.discount ** np.arange(len(left))
        correction = share * ((own * difference + handed * surprise) @ fade)
        return np.column_stack([values[:, 0] * (steps.step == 0), correction, share * (own @ fade)])


def balancing(model: EpisodeModel, share: np.ndarray) -> Systems:
    penalties = np.maximum(UNDERSMOOTHING * model.penalties, LEAST_PENALTY)
    return Systems.factor(model.steps, share, np.minimum(penalties, model.penalties))


@dataclass(frozen=True, eq=False)
class Totals:
    """By episode: the model's value, and the correction to it. `held_out` is the correction with each
    residual as large as if its row had been held out. `weights` are by row of the table."""

    direct: np.ndarray
    correction: np.ndarray
    held_out: np.ndarray
    weights: np.ndarray


def score(model: EpisodeModel, plans: list[Plan]) -> list[Totals]:
    """One pass over all the rows, whether or not the recursions held them."""
    log, time = model.log, model.log.timeline
    places = time.shuffled(log.drawn, len(time.order))
    widest = max((plan.q.every[:, 0].size for plan in plans), default=1)
    size = int(np.clip(BLOCK_NUMBERS // widest, 1, BLOCK_ROWS))
    totals = [
        Totals(*np.zeros((3, len(log.units))), weights=np.zeros(log.rows.n_rows)) for _ in plans
    ]
    progress.info("Scoring the episodes (%s rows)", f"{len(places):,}")
    for first in range(0, len(places), size):
        # One row more, as the last one's next state.
        steps = Steps.of(log, places[first : first + size + 1]).with_features(model.features)
        own = np.isin(steps.places, places[first : first + size])
        episode, leverage = time.episode[steps.places[own]], model.leverage[steps.places[own]]
        for plan, total in zip(plans, totals, strict=True):
            direct, correction, total.weights[steps.rows[own]] = plan.terms(steps)[own].T
            np.add.at(total.direct, episode, direct)
            np.add.at(total.correction, episode, correction)
            np.add.at(
                total.held_out, episode, correction / (1 - np.minimum(leverage, MAX_LEVERAGE))
            )
    # The weights were made for the held rows, whose episodes may be longer than the others.
    rows, held = log.weights[time.episode[places]], model.steps.weight
    scale = (rows @ (time.step[places] == 0) / rows.sum()) / (
        held @ (model.steps.step == 0) / held.sum()
    )
    return [
        replace(t, correction=scale * t.correction, held_out=scale * t.held_out) for t in totals
    ]
