"""Learn a policy for whole episodes."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from cme import storage
from cme.actions import Discrete
from cme.data.columns import ColumnLike
from cme.data.given import Given
from cme.data.log import Seed, seed_from
from cme.data.table import TableLike
from cme.data.timeline import check_horizon
from cme.designs.sequential.evaluator import SequentialEvaluator
from cme.designs.sequential.learning.gain import held_out_return
from cme.designs.sequential.learning.greedy import GreedyPolicy, PolicyValues, in_blocks
from cme.designs.sequential.learning.shareable import shareable_encoding, without_rare_extremes
from cme.designs.sequential.log import Course, EpisodeLog
from cme.designs.sequential.model import EpisodeProblem
from cme.designs.sequential.result import logged
from cme.errors import Argument, InputError
from cme.findings import announce
from cme.kernels import Kernel
from cme.learning.learner import NO_ACTION
from cme.learning.rules.contexts import ContextColumns
from cme.learning.rules.saved import SavedEstimate, plain_parameters


class SequentialLearner(BaseEstimator):
    """Fitted Q iteration over discrete actions, kept to those that the log supports in each state.

    Args:
        caution: An action must beat the best known one by this many times the excess of its
            standard error. At 0 the policy chases noise; higher, it keeps nearer to the log.
        horizon: As in `SequentialEvaluator`, like the other arguments.
        device: "cuda" sums the Gram matrices on a GPU.

    Attributes:
        gain_: An `Estimate` of the learned policy's return minus the logging policy's. Each half
            of the episodes judges a policy learned on the other.
        return_: That held-out return itself, with its `steps`.
        logged_: The logging policy's return.
        actions_: The sorted actions.

    Examples:
        >>> action = np.random.default_rng(0).integers(2, size=(200, 3))
        >>> stock = action.cumsum(axis=1) - action  # action 1 costs 0.1, and pays 1 from then on
        >>> episode, step = np.indices(action.shape).reshape(2, -1)
        >>> X, y = stock.ravel(), (stock - 0.1 * action).ravel()
        >>> SequentialLearner(random_state=0).fit(X, y, action.ravel(), episode, step).predict([0])
        array([1])
    """

    # With scikit-learn's metadata routing on, a search hands these to both methods unasked.
    __metadata_request__fit = __metadata_request__score = dict.fromkeys(
        ["action", "episode", "step", "terminal", "propensity"], True
    )

    def __init__(
        self,
        horizon: int | None = None,
        discount: float = 1.0,
        random_state: Seed = None,
        caution: float = 4.0,
        greater_is_better: bool = True,
        kernel: Kernel | None = None,
        history: str = "auto",
        device: str | None = None,
    ) -> None:
        self.horizon = horizon
        self.discount = discount
        self.random_state = random_state
        self.caution = caution
        self.greater_is_better = greater_is_better
        self.kernel = kernel
        self.history = history
        self.device = device

    def fit(
        self,
        X: TableLike,
        y: ColumnLike,
        action: ColumnLike = None,
        episode: ColumnLike = None,
        step: ColumnLike = None,
        terminal: ColumnLike = None,
        propensity: ColumnLike = None,
        groups: ColumnLike = None,
        sample_weight: ColumnLike = None,
    ) -> Self:
        """The arguments are those of `SequentialEvaluator.fit`."""
        given = Given(y, action, propensity=propensity, groups=groups, sample_weight=sample_weight)
        course = Course(episode, step, terminal)
        check_horizon(self.horizon, self.discount)
        if not 0 <= self.caution < np.inf:
            raise InputError(Argument("caution"), f" must be at least 0, not {self.caution!r}.")
        seed = seed_from(self.random_state)

        # Step 1: check the rows, and encode them as a stored policy will.
        log = EpisodeLog.check(
            X,
            given,
            course,
            action_type="auto",
            horizon=self.horizon,
            seed=seed,
            device=self.device,
        )
        if not isinstance(log.space, Discrete):
            raise InputError(
                Argument("action"),
                " holds doses, and a policy for episodes is learned over labels. Round the doses "
                "to a few levels.",
            )
        actions = log.space.levels
        contexts, log = shareable_encoding(log)

        # Step 2: the models. The policy reads the context alone. Its evaluation is not stored, and
        # also reads the history and the levels' means.
        problem = EpisodeProblem(float(self.discount), self.kernel, seed, shareable=True)
        pilot = problem.pilot(log)
        if pilot.level_means:
            private = replace(problem, shareable=False)
            with_history = private.model(private.pilot(log), self.history)
        else:
            with_history = problem.model(pilot, self.history)
        is_richer = with_history.history or pilot.level_means
        model = problem.model(pilot, "none") if is_richer else with_history
        announce(with_history.findings, stacklevel=2)

        # Step 3: fitted Q iteration, and the policy's own Q.
        policy = GreedyPolicy.fit(model, self.caution, self.greater_is_better)
        self.q_ = without_rare_extremes(PolicyValues.fit(model, policy), log)

        # Step 4: the gain, on episodes that the policy did not learn from.
        self.return_ = held_out_return(
            model, with_history, caution=self.caution, greater_is_better=self.greater_is_better
        )
        self.logged_ = logged(with_history, self.greater_is_better)
        self.gain_ = self.return_ - self.logged_
        self.contexts_ = contexts
        self.actions_, self.horizon_ = actions, model.horizon
        self.history_ = list(with_history.history)
        self.memory_ = with_history.memory.previous_row
        return self

    @property
    def classes_(self) -> np.ndarray:
        """scikit-learn's name for the columns of `predict_proba`."""
        return self.actions_

    @property
    def n_features_in_(self) -> int:
        return len(self.contexts_.kinds)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the log's columns, if they are text."""
        return self.contexts_.feature_names

    def _frame(self, X: TableLike) -> pd.DataFrame:
        check_is_fitted(self)
        return self.contexts_.frame(X)

    def predict(self, X: TableLike) -> np.ndarray:
        """The best supported action in each state, with the whole horizon ahead."""
        frame = self._frame(X)
        return self.actions_[in_blocks(self.q_.policy.choices_at, self.contexts_.encoder, frame)]

    def predict_proba(self, X: TableLike, temperature: float = 0.0) -> np.ndarray:
        """(n, K) probabilities in `actions_` order. At a `temperature` above 0, in the reward's
        units, they are a softmax over the supported actions, so as to go on exploring."""
        if not 0 <= temperature < np.inf:
            raise InputError(Argument("temperature"), f" must be at least 0, not {temperature!r}.")
        frame = self._frame(X)
        lower_bounds = in_blocks(self.q_.policy.lower_bounds_at, self.contexts_.encoder, frame)
        if temperature:
            return softmax(lower_bounds / temperature, axis=1)
        return np.eye(len(self.actions_))[lower_bounds.argmax(axis=1)]

    def q_values(self, X: TableLike) -> pd.DataFrame:
        """A column an action: the return of taking it and then following the policy, with the
        whole horizon ahead. It is NaN where the log does not support the action."""
        frame = self._frame(X)
        q = in_blocks(self.q_, self.contexts_.encoder, frame)
        return pd.DataFrame(q, frame.index, self.actions_)

    def supported(self, X: TableLike) -> np.ndarray:
        """Whether each row's values lie within what the log showed."""
        frame = self._frame(X)
        return ~self.contexts_.outside(frame)

    def score(
        self,
        X: TableLike,
        y: ColumnLike,
        action: ColumnLike = None,
        episode: ColumnLike = None,
        step: ColumnLike = None,
        terminal: ColumnLike = None,
        propensity: ColumnLike = None,
    ) -> float:
        """The policy's gain in return over the logged actions of these episodes, greater when
        better. Without `action` it warns, and gives `gain_`."""
        check_is_fitted(self)
        sign = 1 if self.greater_is_better else -1
        if action is None:
            warnings.warn(NO_ACTION, stacklevel=2)
            return sign * self.gain_.value
        evaluator = SequentialEvaluator(
            horizon=self.horizon,
            discount=self.discount,
            random_state=self.random_state,
            history=self.history,
        )
        evaluator.fit(
            X, y, action, episode=episode, step=step, terminal=terminal, propensity=propensity
        )
        return sign * evaluator.compare(self.predict).value

    def save(self, path: str | Path) -> None:
        """Write the policy and its `gain_` for `cme.load`. The file holds no logged row."""
        check_is_fitted(self)
        if self.kernel is not None:
            raise InputError(
                "A policy on your own kernel holds logged rows, so it is not stored. Leave ",
                Argument("kernel"),
                " out.",
            )
        saved = _Saved(
            parameters=plain_parameters(self),
            q=self.q_,
            contexts=self.contexts_,
            actions=self.actions_,
            horizon=self.horizon_,
            gain=SavedEstimate.of(self.gain_),
        )
        storage.save(path, saved)


@storage.storable("sequential learner")
@dataclass(frozen=True, eq=False)
class _Saved:
    parameters: dict[str, object]
    q: PolicyValues
    contexts: ContextColumns
    actions: np.ndarray
    horizon: int
    gain: SavedEstimate

    def restore(self) -> SequentialLearner:
        learner = SequentialLearner().set_params(**self.parameters)
        learner.q_, learner.contexts_ = self.q, self.contexts
        learner.actions_, learner.horizon_ = self.actions, self.horizon
        learner.gain_ = self.gain.restore()
        return learner
