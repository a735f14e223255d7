"""Where the two halves meet: `cme` judges what `drl` imagines. This needs the `drl` extra."""

from evaluation.sequences.plots import (
    plot_action_rewards,
    plot_agents,
    plot_confounder,
    plot_frames,
    plot_learning_curves,
    plot_strata,
)
from evaluation.sequences.realism import RolloutCheck, check_rollouts
from evaluation.sequences.returns import ModelReturn, ReturnScorer, score_returns
from evaluation.sequences.scoring import RolloutScorer, compare_rollouts, score_rollouts

__all__ = [
    "ModelReturn",
    "ReturnScorer",
    "RolloutCheck",
    "RolloutScorer",
    "check_rollouts",
    "compare_rollouts",
    "plot_action_rewards",
    "plot_agents",
    "plot_confounder",
    "plot_frames",
    "plot_learning_curves",
    "plot_strata",
    "score_returns",
    "score_rollouts",
]
