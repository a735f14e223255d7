"""Two models of a confounded log behind one interface.

Start at `base.SequenceModel`, which users call, and `dynamics.Dynamics`, which each model supplies.
`default/` and `paper/` hold the two models. Both use `inputs/` and `images/`.
"""

from drl.models.base import Rollouts, SequenceModel
from drl.models.default.checks.diagnostics import AssumptionWarning, ModelDiagnostics
from drl.models.default.contrast import Contrast
from drl.models.default.model import DeconfoundingModel
from drl.models.paper.model import PaperModel

__all__ = [
    "AssumptionWarning",
    "Contrast",
    "DeconfoundingModel",
    "ModelDiagnostics",
    "PaperModel",
    "Rollouts",
    "SequenceModel",
]
