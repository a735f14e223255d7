"""The argument `rank`: the whole kernel matrix, or Nyström features from that many landmarks."""

from __future__ import annotations

from numbers import Integral

EXACT_ROWS = 2_000  # under "auto". Past this, the whole kernel matrix takes seconds


def check_rank(rank: object) -> None:
    is_count = isinstance(rank, Integral) and int(rank) >= 1
    if not is_count and rank not in (None, "auto"):
        raise ValueError(f"rank must be a positive integer, None or 'auto', not {rank!r}.")
