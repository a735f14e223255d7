"""Counterfactual mean embeddings: what would have happened under another policy.

Each name is imported on first use, so that applying a stored rule loads no estimator.
"""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cme.data.units import Units
    from cme.designs.one_step.effects import TreatmentEffect
    from cme.designs.one_step.evaluator import PolicyEvaluator
    from cme.designs.panel.effect import PanelEffect
    from cme.designs.sequential.evaluator import SequentialEvaluator
    from cme.designs.sequential.learning.learner import SequentialLearner
    from cme.designs.sequential.result import ReturnEstimate
    from cme.designs.survival.effect import SurvivalEffect
    from cme.designs.two_stage.instruments import InstrumentalEffect
    from cme.designs.two_stage.proximal import ProximalEffect
    from cme.embedding.estimator import CounterfactualMeanEmbedding
    from cme.embedding.mmd import mmd_test
    from cme.errors import InputError
    from cme.findings import Finding
    from cme.inference.scores import Scores, doubly_robust
    from cme.learning.learner import PolicyLearner
    from cme.results.diagnostics import Diagnostics
    from cme.results.distribution import OutcomeDistribution
    from cme.results.dose_response import DoseResponse
    from cme.results.embedding import Embedding
    from cme.results.estimate import Estimate, Estimates
    from cme.results.heterogeneity import AnyoneTest, Heterogeneity
    from cme.results.ranking import QiniCurve
    from cme.results.scorecard import Scorecard
    from cme.results.sensitivity import Sensitivity
    from cme.results.two_sample import TestResult
    from cme.storage import load

__all__ = [
    "AnyoneTest",
    "CounterfactualMeanEmbedding",
    "Diagnostics",
    "DoseResponse",
    "Embedding",
    "Estimate",
    "Estimates",
    "Finding",
    "Heterogeneity",
    "InputError",
    "InstrumentalEffect",
    "OutcomeDistribution",
    "PanelEffect",
    "PolicyEvaluator",
    "PolicyLearner",
    "ProximalEffect",
    "QiniCurve",
    "ReturnEstimate",
    "Scorecard",
    "Scores",
    "Sensitivity",
    "SequentialEvaluator",
    "SequentialLearner",
    "SurvivalEffect",
    "TestResult",
    "TreatmentEffect",
    "Units",
    "doubly_robust",
    "load",
    "mmd_test",
]

_HOMES = {
    "AnyoneTest": "results.heterogeneity",
    "CounterfactualMeanEmbedding": "embedding.estimator",
    "Diagnostics": "results.diagnostics",
    "DoseResponse": "results.dose_response",
    "Embedding": "results.embedding",
    "Estimate": "results.estimate",
    "Estimates": "results.estimate",
    "Finding": "findings",
    "Heterogeneity": "results.heterogeneity",
    "InputError": "errors",
    "InstrumentalEffect": "designs.two_stage.instruments",
    "OutcomeDistribution": "results.distribution",
    "PanelEffect": "designs.panel.effect",
    "PolicyEvaluator": "designs.one_step.evaluator",
    "PolicyLearner": "learning.learner",
    "ProximalEffect": "designs.two_stage.proximal",
    "QiniCurve": "results.ranking",
    "ReturnEstimate": "designs.sequential.result",
    "Scorecard": "results.scorecard",
    "Scores": "inference.scores",
    "Sensitivity": "results.sensitivity",
    "SequentialEvaluator": "designs.sequential.evaluator",
    "SequentialLearner": "designs.sequential.learning.learner",
    "SurvivalEffect": "designs.survival.effect",
    "TestResult": "results.two_sample",
    "TreatmentEffect": "designs.one_step.effects",
    "Units": "data.units",
    "doubly_robust": "inference.scores",
    "load": "storage",
    "mmd_test": "embedding.mmd",
}
"""The module that defines each name."""


def __getattr__(name: str) -> Any:
    with warnings.catch_warnings():  # SciPy adds filters when it is imported
        if name in _HOMES:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        if name in ("errors", "kernels", "policies"):
            return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
