"""What would another policy have earned?"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from cme.actions import Continuous, Discrete, Slate
from cme.estimation import distributions, gradient
from cme.estimation.analysis import Analysis
from cme.estimation.counterfactual import Counterfactual, answer, logged
from cme.estimation.fitting import Outcomes, best_model, check_log, settings_of
from cme.estimation.functionals import bucketed, multipliers
from cme.estimation.model import OutcomeModel
from cme.estimation.request import Population, Request
from cme.inputs.columns import numbers
from cme.policies import ParametricPolicy
from cme.results.dose_response import DoseResponse
from cme.results.estimate import Estimate, Estimates
from cme.results.two_sample import TestResult


class PolicyEvaluator(BaseEstimator):
    """Values and outcome distributions of policies, from a log of another one.

    A *policy* is one action for everyone; an action for each row; an (n, K) array of
    probabilities in `actions_` order; a data frame or dict of probabilities by action; a function
    of X that returns one of those; a fitted model, whose `predict` is used; or one of
    `cme.policies`. A policy that was trained on this same log scores too well.

    Args:
        outcome_model: "auto" stacks the kernel fit with boosting where held-out error repays it.
            Or "kernel", "boosting", or a scikit-learn regressor, which is given an array of the
            encoded context and action.
        action_type: "discrete", "continuous", "slate", or "auto" to tell from the actions.
        greater_is_better: Decides a comparison's verdict. It changes no number.
        random_state: Fixes every draw.
        slate_kernel: "mean", "position" or "concatenation". "auto" takes the better of the first
            two by held-out error.
        device: "cuda" runs the passes over the log on a GPU.
        memory_limit: Bytes, or a size such as "2GB", for features kept between passes. Past it
            they are recomputed block by block. The default is 384 MiB.

    Attributes:
        action_type_: The kind of action, which decides what a policy's array means.
        actions_: The sorted discrete actions.
        slate_kernel_: The slate kernel in use.
    """

    def __init__(
        self,
        outcome_model: Any = "auto",
        action_type: str = "auto",
        greater_is_better: bool = True,
        random_state: Any = None,
        slate_kernel: str = "auto",
        device: str | None = None,
        memory_limit: int | str | None = None,
    ) -> None:
        self.outcome_model = outcome_model
        self.action_type = action_type
        self.greater_is_better = greater_is_better
        self.random_state = random_state
        self.slate_kernel = slate_kernel
        self.device = device
        self.memory_limit = memory_limit

    def fit(
        self,
        X: Any,
        y: Any,
        action: Any = None,
        propensity: Any = None,
        groups: Any = None,
        source: Any = None,
        randomized: Any = None,
        item_features: Any = None,
    ) -> Self:
        """Learn from a log.

        Args:
            X: (n, d) contexts, known before the action: an array, or a pandas, Polars, Arrow or
                Dask table. Categories, dates and gaps are allowed.
            y: (n,) outcomes, or (n, q) for several at once.
            action: (n,) labels; (n,) or (n, p) doses; (n, length) item ids; or (n, length, m)
                item features.
            propensity: The logger's probability, or density, of each logged action. If given, it
                is always used.
            groups: Labels rows that are not independent, such as one user's.
            source: Labels each row's log.
            randomized: The sources that were experiments.
            item_features: (n_items, m), indexed by item id; or (n, n_items, m), where each row has
                its own candidates.
        """
        given = {"y": y, "action": action, "propensity": propensity, "groups": groups}
        given |= {"source": source, "randomized": randomized}
        settings = settings_of(self, X)
        logs = check_log(settings, X, given, self.action_type, item_features, self.slate_kernel)
        model = best_model(logs, settings)
        space = model.space
        self.outcomes_, self.action_type_ = Outcomes(model), space.kind
        self.actions_ = space.levels if isinstance(space, Discrete) else None
        self.slate_kernel_ = space.kernel if isinstance(space, Slate) else None
        self.n_features_in_ = len(model.log.encoder.columns)
        return self

    def _model(self, outcome: Any = None) -> OutcomeModel:
        check_is_fitted(self)
        return self.outcomes_[outcome]

    def _answer(
        self, model: OutcomeModel, policies: list[Any], X: Any, groups: Any
    ) -> list[Counterfactual]:
        population = Population.of(model, X, groups)
        return answer(model, [Request.of(model, population, policy) for policy in policies])

    def _pair(
        self, model: OutcomeModel, policy: Any, baseline: Any, X: Any, groups: Any
    ) -> list[Counterfactual]:
        if baseline is not None:
            first, second = self._answer(model, [policy, baseline], X, groups)
            return [first, second.about("Baseline")]
        if X is not None:
            raise ValueError("The logger's actions on X are unknown. Name a baseline policy.")
        return [*self._answer(model, [policy], X, groups), logged(model)]

    def evaluate(
        self, policy: Any, X: Any = None, *, groups: Any = None, outcome: Any = None
    ) -> Estimate:
        """The policy's mean outcome.

        Args:
            policy: In any of its forms.
            X: Another population to evaluate on, with the log's columns.
            groups: Labels the dependent rows of that population.
            outcome: Which column of y, if it has several.
        """
        return self.evaluate_many(
            {_name(policy): policy}, X, groups=groups, outcome=outcome
        ).popitem()[1]

    def evaluate_many(
        self, policies: Mapping[Any, Any], X: Any = None, *, groups: Any = None, outcome: Any = None
    ) -> Estimates:
        """Named policies, in passes over the log that they share."""
        if not isinstance(policies, Mapping):
            raise ValueError("evaluate_many takes a dict from name to policy.")
        answers = self._answer(self._model(outcome), list(policies.values()), X, groups)
        pairs = zip(policies, answers, strict=True)
        return Estimates({name: Analysis(part).estimate(str(name)) for name, part in pairs})

    def logged(self, outcome: Any = None) -> Estimate:
        """The log's own mean outcome. `estimate - evaluator.logged()` is a paired comparison."""
        return Analysis(logged(self._model(outcome))).estimate("logged")

    def compare(
        self,
        policy: Any,
        baseline: Any = None,
        X: Any = None,
        *,
        groups: Any = None,
        outcome: Any = None,
    ) -> Estimate:
        """Policy minus baseline, which is the log by default. `.relative` is the lift."""
        name = f"{_name(policy)} − {'logged' if baseline is None else _name(baseline, 'baseline')}"
        return Analysis(*self._pair(self._model(outcome), policy, baseline, X, groups)).estimate(
            name
        )

    def test(
        self, policy: Any, baseline: Any = None, X: Any = None, *, groups: Any = None
    ) -> TestResult:
        """Do the outcome distributions differ? With several columns of y, their joint ones."""
        check_is_fitted(self)
        return distributions.test(*self._pair(self.outcomes_.first, policy, baseline, X, groups))

    def dose_response(self, doses: Any, X: Any = None, *, outcome: Any = None) -> DoseResponse:
        """The value of each dose for everyone. `doses` is (k,), or (k, p) for p dimensions."""
        model = self._model(outcome)
        if not isinstance(model.space, Continuous):
            raise ValueError(
                f"The log's actions are {self.action_type_}, not doses. Use evaluate_many, or set "
                "action_type='continuous'."
            )
        doses = np.atleast_1d(numbers(model.space.in_order(doses), "doses"))
        if not len(doses):
            raise ValueError("doses is empty. Give at least one.")
        answers = self._answer(model, list(doses), X, None)
        terms = np.column_stack([bucketed(part.terms()) for part in answers])
        terms /= np.linalg.norm(terms, axis=0) + 1e-300
        peaks = np.abs(multipliers(999, len(terms), model.settings.seed) @ terms).max(axis=1)
        estimates = [Analysis(a).estimate(f"dose {d}") for a, d in zip(answers, doses, strict=True)]
        return DoseResponse(doses, estimates, peaks)

    def gradient(
        self, policy: ParametricPolicy, corrected: bool = True, outcome: Any = None
    ) -> np.ndarray:
        """∇J(θ), shaped like `policy.parameters`.

        With `corrected=False` it is the gradient of `embedding_value`; by default the residual
        correction is added.
        """
        return gradient.policy_gradient(self._model(outcome), policy, corrected)

    def embedding_value(self, policy: ParametricPolicy, outcome: Any = None) -> float:
        """The plain embedding's J(θ), without the correction. It is biased: prefer `evaluate`."""
        return gradient.embedding_value(self._model(outcome), policy)


def _name(policy: Any, default: str = "policy") -> str:
    return f"always {policy!s}" if np.isscalar(policy) else default
