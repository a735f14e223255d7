import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare, hypergeom

from cme import mmd_test
from cme.compute.backend import Backend
from cme.embedding.permutations import random_splits
from cme.kernels import Gaussian


@given(st.integers(0, 999), st.integers(2, 30), st.integers(2, 30), st.sampled_from([None, 60]))
def test_statistic_is_the_unbiased_one(seed, n, m, rank):
    A, B = np.split(np.random.default_rng(seed).normal(size=(n + m, 2)), [n])
    k = Gaussian(0.7)
    expected = (
        (k(A).sum() - n) / (n * (n - 1)) + (k(B).sum() - m) / (m * (m - 1)) - 2 * k(A, B).mean()
    )
    result = mmd_test(A, B, seed, kernel=k, rank=rank, n_permutations=5)
    assert result.statistic == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("rank", [None, 10])
def test_pvalues_are_uniform_under_the_null(rank):
    samples = np.random.default_rng(0).normal(size=(200, 2, 20))
    pvalues = np.array(
        [mmd_test(*s, i, n_permutations=99, rank=rank).pvalue for i, s in enumerate(samples)]
    )
    assert np.mean(pvalues <= 0.05) < 0.09
    assert 0.44 < pvalues.mean() < 0.57


def splits(total, n, count, run, size, seed=0):
    blocks = random_splits(
        total, n, count, run=run, size=size, backend=Backend(), rng=np.random.default_rng(seed)
    )
    return np.hstack([split for _, split in blocks])


@pytest.mark.parametrize("run", [3, 10])
def test_splits_are_uniform_permutations(run):
    true, *others = found = splits(10, 4, 21_000, run, run)
    assert true.tolist() == [1] * 4 + [0] * 6
    assert (found.sum(axis=1) == 4).all()
    counts = np.unique(others, axis=0, return_counts=True)[1]
    assert len(counts) == 210 and chisquare(counts).pvalue > 0.001


def test_splits_overlap_as_independent_ones_do():
    found = splits(2000, 1000, 300, 2000, 2000)
    shared = (found @ found.T)[np.triu_indices(301, 1)]
    z = (shared - 500) / hypergeom.std(2000, 1000, 1000)
    assert abs(z.mean()) < 0.02 and abs(z.std() - 1) < 0.02 and abs(z).max() < 5.5


def test_splits_do_not_depend_on_the_size_of_a_block():
    np.testing.assert_array_equal(splits(103, 40, 20, 10, 1), splits(103, 40, 20, 10, 45))


def test_a_change_of_spread_is_found_and_located():
    rng = np.random.default_rng(0)
    result = mmd_test(rng.normal(0, 2, 200), rng.normal(0, 1, 200), 0)
    centre, tail = result.witness([0.0, 3.0])
    assert result.pvalue < 0.01
    assert centre < 0 < tail


def test_frames_match_by_name_and_may_hold_categories():
    A = pd.DataFrame({"x": np.arange(40.0), "kind": ["a"] * 40})
    assert mmd_test(A, A[["kind", "x"]], 0).pvalue > 0.9
    assert mmd_test(A, A.assign(kind="b"), 0).pvalue < 0.01


def test_constant_samples_do_not_differ():
    assert mmd_test(np.ones(20), np.ones(30), 0).pvalue == 1


@pytest.mark.parametrize(
    ("A", "message"),
    [([1.0], "two rows"), ([1, np.nan], "row 1"), (np.ones((3, 2)), "same columns")],
)
def test_bad_samples(A, message):
    with pytest.raises(ValueError, match=message):
        mmd_test(A, [1.0, 2.0, 3.0])


def test_one_far_value_does_not_blind_the_test():
    A, B = np.random.default_rng(0).normal(size=(2, 100, 3))
    A[:, 0] += 1
    A[0, 0] = -9999
    assert mmd_test(A, B, 0).pvalue < 0.01
