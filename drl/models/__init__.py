"""Two models of a confounded log behind one interface.

Start at `base.SequenceModel`, which users call, and `dynamics.Dynamics`, which each model supplies.
`default/` and `paper/` hold the two models. Both use `inputs/` and `images/`.
"""

from drl.models.base import Rollouts, SequenceModel
from drl.models.default.checks.diagnostics import STRATA_ONLY, AssumptionWarning, ModelDiagnostics
from drl.models.default.contrast import Contrast
from drl.models.default.mixture.returns import ImaginedReturns
from drl.models.default.model import DeconfoundingModel
from drl.models.paper.model import PaperModel
from drl.models.policy_runner import AgentLike

__all__ = [
    "STRATA_ONLY",
    "AgentLike",
    "AssumptionWarning",
    "Contrast",
    "DeconfoundingModel",
    "ImaginedReturns",
    "ModelDiagnostics",
    "PaperModel",
    "Rollouts",
    "SequenceModel",
]
