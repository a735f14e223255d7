"""The same answers off the host: on array-api-strict's second device, and on a GPU if present."""

from functools import cache, partial

import array_api_strict
import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.preprocessing import StandardScaler
from threadpoolctl import ThreadpoolController

from cme import (
    CounterfactualMeanEmbedding,
    InstrumentalEffect,
    PanelEffect,
    PolicyEvaluator,
    PolicyLearner,
    SequentialEvaluator,
    SequentialLearner,
    SurvivalEffect,
    TreatmentEffect,
    mmd_test,
)
from cme.compute.backend import Backend, on_device, to_host
from cme.compute.blocks import InMemory
from cme.compute.design import Design
from cme.compute.nystrom import KernelColumns
from cme.compute.products import Featurizer
from cme.kernels import Delta, Gaussian, Linear, Matern
from cme.policies import ActionDraws, GaussianPolicy, PlackettLucePolicy, Sampler, SoftmaxPolicy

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
def put(request, monkeypatch):
    """Moves an array to the device, which is also the one that `device="cuda"` then names."""
    if request.param == "strict":
        empty = array_api_strict.empty(0, device=array_api_strict.Device("device1"))
        monkeypatch.setattr("cme.compute.backend._empty_on_gpu", lambda: empty)
    return partial(Backend.of(None, "cuda").put, dtype=None)


@pytest.mark.parametrize("rank", [None, 80])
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


@pytest.mark.parametrize("rank", [None, 80])
def test_host_rows_get_host_answers_from_the_device(put, rank):
    def results(device):
        core = CounterfactualMeanEmbedding(rank=rank, random_state=0, device=device).fit(X, y)
        assert core.solver_.backend.is_host == (device == "cpu")
        return core.predict(X[:5]), core.weights(X[:50]), core.embed(X[:50])(y[:5])

    for moved, host in zip(results("cuda"), results("cpu"), strict=True):
        assert type(moved) is np.ndarray
        np.testing.assert_allclose(moved, host, atol=1e-6)


def test_kernel_parameters_on_the_device(put):
    def matrix(move):
        first = Gaussian(move(np.array([1.0, 2.0]))) * move(np.array(3.0))
        return (first + Matern(move(np.array(0.5)), columns=move(np.array([1]))))(move(X[:9]))

    np.testing.assert_allclose(to_host(matrix(put)), matrix(np.asarray), atol=1e-6)


@pytest.mark.parametrize("rank", [None, 30])
def test_mmd_test(put, rank, monkeypatch):
    monkeypatch.setattr(
        "cme.embedding.mmd.block_rows", lambda _, backend, budget: 70 if backend.is_host else 1000
    )
    A, B = X[:99], X[99:] + 0.1
    test = partial(mmd_test, random_state=0, rank=rank, n_permutations=999)
    host, moved, asked = test(A, B), test(put(A), put(B)), test(A, B, device="cuda")
    assert 0.05 < host.pvalue == moved.pvalue == asked.pvalue < 0.95
    assert moved.statistic == pytest.approx(host.statistic)
    assert on_device(moved.witness(A)) and type(asked.witness(A)) is np.ndarray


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
        assert on_device(evaluator.outcomes_.first.data.design.cache[0]["phi"]) == (move is put)
        return [
            estimate.value,
            estimate.stderr,
            estimate.distribution.cdf(0.5),
            evaluator.evaluate(policy, X=move(X[:50])).value,
            evaluator.test(policy).statistic,
            *evaluator.gradient(policy).ravel(),
        ]

    np.testing.assert_allclose(results(put), results(np.asarray), atol=1e-6)


ITEMS, SLATES = rng.normal(size=(4, 2)), rng.random((300, 4)).argsort()[:, :2]
DOSES = rng.normal(size=(300, 2))


class Coin:
    def __init__(self, move):
        self.move = move

    def draw(self, X, rng):
        actions = np.tile([0, 1], (X.shape[0], 1))
        return ActionDraws(self.move(actions), self.move(np.full(actions.shape, 0.5)))


def discrete(move):
    model, scaler = LogisticRegression().fit(X, X[:, 1] > 0), StandardScaler().fit(X)
    softmax = SoftmaxPolicy(move(np.eye(2)), move(np.array([1, 0])), scaler.transform)
    others = [model, model.predict_proba, move(1 - action), move(np.array(1)), Coin(move)]
    return {"action": move(action)}, softmax, others


def doses(move):
    policy = GaussianPolicy(move(np.eye(2) / 3), move(np.array([0.3, 0.2])), n_draws=2)
    sampler = Sampler(lambda X, rng: X / 2, n_draws=1)
    return {"action": move(DOSES)}, policy, [move(np.array([0.1, 0.2])), sampler]


def slates(move, items=ITEMS):
    policy = PlackettLucePolicy(move(np.eye(2)), move(items), 2, n_draws=2)
    return {"action": move(SLATES), "item_features": move(items)}, policy, [move(SLATES[0])]


def own_items(move):
    return slates(move, ITEMS + DOSES[:, None])


def catalogue(move):
    others = [move(SLATES[:, 1]), move(np.array(1)), move(np.full((300, 4), 0.25))]
    return {"action": move(SLATES[:, 0]), "item_features": move(ITEMS)}, None, others


@pytest.mark.parametrize("case", [discrete, doses, slates, own_items, catalogue])
def test_every_argument_may_be_on_the_device(put, case):
    def results(move):
        logged, parametric, others = case(move)
        kernel = Gaussian(move(np.array([2.0, 3.0])))
        evaluator = PolicyEvaluator("kernel", kernel=kernel, random_state=0)
        evaluator.fit(move(X), move(y), **logged)
        found = [evaluator.evaluate(policy).value for policy in others]
        if parametric:
            found += [evaluator.evaluate(parametric).value, *evaluator.gradient(parametric).ravel()]
        return found

    np.testing.assert_allclose(results(put), results(np.asarray), atol=1e-6)


def test_host_data_moves_to_the_device(put):
    values = [
        PolicyEvaluator("kernel", random_state=0, device=d).fit(X, y, action).evaluate(1).value
        for d in ("cpu", "cuda")
    ]
    assert values[0] == pytest.approx(values[1])


@pytest.mark.parametrize(("device", "threads"), [("cpu", 1), ("cuda", 2)])
def test_a_gpu_leaves_every_core_to_the_regressor(put, device, threads, monkeypatch):
    openmp, seen = ThreadpoolController().select(user_api="openmp"), set()

    class Spy(LinearRegression):
        def predict(self, X):
            seen.add(min(library.num_threads for library in openmp.lib_controllers))
            return super().predict(X)

    monkeypatch.setattr("cme.nuisance.regressor.LARGE_ROWS", 0)
    with openmp.limit(limits=2):
        PolicyEvaluator(Spy(), random_state=0, device=device).fit(X, y, action).evaluate(1)
    assert seen == {threads}


def test_kept_features_outlast_a_change_of_free_memory(put, monkeypatch):
    rows, kernel = np.tile(X, (4, 1)), Gaussian(1.0)
    featurizer = Featurizer(KernelColumns(kernel, X[:8]), backend=Backend.of(None, "cuda"))
    design = Design(InMemory(rows), featurizer)
    for free in 400_000, 2**30, 1:  # blocks of 390 rows, of all, and of 256
        monkeypatch.setattr(Backend, "free_bytes", lambda _, free=free: free)
        found = design.apply(np.ones((8, 1))).value.joined()[:, 0]
        np.testing.assert_allclose(found, kernel(rows, X[:8]).sum(axis=1))
    assert len(design.cache) == 4


@pytest.mark.skipif(has_gpu(), reason="needs no GPU")
def test_a_missing_gpu_is_a_clear_error():
    with pytest.raises(ValueError, match="needs CuPy and a GPU"):
        PolicyEvaluator(device="cuda").fit(X, y, action)


EPISODE, STEP = np.divmod(np.arange(300), 4)
LEVELS, POINTS = np.array([0.3, 0.5]), np.array([0.0, 0.5])


def of_effect(move):
    effect = TreatmentEffect(random_state=0).fit(move(X), move(y), move(action))
    treated = effect.distributions()[1]
    return [
        treated.cdf(move(POINTS)),
        treated.quantile(move(LEVELS)),
        effect.quantile_effects(move(LEVELS)).effect,
        effect.predict(move(X[:3])),
        effect.predict_quantiles(move(X[:3]), move(LEVELS)),
    ]


def of_learner(move):
    learner = PolicyLearner(random_state=0).fit(move(X), move(y), move(DOSES[:, 0]))
    return [learner.predict_proba(move(X[:3]), move(DOSES[:3, 0]))]


def of_embedding(move):
    return [
        CounterfactualMeanEmbedding(random_state=0).fit(move(X), move(y)).score(move(X), move(y))
    ]


def of_two_samples(move):
    return [
        mmd_test(move(X[:99]), move(X[99:] + 0.5), random_state=0, n_permutations=99).interval()
    ]


def of_instrument(move):
    model = InstrumentalEffect(random_state=0)
    model.fit(move(X), move(y), move(DOSES.sum(axis=1)), move(DOSES[:, 0]))
    return [model.dose_response(move(POINTS)).to_frame().value]


def of_panel(move):
    roles = {
        "treatment": move((STEP > 1) * (EPISODE % 2)),
        "unit": move(EPISODE),
        "time": move(STEP),
    }
    return [PanelEffect(random_state=0).fit(move(X[EPISODE]), move(y), **roles).effect_.value]


def of_survival(move):
    model = SurvivalEffect(1.5, random_state=0)
    model.fit(move(X), move(np.exp(y)), move(1 * (STEP > 0)), move(action))
    return [model.effect_.value, model.curves(move(LEVELS)).to_frame().value]


def of_episodes(move):
    log = move(X), move(y), move(action), move(EPISODE), move(STEP)
    value = SequentialEvaluator(random_state=0).fit(*log).evaluate(1).value
    return [value, SequentialLearner(random_state=0).fit(*log).predict_proba(move(X[:3]))]


DESIGNS = [
    of_effect,
    of_learner,
    of_embedding,
    of_two_samples,
    of_instrument,
    of_panel,
    of_survival,
    of_episodes,
]


@cache
def on_the_host(design):
    return np.concatenate([np.ravel(each) for each in design(np.asarray)])


@pytest.mark.parametrize("design", DESIGNS)
def test_every_design_runs_on_the_device(put, design):
    found = np.concatenate([np.ravel(each) for each in design(put)])
    np.testing.assert_allclose(found, on_the_host(design), atol=1e-4)


@pytest.mark.parametrize("design", DESIGNS)
def test_torch_tensors_are_read_as_arrays(design):
    torch = pytest.importorskip("torch")
    results = design(lambda array: torch.tensor(array, requires_grad=array.dtype.kind == "f") * 1)
    found = np.concatenate([np.ravel(each) for each in results])
    np.testing.assert_allclose(found, on_the_host(design), atol=1e-4)
