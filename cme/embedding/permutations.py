"""Random splits of a pooled sample into two, which are the same on every device."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cme.compute.backend import Array, Backend
from cme.compute.blocks import row_slices


def _scrambled(keys: Array) -> Array:
    """MurmurHash3's last step, in place. It maps uint32 one to one, so keys never tie."""
    for shift, multiplier in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        keys ^= keys >> shift
        keys *= multiplier
    keys ^= keys >> 16
    return keys


def random_splits(
    total: int,
    n: int,
    count: int,
    *,
    run: int,
    size: int,
    backend: Backend,
    rng: np.random.Generator,
) -> Iterator[tuple[slice, Array]]:
    """Blocks of the `total` rows, and which of them fall to A: (1 + count, rows). A's `n` rows come
    first. The first split is that true one, and the others are permutations.

    Each permutation deals every `run` rows their hypergeometric share, so none is ever held whole.
    The share goes to the rows whose hashes are least. Those are whole numbers, computed on the
    device, so the splits depend neither on it nor on `size`, which is about a block's rows.
    """
    xp = backend.xp
    left = np.full(count, n)  # of A's rows, those that each permutation has yet to deal
    whole = total - total % run
    salts = backend.put(rng.integers(2**32, size=(1 + count, 1), dtype=np.uint32), None)
    blocks = row_slices(whole, run * max(1, size // run))
    if whole < total:
        blocks.append(slice(whole, total))
    for rows in blocks:
        length = min(run, rows.stop - rows.start)
        shares = []
        for start in range(rows.start, rows.stop, length):
            shares.append(rng.hypergeometric(left, total - start - left, length))
            left -= shares[-1]
        dealt = np.column_stack(shares)[..., None]
        numbered = backend.arange(rows)[None, :]
        keys = _scrambled(_scrambled(numbered ^ salts[:1, :]) ^ salts[1:, :])
        keys = xp.reshape(keys, (count, len(shares), length))
        last = backend.put(np.maximum(dealt - 1, 0), None)
        cut = xp.take_along_axis(xp.sort(keys, axis=2, stable=False), last, axis=2)
        chosen = xp.reshape((keys <= cut) & backend.put(dealt > 0, None), (count, -1))
        yield rows, xp.astype(xp.concat([numbered < n, chosen]), xp.float64)
