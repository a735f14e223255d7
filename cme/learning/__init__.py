"""Better policies, by ascending the embedding's gradient."""

from cme.learning.learner import PolicyLearner

__all__ = ["PolicyLearner"]
