"""What would another policy have earned?"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from cme.actions import Continuous, Discrete, Slate
from cme.data.columns import ColumnLike, Label, numbers
from cme.data.given import Given
from cme.data.log import Seed
from cme.data.table import TableLike
from cme.errors import Argument, InputError
from cme.estimation import distributions
from cme.estimation.analysis import difference, estimate
from cme.estimation.answers import answer
from cme.estimation.counterfactual import Counterfactual, logged
from cme.estimation.encoding import check_log
from cme.estimation.fitting import Outcomes, best_model
from cme.estimation.scorecard import metrics
from cme.inference.bootstrap import draw_peaks
from cme.kernels import Kernel
from cme.learning.gradients import gradient
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question
from cme.nuisance.settings import Settings
from cme.policies import ParametricPolicy, PolicyLike
from cme.results.dose_response import DoseResponse
from cme.results.estimate import Estimate, Estimates
from cme.results.scorecard import Ratios, Scorecard
from cme.results.two_sample import TestResult


class PolicyEvaluator(BaseEstimator):
    """Values and outcome distributions of policies, from a log of another one.

    A *policy* is one action for everyone; an action for each row; an (n, K) array of
    probabilities in `actions_` order; a data frame or dict of probabilities by action; a function
    of X that returns one of those; a fitted model, whose `predict` is used; or one of
    `cme.policies`. A policy that was trained on this same log scores too well.

    Args:
        outcome_model: "auto" stacks the kernel fit with boosting where it has missed a pattern.
            Or "kernel", "boosting", or a scikit-learn model, which is given an array of the
            encoded context and action, and y as logged. Of a classifier, the probabilities count.
        action_type: "discrete", "continuous", "slate", "item", or "auto" to tell from the log.
        greater_is_better: Decides a comparison's verdict. It changes no number.
        random_state: Fixes every draw.
        slate_kernel: "mean", "position", "top" or "concatenation". "auto" takes the best by
            held-out error, for each column of y.
        device: "cuda" runs the passes over the log on a GPU.
        memory_limit: Bytes, or a size such as "2GB", for features kept between passes. Past it
            they are recomputed block by block. The default is 384 MiB.
        kernel: One of `cme.kernels`, on the columns of X as they are, with a category as its
            level's number. By default the kernel is learned from the log.
        missing_outcome: "adjust" takes NaN in y as missing at random, given the context and the
            action. By default it is refused.
        outcome_kernel: One of `cme.kernels` on the columns of y, for tests and embeddings.

    Attributes:
        action_type_: The kind of action, which decides what a policy's array means.
        actions_: The sorted discrete actions.
        slate_kernel_: The slate kernel in use, for the first column of y.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> X, action = rng.normal(size=(300, 1)), rng.choice(["call", "wait"], 300)
        >>> y = (action == "call") * X[:, 0] + 0.1 * rng.normal(size=300)
        >>> evaluator = PolicyEvaluator("kernel", random_state=0).fit(X, y, action)
        >>> evaluator.compare(lambda X: np.where(X[:, 0] > 0, "call", "wait")).verdict
        'better'
    """

    def __init__(
        self,
        outcome_model: str | BaseEstimator = "auto",
        action_type: str = "auto",
        greater_is_better: bool = True,
        random_state: Seed = None,
        slate_kernel: str = "auto",
        device: str | None = None,
        memory_limit: int | str | None = None,
        kernel: Kernel | None = None,
        missing_outcome: str = "refuse",
        outcome_kernel: Kernel | None = None,
    ) -> None:
        self.outcome_model = outcome_model
        self.action_type = action_type
        self.greater_is_better = greater_is_better
        self.random_state = random_state
        self.slate_kernel = slate_kernel
        self.device = device
        self.memory_limit = memory_limit
        self.kernel = kernel
        self.missing_outcome = missing_outcome
        self.outcome_kernel = outcome_kernel

    def fit(
        self,
        X: TableLike,
        y: ColumnLike,
        action: ColumnLike = None,
        propensity: ColumnLike = None,
        groups: ColumnLike = None,
        source: ColumnLike = None,
        randomized: Label = None,
        item_features: TableLike = None,
        sample_weight: ColumnLike = None,
        time: ColumnLike = None,
        allowed: TableLike = None,
        counts: ColumnLike = None,
    ) -> Self:
        """Learn from a log.

        Args:
            X: (n, d) contexts, known before the action: an array, or a pandas, Polars, Arrow or
                Dask table. Categories, dates and gaps are allowed. None, for a plain A/B test.
            y: (n,) outcomes, or (n, q) for several at once.
            action: (n,) labels; (n,) or (n, p) doses; (n, length) item ids; or (n, length, m)
                item features.
            propensity: The logger's probability, or density, of each logged action. If given, it
                is always used.
            groups: Labels rows that are not independent, such as one user's.
            source: Labels each row's log.
            randomized: The sources that were experiments; or True, if the whole log was one.
            item_features: (n_items, m), indexed by item id; or (n, n_items, m), where each row has
                its own candidates. With one item id a row as the action, items share what the log
                says of their features, so there may be thousands.
            sample_weight: How much of the population each row stands for, on any scale. It adds
                no evidence: for that, see `counts`.
            time: Each row's date or period. It is adjusted for, and the periods of a logger that
                changed are weighed by how evenly they show the actions.
            allowed: A column for each discrete action, true where it was open to the row. A policy
                must keep to those.
            counts: For a table of cell counts, the number of people in each row. An estimate's
                `scores` and `weights` then have a value for each person.
        """
        settings = Settings.of(self, X)
        given = Given(
            y=y,
            action=action,
            propensity=propensity,
            groups=groups,
            source=source,
            randomized=randomized,
            sample_weight=sample_weight,
            missing_outcome=self.missing_outcome,
            time=time,
            counts=counts,
            allowed=allowed,
        )
        # Step 1: check and encode the log.
        logs = check_log(
            X,
            given,
            seed=settings.seed,
            action_type=self.action_type,
            item_features=item_features,
            slate_kernel=self.slate_kernel,
            compact=settings.is_learned,
        )
        # Steps 2 to 4: the features, the outcome model and the propensities.
        nuisances = best_model(logs, settings)
        space = nuisances.space
        self.outcomes_ = Outcomes(nuisances, logs if nuisances.log.y.shape[1] > 1 else ())
        self.action_type_ = space.kind
        self.actions_ = space.levels if isinstance(space, Discrete) else None
        self.slate_kernel_ = space.kernel if isinstance(space, Slate) else None
        self.n_features_in_ = len(nuisances.log.encoder.columns)
        return self

    def _nuisances(self, outcome: Label = None) -> Nuisances:
        """The fit to one column of y."""
        check_is_fitted(self)
        return self.outcomes_[outcome]

    def _answer(
        self,
        nuisances: Nuisances,
        policies: list[PolicyLike],
        X: TableLike = None,
        groups: ColumnLike = None,
    ) -> list[Counterfactual]:
        """Each policy's mean outcome on the rows of X, or else on the log's own."""
        # Step 5: what each policy does on the population.
        population = nuisances.log.population(X, groups, nuisances.settings.seed)
        if X is None:
            policies = [nuisances.log.aligned(policy, "policy") for policy in policies]
        questions = [Question.of(nuisances, population, policy) for policy in policies]
        # Steps 6 to 8: the weights, the scores and the checks.
        return answer(nuisances, questions)

    def _answer_both(
        self,
        nuisances: Nuisances,
        *,
        policy: PolicyLike,
        baseline: PolicyLike,
        X: TableLike = None,
        groups: ColumnLike = None,
    ) -> tuple[Counterfactual, Counterfactual]:
        """The mean outcomes under a policy and under a baseline, which is the log if it is None."""
        if baseline is not None:
            under_policy, under_baseline = self._answer(nuisances, [policy, baseline], X, groups)
            return under_policy, under_baseline.about("Baseline")
        if X is not None:
            problem = "The logger's actions on X are unknown. Name a "
            raise InputError(problem, Argument("baseline"), " policy.")
        [under_policy] = self._answer(nuisances, [policy], X, groups)
        return under_policy, logged(nuisances)

    def evaluate(
        self,
        policy: PolicyLike,
        X: TableLike = None,
        *,
        groups: ColumnLike = None,
        outcome: Label = None,
    ) -> Estimate:
        """The policy's mean outcome.

        Args:
            policy: In any of its forms.
            X: Another population to evaluate on, with the log's columns.
            groups: Labels the dependent rows of that population.
            outcome: Which column of y, if it has several.
        """
        [counterfactual] = self._answer(self._nuisances(outcome), [policy], X, groups)
        # Step 9: the scores' mean, and its interval.
        return estimate(counterfactual, _name(policy))

    def evaluate_many(
        self,
        policies: Mapping[Label, PolicyLike],
        X: TableLike = None,
        *,
        groups: ColumnLike = None,
        outcome: Label = None,
    ) -> Estimates:
        """The mean outcome of each policy in a dict. They share their passes over the log."""
        if not isinstance(policies, Mapping):
            raise InputError(Argument("policies"), " must be a dict from name to policy.")
        answers = self._answer(self._nuisances(outcome), list(policies.values()), X, groups)
        pairs = zip(policies, answers, strict=True)
        return Estimates({name: estimate(part, str(name)) for name, part in pairs})

    def logged(self, outcome: Label = None) -> Estimate:
        """The log's own mean outcome. `estimate - evaluator.logged()` is a paired comparison."""
        return estimate(logged(self._nuisances(outcome)), "logged")

    def compare(
        self,
        policy: PolicyLike,
        baseline: PolicyLike = None,
        X: TableLike = None,
        *,
        groups: ColumnLike = None,
        outcome: Label = None,
    ) -> Estimate:
        """Policy minus baseline, which is the log by default. `.relative` is the lift."""
        under_policy, under_baseline = self._answer_both(
            self._nuisances(outcome), policy=policy, baseline=baseline, X=X, groups=groups
        )
        baseline_name = "logged" if baseline is None else _name(baseline, default="baseline")
        return difference(under_policy, under_baseline, f"{_name(policy)} − {baseline_name}")

    def scorecard(
        self,
        policy: PolicyLike,
        baseline: PolicyLike = None,
        *,
        ratios: Ratios | None = None,
        minimize: Iterable[Label] | None = None,
    ) -> Scorecard:
        """Policy minus baseline, which is the log by default, for every column of y. The other
        arguments are those of `TreatmentEffect.scorecard`."""
        check_is_fitted(self)
        sides = partial(self._answer_both, policy=policy, baseline=baseline)
        return Scorecard.of(metrics(self.outcomes_, sides), ratios, minimize)

    def test(
        self,
        policy: PolicyLike,
        baseline: PolicyLike = None,
        X: TableLike = None,
        *,
        groups: ColumnLike = None,
    ) -> TestResult:
        """Do the outcome distributions differ? With several columns of y, their joint ones."""
        check_is_fitted(self)
        under_policy, under_baseline = self._answer_both(
            self.outcomes_.first, policy=policy, baseline=baseline, X=X, groups=groups
        )
        return distributions.test(under_policy, under_baseline)

    def dose_response(
        self, doses: ColumnLike, X: TableLike = None, *, outcome: Label = None
    ) -> DoseResponse:
        """The value of each dose for everyone. `doses` is (k,), or (k, p) for p dimensions."""
        nuisances = self._nuisances(outcome)
        if not isinstance(nuisances.space, Continuous):
            raise InputError(
                f"The log's actions are {self.action_type_}, not doses. Use evaluate_many, or set ",
                Argument("action_type", "continuous"),
                ".",
            )
        doses = np.array(numbers(nuisances.space.in_order(doses), "doses"), ndmin=1)
        if not len(doses):
            raise InputError(Argument("doses"), " is empty. Give at least one.")
        answers = self._answer(nuisances, list(doses), X)
        estimates = [estimate(a, f"dose {d}") for a, d in zip(answers, doses, strict=True)]
        peaks = draw_peaks((part.scores for part in answers), nuisances.settings.seed)
        return DoseResponse(doses, estimates, peaks)

    def gradient(
        self, policy: ParametricPolicy, corrected: bool = True, outcome: Label = None
    ) -> np.ndarray:
        """∇J(θ), shaped like `policy.parameters`.

        With `corrected=False` it is the gradient of `embedding_value`; by default the residual
        correction is added.
        """
        return gradient.policy_gradient(self._nuisances(outcome).outcome, policy, corrected)

    def embedding_value(self, policy: ParametricPolicy, outcome: Label = None) -> float:
        """The plain embedding's J(θ), without the correction. It is biased: prefer `evaluate`."""
        return gradient.embedding_value(self._nuisances(outcome).outcome, policy)


def _name(policy: PolicyLike, default: str = "policy") -> str:
    """A policy's name in a result: "always a" for one action, and else the `default`."""
    return f"always {policy!s}" if np.isscalar(policy) else default
