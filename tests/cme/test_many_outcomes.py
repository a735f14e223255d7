"""Scorecards, where two distributions differ, and tables of cell counts."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from cme import PolicyEvaluator, TreatmentEffect, mmd_test
from cme.kernels import Gaussian, Linear
from evaluation.simulated.outcomes import many_outcomes


def test_a_scorecard_holds_every_effect():
    log, truth = many_outcomes(3000, 12, seed=1)
    effect = TreatmentEffect(random_state=0).fit(log.X, log.y, log.action)
    card = effect.scorecard()
    table = card.table()
    assert list(card) == list(range(12)) and all(each.reliable for each in card.values())
    assert np.all((table.lower < truth) & (truth < table.upper) & (table.upper - table.lower < 0.5))
    assert table.upper[3] > card[3].interval()[1]
    assert table.change.to_numpy() == pytest.approx(table.target - table.baseline)
    assert abs((card[3] - effect.effect(outcome=3)).value) < card[3].stderr
    assert pickle.loads(pickle.dumps(card)).baseline[3].value == card.baseline[3].value


def test_a_column_with_a_confounder_of_its_own_is_fitted_alone():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(3000, 6))
    wave = np.sin(4 * X[:, 5])
    t = X[:, 0] + 0.1 * wave + rng.logistic(size=3000) > 0
    y = X[:, :1] * 3 + rng.normal(size=(3000, 20))
    y[:, 19] = 3 * wave + 0.3 * rng.normal(size=3000)
    found = TreatmentEffect(random_state=0).fit(X, y, t).scorecard()[19]
    assert abs(found.value) < 3 * found.stderr < 0.08


def test_a_diffuse_confounder_of_one_column_is_not_lost():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(2500, 16))
    form = np.triu(rng.normal(size=(16, 16)), 1)
    confounder = np.einsum("ni,ij,nj->n", X, form / np.linalg.norm(form), X)
    t = confounder + rng.logistic(size=2500) > 0
    y = 3 * X[:, :1] + rng.normal(size=(2500, 8))
    y[:, 7] = confounder + rng.normal(size=2500)
    found = TreatmentEffect(random_state=0, outcome_model="kernel").fit(X, y, t).scorecard()[7]
    assert abs(found.value) < 2 * found.stderr < 0.4


def test_each_column_has_its_own_checks():
    rng = np.random.default_rng(0)
    X, hidden = rng.normal(size=(1000, 1)), rng.normal(size=1000)
    chance = norm.cdf(0.5 * hidden)
    t = rng.random(1000) < chance
    y = 3 * X + rng.normal(size=(1000, 6))
    y[:, 4], y[:, 5] = hidden, rng.pareto(0.8, size=1000).clip(max=2000)
    effect = TreatmentEffect(random_state=0, outcome_model="kernel")
    card = effect.fit(X, y, t, propensity=np.where(t, chance, 1 - chance)).scorecard()
    assert not card[0].diagnostics.codes
    assert "propensities_disagree" in card[4].diagnostics.codes
    assert "heavy_tail" in card.target[5].diagnostics.codes


@pytest.fixture(scope="module")
def shop():
    rng = np.random.default_rng(3)
    t = rng.integers(2, size=4000)
    orders = rng.poisson(2 + 0.5 * t)
    return t, pd.DataFrame(
        {
            "orders": orders,
            "revenue": orders * rng.gamma(9, 1, 4000),
            "left": rng.random(4000) < 0.1 + 0.1 * t,
        }
    )


def test_an_experiments_scorecard_is_its_means(shop):
    t, y = shop
    effect = TreatmentEffect(random_state=0).fit(None, y, t)
    card = effect.scorecard(ratios={"basket": ("revenue", "orders")}, minimize=["left"])
    means = y.groupby(t).mean().assign(basket=lambda m: m.revenue / m.orders)
    table = card.table()
    assert table[["baseline", "target"]].to_numpy() == pytest.approx(
        means.T.to_numpy(float), rel=1e-4
    )
    assert list(table.verdict) == ["better", "better", "worse", "no clear difference"]
    # The delta method, by hand.
    linear = (y.revenue - means.basket.to_numpy()[t] * y.orders) / means.orders.to_numpy()[t]
    by_hand = np.sqrt(np.sum(linear.groupby(t).var() / np.bincount(t)))
    assert card["basket"].stderr == pytest.approx(by_hand, rel=0.02)
    for bad in {"ratios": {"basket": ("revenue", "order")}}, {"minimize": "order"}:
        with pytest.raises(ValueError, match="'order', which is not an outcome"):
            effect.scorecard(**bad)


def test_a_policys_scorecard_with_gaps(shop):
    t, y = shop
    y = y.assign(left=y.left.astype(float).mask(np.arange(4000) % 3 == 0))
    card = PolicyEvaluator(missing_outcome="adjust", random_state=0).fit(None, y, t).scorecard(1)
    assert card["orders"].value == pytest.approx(
        y.orders[t == 1].mean() - y.orders.mean(), rel=1e-3
    )
    assert card.target["left"].value == pytest.approx(y.left[t == 1].mean(), rel=1e-3)


def test_where_two_distributions_differ():
    rng = np.random.default_rng(4)
    x = rng.normal(size=1500)
    t = x + rng.logistic(size=1500) > 0
    y = pd.DataFrame(rng.normal(size=(1500, 4)) + x[:, None], columns=list("abcd"))
    y["c"] += 1.5 * t
    test = TreatmentEffect(random_state=0).fit(x, y, t).test()
    table, examples = test.columns(), test.examples(10)
    assert table.index[0] == "c" and table.distance.iloc[0] > 3 * table.distance.iloc[1]
    assert examples.c[:10].min() > examples.c[10:].max()
    assert np.array_equal(examples.c, y.c[examples.index])


def test_the_mmd_of_a_linear_kernel_is_the_effect():
    rng = np.random.default_rng(5)
    x = rng.normal(size=2000)
    t = x + rng.logistic(size=2000) > 0
    y = x + 0.5 * t + rng.normal(size=2000)
    effect = TreatmentEffect(random_state=0, outcome_kernel=Linear()).fit(x, y, t)
    assert effect.test().interval() == pytest.approx(effect.effect_.interval(), abs=0.03)
    with pytest.raises(ValueError, match="outcome_kernel"):
        TreatmentEffect(outcome_kernel="rbf").fit(x, y, t)


@pytest.mark.parametrize("shift", [0.0, 0.7])
def test_the_mmds_interval_holds_the_closed_form(shift):
    truth = np.sqrt(2 / 3**0.5 * (1 - np.exp(-(shift**2) / 6)))
    samples = np.random.default_rng(6).normal(size=(30, 2, 150))
    tests = [mmd_test(a, b + shift, 0, kernel=Gaussian(1.0), n_permutations=99) for a, b in samples]
    low, high = np.array([test.interval() for test in tests]).T
    assert np.mean((low <= truth) & (truth <= high)) >= 0.86 and np.mean(high - low) < 0.25


def test_a_counterfactual_density():
    rng = np.random.default_rng(7)
    x = rng.normal(size=4000)
    t = x + rng.logistic(size=4000) > 0
    effect = TreatmentEffect(random_state=0).fit(x, x + t + rng.normal(size=4000), t)
    grid = np.linspace(-3, 5, 17)
    assert effect.distributions()[True].density(grid) == pytest.approx(
        norm.pdf(grid, 1, 2**0.5), abs=0.03
    )


CELLS = pd.DataFrame(
    {
        "site": list("aaaabbbb"),
        "t": [0, 0, 1, 1] * 2,
        "y": [0, 1] * 4,
        "n": [1800, 200, 850, 150, 700, 300, 1300, 700],
    }
)


def test_cell_counts_are_so_many_people():
    effect = TreatmentEffect(random_state=0).fit(CELLS[["site"]], CELLS.y, CELLS.t, counts=CELLS.n)
    rates, sizes = np.array([0.1, 0.15, 0.3, 0.35]), np.array([2000, 1000, 1000, 2000])
    stderr = np.sqrt(np.sum(0.25 * rates * (1 - rates) / sizes))
    assert effect.effect_.value == pytest.approx(0.05, abs=0.002) and effect.effect_.reliable
    assert effect.effect_.stderr == pytest.approx(stderr, rel=0.1)
    assert effect.subgroups(CELLS.site)["a"].value == effect.subgroups("site")["a"].value
    evaluator = PolicyEvaluator(random_state=0).fit(
        CELLS[["site"]], CELLS.y, CELLS.t, counts=CELLS.n
    )
    assert evaluator.evaluate(1 * (CELLS.site == "a")).value == pytest.approx(0.225, abs=0.003)


@pytest.mark.parametrize("bad", [2.5, -1, np.nan, 1e12])
def test_a_count_that_is_none(bad):
    with pytest.raises(ValueError, match="counts"):
        TreatmentEffect().fit(None, CELLS.y, CELLS.t, counts=CELLS.n.mask(CELLS.n == 200, bad))


def test_weights_that_look_like_counts():
    cells = pd.concat(
        [CELLS.assign(day=day, n=CELLS.n + day) for day in range(4)], ignore_index=True
    )
    with pytest.warns(UserWarning, match="pass them as counts"):
        TreatmentEffect().fit(cells[["site", "day"]], cells.y, cells.t, sample_weight=cells.n)
