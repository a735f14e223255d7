"""One score an episode: the first state's value, plus the sum of weight × temporal difference."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cme.actions.targets import Target
from cme.compute.blocks import BLOCK_BYTES
from cme.compute.design import progress
from cme.designs.sequential.model import EpisodeModel
from cme.designs.sequential.recursion import Coefficients, Flow, Systems, backward, forward
from cme.designs.sequential.steps import Decisions, Steps

UNDERSMOOTHING = 0.1  # of Q's penalties: what is best for prediction leaves a mean biased
LEAST_PENALTY = 0.01  # in rows; below it the weights amplify float32's rounding
MAX_LEVERAGE = 0.5  # a residual is at most doubled for having been fitted to


@dataclass(frozen=True, eq=False)
class StartingWeights:
    """scale · π(a | x) / p(a | x) for each logged action, from which the balancing weights start.

    p is the logged propensity or, with a `calibration`, the fitted model of the logging policy.
    With neither, or where the target `is_logged` itself, p is left out.
    """

    model: EpisodeModel
    target: Target
    is_logged: bool
    calibration: np.ndarray | None = None
    scale: float = 1.0

    @classmethod
    def fit(
        cls, model: EpisodeModel, target: Target, policy: Decisions, is_logged: bool
    ) -> StartingWeights:
        start = cls(model, target, is_logged)
        if model.behaviour and model.log.rows.propensity is None and not is_logged:
            start = replace(
                start, calibration=model.behaviour.calibrate(model.steps, policy.table())
            )
        return start

    def __call__(self, steps: Steps, policy: Decisions) -> np.ndarray:
        log, behaviour = self.model.log, self.model.behaviour
        action = log.rows.action[steps.rows]
        share = self.scale * self.target[steps.rows].share(action)
        if behaviour and self.calibration is not None:
            return share / behaviour.propensities(steps, policy.table(), self.calibration)
        if log.rows.propensity is None or self.is_logged:
            return share
        return share * log.space.reference(action) / log.rows.propensity[steps.rows]


@dataclass(frozen=True, eq=False)
class Plan:
    """A target's Q and weights at every step, as coefficients.

    `share` (n,) holds the held rows' starting weights, and `q` is (C, r, T).
    """

    start: StartingWeights
    share: np.ndarray
    flow: Flow
    q: Coefficients

    @classmethod
    def fit(cls, model: EpisodeModel, target: Target, is_logged: bool = False) -> Plan:
        """The starting weights, then the weights forward, and then Q backward."""
        progress.info("Following a policy through %s steps", model.horizon)
        policy = model.decisions(model.steps, target)
        start = StartingWeights.fit(model, target, policy, is_logged)
        share = start(model.steps, policy)
        # Scaled to sum to its effective size, so that the penalties still count in rows.
        scale = share.sum() / (share @ share or 1.0)
        start = replace(start, scale=scale)
        share = scale * share
        systems = balancing_systems(model, share)
        unsupported = model.unsupported(target) * (not is_logged)
        flow = forward(systems, policy, unsupported, model.horizon, model.discount)
        if not is_logged:
            by_step = model.unsupported_by_step(target, flow.visits)[: len(flow.going)]
            flow = replace(flow, unsupported=np.minimum(flow.unsupported + by_step, 1))
        q = backward(
            model.systems, policy, model.bounds, horizon=len(flow.going), discount=model.discount
        )
        return cls(start, share, flow, q)

    @property
    def model(self) -> EpisodeModel:
        return self.start.model

    @cached_property
    def observed_returns(self) -> np.ndarray | None:
        """The episodes' own returns, if the target is the logging policy and none is cut off."""
        return self.model.log.returns(self.model.discount) if self.start.is_logged else None

    def terms(self, steps: Steps) -> np.ndarray:
        """For each row, (n, 3): V₀(x) if it is a first row; its correction; and Σₜ γᵗ wₜ.

            correction = Σₜ γᵗ wₜ (r + γ Vₜ₊₁(x′) − Qₜ(x, a))

        A cut row takes the fitted value of its next state. The rows that its weight is handed to
        add that fit's residual.
        """
        model, weights = self.model, self.flow.coefficients
        n_left = np.arange(len(self.flow.going), 0, -1)
        low, high = model.bounds.low[n_left], model.bounds.high[n_left]
        policy = model.decisions(steps, self.start.target)

        values = policy.values(self.q.every, low, high)
        later = np.zeros_like(values)
        later[:, :-1] = model.discount * steps.ahead(values[:, 1:])
        onward = steps.apply(self.q.linked)
        excess = np.take_along_axis(model.limits.excess(steps.phi), steps.cell[:, None], axis=1)
        q = np.clip(steps.apply(self.q.every) - excess, low, high)
        temporal_difference = steps.reward[:, None] + later + steps.cut[:, None] * onward - q
        onward_residual = steps.donors[:, None] * (later - onward)

        weight = steps.apply(weights.every)
        handed = steps.apply(weights.linked)
        share = self.start(steps, policy)
        discounts = model.discount ** np.arange(len(n_left))
        correction = share * ((weight * temporal_difference + handed * onward_residual) @ discounts)
        return np.column_stack(
            [values[:, 0] * (steps.step == 0), correction, share * (weight @ discounts)]
        )


def balancing_systems(model: EpisodeModel, share: np.ndarray) -> Systems:
    """The weights' ridge systems, which start at `share` and take smaller penalties than Q."""
    penalties = np.maximum(UNDERSMOOTHING * model.penalties, LEAST_PENALTY)
    return Systems.factor(model.steps, share, np.minimum(penalties, model.penalties))


@dataclass(frozen=True, eq=False)
class Totals:
    """The sums of a policy's terms.

    By episode, `direct` is the model's value and `correction` the weighted residuals. `held_out` is
    that correction with each residual divided by 1 − its leverage. `weights` are by row of the
    table.
    """

    direct: np.ndarray
    correction: np.ndarray
    held_out: np.ndarray
    weights: np.ndarray


def score(model: EpisodeModel, plans: list[Plan]) -> list[Totals]:
    """Each plan's totals, from one pass over all the rows, held by the recursions or not."""
    log, time = model.log, model.log.timeline
    places = time.places_of(log.drawn, len(time.order))
    widest = max((plan.q.every[:, 0].size for plan in plans), default=1)
    row_bytes = model.steps.phi.itemsize * max(widest, model.features.width)
    size = max(BLOCK_BYTES // row_bytes, 1)
    totals = [
        Totals(
            direct=np.zeros(len(log.units)),
            correction=np.zeros(len(log.units)),
            held_out=np.zeros(len(log.units)),
            weights=np.zeros(log.rows.n_rows),
        )
        for _ in plans
    ]
    progress.info("Scoring the episodes (%s rows)", f"{len(places):,}")
    for first in range(0, len(places), size):
        # One row more, as the last one's next state.
        steps = Steps.of(log, places[first : first + size + 1]).with_features(model.features)
        in_block = np.isin(steps.places, places[first : first + size])
        episode, leverage = (
            time.episode[steps.places[in_block]],
            model.leverage[steps.places[in_block]],
        )
        for plan, total in zip(plans, totals, strict=True):
            direct, correction, weights = plan.terms(steps)[in_block].T
            held_out = correction / (1 - np.minimum(leverage, MAX_LEVERAGE))
            total.weights[steps.rows[in_block]] = weights
            np.add.at(total.direct, episode, direct)
            np.add.at(total.correction, episode, correction)
            np.add.at(total.held_out, episode, held_out)
    # The weights were made for the held rows, whose episodes may be longer than the others.
    rows, held = log.weights[time.episode[places]], model.steps.weight
    first_share = rows @ (time.step[places] == 0) / rows.sum()
    held_first_share = held @ (model.steps.step == 0) / held.sum()
    scale = first_share / held_first_share
    return [
        replace(t, correction=scale * t.correction, held_out=scale * t.held_out) for t in totals
    ]
