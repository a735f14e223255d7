"""The two-sample test by maximum mean discrepancy."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import starmap
from numbers import Integral
from typing import NamedTuple

import numpy as np
import pandas as pd

from cme.compute.backend import Array, Backend, on_device, to_host
from cme.compute.blocks import add_up, block_rows, row_slices
from cme.compute.design import DEFAULT_BUDGET
from cme.compute.nystrom import Nystrom, choose_landmarks
from cme.data.columns import numbers, to_pandas
from cme.data.encoder import Encoder
from cme.data.log import Seed, seed_from
from cme.data.table import TableLike, as_frame
from cme.embedding.permutations import random_splits
from cme.embedding.rank import EXACT_ROWS, check_rank
from cme.kernels import Kernel, as_points, standard_gaussians
from cme.results.embedding import Embedding
from cme.results.two_sample import BANDWIDTHS, TestResult, combined_pvalue

AUTO_RANK = 300  # more landmarks add little power, and the p-value is valid at any rank
WITNESS_ROWS = 100  # of each sample; they fix the interval's width to a tenth
TOLERANCE = 1e-8  # of the largest eigenvalue; fainter features add nothing to the statistic
TIE = 1e-7  # in standard deviations: statistics this close are equal
ROUNDING = 1e-14  # and so are those this close outright


class _KernelSums(NamedTuple):
    """Sums of the pooled kernel matrix K. The first three have an entry for each split, whose
    indicator vector a marks the rows that fall to A."""

    aKa: Array
    aK1: Array
    a_diagonal: Array
    total: Array
    trace: Array


def mmd_test(
    A: TableLike,
    B: TableLike,
    random_state: Seed = None,
    *,
    kernel: Kernel | Sequence[Kernel] | None = None,
    n_permutations: int = 1000,
    rank: int | str | None = "auto",
    device: str | None = None,
) -> TestResult:
    """Do two independent samples come from one distribution?

    This adjusts for nothing. For the arms of an observational study, use `TreatmentEffect.test`.

    Args:
        A: (n,) or (n, d).
        B: (m,) or (m, d). Two data frames are matched by name, and may hold categories and gaps;
            the witness then reads their encoded columns.
        random_state: Fixes the permutations and the landmarks.
        kernel: One kernel or several. By default, Gaussians of four bandwidths on standardised
            columns.
        n_permutations: The least possible p-value is 1 / (1 + n_permutations).
        rank: None uses the whole kernel matrix, and a number that many Nyström landmarks. The
            p-value is valid either way. "auto" is exact up to 2,000 rows in all.
        device: "cuda" moves host data to a GPU. CuPy arrays stay where they are. A seed gives the
            same permutations on every device.

    Examples:
        >>> A, B = np.random.default_rng(0).normal(size=(2, 100))
        >>> mmd_test(A, 3 * B, random_state=0, n_permutations=99).pvalue
        0.01
    """
    if not isinstance(n_permutations, Integral) or n_permutations < 1:
        raise ValueError(f"n_permutations must be a positive integer, not {n_permutations!r}.")
    check_rank(rank)

    # The pooled sample Z, and the kernels on it.
    backend = Backend.of(A, device)
    rng = np.random.default_rng(seed_from(random_state))
    Z, n, names = _pool(A, B, backend)
    m = Z.shape[0] - n
    if kernel is None:
        kernels: Sequence[Kernel] = standard_gaussians(Z, BANDWIDTHS)
    else:
        given = kernel if isinstance(kernel, list | tuple) and kernel else [kernel]
        if not all(isinstance(each, Kernel) for each in given):
            raise ValueError(f"kernel must come from cme.kernels, not be {kernel!r}.")
        kernels = [each.resolve(Z, names) for each in given]

    # MMD² for each kernel, on the true split of Z and then on each permutation.
    if rank is None or (rank == "auto" and n + m <= EXACT_ROWS):
        sums = _exact_sums(kernels, Z, n, count=n_permutations, rng=rng)
    else:
        n_landmarks = AUTO_RANK if rank == "auto" else int(rank)
        sums = _low_rank_sums(kernels, Z, n, count=n_permutations, rank=n_landmarks, rng=rng)
    statistics = np.column_stack([_unbiased(parts, n, m) for parts in sums])
    # Permutations that tie with the observed split must not lose to it by rounding.
    tied = np.abs(statistics - statistics[0]) <= TIE * statistics.std(axis=0) + ROUNDING
    pvalue, best = combined_pvalue(np.where(tied, statistics[0], statistics))

    # The witness: the difference of the two mean embeddings, under the kernel that shows most.
    put = Backend.of(A).put
    weights = np.append(np.full(n, 1 / n), np.full(m, -1 / m))
    witness = Embedding(put(Z), put(weights), kernels[best])
    mmd = max(statistics[0, best], statistics[1:, best].std(), ROUNDING) ** 0.5
    return TestResult(
        statistic=float(statistics[0, best]),
        pvalue=pvalue,
        witness=witness,
        mmd_error=_witness_error(witness, n) / mmd,
        null_error=float(statistics[1:, best].std()),
        names=tuple(names),
    )


def _witness_error(witness: Embedding, n: int) -> float:
    """The standard error of the gap between the witness's means on its first `n` points and on the
    others. Of long samples, evenly spaced rows stand for all."""
    backend = Backend.of(witness.weights)
    total = witness.weights.shape[0]
    variance = 0.0
    for rows in np.arange(n), np.arange(n, total):
        some = rows[:: 1 + len(rows) // WITNESS_ROWS]
        values = to_host(witness(backend.take(witness.outcomes, some)))
        variance += values.var() / len(rows)
    return float(variance**0.5)


def _encoded_alike(A: pd.DataFrame, B: pd.DataFrame) -> pd.DataFrame:
    """The rows of both, with their columns matched by name. Categories and gaps are encoded."""
    if set(A.columns) != set(B.columns):
        raise ValueError(f"A has the columns {list(A)}, and B {list(B)}. Match them.")
    both = as_frame(pd.concat([A, B[list(A)]], ignore_index=True))
    is_numeric = all(map(pd.api.types.is_numeric_dtype, both.dtypes))
    if is_numeric and not both.isna().any(axis=None):
        return both
    encoder = Encoder.fit(both)
    return pd.DataFrame(encoder(both), columns=encoder.labels or None)


def _pool(A: TableLike, B: TableLike, backend: Backend) -> tuple[Array, int, list[Hashable]]:
    """Both samples as one array, the size of the first, and the columns' names."""
    names: list[Hashable] = []
    if not on_device(A):
        A, B = to_pandas(A), to_pandas(B)
        if isinstance(A, pd.Series) and isinstance(B, pd.Series):
            A = A.to_frame("value")
            B = B.to_frame("value")
        if isinstance(A, pd.DataFrame) and isinstance(B, pd.DataFrame):
            both = _encoded_alike(A, B)
            names = list(both.columns)
            A, B = both.iloc[: len(A)], both.iloc[len(A) :]
        A, B = numbers(A, "A"), numbers(B, "B")
    A, B = (backend.put(as_points(sample)) for sample in (A, B))
    if A.ndim != 2 or A.shape[1:] != B.shape[1:] or min(A.shape[0], B.shape[0]) < 2:
        raise ValueError(
            f"A and B need the same columns and two rows each, not shapes {A.shape}, {B.shape}."
        )
    Z = backend.xp.concat([A, B])
    if not backend.xp.all(backend.xp.isfinite(Z)):
        raise ValueError("A and B must hold finite numbers. Remove or fill the others.")
    return Z, A.shape[0], names


def _unbiased(sums: _KernelSums, n: int, m: int) -> np.ndarray:
    """Each split's unbiased MMD², for samples of n and m rows.

    It is the mean of k over distinct pairs within A, plus that within B, less twice that across.
    """
    aKa, aK1, a_diagonal, total, trace = map(to_host, sums)
    within_a = aKa - a_diagonal
    within_b = total - 2 * aK1 + aKa - (trace - a_diagonal)
    across = aK1 - aKa
    return within_a / (n * (n - 1)) + within_b / (m * (m - 1)) - 2 * across / (n * m)


def _exact_sums(
    kernels: Sequence[Kernel], Z: Array, n: int, count: int, rng: np.random.Generator
) -> list[_KernelSums]:
    """Each kernel's sums for the true split and `count` permutations, from the whole matrix."""
    backend = Backend.of(Z)
    total = Z.shape[0]
    xp = backend.xp
    _, a = next(random_splits(total, n, count, run=total, size=total, backend=backend, rng=rng))

    def block(kernel: Kernel, rows: slice) -> _KernelSums:
        K = kernel.matrix(Z[rows, :], Z)
        diagonal = xp.linalg.diagonal(K[:, rows])
        row_sums = xp.sum(K, axis=1)
        return _KernelSums(
            aKa=xp.sum(a[:, rows] * (a @ K.T), axis=1),  # every permutation in one product
            aK1=a[:, rows] @ row_sums,
            a_diagonal=a[:, rows] @ diagonal,
            total=xp.sum(row_sums),
            trace=xp.sum(diagonal),
        )

    blocks = row_slices(total, block_rows(8 * total, backend, DEFAULT_BUDGET))
    return [add_up(block(kernel, rows) for rows in blocks) for kernel in kernels]


def _low_rank_sums(
    kernels: Sequence[Kernel], Z: Array, n: int, count: int, rank: int, rng: np.random.Generator
) -> list[_KernelSums]:
    """Each kernel's sums for the true split and `count` permutations, with K ≈ ΦΦᵀ.

    One pass adds up aᵀ[Φ, ‖φ‖²] and 1ᵀ[Φ, ‖φ‖²], for Nyström features Φ.
    """
    backend = Backend.of(Z)
    total = Z.shape[0]
    xp = backend.xp
    landmarks = choose_landmarks(Z, rank, rng)
    bases = [Nystrom(kernel, landmarks, TOLERANCE) for kernel in kernels]
    row_bytes = 8 * max(count, rank)
    run = block_rows(row_bytes, Backend(), DEFAULT_BUDGET)  # the host's, so that devices agree
    size = block_rows(row_bytes, backend, DEFAULT_BUDGET)

    def block(rows: slice, a: Array) -> tuple[Array, ...]:
        sums = []
        for basis in bases:
            phi = basis(Z[rows, :])
            columns = xp.concat([phi, xp.sum(phi * phi, axis=1, keepdims=True)], axis=1)
            sums += [a @ columns, xp.sum(columns, axis=0)]
        return tuple(sums)

    splits = random_splits(total, n, count, run=run, size=size, backend=backend, rng=rng)
    sums = add_up(starmap(block, splits))
    return [
        _KernelSums(
            aKa=xp.sum(of_a[:, :-1] ** 2, axis=1),
            aK1=of_a[:, :-1] @ of_all[:-1],
            a_diagonal=of_a[:, -1],
            total=of_all[:-1] @ of_all[:-1],
            trace=of_all[-1],
        )
        for of_a, of_all in zip(sums[::2], sums[1::2], strict=True)
    ]
