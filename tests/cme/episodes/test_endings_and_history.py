"""How episodes stop, what must not move an answer, and logs in which the past matters."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from cme import InputError, SequentialEvaluator, SequentialLearner
from cme.designs.sequential.recursion import Systems
from evaluation.simulated.churn import ChurnWorld
from evaluation.simulated.random_worlds import RandomWorld
from evaluation.simulated.visits import Visits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def walks(n, length, hazard=(0.0, 0.0), seed=0):
    """Each step pays 1, and 0.5 more under action 1. `hazard` is each action's chance of ending."""
    rng, rows, going = np.random.default_rng(seed), [], np.arange(n)
    for step in range(length):
        x, a = rng.normal(size=len(going)), rng.integers(2, size=len(going))
        done = rng.random(len(going)) < np.take(hazard, a)
        y = 1 + 0.5 * a + 0.3 * x + 0.3 * rng.normal(size=len(going))
        rows.append(pd.DataFrame({"x": x, "a": a, "y": y, "id": going, "k": step, "done": done}))
        going = going[~done]
    return pd.concat(rows, ignore_index=True)


def fit(table, terminal=None, estimator=SequentialEvaluator, **parameters):
    model = estimator(random_state=0, **parameters)
    return model.fit(table[["x"]], table.y, table.a, table.id, table.k, terminal)


def holds(estimate, truth, within):
    return abs(estimate.value - truth) < min(3 * estimate.stderr, within)


def test_early_stops_must_be_explained():
    table = walks(600, 8, hazard=(0.02, 0.3))
    with pytest.raises(InputError, match="terminal=True if every episode ended"):
        fit(table)
    ended = 1.5 * np.sum(0.7 ** np.arange(8))
    assert holds(fit(table, table.done).evaluate(1), ended, 0.4)
    assert holds(fit(table, True).evaluate(1), ended, 0.4)
    assert holds(fit(table, False).evaluate(1), 12, 0.3)
    assert holds(fit(table, horizon=1).evaluate(1), 1.5, 0.05)


@pytest.mark.parametrize("hazard", [0.0, 0.1])
def test_a_time_limit_is_no_chance_of_ending(hazard):
    table = walks(500, 10, hazard=(hazard, hazard))
    found = fit(table, table.done | (table.k == 9)).evaluate(1)
    assert holds(found, 1.5 * np.sum((1 - hazard) ** np.arange(10)), 0.6)
    assert found.diagnostics.reliable
    assert fit(table, table.done | (table.k == 9), horizon=30).horizon_ == 10


def test_a_dummy_last_row_is_refused_and_a_final_action_is_not():
    table = walks(100, 5)
    is_last = table.k == 4
    with pytest.raises(InputError, match="last rows of 100 episodes"):
        fit(table.assign(a=table.a.mask(is_last, 0), y=table.y.mask(is_last, 0)))
    discharged = table.assign(a=table.a.mask(is_last, 2), y=table.y.mask(is_last, 0))
    assert fit(discharged, is_last).logged().value == pytest.approx(discharged.y.sum() / 100)


def test_a_missed_step_cuts_its_episode_off():
    table = walks(400, 5)
    gappy = table[np.random.default_rng(0).random(len(table)) < np.where(table.k % 4, 0.9, 1)]
    found = fit(gappy).evaluate(1)
    assert holds(found, 7.5, 0.15) and found.diagnostics.codes == {"missed_steps"}


def test_many_missed_visits_are_gaps_and_uneven_times_are_refused():
    table, rng = walks(300, 12), np.random.default_rng(0)
    gappy = table[(rng.random(len(table)) < 0.75) | (table.k == 0)]
    assert holds(fit(gappy, False, horizon=3).evaluate(1), 4.5, 0.15)
    with pytest.raises(InputError, match="skips from step"):
        fit(table.assign(k=rng.random(len(table))), False)


def test_long_episodes_are_extrapolated_to_the_exact_answer(monkeypatch):
    """The state is an AR(1) series, which action 1 raises by 0.1, and the reward is the state."""
    rng, x, rows = np.random.default_rng(0), np.zeros(20), []
    for k in range(200):
        a = rng.integers(2, size=20)
        rows.append(pd.DataFrame({"x": x, "a": a, "y": x + a, "id": np.arange(20), "k": k}))
        x = 0.8 * x + 0.1 * a + 0.3 * rng.normal(size=20)
    evaluator, backups = fit(pd.concat(rows, ignore_index=True), discount=0.995), []
    backup = Systems.backup
    monkeypatch.setattr(Systems, "backup", lambda *given: backups.append(1) or backup(*given))
    found = evaluator.evaluate(1)
    assert len(backups) < 100 and len(found.steps) == 200
    steps = np.arange(200)
    assert holds(found, 0.995**steps @ (1.5 - 0.5 * 0.8**steps), 12)
    monkeypatch.setattr("cme.designs.sequential.steady.TOLERANCE", 0)
    assert found.value == pytest.approx(evaluator.evaluate(1).value, rel=1e-3)


def test_a_common_level_of_the_rewards_moves_the_value_alone():
    table = walks(300, 6)
    plain, high = (fit(table.assign(y=table.y + c), discount=0.9).evaluate(1) for c in (0, 1e9))
    level = 1e9 * np.sum(0.9 ** np.arange(6))
    assert (high.value - level, high.stderr) == pytest.approx((plain.value, plain.stderr), rel=0.02)
    assert high.distribution.quantile(0.5) - level == pytest.approx(plain.value, abs=0.2)
    assert high.steps.reward.to_numpy() - 1e9 == pytest.approx(1.5, abs=0.1)


def test_a_learned_policy_owes_nothing_to_the_rows_order_or_the_labels_names():
    log = ChurnWorld("none", horizon=8).draw(300, 0)
    table, names = log.frame(), np.array(["z", "m", "b"])
    other = table.sample(frac=1, random_state=0)
    other = other.assign(action=names[other.action], episode=other.episode.astype(str))
    first, second = (
        SequentialLearner(random_state=0)
        .fit(t[log.X.columns], t.reward, t.action, t.episode, t.step, t.terminal)
        .predict(log.X)
        for t in (table, other)
    )
    assert len(set(first)) > 1 and np.mean(names[first] == second) > 0.999


def visits(table, estimator=SequentialEvaluator, **parameters):
    roles = {"episode": table.patient, "step": table.visit, "terminal": table["last"]}
    model = estimator(random_state=0, **parameters)
    return model.fit(table[["marker", "age"]], table.outcome, table.treated, **roles)


# A dose takes 0.5 off the marker, which halves at each visit, and does a harm of 0.2.
FOUR_DOSES = sum(0.5 * 0.5**later - 0.2 for later in range(4))


def test_the_visits_simulated_effect_is_the_exact_one(monkeypatch):
    monkeypatch.setattr("evaluation.simulated.visits.TRUTH_PATIENTS", 100)  # the noise cancels
    assert Visits(4, dropout=0.05).effect() == pytest.approx(FOUR_DOSES)
    assert Visits(4, harm=0, trait=1).effect() == 0


@pytest.mark.parametrize(
    ("world", "truth", "needed"),
    [(Visits(4, dropout=0.05), FOUR_DOSES, "actions"), (Visits(4, harm=0, trait=1), 0, "states")],
    ids=["harm", "trait"],
)
def test_the_history_that_matters_is_added_and_named(world, truth, needed):
    evaluator = visits(world.draw(3000, 0))
    found = evaluator.compare(1, 0)
    assert f"the total of earlier {needed}" in evaluator.history_
    assert holds(found, truth, 0.5) and found.diagnostics.reliable
    assert f"earlier {needed}" in repr(found) and evaluator.evaluate(1).steps.imbalance.max() < 0.1


def test_the_total_dose_is_kept_where_the_marker_could_stand_in_for_it():
    log = Visits(4, dropout=0.06).draw(4000, 12)
    roles = {"episode": log.patient, "step": log.visit, "terminal": log["last"]}
    evaluator = SequentialEvaluator(random_state=12)
    evaluator.fit(log[["marker", "age"]], log.outcome, log.treated, **roles)
    assert holds(evaluator.compare(1, 0), FOUR_DOSES, 0.4)


def test_two_visits_get_their_history_too():
    world = Visits(2, harm=0.5)
    evaluator = visits(world.draw(1000, 0))
    assert evaluator.history_ and holds(evaluator.compare(1, 0), -0.25, 0.3)


@pytest.mark.parametrize("is_fatigue", [True, False])
def test_a_faint_carryover_is_not_left_out(is_fatigue):
    """It explains under 0.5% of a reward's variance, and moves the return by several errors."""
    rng, shape = np.random.default_rng(0), (2000, 5)
    x, action = rng.normal(size=shape), rng.integers(2, size=shape)
    previous = np.pad(action[:, :-1], [(0, 0), (1, 0)])
    carried = -0.12 * action * previous.cumsum(axis=1) if is_fatigue else 0.13 * previous
    y = 0.5 * x + 0.4 * action + carried + rng.normal(size=shape)
    episode, step = np.indices(shape).reshape(2, -1)
    evaluator = SequentialEvaluator(random_state=0)
    found = evaluator.fit(x.ravel(), y.ravel(), action.ravel(), episode, step).compare(1, 0)
    truth = 5 * 0.4 + (-0.12 * sum(range(5)) if is_fatigue else 4 * 0.13)
    assert evaluator.history_ and abs(found.value - truth) < 2 * found.stderr


def test_a_past_that_moves_only_the_action_is_added():
    table = walks(200, 5)
    repeats = np.random.default_rng(1).random(len(table)) < 0.9
    sticky = table.a.mask(repeats, table.groupby("id").a.transform("first"))
    assert any("action" in name for name in fit(table.assign(a=sticky, y=table.x)).history_)


def test_the_history_does_not_hide_a_trait_that_moves_the_actions():
    log = ChurnWorld(horizon=6).draw(1200, 0)
    with pytest.warns(UserWarning, match="hidden trait that lasts"):
        evaluator = SequentialEvaluator(random_state=0).fit(log.X, log.y, **log.roles())
    found = evaluator.evaluate(1)
    assert not found.reliable and "lasting_trait" in found.diagnostics.codes


@pytest.mark.parametrize(("n", "seed"), [(40, 2), (40, 4), (100, 3)])
def test_the_errors_of_a_fit_to_few_episodes_do_not_pass_for_memory(n, seed):
    log = ChurnWorld("none").draw(n, seed)
    learner = SequentialLearner(random_state=seed).fit(log.X, log.y, **log.roles())
    assert learner.history_ == [] and learner.memory_ == 0


def test_a_markov_log_gets_no_history_unless_asked():
    table = walks(300, 5)
    assert fit(table).history_ == [] and len((full := fit(table, history="full")).history_) == 7
    assert holds(full.evaluate(1), 7.5, 0.2)
    with pytest.raises(InputError, match="history must be"):
        fit(table, history="all")


def test_a_summary_that_the_state_already_holds_is_not_added():
    """Three flags show the previous action, and the reward is a rough function of the state."""
    rng, shape = np.random.default_rng(0), (600, 6)
    action, vitals = rng.integers(8, size=shape), rng.integers(3, size=(*shape, 4))
    previous = np.pad(action[:, :-1], [(0, 0), (1, 0)])
    X = np.dstack([vitals, previous // 4, previous // 2 % 2, previous % 2]).reshape(-1, 7)
    y = 1.0 * np.ravel((previous == 0) & (vitals.sum(axis=2) >= 6))
    episode, step = np.indices(shape).reshape(2, -1)
    evaluator = SequentialEvaluator(random_state=0).fit(X, y, action.ravel(), episode, step)
    assert evaluator.history_ == []


def test_the_learner_s_gain_is_judged_with_the_history():
    world = Visits(4, harm=0, trait=1)
    learner = visits(world.draw(3000, 1), SequentialLearner)
    assert learner.history_ and holds(learner.gain_, 0, 0.4)


def test_person_period_rows_give_the_risk():
    rng = np.random.default_rng(0)
    x = rng.normal(size=2500)
    a, rows, at_risk = rng.random(2500) < expit(x), [], np.arange(2500)
    for k in range(6):
        event = rng.random(len(at_risk)) < expit(x[at_risk] / 2 - 2.5 + 0.2 * k)
        rows.append(
            pd.DataFrame({"x": x[at_risk], "a": a[at_risk], "y": event, "id": at_risk, "k": k})
        )
        at_risk = at_risk[~event & (rng.random(len(at_risk)) > 0.1 * expit(x[at_risk]))]
    table = pd.concat(rows, ignore_index=True)
    found = fit(table, table.y).compare(True, False)
    assert holds(found, 0, 0.06) and found.diagnostics.reliable


def test_a_policy_may_shift_the_logged_dose():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 1500, 3))
    dose, (episode, step) = 0.5 * x + noise, np.indices(x.shape).reshape(2, -1)
    y = np.pad((dose[:, -1] - 0.8 * dose[:, :2].sum(axis=1) + x[:, 2])[:, None], [(0, 0), (2, 0)])
    y[:, -1] += 0.3 * rng.normal(size=1500)
    evaluator = SequentialEvaluator(random_state=0).fit(
        x.ravel(), y.ravel(), dose.ravel(), episode, step
    )
    found = evaluator.compare(dose.ravel() + 0.3)
    assert holds(found, 0.3 * (1 - 1.6), 0.06) and found.diagnostics.reliable


def test_episodes_take_the_learned_kernel():
    world, rng = RandomWorld(1).confounders(9000), np.random.default_rng(0)
    action = rng.random(9000) < expit(world.exposure)
    y, (episode, step) = action + world.outcome + rng.normal(size=9000), np.divmod(range(9000), 3)
    found = SequentialEvaluator(random_state=0).fit(world.X, y, action, episode, step)
    assert holds(found.compare(True, False), 3, 0.3)
