"""Over a whole episode, what would another policy have returned?"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Self, cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from cme.actions import Discrete
from cme.actions.targets import Target
from cme.data.columns import ColumnLike, Label
from cme.data.given import Given
from cme.data.log import Seed, seed_from
from cme.data.table import TableLike
from cme.data.timeline import check_horizon
from cme.designs.sequential.log import Course, EpisodeLog
from cme.designs.sequential.model import EpisodeProblem
from cme.designs.sequential.result import ReturnEstimate, estimate, logged
from cme.designs.sequential.scoring import Plan, score
from cme.errors import InputError
from cme.findings import announce
from cme.kernels import Kernel
from cme.policies import PolicyLike
from cme.results.estimate import Estimate, Estimates


class SequentialEvaluator(BaseEstimator):
    """The returns of policies over whole episodes, from a log of another one.

    A *policy* is what `PolicyEvaluator` takes: usually a function of the context that gives actions
    or probabilities, or a fitted learner. It acts at every step, and reads the context alone.

    Args:
        horizon: The steps that a return counts. By default, as many as the logged episodes have,
            the longest 1% aside.
        discount: A reward counts this much less for each step before it.
        random_state: Fixes every draw.
        action_type: "discrete", "continuous", or "auto" to tell from the actions.
        greater_is_better: Decides a comparison's verdict. It changes no number.
        kernel: One of `cme.kernels` on the context's columns, in place of the learned one.
        history: "auto" adds to the state those summaries of the past that help to predict rewards,
            next states or actions. "full" adds them all, and "none" trusts the context.
        device: "cuda" sums the Gram matrices on a GPU.

    Attributes:
        horizon_: The horizon in use.
        actions_: The sorted discrete actions.
        episodes_: The sorted episodes, in the order of an estimate's `scores`.
        history_: The names of the summaries that were added.
        memory_: Of what a row leaves unexplained of its reward, its ending or the next state, the
            largest share that the previous row explains, with those added. It should be 0.

    Examples:
        >>> import numpy as np
        >>> action = np.random.default_rng(0).integers(2, size=(200, 3))
        >>> stock = action.cumsum(axis=1) - action  # action 1 adds a unit, which pays from then on
        >>> episode, step = np.indices(action.shape).reshape(2, -1)
        >>> evaluator = SequentialEvaluator(random_state=0).fit(
        ...     stock.ravel(), stock.ravel(), action=action.ravel(), episode=episode, step=step
        ... )
        >>> round(evaluator.evaluate(1).value, 1)
        3.0
    """

    def __init__(
        self,
        horizon: int | None = None,
        discount: float = 1.0,
        random_state: Seed = None,
        action_type: str = "auto",
        greater_is_better: bool = True,
        kernel: Kernel | None = None,
        history: str = "auto",
        device: str | None = None,
    ) -> None:
        self.horizon = horizon
        self.discount = discount
        self.random_state = random_state
        self.action_type = action_type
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
        """Learn from a long table: one row a step, in any order.

        Args:
            X: (n, d) states, known before the action. Categories, dates and gaps are allowed.
            y: (n,) rewards, each on the row of the action that earned it.
            action: (n,) labels, or (n,) or (n, p) doses.
            episode: Labels each row's episode.
            step: Numbers or times, evenly spaced. An episode is cut off where it skips one.
            terminal: True on a row after which its episode was over. An episode whose last row is
                not terminal was cut off, and went on unseen. One True or False says that every
                episode ended, or that none did. It is needed if many episodes stop early.
            propensity: The logging policy's probability, or density, of each logged action. If
                given, it is always used.
            groups: Labels episodes that are not independent, such as one patient's stays.
            sample_weight: How much each episode counts, repeated on all its rows.
        """
        given = Given(y, action, propensity=propensity, groups=groups, sample_weight=sample_weight)
        course = Course(episode, step, terminal)
        check_horizon(self.horizon, self.discount)
        seed = seed_from(self.random_state)
        # Step 1: check the rows, put them in order, and see how the episodes end.
        log = EpisodeLog.check(
            X,
            given,
            course,
            action_type=self.action_type,
            horizon=self.horizon,
            seed=seed,
            device=self.device,
        )
        # Step 2: the features, the history that matters, and the ridge systems.
        problem = EpisodeProblem(float(self.discount), self.kernel, seed)
        pilot = problem.pilot(log)
        self.model_ = model = problem.model(pilot, self.history)
        announce(model.findings, stacklevel=2)
        self.horizon_ = log.horizon
        self.history_ = list(model.history)
        self.memory_ = model.memory.previous_row
        self.action_type_, self.episodes_ = log.space.kind, log.timeline.names
        self.actions_ = log.space.levels if isinstance(log.space, Discrete) else None
        self.n_features_in_ = len(log.rows.encoder.columns)
        self._logged: ReturnEstimate | None = None
        return self

    def evaluate(self, policy: PolicyLike) -> ReturnEstimate:
        """The mean return of an episode under the policy, from the logged first states."""
        return self._estimates([(_name(policy), policy)])[0]

    def evaluate_many(self, policies: Mapping[Label, PolicyLike]) -> Estimates:
        """Named policies, in a pass over the log that they share."""
        if not isinstance(policies, Mapping):
            raise InputError("evaluate_many takes a dict from name to policy.")
        found = self._estimates([(str(name), policy) for name, policy in policies.items()])
        return Estimates(dict(zip(policies, found, strict=True)))

    def logged(self) -> ReturnEstimate:
        """The logging policy's return. Episodes cut off before the horizon are carried on to it."""
        check_is_fitted(self)
        if self._logged is None:
            self._logged = logged(self.model_, self.greater_is_better)
        return self._logged

    def compare(self, policy: PolicyLike, baseline: PolicyLike = None) -> Estimate:
        """Policy minus baseline, paired by episode. By default that is the logging policy."""
        if baseline is None:
            return self.evaluate(policy) - self.logged()
        first, second = self._estimates([(_name(policy), policy), (_name(baseline), baseline)])
        return first - second

    def _estimates(self, named: list[tuple[str, PolicyLike]]) -> list[ReturnEstimate]:
        """The returns of some named policies, from one pass over the log."""
        check_is_fitted(self)
        model, log = self.model_, self.model_.log
        targets = [log.space.target(policy, log.rows.table, model.seed) for _, policy in named]
        # Step 3: Q backward and the weights forward. Step 4: a score for each episode.
        plans = [Plan.fit(model, cast(Target, target)) for target in targets]
        parts = zip(named, plans, score(model, plans), strict=True)
        return [
            estimate(plan, totals, name, self.greater_is_better)
            for (name, _), plan, totals in parts
        ]


def _name(policy: PolicyLike) -> str:
    return f"always {policy!s}" if np.isscalar(policy) else "policy"
