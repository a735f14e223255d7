"""Logs with many rows for each customer, in which the context is the customer's."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from cme import PolicyLearner, TreatmentEffect
from cme.features.levels import LevelSums, group_batches

EFFECT = 0.3


def visits(seed, n_customers=500, confounding=0.0):
    """Whole customers are treated, and most of the noise is theirs too."""
    rng = np.random.default_rng(seed)
    spend = rng.lognormal(4, 1, n_customers).round(2)
    customers = pd.DataFrame({"age": rng.integers(18, 80, n_customers), "spend": spend})
    customers["town"] = pd.Categorical(rng.integers(150, size=n_customers))
    treated = rng.random(n_customers) < expit(confounding * (np.log(spend) - 4))
    means = np.log(spend) + EFFECT * treated + rng.normal(size=n_customers)
    who = np.repeat(np.arange(n_customers), 1 + rng.geometric(0.1, n_customers))
    y = means[who] + 0.5 * rng.normal(size=len(who))
    return customers.iloc[who].reset_index(drop=True), y, treated[who], who


def test_a_levels_pairs_are_those_of_different_groups():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(30), 4)
    codes, residuals = groups % 5, rng.normal(size=120)
    batches = group_batches(groups, n_levels=5)
    sums = LevelSums.of(codes, np.ones(120), residuals, batches=batches)
    is_pair = (codes[:, None] == codes) & (groups[:, None] != groups)
    naive = np.bincount(codes, residuals * (is_pair @ residuals))
    assert sums.sums**2 - sums.squares == pytest.approx(naive)
    assert group_batches(groups, n_levels=60) is None


@pytest.mark.parametrize("seed", [0, 1])
def test_the_context_narrows_the_interval_and_raises_no_alarm(seed):
    X, y, treated, who = visits(seed)
    plain, adjusted = (
        TreatmentEffect(random_state=0).fit(x, y, treated, groups=who).effect_ for x in (None, X)
    )
    assert adjusted.reliable and not adjusted.diagnostics.notes
    assert adjusted.sampling_error < 0.85 * plain.sampling_error
    assert abs(adjusted.value - EFFECT) < 2.5 * adjusted.stderr


def test_personal_effects_do_not_follow_the_few_largest_customers():
    for seed in range(3):
        X, y, treated, who = visits(seed, confounding=1.0)
        fitted = TreatmentEffect(random_state=0).fit(X[["age", "spend"]], y, treated, groups=who)
        assert np.sqrt(np.mean((fitted.predict(X[["age", "spend"]]) - EFFECT) ** 2)) < 0.6


def learned(time, groups=None):
    rng = np.random.default_rng(0)
    x, treated = rng.normal(size=(len(time), 1)), rng.random(len(time)) < 0.5
    y = treated * x[:, 0] + rng.normal(size=len(time))
    return PolicyLearner("linear", random_state=0).fit(x, y, treated, time=time, groups=groups)


def test_regular_customers_are_held_out_as_often_as_occasional_ones():
    who = np.repeat(np.arange(2100), np.append(np.full(100, 20), np.ones(2000, int)))
    held = learned(np.random.default_rng(1).integers(60, size=4000), who).holdout_
    assert np.mean(who[held] < 100) == pytest.approx(0.5, abs=0.1)
    assert not np.isin(np.delete(who, held), who[held]).any()


def test_a_balanced_panel_holds_out_a_quarter_of_its_customers():
    held = learned(np.tile(np.arange(5), 300), np.repeat(np.arange(300), 5)).holdout_
    assert len(held) == pytest.approx(375, abs=20)


def test_a_large_last_period_is_split():
    wave = np.arange(2000) >= 100
    held = learned(wave.astype(int)).holdout_
    assert len(held) == pytest.approx(500, abs=40) and wave[held].all()


@pytest.mark.parametrize("size", [20, 2000])
def test_groups_that_share_nothing_leave_a_levels_shrinkage_as_it_was(size):
    rng = np.random.default_rng(0)
    codes = np.repeat(np.arange(200), size)
    residuals = 2 * rng.normal(size=len(codes)) + rng.normal(size=200)[codes]
    for batches in None, group_batches(rng.permutation(len(codes)) // 2, n_levels=200):
        sums = LevelSums.of(codes, np.ones(len(codes)), residuals, batches=batches)
        assert sums.penalty == pytest.approx(4, rel=0.25)


def test_a_whole_amount_that_differs_for_every_customer_is_no_code():
    X, y, treated, who = visits(0, n_customers=200)
    X = X[["spend"]].assign(income=20_000 + 37 * np.random.default_rng(0).permutation(200)[who])
    whole, fractional = (
        TreatmentEffect(random_state=0).fit(table, y, treated, groups=who).effect_
        for table in (X, X + 0.5)
    )
    assert whole.reliable and whole.stderr == pytest.approx(fractional.stderr, rel=0.1)


@pytest.mark.parametrize("form", ["category", "number"])
def test_stores_that_are_both_groups_and_a_column_keep_their_own_effects(form):
    rng = np.random.default_rng(0)
    store, treated = rng.integers(40, size=4000), rng.integers(2, size=4000)
    effects = rng.normal(size=40)[store]
    X = pd.DataFrame({"store": pd.Categorical(store) if form == "category" else store})
    names = rng.permutation(40)[store]
    y = effects * treated + rng.normal(size=4000)
    predicted = TreatmentEffect(random_state=0).fit(X, y, treated, groups=names).predict(X)
    assert np.sqrt(np.mean((predicted - effects) ** 2)) < 0.3
