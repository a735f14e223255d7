"""Regions of contexts in which a logging rule bars one action.

A hole is a box or a band. `boxes` finds the first kind with a tree. For the second, `screen` picks
columns, and `pursuit` (straight), `balls` (round) and `stripes` (thin) make guesses in them. `band`
sharpens each guess, and keeps it if it is empty beyond chance. `search` runs them all.
`doses` runs that search on ranges of a dose.
"""

from cme.nuisance.holes.doses import DoseHoles
from cme.nuisance.holes.search import Holes

__all__ = ["DoseHoles", "Holes"]
