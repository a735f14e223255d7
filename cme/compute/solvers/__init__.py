"""Kernel ridge regression, exact or low-rank, behind one interface.

Both solve (K + n·ridge·I) α = Y, with an unpenalised intercept if asked. A ridge that is searched
for suits a prediction at one point. A mean over many points averages the noise away and keeps the
bias, so its weights take a smaller one.
"""

from cme.compute.solvers.exact import ExactSolver
from cme.compute.solvers.low_rank import LowRankSolver
from cme.compute.solvers.problem import Problem, bytes_needed

__all__ = ["ExactSolver", "LowRankSolver", "Problem", "bytes_needed"]
