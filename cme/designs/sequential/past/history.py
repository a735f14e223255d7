"""Summaries of each row's past, for a log whose context is not the whole state."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from cme.compute.blocks import row_slices
from cme.designs.sequential.log import EpisodeLog
from cme.designs.sequential.state.metric import Metric, standardised
from cme.designs.sequential.steps import BLOCK_ROWS, Steps
from cme.features.terms import Covariate, Line, Step, Term

STEP = "the step"
PREVIOUS, TOTAL = "the previous {}", "the total of earlier {}s"  # of an action, a reward or a state
STATE_COLUMNS = 8  # of a wider state, so many leading directions are summarised
MOST_ACTIONS = 12  # the commonest
OWN_STEPS, OWN_COLUMNS = 12, 20  # so many steps get slopes of their own, along so many columns


@dataclass(frozen=True, eq=False)
class Summaries:
    """The step, and the previous value and running total of the action, the reward and the state.

    `projection` (d, k) takes an encoded context to the few numbers of it that are summarised.
    """

    log: EpisodeLog
    projection: np.ndarray

    @classmethod
    def of(cls, log: EpisodeLog, steps: Steps, metric: Metric) -> Summaries:
        """The summaries of the columns that change within episodes, or of their leading
        directions."""
        changes = np.any(steps.x[steps.following] != steps.x, axis=0)
        if changes.sum() <= STATE_COLUMNS:
            return cls(log, np.eye(len(changes))[:, changes])
        projection = np.zeros((len(changes) + steps.vectors.shape[1], metric.directions.shape[1]))
        projection[metric.columns] = metric.directions[:, ::-1]
        return cls(log, projection[: len(changes), :STATE_COLUMNS] * changes[:, None])

    def at(self, places: np.ndarray) -> dict[str, np.ndarray]:
        """Each summary's standardised columns, by name, at these places in the timeline.

        `places` lists episodes from their start, one after another.
        """
        log, step = self.log, self.log.timeline.step[places]
        rows = log.timeline.order[places]
        first = np.arange(len(places)) - step
        blocks = row_slices(len(rows), 16 * BLOCK_ROWS)
        sources = {
            "action": action_columns(log, rows),
            "reward": log.reward[rows, None],
            "state": np.vstack([log.states(rows[block]) @ self.projection for block in blocks]),
        }
        found = {STEP: step[:, None]}
        for name, values in sources.items():
            if not np.any(values[:-1][step[1:] > 0] != values[0]):  # such as a final reward alone
                continue
            values = values - values.mean(axis=0)
            before = np.cumsum(values, axis=0) - values
            found[PREVIOUS.format(name)] = np.roll(values, 1, axis=0) * (step > 0)[:, None]
            found[TOTAL.format(name)] = before - before[first]
        found = {name: standardised(values) for name, values in found.items()}
        return {name: v[:, v.any(axis=0)] for name, v in found.items() if v.any() or name == STEP}

    def added(self, names: Collection[str] | None) -> tuple[EpisodeLog, list[str]]:
        """The log with these summaries in its states, or all of them; and their names."""
        time = self.log.timeline
        found = self.at(np.arange(len(time.order)))
        kept = [name for name in found if names is None or name in names or name == STEP]
        history = np.zeros((len(self.log.history), sum(found[n].shape[1] for n in kept)), "float32")
        history[time.order] = np.hstack([found[name] for name in kept])
        return self.log.with_history(history), kept


def action_columns(log: EpisodeLog, rows: np.ndarray) -> np.ndarray:
    """Some rows' doses, or indicators of their commonest labels. Of two labels, one says it all."""
    action = log.rows.action[rows]
    if action.ndim > 1:
        return action
    order = np.argsort(-np.bincount(log.rows.action), kind="stable")
    return 1.0 * (action[:, None] == order[: 1 if len(order) == 2 else MOST_ACTIONS])


def terms_by_step(log: EpisodeLog, steps: Steps, metric: Metric) -> Iterator[Term]:
    """A level and slopes for each step, so that every step has a linear model of its own. Of long
    episodes, only the first step and the last have one."""
    if not log.history.size:
        return
    clock = steps.x.shape[1] - log.history.shape[1]
    count = int(steps.step.max()) + 1
    times = np.unique(steps.x[:, clock]).astype(float)
    cuts = np.concatenate([times[:1] - 1, (times[1:] + times[:-1]) / 2, times[-1:] + 1]).tolist()
    weight = np.linalg.norm(metric.directions, axis=1)
    weight[metric.columns >= clock] = np.inf  # the summaries and the dose come first
    columns = [j for j in metric.columns[np.argsort(-weight)].tolist() if j != clock][:OWN_COLUMNS]
    for k in range(len(times)) if count <= OWN_STEPS else (0, len(times) - 1):
        window = Step(Covariate(clock), cuts[k]), Step(Covariate(clock), cuts[k + 1], False)
        yield Term(window)
        yield from (Term((*window, Line(Covariate(j)))) for j in columns)
