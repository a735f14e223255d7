"""Linear two-stage least squares, to cross-check instruments and proxies against."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from cme import Diagnostics, Estimate, Estimates
from cme.checks.control import default_control
from cme.compute.design import Design, together
from cme.compute.products import Featurizer
from cme.data.columns import ColumnLike, Label
from cme.data.given import Given
from cme.data.roles import encoded
from cme.data.table import TableLike
from cme.designs.two_stage.roles import check_roles
from cme.errors import InputError
from cme.inference.scores import Scores, effective_size

ASSUMPTION = "This method takes every relation to be linear, and checks nothing."
COLLINEAR = 1e-11  # of the largest eigenvalue: a smaller one is a column that repeats others


@dataclass(frozen=True)
class _Columns:
    """The feature map of least squares: the (n, k) variables `v`, a constant, the context `x`."""

    width: int

    def __call__(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        return np.column_stack([v, np.ones(len(x)), x])


def _coefficient_scores(
    design: Design,
    y: np.ndarray,
    *,
    weights: np.ndarray,
    regressors: np.ndarray,
    instruments: np.ndarray,
    count: int,
) -> np.ndarray:
    """(n, count) scores, whose weighted means are the first `count` coefficients of 2SLS.

    The masks `regressors` and `instruments` pick X and Z from the design's columns. With W the
    diagonal of `weights`, the first stage is Π = (ZᵀWZ)⁺ZᵀWX, and

        A = Π (XᵀWZΠ)⁺,    β = AᵀZᵀWy,    scoreᵢ = β + n Aᵀzᵢ (yᵢ − xᵢᵀβ)
    """
    gram, cross = design.gram(weights), design.cross((weights * y)[:, None])
    together("Fitting least squares", gram, cross)
    zz = gram.value[instruments][:, instruments]
    zx = gram.value[instruments][:, regressors]
    first_stage = np.linalg.pinv(zz, rcond=COLLINEAR, hermitian=True) @ zx
    influence = first_stage @ np.linalg.pinv(zx.T @ first_stage, rcond=COLLINEAR, hermitian=True)
    beta = influence.T @ cross.value[instruments]

    # One more pass over the rows gives xᵢᵀβ in the first column, and n Aᵀzᵢ in the others.
    coefficients = np.zeros((len(regressors), 1 + count))
    coefficients[regressors, :1] = beta
    coefficients[instruments, 1:] = len(y) * influence[:, :count]
    fitted, leverage = np.hsplit(design.apply(coefficients).value.joined(), [1])
    return np.asarray(beta[:count, 0] + leverage * (y[:, None] - fitted))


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
        """The arguments are those of `InstrumentalEffect.fit` and `ProximalEffect.fit`."""
        roles = {} if instrument is None else {"instrument": instrument}
        if treatment_proxy is not None or outcome_proxy is not None:
            if roles:
                raise InputError("Give an instrument or proxies, and not both.")
            roles = {"treatment_proxy": treatment_proxy, "outcome_proxy": outcome_proxy}
        given = Given(y, treatment, groups=groups, sample_weight=sample_weight, role="treatment")
        log, cause, variables = check_roles(X, given, roles, seed=0)

        # The design's columns: the treatment, each role's variables, a constant and the context.
        blocks = {"treatment": encoded([cause])}
        blocks |= {role: encoded(each) for role, each in zip(roles, variables, strict=True)}
        column_roles = [role for role, block in blocks.items() for _ in range(block.shape[1])]
        column_roles += ["context"] * (1 + log.encoder(log.sample_frame).shape[1])
        featurizer = Featurizer(_Columns(len(column_roles)), log.encoder)
        design = Design(log.table.source, featurizer, np.hstack(list(blocks.values())))

        # An instrument stands in for the treatment, and a treatment proxy for the outcome proxy.
        endogenous = "outcome_proxy" if instrument is None else "treatment"
        y = log.y[:, 0]
        slopes = _coefficient_scores(
            design,
            y,
            weights=log.weights,
            regressors=~np.isin(column_roles, ["instrument", "treatment_proxy"]),
            instruments=np.not_equal(column_roles, endogenous),
            count=blocks["treatment"].shape[1],
        )
        slopes = slopes / cause.scale

        checks = Diagnostics.of(
            [],
            effective_sample_size=effective_size(log.weights),
            unsupported_share=np.nan,
            assumption=ASSUMPTION,
        )
        levels = [None, "slope"] if cause.levels is None else cause.levels.tolist()
        control = 0 if cause.levels is None else default_control(levels)[0]
        if cause.levels is not None and self.control is not None:
            control = cause.find([self.control], "control")[0]
        scores = np.column_stack([np.zeros(len(y)), slopes])  # each level against the first
        mean = float(np.mean(log.weights * y))
        self.effects_ = Estimates()
        for code, level in enumerate(levels):
            if code != control:
                gap = Scores.of(scores[:, code] - scores[:, control], log.units)
                self.effects_[level] = Estimate.of(gap, checks, str(level), baseline=mean)
        return self

    @property
    def effect_(self) -> Estimate:
        """The slope of a dose, or the effect of the second of two levels."""
        check_is_fitted(self)
        if len(self.effects_) > 1:
            raise AttributeError("There are several levels. Read effects_.")
        return next(iter(self.effects_.values()))
