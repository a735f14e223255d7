"""A learned rule for doses."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.stats import norm

from cme.actions import Continuous
from cme.data.columns import ColumnLike
from cme.errors import InputError
from cme.learning.rules.base import Cases, Rule
from cme.learning.rules.basis import Basis
from cme.storage import storable

storable("doses")(Continuous)


@storable("dose rule")
@dataclass(frozen=True, eq=False)
class DoseRule(Rule):
    """Standardised dose ~ N(basis(x) @ parameters, scale²). `predict` gives the mean, as a dose."""

    space: Continuous
    basis: Basis
    parameters: np.ndarray
    scale: np.ndarray

    def predict(self, cases: Cases) -> np.ndarray:
        doses = self.space.decode(self.basis.times(cases.x, self.parameters))
        return doses[:, 0] if doses.shape[1] == 1 else doses

    def predict_proba(self, cases: Cases, action: ColumnLike) -> np.ndarray:
        """The density of each row's given dose, (n,)."""
        if action is None:
            problem = "A dose has a density, not a probability: pass action=, a dose a row."
            raise InputError(problem, argument="action")
        vectors = self.space.encode(np.asarray(self.space.in_order(action))[:, None])[:, 0]
        density = norm.pdf(vectors, self.basis.times(cases.x, self.parameters), self.scale)
        return np.prod(density, axis=1) * self.space.jacobian(vectors)

    def __str__(self) -> str:
        return "A dose for each row, as a function of its columns."
