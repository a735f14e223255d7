import tracemalloc

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from dask.callbacks import Callback
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks

from cme import CounterfactualMeanEmbedding as Core
from cme import Embedding
from cme.compute.cholesky import Cholesky
from cme.compute.nystrom import Nystrom, pivot_landmarks
from cme.compute.solvers.problem import RIDGES
from cme.kernels import Delta, Gaussian, Linear, Matern

rng = np.random.default_rng(0)
X, target = rng.normal(size=(60, 2)), rng.normal(0.5, 1, (25, 2))
y = np.sin(X[:, 0]) + 0.3 * rng.normal(size=60)


@parametrize_with_checks([Core()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@given(st.floats(1e-5, 1), st.floats(0.3, 3))
def test_weights_are_the_published_ones(ridge, bandwidth):
    K, L = (rbf_kernel(X, other, gamma=0.5 / bandwidth**2) for other in (X, target))
    core = Core(Gaussian(bandwidth), ridge=ridge, rank=None, fit_intercept=False).fit(X, y)
    expected = np.linalg.solve(K + 60 * ridge * np.eye(60), L.mean(axis=1))
    np.testing.assert_allclose(core.weights(target), expected, atol=1e-9)


@pytest.mark.parametrize("outcome_kernel", [Gaussian(0.7), Matern(1.0), Linear()])
def test_embedding_is_the_weighted_outcome_kernel(outcome_kernel):
    core = Core(outcome_kernel=outcome_kernel).fit(X, y)
    first, second, beta = core.embed(target), core.embed(X), core.weights(target)
    np.testing.assert_allclose(first([0.0, 1.0]), outcome_kernel([0.0, 1.0], y) @ beta)
    assert first.expectation(np.square) == pytest.approx(beta @ y**2)
    assert first.expectation() == pytest.approx(core.predict(target).mean())
    gap = beta - core.weights(X)
    assert first.mmd(second) == pytest.approx(np.sqrt(gap @ outcome_kernel(y) @ gap))


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("rank", [None, 60])
def test_auto_ridge_minimises_a_naive_leave_one_out_error(intercept, rank):
    K = rbf_kernel(X, gamma=0.5)

    def error(ridge):
        total = 0
        for i in range(60):
            keep = np.arange(60) != i
            system = np.block(
                [
                    [K[keep][:, keep] + 60 * ridge * np.eye(59), np.full((59, 1), 1.0 * intercept)],
                    [np.full((1, 59), 1.0 * intercept), np.full((1, 1), 1.0 - intercept)],
                ]
            )
            total += (y[i] - np.r_[K[i, keep], 1] @ np.linalg.solve(system, np.r_[y[keep], 0])) ** 2
        return total

    core = Core(Gaussian(1.0), rank=rank, fit_intercept=intercept).fit(X, y)
    assert core.ridge_ == pytest.approx(min(RIDGES[12:] * (1 - intercept * K.mean()), key=error))


@pytest.mark.parametrize("intercept", [True, False])
def test_full_rank_streaming_equals_the_exact_solve(intercept):
    points = np.tile(X, (10, 1))
    exact, streamed = (
        Core(Gaussian(1.0), None, 1e-3, rank, intercept, 0, memory_limit=limit).fit(
            points, np.tile(y, 10)
        )
        for rank, limit in ((None, None), (60, "200kB"))
    )
    np.testing.assert_allclose(streamed.weights(target), exact.weights(target), atol=1e-7)
    np.testing.assert_allclose(streamed.predict(target), exact.predict(target), atol=1e-5)


@pytest.mark.parametrize(("columns", "ridge"), [(20, 1e-6), (2, 1e-8), (6, 1e-4)])
def test_float32_blocks_agree_with_float64(columns, ridge, monkeypatch):
    points = np.random.default_rng(1).normal(100, 1, (25_000, columns))
    values = np.sin(points[:, 0]) + 1e6
    core = Core(Gaussian(), ridge=ridge, rank=200, random_state=0)
    fast = core.fit(points, values).predict(points[:200])
    monkeypatch.setattr("cme.compute.solvers.deflation.SINGLE_ROWS", np.inf)
    np.testing.assert_allclose(
        fast, core.fit(points, values).predict(points[:200]), atol=2e-3, rtol=0
    )


def test_a_low_rank_solve_reaches_rare_categories():
    rng = np.random.default_rng(0)
    level = np.r_[np.zeros(2900), np.repeat(np.arange(1, 21), 5)]
    points = np.column_stack([level, rng.normal(size=3000)])
    core = Core(Delta(columns=[0]), ridge=1e-9, rank=30, random_state=0).fit(points, level**2)
    np.testing.assert_allclose(core.predict(points), level**2, atol=1e-2)


@given(st.integers(0, 10_000), st.integers(1, 6))
def test_pivoted_landmarks_stop_once_they_span_the_kernel(seed, columns):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(200, columns)) * rng.uniform(0.1, 10, columns)
    landmarks = pivot_landmarks(Linear(), points, 20, rng)
    features = Nystrom(Linear(), landmarks)(points)
    assert len(landmarks) == columns
    np.testing.assert_allclose(features @ features.T, points @ points.T, atol=1e-5)


@pytest.mark.parametrize(("columns", "bandwidth"), [(20, 5.0), (2, 0.3)])
def test_landmarks_drawn_at_once_explain_as_much(columns, bandwidth, monkeypatch):
    points, kernel = np.random.default_rng(0).normal(size=(1500, columns)), Gaussian(bandwidth)

    def unexplained(pivoted):
        monkeypatch.setattr("cme.compute.nystrom.PIVOTED", pivoted)
        landmarks = pivot_landmarks(kernel, points, 200, np.random.default_rng(1))
        assert len(np.unique(landmarks, axis=0)) == 200
        return 1 - np.sum(Nystrom(kernel, landmarks)(points) ** 2) / len(points)

    assert unexplained(60) < 1.15 * unexplained(200)


def test_kernel_parameters_can_be_searched():
    search = GridSearchCV(Core(Gaussian()), {"kernel__bandwidth": [0.01, 1.5]}, cv=3).fit(X, y)
    assert search.best_params_ == {"kernel__bandwidth": 1.5}


def test_a_delta_kernel_on_a_category_gives_stratified_means():
    frame = pd.DataFrame({"noise": X[:, 1], "side": np.where(X[:, 0] > 0, "right", "left")})
    core = Core(Delta(columns=["side"]), ridge=1e-9).fit(frame, y)
    right = frame[frame.side == "right"][["side", "noise"]]
    assert core.embed(right).expectation() == pytest.approx(y[X[:, 0] > 0].mean())


def test_herding_beats_random_draws():
    points = np.random.default_rng(2).normal(size=(800, 2))
    weights = np.exp(points[:, 0]) / np.exp(points[:, 0]).sum()
    embedding = Embedding(points, weights, Gaussian(1.0))

    def distance(sample):
        return embedding.mmd(Embedding(sample, np.full(50, 1 / 50), Gaussian(1.0)))

    drawn = [distance(np.random.default_rng(s).choice(points, 50, p=weights)) for s in range(5)]
    assert distance(embedding.herd(50)) < 0.5 * min(drawn)


def test_an_exact_solve_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match=r"5,000 × 5,000 needs \d+ MiB.*rank='auto'"):
        Core(rank=None, memory_limit="10MB").fit(np.zeros((5000, 1)), np.zeros(5000))


@pytest.mark.parametrize("kernel", [Gaussian(1.0), Matern(1.0, 2.5) + Linear()])
def test_an_exact_solve_holds_one_matrix(kernel):
    points, matrix = np.random.default_rng(0).normal(size=(2000, 2)), 8 * 2000**2
    core = Core(kernel, ridge=1e-3, rank=None, memory_limit=matrix)
    tracemalloc.start()
    core.fit(points, points[:, 0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert matrix < peak < 1.7 * matrix  # the rest is a block's, which does not grow with it
    with pytest.raises(ValueError, match="needs 31 MiB"):
        core.set_params(memory_limit=matrix - 1).fit(points, points[:, 0])


@pytest.mark.parametrize("overwrite", [False, True])
def test_jitter_comes_only_after_a_failure_and_warns(overwrite):
    matrix = X @ X.T - 5e-6 * np.eye(60)  # only the last jitter mends it
    extra, given = 1e-4 * np.diag(matrix).mean(), matrix.copy()
    with pytest.warns(RuntimeWarning, match="singular"):
        factor = Cholesky(given, 1e-6, overwrite)
    expected = np.linalg.solve(matrix + (1e-6 + extra) * np.eye(60), y)
    np.testing.assert_allclose(factor.solve(y), expected, rtol=1e-6)
    assert np.shares_memory(factor.lower, given) == overwrite != np.array_equal(given, matrix)


def test_only_pandas_tables_are_matched_by_index():
    frame, values = pd.DataFrame({"x": X[:, 0]}), pd.Series(y, index=range(1, 61))
    assert Core().fit(pa.table(frame), values).score(frame, y) > 0.5
    with pytest.raises(ValueError, match=r"indexes.*disagree"):
        Core().fit(frame, values)


def test_a_linear_kernel_under_an_offset():
    scores = [Core(Linear()).fit(X + offset, y).score(X + offset, y) for offset in (0, 1e5)]
    assert scores[1] == pytest.approx(scores[0], abs=0.01)


def test_a_new_level_is_a_guess_and_says_so():
    frame = pd.DataFrame({"s": np.where(X[:, 0] > 0, "yes", "no")})
    with pytest.warns(UserWarning, match="'Yes'.*Did you mean 'yes'"):
        Core().fit(frame, y).predict(frame.assign(s="Yes"))


@pytest.mark.parametrize("rank", [None, 200])
def test_a_broad_target_is_undersmoothed_and_a_point_is_not(rank):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(700, 3))
    values = np.sin(points[:, 0]) + rng.normal(size=700)
    auto = Core(Gaussian(2.0), rank=rank, random_state=0).fit(points, values)

    def weights(share, rows):
        fixed = Core(Gaussian(2.0), ridge=share * auto.ridge_, rank=rank, random_state=0)
        return fixed.fit(points, values).weights(rows)

    broad, point = points + 0.2, np.full((1, 3), 1.5)
    np.testing.assert_allclose(auto.weights(broad), weights(0.01, broad), atol=1e-7)
    np.testing.assert_allclose(auto.weights(point), weights(1, point), atol=1e-7)


def table(n=900):
    """A level, a gap and a flag each occur in one row, which a sample is apt to miss."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(size=n), "flag": 0.0})
    frame["town"] = rng.choice(["York", "Bath"], n)
    frame.loc[5, "town"], frame.loc[6, "z"], frame.loc[7, "flag"] = "Hull", np.nan, 1.0
    return frame, np.sin(frame.x) + (frame.town == "York") + 9 * (frame.town == "Hull")


@pytest.mark.parametrize(
    "options",
    [{"rank": None}, {"rank": 40}, {"rank": 40, "kernel": Gaussian(columns=["x"]) * Delta([2])}],
)
def test_a_dask_table_gives_the_fit_in_memory(options, monkeypatch):
    monkeypatch.setattr("cme.embedding.estimator.SAMPLE_ROWS", 100)
    frame, values = table(900 if options["rank"] else 200)
    frame = frame.drop(columns="z") if "kernel" in options else frame

    def results(wrap):
        core = Core(**options, random_state=0).fit(wrap(frame), wrap(values))
        target = wrap(frame.assign(x=frame.x + 0.3))
        return core.ridge_, core.predict(target), core.weights(target), core.embed(target)([0, 1])

    found = results(lambda part: dd.from_pandas(part, npartitions=3))
    for partitioned, whole in zip(found, results(lambda part: part), strict=True):
        np.testing.assert_allclose(partitioned, whole, atol=1e-6)
    if "kernel" in options:
        assert found[1][5] > 7  # Hull has a landmark, though the sample missed it


def test_a_dask_table_is_not_gathered(monkeypatch):
    monkeypatch.setattr("cme.embedding.estimator.SAMPLE_ROWS", 100)
    parts, lengths = dd.from_map(lambda start: table()[0][start : start + 300], [0, 300, 600]), []

    def note(key, result, *state):
        lengths.append(len(result) if isinstance(result, pd.DataFrame) else 0)

    with Callback(posttask=note):
        core = Core(rank=20, random_state=0).fit(parts, table()[1].to_numpy())
        assert len(core.weights(parts)) == len(core.predict(parts)) == 900
    assert 0 < max(lengths) <= 300
    assert core.solver_.X.source.frame.npartitions == 3


def test_a_dask_table_has_the_checks_of_a_frame():
    frame, values = table(60)
    parts = dd.from_pandas(frame, npartitions=2)
    with pytest.raises(ValueError, match="Column 'z' of X has gaps"):
        Core(Gaussian()).fit(parts, values)
    with pytest.raises(ValueError, match="y has 59 rows, but X has 60"):
        Core().fit(parts, values[1:])
    core = Core().fit(frame, values)
    with pytest.warns(UserWarning, match="'york'.*Did you mean 'York'"):
        core.predict(parts.assign(town="york"))
    with pytest.raises(ValueError, match="lacks the log's column 'x'"):
        core.predict(parts.drop(columns="x"))
    with pytest.raises(ValueError, match="no rows"):
        core.weights(parts[parts.x > 99])
    plain = Core(Gaussian()).fit(frame[["x"]].to_numpy(), values)
    np.testing.assert_allclose(plain.predict(parts[["x"]]), plain.predict(frame[["x"]]))
    with pytest.raises(ValueError, match="has 2 features"):
        plain.predict(parts[["x", "flag"]])


def test_a_constant_column_changes_nothing_though_its_mean_is_rounded():
    x, tenth = np.random.default_rng(0).normal(size=300), np.full(300, 0.1)
    plain = Core(random_state=0).fit(x[:, None], np.sin(2 * x))
    padded = Core(random_state=0)
    padded.fit(np.c_[x, tenth], np.c_[np.sin(2 * x), tenth])
    predicted = padded.predict(np.c_[x, tenth.astype(np.float32)])[:, 0]
    assert predicted == pytest.approx(plain.predict(x[:, None]), abs=1e-5)
