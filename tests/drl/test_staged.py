import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from drl import AssumptionWarning, DeconfoundingModel, Trajectories


def small(n_strata=2, effort=0.15):
    return DeconfoundingModel(n_strata, memory=False, hidden=16, effort=effort, random_state=0)


def patients(flaw=None, strata=2.0, n=1500, seed=0):
    """Treatment is worth +1, and the treated stratum is sicker. `flaw` breaks one assumption."""
    rng = np.random.default_rng(seed)
    u = rng.choice([-1.0, 1.0], n)
    x, taken, luck, steps = rng.normal(size=n) + u * (flaw == "first_state"), 0.5, 0, []
    for _ in range(6):
        habit = 3 * (taken - 0.5) * (flaw == "action_carry_over")
        odds = 0.7 * strata * u + habit + 2 * luck * (flaw == "reward_feedback")
        taken, luck = rng.random(n) < expit(odds), rng.normal(size=n)
        steps.append((x, taken.astype(int), taken - u + luck))
        x = 0.5 * x + 0.5 * rng.normal(size=n) + 0.4 * u * (flaw == "transitions")
    return Trajectories(*(np.stack(part, 1) for part in zip(*steps, strict=True)))


def test_it_recovers_the_reward_that_the_log_reverses(simulator, log, model, vanilla):
    contrast = model.contrast(log.data, 1.6, 0.4)
    low, high = contrast.interval()
    assert 0 < low < simulator.confounding.contrast < high
    assert vanilla.contrast(log.data, 1.6, 0.4).interval()[1] < 0
    gaps = [
        np.mean(np.subtract(*(model.expected_reward(log.data, a, do) for a in (1.6, 0.4))))
        for do in (True, False)
    ]
    assert gaps[0] == pytest.approx(contrast.value, abs=1e-3)
    assert gaps[1] == pytest.approx(np.diff(simulator.confounding.logged_means)[0], abs=0.7)


def test_it_finds_the_strata(simulator, log, model):
    posterior = model.confounder_posterior(log.data)
    found, best = (
        roc_auc_score(log.confounder, p[:, 1]) for p in (posterior, log.oracle_posterior)
    )
    assert found > best - 0.02
    assert model.prior_ == pytest.approx([0.7, 0.3], abs=0.04)
    assert model.diagnostics_.identified
    assert model.diagnostics_.warnings == []
    gap = np.diff(model.stratum_rewards(log.data, 1.6))[0]
    assert gap == pytest.approx(np.diff(simulator.confounding.means[1])[0], abs=1.5)
    own = model.expected_reward(log.data, 1.6, confounder="posterior")
    excess = (own - model.expected_reward(log.data, 1.6)).mean(1)
    assert excess[log.confounder == 1].mean() < -4 < 1 < excess[log.confounder == 0].mean()


def test_its_paths_and_rollouts_follow_the_world(log, model):
    data = log.data[:1500]
    path = model.predict_sequence(data.observations[:, 0], 5, data.actions)
    still = np.abs(data.observations[:, :1] - data.observations).mean()
    assert np.abs(path - data.observations).mean() < 0.25 * still
    rollouts = model.rollout(data, random_state=0)
    assert rollouts.rewards.mean() == pytest.approx(data.rewards.mean(), abs=0.7)
    assert rollouts.rewards.std() == pytest.approx(data.rewards.std(), rel=0.1)
    strong = np.abs(rollouts.actions[rollouts.confounder[:, 1] == 1]) >= 1
    assert strong.mean() == pytest.approx(0.8, abs=0.06)


def test_an_interval_allows_for_a_jump_inside_a_cell():
    rng = np.random.default_rng(0)
    doses = rng.random((400, 3))
    data = Trajectories(rng.normal(size=doses.shape), doses, (doses > 0.43) + 0.01 * doses)
    low, high = small(1, 0.01).fit(data).contrast(data, 0.45, 0.1).interval()
    assert low < 1 < high


def test_unequal_lengths_and_labels(ragged):
    contrast = small().fit(ragged).contrast(ragged, "b", "a")
    assert contrast.value == pytest.approx(1, abs=3 * contrast.stderr)
    assert contrast.stderr < 0.15


@pytest.mark.parametrize("part", ["first_state", "transitions"])
def test_a_stratum_that_moves_the_state_is_modelled(part):
    model = small(effort=0.08).fit(data := patients(part))
    assert part in model.diagnostics_.moves
    assert model.diagnostics_.warnings == []
    assert model.contrast(data, 1, 0).value == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("flaw", ["action_carry_over", "reward_feedback"])
def test_a_broken_assumption_warns(flaw):
    with pytest.warns(AssumptionWarning):
        checks = small().fit(patients(flaw)).diagnostics_.checks
    assert flaw in [check.name for check in checks if not check.passed]


@pytest.mark.parametrize(("strata", "count"), [(0, 1), (2, 2)])
def test_auto_counts_the_strata(strata, count):
    model = small("auto", 0.1).fit(patients(strata=strata))
    assert model.n_strata_ == count
    assert model.diagnostics_.warnings == []


def test_strata_that_are_not_there_warn():
    with pytest.warns(AssumptionWarning, match="No strata were identified"):
        model = small(effort=0.05).fit(data := patients(strata=0))
    assert "that of one stratum" in str(model.contrast(data, 1, 0))


def test_surplus_strata_warn_and_get_no_rewards_of_their_own():
    with pytest.warns(AssumptionWarning):
        model = small(4, 0.1).fit(data := patients())
    assert not model.diagnostics_.distinct
    assert np.isnan(model.stratum_rewards(data, 1)).all()
    assert not model.lacks(data, 1)[0]


def test_a_graded_confounder_is_noticed_and_corrected_for():
    rng = np.random.default_rng(0)
    u = rng.normal(size=(1000, 1))
    taken = rng.random((1000, 6)) < expit(1.5 * u)
    x, noise = rng.normal(size=(2, 1000, 6))
    with pytest.warns(AssumptionWarning) as caught:
        model = small().fit(data := Trajectories(x, taken.astype(int), taken - 3 * u + noise))
    assert any("more grades than there are strata. The" in str(w.message) for w in caught)
    assert model.contrast(data, 1, 0).value == pytest.approx(1, abs=0.15)
    gap = model.expected_reward(data, 1) - model.expected_reward(data, 0)
    assert gap.mean() == pytest.approx(1, abs=0.15)


def test_a_hidden_speed_brings_a_memory(log, model):
    angles = Trajectories(log.data.observations[..., :2], log.data.actions, log.data.rewards)[:600]
    remembering = DeconfoundingModel(1, hidden=16, effort=0.04, random_state=0).fit(angles)
    assert model.states(log.data[:2]).shape[-1] == 3
    cos, sin, cos_trend, sin_trend, _ = remembering.states(angles)[:, -1].T
    speed = cos * sin_trend - sin * cos_trend
    assert np.corrcoef(speed, log.states[:600, -1, 1])[0, 1] > 0.8


def test_imagined_flags_stay_flags_and_fixed_columns_stay_fixed():
    data, rng = patients(n=300), np.random.default_rng(0)
    age = np.repeat(rng.uniform(20, 90, (300, 1)), 6, 1)
    x = np.stack([age, rng.random((300, 6)) < 0.3], -1)
    data = Trajectories(x, data.actions, data.rewards)
    model = small(1, 0.3).fit(data)
    imagined, real = model.rollout(data, horizon=6, random_state=0).states, model.states(data)
    assert np.array_equal(imagined[..., 0], real[..., 0])
    assert np.array_equal(np.unique(imagined[..., 1]), np.unique(real[..., 1]))
    assert np.mean(imagined[:, 1:, 1] > 0) == pytest.approx(0.3, abs=0.08)


@pytest.mark.filterwarnings("ignore::drl.AssumptionWarning")
def test_units_do_not_matter():
    data = patients(n=200)
    scaled = Trajectories(data.observations * 1e3 + 1e9, data.actions, data.rewards * 1e-6 + 5)
    first, second = (small(effort=0.02).fit(d).contrast(d, 1, 0) for d in (data, scaled))
    assert second.value * 1e6 == pytest.approx(first.value, abs=0.01)


def test_bad_logs_and_settings(log, model):
    x, a, r = log.data.observations, log.data.actions, log.data.rewards
    for data, message in [
        (Trajectories(x[:, :2], a[:, :2], r[:, :2]), "sequences of 3 or more steps"),
        (log.data[:20], "this log has 20"),
        (Trajectories(x, 0 * a, r), "Every logged action is the same"),
        (Trajectories(x, (100 * a).astype(int), r), "Pass amounts as floats"),
    ]:
        with pytest.raises(ValueError, match=message):
            DeconfoundingModel().fit(data)
    with pytest.raises(ValueError, match="n_strata"):
        DeconfoundingModel(0).fit(log.data)
    with pytest.raises(TypeError, match=r"\.data"):
        DeconfoundingModel().fit(log)
    with pytest.raises(ValueError, match="outside the logged range"):
        model.contrast(log.data, 3.0, 0.0)
    with pytest.raises(FloatingPointError, match=r"transition at step .* Lower learning_rate"):
        DeconfoundingModel(learning_rate=1e30).fit(log.data)
