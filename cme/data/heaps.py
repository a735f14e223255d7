"""Last digits on which a column heaps, as prices do on .99 and reported incomes on 000.

Such rows may differ in kind from the others, and no curve along the number can single them out. So
such an ending gets a flag, if it goes with both the action and the outcome.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import gcd

import numpy as np
import pandas as pd
import scipy

from cme.data.columns import Label
from cme.data.disclosure import FEWEST_ROWS
from cme.data.kinds import as_floats
from cme.data.leaks import correlations
from cme.data.numeric import NumberColumn
from cme.data.units import means_within

CENTS = 100  # endings are read from the second decimal up
LONGEST_ENDING = 7  # digits, as in 00,000.00
LARGEST = 1e13  # float64 holds no cents beyond it
FLOAT32_ERROR = 1e-7  # relative
MOST_HEAPS = 4  # of one column
LEAST_SHARE = 0.02  # of the rows, with an ending and without it: fewer can confound little
CHANCE = 1e-7  # the p-value below which an ending is taken to be heaped on
FEWEST_PEAKS = 7  # that can have such a p-value
SEARCHED_ROWS = 10_000  # enough to show a heap of the least share
BINS = 32  # of a number's size
LEAST_BIAS = 0.2  # in standard errors, for an ending to get its flag


@dataclass(frozen=True)
class HeapFlag:
    """A centred flag for the rows whose number, in cents, ends in the digits of `ending`. They are
    a `share` of the log's."""

    owner: Label
    ending: str
    share: float

    @property
    def columns(self) -> set[Label]:
        return {self.owner}

    @property
    def label(self) -> str:
        digits = self.ending.rjust(2, "x")
        return f"{self.owner} ends in {digits[:-2]}.{digits[-2:]}"

    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        return 2 * (_has_ending(as_floats(frame[self.owner], "number"), self.ending) - self.share)


def confounding_heaps(
    columns: Iterable[object], frame: pd.DataFrame, *, action: np.ndarray, y: np.ndarray
) -> list[HeapFlag]:
    """The flags of the encoded `columns` that go with the encoded action and with the (n, q) `y`.

    Leaving out a flag with those two correlations, r and s, biases an effect by about r s √n
    standard errors. They are measured among rows of a like size of the number.
    """
    found = []
    for number in columns:
        if type(number) is not NumberColumn or number.kind != "number" or not number.scales:
            continue
        values = as_floats(frame[number.name], "number")
        for flag in find_heaps(number.name, values):
            marks = 1.0 * _has_ending(values, flag.ending)
            marks -= means_within(_bins(values), marks)
            with_action = max(_tie(marks, each) for each in np.reshape(action, (len(y), -1)).T)
            if with_action * correlations(y, marks).max() * len(y) ** 0.5 > LEAST_BIAS:
                found.append(flag)
    return found


def _bins(values: np.ndarray) -> np.ndarray:
    """Each number's bin among the quantiles. A value that fills a whole bin gets one to itself."""
    edges, repeats = np.unique(
        np.nanquantile(values, np.linspace(0, 1, BINS + 1)), return_counts=True
    )
    return 2 * np.searchsorted(edges, values) + np.isin(values, edges[repeats > 1])


def _tie(marks: np.ndarray, action: np.ndarray) -> float:
    """The correlation ratio of centred marks on labels or binned doses, less what chance gives."""
    codes = pd.factorize(_bins(action) if action.dtype.kind == "f" else action)[0]
    explained = means_within(codes, marks).var() / (marks.var() or 1.0)
    return float(np.sqrt(max(explained - codes.max() / len(marks), 0)))


def find_heaps(name: Label, values: np.ndarray) -> list[HeapFlag]:
    """The flags for the endings that a column's `values` heap on. The commonest come first."""
    some = values[:: 1 + len(values) // SEARCHED_ROWS]
    cents = _cents(some)
    is_exact = np.abs(CENTS * np.abs(some) - cents) <= FLOAT32_ERROR * cents
    if is_exact.mean() < LEAST_SHARE or np.nanmax(cents) > CENTS * LARGEST:
        return []
    distinct, counts = np.unique(cents[~np.isnan(cents)], return_counts=True)
    found = []
    fewest = max(FEWEST_ROWS, LEAST_SHARE * len(values))
    for ending in _heaped_endings(distinct.astype(np.int64), counts):
        n_rows = np.count_nonzero(_has_ending(values, ending))
        if fewest <= n_rows <= np.count_nonzero(~np.isnan(values)) - fewest:
            found.append(HeapFlag(name, ending, share=n_rows / len(values)))
    return sorted(found, key=lambda each: -each.share)[:MOST_HEAPS]


def _has_ending(values: np.ndarray, ending: str) -> np.ndarray:
    return np.asarray(_cents(values) % 10 ** len(ending) == int(ending))


def _cents(values: np.ndarray) -> np.ndarray:
    return np.round(CENTS * np.abs(values))


def _heaped_endings(distinct: np.ndarray, counts: np.ndarray) -> Iterator[str]:
    """The digits of each ending that too many peaks have, from the longest down.

    The `distinct` whole numbers are sorted, and lie on a grid. A peak has more rows than its two
    neighbours on the grid together. Each peak counts once, so one common value makes no pattern.
    Among the peaks that share their last k - 1 digits, the digit before those is tested for being
    uniform over what the grid allows. Peaks that a longer ending explains are set aside.
    """
    gaps = np.diff(distinct)
    grid = int(np.gcd.reduce(gaps))
    neighbours = np.zeros_like(counts)
    neighbours[1:] += counts[:-1] * (gaps == grid)
    neighbours[:-1] += counts[1:] * (gaps == grid)
    peaks = distinct[counts > neighbours]
    for n_digits in range(LONGEST_ENDING, 0, -1):
        if len(peaks) < FEWEST_PEAKS:
            return
        modulus, shorter = 10**n_digits, 10 ** (n_digits - 1)
        if peaks[-1] - peaks[0] < (FEWEST_PEAKS - 1) * modulus:
            continue
        endings, n_own = np.unique_counts(peaks % modulus)
        endings, n_own = endings[n_own >= FEWEST_PEAKS], n_own[n_own >= FEWEST_PEAKS]
        if not len(endings):
            continue
        n_alike = np.bincount(peaks % shorter)[endings % shorter]
        by_chance = gcd(grid, modulus) / gcd(grid, shorter) / 10
        heaped = endings[scipy.special.bdtrc(n_own - 1, n_alike, by_chance) < CHANCE]
        yield from (f"{ending:0{n_digits}}" for ending in heaped.tolist())
        peaks = peaks[~np.isin(peaks % modulus, heaped)]
