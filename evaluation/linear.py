"""Linear two-stage least squares, to cross-check instruments and proxies against."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from cme import Diagnostics, Estimate, Estimates
from cme.compute.design import Design, together
from cme.compute.products import Featurizer
from cme.data.columns import ColumnLike, Label
from cme.data.given import Given
from cme.data.roles import encoded
from cme.data.table import TableLike
from cme.designs.two_stage.answers import check_roles
from cme.errors import InputError
from cme.inference.scores import Scores, effective_size

ASSUMPTION = "This method takes every relation to be linear, and checks nothing."
COLLINEAR = 1e-11  # of the largest eigenvalue: a smaller one is a column that repeats others


@dataclass(frozen=True)
class _Columns:
    """The vectors, a constant and the context, as they are."""

    width: int

    def __call__(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        return np.column_stack([v, np.ones(len(x)), x])


class LinearTwoStage(BaseEstimator):
    """Two-stage least squares, with robust errors. Its `fit` takes an instrument, or both kinds of
    proxy; with neither it is ordinary least squares.

    Attributes:
        effects_: Each level against the control or, for a dose, its "slope".

    Examples:
        >>> from evaluation.simulated.hidden_causes import cost_shock
        >>> log = cost_shock(4000, seed=0)
        >>> model = LinearTwoStage().fit(log.X, log.y, log.treatment, log.instrument)
        >>> round(model.effect_.value, 1)
        -0.8
    """

    def __init__(self, control: Label = None) -> None:
        self.control = control

    def fit(
        self,
        X: TableLike,
        y: ColumnLike,
        treatment: ColumnLike,
        instrument: TableLike = None,
        treatment_proxy: TableLike = None,
        outcome_proxy: TableLike = None,
        groups: ColumnLike = None,
        sample_weight: ColumnLike = None,
    ) -> Self:
        roles = {} if instrument is None else {"instrument": instrument}
        if treatment_proxy is not None or outcome_proxy is not None:
            if roles:
                raise InputError("Give an instrument or proxies, and not both.")
            roles = {"treatment_proxy": treatment_proxy, "outcome_proxy": outcome_proxy}
        given = Given(y, treatment, groups=groups, sample_weight=sample_weight, role="treatment")
        log, cause, variables = check_roles(X, given, roles, seed=0)

        # The columns come as: treatment, instrument, outcome proxy, constant, context.
        parts = [encoded(each) for each in ([cause], *variables)]
        widths = [*(part.shape[1] for part in parts), 1 + log.encoder(log.sample_frame).shape[1]]
        role = np.repeat([*range(len(parts)), -1], widths)
        phi = role != 1
        psi = role != (2 if instrument is None else 0)
        featurizer = Featurizer(_Columns(len(role)), log.encoder)
        design, y = Design(log.table.source, featurizer, np.hstack(parts)), log.y[:, 0]
        gram, cross = design.gram(log.weights), design.cross((log.weights * y)[:, None])
        together("Fitting least squares", gram, cross)

        # h = (ΦᵀΨB)⁻¹BᵀΨᵀy. A row's score is h plus its own term of that sum, for the residual.
        moments, pick = gram.value[psi][:, phi], np.eye(len(role))
        B = np.linalg.pinv(gram.value[psi][:, psi], COLLINEAR, hermitian=True) @ moments
        influence = B @ np.linalg.pinv(moments.T @ B, COLLINEAR, hermitian=True)
        h, k = influence.T @ cross.value[psi], widths[0]
        asked = np.hstack([pick[:, phi] @ h, pick[:, psi] @ influence[:, :k] * log.n_rows])
        fitted, weights = np.hsplit(design.apply(asked).value.joined(), [1])
        slopes = (h[:k, 0] + weights * (y[:, None] - fitted)) / cause.scale

        checks = Diagnostics(True, (), effective_size(log.weights), np.nan, assumption=ASSUMPTION)
        levels = [None, "slope"] if cause.levels is None else cause.levels.tolist()
        control = 0
        if cause.levels is not None and self.control is not None:
            control = cause.find([self.control], "control")[0]
        scores, mean = np.column_stack([0 * y, slopes]), float(np.mean(log.weights * y))
        self.effects_ = Estimates()
        for code, level in enumerate(levels):
            if code != control:
                gap = Scores.of(scores[:, code] - scores[:, control], log.groups, log.weights)
                self.effects_[level] = Estimate.of(gap, checks, str(level), baseline=mean)
        return self

    @property
    def effect_(self) -> Estimate:
        """The slope of a dose, or the effect of the second of two levels."""
        check_is_fitted(self)
        if len(self.effects_) > 1:
            raise AttributeError("There are several levels. Read effects_.")
        return next(iter(self.effects_.values()))
