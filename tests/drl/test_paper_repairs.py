import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from drl import PaperModel, Trajectories
from drl.draws import Draws
from drl.models.paper.layers import Batch
from drl.models.paper.repairs import Binned, Bins

pytestmark = pytest.mark.filterwarnings("ignore:The episodes differ in length")
SMALL = {"hidden": 16, "batch_size": 128, "random_state": 0}


@pytest.fixture(scope="module")
def repaired(log):
    return PaperModel.repaired(max_steps=300, **SMALL).fit(log.data)


def contrast(model, data, **options):
    strong, weak = (model.expected_reward(data[:200], a, **options) for a in (1.6, 0.4))
    return (strong - weak).mean()


def test_it_finds_the_confounder_and_the_sign_that_its_twin_misses(repaired, log, simulator):
    twin = PaperModel.repaired(confounder_dim=0, max_steps=60, **SMALL).fit(log.data)
    truth = simulator.confounding.contrast, np.diff(simulator.confounding.logged_means).item()
    found = contrast(repaired, log.data), contrast(repaired, log.data, intervene=False)
    assert found == pytest.approx(truth, abs=0.8)
    assert contrast(twin, log.data) < -0.5
    assert roc_auc_score(log.confounder, repaired.confounder_posterior(log.data)[:, 1]) > 0.97
    first = log.data.observations[:1, 0]
    assert repaired.predict_confounder(first)[0] == pytest.approx([0.7, 0.3], abs=0.04)


def test_its_rollouts_are_confounded_as_the_log_is(repaired, log):
    drawn = repaired.rollout(log.data, random_state=0)
    strong, second = np.abs(drawn.actions) > 1, drawn.confounder[:, 1] == 1
    assert (strong[~second].mean(), strong[second].mean()) == pytest.approx((0.2, 0.8), abs=0.06)
    assert drawn.rewards.mean() == pytest.approx(log.data.rewards.mean(), abs=0.5)


def test_the_bound_and_the_posterior_are_a_naive_sum_over_the_strata(repaired, log):
    """With every draw at its mean, one sequence, step by step and stratum by stratum."""
    network, data = repaired.network_, log.data[:1]
    steps, z = network.encode(data), torch.as_tensor(repaired.row_states(data))
    x, a = steps.features, network.actions.to_unit(steps.actions)
    r = network._reward_to_unit(steps.rewards[:, None])
    joint, cost = np.log(softmax(network.prior_logits.numpy())), 0.0
    for t in range(5):
        for k, u in enumerate(torch.eye(2)):
            joint[k] += norm(*network.p_x(z[t])).logpdf(x[t]).sum()
            for head, value in (network.p_a(z[t], u), a[t]), (network.p_r(z[t], a[t], u), r[t]):
                nearest = (head.bins.centres - value).abs().argmin()
                joint[k] += np.log(softmax(head.logits.numpy())[nearest])
        mean, scale = network.p_z(z[t - 1], a[t - 1]) if t else (torch.zeros(4), torch.ones(4))
        seen = network.z_encoder(x[t])
        variance = 1 / (scale**-2 + seen.scale**-2)
        centre = variance * (mean / scale**2 + seen.mean / seen.scale**2)
        assert z[t] == pytest.approx(centre, abs=1e-4)
        ratio = variance / scale**2
        cost += (ratio - ratio.log() - 1 + ((centre - mean) / scale) ** 2).sum().item() / 2

    bound, auxiliary = network.bound(Batch.of(steps), None)
    assert (bound.item(), auxiliary.item()) == pytest.approx((logsumexp(joint) - cost, 0), abs=0.01)
    assert repaired.confounder_posterior(data)[0] == pytest.approx(softmax(joint), abs=1e-4)


def test_a_filtered_state_is_what_an_agent_can_know(repaired, log):
    network, data = repaired.network_, log.data[:4]
    steps, previous = network.encode(data), None
    for t in range(5):
        state = network.filter_step(steps.features[t::5], previous)
        previous = state, steps.actions[t::5]
        assert state.numpy() == pytest.approx(repaired.states(data)[:, t], abs=1e-5)


def test_imagined_states_stay_among_the_logged_ones(repaired, log):
    logged, far = repaired.row_states(log.data), repaired.rollout(log.data[:50], 2.0, 60, 0).states
    assert np.abs(far).max() <= np.abs(logged).max() + 1e-5


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.integers(-20, 20), min_size=1, max_size=30), st.sampled_from([0, 1e4]))
def test_bins_keep_the_mean_and_draw_only_logged_values(numbers, penalty):
    values, bins = torch.tensor([*numbers, numbers[0] - penalty]).float()[:, None], Bins(6, 1)
    bins.fit(values, Draws(0))
    marginal = Binned(bins.log_shares.expand(200, -1), bins)
    assert marginal.mean[0].item() == pytest.approx(values.mean().item(), rel=1e-4, abs=1e-3)
    assert torch.isin(marginal.draw(Draws(1)), values).all()
    assert not penalty or (bins(values) == bins(values[-1])).sum() == 1


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("ragged", {}),
        ("ragged", {"categorical": False, "warm_start": False, "filtered": False}),
        ("two_doses", {"confounder_dim": 3, "blind_decoder": False, "architecture": "paper"}),
        ("images", {"components": 4, "tables": False, "warm_start": False, "residual": False}),
        ("images", {"components": None, "binned": False, "tables": False, "warm_start": False}),
    ],
)
def test_the_switches_combine_and_are_saved(request, tmp_path, name, changes):
    data = request.getfixturevalue(name)[:20]
    sizes = SMALL | {"batch_size": 4, "max_steps": 2, "n_samples": 3}
    model = PaperModel.repaired(**sizes | changes).fit(data)
    model.save(tmp_path / "model")

    def answers(model):
        first = data.observations[:, 0]
        return [
            model.expected_reward(data, data.actions, confounder="posterior")[data.mask],
            model.expected_reward(data, data.actions, intervene=False)[data.mask],
            model.reconstruct(data, 0)[data.mask],
            model.predict_confounder(first),
            model.predict_sequence(first, 3, random_state=0),
            model.rollout(data, random_state=0).rewards,
            model.lower_bound(data, 0),
        ]

    found = answers(model)
    assert all(np.isfinite(values).all() for values in found)
    np.testing.assert_equal(answers(PaperModel.load(tmp_path / "model")), found)
    alone = Trajectories(
        *(p[1:2, : data.lengths[1]] for p in (data.observations, data.actions, data.rewards))
    )
    assert model.confounder_posterior(alone)[0] == pytest.approx(
        model.confounder_posterior(data)[1], abs=1e-4
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"binned": False}, "tables needs binned: set tables=False"),
        ({"categorical": False}, "warm_start needs categorical"),
        ({"filtered": "no"}, "filtered must be True or False"),
        ({"components": 0}, "components"),
    ],
)
def test_switches_that_cannot_work_are_refused(ragged, changes, message):
    with pytest.raises(ValueError, match=message):
        PaperModel.repaired(**changes).fit(ragged)
