"""Personal effects, against simulated truth and plain calculations."""

import json
import pickle
from dataclasses import replace
from functools import cache

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import approx_fprime, minimize
from scipy.stats import multivariate_normal

from cme import TreatmentEffect
from cme.compute import marginal
from cme.learning.personal.boxes import find_boxes
from cme.learning.personal.contrast import PairRows
from cme.learning.personal.model import EffectModel, forward_ridges
from cme.learning.personal.trends import trend
from evaluation.simulated.personal import WORLDS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def rmse(errors):
    return np.sqrt(np.mean(np.square(errors)))


def fit(X, y, treatment, settings=None, **narrow):
    effect = TreatmentEffect(random_state=0, outcome_model="kernel", **settings or {})
    return effect.fit(X, y, treatment, **narrow)


@cache
def fitted(name):
    log = WORLDS[name].draw(1500, seed=1)
    X = pd.DataFrame(log.X).add_prefix("x")
    return fit(X, log.y, log.action), X, WORLDS[name].effect(log.X)


@cache
def trial(n=900):
    """The effect is 1 + a."""
    rng = np.random.default_rng(2)
    X = pd.DataFrame({"a": rng.normal(size=n), "b": rng.normal(size=n)})
    treated = rng.random(n) < 0.5
    return X, X.b + treated * (1 + X.a) + 0.5 * rng.normal(size=n), treated


def contrast_of(x, z, groups=None):
    rows = np.arange(len(z))
    u = np.where(rows % 2, 0.5, -0.5)
    return PairRows(
        rows=rows,
        x=x,
        y=u * z,
        residuals=u * z,
        u=u,
        pseudo_outcome=z,
        weights=np.ones(len(z)),
        fold=rows % 5,
        third=rows % 3,
        groups=groups,
        outcome_effect=0 * z,
    )


def test_one_effect_for_all_shrinks_to_the_average():
    effect, X, truth = fitted("one effect for all")
    predicted, (low, high) = effect.predict(X), effect.predict_interval(X).T
    assert predicted.mean() == pytest.approx(effect.effect_.value)
    assert predicted.std() < effect.effect_.stderr
    assert np.mean((low < truth) & (truth < high)) > 0.9
    assert not effect.heterogeneity().differs
    assert effect.ranking().area.verdict == "no clear difference"


@pytest.mark.parametrize("name", ["Nie-Wager B", "steps"])
def test_real_differences_are_found(name):
    effect, X, truth = fitted(name)
    error, (low, high) = rmse(effect.predict(X) - truth), effect.predict_interval(X).T
    assert error < 0.45 * truth.std()
    assert np.mean((low < truth) & (truth < high)) > 0.85
    assert np.mean(high - low) / 2 < truth.std()
    assert np.all(effect.predict_interval(X, 0.5)[:, 0] > low)
    found = effect.heterogeneity()
    assert found.pvalue < 1e-4 and set(found.carriers) == {"x0", "x1"}
    assert found.columns.importance[:2].sum() > 0.9
    table = found.calibration
    assert table.predicted.is_monotonic_increasing and table.found[5] > table.upper[1]
    assert table.found.mean() == pytest.approx(effect.effect_.value)


def test_a_few_very_noisy_rows_do_not_pass_for_an_effect():
    errors = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((2000, 3))
        noise = np.where(x[:, 0] > 1.8, 40, 1) * rng.standard_normal(2000)
        [model] = EffectModel.fit([contrast_of(x, x[:, 1] + noise)]).pairs
        errors.append(np.std(model.by_ridge(x)[:, -1] - x[:, 1]))
        assert model.discount(x[x[:, 0] < 1.5]).mean() > 0.97
        assert model.discount.trust(x[x[:, 0] > 2.2]).mean() < 0.3
    assert np.mean(errors) < 0.7


def test_one_effect_for_all_on_a_heavy_tailed_outcome():
    rng = np.random.default_rng(1)
    X, treated = rng.standard_normal((2000, 3)), rng.random(2000) < 0.4
    y = np.exp(X[:, 0] + X[:, 1] / 2) * rng.lognormal(size=2000) + treated
    assert rmse(fit(X, y, treated).predict(X) - 1) < 1


def test_columns_that_act_only_together_are_found():
    X, y, treated = trial()
    effect = fit(X.assign(c=X.a[::-1].to_numpy()), y + treated * (X.a * X.b - X.a), treated)
    assert rmse(effect.predict(None) - 1 - X.a * X.b) < 0.35
    assert set(effect.heterogeneity().carriers) == {"a", "b"}


def test_the_learned_ranking_earns_nearly_what_the_true_one_does():
    effect, _, truth = fitted("Nie-Wager B")
    ranking, best = effect.ranking(), np.cumsum(np.sort(truth)[::-1]) / len(truth)
    assert abs(ranking.area.value - (best.mean() - best[-1] / 2)) < 3 * ranking.area.stderr
    assert abs(ranking.gain(0.3).value - best[449]) < 3 * ranking.gain(0.3).stderr
    assert ranking.gain(1).value == pytest.approx(effect.effect_.value)
    assert ranking.gain(1).stderr == pytest.approx(effect.effect_.stderr)
    assert ranking.curve.lower[0.3] < ranking.gain(0.3).interval()[0]
    assert ranking.area.scores.mean() == pytest.approx(ranking.area.value)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(2, 20), st.floats(0.01, 1), st.integers(0, 99))
def test_own_ranking_is_a_plain_sum_of_scores_with_ties_shared(levels, share, seed):
    effect, X, _ = fitted("Nie-Wager B")
    by = np.random.default_rng(seed).integers(levels, size=len(X))
    scores = pd.Series(effect.effect_.scores).groupby(by).transform("mean").to_numpy()
    curve = np.append(0, np.cumsum(scores[np.argsort(-by)])) / len(X)
    grid, ranking = np.linspace(0, 1, len(curve)), effect.ranking(by)
    assert ranking.gain(share).value == pytest.approx(np.interp(share, grid, curve))
    assert ranking.area.value == pytest.approx(np.trapezoid(curve, grid) - curve[-1] / 2, abs=1e-9)


def test_own_rankings_errors_match_the_bootstrap():
    effect, X, _ = fitted("Nie-Wager B")
    scores = effect.effect_.scores[np.argsort(-X.x0.to_numpy())]
    draws = np.sort(np.random.default_rng(0).integers(len(X), size=(1000, len(X))))
    curves, ranking = np.cumsum(scores[draws], axis=1) / len(X), effect.ranking("x0")
    areas = curves.mean(axis=1) - curves[:, -1] / 2
    assert ranking.area.sampling_error == pytest.approx(areas.std(), rel=0.07)
    assert ranking.gain(0.1).sampling_error == pytest.approx(curves[:, 149].std(), rel=0.07)


def test_a_folds_ranking_never_sees_that_fold_or_later_ones():
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(200, 2)), rng.normal(size=200)
    changed = z + 5 * x[:, 0] * (np.arange(200) % 5 >= 3)
    before, after = (forward_ridges(contrast_of(x, each)) for each in (z, changed))
    for fold in (1, 2, 3, 4):
        first, second = (ridges[fold].predict(x) for ridges in (before, after))
        assert np.array_equal(first, second) == (fold <= 3)


def test_the_trend_test_holds_its_level_with_groups():
    rng, groups = np.random.default_rng(0), np.arange(400) // 4
    pvalues = [
        trend(contrast_of(x[:, None], z, groups), x)
        for x, z in rng.normal(size=(1000, 2, 100))[:, :, groups]
    ]
    assert 0.03 < np.mean(np.less(pvalues, 0.05)) < 0.07


def test_the_variances_maximise_the_gaussian_marginal_likelihood(monkeypatch):
    rng = np.random.default_rng(0)
    phi = rng.normal(size=(30, 9))
    z = 2 * phi[:, 0] + phi[:, 8] + rng.normal(size=30)
    terms = {"sizes": np.array([1, 1, 6, 1]), "kinds": np.array([0, 0, 1, 3])}
    evidence = marginal.MarginalLikelihood(
        phi.T @ phi, phi.T @ z, z @ z, 30, prior_sizes=np.array([1, 2, 1, 0.1]), **terms
    )
    stds = np.repeat([marginal.KIND_STD, marginal.TERM_STD], 4)

    def covariance(fit):
        return fit.noise * (np.eye(30) + (phi * fit.scales**2) @ phi.T)

    def cost(logs):
        density = multivariate_normal(cov=covariance(evidence.solve(logs)))
        return 0.5 * np.sum((logs / stds) ** 2) - density.logpdf(z)

    logs = rng.normal(size=8)
    score, _ = evidence.score(logs, evidence.solve(logs))
    assert -score == pytest.approx(approx_fprime(logs, cost), abs=1e-4)

    monkeypatch.setattr(marginal, "SETTLED", 1e-9)
    found, best = evidence.maximise(np.zeros(4)), evidence.solve(minimize(cost, np.zeros(8)).x)
    assert found.scales == pytest.approx(best.scales, rel=0.05)
    prior = found.noise * np.diag(found.scales**2)
    gain = prior @ phi.T @ np.linalg.inv(covariance(found))
    assert found.coefficients == pytest.approx(gain @ z)
    assert found.covariance == pytest.approx(prior - gain @ phi @ prior)


def test_one_huge_outcome_buys_no_split_and_no_share():
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2000, 2)), rng.normal(size=2000)
    top = x[:, 0].argmax()
    z[top] = 100
    assert not find_boxes(contrast_of(x, z), np.arange(2))
    bold = 0.3 * x[:, 1] + 10 * (np.arange(2000) == top)
    assert EffectModel.fit([replace(contrast_of(x, z), outcome_effect=bold)]).shares[1] < 0.3


LABELS = {
    "quartiles": lambda p, X: pd.qcut(p, 4),
    "strings": lambda p, X: np.where(p > p.mean(), "mail", "leave"),
    "top": lambda p, X: p > np.quantile(p, 0.95),
    "extremes": lambda p, X: np.abs(p - p.mean()) > p.std(),
    "crossed": lambda p, X: (p > np.median(p)) & (X.x5 > 0),
    "blurred": lambda p, X: p + 0.2 * p.std() * X.x5 > p.mean(),
}


@pytest.mark.parametrize("kind", LABELS)
def test_subgroups_cut_by_our_predictions_are_unreliable(kind):
    effect, X, _ = fitted("one effect for all")
    with pytest.warns(UserWarning, match="own predictions"):
        groups = effect.subgroups(LABELS[kind](effect.predict(X), X))
    for found in groups.values():
        assert found.verdict == "unreliable" and "labels_from_outcome" in found.diagnostics.codes


@pytest.mark.parametrize("name", ["one effect for all", "Nie-Wager B"])
def test_our_predictions_are_no_ranking_of_their_own_rows_but_columns_are(name):
    effect, X, _ = fitted(name)
    with pytest.warns(UserWarning, match="own predictions"):
        assert effect.ranking(3 * effect.predict(X) - 1).area.verdict == "unreliable"
    for by in X.x0, X.x0 + X.x1:
        assert effect.ranking(by.to_numpy()).diagnostics.reliable
    for by in (X.x0 > 0, (X.x0 + X.x2 > 0).to_numpy()):
        assert all(found.diagnostics.reliable for found in effect.subgroups(by).values())


@pytest.mark.parametrize("name", ["one effect for all", "steps"])
def test_our_predictions_times_what_a_row_is_worth_are_still_ours(name):
    effect, X, _ = fitted(name)
    predicted, noise = effect.predict(X), np.random.default_rng(0).normal(size=len(X))
    spread = 2 * predicted.std() / abs(predicted.mean())
    for worth in np.exp(spread * noise), np.exp(spread * X.x5):
        assert effect.ranking(worth).diagnostics.reliable
        with pytest.warns(UserWarning, match="own predictions"):
            assert effect.ranking(predicted * worth).area.verdict == "unreliable"
        with pytest.warns(UserWarning, match="own predictions"):
            groups = effect.subgroups(predicted * worth > np.median(predicted * worth))
        assert not groups[True].diagnostics.reliable


def test_rows_outside_the_log_are_flagged_and_the_rest_stay_right():
    X, _, treated = trial()
    treated = treated & (X.a < 0.5)
    y = X.b + treated * (1 + X.a) + np.random.default_rng(0).normal(0, 0.5, len(X))
    effect = fit(X.assign(shop=np.where(X.b > 0, "north", "south")), y, treated)
    new = pd.DataFrame({"a": [-0.5, 1.5, -0.5, -0.5], "b": [1, 1, 50, 1]})
    new["shop"] = ["north", "north", "north", "west"]
    assert effect.supported(new).tolist() == [True, False, False, False]
    with pytest.warns(UserWarning, match="2 of 3 rows"):
        low, high = effect.predict_interval(new[:3]).T
    assert low[0] < 0.5 < high[0] < low[0] + 0.6 and np.all(high[1:] - low[1:] > 1.9)
    assert effect.ranking().area.verdict == "unreliable" and not effect.heterogeneity().differs


def test_several_arms():
    X, _, _ = trial()
    rng = np.random.default_rng(0)
    arm = rng.choice(["none", "mail", "call"], len(X))
    y = X.b + (arm == "mail") * X.a + (arm == "call") + rng.normal(0, 0.5, len(X))
    effect = fit(X, y, arm, {"control": "none"})
    mail, call = effect.predict(X, "mail"), effect.predict(X, "call")
    assert rmse(mail - X.a) < 0.2 and rmse(call - 1) < 0.15
    assert effect.predict(X, "none", "mail") == pytest.approx(-mail, abs=1e-6)
    best = np.argmax([mail, call], axis=0)
    with pytest.warns(UserWarning, match="own predictions"):
        assert not effect.subgroups(best, "mail")[0].diagnostics.reliable
    with pytest.raises(ValueError, match="Name one"):
        effect.predict(X)


def test_on_the_treated_with_propensities_and_lower_is_better():
    X, _, _ = trial()
    rng, chance = np.random.default_rng(0), np.where(X.a > 0, 0.75, 0.25)
    treated = rng.random(len(X)) < chance
    y = X.a + treated * X.a + rng.normal(0, 0.5, len(X))
    options = {"estimand": "att", "greater_is_better": False}
    effect = fit(X, y, treated, options, propensity=np.where(treated, chance, 1 - chance))
    assert rmse(effect.predict(X) - X.a) < 0.15
    assert effect.predict(X)[treated].mean() == pytest.approx(effect.effect_.value)
    ranking, lowest = effect.ranking(), np.sort(X.a[treated])[: treated.sum() // 4]
    assert ranking.area.value < 0 and ranking.area.verdict == "better"
    assert ranking.gain(0.25).value == pytest.approx(lowest.mean() / 4, abs=0.05)


def test_copies_of_a_row_in_one_group_add_no_confidence():
    X, y, treated = (part[:300] for part in trial())
    rows = np.repeat(np.arange(300), 4)
    copies = fit(X.to_numpy()[rows], y.to_numpy()[rows], treated[rows], groups=rows)
    plain, copied = (np.diff(e.predict_interval(X)).mean() for e in (fit(X, y, treated), copies))
    assert 0.75 < copied / plain < 1.4


def test_weights_choose_the_population_and_their_scale_changes_nothing():
    X, y, treated = trial()
    weights = np.where(X.b > 1, 0, np.where(X.a > 0, 3.0, 1.0))
    y = y + 10 * treated * (weights == 0)
    effect, scaled = (fit(X, y, treated, sample_weight=k * weights) for k in (1, 1000))
    kept = X[X.b < 0.8]
    assert rmse(effect.predict(kept) - 1 - kept.a) < 0.15
    assert scaled.predict(kept) == pytest.approx(effect.predict(kept), abs=1e-6)
    people = np.sort(np.repeat(1 + X.a.to_numpy(), weights.astype(int)))
    truth = people[len(people) // 2 :].sum() / len(people)
    assert effect.ranking("a").gain(0.5).value == pytest.approx(truth, abs=0.06)


def test_outcomes_that_are_missing_by_arm_and_context():
    X, y, treated = trial()
    lost = np.random.default_rng(0).random(len(X)) < np.where(treated & (X.b > 0), 0.6, 0.1)
    effect = fit(X, y.mask(lost), treated, {"missing_outcome": "adjust"})
    assert rmse(effect.predict(X) - 1 - X.a) < 0.15
    assert effect.heterogeneity().carriers == ["a"]


def test_with_no_context_everyone_has_the_average():
    X, y, treated = trial()
    effect = fit(None, y, treated)
    assert effect.predict(X[:3]) == pytest.approx([effect.effect_.value] * 3)
    assert effect.predict_interval(None)[0] == pytest.approx(effect.effect_.interval())
    assert effect.ranking(X.a).area.verdict == "better"
    for ask in (effect.heterogeneity, effect.ranking):
        with pytest.raises(ValueError, match="no column that varies"):
            ask()


def test_dask_gives_what_pandas_does():
    X, y, treated = trial()
    lazy = dd.from_pandas(X, npartitions=3)
    first, second = fit(X, y, treated), fit(lazy, y, treated)
    assert not second._models.effects  # nothing is fitted until it is asked for
    assert second.predict(lazy) == pytest.approx(first.predict(X), abs=1e-4)
    assert second.ranking().area.value == pytest.approx(first.ranking().area.value, abs=1e-4)


def test_unreliable_effects_give_the_reason_and_not_a_lesser_warning():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"customer_id": np.arange(400), "x": rng.normal(size=400)})
    treated = np.arange(400) % 40 > 0
    with pytest.warns(UserWarning, match="looks like an id"):
        effect = fit(X, rng.normal(size=400), treated)
    lesser, reason = effect.effect_.diagnostics.warnings
    assert (lesser.code, reason.code) == ("odd_column", "few_rows")
    with pytest.warns(UserWarning, match="not reliable") as caught:
        effect.predict(X)
    assert reason in str(caught[0].message)


@pytest.mark.parametrize("y", [np.arange(12.0) % 5, np.ones(12)], ids=["varied", "constant"])
def test_a_tiny_log_answers_without_confidence(y):
    X = np.arange(12.0)[:, None]
    effect = fit(X, y, np.arange(12) % 2)
    with pytest.warns(UserWarning, match="not reliable"):
        assert np.isfinite(effect.predict_interval(X)).all()
    assert not effect.heterogeneity().differs and not effect.ranking().diagnostics.reliable


def test_results_print_pickle_and_refuse_bad_input():
    effect, X, _ = fitted("Nie-Wager B")
    ranking, found = effect.ranking(), effect.heterogeneity()
    assert "top 30%" in repr(ranking) and "'x0', 'x1'" in repr(found)
    assert len(json.loads(json.dumps(ranking.to_dict()))["curve"]) == 20
    assert json.loads(json.dumps(found.to_dict()))["columns"][0]["column"] == "x0"
    assert pickle.loads(pickle.dumps(ranking)).curve.equals(ranking.curve)
    assert pickle.loads(pickle.dumps(effect)).ranking().area.value == ranking.area.value
    assert not ranking.gain(0.005).diagnostics.reliable
    for call, words in [
        (lambda: ranking.gain(30), "0.3 for the top 30%"),
        (lambda: effect.ranking(np.ones(3)), "3 rows"),
        (lambda: effect.ranking(np.where(X.x0 > 0, np.nan, 1)), "by"),
        (lambda: effect.ranking(np.full(len(X), 0.3) + 1e-17 * X.x0), "ranks no one"),
        (lambda: effect.ranking(X), "one number a row"),
        (lambda: effect.ranking("x00"), "x0"),
        (lambda: effect.predict_interval(X, 95), "between 0 and 1"),
        (lambda: effect.predict(X.drop(columns="x1")), "x1"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
