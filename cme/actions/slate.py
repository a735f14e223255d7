"""Actions that are ordered lists of items, seen through the items' features."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from cme.actions.base import ActionSpace, VectorSpace
from cme.actions.targets import Rows, Vectors
from cme.compute.blocks import by_row
from cme.data import columns
from cme.data.columns import ColumnLike
from cme.data.contents import SlateContents
from cme.data.encoder import Encoder
from cme.data.table import TableLike, as_frame
from cme.errors import Argument, InputError
from cme.policies import ActionDraws, PolicyLike

POOLING_KERNELS = ("mean", "position", "top")
SLATE_KERNELS = (*POOLING_KERNELS, "concatenation")
TOP_POWER = 1.5  # between clicks that fall as 1 / position, and a user who stops at the first hit
MAX_OWN_EFFECTS = 200  # each item's own effect is a column of the action's vector
MAX_SLOT_COLUMNS = 200  # so is each feature of each slot, where slots are set side by side
TEST_ROWS = 20_000  # on which further features are tested
TEST_LEVEL = 0.001  # its level is strict, since more features cost a second fit
ROUNDING = 1e-12  # the relative size below which a direction or a variance is 0


def slate_array(slates: ColumnLike, role: str) -> np.ndarray:
    """Slates as one array; ragged ones are refused."""
    slates = columns.to_pandas(slates)
    if isinstance(slates, pd.DataFrame):
        slates = slates.to_numpy()
    if getattr(slates, "ndim", 1) == 1 and len(slates):
        slates = list(slates)
        lengths = np.array([len(s) if pd.api.types.is_list_like(s) else 0 for s in slates])
        if np.ptp(lengths):
            row = (lengths != lengths[0]).argmax()
            raise InputError(
                f"The slates of {role} are ragged: row {row} has {lengths[row]} items and row 0 "
                f"has {lengths[0]}. Cut them to one length, or pad with an item that means empty."
            )
    return np.asarray(slates)


def _improves_fit(design: np.ndarray, y: np.ndarray, *, known: np.ndarray) -> np.ndarray:
    """For each column of y, (n, q): whether the `design` predicts it better than the `known`
    columns do, by an F test. Both are centred, and the first spans the second. A gap in y counts
    as the mean."""
    centred = np.ma.masked_invalid(y).anom(axis=0).filled(0)

    def squared_error_and_degrees(part: np.ndarray) -> tuple[np.ndarray, int]:
        beta, _, rank, _ = np.linalg.lstsq(part.T @ part, part.T @ centred, rcond=ROUNDING)
        return np.sum((centred - part @ beta) ** 2, axis=0), len(y) - 1 - int(rank)

    small, small_degrees = squared_error_and_degrees(known)
    full, full_degrees = squared_error_and_degrees(design)
    added = small_degrees - full_degrees
    if added <= 0 or full_degrees <= 0:
        return np.zeros(y.shape[1], dtype=bool)
    noise = np.maximum(full / full_degrees, ROUNDING * np.sum(centred**2, axis=0))
    ratios = np.maximum(small - full, 0) / added / np.where(noise > 0, noise, np.inf)
    return np.asarray(fdtrc(added, full_degrees, ratios) < TEST_LEVEL)


@dataclass(frozen=True, eq=False)
class Slate(VectorSpace):
    """Lists of `length` items. A slate's vector pools its items' `width` features.

    Attributes:
        items: The features, (n_items, d); or (n, n_items, d), when each row has its own candidates;
            or None, when a slate is given as its items' features.
        ids: The labels of the items.
        shown: Which items the log shows.
        kernel: How the features are pooled: one of `SLATE_KERNELS`.
        centre: With `scale`, it standardises the pooled features.
        has_variances: Whether the vector also holds each feature's variance among the items.
        has_ids: Whether the features end with an indicator for each item.
    """

    kind = "slate"
    length: int
    width: int
    items: np.ndarray | None
    ids: np.ndarray
    shown: np.ndarray
    kernel: str = "mean"
    centre: np.ndarray | float = 0.0
    scale: np.ndarray | float = 1.0
    has_variances: bool = False
    has_ids: bool = False

    @classmethod
    def fit(cls, slates: np.ndarray, item_features: TableLike) -> Slate:
        """The space of the logged slates: (n, length) ids, or (n, length, d) features."""
        if slates.ndim != (3 if item_features is None else 2):
            raise InputError(
                "Give slates as (n, length) item ids with item_features, or as an (n, length, d) "
                f"array of item features; the action has shape {slates.shape}."
            )
        if item_features is None:
            return cls(
                length=slates.shape[1],
                width=slates.shape[2],
                items=None,
                ids=np.empty(0),
                shown=np.empty(0),
            )
        items, ids = item_table(item_features, len(slates))
        space = cls(
            length=slates.shape[1], width=items.shape[-1], items=items, ids=ids, shown=np.empty(0)
        )
        return replace(space, shown=space.counts(slates) > 0)

    def with_ids(self, slates: np.ndarray, y: np.ndarray) -> Slate | None:
        """This space with a feature for each item, if the items have effects on some outcome
        that their given features miss, and are few enough. `y` is (n, q), and may have gaps."""
        if self.items is None or self.is_by_row or len(self.ids) > MAX_OWN_EFFECTS:
            return None
        indicators = np.eye(len(self.ids))
        items = np.hstack([self.items, indicators])
        space = replace(self, items=items, width=items.shape[1], has_ids=True)
        pooled = space._tested("mean", slates)
        helps = _improves_fit(pooled, y[:TEST_ROWS], known=pooled[:, : self.width])
        return space if helps.any() else None

    def with_variances(self, slates: np.ndarray, y: np.ndarray) -> Slate | None:
        """This space with each feature's variance among a slate's items, if that tells of some
        outcome. One good item among poor ones is then not taken for several middling ones."""
        if self.length == 1:
            return None
        space = replace(self, has_variances=True)
        pooled = space._tested("position", slates)
        helps = _improves_fit(pooled, y[:TEST_ROWS], known=pooled[:, : self.width])
        return space if helps.any() else None

    def needs_slots(self, slates: np.ndarray, y: np.ndarray) -> bool:
        """Whether each slot's own features predict some outcome better than every pooling does, as
        where the position matters for one feature and not for another."""
        if not 1 < self.length <= MAX_SLOT_COLUMNS / max(self.width, 1):
            return False
        slots = self._tested("concatenation", slates)
        poolings = (self._tested(kernel, slates) for kernel in POOLING_KERNELS)
        beats = [_improves_fit(slots, y[:TEST_ROWS], known=pooled) for pooled in poolings]
        return bool(np.all(beats, axis=0).any())

    def _tested(self, kernel: str, slates: np.ndarray) -> np.ndarray:
        """The vectors of the first `TEST_ROWS` logged slates, under a kernel."""
        space = self
        if self.items is not None and self.is_by_row:
            space = replace(self, items=self.items[:TEST_ROWS])
        return space.with_kernel(kernel, slates[:TEST_ROWS])[1]

    def with_kernel(self, kernel: str, slates: np.ndarray) -> tuple[Slate, np.ndarray]:
        """This space under one of `SLATE_KERNELS`, and the logged slates' vectors in it."""
        if kernel not in SLATE_KERNELS:
            hint = f" {kernel!r}. {columns.suggest(kernel, SLATE_KERNELS)}"
            raise InputError("Unknown ", Argument("slate_kernel"), hint)
        pooled = by_row(replace(self, kernel=kernel)._pool_logged, slates)
        centre = pooled.mean(axis=0)
        std = pooled.std(axis=0)
        scale = np.where(std > ROUNDING * np.abs(centre), std, np.inf)
        return replace(self, kernel=kernel, centre=centre, scale=scale), (pooled - centre) / scale

    @property
    def is_by_row(self) -> bool:
        """Whether each logged row has candidates of its own."""
        return self.items is not None and self.items.ndim == 3

    @property
    def shares_items(self) -> bool:
        """Whether all rows draw on one table of items, so that an id means the same in each."""
        return self.items is not None and not self.is_by_row

    def counts(self, slates: np.ndarray) -> np.ndarray:
        """How often each item is shown."""
        places = by_row(self.positions, slates)
        size = len(self.ids)
        by_slot = [np.bincount(places[:, slot], minlength=size) for slot in range(self.length)]
        return np.sum(by_slot, axis=0)

    def is_worth_trying(self, best: ActionSpace) -> bool:
        """The steep discount is tried only where the mild one beat none, and variances only with
        the best discount."""
        assert isinstance(best, Slate)
        if self.has_variances:
            return self.kernel == best.kernel
        return self.kernel != "top" or best.kernel != "mean"

    def positions(self, slates: np.ndarray) -> np.ndarray:
        """The row of `items` for each id."""
        gaps = pd.isna(slates).reshape(len(slates), -1).any(axis=1)
        if gaps.any():
            what = "The slates are ragged" if self.length > 1 else "An item is missing"
            raise InputError(f"{what}: row {gaps.argmax()} has a gap. Fill it.")
        codes, levels = columns.labels(slates.ravel(), "slates")
        found = columns.find_labels(levels, self.ids)[codes].reshape(slates.shape)
        if (found < 0).any():
            where = tuple(np.argwhere(found < 0)[0])
            if str(slates[where]).startswith("["):
                raise InputError(
                    f"Row {where[0]} holds the text {slates[where]}, not a list. Give each slot a "
                    "column; or, if Dask made it text, turn off its dataframe.convert-string."
                )
            raise InputError(
                f"Row {where[0]} holds the item {columns.label_text(slates[where])}, "
                "which item_features lacks. Index item_features by item id, and add a row for it."
            )
        return found

    def _pool_logged(self, slates: np.ndarray) -> np.ndarray:
        """(n, ·): the pooled features of one slate for each logged row."""
        return self._pool(slates[:, None], slice(None))[:, 0]

    def _pool(self, slates: np.ndarray, rows: Rows) -> np.ndarray:
        """The pooled features (n, S, ·) of slates (n, S, length), before they are standardised.

        They are Σₖ discountₖ · features(itemₖ) over the positions k. With `has_variances` they are
        the features' mean and variance under the same discounts.
        """
        shape = (self.length, self.width) if self.items is None else (self.length,)
        if slates.shape[2:] != shape:
            raise InputError(
                f"The log's actions are slates of shape {shape}, but the policy gives actions of "
                f"shape {slates.shape[2:]}. Give one such slate for each row, or a Sampler."
            )
        slots = self._slot_features(slates, rows)
        if self.kernel == "concatenation":
            return np.concatenate(list(slots), axis=-1)
        discounts = self.discounts
        if not self.has_variances:
            return np.asarray(sum(d * slot for d, slot in zip(discounts, slots, strict=True)))
        pairs = list(zip(discounts / discounts.sum(), slots, strict=True))
        mean = sum(share * slot for share, slot in pairs)
        variance = sum(share * (slot - mean) ** 2 for share, slot in pairs)
        return np.concatenate([mean, variance], axis=-1)

    @property
    def discounts(self) -> np.ndarray:
        """At the positions k = 1, 2, …: 1 for "mean", k^−1.5 for "top", and else
        1 / log₂(1 + k)."""
        k = 1.0 + np.arange(self.length)
        if self.kernel == "mean":
            return np.ones_like(k)
        return k**-TOP_POWER if self.kernel == "top" else 1 / np.log2(1 + k)

    def _slot_features(self, slates: np.ndarray, rows: Rows) -> Iterator[np.ndarray]:
        """For one position after another, the (n, S, width) features of the slates' items there."""
        if self.items is None:
            yield from np.moveaxis(columns.numbers(slates, "slates"), 2, 0)
            return
        for places in np.moveaxis(self.positions(slates), 2, 0):
            if self.is_by_row:
                yield self.items[np.arange(len(self.items))[rows, None], places]
            else:
                yield self.items[places]

    def encode(self, actions: np.ndarray, rows: Rows = slice(None)) -> np.ndarray:
        return (self._pool(actions, rows) - self.centre) / self.scale

    def logged_contents(self, slates: np.ndarray) -> SlateContents:
        """The contents of one slate for each logged row."""
        return SlateContents(
            items=by_row(lambda part: self._items_of(part[:, None]), slates),
            pooled=by_row(lambda part: self._pool_both_ways(part[:, None])[:, 0], slates),
        )

    def from_draws(self, draws: ActionDraws, rows: Rows = slice(None)) -> Vectors:
        target = super().from_draws(draws, rows)
        slates = draws.actions[..., None] if draws.actions.ndim == 2 else draws.actions
        pooled = target.average(self._pool_both_ways(slates, rows))
        return replace(target, contents=SlateContents(self._items_of(slates), pooled))

    def _items_of(self, slates: np.ndarray) -> np.ndarray:
        """`SlateContents.items`, of (n, S, length, ...) slates."""
        if not self.shares_items:
            return np.empty((*slates.shape[:2], 0), np.int32)
        return self.positions(slates).astype(np.int32)

    def _pool_both_ways(self, slates: np.ndarray, rows: Rows = slice(None)) -> np.ndarray:
        """(n, S, ·): the given features pooled evenly, and then by position."""
        if self.length == 1:
            return np.empty((*slates.shape[:2], 0))
        plain = replace(self, kernel="position")
        if self.items is not None and self.has_ids:
            plain = replace(plain, items=self.items[:, : -len(self.ids)])
        evenly = by_position = np.zeros(1)
        for discount, slot in zip(plain.discounts, plain._slot_features(slates, rows), strict=True):
            evenly = evenly + slot
            by_position = by_position + discount * slot
        return np.concatenate([evenly, by_position], axis=-1)

    def beyond(self, actions: np.ndarray) -> np.ndarray:
        if self.items is None:
            return np.zeros(actions.shape[:2], dtype=bool)
        return ~self.shown[self.positions(actions)].all(axis=-1)

    def _is_one_slate(self, values: ColumnLike) -> bool:
        n_dimensions = 2 if self.items is None else 1
        return np.ndim(values) == n_dimensions and np.shape(values)[0] == self.length

    def is_portable(self, policy: PolicyLike) -> bool:
        return super().is_portable(policy) or self._is_one_slate(policy)

    def from_values(self, values: ColumnLike, n_rows: int) -> Vectors:
        """The target of one slate for everyone, or of a slate for each row."""
        if not pd.api.types.is_list_like(values):
            raise InputError(
                f"The log's actions are slates of {self.length} items, not {values!r}."
            )
        slates = slate_array(values, "the policy")
        if self._is_one_slate(slates):
            slates = np.broadcast_to(slates, (n_rows, *slates.shape))
        elif slates.ndim == 1:
            raise InputError(
                f"The log's slates have {self.length} items, and this has {len(slates)}. Give one "
                "slate for everyone, or a table with a slate in each row."
            )
        columns.check_aligned(n_rows, policy=slates)
        return self.from_draws(ActionDraws(slates[:, None]))


def item_table(item_features: TableLike, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The items' features as numbers, and their ids."""
    if np.ndim(item_features) == 3:
        columns.check_aligned(n_rows, item_features=item_features)
        items = columns.numbers(item_features, "item_features")
        return items, np.arange(items.shape[1])
    frame = as_frame(item_features)
    if frame.index.has_duplicates:
        twice = frame.index[frame.index.duplicated()][0]
        raise InputError(Argument("item_features"), f" lists the item {twice} twice. Keep one.")
    return Encoder.fit(frame)(frame), frame.index.to_numpy()
