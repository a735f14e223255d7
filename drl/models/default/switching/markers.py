"""What the next observation says of a step's stratum, reduced to a few numbers."""

from __future__ import annotations

import torch
from torch import Tensor

from drl.models.default.checks.dependence import dependence
from drl.models.default.checks.diagnostics import TEST_LEVEL
from drl.models.default.mixture.next_code import NOISE_FLOOR
from drl.models.default.switching.steps import ChainSteps, whitened
from drl.models.inputs.steps import Ragged

_LEAST_SHARE = 0.001  # of a marker's variance, that the stratum must explain


def find_markers(steps: ChainSteps, index: Ragged, *, filtered: Tensor) -> Tensor:
    """(markers, rows): the linear combinations of each step's next observation that go with the
    stratum. There are fewer than strata, and often none.

    They are the canonical variates of the next observation and of `filtered`, the (rows, strata)
    posterior given the episode up to the step's reward, once all else that the step shows is
    partialled out of both. So a chain's cost does not grow with the observation's width.
    """
    if not steps.next_codes.shape[1]:
        return steps.markers
    rows = index.followed
    controls = whitened(steps.marker.shared.T[rows])

    def unexplained(values: Tensor) -> Tensor:
        centred = values[rows] - values[rows].mean(0)
        return centred - controls @ torch.linalg.solve(controls.T @ controls, controls.T @ centred)

    surprises, evidence = unexplained(steps.next_codes), unexplained(filtered[:, 1:])
    variances, axes = torch.linalg.eigh(surprises.T @ surprises / len(surprises))
    whitening = axes / variances.clamp(min=NOISE_FLOOR**2).sqrt()
    directions, _, _ = torch.linalg.svd(whitening.T @ surprises.T @ evidence, full_matrices=False)
    candidates = whitening @ directions

    def tells(direction: Tensor) -> bool:
        marker = (surprises @ direction)[:, None]
        share, pvalue = dependence(marker, evidence, clusters=index.owner[rows])
        # The direction was chosen for this very dependence, from as many as there are columns.
        return share > _LEAST_SHARE and pvalue < TEST_LEVEL / len(direction)

    kept = candidates[:, [tells(direction) for direction in candidates.T]]
    return ((steps.next_codes - steps.next_codes[rows].mean(0)) @ kept).T.contiguous()
