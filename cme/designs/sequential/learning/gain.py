"""What a learned policy gains, judged on episodes that it never saw."""

from __future__ import annotations

import numpy as np

from cme.actions.targets import Choices
from cme.designs.sequential.diagnose import diagnose
from cme.designs.sequential.learning.greedy import GreedyPolicy, in_blocks
from cme.designs.sequential.model import EpisodeModel
from cme.designs.sequential.result import ReturnEstimate, bounded, corrected, episode_scores
from cme.designs.sequential.scoring import Plan, score

NOTE = (
    "Each half of the episodes judges a policy learned on the other. The policy in use has "
    "learned from both, and should do no worse."
)


def held_out_return(
    of_context: EpisodeModel, with_history: EpisodeModel, *, caution: float, greater_is_better: bool
) -> ReturnEstimate:
    """The return of the learned policy, with each half of the episodes judging the other's.

    The policies are learned in the model `of_context`. They are evaluated in the model
    `with_history`, whose state may also hold summaries of the past. The two halves' scores make one
    estimate.
    """
    log = with_history.log
    halves = [with_history.half(0), with_history.half(1)]
    learners = halves if of_context is with_history else [of_context.half(0), of_context.half(1)]
    by_episode, correction = np.zeros((2, len(log.weights)))
    plans, findings = [], []
    for which, judge in enumerate(halves):
        policy = GreedyPolicy.fit(learners[1 - which], caution, greater_is_better)
        chosen = in_blocks(policy.choices_at, log.rows.encoder, log.frame)
        plan = Plan.fit(judge, Choices(np.arange(log.space.n_cells), chosen))
        totals = score(judge, [plan])[0]
        in_half = log.halves == which
        of_episodes = episode_scores(plan, totals)
        by_episode[in_half], correction[in_half] = of_episodes[in_half], totals.correction[in_half]
        findings.append(
            diagnose(plan, totals, log.scores(of_episodes).within(in_half), len(halves))
        )
        plans.append(plan)
    scores = corrected(log.scores(by_episode), np.average(correction, weights=log.weights))
    weaker = min(findings, key=lambda each: (each.reliable, each.effective_sample_size))
    diagnostics = weaker.with_notes(NOTE)
    return bounded(plans, scores, diagnostics, name="learned", greater_is_better=greater_is_better)
