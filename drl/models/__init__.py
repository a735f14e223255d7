"""Two models of a confounded log behind one interface."""

from drl.models.base import Rollouts, SequenceModel
from drl.models.contrast import Contrast
from drl.models.diagnostics import AssumptionWarning, ModelDiagnostics
from drl.models.paper import PaperModel
from drl.models.staged import DeconfoundingModel

__all__ = [
    "AssumptionWarning",
    "Contrast",
    "DeconfoundingModel",
    "ModelDiagnostics",
    "PaperModel",
    "Rollouts",
    "SequenceModel",
]
