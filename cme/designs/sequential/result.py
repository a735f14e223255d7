"""From a policy's scores to its estimate."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import pandas as pd

from cme.designs.sequential.diagnose import MIN_EFFECTIVE_ROWS, diagnose
from cme.designs.sequential.distribution import return_distribution
from cme.designs.sequential.model import EpisodeModel
from cme.designs.sequential.scoring import Plan, Totals, score
from cme.inference.bias import CORRECTION_SHARE, Allowance, BiasSigns
from cme.inference.scores import Scores
from cme.results.diagnostics import Diagnostics
from cme.results.display import Json, plain
from cme.results.distribution import OutcomeDistribution
from cme.results.estimate import Estimate

COMPOUNDING = 3.0  # times a one-step estimate's allowance for bias: the weights' errors add up
WHOLE_CORRECTION = 2 * MIN_EFFECTIVE_ROWS  # effective rows for all of it; half as many get none


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ReturnEstimate(Estimate):
    """An `Estimate` of an episode's return. Its `scores` have an entry an episode, and its `bounds`
    are the least and the greatest return that the logged rewards allow.

    Attributes:
        steps: A row a step: the expected `reward` (an ended episode earns 0), the share of episodes
            still `going`, the `effective_sample_size` in rows, the `unsupported_share`, and the
            `imbalance`: the largest standardised difference in the state after weighting.
    """

    steps: pd.DataFrame

    def to_dict(self) -> Json:
        return super().to_dict() | plain({"bounds": self.bounds, "steps": self.steps})


@dataclass(frozen=True, eq=False)
class _Details:
    plan: Plan
    weights: np.ndarray
    stderr: float
    diagnostics: Diagnostics

    def distribution(self) -> OutcomeDistribution:
        return return_distribution(self.plan, self.stderr, self.diagnostics)

    def embedding(self) -> NoReturn:
        raise ValueError("A return has no embedding. Use .distribution, which can draw samples.")

    def sensitivity(self, *_: object) -> NoReturn:
        raise ValueError("Sensitivity to hidden confounding is for one-step estimates alone.")

    def minus(self, other: object) -> None:
        return None


def episode_scores(plan: Plan, totals: Totals) -> np.ndarray:
    """Each episode's score: the model's value plus its held-out correction, moved by a constant.

    So their mean is the doubly robust estimate, and their variance is that of held-out residuals.
    The logging policy's scores are the observed returns, where those are whole.
    """
    model = plan.model
    if plan.observed_returns is not None:
        return plan.observed_returns
    drawn, weights = model.log.drawn, model.log.weights
    shift = np.average((totals.correction - totals.held_out)[drawn], weights=weights[drawn])
    return totals.direct + totals.held_out + shift


def estimate(plan: Plan, totals: Totals, name: str, greater_is_better: bool) -> ReturnEstimate:
    """A policy's return, with its allowance for bias and its checks."""
    log = plan.model.log
    scores = log.scores(episode_scores(plan, totals))
    correction = float(np.average(totals.correction, weights=log.weights)) * (
        plan.observed_returns is None
    )
    scores = corrected(scores, correction)
    diagnostics = diagnose(plan, totals, scores)
    # On few rows the correction is mostly noise. It fades from the value, and stays in the error.
    # With propensities it may be undoing a hidden cause, so a reliable estimate keeps it all.
    full = MIN_EFFECTIVE_ROWS if log.rows.propensity is not None else WHOLE_CORRECTION
    dropped_share = np.interp(diagnostics.effective_sample_size, (full / 2, full), (1, 0))
    scores = scores - correction * float(dropped_share)
    result = bounded(
        plans=[plan],
        scores=scores,
        diagnostics=diagnostics,
        name=name,
        greater_is_better=greater_is_better,
    )
    weights = totals.weights / (totals.weights.mean() or 1.0)
    return replace(result, details=_Details(plan, weights, result.stderr, result.diagnostics))


def bounded(
    plans: list[Plan], scores: Scores, diagnostics: Diagnostics, name: str, greater_is_better: bool
) -> ReturnEstimate:
    """The scores' mean, moved within what the rewards allow. Each plan is of some episodes."""
    model = plans[0].model
    low = float(model.bounds.low[-1])
    high = float(model.bounds.high[-1])
    value = float(np.clip(scores.mean, low, high))
    steps = pd.concat([_by_step(plan, value) for plan in plans]).groupby("step").sum()
    steps[steps.columns.drop("effective_sample_size")] /= len(plans)
    steps["reward"] += model.log.offset
    bare = Estimate.of(scores + (value - scores.mean), diagnostics, name, greater_is_better)
    return replace(
        ReturnEstimate(**vars(bare), steps=steps),
        value=value + model.offset,
        by_row=scores + (value - scores.mean + model.offset),
        bounds=(low + model.offset, high + model.offset),
    )


def logged(model: EpisodeModel, greater_is_better: bool) -> ReturnEstimate:
    """The logging policy's own return."""
    plan = Plan.fit(model, model.log.space.repeat(model.log.rows.action), is_logged=True)
    return estimate(plan, score(model, [plan])[0], "logged", greater_is_better)


def corrected(scores: Scores, size: float) -> Scores:
    """Scores whose error allows for the bias left by a correction of this size."""
    most = scores.variance.total**0.5  # past it, the checks speak
    signs = BiasSigns(correction=float(np.clip(CORRECTION_SHARE * COMPOUNDING * size, -most, most)))
    return replace(scores, allowance=Allowance(signs))


def _by_step(plan: Plan, value: float) -> pd.DataFrame:
    """The table of steps.

    Its rewards are weighted means, moved alike so as to add up to `value`.
    """
    model, flow = plan.model, plan.flow
    going = np.minimum.accumulate(np.clip(flow.going, 0, 1))
    discounts = model.discount ** np.arange(len(going))
    reward = flow.reward + going * (value - discounts @ flow.reward) / (discounts @ going)
    columns = {"reward": reward, "going": going, "effective_sample_size": flow.effective_size}
    columns |= {"unsupported_share": flow.unsupported, "imbalance": flow.difference}
    return pd.DataFrame(columns).rename_axis("step")
