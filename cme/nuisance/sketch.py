"""On a long log, the weights' Gram matrix comes from a sample of the rows.

It only steers a Newton step, whose imbalance is summed over every row. A row whose starting weight
s is below its cell's floor is kept with chance s / floor, and then weighs the floor. That leaves
the matrix unbiased, and the heavy rows and the rare actions exact.
"""

from __future__ import annotations

import numpy as np

from cme.linalg.design import bound
from cme.nuisance.outcome import OutcomeModel
from cme.nuisance.question import Question

ROWS_A_FEATURE = 50  # kept in each cell: the step then leaves about 1 / √50 of the imbalance
LEAST_SHARE = 0.15  # of a cell's rows, so that what is left falls as the sampling error does
FEWEST_ROWS = 100_000  # the whole matrix of a shorter log takes a fraction of a second
SCRAMBLE = 7_919  # a prime, which makes of a row's uniform number one that is free of its fold


def floors(model: OutcomeModel, question: Question) -> np.ndarray:
    """For each cell, judged from the log's sample. With a floor of 0, every row is kept."""
    log, rows = model.log, model.log.sample
    if log.n_rows <= FEWEST_ROWS:
        return np.zeros(model.space.n_cells)
    start = question.rows[rows] * model.seen[rows]
    start *= question.inverse if isinstance(question.inverse, float) else question.inverse[rows]
    if question.on_log is not None:
        start *= bound(question.on_log[rows], log.sample_frame).share(log.action[rows])
    cells, width = model.cells.codes[rows], model.design.featurizer.features.width
    totals, counts = (
        np.bincount(cells, each, model.space.n_cells) * log.n_rows / len(rows)
        for each in (start, start > 0)
    )
    kept = np.maximum(ROWS_A_FEATURE * width, LEAST_SHARE * counts)
    return np.where(counts > kept, totals / kept, 0.0)


def sketched(start: np.ndarray, floor: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """Weights with the same expectation, each of them 0 or at least its `floor`."""
    return np.maximum(start, floor) * (start > uniforms * SCRAMBLE % 1 * floor)
