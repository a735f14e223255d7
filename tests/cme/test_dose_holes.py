"""Doses that a whole group never got."""

import numpy as np
import pandas as pd
import pytest

import cme
from cme.nuisance.holes import DoseHoles

rng, n = np.random.default_rng(0), 3000
X = pd.DataFrame({"age": rng.integers(18, 80, n), "spend": rng.lognormal(3, 1, n)})
is_small, is_young = X.spend.to_numpy() < 20, X.age.to_numpy() < 28
capped = np.where(is_small, 15, 30) * rng.random(n)
never = np.where(~is_young & (rng.random(n) < 0.7), rng.uniform(1, 30, n), 0)
noise = 0.5 * rng.normal(size=n)


def past_the_cap(dose):
    """Small customers lose by a dose over 15, which the log cannot show."""
    return 0.1 * dose - 0.4 * is_small * np.maximum(dose - 15, 0)


def harms_the_young(dose):
    return np.where(is_young, -0.4, 0.1) * dose


@pytest.mark.parametrize(
    ("logged", "group", "column", "tried"),
    [(capped, is_small, "spend", 13.0), (never, is_young, "age", 0.0)],
)
def test_a_dose_that_a_group_never_got_is_unreliable(logged, group, column, tried):
    evaluator = cme.PolicyEvaluator("kernel", random_state=0).fit(X, 0.1 * logged + noise, logged)
    checks = evaluator.evaluate(18.0).diagnostics
    assert "no_overlap" in checks.codes and column in checks.warnings[0]
    assert checks.unsupported_share == pytest.approx(group.mean(), abs=0.02)
    assert evaluator.evaluate(np.where(group, tried, 18.0)).reliable


def lacking(x, dose, asked):
    """The rows for which the dose that is `asked` lies in a hole."""
    line = np.column_stack([np.ones(len(x)), x])
    vectors = ((dose - dose.mean()) / dose.std())[:, None]
    expected = line @ np.linalg.lstsq(line, vectors)[0]
    holes = DoseHoles.fit(x, vectors, expected=expected[None], seed=0, clustering=1.0)
    standard = np.full((len(x), 1, 1), (asked - dose.mean()) / dose.std())
    return holes.lack(standard, holes.inside)[:, 0]


def test_a_hole_may_be_slanted_or_between_a_groups_doses_but_a_tail_is_none():
    rng = np.random.default_rng(1)
    x, dose = rng.normal(size=(n, 4)), rng.uniform(0, 30, n)
    group = x[:, 0] + x[:, 1] > 1
    split = np.where(
        group, dose * 2 / 3 + 10 * (dose > 15), dose
    )  # the group gets none of 10 to 20
    assert np.mean(lacking(x, split, 15) != group) < 0.03
    assert not lacking(x, split, 5).any()
    assert not lacking(x, 2 * x[:, 0] + rng.normal(size=n), 2).any()


def test_a_flat_dose_where_the_log_gives_a_few_amounts_a_kilogram():
    rng = np.random.default_rng(3)
    kg = rng.normal(75, 15, 5000).clip(40)
    dose = kg * rng.choice([1, 1.5, 2], len(kg))
    distance = np.abs(np.outer(kg, [1, 1.5, 2]) - 110).min(axis=1)
    found = lacking((kg[:, None] - 75) / 15, dose, 110)
    assert found[distance > 10].mean() > 0.5 and found[distance < 3].mean() < 0.05


@pytest.mark.parametrize(
    ("policy", "logged", "response", "group", "most"),
    [
        ("linear", capped, past_the_cap, is_small, 15),
        ("tree", never, harms_the_young, is_young, 0),
    ],
)
def test_a_learned_dose_keeps_out_of_a_hole(policy, logged, response, group, most, tmp_path):
    learner = cme.PolicyLearner(policy=policy, random_state=0)
    given = learner.fit(X, response(logged) + noise, logged).predict(X)
    assert np.mean(given[group] > most) < 0.02 and given[~group].mean() > 20
    truth = np.mean(response(given) - response(logged))
    assert abs(learner.gain_.value - truth) < 3 * learner.gain_.stderr < truth
    learner.save(tmp_path / "rule.cme")
    assert np.array_equal(cme.load(tmp_path / "rule.cme").predict(X), given)


def test_a_rule_that_cannot_follow_the_log_says_where():
    """The logged dose is high at both ends of x, which a line cannot be."""
    x = np.random.default_rng(2).uniform(-1, 1, (n, 1))
    logged = 10 * x[:, 0] ** 2 + noise
    learner = cme.PolicyLearner(policy="linear", random_state=0).fit(x, noise[::-1], logged)
    distance = np.abs(learner.predict(x) - 10 * x[:, 0] ** 2)
    supported = learner.supported(x)
    assert supported[distance > 2.5].mean() < 0.05 and supported[distance < 0.5].mean() > 0.95
