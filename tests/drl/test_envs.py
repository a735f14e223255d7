import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.ndimage import center_of_mass

from drl.envs import CartPole, Confounding, Digits, Pendulum, Simulator


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
@pytest.mark.parametrize(
    ("name", "observation"),
    [(n, o) for n in ("Pendulum", "CartPole") for o in ("vector", "image")] + [("MNIST", None)],
)
def test_gymnasium_accepts_it(name, observation):
    check_env(gymnasium.make(f"Confounded{name}-v0", observation=observation).unwrapped)


def test_the_papers_tables_make_its_paradox():
    tables = Confounding()
    assert tables.contrast == pytest.approx(199 * (0.8 * 0.06 + 0.2 * 0.04))
    assert np.diff(tables.logged_means)[0] == pytest.approx(-3.26, abs=0.005)


def test_pendulum_is_gymnasiums():
    theirs, ours = gymnasium.make("Pendulum-v1").unwrapped, Pendulum()
    rng = np.random.default_rng(0)
    for state in ours.start(50, rng, spread=True):
        theirs.state, torque = state.copy(), rng.uniform(-2, 2, 1)
        seen, reward, *_ = theirs.step(torque)
        assert ours.vector(ours.advance(state[None], torque))[0] == pytest.approx(seen, abs=1e-5)
        assert ours.reward(state[None], torque)[0] == pytest.approx(reward)


def test_cart_pole_is_gymnasiums():
    theirs, order = gymnasium.make("CartPole-v1").unwrapped, [2, 3, 0, 1]
    for push, state in enumerate(np.random.default_rng(0).uniform(-2, 2, (20, 4))):
        theirs.reset()
        theirs.state = state[order]
        seen = theirs.step(push % 2)[0]
        moved = CartPole().advance(state[None], np.array([push % 2]))[0]
        assert moved[order] == pytest.approx(seen, abs=1e-5)


def test_a_log_follows_the_tables():
    world = Pendulum()
    log = Simulator(world).log(40_000, random_state=0)
    strong, u = world.is_strong(log.data.actions), log.confounder
    original = world.reward(log.states.reshape(-1, 2), log.data.actions.ravel()).reshape(-1, 5)
    good = log.data.rewards - original > -100
    assert u.mean() == pytest.approx(0.2, abs=0.01)
    assert [strong[u == k].mean() for k in (0, 1)] == pytest.approx([0.24, 0.77], abs=0.01)
    rates = [good[u == k][strong[u == k] == s].mean() for k in (0, 1) for s in (True, False)]
    assert rates == pytest.approx([0.93, 0.87, 0.73, 0.69], abs=0.015)
    unsure = np.abs(log.oracle_posterior[:, 1] - 0.5) < 0.2
    assert u[unsure].mean() == pytest.approx(log.oracle_posterior[unsure, 1].mean(), abs=0.03)


def test_frames_have_a_fifth_of_their_bits_flipped_and_three_squares_in_a_row():
    simulator = Simulator(Pendulum(), observation="image")
    log = simulator.log(200, random_state=0)
    assert np.mean(log.data.observations != simulator.clean_frames(log)) == pytest.approx(
        0.2, abs=0.003
    )
    assert {"".join(map(str, row)) for row in log.squares.astype(int)} == {
        "11100",
        "01110",
        "00111",
    }
    assert log.data.observations[log.squares][:, :2, :2].all()


def test_pictures_point_where_the_state_says():
    upright = Pendulum().draw(np.zeros((1, 2)))
    for world in (Pendulum(), Digits(upright)):
        for angle in (0, 1, -2.5):
            row, column = np.subtract(center_of_mass(world.draw(np.array([[angle, 0]]))[0]), 13.5)
            assert np.arctan2(column, -row) == pytest.approx(angle, abs=0.05)


def test_a_digit_pays_its_degrees_from_upright_after_the_turn():
    state = np.array([[np.radians(170), 0]])
    assert Digits(angle_weight=0.1).reward(state, np.array([30.0])) == pytest.approx(-16)


def test_batched_returns_match_the_environments():
    class Right:
        def predict(self, observations, state=None):
            return np.ones(len(observations), int), None

    env = gymnasium.make("ConfoundedCartPole-v0", confounding=Confounding(bad=-1, noise=0))
    env.reset(seed=0)
    batched = env.unwrapped.simulator.run(Right(), start=env.unwrapped.state)
    steps = [env.step(1) for _ in range(200)]
    assert batched.returns[0] == pytest.approx(sum(step[1] for step in steps))
    assert [step[2:4] for step in steps[-2:]] == [(False, False), (False, True)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Confounding(prior=(0.5, 0.2)), "sum to 1"),
        (lambda: Confounding(strong=(0.5,)), "strong must hold 2"),
        (lambda: Digits(np.zeros((3, 8, 8))), "28, 28"),
        (lambda: Simulator(Digits()), "no state vector"),
        (lambda: Simulator(CartPole()).admit([2], 1), "0 .push left"),
        (lambda: Simulator(Pendulum()).admit([np.nan], 1), "finite"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ValueError, match=message):
        make()
