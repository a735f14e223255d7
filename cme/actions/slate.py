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
from cme.data.encoder import Encoder
from cme.data.table import TableLike, as_frame
from cme.errors import Argument, InputError
from cme.policies import ActionDraws, PolicyLike

SLATE_KERNELS = ("mean", "position", "top", "concatenation")
TOP_POWER = 1.5  # between clicks that fall as 1 / position, and a user who stops at the first hit
MAX_OWN_EFFECTS = 200  # each item's own effect is a column of the action's vector
TEST_ROWS = 20_000  # on which further features are tested
TEST_LEVEL = 0.001  # its level is strict, since more features cost a second fit
RCOND, ROUNDING = 1e-8, 1e-12  # relative sizes below which a direction or a variance is 0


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


def _improves_fit(design: np.ndarray, y: np.ndarray, *, n_known: int) -> bool:
    """Whether the centred columns past the first `n_known` help to predict `y`, by an F test. A gap
    in y counts as the mean."""
    centred = np.ma.masked_invalid(y).anom().filled(0)

    def squared_error_and_degrees(part: np.ndarray) -> tuple[float, int]:
        beta, _, rank, _ = np.linalg.lstsq(part, centred, rcond=RCOND)
        return np.sum((centred - part @ beta) ** 2), len(y) - 1 - int(rank)

    small, small_degrees = squared_error_and_degrees(design[:, :n_known])
    full, full_degrees = squared_error_and_degrees(design)
    added = small_degrees - full_degrees
    if added <= 0 or full_degrees <= 0 or small <= full:
        return False
    ratio = (small - full) / added / max(full / full_degrees, ROUNDING * small)
    return bool(fdtrc(added, full_degrees, ratio) < TEST_LEVEL)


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
        """This space with a feature for each item, if the items have effects on the outcome that
        their given features miss, and are few enough. `y` may have gaps."""
        if self.items is None or self.is_by_row or len(self.ids) > MAX_OWN_EFFECTS:
            return None
        indicators = np.eye(len(self.ids))
        space = replace(
            self, items=np.hstack([self.items, indicators]), width=self.width + len(indicators)
        )
        pooled = space.with_kernel("mean", slates[:TEST_ROWS])[1]
        return space if _improves_fit(pooled, y[:TEST_ROWS], n_known=self.width) else None

    def with_variances(self, slates: np.ndarray, y: np.ndarray) -> Slate | None:
        """This space with each feature's variance among a slate's items, if that tells of the
        outcome. One good item among poor ones is then not taken for several middling ones."""
        if self.length == 1:
            return None
        space = replace(self, has_variances=True)
        tested = space
        if self.items is not None and self.is_by_row:
            tested = replace(space, items=self.items[:TEST_ROWS])
        pooled = tested.with_kernel("position", slates[:TEST_ROWS])[1]
        return space if _improves_fit(pooled, y[:TEST_ROWS], n_known=self.width) else None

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
        discounts = self._discounts
        if not self.has_variances:
            return np.asarray(sum(d * slot for d, slot in zip(discounts, slots, strict=True)))
        pairs = list(zip(discounts / discounts.sum(), slots, strict=True))
        mean = sum(share * slot for share, slot in pairs)
        variance = sum(share * (slot - mean) ** 2 for share, slot in pairs)
        return np.concatenate([mean, variance], axis=-1)

    @property
    def _discounts(self) -> np.ndarray:
        """At the positions k = 1, 2, …: 1 for "mean", 1 / log₂(1 + k) for "position", and k^−1.5
        for "top"."""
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
