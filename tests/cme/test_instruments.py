"""Instruments and proxies, against simulators, closed forms and textbook estimators."""

import pickle
import re

import array_api_strict
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import t as student
from scipy.stats import ttest_ind

from cme import InputError, InstrumentalEffect, ProximalEffect
from cme.compute.backend import Backend
from cme.kernels import Gaussian, Linear
from evaluation import LinearTwoStage
from evaluation.simulated.hidden_causes import cost_shock, encouragement, two_causes, two_proxies

WAVE, OFFER, PROXIES = cost_shock(2000, 1, "wave"), encouragement(1500, 1), two_proxies(1500, 1)
SMALL = cost_shock(400, 2)


def columns(log, **changes):
    return {name: value for name, value in vars(log).items() if name != "truth"} | changes


def fit(log, **changes):
    if hasattr(log, "instrument"):
        return InstrumentalEffect(0, outcome_model="kernel").fit(**columns(log, **changes))
    return ProximalEffect(0).fit(**columns(log, **changes))


def covers(estimate, truth):
    low, high = estimate.interval(0.99)
    return estimate.diagnostics.reliable and low < truth < high


def warned(estimate, code):
    return not estimate.diagnostics.reliable and code in estimate.diagnostics.codes


@pytest.fixture(scope="module")
def wave():
    return fit(WAVE)


@pytest.fixture(scope="module")
def offer():
    return fit(OFFER)


def test_the_curve_is_found_where_a_line_fails(wave):
    doses = np.linspace(-2, 2, 7)
    curve, slope = wave.dose_response(doses), LinearTwoStage().fit(**columns(WAVE)).effect_.value
    line = WAVE.y.mean() + slope * (doses - WAVE.treatment.mean())
    errors = [np.linalg.norm(values - WAVE.truth(doses)) for values in (curve.values, line)]
    assert errors[0] < errors[1] / 2.5
    assert all(map(covers, curve.estimates, WAVE.truth(doses)))
    assert "only through the treatment" in repr(curve)


def test_a_corner_is_not_rounded_off():
    rng, n, doses = np.random.default_rng(0), 4000, np.array([-0.6, 0.4, 1.4])
    shock, hidden = rng.normal(size=(2, n))
    dose = shock + 0.7 * hidden
    y = 1.5 * np.abs(dose - 0.4) + hidden + 0.5 * rng.normal(size=n)
    curve = InstrumentalEffect(0).fit(None, y, dose, shock).dose_response(doses)
    assert curve.values == pytest.approx([1.5, 0, 1.5], abs=0.2)
    assert all(map(covers, curve.estimates, [1.5, 0, 1.5]))


@pytest.mark.parametrize(
    "truth",
    [lambda dose: 1.5 * (dose > 0.3), lambda dose: 2 * np.clip(dose, -0.1, 0.7)],
    ids=["a jump", "two corners"],
)
def test_a_jump_or_a_second_corner_is_not_rounded_off(truth):
    shock, hidden, noise = np.random.default_rng(0).normal(size=(3, 4000))
    dose, doses = shock + 0.7 * hidden, np.array([-1, -0.1, 0.7, 1.5])
    model = InstrumentalEffect(0).fit(None, truth(dose) + hidden + 0.5 * noise, dose, shock)
    curve = model.dose_response(doses)
    assert curve.values == pytest.approx(truth(doses), abs=0.15)
    assert all(map(covers, curve.estimates, truth(doses)))
    is_jump = truth(0.31) - truth(0.29) > 1
    assert warned(model.effect(0.31, control=0.29), "dose_at_jump") == is_jump


def test_a_jump_of_the_hidden_cause_is_not_taken_for_the_dose_s():
    """Those who would get a dose above 0 get 1 more, so the ordinary regression breaks there."""
    shock, hidden, noise = np.random.default_rng(0).normal(size=(3, 4000))
    dose = shock + 0.5 * hidden + (shock + 0.5 * hidden > 0)
    model = InstrumentalEffect(0).fit(None, dose + 2 * hidden + 0.3 * noise, dose, shock)
    step = model.effect(1.5, control=-0.5)
    assert covers(step, 2) and step.value == pytest.approx(2, abs=0.4)


def test_a_line_gets_narrow_intervals_for_small_steps_and_whole_doses():
    shock, hidden, noise = np.random.default_rng(0).normal(size=(3, 3000))
    dose = shock + hidden
    model = InstrumentalEffect(0).fit(None, 2 * dose + 2 * hidden + noise, dose, shock)
    step = model.effect(0.1, control=0)
    assert covers(step, 0.2) and step.stderr < 0.05

    dose = np.clip(np.round(dose + 3), 0, 6)
    model = InstrumentalEffect(0).fit(None, 2 * dose + 2 * hidden + noise, dose, shock)
    assert covers(model.effect_, 2) and model.effect_.stderr < 0.1
    errors = [model.shift(1 + nudge).stderr for nudge in (-1e-6, 0, 1e-6)]
    assert errors == pytest.approx([errors[1]] * 3, rel=1e-3)


def test_a_rare_outcome_warns_once():
    rng, n = np.random.default_rng(0), 600
    shock, hidden = rng.normal(size=(2, n))
    effect = InstrumentalEffect(0).fit(None, np.arange(n) < 4, shock + hidden > 0, shock).effect_
    assert [each.code for each in effect.diagnostics.warnings].count("few_events") == 1


def test_a_dose_or_a_level_that_some_contexts_never_get_is_marked():
    rng, n = np.random.default_rng(0), 1000
    shock, hidden, noise = rng.normal(size=(3, n))
    is_adult = rng.random(n) < 0.5
    dose = 4 * is_adult + 0.5 * (shock + hidden)
    model = InstrumentalEffect(0).fit(is_adult, dose + hidden + noise, dose, shock)
    assert model.effect_.reliable and model.shift(0.2).reliable
    for found in model.effect(4, 0), model.shift(4):
        assert "no_overlap" in found.diagnostics.codes
    assert model.effect(4, 0).diagnostics.unsupported_share == pytest.approx(0.5, abs=0.05)

    taken = is_adult & (shock + hidden > 0)
    effect = InstrumentalEffect(0).fit(is_adult, taken + hidden + noise, taken, shock).effect_
    assert "no_overlap" in effect.diagnostics.codes


def test_slopes_shifts_and_contrasts(wave):
    dose = WAVE.treatment
    assert covers(wave.effect_, np.mean(2 * np.cos(dose)))
    assert covers(wave.shift(0.5), np.mean(WAVE.truth(dose + 0.5) - WAVE.truth(dose)))
    assert covers(contrast := wave.effect(1, -1), 4 * np.sin(1))
    low, high, close = wave.dose_response([-1, 1, 1.001]).estimates
    assert (high - low).stderr == pytest.approx(contrast.stderr)
    assert 0 < (close - high).bias_allowance < high.bias_allowance / 20
    assert contrast.scores.mean() == pytest.approx(contrast.value)


def test_a_linear_world_gets_two_stage_least_squares_where_least_squares_is_biased():
    rng, n = np.random.default_rng(0), 3000
    x, instrument, hidden, noise = rng.normal(size=(4, n))
    dose = instrument + x + hidden
    y = 2 * dose - x + 2 * hidden + noise
    phi, psi = np.c_[dose, np.ones(n), x], np.c_[instrument, np.ones(n), x]
    inverse = np.linalg.inv(psi.T @ phi)
    beta = inverse @ psi.T @ y
    influence = n * (psi @ inverse[0]) * (y - phi @ beta)
    stderr = influence.std() / n**0.5
    assert np.linalg.lstsq(phi, y)[0][0] > 2 + 10 * stderr

    effect = InstrumentalEffect(0).fit(x[:, None], y, dose, instrument).effect_
    assert covers(effect, 2)
    assert effect.value == pytest.approx(beta[0], abs=stderr / 2)
    assert np.corrcoef(effect.scores, influence)[0, 1] > 0.95
    assert effect.scores.std() == pytest.approx(influence.std(), rel=0.1)


def test_many_instruments_do_not_draw_the_effect_toward_least_squares():
    """With 30 weak instruments, two-stage least squares keeps much of the confounding."""
    errors = []
    for seed in range(8):
        rng, n = np.random.default_rng(seed), 600
        instruments, hidden = rng.random((n, 30)) < 0.5, rng.normal(size=n)
        dose = 0.15 * (instruments - 0.5).sum(axis=1) + hidden
        y = dose + 2 * hidden + rng.normal(size=n)
        psi = np.c_[instruments, np.ones(n)]
        predicted = psi @ np.linalg.lstsq(psi, dose)[0]
        effect = InstrumentalEffect(0).fit(None, y, dose, 1 * instruments).effect_
        errors.append([effect.value - 1, np.polyfit(predicted, y, 1)[0] - 1, effect.stderr])
    bias, textbook_bias, stderr = np.mean(errors, axis=0)
    assert abs(bias) < min(textbook_bias / 2, 3 * stderr / 8**0.5)


def test_a_contrast_is_as_unsupported_as_its_weaker_level():
    is_barred = PROXIES.X[:, 0] > 0.5
    model = fit(PROXIES, treatment=np.where(is_barred, 0, PROXIES.treatment))
    for effect in model.effect(1, 0), model.effect(0, 1):
        assert effect.diagnostics.unsupported_share == pytest.approx(is_barred.mean(), abs=0.05)


def test_a_faint_second_cause_widens_the_interval():
    """A narrow interval here would lie well above the truth."""
    faint, clear = (fit(two_causes(1500, 0, strength)).effect_ for strength in (0.1, 1.0))
    assert covers(clear, 1) and not clear.diagnostics.warnings
    assert warned(faint, "faint_cause")
    assert abs(faint.value - 1) < 2.5 * faint.stderr and faint.stderr > 1.5 * clear.stderr


def test_the_baseline_is_the_textbook_estimator():
    phi, psi = (np.c_[v, np.ones(400), SMALL.X] for v in (SMALL.treatment, SMALL.instrument))
    inverse = np.linalg.inv(psi.T @ phi)
    beta = inverse @ psi.T @ SMALL.y
    stderr = np.linalg.norm((psi @ inverse[0]) * (SMALL.y - phi @ beta))
    found = LinearTwoStage().fit(**columns(SMALL)).effect_
    assert (found.value, found.stderr) == pytest.approx((beta[0], stderr * (400 / 399) ** 0.5))
    ordinary = LinearTwoStage().fit(**columns(SMALL, instrument=None)).effect_
    assert ordinary.value == pytest.approx(np.linalg.lstsq(phi, SMALL.y)[0][0])
    assert fit(SMALL).effect_.value == pytest.approx(beta[0], abs=stderr)


def test_compliers_their_share_and_how_they_differ():
    rng, n = np.random.default_rng(0), 2000
    young, hidden, offered = rng.random((3, n)) < 0.5
    complies = rng.random(n) < np.where(young, 0.8, 0.2)
    taken = np.where(complies, offered, hidden)
    y = np.where(complies, 2, -1) * taken + 3 * hidden + rng.normal(size=n)
    X = pd.DataFrame({"age": np.where(young, "young", "old"), "noise": rng.normal(size=n)})
    # The first level of the instrument, and of the treatment, is the active one.
    model = InstrumentalEffect(0, control="no", outcome_model="kernel")
    model.fit(X, y, np.where(taken, "aye", "no"), np.where(offered, "asked", "left"))
    people = model.compliers_
    assert covers(model.effect_, 2) and covers(people.share, 0.5)
    assert covers(model.intention_to_treat_, 1) and model.effects_["aye"] is model.effect_
    assert (people.always_takers, people.never_takers) == pytest.approx((0.25, 0.25), abs=0.04)
    age, noise = people.profile.itertuples()
    wanted = (0.8, 0.2) if age.Index == "age = young" else (0.2, 0.8)
    assert (age.compliers, age.others) == pytest.approx(wanted, abs=0.06)
    assert abs(noise.difference) < 3 * noise.stderr < 0.3


def test_the_offer_is_adjusted_for_the_context(offer):
    assert covers(offer.effect_, truth := OFFER.truth(1.0))
    assert LinearTwoStage().fit(**columns(OFFER)).effect_.interval()[0] > truth
    copy = pickle.loads(pickle.dumps(offer.effect_))
    assert copy.interval() == offer.effect_.interval() and copy.by_row is None


@given(st.floats(0.5, 0.999))
def test_the_interval_ends_where_the_anderson_rubin_test_rejects(offer, level):
    effect, outcome = offer.effect_, offer.intention_to_treat_.scores
    critical = student.ppf((1 + level) / 2, effect.degrees_of_freedom)
    critical *= effect.stderr / effect.sampling_error  # the allowance for bias
    for end in effect.interval(level):
        left = outcome - end * offer.compliers_.share.scores
        assert abs(left.mean()) / left.std() * 1500**0.5 == pytest.approx(critical, rel=0.03)


def test_an_offer_that_passes_the_check_by_luck_is_still_covered():
    """The first stage's F is about 7 on average, and the hidden cause is strong."""
    hidden, noise = np.random.default_rng(0).normal(size=(2, 400, 400))
    offered = np.arange(400) % 2
    taken = 1 * (hidden + 0.32 * offered > 0.16)
    untreated = 2 * np.sign(hidden) + 0.3 * noise
    lucky = np.flatnonzero(ttest_ind(taken[:, 1::2], taken[:, ::2], axis=1).statistic ** 2 > 21)
    plain = ttest_ind(untreated[lucky, 1::2], untreated[lucky, ::2], axis=1)
    assert np.mean(plain.pvalue > 0.05) < 0.6  # Anderson and Rubin's test of the true effect
    covered = []
    for run in lucky:
        effect = (
            InstrumentalEffect(0)
            .fit(None, taken[run] + untreated[run], taken[run], offered)
            .effect_
        )
        low, high = effect.interval()
        assert effect.reliable and (effect.pvalue > 0.05) == (low < 0 < high)
        covered.append(low < 1 < high)
    assert np.mean(covered) > 0.8


def test_what_moves_no_one_is_unreliable():
    effect = fit(encouragement(500, 0, strength=0)).effect_
    assert warned(effect, "weak_instrument") and effect.interval() == (-np.inf, np.inf)
    assert effect.to_dict()["interval"] == [None, None]
    assert warned(fit(cost_shock(500, 0, strength=0)).effect_, "weak_instrument")
    assert warned(fit(two_proxies(500, 0, strength=0)).effect_, "weak_proxies")


@pytest.mark.parametrize(
    ("is_unmoved", "where"),
    [
        (lambda X: X.age < 0, "age is low"),
        (lambda X: X.age.abs() < 0.7, "age is near its mean"),
        (lambda X: X.region == "south", "region = south"),
    ],
)
def test_an_instrument_that_leaves_some_contexts_unmoved_cannot_speak_for_them(is_unmoved, where):
    rng, n = np.random.default_rng(0), 2000
    age, shock, hidden, noise = rng.normal(size=(4, n))
    X = pd.DataFrame({"age": age, "region": rng.choice(["north", "south", "west"], n)})
    unmoved = is_unmoved(X).to_numpy()
    dose = 2 * shock * ~unmoved + hidden
    y = np.where(unmoved, 3, 1) * dose + hidden + noise
    effect = InstrumentalEffect(0).fit(X, y, dose, shock).effect_
    assert warned(effect, "weak_instrument") and f"where {where}," in repr(effect)
    share = int(re.search(r"in (\d+)% of the rows", repr(effect))[1]) / 100
    assert share == pytest.approx(unmoved.mean(), abs=0.05)


def test_an_instrument_may_be_weaker_or_turn_round_in_some_contexts():
    rng, n = np.random.default_rng(0), 3000
    shock, hidden, noise = rng.normal(size=(3, n))
    kind = rng.integers(3, size=n)
    dose = np.array([2, 0.6, -2])[kind] * shock + hidden
    y = np.array([1, 3, 2])[kind] * dose + hidden + noise
    assert covers(InstrumentalEffect(0).fit(kind.astype(str), y, dose, shock).effect_, 2)


@pytest.mark.parametrize("noise_left", [0, 1], ids=["filled with 0", "pure noise"])
def test_proxies_that_say_nothing_in_one_region_leave_it_confounded(noise_left):
    rng, n = np.random.default_rng(0), 2000
    hidden, whim, noise = rng.normal(size=(3, n))
    is_north, errors = rng.random(n) < 0.5, 0.6 * rng.normal(size=(2, n))
    proxies = np.where(is_north, hidden + errors, noise_left * errors)
    X, taken = pd.DataFrame({"north": is_north}), hidden + whim > 0
    effect = ProximalEffect(0).fit(X, taken + 2 * hidden + noise, taken, *proxies).effect_
    assert warned(effect, "weak_proxies") and "north" in repr(effect)


def test_a_subgroup_that_fixes_the_whole_context_is_a_log_without_one():
    rng, n = np.random.default_rng(0), 1200
    shock, hidden, noise = rng.normal(size=(3, n))
    region, dose = rng.choice(["north", "south", "west"], n), shock + hidden
    y = dose + hidden + noise
    model = InstrumentalEffect(0).fit(pd.DataFrame({"region": region}), y, dose, shock)
    for name, effect in model.subgroups("region").items():
        rows = region == name
        wald = np.cov(y[rows], shock[rows])[0, 1] / np.cov(dose[rows], shock[rows])[0, 1]
        assert effect.value == pytest.approx(wald, abs=0.05) and effect.stderr < 0.15


def test_a_trial_in_which_the_arm_all_but_decides_the_treatment_is_not_refused():
    rng, n = np.random.default_rng(0), 1500
    lottery, hidden, noise = rng.normal(size=(3, n))
    offered = lottery > 0
    all_but_one = offered & (np.arange(n) != offered.argmax())
    doses = offered * (2 + np.tanh(hidden))
    for treatment, instrument in (all_but_one, offered), (doses, offered), (offered, lottery):
        model = InstrumentalEffect(0, outcome_model="kernel")
        assert covers(model.fit(None, treatment + hidden + noise, treatment, instrument).effect_, 1)


def test_doses_out_of_reach():
    rng, n = np.random.default_rng(0), 1500
    shock, hidden = rng.normal(size=(2, n))
    dose = np.where(rng.random(n) < 0.5, 2 * np.tanh(shock + 0.3 * hidden), 6 + hidden)
    model = InstrumentalEffect(0).fit(None, dose + hidden, dose, shock)
    moved, unmoved, absent = model.dose_response([0, 6, 20]).estimates
    assert covers(moved, 0) and warned(unmoved, "dose_not_moved") and warned(absent, "no_overlap")
    assert not model.shift(0.1).diagnostics.reliable
    short = InstrumentalEffect(0).fit(
        None, SMALL.y[:200], SMALL.treatment[:200], SMALL.instrument[:200]
    )
    assert short.effect_.diagnostics.reliable and warned(short.shift(3), "no_overlap")


def test_no_overlap():
    rule = SMALL.X[:, 0] + SMALL.X[:, 1]
    assert warned(fit(SMALL, instrument=rule).effect_, "no_overlap")
    offered = rule > 0
    taken = offered & (SMALL.X[:, 2] > -1)
    assert warned(fit(SMALL, instrument=offered, treatment=taken).effect_, "no_overlap")
    log = two_proxies(400, 0)
    assert warned(fit(log, treatment=log.X[:, 0] + log.X[:, 1] > 0).effect_, "no_overlap")


@pytest.mark.parametrize("leak", [0, 0.6])
def test_spare_instruments_are_tested(leak):
    model = fit(cost_shock(600, 0, n_instruments=3, leak=leak))
    assert model.agreement_.degrees_of_freedom == 2
    assert warned(model.effect_, "instruments_disagree") if leak else covers(model.effect_, -0.8)


def test_levels_need_an_instrument_for_each():
    rng, n = np.random.default_rng(0), 1500
    names, hidden, offered = np.array(["a", "b", "c"]), rng.normal(size=n), rng.integers(3, size=n)
    code = np.where(hidden > 0.7, 2, offered)
    y = np.array([0, 1, -1])[code] + 2 * hidden
    model = InstrumentalEffect(0).fit(None, y, names[code], names[(offered + 1) % 3])
    assert covers(model.effects_["b"], 1) and covers(model.effects_["c"], -1)
    assert model.agreement_ is None and not hasattr(model, "effect_")
    lone = np.c_[offered == 1, rng.random(n) < 0.5]
    assert warned(model.fit(None, y, names[code], lone).effects_["c"], "weak_instrument")


def test_an_offer_that_moves_an_amount():
    offered = SMALL.instrument[:, 0] > 0
    model = fit(SMALL, instrument=offered)
    assert covers(model.effect_, -0.8) and covers(model.effect(1, -1), -1.6)


def test_proxies_remove_a_curved_hidden_cause():
    model = fit(PROXIES)
    assert covers(model.effect_, 1) and model.effect_.stderr < 0.12
    assert LinearTwoStage().fit(**columns(PROXIES)).effect_.interval()[0] > 1
    assert all(map(covers, model.dose_response([0, 1]).estimates, [0, 1]))
    assert "treatment proxy" in repr(model.effect_)
    doses = fit(two_proxies(1000, 1, continuous=True, n_proxies=2)).dose_response([-1.5, 1])
    assert all(map(covers, doses.estimates, 2 * np.sin([-1.5, 1])))


def test_weights_choose_the_population():
    rng, n = np.random.default_rng(0), 1000
    shock, hidden = rng.normal(size=(2, n))
    kind, dose = rng.random(n) < 0.5, shock + hidden
    y, weights = np.where(kind, 3, 1) * dose + hidden, np.where(kind, 3.0, 1.0)
    one, other = (
        InstrumentalEffect(0).fit(kind, y, dose, shock, sample_weight=weights * scale).effect_
        for scale in (1, 50)
    )
    assert covers(one, 2.5) and one.stderr < 0.08 and one.value == pytest.approx(other.value)


def test_copies_of_a_row_count_once():
    rows, single = np.repeat(np.arange(400), 4), fit(SMALL).effect_
    copied = fit(SMALL, **{k: v[rows] for k, v in columns(SMALL).items()}, groups=rows).effect_
    assert 0.8 < copied.stderr / single.stderr < 1.5
    assert copied.value == pytest.approx(single.value, abs=single.stderr)


def test_units_dask_and_devices_change_nothing():
    frame = pd.DataFrame(SMALL.X).add_prefix("x")
    frame = frame.assign(y=SMALL.y, t=SMALL.treatment, z=SMALL.instrument[:, 0])
    usual = fit(SMALL).effect_

    def same(effect, factor=1):
        wanted = usual.value * factor, usual.stderr * factor
        return (effect.value, effect.stderr) == pytest.approx(wanted, rel=1e-4)

    parts = dd.from_pandas(frame, npartitions=2)
    assert same(
        InstrumentalEffect(0).fit(parts[["x0", "x1", "x2"]], parts.y, parts.t, parts[["z"]]).effect_
    )
    scaled = {"y": 1e6 * SMALL.y + 7, "treatment": 1e3 * SMALL.treatment + 5}
    assert same(fit(SMALL, instrument=SMALL.instrument / 1e4, **scaled).effect_, 1e3)
    device = Backend(array_api_strict.empty(0, device=array_api_strict.Device("device1")))
    assert same(fit(SMALL, X=device.put(SMALL.X)).effect_)


def test_a_kernel_sets_what_is_adjusted_for():
    def effect(kernel):
        return InstrumentalEffect(0, kernel=kernel).fit(**columns(SMALL)).effect_

    assert covers(effect(Linear()), -0.8)
    assert not covers(effect(Gaussian(columns=[2])), -0.8)


@pytest.mark.parametrize(
    ("log", "changes", "message"),
    [
        (SMALL, {"instrument": np.ones(400)}, "instrument is constant"),
        (SMALL, {"instrument": None}, "instrument is missing"),
        (SMALL, {"instrument": 2 * SMALL.treatment + 1}, "no instrument is needed"),
        (SMALL, {"instrument": -SMALL.y}, "y and instrument hold the same"),
        (SMALL, {"instrument": SMALL.X[:, 1]}, "Column 1 of X and instrument"),
        (SMALL, {"instrument": SMALL.y[:9]}, "instrument has 9 rows"),
        (SMALL, {"instrument": np.r_[np.nan, SMALL.y[:-1]]}, "instrument is not a finite.* row 0"),
        (SMALL, {"instrument": np.arange(400).astype(str)}, "400 levels"),
        (SMALL, {"treatment": np.zeros(400)}, "treatment is constant"),
        (SMALL, {"y": np.c_[SMALL.y, SMALL.y**2]}, "y must be one column"),
        (OFFER, {"instrument": np.where(OFFER.treatment, "a", "b")}, "no instrument is needed"),
        (OFFER, {"treatment": np.tile(list("abc"), 500)}, "only two levels"),
        (PROXIES, {"outcome_proxy": None}, "outcome_proxy is needed beside treatment_proxy"),
        (PROXIES, {"treatment_proxy": None}, "treatment_proxy is needed beside outcome_proxy"),
        (PROXIES, {"outcome_proxy": PROXIES.treatment_proxy}, "hold the same values"),
        (PROXIES, {"outcome_proxy": PROXIES.treatment_proxy.round()}, "scale or rounding"),
        (PROXIES, {"treatment_proxy": PROXIES.outcome_proxy > 0}, "scale or rounding"),
        (PROXIES, {"outcome_proxy": pd.qcut(PROXIES.y, 3, list("bca"))}, "y and outcome_proxy"),
        (SMALL, {"instrument": np.exp(-SMALL.treatment)}, "rounding.*no instrument is needed"),
        (SMALL, {"instrument": SMALL.treatment.round(1)}, "rounding.*no instrument is needed"),
    ],
)
def test_bad_input_is_named(log, changes, message):
    with pytest.raises(InputError, match=message):
        fit(log, **changes)


def test_questions_without_an_answer(wave, offer):
    for ask, message in [
        (lambda: offer.dose_response([0, 1]), "compliers"),
        (lambda: wave.dose_response([]), "at least one"),
        (lambda: wave.dose_response([np.nan]), "finite"),
        (lambda: wave.shift(0), "not 0"),
        (wave.effect, "Name the two"),
    ]:
        with pytest.raises(InputError, match=message):
            ask()
    for ask in offer.effect_.sensitivity, lambda: wave.effect_.distribution:
        with pytest.raises(ValueError, match="a mean alone"):
            ask()


@pytest.mark.filterwarnings("ignore:The outcome")
def test_a_few_rich_rows_do_not_swamp_the_slope():
    n, errors, limits = 600, [], []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(n, 5))
        hidden, shock = rng.normal(size=(2, n))
        X[:, 0] = income = rng.lognormal(0, 0.8, n)
        wealth = income**1.5 * (1 + (X[:, 1] > 0)) * rng.lognormal(0, 0.8, n)
        instrument = np.log(income) + shock
        dose = instrument + hidden + rng.normal(size=n)
        found = InstrumentalEffect(seed).fit(X, 0.5 * dose + hidden + wealth, dose, instrument)
        errors.append(found.effect_.value - 0.5)
        # The error of the plain ratio, for one who knew the instrument's random part.
        limits.append(np.std(shock * (hidden + wealth - wealth.mean())) / n**0.5)
    assert np.linalg.norm(errors) < 2 * np.linalg.norm(limits)


@pytest.mark.filterwarnings("ignore:Rows with the same value")
@pytest.mark.parametrize(
    ("shock", "is_grouped", "is_flagged"), [(1, False, True), (1, True, False), (0, False, False)]
)
def test_an_instrument_set_by_market_needs_groups_if_markets_have_shocks(
    shock, is_grouped, is_flagged
):
    rng, n = np.random.default_rng(0), 1000
    market = rng.integers(50, size=n)
    cost, demand = rng.normal(size=(2, 50))[:, market]
    hidden = shock * demand + rng.normal(size=n)
    price = 2 * cost + hidden + rng.normal(size=n)
    groups = market if is_grouped else None
    found = InstrumentalEffect(0).fit(None, hidden - price, price, cost, groups=groups).effect_
    assert ("shared_shocks" in found.diagnostics.codes) == is_flagged
    assert is_flagged or (found.reliable and abs(found.value + 1) < 3 * found.stderr)
