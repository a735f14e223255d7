import copy

import numpy as np
import pytest
import torch

from drl import DeconfoundingModel, PaperModel, Trajectories
from drl.draws import Draws
from drl.envs import Pendulum, Simulator
from drl.models.default.state_filter import code_size_for
from drl.models.images.forecast_errors import ForecastErrors, LoggedForecasts
from drl.models.images.pixel_training import fit_pixel_decoder
from drl.training import Trainer

SIMULATOR = Simulator(Pendulum(), observation="image")


@pytest.fixture(scope="module")
def swings():
    return SIMULATOR.log(1000, random_state=0)


@pytest.fixture(scope="module")
def fitted(swings):
    return DeconfoundingModel(1, hidden=32, effort=0.3, random_state=0).fit(swings.data)


def test_frames_are_denoised_and_a_second_one_shows_the_speed(fitted):
    log = SIMULATOR.log(100, random_state=1)
    data, clean = log.data, SIMULATOR.clean_frames(log)

    def errors(frames):
        return np.mean(((frames - 0.2) / 0.6 - clean) ** 2, (0, 2, 3)) / clean.var((0, 1)).mean()

    one, two = (fitted.predict_sequence(data.observations[:, :k], 5, data.actions) for k in (1, 2))
    assert errors(fitted.reconstruct(data)).mean() < 0.4
    assert errors(one).max() < 1.1  # a blur does no worse than the mean frame, and a guess would
    assert errors(two)[2] < 0.7 * errors(one)[2]
    assert two[:, :2] == pytest.approx(fitted.reconstruct(data)[:, :2], abs=1e-4)


def test_forecast_errors_stay_on_a_ring_and_keep_their_age():
    """Codes jump along a ring, far at age 0 and a little at age 1."""
    draws = Draws(0)
    angle, age = 2 * torch.pi * draws.uniform(20_000), draws.integers(2, (20_000, 1)).float()
    jump = (2 * draws.integers(2, 20_000) - 1) * torch.where(age[:, 0] > 0, 0.1, 0.5)
    start, end = (torch.stack([a.cos(), a.sin()], 1) for a in (angle, angle + jump))
    forecast = start * jump.cos()[:, None]
    errors = ForecastErrors().fit([LoggedForecasts(forecast, age, end - forecast)], draws)
    for stray in (1.0, 1.3):
        drawn = errors.draw(stray * forecast, age, draws)
        off = (drawn.norm(dim=1) - 1).abs()
        assert off.quantile(0.98) < 0.1
        assert off.max() < 0.2  # at a cell's edge, a fitted slope adds its own noise
    turned = torch.view_as_complex(drawn).div(torch.view_as_complex(start)).angle()
    assert (turned.abs() - jump.abs()).abs().mean() < 0.05
    assert turned.mean().abs() < 0.01


def test_forecast_errors_keep_what_the_forecast_misses_and_never_repeat_in_many_dimensions():
    draws, age = Draws(0), torch.zeros(6000, 1)
    forecast, new = draws.normal((2, 6000, 24))

    def error(forecast):
        size = forecast.square().mean(1, keepdim=True) ** -0.5
        return 0.3 - 0.4 * forecast.roll(1, 1) + size * draws.normal(forecast.shape)

    errors = ForecastErrors().fit([LoggedForecasts(forecast, age, error(forecast))], draws)
    left = errors.draw(new, age + 1, draws) - new - 0.3 + 0.4 * new.roll(1, 1)
    assert left.mean().abs() < 0.02
    assert (left * new.roll(1, 1)).mean().abs() < 0.15
    long = new.square().mean(1) > 1
    assert left[~long].std() / left[long].std() == pytest.approx(1.26, abs=0.08)
    again = errors.draw(new[:1].expand(300, -1), age[:300], draws)
    assert len(again.unique(dim=0)) > 295


def drifting_waves(n, seed):
    """Strips of 24 pixels with 10 random harmonics, which each action shifts; and without noise."""
    rng = np.random.default_rng(seed)
    actions, orders = rng.uniform(-0.3, 0.3, (n, 4)), np.arange(1, 11)
    places = (actions.cumsum(1) - actions)[..., None] + np.arange(24) * np.pi / 12
    waves = np.exp(1j * places[..., None] * orders) * rng.normal(size=(n, 1, 1, 20)).view(complex)
    clean = waves.real.sum(-1)[:, :, None].repeat(2, 2)
    return Trajectories(clean + rng.normal(0, 0.3, clean.shape), actions, actions), clean


def test_a_long_code_learns_how_an_action_shifts_a_rich_picture(tmp_path):
    model = DeconfoundingModel(1, hidden=8, effort=0.7, random_state=0)
    model.fit(drifting_waves(1000, 0)[0]).save(tmp_path / "model")
    data, clean = drifting_waves(100, 1)
    for found in (model, DeconfoundingModel.load(tmp_path / "model")):
        guessed = found.predict_sequence(data.observations[:, :2], 4, data.actions)
        assert np.mean((guessed - clean)[:, 2:] ** 2) < 0.2 * clean.var()


def test_the_pixel_decoder_sharpens_frames_and_is_saved(fitted, tmp_path):
    log = SIMULATOR.log(100, random_state=1)
    fitted, more = copy.deepcopy(fitted), SIMULATOR.log(4000, random_state=2).data
    network, trainer = fitted.network_, Trainer(len(more), 0.01, Draws(0))
    fit_pixel_decoder(
        network, more, encode=network.encode(more).__getitem__, trainer=trainer, effort=0.7
    )
    fitted.save(tmp_path / "model")
    model, clean = DeconfoundingModel.load(tmp_path / "model"), SIMULATOR.clean_frames(log)
    decoded = model.reconstruct(log.data)
    np.testing.assert_array_equal(decoded, fitted.reconstruct(log.data))
    model.network_.observations.pixel_decoder = None
    errors = [np.mean((f - 0.2 - 0.6 * clean) ** 2) for f in (decoded, model.reconstruct(log.data))]
    assert errors[0] < 0.95 * errors[1]


def test_a_pixel_decoder_does_not_wipe_out_what_cannot_be_forecast():
    rng = np.random.default_rng(0)
    frames = np.eye(4, dtype=bool)[rng.integers(0, 4, (2000, 3))].reshape(2000, 3, 2, 2)
    data = Trajectories(frames, *rng.normal(size=(2, 2000, 3)))
    model = DeconfoundingModel(1, hidden=8, effort=0.2, random_state=0).fit(data)
    network, trainer = model.network_, Trainer(len(data), 0.2, Draws(0))
    network.observations.pixel_decoder = None
    plain = np.mean((model.reconstruct(data) - frames) ** 2)
    fit_pixel_decoder(
        network, data, encode=network.encode(data).__getitem__, trainer=trainer, effort=1.0
    )
    assert np.mean((model.reconstruct(data) - frames) ** 2) < 1.05 * plain < 0.6 * frames.var()


def test_the_repaired_models_memory_is_the_last_move_and_the_age(images):
    model = PaperModel.repaired(state_dim=3, hidden=8, max_steps=2, random_state=0).fit(images)
    network, steps, previous = model.network_, model.network_.encode(images), None
    for states in (model.states(images), model.rollout(images, random_state=0).states):
        assert (states[..., -1] == [0, 0.5, 1, 1, 1]).all()
        assert not states[:, 0, 3:].any()
        assert np.median(np.abs(states[:, 1:, 3:6] - np.diff(states[..., :3], axis=1))) < 1e-6
    for t in range(5):
        previous = network.filter_step(steps.features[t::5], previous), steps.actions[t::5]
        assert previous[0].numpy() == pytest.approx(model.states(images)[:, t], abs=1e-5)


@pytest.mark.parametrize(("strong", "size"), [(0, 8), (13, 8), (14, 32)])
def test_richer_pictures_get_longer_codes(strong, size):
    spreads = torch.where(torch.arange(64) < strong, 3.0, 1.0)
    assert code_size_for(torch.stack([spreads, -spreads])) == size


@pytest.mark.filterwarnings("ignore::drl.AssumptionWarning")
def test_an_opening_of_vectors_is_filtered_as_a_log_is():
    data = Simulator(Pendulum()).log(60, random_state=0).data
    seen = data.observations.copy()
    seen[::2, 1, 2] = np.nan
    data = Trajectories(seen, data.actions, data.rewards)
    model = DeconfoundingModel(1, memory=True, hidden=4, effort=0.002, random_state=0).fit(data)
    path = model.predict_sequence(seen[:, :3], 4, data.actions)
    np.testing.assert_allclose(path[:, :3], seen[:, :3], atol=1e-4)


def test_a_few_observations_need_their_actions_and_room(fitted, swings):
    seen = swings.data.observations[:3, :3]
    for horizon, actions in ((5, None), (2, 1.0)):
        with pytest.raises(ValueError, match="With 3 observations a sequence"):
            fitted.predict_sequence(seen, horizon, actions)


def test_frames_in_other_units_are_warned_of(fitted, swings, recwarn):
    data = swings.data[:5]
    fitted.predict_sequence(data.observations[:, 0].astype(np.uint8) * 255, 2)
    assert not recwarn
    with pytest.warns(UserWarning, match="logged pixels, 0 to 1"):
        fitted.predict_sequence(255.0 * data.observations[:, 0], 2)
    with pytest.warns(UserWarning, match="logged pixels, 0 to 1"):
        fitted.reconstruct(Trajectories(255.0 * data.observations, data.actions, data.rewards))


@pytest.mark.filterwarnings("ignore::drl.AssumptionWarning")
def test_noisy_frames_do_not_hide_the_confounder_of_episodes_that_end():
    rng, n = np.random.default_rng(2), 400
    frail = rng.random((n, 1)) < 0.4
    action = (rng.random((n, 5)) < np.where(frail, 0.85, 0.15)).astype(int)
    place = rng.integers(6, 13, (n, 1)) + np.cumsum(2 * action - 1, 1) - (2 * action - 1)
    frames = np.abs(np.arange(20) - place[..., None, None]) < 1.5
    frames = frames + 0.05 * rng.normal(size=(n, 5, 8, 20))
    rewards = action - 3 * frail + rng.normal(size=(n, 5))
    lengths, terminal = rng.integers(1, 6, n), rng.random(n) < 0.5
    data = Trajectories(frames, action, rewards, lengths, terminal=terminal)
    model = DeconfoundingModel(hidden=32, effort=0.15, random_state=0).fit(data)
    assert model.diagnostics_.identified
    assert model.contrast(data, 1, 0).value == pytest.approx(1, abs=0.45)
