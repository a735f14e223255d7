"""Episodes that end, with a stratum that moves the state. The ward's values are exact."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from sklearn.metrics import roc_auc_score

import evaluation
from drl import ActorCritic, DeconfoundingModel, Trajectories
from drl.models.default.checks.diagnostics import AssumptionTest
from evaluation.sequences import ReturnScorer, RolloutScorer, check_rollouts
from evaluation.simulated.sepsis import Patients


def ward():
    """Health runs from death (−1) to discharge (1). Diabetes is hidden, and drags it down. Drug 1
    helps the others, and drug 2 the diabetic."""
    diabetic, health = np.divmod(np.arange(12), 6)
    transitions = []
    for drug in range(3):
        drift = np.where(drug == 1 + diabetic, 0.6, -0.5) * (drug > 0) - 0.3 * diabetic
        chances = np.exp(-((health - (health + drift)[:, None]) ** 2))
        chances *= diabetic == diabetic[:, None]
        transitions.append(csr_array(chances / chances.sum(1, keepdims=True)))
    first = np.isin(health, (1, 2, 3)) * np.where(diabetic, 0.1, 0.7 / 3)
    states, rewards = pd.DataFrame({"diabetic": diabetic, "health": health}), np.zeros(12)
    rewards[health == 0], rewards[health == 5] = -1, 1
    return Patients(states, first, transitions, rewards, hidden=True, noise=0.5, horizon=8)


WORLD = ward()


def read(log):
    roles = {role: role for role in log.roles()}
    return Trajectories.from_frame(log.frame(), context=list(log.X), outcome="reward", **roles)


@pytest.fixture(scope="module")
def log():
    return WORLD.draw(2500, 0)


@pytest.fixture(scope="module")
def held():
    return read(WORLD.draw(1000, 1))


@pytest.fixture(scope="module")
def model(log):
    return DeconfoundingModel(hidden=16, effort=0.25, random_state=0).fit(read(log))


@pytest.fixture(scope="module")
def agent(model):
    return ActorCritic(n_iterations=25, horizon=4, hidden=16, random_state=0).fit(model)


@pytest.fixture(scope="module")
def scorer(model, held):
    return ReturnScorer(model, held, WORLD.horizon, random_state=0)


@pytest.fixture(scope="module")
def played(agent):
    """The agent's true returns, and its beliefs at the third step beside the truth."""
    rng = np.random.default_rng(0)
    state, label, memory, returns = WORLD.start(3000, rng), np.arange(3000), None, np.zeros(3000)
    for step in range(WORLD.horizon):
        if step == 2:
            belief = agent.predict_belief(WORLD.observe(state), memory, episode=label)
            beliefs = WORLD.diabetic(state), belief[:, 1]
        action, memory = agent.predict(WORLD.observe(state), memory, episode=label)
        state, reward, ended = WORLD.advance(state, action, rng)
        returns[label] += reward
        order = rng.permutation(np.flatnonzero(~ended))
        state, label = state[order], label[order]
    return returns, beliefs


def test_it_finds_diabetes_and_what_it_moves(log, model):
    data = read(log)
    assert model.prior_ == pytest.approx([0.7, 0.3], abs=0.05)
    posterior = model.confounder_posterior(data)[:, 1]
    assert roc_auc_score(WORLD.diabetic(log.state[data.first]), posterior) > 0.95
    assert {"transitions", "endings"} <= set(model.diagnostics_.moves)
    assert model.diagnostics_.flaws == []


def test_a_contrast_covers_the_exact_one(log, model):
    rewards = [matrix @ WORLD.rewards for matrix in WORLD.transitions]
    truth = (rewards[1] - rewards[0])[log.state].mean()
    contrast = model.contrast(read(log), 1, 0)
    assert contrast.value == pytest.approx(truth, abs=min(0.03, 3 * contrast.stderr))


def test_imagined_episodes_keep_to_levels_and_end_as_real_ones_do(model, held):
    rollouts = model.rollout(held, None, WORLD.horizon, random_state=0)
    assert set(np.unique(rollouts.rewards)) == {-1, 0, 1}
    assert (np.abs(rollouts.rewards).sum(1) <= 1).all()
    assert rollouts.running.sum(1).mean() == pytest.approx(held.lengths.mean(), rel=0.07)
    assert np.array_equal(np.unique(rollouts.states), np.unique(model.row_states(held)))
    tested = check_rollouts(model, held, [4], 0, n_sequences=100).table["sequences"]
    assert tested[0] == pytest.approx(100 * np.mean(held.lengths > 4), abs=15)
    env, outcomes = model.as_env(horizon=100), set()
    for seed in range(5):
        env.reset(seed=seed)
        while not (step := env.step(1))[2]:
            assert step[1] == 0
        outcomes.add(step[1])
    assert outcomes == {-1, 1}


@pytest.mark.parametrize("policy", [None, WORLD.best, WORLD.noisy_best(0.6)])
def test_returns_match_the_exact_ones(scorer, policy):
    score = scorer.score(policy)
    assert score.value == pytest.approx(WORLD.value(policy), abs=min(0.1, 3 * score.stderr))
    assert score.cross_check.value == pytest.approx(WORLD.value(policy), abs=0.2)
    assert score.stderr < 0.1
    assert score.diagnostics.reliable
    assert pickle.loads(pickle.dumps(score)).interval() == score.interval()


def test_a_model_that_the_log_contradicts_is_not_reliable(model, held):
    liar = copy.deepcopy(model)
    moments = liar.network_.reward_bins.moments
    moments[:2, 1] = moments.new_tensor([-1, 0])
    score = evaluation.score_returns(liar, WORLD.best, held, WORLD.horizon, 0)
    assert -1 <= score.value < -0.5
    assert not score.diagnostics.reliable
    assert "contradicts the model" in repr(score)


def test_a_broken_assumption_spoils_a_return(model, held):
    doubted = copy.copy(model)
    doubted.diagnostics_ = replace(
        model.diagnostics_, checks=(AssumptionTest("left_over", 1.0, 0.0),)
    )
    assert not evaluation.score_returns(doubted, 0, held, 1, cross_check=False).diagnostics.reliable


def test_forms_of_one_policy_tie_and_bad_ones_are_refused(model, held):
    scorer = ReturnScorer(model, held, 2, cross_check=False, random_state=0)
    tie = scorer.compare(lambda X: pd.DataFrame({2: X.health * 0 + 1.0, 0: 0.0}), 2)
    assert (tie.value, tie.stderr) == (0, 0)
    assert (tie - 2).value == -2
    assert scorer.score(None).name == "logger"
    for mix in ({2: 0.9, 0: 0.1}, pd.Series({2: 0.9, 1: 0.0, 0: 0.1})):
        assert scorer.compare(mix, [0.1, 0, 0.9]).value == 0
    with pytest.raises(ValueError, match="neither actions nor probabilities"):
        scorer.score(lambda X: None)
    with pytest.raises(ValueError, match="sum to 1"):
        scorer.score(lambda X: np.ones((len(X), 3)))
    with pytest.raises(KeyError, match=r"table with the columns \['health'\]"):
        scorer.score(lambda X: X["diabetic"])


def test_a_log_without_the_models_endings_is_refused(model, held):
    unmarked = Trajectories(held.observations, held.actions, held.rewards, held.lengths)
    with pytest.raises(ValueError, match="this log marks none"):
        ReturnScorer(model, unmarked)


def test_a_limit_on_the_length_that_is_marked_as_an_ending_spoils_a_return(model, held):
    parts = held.observations, held.actions, held.rewards, held.lengths
    marked = Trajectories(*parts, terminal=np.ones(len(held)))
    score = evaluation.score_returns(model, 0, marked, 1, cross_check=False)
    assert not score.diagnostics.reliable
    assert "add the step to the context" in repr(score)


def test_the_agent_learns_who_is_diabetic_and_beats_any_rule_that_cannot(played):
    returns, beliefs = played
    assert roc_auc_score(*beliefs) > 0.8
    assert returns.mean() > WORLD.value(WORLD.best) + 0.1


def test_an_agent_is_judged_held_out(log, model, agent, held, played):
    options = {"horizon": WORLD.horizon, "random_state": 0, "cross_check": False}
    scorer = ReturnScorer(model, held, **options)
    score, gain = scorer.score(agent), scorer.compare(agent)
    assert gain.verdict == "better"
    assert gain.baseline != scorer.score(None).value  # the agent's judge scores the logger too
    assert score.value == pytest.approx(played[0].mean(), abs=min(0.15, 3 * score.stderr))
    assert score.diagnostics.reliable
    own = evaluation.score_returns(model, agent, read(log)[:1500], **options | {"horizon": 1})
    assert not own.diagnostics.reliable
    assert "trained on these episodes" in repr(own)


def test_the_agent_gives_probabilities_and_values_after_saving_too(agent, held, tmp_path):
    agent.save(tmp_path / "agent")
    loaded, first = ActorCritic.load(tmp_path / "agent"), held.observations[:, 0]
    chances = loaded.predict_proba(first)
    assert chances.sum(1) == pytest.approx(1)
    assert np.array_equal(loaded.actions_[chances.argmax(1)], agent.predict(first)[0])
    assert np.array_equal(loaded.replay_log(held), agent.replay_log(held))
    sick, well = loaded.predict_value([[1], [4]])
    assert -1 < sick < well - 0.3
    assert well == pytest.approx(0.8, abs=0.25)
    with pytest.warns(UserWarning, match="'health' lies well outside its logged range, 1 to 4"):
        loaded.predict([[40]])


def test_episodes_may_join_the_batch_and_all_leave_it(agent):
    rows = pd.DataFrame({"health": [2, 3]})
    memory = agent.predict(rows[:1], episode=["old"])[1]
    joined = agent.predict_belief(rows[::-1], memory, episode=["new", "old"], taken=[None, 0])
    assert joined[0] == pytest.approx(agent.predict_belief(rows.iloc[1])[0])
    assert joined[1] == pytest.approx(agent.predict_belief(rows[:1], memory, taken=[0])[0])
    actions, memory = agent.predict(rows[:0], memory, episode=[])
    assert actions.shape == (0,)
    assert agent.predict(rows, memory, episode=["a", "b"])[0].shape == (2,)


def test_a_reward_a_step_takes_probabilities_and_ranks_nothing(model, held):
    scorer = RolloutScorer(model, held, random_state=0)
    mixed, never = (scorer.score(policy, 2) for policy in ([0.2, 0.4, 0.4], 0))
    real = WORLD.draw(20_000, 2, lambda X: np.tile([0.2, 0.4, 0.4], (len(X), 1)))
    assert mixed.value == pytest.approx(real.y[real.step < 2].mean(), abs=0.05)
    assert scorer.difference(mixed, never).verdict == "unreliable"
