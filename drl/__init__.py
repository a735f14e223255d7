"""Deconfounding reinforcement learning: models of confounded logs, and agents trained in them."""

import warnings
from importlib.util import find_spec

if _missing := [name for name in ("torch", "gymnasium", "safetensors") if not find_spec(name)]:
    raise ModuleNotFoundError(
        f"drl needs {', '.join(_missing)}. Install the extra: pip install 'cme-drl[drl]'",
        name=_missing[0],
    )

with warnings.catch_warnings():  # some dependencies add filters as they are imported
    import sympy  # noqa: F401  # torch would import it during the first fit

    from drl import envs
    from drl.agent.actor_critic import ActorCritic
    from drl.models import AssumptionWarning, DeconfoundingModel, PaperModel, SequenceModel
    from drl.trajectories import Trajectories

__all__ = [
    "ActorCritic",
    "AssumptionWarning",
    "DeconfoundingModel",
    "PaperModel",
    "SequenceModel",
    "Trajectories",
    "envs",
]
