import numpy as np
import pytest

from cme import PolicyEvaluator
from evaluation import Baseline, from_obp, policy_from_obp, read_letor
from evaluation.letor import Documents
from evaluation.simulated.slates import Ranking


def test_obp_feedback_gives_obp_s_ips():
    rng = np.random.default_rng(0)
    action, position = rng.integers(3, size=(2, 200))
    feedback = {"context": rng.normal(size=(200, 2)), "action": action, "position": position}
    feedback |= {"reward": rng.integers(2, size=200), "pscore": np.full(200, 1 / 3)}
    action_dist = rng.dirichlet(np.ones(3), (200, 3)).transpose(0, 2, 1)
    estimate = (
        Baseline("ips").fit(**from_obp(feedback)).evaluate(policy_from_obp(action_dist, feedback))
    )
    expected = np.mean(feedback["reward"] * action_dist[np.arange(200), action, position] * 3)
    assert estimate.value == pytest.approx(expected)
    with pytest.raises(ValueError, match="action_dist must have shape"):
        policy_from_obp(action_dist[:, :, :2], feedback)


@pytest.mark.parametrize("factorizable", [False, True])
def test_obp_slate_feedback_gives_the_value_of_a_softmax_policy(factorizable):
    """A slot's reward is its item's number, halved in the second slot."""
    rng, n = np.random.default_rng(0), 500
    slates = rng.integers(3, size=(n, 2))
    rewards = slates * [1, 0.5] + 0.1 * rng.normal(size=(n, 2))
    slots = {"slate_id": np.repeat(np.arange(n), 2), "position": np.tile([0, 1], n)}
    slots |= {"action": slates.ravel(), "reward": rewards.ravel(), "pscore": np.full(2 * n, 1 / 9)}
    shuffled = rng.permutation(2 * n)
    feedback = {key: values[shuffled] for key, values in slots.items()}
    feedback |= {"context": rng.normal(size=(n, 2)), "action_context": np.eye(3, dtype=int)}
    arguments = from_obp(feedback)
    assert (arguments["action"] == slates).all()
    assert arguments["y"] == pytest.approx(rewards.sum(axis=1))

    chances = np.array([0.1, 0.2, 0.7])
    pairs = np.outer(chances, chances)
    if not factorizable:
        pairs *= (1 - np.eye(3)) / (1 - chances[:, None])
    truth = np.sum(pairs * np.add.outer(np.arange(3), np.arange(3) / 2))
    logits = np.tile(np.log(chances), (n, 1))
    policy = policy_from_obp(logits, feedback, is_factorizable=factorizable)
    evaluator = PolicyEvaluator("kernel", random_state=0).fit(**arguments)
    assert evaluator.evaluate(policy).value == pytest.approx(truth, abs=0.06)
    with pytest.raises(ValueError, match="give the policy's logits"):
        policy_from_obp(feedback["pscore"], feedback)


def test_letor_lines(tmp_path):
    path = tmp_path / "train.txt"
    path.write_bytes(b"2 qid:10 1:0.5 3:2 #docid = A\r\n0 qid:11 2:1.5 \r\n")
    features, relevance, query = read_letor(path)
    assert features.tolist() == [[0.5, 0, 2], [0, 1.5, 0]]
    assert (relevance.tolist(), query.tolist()) == ([2, 0], [10, 11])
    for text in ("a,b\n1,2\n", "1 1:0.5\n"):
        path.write_text(text)
        with pytest.raises(ValueError, match="qid:N"):
            read_letor(path)


@pytest.mark.parametrize(
    ("metric", "expected"),
    [("ndcg", (1 + 3 / np.log2(3)) / (3 + 1 / np.log2(3))), ("err", 1 / 4 + 3 / 4 * 3 / 4 / 2)],
)
def test_ranking_rewards_by_hand(metric, expected):
    grades = np.array([2.0, 1.0, 0.0])
    world = Ranking(
        Documents(np.column_stack([grades, grades]), grades, np.zeros(3)), 3, 2, metric=metric
    )
    assert world.reward(np.array([0]), np.array([[1, 0]])) == pytest.approx([expected])
