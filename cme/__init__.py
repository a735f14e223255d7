"""Counterfactual mean embeddings: what would have happened under another policy."""

import warnings

with warnings.catch_warnings():  # SciPy adds filters when it is imported
    from cme.data.units import Units
    from cme.designs.one_step.effects import TreatmentEffect
    from cme.designs.one_step.evaluator import PolicyEvaluator
    from cme.designs.panel.effect import PanelEffect
    from cme.designs.sequential.evaluator import SequentialEvaluator
    from cme.designs.sequential.learner import SequentialLearner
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
