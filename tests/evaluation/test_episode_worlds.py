import numpy as np
import pytest

from evaluation.simulated.sepsis import ward


@pytest.mark.parametrize("discount", [1.0, 0.8])
def test_dynamic_programming_agrees_with_rollouts(discount):
    world = ward()
    for policy in (None, world.best, world.noisy_best(1.0)):
        returns = world.returns(policy, n=4000, discount=discount)
        assert world.value(policy, discount) == pytest.approx(returns.mean(), abs=0.045)
    assert world.value(world.best) > world.value() > world.value(world.noisy_best(1.0))


def test_hiding_diabetes_changes_only_what_the_log_shows():
    seen, hidden = ward().draw(50, 0), ward(hidden=True).draw(50, 0)
    assert hidden.frame().equals(seen.frame().drop(columns="diabetic"))
    assert np.array_equal(ward().diabetic(hidden.state), seen.X["diabetic"])
    assert np.array_equal(seen.terminal, seen.y != 0)
