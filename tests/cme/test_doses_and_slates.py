import numpy as np
import pandas as pd
import pytest

from cme import PolicyEvaluator
from cme.policies import PlackettLucePolicy, Sampler, SoftmaxPolicy
from evaluation.simulated.doses import dose_curve, dose_curve_truth
from evaluation.simulated.slates import draw_slates

log = dose_curve(1500, 1, n_columns=4)
rng = np.random.default_rng(0)
users = rng.normal(size=(1200, 2))
items = pd.DataFrame(rng.normal(size=(6, 2)), index=[*"abcdef"])
positions = draw_slates(0.4 * users @ items.T.to_numpy(), 2, rng)[0]
slates, best = items.index.to_numpy()[positions], np.argsort(-users @ items.T.to_numpy())[:, :2]


def reward(chosen, discount=(1, 1)):
    return np.einsum("nd,nld,l->n", users, items.to_numpy()[chosen], discount)


def close(estimate, truth, within=0.5):
    return (
        estimate.diagnostics.reliable and abs(estimate.value - truth) < 3 * estimate.stderr < within
    )


@pytest.fixture(scope="module")
def doses():
    return PolicyEvaluator(random_state=0).fit(log.X, log.y, log.action)


@pytest.fixture(scope="module")
def ranker():
    y = reward(positions, (1, 0.6)) + rng.normal(size=1200)
    return PolicyEvaluator("kernel", random_state=0).fit(users, y, slates, item_features=items)


def test_dose_response_band_holds_the_curve(doses):
    curve = doses.dose_response([0, 0.5, 1, 9])
    grid, lower, upper = (part[:3] for part in curve.band())
    assert np.all((lower < dose_curve_truth(grid)) & (dose_curve_truth(grid) < upper))
    assert np.median(upper - lower) < 0.7
    assert curve.reliable.tolist() == [True, True, True, False]
    assert "no_overlap" in curve.estimates[-1].diagnostics.codes


def test_deterministic_and_stochastic_dose_rules(doses):
    assert close(doses.evaluate(lambda X: 0.5 + 0.3 * X[:, 0]), 0.85 + 0.09 + 0.3)
    noisy = doses.evaluate(Sampler(lambda X, rng: rng.normal(0.5, 0.6, len(X)), 4))
    assert close(noisy, 0.85 + 0.36)
    assert noisy.distribution.mean() == pytest.approx(1.21, abs=0.2)


def test_a_dose_never_given_to_such_rows():
    given = 3 * users[:, 0] + 0.3 * rng.normal(size=1200)
    fitted = PolicyEvaluator("kernel", random_state=0).fit(users, given + users[:, 1], given)
    assert not fitted.evaluate(0.0).diagnostics.reliable
    assert fitted.evaluate(3 * users[:, 0] + 0.2).diagnostics.reliable


def test_doses_of_two_dimensions():
    given = 0.5 * users + rng.normal(size=(1200, 2))
    y = given[:, 0] * given[:, 1] + users[:, 0] + 0.3 * rng.normal(size=1200)
    assert close(PolicyEvaluator(random_state=0).fit(users, y, given).evaluate([1.0, 0.5]), 0.5)


def test_densities_undo_a_hidden_logger():
    hidden, noise = rng.normal(size=(2, 1200))
    given = 0.6 * hidden + noise
    y = given + 2 * hidden
    told = PolicyEvaluator("kernel", random_state=0).fit(users, y, given, np.exp(-(noise**2) / 2))
    blind = PolicyEvaluator("kernel", random_state=0).fit(users, y, given)
    assert abs(told.evaluate(1.0).value - 1) < 0.45 < abs(blind.evaluate(1.0).value - 1)


def test_slates_as_ids_or_as_a_sampler(ranker):
    assert (ranker.action_type_, ranker.slate_kernel_) == ("slate", "position")
    assert close(ranker.evaluate(items.index.to_numpy()[best]), reward(best, (1, 0.6)).mean())
    policy = PlackettLucePolicy(np.eye(2), items, 2, n_draws=4)
    truth = np.mean(
        [reward(draw_slates(policy.scores(users), 2, rng)[0], (1, 0.6)) for _ in range(20)]
    )
    assert close(ranker.evaluate(policy), truth)


@pytest.mark.parametrize("kernel", ["mean", "position", "concatenation"])
def test_item_features_for_each_row(kernel):
    y, own = reward(positions) + np.sin(np.arange(1200)), np.tile(items.to_numpy(), (1200, 1, 1))
    evaluator = PolicyEvaluator("kernel", random_state=0, slate_kernel=kernel)
    by_id = evaluator.fit(users, y, positions, item_features=own).evaluate(best)
    by_features = evaluator.fit(users, y, items.to_numpy()[positions]).evaluate(
        items.to_numpy()[best]
    )
    assert by_id.value == pytest.approx(by_features.value)
    assert close(by_id, reward(best).mean())


def test_an_item_never_shown():
    more = pd.concat([items, items[:1].set_axis(["new"])])
    fitted = PolicyEvaluator("kernel", slate_kernel="mean").fit(
        users, reward(positions), slates, item_features=more
    )
    assert "no_overlap" in fitted.evaluate(["new", "b"]).diagnostics.codes


def test_errors(doses, ranker):
    cases = [
        (ranker, ["a", "z"], "item z, which item_features lacks"),
        (ranker, [["a", "b"]] * 1199 + [["a"]], "ragged: row 1199"),
        (ranker, "a", "slates of 2 items"),
        (ranker, np.full((1200, 3), "a"), r"slates of shape \(2,\)"),
        (doses, SoftmaxPolicy(np.zeros((4, 2))), "discrete actions, but the log's are continuous"),
        (doses, np.full((1500, 2), 0.5), "continuous doses of 1"),
        (doses, "mail", "continuous doses"),
    ]
    for evaluator, policy, message in cases:
        with pytest.raises(ValueError, match=message):
            evaluator.evaluate(policy)
    with pytest.raises(ValueError, match="not doses"):
        ranker.dose_response([1])


def test_skewed_doses():
    given = np.exp(0.5 * users[:, 0] + 1.3 * rng.normal(size=1200))
    fitted = PolicyEvaluator("kernel", random_state=0).fit(
        users, np.log(given) + 0.3 * np.sin(np.arange(1200)), given
    )
    assert close(fitted.evaluate(0.3), np.log(0.3), 0.1)
    assert not fitted.evaluate(0.0).diagnostics.reliable


def test_doses_are_matched_by_name():
    given = pd.DataFrame(rng.normal(size=(1200, 2)), columns=["p", "q"])
    fitted = PolicyEvaluator("kernel", random_state=0).fit(users, given.p + users[:, 0] / 9, given)
    swapped, expected = (
        pd.DataFrame({"q": [0.0] * 1200, "p": 1.0}),
        fitted.evaluate([1.0, 0.0]).value,
    )
    assert fitted.evaluate(Sampler(lambda X, rng: swapped, 1)).value == pytest.approx(expected)
    assert fitted.dose_response(swapped[:1]).values == pytest.approx([expected])


def test_items_whose_features_miss_their_quality():
    quality, genre = (
        np.array([0, 2, 0, 1, -1, -2.0]),
        pd.DataFrame({"genre": [*"xyxyxy"]}, index=items.index),
    )
    y = quality[positions].mean(axis=1) + 0.5 * rng.normal(size=1200)
    fitted = PolicyEvaluator("kernel", random_state=0, slate_kernel="mean").fit(
        users, y, slates, item_features=genre
    )
    assert close(fitted.evaluate(["b", "d"]), 1.5)


def test_a_printed_curve_says_why_a_dose_is_unreliable():
    x, dose, noise = np.random.default_rng(0).normal(size=(3, 200))
    curve = PolicyEvaluator("kernel", random_state=0).fit(x, dose + noise, dose).dose_response
    found = curve([0, 9])
    assert f"At 9.0: {found.estimates[1].diagnostics.warnings[0]}" in str(found)
    assert "At " not in str(curve([0]))
