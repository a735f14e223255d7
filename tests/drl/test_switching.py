"""Strata that switch between steps, against sums over every path and against simulated truth."""

import copy
from itertools import product

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from drl import ActorCritic, AssumptionWarning, DeconfoundingModel, Trajectories
from drl.models.default.checks.assumptions import context_reveals_rewards, diagnose_ensemble
from drl.models.default.paths import draw_paths, sum_over_paths
from drl.models.default.selection import Gain, StrataEvidence
from drl.models.default.staged.dynamics import StagedDynamics
from drl.models.inputs.layout import Layout
from drl.models.inputs.steps import Ragged
from evaluation import score_returns
from evaluation.simulated.traits import EFFECT, TraitWorld

WORLD = TraitWorld(persistence=0.8, interaction=0.5, shown=("x0", "x1", "marker"))
FLIP = 0.1


def fit(log):
    model = DeconfoundingModel(hidden=8, effort=0.08, random_state=0)
    return model.fit(log.X, log.y, **log.roles())


@pytest.fixture(scope="module")
def log():
    return WORLD.draw(700, 0)


@pytest.fixture(scope="module")
def model(log):
    return fit(log)


@pytest.mark.parametrize("n_matrices", [1, 2])
def test_sums_and_draws_match_a_list_of_every_path(n_matrices):
    rng, lengths = np.random.default_rng(0), [2, 3, 1]
    first, matrices = rng.dirichlet(np.ones(3), 3), rng.dirichlet(np.ones(3), (n_matrices, 3))
    likelihoods, cells, copies = rng.uniform(0.1, 1, (6, 3)), np.array([1, 0, 0, 1, 1, 0]), 4000
    log = {
        "cells": torch.tensor(cells).repeat(copies),
        "index": Ragged(torch.tensor(lengths * copies)),
    }
    found = sum_over_paths(
        first=torch.tensor(first).repeat(copies, 1),
        switches=torch.tensor(matrices),
        log_steps=torch.tensor(likelihoods).log().repeat(copies, 1),
        **log,
    )
    uniform, by_cell = torch.tensor(rng.random(6 * copies)), torch.tensor(matrices).expand(2, 3, 3)
    drawn = draw_paths(found, switches=by_cell, uniform=uniform, **log).view(copies, 6)
    counts = np.zeros_like(matrices)
    for start, rows in zip(first, np.split(np.arange(6), [2, 5]), strict=True):
        paths = np.array(list(product(range(3), repeat=len(rows))))
        moves = cells[rows[:-1]] % n_matrices, paths[:, :-1], paths[:, 1:]
        joint = start[paths[:, 0]] * likelihoods[rows, paths].prod(1) * matrices[moves].prod(1)
        assert found.log_evidence[rows].sum().item() == pytest.approx(np.log(joint.sum()))
        chances = joint / joint.sum()
        np.add.at(counts, moves, chances[:, None])
        marginals = np.tensordot(chances, np.eye(3)[paths], 1)
        np.testing.assert_allclose(found.posterior[rows], marginals)
        shares = (drawn[:, rows].numpy() == paths[:, None]).all(2).mean(1)
        np.testing.assert_allclose(shares, chances, atol=0.025)
    np.testing.assert_allclose(found.switch_counts / copies, counts)


def test_it_finds_the_switches_and_the_trait_at_each_step(log, model):
    assert model.diagnostics_.switching
    np.testing.assert_allclose(model.switches_, [[1 - FLIP, FLIP], [FLIP, 1 - FLIP]], atol=0.03)
    frail = model.step_posterior(model.data_)[..., 1].ravel()
    assert roc_auc_score(log.state[:, 0], frail) > 0.97


def test_a_contrast_is_right_and_is_an_estimate(log, model, tmp_path):
    assert log.y[log.action == 1].mean() < log.y[log.action == 0].mean()
    contrast = model.contrast(model.data_, 1, 0)
    assert contrast.value == pytest.approx(EFFECT, abs=0.1)
    assert contrast.reliable and contrast.verdict == "better"
    assert tuple(contrast.to_frame().loc["1 − 0", ["lower", "upper"]]) == contrast.interval()
    assert (2 * contrast).stderr == 2 * contrast.stderr
    model.save(tmp_path / "model")
    again = DeconfoundingModel.load(tmp_path / "model").contrast(model.data_, 1, 0)
    assert (again.value, again.stderr) == (contrast.value, contrast.stderr)


def test_rollouts_and_returns_follow_the_switches_over_the_logs_horizon(model):
    strata = model.rollout(model.data_, random_state=0).step_confounders.argmax(2)
    assert strata.shape == (700, WORLD.horizon)
    assert np.mean(np.diff(strata) != 0) == pytest.approx(FLIP, abs=0.03)
    # If the frail recovered at once and for good, every step but the first would pay 1.
    cured = copy.deepcopy(model)
    for member in cured.network_.members:
        member.switches = torch.tensor([1.0, 0.0]).expand(2, 2, 2)
    untreated = score_returns(cured, 0, model.data_, random_state=0, cross_check=False)
    assert untreated.value == pytest.approx(WORLD.horizon - 1, abs=1.5)


def test_an_agents_belief_follows_a_switch_and_needs_no_logged_row(model, tmp_path):
    agent = ActorCritic(n_iterations=2, hidden=8, random_state=0).fit(model)
    agent.without_log().save(tmp_path / "agent")
    shared = ActorCritic.load(tmp_path / "agent")
    memory, frail = None, []
    for marker in [-1.5] * 8 + [1.5] * 3:
        frail.append(shared.predict_belief([[0, 0, marker]], memory)[0, 1])
        _, memory = shared.predict([[0, 0, marker]], memory)
    assert frail[7] < 0.25 and frail[-1] > 0.6

    first = model.data_.observations[:, 0]
    assert np.array_equal(shared.predict_proba(first), agent.predict_proba(first))
    rows = model.data_.rows
    logged = [rows.observations, rows.rewards, model.row_states(model.data_)[:, :3]]
    stored = np.concatenate([t.double().flatten() for t in shared._tensors().values()])
    # Nine quantiles of the reward stay.
    assert sum(np.isin(values, stored[stored != 0]).sum() for values in logged) < 20
    with pytest.raises(ValueError, match="without its logged rows"):
        shared.model_.rollout(model.data_)


def test_a_fixed_trait_that_barely_moves_the_actions_is_found_in_the_rewards():
    rng = np.random.default_rng(0)
    trait = rng.choice([-1, 1], (900, 1))
    treated = rng.random((900, 6)) < 0.5 + 0.06 * trait
    rewards = EFFECT * treated - 3 * trait + rng.normal(size=treated.shape)
    data = Trajectories(rng.normal(size=treated.shape), treated, rewards)
    model = DeconfoundingModel(hidden=8, effort=0.05, random_state=0).fit(data)
    assert rewards[treated].mean() < rewards[~treated].mean()
    assert model.contrast(data, True, False).value == pytest.approx(EFFECT, abs=0.1)
    assert np.array_equal(model.switches_, np.eye(2))


def test_a_treatment_that_cures_is_credited_with_the_later_steps():
    world = TraitWorld(cure=0.3, horizon=6)
    model = fit(world.draw(700, 0))
    recovery = [model.switches_after(action)[1, 0] for action in (0, 1)]
    assert recovery == pytest.approx([0, 0.3], abs=0.08)
    never = score_returns(model, 0, model.data_, random_state=0, cross_check=False)
    assert never.value == pytest.approx(0, abs=1) and world.value() > 3


@pytest.mark.parametrize("late", [0, 0.5])
def test_an_effect_on_the_next_reward_fails_its_check(model, late):
    log = WORLD.draw(700, 1)
    rewards = log.y + late * np.roll(log.action, 1) * (log.step > 0)
    encoded = model.network_.encode(Trajectories.from_columns(log.X, rewards, **log.roles()))
    found = diagnose_ensemble(
        model.network_, encoded, StrataEvidence(Gain(1, 0)), endings_marked=True
    )
    assert ("delayed_effect" in [flaw.code for flaw in found.flaws]) == bool(late)


@pytest.mark.parametrize("column", ["x1", "last_reward"])
def test_a_last_reward_in_the_context_is_noticed(column):
    log = TraitWorld(luck_persistence=0.7, shown=("x0", column)).draw(200, 0)
    data = Trajectories.from_columns(log.X, log.y, **log.roles())
    network = StagedDynamics(Layout.of(data), hidden=2)
    assert context_reveals_rewards(network.encode(data)) == (column == "last_reward")


def test_a_loggers_habit_is_not_trusted_as_a_trait():
    with pytest.warns(AssumptionWarning):
        model = fit(TraitWorld("none", habit=3).draw(400, 0))
    contrast = model.contrast(model.data_, 1, 0)
    assert contrast.verdict == "unreliable"
    assert "action_carry_over" in contrast.diagnostics.codes
