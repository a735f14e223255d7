"""Restricted means, curves and gaps between curves, all from the arms' mean losses."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cme.checks.size import MIN_EVENTS
from cme.data.columns import Label
from cme.designs.survival.arm import Loss
from cme.designs.survival.follow_up import FollowUp, even_cuts
from cme.designs.survival.model import BalancedArm
from cme.results.estimate import Estimate, Estimates
from cme.results.survival import Curve

CURVE_POINTS = 20

BalancedArms = dict[Label, BalancedArm]  # by level, the treatment's first


def mean_losses(arms: BalancedArms, loss: Loss) -> Estimates:
    """The mean loss under each level. Each carries a note of what was read, since files code
    events both ways."""
    note = _follow_up(arms).note
    return Estimates({level: arm.mean(loss, level).with_notes(note) for level, arm in arms.items()})


def restricted_means(arms: BalancedArms) -> Estimates:
    """Under each level, the horizon less the mean time lost to any cause."""
    loss = Loss.check(_follow_up(arms), is_time=True)
    lost = mean_losses(arms, loss)
    return Estimates({level: _complement(each, loss.at) for level, each in lost.items()})


def curves_of(arms: BalancedArms, times: list[float], cause: Label) -> dict[Label, Curve]:
    """Under each level, one cause's risk at the `times` or, with none, the chance of no event."""
    follow_up = _follow_up(arms)
    by_time = {at: mean_losses(arms, Loss.check(follow_up, at=at, cause=cause)) for at in times}
    curves = {}
    for level in arms:
        risks = {at: both[level] for at, both in by_time.items()}
        if cause is None:
            risks = {at: _complement(risk, 1.0) for at, risk in risks.items()}
        curves[level] = Curve(risks)
    return curves


def risk_gaps(arms: BalancedArms, cause: Label) -> list[Estimate]:
    """The risk differences at quantiles of both arms' events, so that each has enough behind it."""
    follow_up = _follow_up(arms)
    rows = np.concatenate([each.arm.rows for each in arms.values()])
    has_event = Loss.check(follow_up, cause=cause).counts(follow_up)[rows]
    event_times = follow_up.time[rows][has_event]
    n_times = min(CURVE_POINTS, len(event_times) // (2 * MIN_EVENTS))
    gaps = []
    for at in even_cuts(event_times, n_parts=n_times, end=follow_up.horizon).tolist():
        first, second = mean_losses(arms, Loss.check(follow_up, at=at, cause=cause)).values()
        gaps.append(first - second)
    return gaps


def _follow_up(arms: BalancedArms) -> FollowUp:
    """The whole study's, which the arms share."""
    return next(iter(arms.values())).arm.follow_up


def _complement(loss: Estimate, whole: float) -> Estimate:
    """`whole` − `loss`, under the loss's name: a survival from a risk, or a time free of events."""
    return replace(
        whole - loss,
        name=loss.name,
        greater_is_better=not loss.greater_is_better,
        details=loss.details,
    )
