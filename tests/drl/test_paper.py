import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal
from torch import nn

from drl import PaperModel, Trajectories
from drl.draws import Draws
from drl.models.inputs.layout import Layout
from drl.models.paper.dynamics import PaperDynamics
from drl.models.paper.layers import Batch, Combiner, DiagonalGaussian
from drl.models.paper.repairs import Repairs


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.forward = formula


def normal(mean, scale=1.0):
    return DiagonalGaussian(mean, torch.full_like(mean, scale))


def blank(confounder_dim):
    """One-dimensional everything, with actions and rewards already on the networks' scales."""
    network = PaperDynamics(
        Layout.of(Trajectories([[0.0, 0.0]], [[-1.0, 1.0]], [[0.0, 1.0]])),
        state_dim=1,
        confounder_dim=confounder_dim,
        n_samples=4000,
        paper_architecture=False,
        hidden=4,
        repairs=Repairs(),
        draws=Draws(0),
    )
    network.actions.scaler.fit(torch.tensor([[-1.0], [1.0]]))
    network.reward_range.fit(torch.tensor([[0.0], [1.0]]))
    return network.requires_grad_(False)


@pytest.mark.parametrize("confounder_dim", [0, 1])
@pytest.mark.parametrize("error", [0.0, 0.5])
def test_the_bound_is_the_evidence_less_the_posteriors_error(confounder_dim, error):
    """z₂ = z₁ + a₁ + ε, x = z + ε, a = u + ε and r = a + u + ε, with every ε standard normal."""
    x, a, r = np.array([0.3, -0.4]), np.array([0.8, -0.2]), np.array([0.5, 0.9])
    network = blank(confounder_dim)
    network.p_x = Formula(lambda zu: normal(zu[..., :1]))
    network.p_a = Formula(lambda z, u: normal(0 * z + u.sum(-1, keepdim=True)))
    network.p_r = Formula(lambda z, a, u: normal(a + u.sum(-1, keepdim=True)))
    network.p_z = Formula(lambda z, a: normal(z + a))

    def exact_state(hidden, previous):
        if previous is None:
            return normal(0 * hidden[:, :1] + (x[0] + (x[1] - a[0]) / 2) / 2.5 + error, 2.5**-0.5)
        return normal((previous[0] + previous[1] + x[1]) / 2, 2**-0.5)

    network.q_z = Formula(exact_state)
    network.q_u = Formula(lambda hidden: normal(0 * hidden[:, :1] + r.sum() / 5 + error, 5**-0.5))
    network.q_a = Formula(lambda x: normal(x))
    network.q_r = Formula(lambda x, a: normal(x + a))

    xs, actions, rs = (torch.tensor(v).float().expand(20_000, 2) for v in (x, a, r))
    batch = Batch(
        xs[..., None], actions[..., None], rs[..., None], torch.ones(20_000, 2, dtype=bool)
    )
    bound, auxiliary = network.bound(batch, Draws(0))
    evidence = multivariate_normal([0, a[0]], [[2, 1], [1, 3]]).logpdf(x)
    evidence += multivariate_normal(cov=np.eye(4) + confounder_dim).logpdf([*a, *(r - a)])
    divergence = error**2 / 2 * (2.5 + 5 * confounder_dim)
    assert bound.mean().item() == pytest.approx(evidence - divergence, abs=0.05)
    assert auxiliary[0].item() == pytest.approx(
        multivariate_normal([*x, *(x + a)]).logpdf([*a, *r])
    )


def test_equation_20_under_the_prior_the_posterior_and_the_action():
    network, z, a = blank(1), torch.zeros(1, 1), torch.ones(1, 1)
    network.p_a = Formula(lambda z, u: normal(u))
    network.p_r = Formula(lambda z, a, u: normal(a + u + u**2))
    assert network.do_reward(z, a).item() == pytest.approx(2, abs=0.1)
    own = network.do_reward(z, a, torch.tensor([[2.0, 0.5]]))
    assert own.item() == pytest.approx(1 + 2 + 4.25, abs=0.1)
    seen = network.observational_reward(z, a)
    assert seen.item() == pytest.approx(1 + 0.5 + 0.75, abs=0.1)  # u ~ N(½, ½)


def test_the_combiner_is_appendix_ds():
    combiner, draws = Combiner(state_dim=2, action_size=1, width=3, draws=Draws(0)), Draws(1)
    z, a, hidden = draws.normal(2), draws.normal(1), draws.normal(3)
    w = {name: value.numpy() for name, value in combiner.state_dict().items()}

    def affine(name, value):
        return w[f"{name}.weight"] @ np.asarray(value) + w[f"{name}.bias"]

    h = (np.tanh(affine("state", z)) + np.tanh(affine("action", a)) + hidden.numpy()) / 4
    mean, variance = np.split(affine("head.linear", h), 2)
    found = combiner(hidden, (z, a))
    assert found.mean.tolist() == pytest.approx(mean, abs=1e-6)
    assert (found.scale**2).tolist() == pytest.approx(np.logaddexp(0, variance), abs=1e-3)


def test_training_raises_the_bound_and_states_read_the_future(log):
    data = log.data[:300]
    early, later = (PaperModel(hidden=16, max_steps=n, random_state=0).fit(data) for n in (1, 40))
    assert later.lower_bound(data, 0).mean() > early.lower_bound(data, 0).mean() + 1
    changed = Trajectories(data.observations, data.actions, data.rewards - [0, 0, 0, 0, 9])
    assert not np.allclose(later.states(data)[:, 0], later.states(changed)[:, 0], atol=1e-6)


@pytest.mark.parametrize("confounder_dim", [0, 2])
def test_the_published_preset_runs_on_images(images, confounder_dim):
    model = PaperModel.paper(confounder_dim=confounder_dim, max_steps=1, batch_size=2)
    data = images[:10]
    assert model.fit(data).states(data).shape == (10, 5, 50)
    assert model.confounder_posterior(data).shape == (10, confounder_dim)
    assert model.predict_sequence(data.observations[:, 0]).shape == (10, 5, 28, 28)
    same = model.expected_reward(data, 1.0) == model.expected_reward(data, 1.0, intervene=False)
    assert same.all() == (confounder_dim == 0)
