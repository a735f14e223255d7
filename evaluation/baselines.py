"""The usual estimators for discrete actions, to cross-check `PolicyEvaluator` against."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.utils.validation import check_is_fitted

from cme import CounterfactualMeanEmbedding, Diagnostics, Estimate, Estimates, Finding
from cme.actions import Discrete
from cme.actions.targets import Choices
from cme.checks.size import MIN_EFFECTIVE_ROWS
from cme.data.columns import suggest
from cme.data.given import Given
from cme.data.log import Log, seed_from
from cme.data.table import MemoryTable
from cme.inference.scores import Scores, effective_size
from cme.kernels import Gaussian

METHODS = {
    "direct": "Direct method",
    "ips": "Inverse propensity (IPS)",
    "snips": "Self-normalised IPS",
    "dr": "Doubly robust (DR)",
    "sndr": "Self-normalised DR",
    "plain": "Plain embedding",
}
MODEL_BASED = ("direct", "plain")
"""The methods that average a model's predictions, and use no weights."""
_MODEL_ONLY = "This method trusts its outcome model: its interval leaves out that model's error."


class _Nuisances:
    """The fitted parts that the methods share, each made on first use."""

    def __init__(self, log: Log, n_actions: int, seed: int) -> None:
        self.log = log
        self.n_actions = n_actions
        self.seed = seed
        self.x = log.encoder(log.table.take(np.arange(log.n_rows)))
        self.y = log.y[:, 0]

    @cached_property
    def propensity(self) -> np.ndarray:
        """(n,) chances of the logged actions: those given, or else a logistic regression's."""
        if self.log.propensity is not None:
            return self.log.propensity
        if self.n_actions == 1:
            return np.ones(len(self.y))
        fitted = LogisticRegression(max_iter=1000).fit(self.x, self.log.action)
        return fitted.predict_proba(self.x)[np.arange(len(self.y)), self.log.action]

    @cached_property
    def boosted(self) -> np.ndarray:
        """(n, K) out-of-fold predictions for each action, by 3-fold gradient boosting."""
        design, folds = np.column_stack([self.x, self.log.action]), self.log.folds(3)
        predicted = np.empty((len(design), self.n_actions))
        for held in (folds == fold for fold in range(3)):
            model = HistGradientBoostingRegressor(
                categorical_features=[self.x.shape[1]] if self.n_actions <= 255 else None,
                random_state=self.seed,
            ).fit(design[~held], self.y[~held])
            rows = design[held]
            for action in range(self.n_actions):
                rows[:, -1] = action
                predicted[held, action] = model.predict(rows)
        return predicted

    @cached_property
    def embedded(self) -> np.ndarray:
        """(n, K) predictions of the published embedding, with no intercept. Its kernel is
        Gaussian × delta, so it splits into one solve an action."""
        core = CounterfactualMeanEmbedding(
            Gaussian().resolve(self.x), fit_intercept=False, random_state=self.seed
        )
        arms = (self.log.action == action for action in range(self.n_actions))
        return np.column_stack([core.fit(self.x[a], self.y[a]).predict(self.x) for a in arms])


class Baseline(BaseEstimator):
    """A standard estimator with the calling convention of `PolicyEvaluator`.

    Outcomes are modelled by 3-fold gradient boosting. Propensities are the given ones, or else a
    logistic regression's. Its `reliable` looks only at the spread and the mean of its weights.

    Args:
        method: "direct", "ips", "snips", "dr", "sndr", or "plain" for the published embedding.
        random_state: Fixes every draw.

    Examples:
        >>> action, y = ["call", "wait"] * 50, np.arange(100.0)
        >>> baseline = Baseline("ips").fit(None, y, action, propensity=0.5)
        >>> baseline.evaluate("call").value  # the mean of 0, 2, ..., 98
        49.0
    """

    def __init__(self, method: str = "dr", random_state: Any = None) -> None:
        self.method = method
        self.random_state = random_state

    def fit(self, X: Any, y: Any, action: Any, propensity: Any = None, groups: Any = None) -> Self:
        """The arguments are those of `PolicyEvaluator.fit`, with one outcome."""
        table = MemoryTable.empty(y) if X is None else MemoryTable.of(X)
        seed = seed_from(self.random_state)
        given = Given(y, action, propensity, groups).gathered(table)
        self.space_, codes = Discrete.fit(action)
        log = Log.check(table, codes, given, seed)
        if log.y.shape[1] > 1:
            raise ValueError("A baseline takes one outcome. Pass one column of y.")
        self.actions_ = self.space_.levels
        self.nuisances_ = _Nuisances(log, n_actions=len(self.actions_), seed=seed)
        return self

    def evaluate(self, policy: Any) -> Estimate:
        """The policy's value by this estimator's `method`."""
        return self.evaluate_methods(policy, [self.method])[self.method]

    def evaluate_many(self, policies: dict[Any, Any]) -> Estimates:
        """Each policy's value by this estimator's `method`, under its key."""
        return Estimates({name: self.evaluate(policy) for name, policy in policies.items()})

    def evaluate_methods(self, policy: Any, methods: Any = tuple(METHODS)) -> Estimates:
        """One policy by several methods, which share their fitted models."""
        check_is_fitted(self)
        for method in methods:
            if method not in METHODS:
                raise ValueError(f"Unknown method {method!r}. {suggest(method, METHODS)}")
        target = self.space_.target(policy, self.nuisances_.log.table, self.nuisances_.seed)
        assert isinstance(target, Choices)
        return Estimates({method: self._estimate(method, target) for method in methods})

    def _estimate(self, method: str, target: Choices) -> Estimate:
        """The mean of the scores  direct + weight × residual.

        With the target π, the propensity p and the outcome model m, direct = Σₐ π(a|x) m(x, a),
        weight = π(a|x) / p(a|x), and residual = y − m(x, a). IPS has m = 0, and the model-based
        methods have weight = 0. Self-normalised methods scale the weights to a mean of 1.
        """
        nuisances, log = self.nuisances_, self.nuisances_.log
        direct, residuals = np.zeros(log.n_rows), nuisances.y
        if method not in ("ips", "snips"):
            predicted = nuisances.embedded if method == "plain" else nuisances.boosted
            direct = np.sum(target.probabilities * predicted[:, target.cells], axis=1)
            residuals = nuisances.y - predicted[np.arange(log.n_rows), log.action]

        chosen = target.share(log.action)
        if method in MODEL_BASED:
            checks = _diagnostics([Finding("model_only", _MODEL_ONLY)], weights=chosen)
            scores = direct
        else:
            weights = chosen / nuisances.propensity
            checks = _diagnostics(_weight_problems(weights), weights=weights)
            if method in ("snips", "sndr"):  # the scores of a ratio, by the delta method
                weights = weights / (weights.mean() or np.nan)
                correction = np.mean(weights * residuals)
                direct, residuals = direct + correction, residuals - correction
            scores = direct + weights * residuals
        by_row = Scores(scores, log.units.weighted(None))
        stderr = float(np.linalg.norm(by_row.terms))
        return Estimate(float(by_row.mean), stderr, checks, name=METHODS[method], by_row=by_row)


def _weight_problems(weights: np.ndarray) -> list[Finding]:
    """What the (n,) importance weights show to be wrong: too few rows, or a mean far from 1."""
    findings = []
    if (size := effective_size(weights)) < MIN_EFFECTIVE_ROWS:
        findings.append(Finding("few_rows", f"It rests on about {size:.0f} rows."))
    if not 2 / 3 < weights.mean() < 3 / 2:
        problem = f"The weights average {weights.mean():.2g}, not 1: the overlap is poor."
        findings.append(Finding("no_overlap", problem))
    return findings


def _diagnostics(findings: list[Finding], weights: np.ndarray) -> Diagnostics:
    size = effective_size(weights)
    return Diagnostics.of(findings, effective_sample_size=size, unsupported_share=np.nan)
