"""What both models, and the agents on them, promise for every kind of log."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from drl import ActorCritic, DeconfoundingModel, PaperModel, Trajectories
from drl.draws import Draws
from drl.training import Trainer

pytestmark = pytest.mark.filterwarnings("ignore::drl.AssumptionWarning")


def answers(model, data):
    data, first = data[:6], data.observations[:6, 0]
    return [
        model.expected_reward(data, data.actions),
        model.expected_reward(data, data.actions[0, 0], intervene=False),
        model.expected_reward(data, data.actions, confounder="posterior"),
        model.reconstruct(data, random_state=0),
        model.confounder_posterior(data),
        model.predict_confounder(first),
        model.predict_sequence(first, 3, random_state=0),
        model.rollout(data, random_state=0).rewards,
    ]


def test_shapes_and_padding(any_fit):
    model, data = any_fit
    *rewards, seen, posterior, glance, path, drawn = answers(model, data)
    for values in rewards:
        assert np.array_equal(np.isfinite(values), data.mask[:6])
    assert seen.shape == data.observations[:6].shape
    assert posterior.shape == glance.shape == (6, 2)
    assert path.shape == (6, 3, *data.observations.shape[2:])
    assert np.isfinite(drawn).all()
    parts = (p[1:2, : data.lengths[1]] for p in (data.observations, data.actions, data.rewards))
    assert model.confounder_posterior(Trajectories(*parts))[0] == pytest.approx(
        posterior[1], abs=1e-5
    )


def test_refits_pickles_and_files_agree_and_global_seeds_stay(any_fit, tmp_path):
    model, data = any_fit
    before = torch.get_rng_state(), np.random.get_state()[1].copy()  # noqa: NPY002
    model.save(tmp_path / "model")
    loaded, expected = type(model).load(tmp_path / "model"), answers(model, data)
    for other in (clone(model).fit(data), pickle.loads(pickle.dumps(model)), loaded):
        np.testing.assert_equal(answers(other, data), expected)
    assert loaded.history_.equals(model.history_)
    assert getattr(loaded, "diagnostics_", None) == getattr(model, "diagnostics_", None)
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])  # noqa: NPY002


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized|not having a spec)")
def test_it_is_an_environment(any_fit):
    check_env(any_fit[0].as_env())


@pytest.mark.parametrize("make", [ActorCritic, ActorCritic.paper], ids=["default", "paper"])
def test_agents_train_act_and_reload(any_fit, make, tmp_path):
    model, data = any_fit
    agent = make(n_iterations=2, n_rollouts=4, horizon=2, hidden=4, random_state=0).fit(model)
    agent.save(tmp_path / "agent")

    def play(player):
        state = player.predict(data.observations[:9, 0])[1]
        return player.predict(data.observations[:9, 1], state)

    actions = play(agent)[0]
    assert actions.shape == data.actions[:9, 0].shape
    assert actions.dtype.kind == data.actions.dtype.kind
    for other in (ActorCritic.load(tmp_path / "agent"), clone(agent).fit(model)):
        np.testing.assert_equal(play(other), play(agent))
    assert model.rollout(data[:9], agent, 3).actions.shape == (9, 3, *actions.shape[1:])


def test_importing_and_fitting_leave_the_warning_filters_as_they_were():
    script = (
        "import numpy as np, warnings; before = warnings.filters[:]; import drl;"
        "data = drl.Trajectories(*np.random.default_rng(0).normal(size=(3, 50, 3)));"
        "model = drl.DeconfoundingModel(1, hidden=2, effort=0.001).fit(data);"
        "drl.ActorCritic(n_iterations=1, horizon=1).fit(model);"
        "print([entry for entry in warnings.filters if entry not in before])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_other_data_is_refused(model, log, ragged):
    with pytest.raises(ValueError, match="fitted on observations of shape"):
        model.states(ragged)
    with pytest.raises(ValueError, match="one a step"):
        model.expected_reward(log.data, [1.0, 2.0])
    with pytest.raises(ValueError, match="finite"):
        model.expected_reward(log.data, np.nan)
    with pytest.raises(NotFittedError):
        PaperModel().states(ragged)
    with pytest.raises(ValueError, match="'c' is not among the logged ones"):
        PaperModel(max_steps=1).fit(ragged).expected_reward(ragged, "c")


def test_bad_files(model, tmp_path):
    path = tmp_path / "model"
    model.save(path)
    with pytest.raises(ValueError, match=r"use DeconfoundingModel\.load"):
        PaperModel.load(path)
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["cme-drl"]) | {"format_version": 5}
    save_file(load_file(path), tmp_path / "newer", {"cme-drl": json.dumps(header)})
    with pytest.raises(ValueError, match="format version 5"):
        DeconfoundingModel.load(tmp_path / "newer")
    for content in (path.read_bytes()[:-9], pickle.dumps([1])):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            DeconfoundingModel.load(tmp_path / "bad")


def test_a_failed_save_leaves_the_old_file(model, tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left")

    (tmp_path / "model").write_text("old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        model.save(tmp_path / "model")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("anneal", [True, False])
def test_training_stops_early_and_keeps_the_best_weights(anneal):
    """Training pulls the weight towards 5, and validation prefers 1."""
    network, trainer = (
        torch.nn.ParameterList([torch.zeros(())]),
        Trainer(20, 0.5, Draws(0), progress=True),
    )

    def loss(rows):
        return (network[0] - (5 if network.training else 1)) ** 2

    trainer.train("toy", network, loss, steps=200, batch_size=2, learning_rate=0.05, anneal=anneal)
    assert network[0].item() == pytest.approx(1, abs=0.3)
    assert len(trainer.history) < 15
