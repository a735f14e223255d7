"""What a learned policy gains, judged on episodes that it never saw."""

from __future__ import annotations

import numpy as np

from cme.actions.targets import Choices
from cme.designs.sequential.diagnose import diagnose
from cme.designs.sequential.greedy import GreedyPolicy, in_blocks
from cme.designs.sequential.model import EpisodeModel
from cme.designs.sequential.result import ReturnEstimate, bounded, corrected, episode_scores
from cme.designs.sequential.scoring import Plan, score

NOTE = (
    "Each half of the episodes judges a policy learned on the other. The policy in use has "
    "learned from both, and should do no worse."
)


def held_out_return(
    learning: EpisodeModel, judging: EpisodeModel, *, caution: float, greater_is_better: bool
) -> ReturnEstimate:
    """The two halves' scores make one estimate over all the episodes. The policies are learned in
    one model, of the context alone, and judged in another, whose state may hold a history."""
    log, halves = judging.log, [judging.half(0), judging.half(1)]
    learners = halves if learning is judging else [learning.half(0), learning.half(1)]
    by_episode, correction = np.zeros((2, len(log.weights)))
    plans, findings = [], []
    for which, judge in enumerate(halves):
        policy = GreedyPolicy.fit(learners[1 - which], caution, greater_is_better)
        chosen = in_blocks(policy.choices_at, log.rows.encoder, log.rows.table.source.data)
        plan = Plan.fit(judge, Choices(np.arange(log.space.n_cells), chosen))
        totals, own = score(judge, [plan])[0], log.halves == which
        psi = episode_scores(plan, totals)
        by_episode[own], correction[own] = psi[own], totals.correction[own]
        findings.append(diagnose(plan, totals, log.scores(psi).within(own), len(halves)))
        plans.append(plan)
    scores = corrected(log.scores(by_episode), np.average(correction, weights=log.weights))
    weaker = min(findings, key=lambda each: (each.reliable, each.effective_sample_size))
    diagnostics = weaker.with_notes(NOTE)
    return bounded(plans, scores, diagnostics, "learned", greater_is_better)
