"""What keeps single rows and single episodes out of a stored sequential policy."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cme.data.disclosure import FEWEST_ROWS
from cme.data.table import MemoryTable
from cme.designs.sequential.learning.greedy import PolicyValues
from cme.designs.sequential.log import EpisodeLog
from cme.learning.rules.contexts import ContextColumns

MANY_EPISODES = 100  # with fewer, rows are counted: a common level may occur in under ten episodes


def shareable_encoding(log: EpisodeLog) -> tuple[ContextColumns, EpisodeLog]:
    """The columns as a stored policy knows them, and the log encoded in that way."""
    time, frame, episodes = log.timeline, log.frame, None
    if len(time.lengths) >= MANY_EPISODES:
        episodes = np.full(len(frame), time.episode.max() + 1)  # for the rows after a gap
        episodes[time.order] = time.episode
    contexts = ContextColumns.fit(log.rows.encoder, frame, episodes)
    table = MemoryTable.of(contexts.read(frame))
    return contexts, replace(log, rows=replace(log.rows, table=table, encoder=contexts.encoder))


def without_rare_extremes(values: PolicyValues, log: EpisodeLog) -> PolicyValues:
    """The values without a bound that is a multiple of a reward which few rows earned."""
    reward, terminal = log.reward[log.timeline.order], log.terminal
    parts = [part for part in (reward[terminal], reward[~terminal]) if len(part)]
    # The two sets of bounds differ by the offset, which may be one row's reward.
    has_rare_offset = bool(log.offset) and np.sum(reward == 0) < FEWEST_ROWS
    if has_rare_offset or any(np.sum(part == part.min()) < FEWEST_ROWS for part in parts):
        values = replace(values, policy=replace(values.policy, low=-np.inf), low=-np.inf)
    if has_rare_offset or any(np.sum(part == part.max()) < FEWEST_ROWS for part in parts):
        values = replace(values, policy=replace(values.policy, high=np.inf), high=np.inf)
    return values
