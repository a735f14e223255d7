"""Whether the log can speak for a policy, step by step."""

from __future__ import annotations

import numpy as np

from cme.checks.overlap import MAX_UNSUPPORTED
from cme.checks.propensities import wrong_propensities
from cme.checks.size import few_events
from cme.checks.tails import heavy_tail
from cme.data.units import by_cluster
from cme.designs.sequential.log import EpisodeLog
from cme.designs.sequential.model import EpisodeModel
from cme.designs.sequential.scoring import Plan, Totals
from cme.errors import LoggedValue, Message
from cme.findings import Finding
from cme.inference.scores import Scores, effective_size
from cme.results.diagnostics import Diagnostics

ASSUMPTION = "Hidden confounding is not checked, and the context is taken to be the whole state."
WITH_HISTORY = "Hidden confounding is not checked."
ADVICE = "Ask about a policy nearer the log, or a shorter horizon."
JUDGED_MASS = 0.05  # a step with less of the discounted mass is not judged
UNSUPPORTED_STEP = 0.1  # of one step's decisions; `MAX_UNSUPPORTED` is of them all
MIN_EFFECTIVE_ROWS = 50  # at the thinnest step; twice a one-step mean's, since errors compound
FEWEST_EPISODES = 20  # a variance from fewer runs low
MAX_ABSOLUTE_SUM = 3.0  # Σ|w| / Σw, past which the weights extrapolate
MAX_IMBALANCE = 1.0  # standard errors that the unmatched features could move the estimate by
BEYOND_ERRORS = 2.0  # standard errors by which chance may carry an estimate past its bounds
ROUNDING = 1e-3  # of the bounds' size: the ridge's own error, where nothing else errs


def diagnose(plan: Plan, totals: Totals, scores: Scores, parts: int = 1) -> Diagnostics:
    """The checks of one policy's estimate.

    The plan may hold one of several equal `parts` of the log, whose effective rows add up.
    """
    model, flow, log = plan.model, plan.flow, plan.model.log
    mass = model.discount ** np.arange(len(flow.going)) * np.clip(flow.going, 0, 1)
    judged = mass >= JUDGED_MASS
    sizes = np.where(judged, parts * flow.effective_size, np.inf)
    unsupported = float(mass @ flow.unsupported / mass.sum())
    error = scores.sampling_error + ROUNDING * max(-model.bounds.low[-1], model.bounds.high[-1])
    imbalance = _imbalance_error(plan, totals) / (error or 1.0)

    found = _few_episodes(log) or _few_rewards(log, totals.weights, scores)
    if plan.observed_returns is None:
        overlap = _leaves_log(unsupported, flow.unsupported * judged) + _few_rows(sizes)
        absolute_sum = flow.absolute_sum[judged].sum() / flow.going[judged].sum()
        found += overlap or _extrapolates(absolute_sum, imbalance)
        found += _out_of_bounds(model, float(scores.mean), error)
        if log.rows.propensity is not None and model.behaviour and not plan.start.is_logged:
            ratios = plan.start.target.share(log.rows.action) / log.rows.propensity
            found += wrong_propensities(ratios)
        found += log.timeline.horizon_findings(model.horizon, model.discount, flow.going)
        found += model.follow_up + model.memory.findings
    return Diagnostics.of(
        [*found, *log.findings],
        effective_sample_size=float(sizes.min()),
        unsupported_share=unsupported,
        imbalance=imbalance,
        notes=(counted(model.horizon, model.discount), *_notes(model)),
        assumption=WITH_HISTORY if model.history else ASSUMPTION,
    )


def counted(horizon: int, discount: float, reward: str = "the reward") -> str:
    """A sentence that says what a return adds up."""
    steps = f"{horizon:,} step{'s' * (horizon > 1)}"
    discounting = f", at a discount of {discount:g}" * (discount < 1)
    return f"A return is the sum of {reward} over {steps}{discounting}."


def _notes(model: EpisodeModel) -> list[str]:
    if not model.history:
        return model.memory.notes
    added = f"The past matters, so the state also holds {', '.join(model.history)}."
    return [added, *model.memory.notes]


def _few_episodes(log: EpisodeLog) -> list[Finding]:
    weights = np.bincount(log.drawn, log.weights[log.drawn], len(log.weights))
    size = effective_size(by_cluster(weights, log.units.clusters))
    noun = "episodes" if log.units.clusters is None else "groups"
    problem = f"The answer rests on the equivalent of {size:.0f} {noun}, too few. Log more."
    return [Finding("few_groups", problem)] if size < FEWEST_EPISODES else []


def _few_rewards(log: EpisodeLog, weights: np.ndarray, scores: Scores) -> list[Finding]:
    """The one-step checks: of rare events among the rows, which have these (n,) `weights`, and of
    a heavy tail among each episode's most extreme rewards. Where every step pays alike, a return
    counts the steps, and the events are the endings."""
    time = log.timeline
    reward = log.rows.y[time.order, 0]
    counts = log.weights[time.episode] > 0
    events = reward if np.ptp(reward[counts]) else 1.0 * time.terminal
    peaks = np.maximum.reduceat(np.abs(reward - np.median(reward[counts])), time.starts)
    found = few_events(events, weights[time.order], seen=counts)
    return found or heavy_tail(peaks, scores, rows=log.drawn)


def _leaves_log(share: float, by_step: np.ndarray) -> list[Finding]:
    """A finding, if the unsupported `share` of all decisions, or of one step's, is too large."""
    if share <= MAX_UNSUPPORTED and by_step.max() <= UNSUPPORTED_STEP:
        return []
    problem = (
        f"The policy leaves the log at step {np.argmax(by_step > MAX_UNSUPPORTED)}: in all, "
        f"{share:.0%} of its decisions take an action that the log almost never shows in such a "
        f"state. {ADVICE}"
    )
    return [Finding("no_overlap", problem)]


def _few_rows(sizes: np.ndarray) -> list[Finding]:
    """A finding, if some step's effective sample size is too small."""
    if sizes.min() >= MIN_EFFECTIVE_ROWS:
        return []
    problem = (
        f"At step {sizes.argmin()} the answer rests on the equivalent of {sizes.min():.0f} rows, "
        f"because the log seldom goes where the policy does. {ADVICE}"
    )
    return [Finding("few_rows", problem)]


def _extrapolates(absolute_sum: float, imbalance: float) -> list[Finding]:
    """A finding, if much of the weight is negative, or the weights leave an imbalance."""
    if absolute_sum <= MAX_ABSOLUTE_SUM and imbalance <= MAX_IMBALANCE:
        return []
    problem = (
        "No weighting of the log matches the states that the policy reaches, so the answer is "
        f"extrapolated. {ADVICE}"
    )
    return [Finding("unbalanced", problem)]


def _out_of_bounds(model: EpisodeModel, value: float, error: float) -> list[Finding]:
    """A finding, if the estimate passes the range of a return by more than its error explains."""
    low, high = model.bounds.low[-1], model.bounds.high[-1]
    if max(low - value, value - high) <= BEYOND_ERRORS * error:
        return []
    problem = Message(
        "The estimate fell outside what the rewards allow, ",
        LoggedValue(f"{low + model.offset:.4g} to {high + model.offset:.4g}"),
        f", and was moved to the nearer end. {ADVICE}",
    )
    return [Finding("outside_bounds", problem)]


def _imbalance_error(plan: Plan, totals: Totals) -> float:
    """σ √(gᵀ(ΦᵀΦ + Λ)⁻¹g): Q's posterior standard deviation along the features' imbalance g."""
    model, gap = plan.model, plan.flow.imbalance
    noise = np.sum(totals.held_out**2) / (np.sum(totals.weights**2) or 1.0)
    return float(np.sqrt(noise * max(np.sum(gap * model.systems.every.solve(gap)), 0)))
