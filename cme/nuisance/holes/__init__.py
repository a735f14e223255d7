"""Regions of contexts in which a logging rule bars one action. Each shape has a file."""

from cme.nuisance.holes.search import Holes

__all__ = ["Holes"]
