"""What each of the two passes behind the balancing weights computes on one block of rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cme.actions.targets import Target
from cme.compute.backend import all_to_host, double
from cme.compute.design import PerRow
from cme.compute.products import Block, Split
from cme.features.adaptive import INTERCEPT
from cme.nuisance import sketch
from cme.nuisance.propensity import PropensityModel


class StartSums(NamedTuple):
    """The first pass's result, for C discrete actions and r features.

    Attributes:
        share: Each row's π(aᵢ | xᵢ).
        weights: Each row's starting weight s, not yet scaled.
        gram: (C, r, r): Φᵀ diag(s) Φ, as `Block.gram` gives it.
        features: (C, r): Φᵀs.
        total: (C,): Σs.
        square: (C,): Σs².
        matches: (C,): the number of rows with s > 0.
    """

    share: PerRow
    weights: PerRow
    gram: np.ndarray
    features: np.ndarray
    total: np.ndarray
    square: np.ndarray
    matches: np.ndarray


class BalancedSums(NamedTuple):
    """The second pass's result. g holds a row's k summaries, and z is [1, context, action vector].

    Attributes:
        start: Each row's starting weight s, scaled.
        weights: Each row's w = s (1 + φᵀθ).
        summary_gram: (k, k): Σ s g gᵀ.
        summary_sums: (k,): Σ w g.
        columns_by_summary: (k, 1 + d): Σ s g zᵀ.
        columns_by_weights: (1 + d,): Σ w z.
        columns_by_share: (1 + d,): Σ π z, over the rows that may answer.
    """

    start: PerRow
    weights: PerRow
    summary_gram: np.ndarray
    summary_sums: np.ndarray
    columns_by_summary: np.ndarray
    columns_by_weights: np.ndarray
    columns_by_share: np.ndarray


def start_sums(
    block: Block,
    *,
    floors: np.ndarray,
    model: PropensityModel | None,
    policy: Target | None,
    action: np.ndarray,
    cells: Split,
    folds: Split,
    rows: np.ndarray,
    inverse: np.ndarray | float,
    seen: np.ndarray,
    uniforms: np.ndarray,
) -> StartSums:
    """The first pass, on one block: s = π × `rows` × `inverse`, over any `model`'s propensity, or 0
    where the outcome is not `seen`. Without a `policy` on these rows, π counts as 1."""
    share = np.ones(len(action)) if policy is None else policy.share(action)
    start = share * rows * inverse * seen
    if model:
        start /= model.held_out(block, action, folds).joined()
    gram = block.gram(sketch.OF_WEIGHTS(start, floors[cells.codes], uniforms), cells)
    if floors.any():
        features = block.cross(start[:, None], cells)
    else:  # the first feature is constant, so the Gram matrix of all the rows holds Φᵀs
        features = block.featurizer.mixing.of_cross(gram[:, :, :1].astype(float)) / INTERCEPT
    return StartSums(
        share=PerRow([share]),
        weights=PerRow([start]),
        gram=gram,
        features=features[..., 0],
        total=cells.sums(start),
        square=cells.sums(start**2),
        matches=cells.sums(start > 0),
    )


def balanced_sums(
    block: Block,
    *,
    theta: np.ndarray,
    scale: np.ndarray,
    cells: Split,
    share: np.ndarray,
    start: np.ndarray,
    kernel: np.ndarray,
    across: np.ndarray | None,
    rows: np.ndarray,
) -> BalancedSums:
    """The second pass, on one block and on its device: w = s (1 + φᵀθ), and its sums."""
    xp = block.featurizer.backend.xp
    put = block.featurizer.backend.put
    scaled = start * scale[cells.codes]
    start = put(scaled)
    share = put(share)
    weights = start * (1 + block.predict(theta, cells)[:, 0])

    summaries = [xp.ones_like(share), share, share * put(kernel)]
    if across is not None:
        summaries += [share * put(each) for each in across.T]
    columns = [block.x] if block.vectors is None else [block.x, put(block.vectors)]

    # One product gives every sum. Its rows weigh by s times each summary, then by w, then by π.
    row_weights = xp.stack([*(each * start for each in summaries), weights, share * put(rows)])
    weights, summary_sums, column_sums = all_to_host(
        weights,
        row_weights @ xp.stack(summaries).T,
        xp.concat([row_weights @ double(each) for each in columns], axis=1),
    )
    column_sums = np.column_stack([summary_sums[:, 0], column_sums])  # the first summary is 1
    return BalancedSums(
        start=PerRow([scaled]),
        weights=PerRow([weights]),
        summary_gram=summary_sums[:-2],
        summary_sums=summary_sums[-2],
        columns_by_summary=column_sums[:-2],
        columns_by_weights=column_sums[-2],
        columns_by_share=column_sums[-1],
    )
