"""Models and agents on a GPU, if there is one."""

import numpy as np
import pytest
import torch
from sklearn.base import clone

from drl import ActorCritic, DeconfoundingModel

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore::drl.AssumptionWarning"),
]


def answers(model, data):
    return [
        model.expected_reward(data, data.actions),
        model.confounder_posterior(data),
        model.predict_confounder(data.observations[:, 0]),
    ]


@pytest.mark.parametrize("make", [ActorCritic, ActorCritic.paper], ids=["default", "paper"])
def test_what_a_gpu_fitted_answers_alike_on_the_cpu(any_fit, make, tmp_path):
    on_cpu, data = any_fit
    model = clone(on_cpu).set_params(device="cuda").fit(data)
    agent = make(n_iterations=2, n_rollouts=4, horizon=2, hidden=4, random_state=0).fit(model)
    agent.save(tmp_path / "agent")
    for device in "cpu", "cuda":
        loaded = ActorCritic.load(tmp_path / "agent", device=device)
        assert loaded.model_.network_.device.type == device
        for found, fitted in zip(answers(loaded.model_, data), answers(model, data), strict=True):
            np.testing.assert_allclose(found, fitted, atol=0.01)
        assert np.isfinite(loaded.model_.rollout(data[:9], loaded, 3).rewards).all()


def test_a_gpu_finds_the_hidden_confounder(ragged):
    model = DeconfoundingModel(2, effort=0.3, device="cuda", random_state=0).fit(ragged)
    gain = model.expected_reward(ragged, "b") - model.expected_reward(ragged, "a")
    assert np.nanmean(gain) == pytest.approx(1, abs=0.15)
