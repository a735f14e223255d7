"""The search finds each kind of term, and the estimate is right where a fixed kernel is not."""

import array_api_strict
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_normal

from cme import PolicyEvaluator, TreatmentEffect
from cme.features.levels import Categories
from cme.features.search.fit import TermFit
from cme.features.search.rounds import find_terms
from cme.features.search.sample import SearchSample
from cme.features.search.selection import evidence
from cme.features.terms import Bumps, Covariate, Direction, Line, Step, Term, Values
from evaluation.simulated.random_worlds import DOSE_SHIFT, RandomWorld

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SHAPES = {
    "wave": lambda x: np.sin(3 * x[:, 4]),
    "threshold": lambda x: 1.0 * (x[:, 2] > 0.37),
    "staircase": lambda x: np.floor(1.5 * x[:, 1]) % 2,
    "product": lambda x: x[:, 0] * x[:, 7],
    "triple": lambda x: x[:, 0] * x[:, 3] * x[:, 8],
    "box": lambda x: 1.0 * ((x[:, 1] > -0.3) & (x[:, 5] < 0.4) & (x[:, 9] > -0.2)),
    "surface": lambda x: np.cos(1.5 * np.hypot(x[:, 2], x[:, 6])),
    "direction": lambda x: np.cos(x[:, 1] - x[:, 3] + 0.7 * x[:, 4] + 0.5 * x[:, 8]),
    "logarithm": lambda x: np.log(x[:, 11]),
}


def contexts(n, seed):
    x = np.random.default_rng(seed).normal(size=(n, 12))
    x[:, 11] = np.exp(x[:, 11])
    return x


def search(x, y, groups=None):
    nothing = Categories([], [], [], [])
    return find_terms(
        x,
        x[:, :0],
        y,
        other_outcomes=x[:, :0],
        categories=nothing,
        groups=groups,
        most_features=300,
    )


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_is_found_and_predicts_new_rows(name):
    x, new, scale = contexts(4000, 0), contexts(4000, 1), SHAPES[name](contexts(4000, 2)).std()
    found = search(x, SHAPES[name](x) / scale + np.random.default_rng(3).normal(size=4000))
    predicted = found.link(found.outcome(Values(new))[0])
    assert np.mean((predicted - SHAPES[name](new) / scale) ** 2) < 0.06


def test_noise_gets_under_one_term_a_log():
    rng = np.random.default_rng(0)
    noises = [rng.normal(size=1500) for _ in range(4)] + [rng.standard_t(3, 1500) for _ in range(4)]
    assert sum(len(search(contexts(1500, i), y).terms) for i, y in enumerate(noises)) < len(noises)


def test_a_groups_shared_noise_is_not_taken_for_a_pattern():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(100), 20)
    x, y = contexts(100, 0)[groups], rng.normal(size=100)[groups] + 0.3 * rng.normal(size=2000)
    with_groups, without = (
        sum(term.width for term in search(x, y, own).terms if term.width > 1)
        for own in (groups, None)
    )
    assert with_groups <= 12 and without > 50


@given(st.integers(0, 999), st.integers(1, 5))
def test_evidence_is_the_log_ratio_of_marginal_likelihoods(seed, width):
    rng = np.random.default_rng(seed)
    phi = rng.normal(size=(30, width))
    y = phi @ rng.normal(size=width) + 2 * rng.normal(size=30)

    def ratio(penalty):
        covariance = 4 * (np.eye(30) + phi @ phi.T / penalty)
        return multivariate_normal(cov=covariance).logpdf(y) - multivariate_normal(
            cov=4 * np.eye(30)
        ).logpdf(y)

    found, penalty = evidence(phi.T @ phi, phi.T @ y, noise=4.0)
    assert found == pytest.approx(ratio(penalty), abs=1e-6)
    assert found >= max(map(ratio, [0.03, 3.0, 300.0])) - 1e-6


@given(st.integers(0, 999))
def test_a_term_is_the_product_of_its_factors_on_any_device(seed):
    z = np.random.default_rng(seed).normal(size=(7, 3))
    direction = Direction((Covariate(0), Covariate(1, anchor=-1.0, width=0.5)), (0.3, -0.2))
    term = Term((Bumps(direction, -2.0, 2.0, 3), Step(Covariate(2), 0.1), Line(Covariate(0))))
    index = 0.3 * z[:, 0] - 0.2 * np.arcsinh((z[:, 1] + 1) / 0.5)
    bumps = np.exp(-0.5 * ((index - np.c_[[-2, 0, 2]]) / 1.6) ** 2)
    moved = array_api_strict.asarray(z)
    for values in Values(z), Values(moved):
        np.testing.assert_allclose(np.from_dlpack(term(values)), bumps * (z[:, 2] > 0.1) * z[:, 0])


def test_waves_and_a_product_among_twenty_columns():
    rng, n = np.random.default_rng(0), 40_000
    x = rng.normal(size=(n, 20))
    t = x[:, 0] + 0.5 * np.sin(2 * x[:, 1]) + rng.logistic(size=n) > 0
    y = 2 * x[:, 0] + np.sin(2 * x[:, 1]) + x[:, 2] * x[:, 3] + t * (1 + x[:, 4])
    fitted = TreatmentEffect(random_state=0).fit(x, y + rng.normal(size=n), t)
    assert abs(fitted.effect_.value - 1) < 2.5 * fitted.effect_.stderr < 0.04
    assert fitted.outcomes_.first.outcome.residuals.var() == pytest.approx(1, abs=0.03)


def test_a_confounder_that_is_faint_in_the_outcome_is_found_through_the_action():
    rng, n = np.random.default_rng(0), 3000
    x = rng.normal(size=(n, 10))
    corner = (x[:, 3] > 0) & (x[:, 7] > 0)
    t = 3 * corner - 1 + rng.logistic(size=n) > 0
    fitted = TreatmentEffect(random_state=0).fit(x, t + 0.17 * corner + rng.normal(size=n), t)
    assert {3, 7} in [
        term.columns for term in fitted.outcomes_.first.outcome.predictor.features.terms
    ]


@pytest.mark.parametrize("moved", ["spread", "second outcome"])
def test_a_confounder_of_anything_but_the_mean_is_adjusted_for(moved):
    rng, n = np.random.default_rng(0), 6000
    x, noise = rng.normal(size=(n, 20)), rng.normal(size=(n, 2))
    corner = (x[:, 3] > 0) == (x[:, 7] > 0)
    t = 2 * corner - 1 + rng.logistic(size=n) > 0
    y = noise[:, 0] * (1 + corner) if moved == "spread" else noise + np.outer(corner, [0, 1])
    assert TreatmentEffect(random_state=0).fit(x, y, t).test().pvalue > 0.005


@pytest.mark.parametrize("n_actions", [2, 4, None])
def test_random_worlds_come_near_the_oracle(n_actions):
    gaps = []
    for seed in range(3):
        world = RandomWorld(seed, n_actions)
        log = world.draw(5000)
        fitted = PolicyEvaluator(random_state=0).fit(log.X, log.y, log.action)
        policies = (n_actions - 1, 0) if n_actions else (log.action + DOSE_SHIFT, None)
        estimate = fitted.compare(*policies)
        gaps.append((estimate.value - world.oracle(5000)) / estimate.sampling_error)
    assert np.sqrt(np.mean(np.square(gaps))) < 1.3


def test_a_world_holds_its_own_truth():
    world = RandomWorld(2)
    log, truth = world.draw(100_000), world.truth(100_000)
    weights = (2 * log.action - 1) / log.propensity
    assert abs(world.oracle(100_000) - truth.effect) < 3 * truth.limit
    assert abs(np.mean(weights * log.y) - truth.effect) < 3 * np.std(weights * log.y) / 316
    assert np.std(
        np.log(log.propensity / (1 - log.propensity)) * np.sign(weights)
    ) == pytest.approx(1, abs=0.05)


def test_slates_get_terms_of_the_context():
    rng, n = np.random.default_rng(0), 4000
    x, items = rng.normal(size=(n, 6)), np.linspace(-1, 1, 8)[:, None]
    corner = (x[:, 1] > 0.2) & (x[:, 4] < 0.3)
    slates = np.argsort(rng.gumbel(size=(n, 8)) + 1.5 * corner[:, None] * items.T)[:, -2:]
    y = items[slates, 0].mean(axis=1) + 3 * corner + 0.3 * rng.normal(size=n)
    fitted = PolicyEvaluator("kernel", random_state=0).fit(x, y, slates, item_features=items)
    assert fitted.outcomes_.first.outcome.residuals.std() == pytest.approx(0.3, rel=0.1)
    assert fitted.evaluate([3, 4]).value == pytest.approx(3 * corner.mean(), abs=0.03)


@pytest.mark.parametrize("where", ["device", "dask"])
def test_terms_and_levels_give_one_answer_everywhere(where, monkeypatch):
    rng, n = np.random.default_rng(0), 2400
    store = rng.integers(80, size=n)
    X = pd.DataFrame(contexts(n, 0)).add_prefix("x").assign(store=[f"s{s}" for s in store])
    hidden = rng.normal(size=80)[store] * (1 + X.x0) + 2 * SHAPES["box"](contexts(n, 0))
    t = (0.5 * hidden + rng.logistic(size=n) > 0).astype(int)
    y = t + hidden + SHAPES["direction"](contexts(n, 0)) + rng.normal(size=n)
    monkeypatch.setattr("cme.data.log.SAMPLE_ROWS", 1500)
    monkeypatch.setattr("cme.data.log.SAMPLE_LIMITS", (0, 0))
    here = TreatmentEffect(random_state=0).fit(X, y, t)
    assert len(here.outcomes_.first.outcome.predictor.level_effects.parts) == 2
    if where == "dask":
        monkeypatch.setattr("cme.data.sharding.is_long", lambda table: True)
        log = dd.from_pandas(X.assign(y=y, t=t), npartitions=3)
        there = TreatmentEffect(random_state=0).fit(log[list(X)], log.y, log.t)
        assert not isinstance(there.outcomes_.first.outcome.y, np.ndarray)
    else:
        empty = array_api_strict.empty(0, device=array_api_strict.Device("device1"))
        monkeypatch.setattr("cme.compute.backend._empty_on_gpu", lambda: empty)
        there = TreatmentEffect(random_state=0, device="cuda").fit(X, y, t)
    assert there.effect_.value == pytest.approx(here.effect_.value, abs=1e-4)
    assert there.effect_.stderr == pytest.approx(here.effect_.stderr, rel=1e-3)
    assert abs(here.effect_.value - 1) < 2.5 * here.effect_.stderr < 0.25


@pytest.mark.parametrize("seed", range(3))
def test_a_link_on_a_heavy_tail_fits_no_worse_than_a_line(seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((2000, 2))
    y = np.exp(0.8 * x[:, 0] + rng.standard_normal(2000))
    y = (y - y.mean()) / y.std()
    sample = SearchSample.of(x, np.arange(2), n_context=2, groups=None)
    state = TermFit.of_lines(sample, [0, 1]).solve(y)
    line = np.linalg.lstsq(x - x.mean(axis=0), y)
    assert state.link.half_range
    assert np.sum((y - state.link(x @ state.beta)) ** 2) < line[1]
    assert state.beta[0] == pytest.approx(line[0][0], rel=0.15)
