import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad
from scipy.stats import norm

from cme import Estimate, Estimates, InstrumentalEffect, Scores, TreatmentEffect
from cme.inference.anytime import MIXTURE_ROWS, anytime_pvalue, critical_value
from evaluation.simulated.hidden_causes import encouragement

Z = norm.ppf(0.975) + norm.ppf(0.8)


def ab_test(y, treated, X=None):
    model = TreatmentEffect(random_state=0, outcome_model="kernel")
    return model.fit(X, y, treated, randomized=True)


def test_a_random_walk_seldom_crosses_at_any_of_a_hundred_looks():
    steps = np.random.default_rng(0).normal(size=(20_000, 100))
    looks = np.arange(1, 101)
    z = np.abs(steps.cumsum(axis=1)) / np.sqrt(looks)
    assert (z > 1.96).any(axis=1).mean() > 0.3
    for rows_a_look in 10, 1_000, 100_000:
        critical = [critical_value(0.95, rows_a_look * look) for look in looks]
        assert 0.002 < (z > critical).any(axis=1).mean() < 0.05


def test_the_pvalue_is_the_inverse_of_a_mixtures_likelihood_ratio():
    n, z = 500, 3.5

    def ratio(m):
        return quad(lambda s: np.exp(s * z - s**2 / 2) * norm.pdf(s, 0, (n / m) ** 0.5), -20, 20)[0]

    expected = 1 / np.mean([ratio(m) for m in MIXTURE_ROWS])
    assert anytime_pvalue(2 * norm.sf(z), n) == pytest.approx(expected, rel=1e-4)
    assert anytime_pvalue(0, n) == 0 and anytime_pvalue(1, n) == 1


@given(st.floats(np.log(200), np.log(5e6)))
def test_the_width_is_under_1_8_times_the_usual(log_rows):
    assert 1.6 < critical_value(0.95, np.exp(log_rows)) / norm.ppf(0.975) < 1.8


@pytest.fixture(scope="module")
def estimates():
    rng = np.random.default_rng(0)
    treated = rng.random(2000) < 0.5
    model = ab_test(1.0 * (rng.random(2000) < 0.3 + 0.09 * treated), treated)
    offers = encouragement(2000, 0)
    compliers = InstrumentalEffect(random_state=0, outcome_model="kernel").fit(
        None, offers.y, offers.treatment, offers.instrument
    )
    return {
        "difference": (model.effect_, 0),
        "ratio": (model.ratio(), 1),
        "odds": (model.ratio("odds"), 1),
        "compliers": (compliers.effect_, 0),
    }


@pytest.mark.parametrize("kind", ["difference", "ratio", "odds", "compliers"])
def test_every_kind_of_estimate_has_an_interval_that_agrees_with_its_pvalue(estimates, kind):
    estimate, null = estimates[kind]
    anytime = estimate.anytime()
    (low, high), (usual_low, usual_high) = estimate.interval(anytime=True), estimate.interval()
    assert low < usual_low < usual_high < high and anytime.interval() == (low, high)
    assert pickle.loads(pickle.dumps(estimate)).interval(anytime=True) == (low, high)
    assert estimate.pvalue < anytime.pvalue < 1 and "anytime interval" in repr(anytime)
    if anytime.pvalue > 1e-9:
        assert min(abs(np.array(anytime.interval(1 - anytime.pvalue)) - null)) < 1e-4


def test_the_verdict_and_what_is_derived_allow_for_peeking():
    noise = np.random.default_rng(0).normal(size=1000)
    noise = (noise - noise.mean()) / noise.std()
    a, b = (
        Estimate.of(Scores.of(5 + noise + 2.5 / 1000**0.5)),
        Estimate.of(Scores.of(0 * noise + 5)),
    )
    assert (a - b).verdict == "better" and (a - b).anytime().verdict == "no clear difference"
    peeked = a.anytime()
    for derived in peeked - b, b - peeked, b + peeked, peeked / b, b * peeked, 2 * peeked - 1:
        assert derived.is_anytime and derived.to_dict()["anytime"]
    joint = Estimates({"a": a, "again": a}).anytime().simultaneous()
    assert joint.lower["a"] == pytest.approx(a.interval(0.975, anytime=True)[0])


def test_the_sample_size_is_the_textbooks_and_credits_the_context():
    rng = np.random.default_rng(1)
    before, noise, treated = rng.normal(size=6000), rng.normal(size=6000), rng.random(6000) < 0.5
    y = 0.8 * before + 0.6 * noise
    plain, adjusted = ab_test(y, treated).effect_, ab_test(y, treated, before).effect_
    assert plain.sample_size(detect=0.05) == pytest.approx(4 * (Z / 0.05) ** 2, rel=0.05)
    assert adjusted.sample_size(0.05) == pytest.approx(4 * (0.6 * Z / 0.05) ** 2, rel=0.05)
    assert plain.sample_size(-0.05) == plain.sample_size(0.05) < plain.sample_size(0.05, power=0.9)
    size = plain.sample_size(0.05, anytime=True)
    power = norm.cdf(0.05 * (size / 4) ** 0.5 - critical_value(0.95, size / 2))
    assert power == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize("planned_rate", [0.02, 0.1])
def test_a_rates_variance_moves_with_the_effect(planned_rate):
    treated, converted = np.arange(4000) % 2 == 0, 1.0 * (np.arange(4000) % 40 < 2)
    model = ab_test(converted, treated)
    detect, variances = planned_rate - 0.05, planned_rate * (1 - planned_rate) + 0.05 * 0.95
    expected = 2 * variances * (Z / detect) ** 2
    assert model.effect_.sample_size(detect) == pytest.approx(expected, rel=0.03)
    assert model.ratio().sample_size(detect / 0.05) == pytest.approx(expected, rel=0.03)
    odds_lift = planned_rate / (1 - planned_rate) * 19 - 1
    assert model.ratio("odds").sample_size(odds_lift) == pytest.approx(expected, rel=0.03)


def test_an_amounts_variance_grows_when_more_people_buy():
    rows = np.arange(8000)
    spent = np.where(rows % 100 < 2, np.random.default_rng(0).gamma(20, size=8000), 0)
    square, mean = np.mean(spent**2), np.mean(spent)
    variances = (square - mean**2) + (1.5 * square - (1.5 * mean) ** 2)
    size = ab_test(spent, rows % 2).ratio().sample_size(detect=0.5)
    assert size == pytest.approx(2 * variances * (Z / (0.5 * mean)) ** 2, rel=0.08)


def test_a_plan_that_cannot_be_made_is_refused(estimates):
    effect, _ = estimates["difference"]
    for arguments, problem in [
        ({"detect": 0}, "other than 0"),
        ({"detect": np.nan}, "other than 0"),
        ({"detect": 5}, "one point is 0.01"),
        ({"detect": 0.1, "power": 80}, "power must lie between"),
    ]:
        with pytest.raises(ValueError, match=problem):
            effect.sample_size(**arguments)
    with pytest.raises(ValueError, match="not reliable"):
        Estimate.of(Scores.of([1.0, 2, 4])).sample_size(1)


@pytest.mark.filterwarnings("ignore:Sample ratio mismatch")
def test_the_guide_shows_what_its_examples_print(capsys):
    page = (Path(__file__).parents[2] / "docs/ab-tests.md").read_text()
    examples = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", page, re.DOTALL)
    number, names = re.compile(r"-?\d[\d,]*\.?\d*(?:e-\d+)?"), {}
    assert len(examples) == page.count("```python")
    for code, shown in examples:
        exec(code, names)
        printed = capsys.readouterr().out
        assert number.sub("", printed).split() == number.sub("", shown).split()
        found, expected = (
            [float(each.replace(",", "")) for each in number.findall(text)]
            for text in (printed, shown)
        )
        assert found == pytest.approx(expected, rel=0.05, abs=0.03)
