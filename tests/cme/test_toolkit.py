"""Units, scores and estimates, as a user who writes a design meets them."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit

from cme import Estimate, Finding, InputError, Scores, TreatmentEffect, Units, doubly_robust

rng, n = np.random.default_rng(0), 800
X = pd.DataFrame({"risk": rng.normal(size=n), "old": rng.random(n) < 0.5})
t = rng.random(n) < expit(0.6 * X.risk)
y = 5 + X.risk + t * (1 + 2 * X.old) + 0.5 * rng.normal(size=n)


def effect(X, y, t, **more):
    return TreatmentEffect(random_state=0, outcome_model="kernel").fit(X, y, t, **more)


@pytest.fixture(scope="module")
def fitted():
    return effect(X, y, t)


@given(st.integers(0, 999))
def test_scores_pair_by_id_in_any_order(seed):
    rng = np.random.default_rng(seed)
    (a, b), ids, order = rng.normal(size=(2, 30)), np.arange(30) * 7, rng.permutation(30)
    gap = Scores.of(a, Units(ids)) - Scores.of(b[order], Units(ids[order]))
    assert (gap.mean, gap.sampling_error) == pytest.approx((np.mean(a - b), stats.sem(a - b)))


@given(st.integers(0, 999))
def test_scores_of_units_that_overlap_in_part_agree_with_the_jackknife(seed):
    rng = np.random.default_rng(seed)
    a, homes = rng.normal(size=600), np.arange(600) // 2
    b, first, second = a + rng.normal(size=600), slice(400), slice(200, None)

    def product(kept):
        return a[first][kept[first]].mean() * 3 + (b + 4)[second][kept[second]].mean() ** 2

    one, other = (
        Scores.of(v[own], Units(np.arange(600)[own], clusters=homes[own]))
        for v, own in ((a, first), (b + 4, second))
    )
    found, left_out = 3 * one + other * other, [product(homes != home) for home in range(300)]
    assert found.mean == pytest.approx(product(homes >= 0))
    assert found.sampling_error == pytest.approx(np.std(left_out) * 299**0.5, rel=0.02)


def test_the_doubly_robust_scores_are_the_textbook_s():
    direct, weights, residuals, shares = np.random.default_rng(1).uniform(0.5, 2, (4, 50))
    scores = doubly_robust(Units(range(50)), direct, weights, residuals)
    assert scores.values == pytest.approx(direct + weights * residuals)
    weighted = doubly_robust(Units(range(50), weights=shares), direct, weights, residuals)
    assert weighted.mean == pytest.approx(np.average(scores.values, weights=shares))
    both = doubly_robust(
        Units(range(50)), np.c_[direct, -direct], weights, np.c_[residuals, shares]
    )
    assert both[0].values == pytest.approx(scores.values)
    assert (both / scores).mean == pytest.approx(both.mean / scores.mean)
    assert Estimate.of(scores).interval() == pytest.approx(
        stats.ttest_1samp(scores.values, 0).confidence_interval(), abs=0.02
    )


def test_a_design_s_mistakes_are_named():
    units, ones = Units(["a", "b", "c"]), np.ones(3)
    with pytest.raises(InputError, match="'a' twice"):
        Units(["a", "a"])
    with pytest.raises(InputError, match="weights must have 3 rows"):
        doubly_robust(units, ones, np.ones(4), ones)
    with pytest.raises(InputError, match="residuals is not a finite number in row 1"):
        doubly_robust(units, ones, ones, [0, np.nan, 0])
    with pytest.raises(ValueError, match="different clusters"):
        Scores.of(ones, Units(range(3), clusters=[0, 0, 1])) + Scores.of(
            ones, Units(range(3), clusters=[0, 1, 1])
        )
    assert Estimate.of(Scores.of([1, 2, 4], units)).diagnostics.codes == {"few_groups"}


def test_a_user_s_design_makes_no_claim_about_overlap():
    estimate = Estimate.of(Scores.of(np.arange(100.0)))
    assert estimate.diagnostics.reliable
    assert "Reliable as to overlap" not in str(estimate)


def test_estimates_add_and_scale(fitted):
    young, old = fitted.subgroups("old").values()
    mixed = 0.3 * young + np.float64(0.7) * old
    assert mixed.value == pytest.approx(0.3 * young.value + 0.7 * old.value)
    assert mixed.sampling_error == pytest.approx(
        np.hypot(0.3 * young.sampling_error, 0.7 * old.sampling_error), rel=0.05
    )
    assert (young + young).stderr == pytest.approx(2 * young.stderr, rel=0.01)
    assert sum([young, old]).value == pytest.approx(young.value + old.value)
    assert (1 - old / 2).interval() == pytest.approx(1 - np.array(old.interval()[::-1]) / 2)
    assert (-old).verdict == "worse" and (100 * old).relative == pytest.approx(old.relative)
    stored = pickle.loads(pickle.dumps(old))
    assert (10 * stored).interval() == pytest.approx((10 * old).interval())


def test_fits_pair_if_their_rows_are_the_same_and_never_by_their_length(fitted):
    doubled = TreatmentEffect(random_state=1, outcome_model="kernel").fit(X.copy(), 2 * y, t)
    gap = doubled.effect_ - 2 * fitted.effect_
    assert gap.sampling_error < 0.3 * doubled.effect_.sampling_error
    for other in effect(X[::-1], y[::-1], t[::-1]), effect(X, y, t, groups=np.arange(n) // 2):
        with pytest.raises(ValueError, match="different rows"):
            fitted.effect_ + other.effect_


def test_findings_have_codes_that_outlive_a_heading_and_a_pickle():
    found = effect(X, y, X.risk > 0).effect_
    for diagnostics in found.diagnostics, pickle.loads(pickle.dumps(found)).diagnostics:
        first = diagnostics.warnings[0]
        assert isinstance(first, Finding) and first.code == "no_overlap" and first.unreliable
        assert first == f"{first.subject}: {first.message}"
    assert "no_overlap" in found.to_dict()["codes"]
