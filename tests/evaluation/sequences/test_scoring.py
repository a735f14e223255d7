import copy
from dataclasses import dataclass

import numpy as np
import pytest

import evaluation
from drl import ActorCritic, PaperModel
from evaluation.sequences import RolloutScorer, check_rollouts
from evaluation.sequences.scoring import _tilted_posteriors


@dataclass
class Brake:
    torque: float

    def predict(self, observations, state=None):
        return -self.torque * np.sign(observations[:, 2]), None


STRONG, WEAK = Brake(1.6), Brake(0.4)


@pytest.fixture(scope="module")
def scorer(model, held):
    return RolloutScorer(model, held.data, random_state=0)


def test_scores_cover_the_truth_and_unadjusted_ones_mislead(simulator, model, held, scorer):
    truth = [
        simulator.run(a, steps=5, start=held.states[:, 0]).returns.mean() / 5
        for a in (STRONG, WEAK)
    ]
    scores = [scorer.score(agent) for agent in (STRONG, WEAK)]
    for score, value in zip(scores, truth, strict=True):
        assert score.value == pytest.approx(value, abs=3 * score.stderr)
        assert score.stderr < 0.7
        assert score.diagnostics.reliable
        assert "as given" in repr(score)
    lead = scorer.difference(*scores)
    assert lead.value == pytest.approx(truth[0] - truth[1], abs=3 * lead.stderr)
    assert lead.verdict == "better"
    assert evaluation.compare_rollouts(model, STRONG, WEAK, held.data, adjust=False).value < 2


def test_the_distribution_is_the_interventional_one(scorer):
    # Only the bad outcome falls below −22, and under strong torques its chance is 0.4 · 0.6.
    assert scorer.score(STRONG).distribution.cdf(-22.0) == pytest.approx(0.24, abs=0.04)


def test_an_agent_trained_on_costs_is_judged_on_costs(model, held):
    thrifty = ActorCritic(n_iterations=30, horizon=2, greater_is_better=False, random_state=0).fit(
        model
    )
    gap = evaluation.compare_rollouts(model, thrifty, STRONG, held.data[:500], 2, random_state=0)
    assert gap.value < 0
    assert "better (where lower is better)" in repr(gap)
    told = evaluation.compare_rollouts(
        model, thrifty, STRONG, held.data[:500], 2, greater_is_better=True
    )
    assert told.verdict == "worse"


def test_an_agent_ties_exactly_with_itself(scorer):
    tie = scorer.compare(WEAK, WEAK, horizon=2)
    assert (tie.value, tie.stderr) == pytest.approx((0, 0), abs=1e-9)


def test_the_models_own_rewards_play_no_part(model, held, scorer):
    liar = copy.deepcopy(model)
    liar.network_.reward.scaler.mean += 100
    score = evaluation.score_rollouts(liar, WEAK, held.data, horizon=2, random_state=0)
    assert score.value == scorer.score(WEAK, 2).value
    with pytest.raises(ValueError, match="this scorer's"):
        scorer.difference(score, score)


def test_actions_that_the_log_lacks_are_not_reliable(scorer):
    assert not scorer.score(Brake(4.0), horizon=2).diagnostics.reliable


@pytest.mark.parametrize(("logged", "size"), [([0.1, 0.6, 0.9, 0.9], 4), ([0.6, 0.9], 5), ([], 5)])
def test_an_actions_draws_of_q_have_everyones_mean(logged, size):
    everyone = np.array([[0.0], [0.0], [0.1], [0.6], [0.9]])
    pool, cumulative = _tilted_posteriors(np.reshape(logged, (-1, 1)), everyone=everyone)
    assert len(pool) == size
    assert np.diff(cumulative, prepend=0) @ pool == pytest.approx(0.32, abs=1e-3)


def test_bad_use(held, model, scorer):
    with pytest.raises(TypeError, match="have not seen the rewards"):
        RolloutScorer(PaperModel(), held.data)
    with pytest.raises(ValueError, match="horizon"):
        scorer.score(WEAK, horizon=0)
    for data, horizons in ((held.data, [5]), (held.data[:30], None)):
        with pytest.raises(ValueError, match="needs 40 sequences that are longer"):
            check_rollouts(model, data, horizons)


@pytest.mark.parametrize(
    ("damage", "part"),
    [
        (lambda network: network.filter.usual_change.mul_(0.5), "states"),
        (lambda network: network.reward.scaler.mean.add_(10), "actions and rewards"),
    ],
)
def test_the_check_names_what_was_damaged(model, held, damage, part):
    broken = copy.deepcopy(model)
    damage(broken.network_)
    check = check_rollouts(broken, held.data, [1], random_state=0)
    assert check.trusted_horizon == 0
    assert check.table.query("adjusted <= 0.05")["part"].tolist() == [part]
    assert f"imagined {part} differ" in repr(check)


def test_the_check_passes_the_true_simulator(simulator, model):
    pvalues = []
    for trial in range(15):
        real, other = (simulator.log(50, random_state=100 + 2 * trial + i).data for i in (0, 1))
        pvalues += list(check_rollouts(model, real, [2], trial, simulated=other).table["pvalue"])
    assert 0.3 < np.mean(pvalues) < 0.7
