"""The design, the ridge engine and the weights, against dense algebra."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cme import PolicyEvaluator, PolicyLearner, TreatmentEffect
from cme.compute.blocks import InMemory
from cme.compute.design import Design, together
from cme.compute.nystrom import KernelColumns
from cme.compute.products import Featurizer, Split
from cme.kernels import Delta, Gaussian, Linear
from evaluation.simulated.discrete import Smooth


@given(st.integers(0, 999), st.integers(1, 700))
def test_a_design_in_blocks_is_the_dense_matrix(seed, n):
    rng = np.random.default_rng(seed)
    x, values, beta = rng.normal(size=(n, 2)), rng.normal(size=(n, 2)), rng.normal(size=(3, 4, 2))
    weights, by = rng.random(n) * (rng.random(n) < 0.7), Split(rng.integers(3, size=n), (3,))
    features = KernelColumns(Gaussian(1.0), rng.normal(size=(4, 2)))
    order = [None, by, Split(rng.integers(2, size=n), (2,)) * by][seed % 3]
    design = Design(InMemory(x), Featurizer(features), budget=10 ** (seed % 8), classes=order)
    phi, member = features(x), np.eye(3)
    queries = design.gram(weights, by), design.cross(values, by), design.apply(beta, by)
    together("", *queries)
    member = member[by.codes]
    assert np.allclose(queries[0].value, np.einsum("nk,n,nr,ns->krs", member, weights, phi, phi))
    assert np.allclose(queries[1].value, np.einsum("nk,nr,nm->krm", member, phi, values))
    assert np.allclose(queries[2].value.joined(), np.einsum("nr,nrm->nm", phi, beta[by.codes]))
    assert np.allclose(design.target_mean().value[:, 0], phi.mean(axis=0))


@pytest.mark.parametrize("weighted", [False, True])
def test_the_weights_and_scores_are_those_of_a_dense_solve(weighted):
    rng, n = np.random.default_rng(0), 300
    X, action, p = rng.normal(size=(n, 2)), rng.integers(3, size=n), rng.uniform(0.2, 0.5, n)
    y, pi = X[:, 0] * action + rng.normal(size=n), rng.dirichlet(np.ones(3), n)
    given_weights = rng.uniform(0.5, 3, n) if weighted else np.ones(n)
    evaluator = PolicyEvaluator("kernel", random_state=0)
    estimate = evaluator.fit(X, y, action, p, sample_weight=given_weights).evaluate(pi)

    model, own = evaluator.outcomes_.first.outcome, given_weights / given_weights.mean()
    x, share = model.data.log.encoder(pd.DataFrame(X)), pi[np.arange(n), action]
    phi, start = model.predictor.features(x, x[:, :0]), share * own / p
    start, weights = start / start.mean(), np.empty(n)
    for cell in range(3):  # the least Σ (w − s)² / s + ‖imbalance‖² / λ, in its n × n form
        rows = action == cell
        s, K = start[rows], phi[rows] @ phi[rows].T
        right = phi[rows] @ (phi.T @ (own * pi[:, cell])) - K @ s
        weights[rows] = s + np.linalg.solve(K + np.diag(s @ s / s.sum() / s), right)
    m = np.column_stack(
        [model.predictor(x, np.full(n, a), model.data.folds.codes) for a in range(3)]
    )
    fitted = m[np.arange(n), action]
    across, chance = np.column_stack([np.ptp(m, axis=1), m.mean(axis=1)]), np.sum(pi**2, 1)
    summaries = np.column_stack([np.ones(n), share, share * fitted, share[:, None] * across])
    wanted = own @ np.c_[np.ones(n), chance, np.sum(pi**2 * m, 1), chance[:, None] * across]
    square = summaries.T @ (start[:, None] * summaries)
    square += np.diag(np.diag(square) * [0, *[1e-3] * 4])
    weights += start * (summaries @ np.linalg.solve(square, wanted - weights @ summaries))
    np.testing.assert_allclose(estimate.weights, weights, atol=1e-7)

    direct, fitted = (model.centre + model.scale * v for v in (np.sum(pi * m, 1), fitted))
    level = np.mean(weights * (y - fitted))
    psi = direct + level + weights / own * (y - fitted - level)
    value = np.average(psi, weights=own)
    np.testing.assert_allclose(estimate.scores, value + own * (psi - value), atol=1e-7)


def test_a_delta_kernel_adjusts_for_its_column_alone():
    rng = np.random.default_rng(1)
    X = pd.DataFrame({"size": rng.normal(50, 9, 900), "site": rng.choice([*"abc"], 900)})
    t = rng.random(900) < 0.2 + 0.3 * (X.site == "a") + 0.3 * (X["size"] > 50)
    y = t + 2 * (X.site == "a") + X["size"] / 5 + rng.normal(0, 0.3, 900)
    means = y.groupby([X.site, t]).mean().unstack()
    stratified = (means[True] - means[False]) @ X.site.value_counts(normalize=True)
    by_site, by_both = (
        TreatmentEffect(random_state=0, outcome_model="kernel", kernel=k).fit(X, y, t).effect_
        for k in (Delta(columns=["site"]), Delta(columns=["site"]) + Gaussian(columns=["size"]))
    )
    assert by_site.value == pytest.approx(stratified, abs=0.02) and stratified > 1.5
    assert not by_site.diagnostics.reliable
    assert by_both.value == pytest.approx(1, abs=0.08)


def test_a_kernel_serves_doses_and_the_learner():
    rng = np.random.default_rng(2)
    X, noise = rng.normal(size=(500, 2)), rng.normal(0, 0.3, 500)
    dose = X[:, 0] / 2 + rng.normal(size=500)
    evaluator = PolicyEvaluator("kernel", random_state=0, kernel=Linear())
    evaluator.fit(X, X[:, 0] * (1 + dose) + dose**2 + noise, dose)
    assert evaluator.evaluate(0.7).value == pytest.approx(1.7 * X[:, 0].mean() + 0.49, abs=0.1)
    learner = PolicyLearner(random_state=0, outcome_model="kernel", kernel=Linear())
    chosen = learner.fit(X, (dose > 0) * X[:, 1] + noise, dose > 0).predict(X)
    assert np.mean(chosen == (X[:, 1] > 0)) > 0.9
    with pytest.raises(ValueError, match="kernel must come from"):
        PolicyEvaluator(kernel="rbf").fit(X, noise, dose)


def test_sums_whitened_afterwards_give_the_float64_answer(monkeypatch):
    log, answers = Smooth(20, 2).draw(1000, 0), []
    for rows in (0, np.inf):
        monkeypatch.setattr("cme.nuisance.kernel.SINGLE_ROWS", rows)
        evaluator = PolicyEvaluator("kernel", random_state=0).fit(log.X, log.y, log.action)
        assert evaluator.outcomes_.first.data.design.featurizer.mixing.matrix.any() != bool(rows)
        estimate = evaluator.evaluate(1)
        answers.append([estimate.value, estimate.distribution.cdf(1), *estimate.weights])
    np.testing.assert_allclose(*answers, atol=2e-3)


def test_sketches_move_the_answer_by_little_of_its_error(monkeypatch):
    world, found = Smooth(2, 2), []
    log = world.draw(30_000, 0)
    for rows in (0, np.inf):
        monkeypatch.setattr("cme.nuisance.sketch.FEWEST_ROWS", rows)
        evaluator = PolicyEvaluator("kernel", random_state=0, kernel=Linear())
        found.append(evaluator.fit(log.X, log.y, log.action).evaluate(world.target))
        assert evaluator.outcomes_.first.outcome.regression.floors.all() == (not rows)
    sketched, whole = found
    assert 0 < abs(sketched.value - whole.value) < 0.2 * whole.stderr
    assert sketched.sampling_error == pytest.approx(whole.sampling_error, rel=0.02)
    assert sketched.distribution.cdf(1) == pytest.approx(whole.distribution.cdf(1), abs=0.002)
    before, after = sketched.diagnostics.balance.abs().max()
    assert after < before / 7


def test_no_two_classes_share_a_name():
    root, packages = Path(__file__).parents[2], ("cme", "drl", "evaluation")
    source = "\n".join(f.read_text() for p in packages for f in (root / p).rglob("*.py"))
    names = Counter(re.findall(r"^class (\w+)", source, re.MULTILINE))
    assert names and [name for name, count in names.items() if count > 1] == []
