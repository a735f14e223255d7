"""Baselines, log files, plots, reports and the command line.

Each name is imported on first use, so that importing this package loads neither pandas,
matplotlib nor torch.
"""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evaluation import plots
    from evaluation.baselines import Baseline
    from evaluation.episode_arrays import from_d3rlpy, from_minari
    from evaluation.episode_baselines import EpisodeBaselines
    from evaluation.letor import read_letor
    from evaluation.linear import LinearTwoStage
    from evaluation.obp import from_obp, policy_from_obp
    from evaluation.sequences import check_rollouts, compare_rollouts, score_returns, score_rollouts
    from evaluation.tables import ReadOptions, read_table
    from evaluation.vw.read import read_vw

__all__ = [
    "Baseline",
    "EpisodeBaselines",
    "LinearTwoStage",
    "ReadOptions",
    "check_rollouts",
    "compare_rollouts",
    "from_d3rlpy",
    "from_minari",
    "from_obp",
    "plots",
    "policy_from_obp",
    "read_letor",
    "read_table",
    "read_vw",
    "score_returns",
    "score_rollouts",
]

_HOMES = {
    "Baseline": "baselines",
    "EpisodeBaselines": "episode_baselines",
    "from_d3rlpy": "episode_arrays",
    "from_minari": "episode_arrays",
    "LinearTwoStage": "linear",
    "ReadOptions": "tables",
    "read_table": "tables",
    "read_letor": "letor",
    "read_vw": "vw.read",
    "from_obp": "obp",
    "policy_from_obp": "obp",
    "check_rollouts": "sequences",
    "compare_rollouts": "sequences",
    "score_returns": "sequences",
    "score_rollouts": "sequences",
}
"""The module that defines each name."""


def __getattr__(name: str) -> Any:
    with warnings.catch_warnings():  # NumPy, SciPy and torch add filters when they are imported
        if name in _HOMES:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        if name in __all__:
            return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
