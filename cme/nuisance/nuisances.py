"""Steps 2 to 4 of the method: what is learned from a log before any question is asked."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cme.actions import ActionSpace, Discrete
from cme.compute.blocks import beside, one_blas_thread
from cme.compute.design import Design
from cme.compute.products import Split
from cme.data.log import Log
from cme.nuisance.circumstances import has_circumstances
from cme.nuisance.featured import FeaturedLog
from cme.nuisance.kernel import KernelProblem
from cme.nuisance.outcome import OutcomeRegression, StandardOutcome
from cme.nuisance.propensity import Propensities
from cme.nuisance.raking import raked
from cme.nuisance.settings import Settings
from cme.nuisance.support import LogSupports, Support

FOLDS = {3_000: 10, 400_000: 5, np.inf: 3}
"""The number of folds, for up to so many rows × discrete actions. Small logs spare few rows."""


@dataclass(frozen=True, eq=False)
class Nuisances:
    """The functions that a doubly robust estimate needs, all on one set of features and folds.

    Attributes:
        data: The log, with those features and folds.
        outcome: The regression of one column of y on the context and the action.
        propensities: The estimated chances of the actions, from which the weights start. Doses,
            slates and logs with no context have none.
        supports: Where the log has each action, and where it has an outcome.
        is_borrowed: Whether the features and the models were fitted to other rows.
    """

    data: FeaturedLog
    outcome: OutcomeRegression
    propensities: Propensities | None
    supports: LogSupports
    is_borrowed: bool = False

    @classmethod
    def fit(cls, log: Log, space: ActionSpace, settings: Settings, column: int = 0) -> Nuisances:
        """The whole fit to one `column` of the outcome."""
        return cls.of_kernel(log, space, settings, column).with_regressor()

    @classmethod
    @one_blas_thread()
    def of_kernel(
        cls, log: Log, space: ActionSpace, settings: Settings, column: int = 0
    ) -> Nuisances:
        """The fit to one `column` of the outcome by the kernel alone, with no second model."""
        y = StandardOutcome.of(log, column)
        sample_x = log.encoder(log.sample_frame)
        n_folds = next(count for most, count in FOLDS.items() if log.n_rows * space.n_cells <= most)
        folds = Split.of(log.folds(n_folds))
        cells = Split(space.cells(log.action), (space.n_cells,))

        # Step 2: the features. Their search keeps one core busy, so the supports take another.
        problem = KernelProblem(
            log, space, settings, outcome=y, sample_x=sample_x, folds=folds, cells=cells
        )
        supports = LogSupports(log, space, x=sample_x, folds=folds, seed=settings.seed)
        features, levels = beside(problem.solve, supports.prepare)
        design = Design(
            log.table.source,
            problem.featurizer(features),
            vectors=space.vectors(log.action),
            budget=settings.budget,
            scratch=max(space.n_cells, sample_x.shape[1]),
            classes=cells * folds,
        )
        data = FeaturedLog(
            log, space, settings, design=design, folds=folds, cells=cells, sample_x=sample_x
        )

        # Step 3: the outcome model.
        sampled = data.sampled()
        outcome = OutcomeRegression.of_kernel(
            data, y, features=features, levels=levels, sampled=sampled
        )

        # Step 4: the propensities, from the same Gram matrices.
        propensities = None
        if space.n_cells > 1 and not data.is_plain:
            propensities = Propensities.fit(data, outcome.cross_fit, y.weights, sampled=sampled)
        return cls(data, outcome, propensities, supports)

    @one_blas_thread()
    def with_regressor(self) -> Nuisances:
        """The rest of step 3: with boosting or the user's model, where the settings ask for it."""
        return replace(self, outcome=self.outcome.with_regressor())

    @property
    def log(self) -> Log:
        return self.data.log

    @property
    def space(self) -> ActionSpace:
        return self.data.space

    @property
    def settings(self) -> Settings:
        return self.data.settings

    @property
    def support(self) -> Support:
        """Where the log has each action."""
        return self.supports.of_actions

    @cached_property
    def recording(self) -> Support:
        """Where the log has an outcome."""
        return self.supports.of_recording(self.outcome.column)

    @cached_property
    def logged_propensities(self) -> np.ndarray:
        """(n,): the chance of each row's discrete action: the user's, or else the best estimate."""
        log = self.log
        if log.propensity is not None:
            return log.propensity
        if self.propensities and not has_circumstances(log):
            return self.propensities.by_row
        shape = log.n_rows, self.space.n_cells
        table = np.asarray(self.propensities.table, float) if self.propensities else np.ones(shape)
        return raked(self.data, table if log.allowed is None else table * log.allowed, log.action)

    @cached_property
    def offset_model(self) -> OutcomeRegression | None:
        """E[offset | x], for rows that have no circumstances of their own. A column such as "is a
        weekend" says which periods a row would fall in."""
        log = self.log
        if not has_circumstances(log):
            return None
        of_offsets = replace(
            log,
            y=np.asarray(self.outcome.offsets)[:, None],
            outcome_names=["offset"],
            seen=self.outcome.seen[:, None],
            action=np.zeros_like(log.action),
            periods=None,
            allowed=None,
        )
        one_action = Discrete(np.arange(1), counts=np.array([log.n_rows]), role="action")
        return Nuisances.of_kernel(of_offsets, one_action, self.settings).outcome

    @cached_property
    def recorded_shares(self) -> np.ndarray | float:
        """(n,): for a row with an outcome, the chance of that in its circumstances."""
        seen = self.outcome.seen
        return 1.0 if seen.all() else raked(self.data, np.ones((len(seen), 2)), seen)
