"""Counterfactual mean embeddings: what would have happened under another policy."""

import warnings

with warnings.catch_warnings():  # SciPy adds filters when it is imported
    from cme.effects import TreatmentEffect
    from cme.embedding import CounterfactualMeanEmbedding
    from cme.errors import InputError
    from cme.evaluator import PolicyEvaluator
    from cme.learning import PolicyLearner
    from cme.mmd import mmd_test
    from cme.results.diagnostics import Diagnostics
    from cme.results.distribution import OutcomeDistribution
    from cme.results.dose_response import DoseResponse
    from cme.results.embedding import Embedding
    from cme.results.estimate import Estimate, Estimates
    from cme.results.sensitivity import Sensitivity
    from cme.results.two_sample import TestResult
    from cme.sequential import ReturnEstimate, SequentialEvaluator, SequentialLearner

__all__ = [
    "CounterfactualMeanEmbedding",
    "Diagnostics",
    "DoseResponse",
    "Embedding",
    "Estimate",
    "Estimates",
    "InputError",
    "OutcomeDistribution",
    "PolicyEvaluator",
    "PolicyLearner",
    "ReturnEstimate",
    "Sensitivity",
    "SequentialEvaluator",
    "SequentialLearner",
    "TestResult",
    "TreatmentEffect",
    "mmd_test",
]
