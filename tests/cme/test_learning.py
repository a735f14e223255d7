from dataclasses import dataclass, replace

import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from cme import PolicyEvaluator, PolicyLearner
from cme.nuisance.borrowed import borrowed
from cme.policies import ActionDraws, GaussianPolicy, PlackettLucePolicy, SoftmaxPolicy
from evaluation.simulated.slates import draw_slates

rng, n = np.random.default_rng(0), 1200
X, items, noise = rng.normal(size=(n, 2)), rng.normal(size=(4, 2)), 0.5 * rng.normal(size=n)
took = rng.random(n) < expit(0.5 * X[:, 1])
doses, slates = 0.3 * X[:, 1] + rng.normal(size=n), draw_slates(np.zeros((n, 4)), 2, rng)[0]
TRUTH = {
    "discrete": lambda a: (a == "yes") * X[:, 0],
    "continuous": lambda a: -((a - 0.7 * X[:, 0]) ** 2),
    "slate": lambda a: np.sum(X * items[a].mean(axis=1), axis=1),
}
LOGGED = {"discrete": np.where(took, "yes", "no"), "continuous": doses, "slate": slates}
BEST = {
    "discrete": np.where(X[:, 0] > 0, "yes", "no"),
    "continuous": 0.7 * X[:, 0],
    "slate": np.argsort(-X @ items.T)[:, :2],
}


def fit(estimator, kind, sign=1):
    y = sign * TRUTH[kind](LOGGED[kind]) + noise
    return estimator.fit(X, y, LOGGED[kind], item_features=items if kind == "slate" else None)


@dataclass
class Threshold:
    """A user's own policy."""

    parameters: np.ndarray

    def draw(self, X, rng):
        chance = expit(X @ self.parameters)
        return ActionDraws(
            np.tile(["yes", "no"], (len(X), 1)), np.column_stack([chance, 1 - chance])
        )

    def score(self, X, actions, weights):
        return X.T @ np.sum(
            weights * ((actions == "yes") - expit(X @ self.parameters)[:, None]), axis=1
        )


def differences(function, policy):
    steps = 1e-5 * np.eye(policy.parameters.size).reshape(-1, *policy.parameters.shape)
    sides = [
        [function(replace(policy, parameters=policy.parameters + s * step)) for s in (1, -1)]
        for step in steps
    ]
    return (np.subtract(*np.transpose(sides)) / 2e-5).reshape(policy.parameters.shape)


@pytest.mark.parametrize(
    ("kind", "policy"),
    [
        ("discrete", SoftmaxPolicy(np.array([[0.2, -0.1], [0.0, 0.4]]), ["no", "yes"])),
        ("discrete", Threshold(np.array([0.3, -0.2]))),
        ("continuous", GaussianPolicy(np.array([0.1, 0.3]), 0.3)),
        ("slate", PlackettLucePolicy(0.2 * np.eye(2), items, 2)),
    ],
)
def test_gradient_matches_finite_differences_and_the_truth(kind, policy):
    evaluator = fit(PolicyEvaluator("kernel", random_state=0, slate_kernel="mean"), kind)
    plain = evaluator.gradient(policy, corrected=False)
    np.testing.assert_allclose(plain, differences(evaluator.embedding_value, policy), atol=1e-5)

    def true_value(policy):
        draws = policy.draw(X, None)
        values = np.column_stack([TRUTH[kind](a) for a in draws.actions.swapaxes(0, 1)])
        return np.mean(np.sum(draws.probabilities * values, axis=1))

    truth, corrected = differences(true_value, policy), evaluator.gradient(policy)
    assert np.linalg.norm(corrected - plain) > 0
    assert np.linalg.norm(corrected - truth) < 0.15 * np.linalg.norm(truth)


@pytest.mark.parametrize(
    ("kind", "policy"),
    [
        ("discrete", SoftmaxPolicy(np.array([[0.2, -0.1], [0.0, 0.4]]))),
        ("continuous", GaussianPolicy(np.array([0.1, 0.3]), 0.3, n_draws=3)),
    ],
)
def test_a_dask_table_gives_the_same_gradient(kind, policy):
    frame, y = pd.DataFrame(X[:300]).add_prefix("x"), TRUTH[kind](LOGGED[kind]) + noise
    first, second = (
        PolicyEvaluator("kernel", random_state=0).fit(table, y[:300], LOGGED[kind][:300])
        for table in (frame, dask.dataframe.from_pandas(frame, 3))
    )
    np.testing.assert_allclose(second.gradient(policy), first.gradient(policy), atol=1e-6)
    assert second.embedding_value(policy) == pytest.approx(first.embedding_value(policy))


@pytest.mark.parametrize(
    ("kind", "family"),
    [*((kind, "linear") for kind in TRUTH), ("discrete", "kernel"), ("continuous", "kernel")],
)
def test_the_learner_closes_the_gap_and_reports_it(kind, family):
    learner = fit(PolicyLearner(random_state=0, policy=family, outcome_model="kernel"), kind)
    chosen = learner.predict(X)
    logged, learned, best = (TRUTH[kind](a).mean() for a in (LOGGED[kind], chosen, BEST[kind]))
    assert learned - logged > 0.85 * (best - logged)
    assert abs(learner.gain_.value - (learned - logged)) < 3 * learner.gain_.stderr
    assert len(learner.holdout_) == n / 4
    assert learner.predict_proba(X, chosen).mean() > learner.predict_proba(X, LOGGED[kind]).mean()


def test_minimising():
    learner = fit(PolicyLearner(False, 0, outcome_model="kernel"), "discrete", sign=-1)
    assert np.mean(learner.predict(X) == BEST["discrete"]) > 0.9
    assert learner.gain_.value < 0 and learner.gain_.verdict == "better"
    np.testing.assert_allclose(learner.predict_proba(X).sum(axis=1), 1)


def test_the_learner_stays_where_the_log_has_support():
    action = took & (X[:, 0] < 0.8)
    chosen = PolicyLearner(random_state=0).fit(X, 2 * action + noise, action).predict(X)
    assert chosen[X[:, 0] > 0.9].mean() < 0.02 and chosen[X[:, 0] < 0.6].mean() > 0.9
    given = 2 * X[:, 0] + 0.5 * doses
    learner = PolicyLearner(random_state=0, policy="linear", outcome_model="kernel")
    extra = learner.fit(X, given + noise, given).predict(X) - 2 * X[:, 0]
    assert 0.4 < extra.mean() < 1.6


def test_caution_prefers_what_is_well_known():
    rare = np.arange(n) % 25 == 0
    shares = [
        PolicyLearner(random_state=0, caution=caution, outcome_model="kernel")
        .fit(X, 0.3 * rare + noise, rare)
        .predict(X)
        .mean()
        for caution in (0, 8)
    ]
    assert shares[0] > 0.5 and shares[1] < 0.1


def test_the_gain_on_pure_noise_is_not_optimistic():
    gains = [
        PolicyLearner(random_state=s, outcome_model="kernel")
        .fit(X[:300], np.random.default_rng(s).normal(size=300), took[:300])
        .gain_
        for s in range(8)
    ]
    assert abs(np.mean([gain.value / gain.stderr for gain in gains])) < 0.9


def confounded_noise(size):
    """A log in which the action does nothing."""
    rng = np.random.default_rng(1)
    X = pd.DataFrame(rng.normal(size=(size, 2)), columns=["a", "b"])
    return X, X.a + rng.normal(size=size), 1 * (rng.random(size) < expit(X.a))


def test_held_out_rows_undo_the_errors_of_a_borrowed_model():
    X, y, action = confounded_noise(2400)
    learner = PolicyLearner(random_state=0).fit(X, y, action)
    judge = learner._list.judge
    assert judge.nuisances.is_borrowed
    outcome = judge.nuisances.outcome
    coefficients = outcome.predictor.coefficients.copy()
    coefficients[:, 1, :3] += 0.5  # action 1 now looks far better, and more so for some
    wrong = replace(outcome, predictor=replace(outcome.predictor, coefficients=coefficients))
    lender = replace(judge.nuisances, outcome=wrong)
    misled = replace(judge, nuisances=borrowed(lender, lender.log))
    policies = [ActionDraws(np.full((len(judge.rows), 1), a)) for a in (1, 0)]
    everyone, no_one = misled.results(policies)
    gain = everyone.gain_over(no_one, "gain")
    assert np.mean(wrong.held_out_under(1) - wrong.held_out_under(0)) > 1
    assert abs(gain.value) < 0.25
    assert learner.gain_.sensitivity(benchmark="b").observed.max(axis=None) < 0.03  # b is noise


@pytest.mark.parametrize("doubt", ["a rare action", "small levels", "a clock"])
def test_held_out_rows_get_their_own_fit_where_a_borrowed_one_could_mislead(doubt):
    X, y, action = confounded_noise(2000)
    log = {
        "a rare action": {"X": X, "action": np.where(X.index < 100, 2, action)},
        "small levels": {"X": X.assign(shop=[f"s{i % 250}" for i in X.index]), "action": action},
        "a clock": {"X": X, "action": action, "time": X.index // 500},
    }[doubt]
    learner = PolicyLearner(policy="tree", max_depth=0, random_state=0).fit(y=y, **log)
    assert not learner._list.judge.nuisances.is_borrowed
