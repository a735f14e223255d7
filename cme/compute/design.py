"""The feature matrix Φ, which is never held whole.

Each question to it is a sum over the rows. Whatever holds the rows, and whichever device does the
arithmetic, the answers are NumPy arrays.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import prod
from typing import Any, Generic

import numpy as np
import pandas as pd

from cme.compute.backend import Array
from cme.compute.blocks import BLOCK_BYTES, Columns, InMemory, Source, Total, block_rows
from cme.compute.products import Block, Featurizer, Layered, Split

progress = logging.getLogger("cme")
DEFAULT_BUDGET = 384 * 2**20  # keeps the features of some 300,000 rows, and suits any laptop
# Adding up the blocks' Gram matrices costs little if a block is so many times their size.
BLOCK_TO_GRAMS = 6
LONGEST_BLOCK_BYTES = 4 * BLOCK_BYTES
_BLOCK = -1  # in place of a query's number


@dataclass(frozen=True, eq=False)
class Deferred(Generic[Total]):
    """A column that is computed on each block as it is read: from the table, or from `values`."""

    bind: Callable[[Any], Total]
    values: np.ndarray | None = None

    def __getitem__(self, rows: slice | np.ndarray) -> Deferred[Total]:
        return self if self.values is None else Deferred(self.bind, self.values[rows])


def bound(column: Any, frame: pd.DataFrame) -> Any:
    """A column's values on one block: a `Deferred` is computed, and any other is passed on."""
    if not isinstance(column, Deferred):
        return column
    return column.bind(frame if column.values is None else column.values)


class PerRow(list[np.ndarray]):
    """Marks a block's result as having a part for each row, to be joined and not added."""

    def __add__(self, other: list[np.ndarray]) -> PerRow:  # type: ignore[override]
        return PerRow([*self, *other])

    def __iadd__(self, other: list[np.ndarray]) -> PerRow:  # type: ignore[override]
        # A piece that stayed where a thread made it would keep that thread's heap from shrinking.
        self.extend(map(np.copy, other))
        return self

    def joined(self) -> np.ndarray:
        """The whole column. The pieces are let go."""
        self[:] = [np.concatenate(self) if len(self) > 1 else self[0]]
        return self[0]


@dataclass(eq=False)
class Query(Generic[Total]):
    """A question to a design. Reading `value` costs a pass, unless `together` has answered it.

    The answer is `finish` of the sum, over the blocks, of `step(block, **columns)`. `grams` counts
    the Gram matrices in it, for which the blocks are made longer.
    """

    design: Design
    step: Callable[..., Total]
    columns: Columns
    finish: Callable[[Total], Total] | None = None
    grams: int = 0
    answer: Total | None = None

    @property
    def value(self) -> Total:
        if self.answer is None:
            together("Making a pass", self)
        assert self.answer is not None
        return self.answer


@dataclass(frozen=True, eq=False)
class Design:
    """Φ = features(encode(rows), vectors). It is kept between passes if it fits in `budget` bytes.

    With `by`, a result has one part for each class of rows, in leading axes of shape `by.shape`.
    `scratch` is how many numbers a row a pass may hold, if that is more than the features.
    A block's rows are held in the order of `classes`, so a question is quickest if its `by` is
    that split, or its leading axes. Without `keep`, Φ is computed anew on every pass.
    """

    source: Source
    featurizer: Featurizer
    vectors: np.ndarray | None = None
    budget: int = DEFAULT_BUDGET
    scratch: int = 0
    keep: bool = True
    classes: Split | None = None
    cache: dict[int, dict[str, Array]] = field(default_factory=dict, init=False)

    def gram(self, weights: np.ndarray | None = None, by: Split | None = None) -> Query[np.ndarray]:
        """Φᵀ diag(weights) Φ, (..., r, r), for (n,) weights ≥ 0."""
        columns = {"weights": weights, "by": by}
        grams = prod(by.shape) if by else 1
        return Query(
            design=self,
            step=Block.gram,
            columns=columns,
            finish=self.featurizer.mixing.of_gram,
            grams=grams,
        )

    def cross(self, values: np.ndarray, by: Split | None = None) -> Query[np.ndarray]:
        """Φᵀ values, (..., r, m), for (n, m) values."""
        return self.sum(Block.cross, values=values, by=by)

    def apply(self, coefficients: np.ndarray, by: Split | None = None) -> Query[PerRow]:
        """Φ coefficients, (n, m), for (..., r, m) coefficients."""
        return self.sum(partial(_apply, coefficients), by=by)

    def target_mean(
        self, target: Layered | Deferred | None = None, weights: np.ndarray | None = None
    ) -> Query[np.ndarray]:
        """The mean row, (r, cells); or the mean under a target. `weights` have a mean of 1."""
        n = self.source.n_rows
        weights = np.broadcast_to(1 / n, n) if weights is None else weights / n
        return self.sum(Block.target_mean, target=target, weights=weights)

    def sum(self, step: Callable[..., Total], **columns: Any) -> Query[Total]:
        """Any other question: `step(block, **columns)` on some rows, merged over all of them."""
        return Query(self, step, columns)

    def _run(self, queries: Sequence[Query]) -> tuple[Any, ...]:
        """The queries' answers, from one pass.

        Columns are keyed by (query number, name), and those of the block itself by `_BLOCK`.
        """
        featurizer, source = self.featurizer, self.source
        vectors = self.vectors if self.vectors is not None and self.vectors.size else None
        columns = {(i, name): c for i, q in enumerate(queries) for name, c in q.columns.items()}
        columns |= {(_BLOCK, "vectors"): vectors, (_BLOCK, "classes"): self.classes}

        if self.is_kept:
            cache, size = self.cache, self._kept_rows
        else:
            n_grams = sum(query.grams for query in queries)
            gram_bytes = self._row_bytes * featurizer.features.width * n_grams
            cache, size = None, self._block_rows(BLOCK_TO_GRAMS * gram_bytes)
        function = partial(_answer, featurizer, [query.step for query in queries], cache)
        return source.run(function, columns, size=size, backend=featurizer.backend)

    @property
    def is_kept(self) -> bool:
        """Whether Φ is held from one pass to the next."""
        fits_budget = self._row_bytes * self.source.n_rows <= self.budget
        return self.keep and isinstance(self.source, InMemory) and fits_budget

    @property
    def _row_bytes(self) -> int:
        """The size of one row of Φ."""
        return np.dtype(self.featurizer.dtype).itemsize * self.featurizer.features.width

    @cached_property
    def _kept_rows(self) -> int:
        """The rows in a cached block. It is fixed at the first pass, since free memory changes."""
        return self._block_rows(LONGEST_BLOCK_BYTES // 2)

    def _block_rows(self, wanted_bytes: int) -> int:
        """The rows in a block of about `wanted_bytes`, within the limits and the budget."""
        most_bytes = min(max(wanted_bytes, BLOCK_BYTES), LONGEST_BLOCK_BYTES)
        widest = max(self._row_bytes, np.dtype("float32").itemsize * self.scratch)
        return block_rows(widest, self.featurizer.backend, budget=self.budget, most=most_bytes)

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"cache": {}}


def together(what: str, *queries: Query) -> None:
    """Answers the open queries in one pass over each design. `what` is logged, for progress."""
    unanswered = [query for query in queries if query.answer is None]
    for design in dict.fromkeys(query.design for query in unanswered):
        of_design = [query for query in unanswered if query.design is design]
        progress.info("%s (%s rows)", what, f"{design.source.n_rows:,}")
        for query, answer in zip(of_design, design._run(of_design), strict=True):
            query.answer = query.finish(answer) if query.finish else answer


def _apply(coefficients: np.ndarray, block: Block, by: Split | None) -> PerRow:
    return PerRow([block.apply(coefficients, by)])


def _answer(
    featurizer: Featurizer,
    steps: Sequence[Callable[..., object]],
    cache: dict[int, dict[str, Array]] | None,
    first_row: int,
    data: pd.DataFrame | Array,
    columns: Columns,
) -> tuple[object, ...]:
    """Each step's result on one block of rows. `cache` holds the blocks' features, by first row."""
    kept = {} if cache is None else cache.setdefault(first_row, {})
    arguments: defaultdict[int, dict[str, Any]] = defaultdict(dict)
    distinct = {id(column): column for column in columns.values()}  # a policy is called once
    values = {key: bound(column, data) for key, column in distinct.items()}
    for (query, name), column in columns.items():
        arguments[query][name] = values[id(column)]
    block = Block(featurizer, data, kept=kept, **arguments[_BLOCK])
    return tuple(step(block, **arguments[query]) for query, step in enumerate(steps))
