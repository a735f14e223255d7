"""Logs that cannot support a figure must not give a confident one."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drl import ActorCritic, AssumptionWarning, DeconfoundingModel, Trajectories
from drl.draws import Draws
from drl.models.inputs.layout import Layout
from drl.models.inputs.observations import ObservationCoder


def visits(n=1200):
    """The drug "new" is worth +1. "trial" is worth +5, but only the sturdy ever get it."""
    rng = np.random.default_rng(3)
    patient, visit = np.divmod(np.arange(6 * n), 6)
    frail = (rng.random(n) < 0.4)[patient]
    drug = np.where(rng.random(6 * n) < np.where(frail, 0.9, 0.15), "new", "old").astype(object)
    drug[~frail & (rng.random(6 * n) < 0.2)] = "trial"
    health = (drug == "new") + 5 * (drug == "trial") - 3 * frail + rng.normal(size=6 * n)
    columns = {"patient": patient, "visit": visit, "drug": drug, "health": health, "frail": frail}
    context = {"pulse": rng.normal(70, 9, 6 * n), "ward": rng.choice(["east", "west"], n)[patient]}
    return pd.DataFrame(columns | context)


def read(table):
    roles = {"episode": "patient", "step": "visit", "action": "drug", "outcome": "health"}
    return Trajectories.from_frame(table, context=["pulse", "ward"], **roles)


def fit(data):
    return DeconfoundingModel(2, memory=False, hidden=16, effort=0.15, random_state=0).fit(data)


@pytest.fixture(scope="module")
def clinic():
    return fit(read(visits()))


@pytest.fixture(scope="module")
def doctor(clinic):
    return ActorCritic(n_iterations=30, random_state=0).fit(clinic)


def test_an_action_that_one_stratum_never_takes_gets_no_interval(clinic):
    data = read(visits())
    assert clinic.contrast(data, "new", "old").value == pytest.approx(1, abs=0.3)
    assert clinic.contrast(data, "new", "old").stderr < 0.3
    unknown = clinic.contrast(data, "trial", "old")
    assert unknown.interval() == (-np.inf, np.inf)
    assert "'trial' in stratum 2" in str(unknown)
    assert np.isnan(clinic.stratum_rewards(data, "trial")).tolist() == [False, True]


def test_an_agent_keeps_to_supported_actions_after_saving_too(doctor, tmp_path):
    doctor.save(tmp_path / "agent.safetensors")
    for agent in (doctor, ActorCritic.load(tmp_path / "agent.safetensors")):
        assert set(agent.predict(visits().head(50))[0]) == {"new"}


def test_a_table_is_read_by_its_column_names(clinic):
    table = visits().query("visit == 0").head(20)
    expected = clinic.predict_sequence(read(visits()).observations[:20, 0], 2, "new", 0)
    assert clinic.predict_sequence(table[["ward", "pulse"]], 2, "new", 0) == pytest.approx(expected)
    with pytest.raises(ValueError, match="'north'"):
        clinic.predict_sequence(table.assign(ward="north"), 2)
    with pytest.raises(ValueError, match="'pulse'"):
        clinic.predict_sequence(table[["ward"]], 2)


@pytest.mark.parametrize("agent", ["new", lambda seen: np.full(len(seen), "new")])
def test_one_action_or_a_function_is_an_agent(clinic, agent):
    assert set(clinic.rollout(read(visits(60)), agent, 2).actions.ravel()) == {"new"}


def test_a_stratum_that_drops_out_is_flagged():
    with pytest.warns(AssumptionWarning):
        model = fit(read(visits().query("not frail or visit < 2")))
    assert "length" in [check.name for check in model.diagnostics_.checks if not check.passed]


def test_numbers_stored_as_text_are_refused():
    with pytest.raises(ValueError, match=r"'pulse' .*holds numbers as text"):
        read(visits(60).astype({"pulse": str}))


def test_dates_order_the_steps():
    table = visits(60)
    dated = table.assign(visit=pd.to_datetime(table.visit, unit="D").dt.date)
    assert read(dated[::-1]).rewards.sum(0) == pytest.approx(read(table).rewards.sum(0), abs=1e-3)


def test_an_action_that_a_rule_gave_has_no_interval():
    table = visits(600)
    data = read(table.assign(drug=np.where(table.pulse > 70, "new", "old")))
    with pytest.warns(AssumptionWarning):
        model = DeconfoundingModel(2, memory=False, hidden=16, effort=0.6, random_state=0).fit(data)
    assert model.contrast(data, "new", "old").stderr == np.inf
    assert "all but never takes" in str(model.contrast(data, "new", "old"))
    assert not model.lacks(data, data.actions).any()


def test_states_in_other_units_have_no_interval(clinic):
    table = visits(100)
    assert (
        clinic.contrast(read(table.assign(pulse=table.pulse / 60)), "new", "old").stderr == np.inf
    )


def test_a_subgroup_may_lack_a_level_but_not_bring_one(clinic):
    west = visits(200).assign(ward="west")
    whole = read(west.astype({"ward": pd.CategoricalDtype(["east", "west"])}))
    alone, among_all = (clinic.contrast(data, "new", "old") for data in (read(west), whole))
    assert alone.to_dict() == among_all.to_dict()
    with pytest.raises(ValueError, match="only one has 'ward=north'"):
        clinic.states(read(west.assign(ward="north")))


def test_a_rule_sees_flags_exactly(clinic):
    data = read(visits(200))
    taken = clinic.rollout(data, lambda x: np.where(x[:, 2] == 1, "new", "old"), 3).actions
    assert np.array_equal(taken[:, 0] == "new", data.observations[:, 0, 2] == 1)
    assert np.array_equal(clinic.reconstruct(data)[..., 1:], data.observations[..., 1:])
    with pytest.raises(IndexError, match=r"columns \['pulse', 'ward=east'"):
        clinic.rollout(data, lambda x: x["pulse"])


@given(st.lists(st.integers(-50_000, 50_000), min_size=2), st.sampled_from([1, 10, 100]))
def test_short_decimals_survive_coding(numbers, unit):
    x = np.array(numbers)[:, None, None] / unit
    data = Trajectories(x, np.arange(len(x))[:, None] % 2, x[..., 0])
    coder = ObservationCoder(Layout.of(data))
    coder.fit(data, Draws(0))
    assert np.array_equal(coder.restore(coder(x)), x)


def test_an_agent_can_play_its_models_environment(clinic, doctor):
    env = clinic.as_env()
    info = env.reset(seed=0)[1]
    assert 40 < info["observation"][0] < 100
    (action,), _ = doctor.predict(info["observation"][None])
    by_label = env.step(action)[1]
    env.reset(seed=0)
    assert by_label == env.step(["new", "old", "trial"].index(action))[1]


def test_mistaken_arguments_are_named(clinic, doctor, tmp_path):
    with pytest.raises(TypeError, match="one step of each sequence"):
        doctor.predict(read(visits(10)))
    with pytest.raises(ValueError, match=r"no column 'pulse'. Did you mean 'Pulse'"):
        read(visits(10).rename(columns={"pulse": "Pulse"}))
    clinic.save(tmp_path / "model")
    with pytest.raises(ValueError, match="cannot use the device 'cuda:99'"):
        DeconfoundingModel.load(tmp_path / "model", device="cuda:99")
