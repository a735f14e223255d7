"""Estimates: one with its error and its arithmetic, and a family of them."""

from cme.results.estimate.equality import EqualityTest
from cme.results.estimate.family import Estimates
from cme.results.estimate.interval import LEVEL
from cme.results.estimate.single import Details, Estimate, Ratio

__all__ = ["LEVEL", "Details", "EqualityTest", "Estimate", "Estimates", "Ratio"]
