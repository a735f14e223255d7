"""Whether the log can speak for a policy, step by step."""

from __future__ import annotations

import numpy as np

from cme.checks.propensities import wrong_propensities
from cme.data.units import by_cluster
from cme.designs.sequential.log import EpisodeLog
from cme.designs.sequential.scoring import Plan, Totals
from cme.errors import LoggedValue, Message
from cme.findings import Finding
from cme.inference.scores import Scores, effective_size
from cme.results.diagnostics import Diagnostics

ASSUMPTION = "Hidden confounding is not checked, and the context is taken to be the whole state."
NEARER = "Ask about a policy nearer the log, or a shorter horizon."
MATTERS = 0.05  # a step that less of the discounted mass reaches is not judged
UNSUPPORTED, UNSUPPORTED_STEP = 0.02, 0.1  # of all decisions, and of one step's
MIN_EFFECTIVE_ROWS = 50  # at the thinnest step; twice a one-step mean's, since errors compound
MIN_EPISODES = 20  # a variance from fewer runs low
MAX_SWING = 3.0  # weights whose sizes sum to more times their sum extrapolate
MAX_IMBALANCE = 1.0  # standard errors that the unmatched features could move the estimate by
BEYOND = 2.0  # standard errors by which chance may carry an estimate past its bounds
ROUNDING = 1e-3  # of the bounds' size: the ridge's own error, where nothing else errs


def diagnose(plan: Plan, totals: Totals, scores: Scores, parts: int = 1) -> Diagnostics:
    """The plan may hold one of several equal `parts` of the log, whose rows add up."""
    model, flow, log = plan.start.model, plan.flow, plan.start.model.log
    reach = model.discount ** np.arange(len(flow.going)) * np.clip(flow.going, 0, 1)
    judged = reach >= MATTERS
    sizes = np.where(judged, parts * flow.effective_size, np.inf)
    unsupported = float(reach @ flow.unsupported / reach.sum())
    low, high = model.bounds.low[-1], model.bounds.high[-1]
    error = scores.sampling_error + ROUNDING * max(-low, high)
    imbalance = _imbalance_error(plan, totals) / (error or 1.0)

    found = _few_episodes(log)
    if plan.seen is None:
        overlap = _leaves_log(unsupported, flow.unsupported * judged) + _few_rows(sizes)
        swing = flow.swing[judged].sum() / flow.going[judged].sum()
        found += overlap or _extrapolates(swing, imbalance)
        if max(low - scores.mean, scores.mean - high) > BEYOND * error:
            problem = "The estimate fell outside what the rewards allow, "
            ends = LoggedValue(f"{low:.4g} to {high:.4g}")
            found.append(Message(problem, ends, f", and was moved to the nearer end. {NEARER}"))
        if log.propensity is not None and model.behaviour and not plan.start.is_logger:
            found += wrong_propensities(plan.start.target.share(log.action) / log.propensity)
        found += log.timeline.overreach(model.horizon, model.discount, flow.going)
        found += model.findings.warnings
    return Diagnostics(
        not found,
        (*(Finding("x", f) for f in found), *log.warnings),
        float(sizes.min()),
        unsupported,
        imbalance,
        notes=(counted(model.horizon, model.discount), *model.findings.notes),
        assumption=ASSUMPTION,
    )


def counted(horizon: int, discount: float, reward: str = "the reward") -> str:
    steps = f"{horizon:,} step{'s' * (horizon > 1)}"
    fade = f", at a discount of {discount:g}" * (discount < 1)
    return f"A return is the sum of {reward} over {steps}{fade}."


def _few_episodes(log: EpisodeLog) -> list[str]:
    weights = np.bincount(log.drawn, log.weights[log.drawn], len(log.weights))
    size = effective_size(by_cluster(weights, log.groups))
    noun = "episodes" if log.groups is None else "groups"
    problem = f"The answer rests on the equivalent of {size:.0f} {noun}, too few. Log more."
    return [problem] if size < MIN_EPISODES else []


def _leaves_log(share: float, by_step: np.ndarray) -> list[str]:
    if share <= UNSUPPORTED and by_step.max() <= UNSUPPORTED_STEP:
        return []
    return [
        f"The policy leaves the log at step {np.argmax(by_step > UNSUPPORTED)}: in all, "
        f"{share:.0%} of its decisions take an action that the log almost never shows in such a "
        f"state. {NEARER}"
    ]


def _few_rows(sizes: np.ndarray) -> list[str]:
    if sizes.min() >= MIN_EFFECTIVE_ROWS:
        return []
    return [
        f"At step {sizes.argmin()} the answer rests on the equivalent of {sizes.min():.0f} rows, "
        f"because the log seldom goes where the policy does. {NEARER}"
    ]


def _extrapolates(swing: float, imbalance: float) -> list[str]:
    if swing <= MAX_SWING and imbalance <= MAX_IMBALANCE:
        return []
    return [
        "No weighting of the log matches the states that the policy reaches, so the answer is "
        f"extrapolated. {NEARER}"
    ]


def _imbalance_error(plan: Plan, totals: Totals) -> float:
    """The ridge's posterior deviation of Q, along the features that the weights left unmatched."""
    model, gap = plan.start.model, plan.flow.imbalance
    noise = np.sum(totals.spread**2) / (np.sum(totals.weights**2) or 1.0)
    return float(np.sqrt(noise * max(np.sum(gap * model.systems.every.solve(gap)), 0)))
