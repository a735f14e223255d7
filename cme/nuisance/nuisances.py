"""What is learned from a log before any question is asked."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cme.actions import ActionSpace
from cme.compute.blocks import beside, one_blas_thread
from cme.compute.design import Design
from cme.compute.products import Split
from cme.data.log import Log
from cme.nuisance.circumstances import has_circumstances, raked
from cme.nuisance.featured import FeaturedLog
from cme.nuisance.kernel import KernelProblem
from cme.nuisance.outcome import OutcomeRegression, StandardOutcome
from cme.nuisance.propensity import Propensities
from cme.nuisance.settings import Settings
from cme.nuisance.support import LogSupports, Support

FOLDS = {3_000: 10, 400_000: 5, np.inf: 3}  # by rows × cells: small logs can spare fewer rows


@dataclass(frozen=True, eq=False)
class Nuisances:
    """On one set of features and folds: the `outcome` regression, the `propensities` from which the
    weights start, and the `supports`. Doses, slates and plain experiments have no propensities."""

    data: FeaturedLog
    outcome: OutcomeRegression
    propensities: Propensities | None
    supports: LogSupports

    @classmethod
    def fit(cls, log: Log, space: ActionSpace, settings: Settings, column: int = 0) -> Nuisances:
        """For one column of the outcome."""
        return cls.of_kernel(log, space, settings, column).with_regressor()

    @classmethod
    @one_blas_thread()
    def of_kernel(
        cls, log: Log, space: ActionSpace, settings: Settings, column: int = 0
    ) -> Nuisances:
        """Without the second outcome model."""
        y, x = StandardOutcome.of(log, column), log.encoder(log.sample_frame)
        n_folds = next(k for size, k in FOLDS.items() if log.n_rows * space.n_cells <= size)
        folds = Split.of(log.folds(n_folds))
        cells = Split(space.cells(log.action), (space.n_cells,))

        # The kernel. Its search keeps one core busy, so the overlap checks take another.
        problem = KernelProblem(
            log=log, space=space, settings=settings, outcome=y, sample_x=x, folds=folds, cells=cells
        )
        supports = LogSupports(log, space, x=x, folds=folds, seed=settings.seed)
        features, levels = beside(problem.solve, supports.prepare)
        design = Design(
            log.table.source,
            problem.featurizer(features),
            vectors=space.vectors(log.action),
            budget=settings.budget,
            scratch=max(space.n_cells, x.shape[1]),
            classes=cells * folds,
        )
        data = FeaturedLog(log, space, settings, design, folds=folds, cells=cells, sample_x=x)

        # The outcome regression, and the propensities from the same sums.
        sampled, propensities = data.sampled(), None
        outcome = OutcomeRegression.of_kernel(
            data, y, features=features, levels=levels, sampled=sampled
        )
        if space.n_cells > 1 and not data.is_plain:
            propensities = Propensities.fit(data, outcome.cross_fit, y.weights, sampled=sampled)
        return cls(data, outcome, propensities, supports)

    @one_blas_thread()
    def with_regressor(self) -> Nuisances:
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
    def logged_propensities(self) -> np.ndarray:
        """(n,): of each row's discrete action: the user's, or else the best estimate."""
        log = self.log
        if log.propensity is not None:
            return log.propensity
        if self.propensities is None:
            return raked(log, np.ones((log.n_rows, self.space.n_cells)))
        if has_circumstances(log):
            return raked(log, self.propensities.table.astype(float))
        return self.propensities.by_row

    @cached_property
    def recording(self) -> Support:
        """Where the log has an outcome."""
        return self.supports.of_recording(self.outcome.column)
