"""The same answers off the host: on array-api-strict's second device, and on a GPU if present."""

import array_api_strict
import numpy as np
import pytest

from cme import CounterfactualMeanEmbedding, PolicyEvaluator, mmd_test
from cme.kernels import Delta, Gaussian, Linear, Matern
from cme.linalg.backend import Backend, on_device, to_host
from cme.policies import GaussianPolicy, SoftmaxPolicy

rng = np.random.default_rng(0)
X = rng.normal(size=(300, 2))
action = rng.integers(2, size=300)
y = np.sin(X[:, 0]) + action * X[:, 1] + 0.3 * rng.normal(size=300)


def has_gpu():
    try:
        Backend.of(None, "cuda")
    except ValueError:
        return False
    return True


needs_gpu = pytest.mark.skipif(not has_gpu(), reason="needs a GPU")


@pytest.fixture(params=["strict", pytest.param("cuda", marks=needs_gpu)])
def put(request):
    if request.param == "cuda":
        return Backend.of(None, "cuda").put
    return Backend(array_api_strict.empty(0, device=array_api_strict.Device("device1"))).put


@pytest.mark.parametrize("rank", [None, 40])
def test_embedding_stays_on_the_device(put, rank):
    kernel = Gaussian() + Matern(columns=[0]) * Linear() + Delta() * 0.1
    core = CounterfactualMeanEmbedding(kernel, Gaussian(), rank=rank, random_state=0)

    def results(move):
        embedding = core.fit(move(X), move(y)).embed(move(X[:50] + 0.3))
        return (
            embedding.weights,
            core.predict(move(X[:5])),
            embedding(move(y[:5])),
            embedding.herd(3),
        )

    for moved, host in zip(results(put), results(np.asarray), strict=True):
        assert on_device(moved)
        np.testing.assert_allclose(to_host(moved), host, atol=1e-6)


@pytest.mark.parametrize("rank", [None, 30])
def test_mmd_test(put, rank):
    moved, host = (
        mmd_test(move(X[:99]), move(X[99:] + 0.2), 0, rank=rank, n_permutations=99)
        for move in (put, np.asarray)
    )
    assert (moved.statistic, moved.pvalue) == pytest.approx((host.statistic, host.pvalue))


@pytest.mark.parametrize(
    ("logged", "policy"),
    [
        (action, SoftmaxPolicy(np.eye(2))),
        (
            action + X[:, 0] / 3 + np.sin(np.arange(300)),
            GaussianPolicy(np.ones(2) / 3, 0.3, n_draws=3),
        ),
    ],
)
def test_evaluator(put, logged, policy):
    def results(move):
        evaluator = PolicyEvaluator("boosting", random_state=0).fit(move(X), move(y), logged)
        estimate = evaluator.evaluate(policy)
        assert on_device(evaluator.outcomes_.first.design.cache[0]["phi"]) == (move is put)
        return [
            estimate.value,
            estimate.stderr,
            estimate.distribution.cdf(0.5),
            evaluator.evaluate(policy, X=move(X[:50])).value,
            evaluator.test(policy).statistic,
            *evaluator.gradient(policy).ravel(),
        ]

    np.testing.assert_allclose(results(put), results(np.asarray), atol=1e-6)


@needs_gpu
def test_host_data_moves_to_the_gpu():
    values = [
        PolicyEvaluator(random_state=0, device=d).fit(X, y, action).evaluate(1).value
        for d in ("cpu", "cuda")
    ]
    assert values[0] == pytest.approx(values[1])


@pytest.mark.skipif(has_gpu(), reason="needs no GPU")
def test_a_missing_gpu_is_a_clear_error():
    with pytest.raises(ValueError, match="needs CuPy and a GPU"):
        PolicyEvaluator(device="cuda").fit(X, y, action)
