"""A checked log of times to an event, with its arms."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from cme.actions import Discrete
from cme.data import columns
from cme.data.columns import ColumnLike, Label
from cme.data.given import Given, gather, table_with
from cme.data.log import Log
from cme.data.table import TableLike, as_frame, is_dask
from cme.designs.survival import checks
from cme.designs.survival.follow_up import FollowUp
from cme.estimation.encoding import check_log
from cme.estimation.levels import TreatmentLevels
from cme.findings import announce
from cme.nuisance.settings import Settings


class Study(NamedTuple):
    """The `log`'s two outcomes are when and how each row ended, so that neither passes in the
    context."""

    log: Log
    space: Discrete
    levels: TreatmentLevels
    follow_up: FollowUp

    @classmethod
    def check(
        cls,
        X: TableLike,
        given: Given,
        *,
        event: ColumnLike,
        horizon: float | None,
        control: Label,
        settings: Settings,
    ) -> Study:
        """From the arguments of `SurvivalEffect`. The `given` outcome is the time."""
        time, treatment = given.y, given.action
        columns.require(time=time, event=event, treatment=treatment)
        X = as_frame(X) if is_dask(X) else X
        table, _ = table_with(X, {"y": time})
        gathered = gather(table, time=time, event=event, treatment=treatment)
        follow_up = FollowUp.check(gathered["time"], gathered["event"], horizon=horizon)

        ends = np.column_stack([follow_up.time, follow_up.exit])
        index = columns.index_of(time)
        given = replace(given, y=ends if index is None else pd.DataFrame(ends, index))
        [(log, space)] = check_log(
            X, given, seed=settings.seed, action_type="discrete", compact=settings.is_learned
        )
        assert isinstance(space, Discrete)

        levels = TreatmentLevels.of(log, space, treatment=treatment, control=control)
        findings = []
        for code in range(space.n_cells):
            checks.refuse_unanswerable(follow_up, _in_arm(log, code), levels.name(code))
            if log.propensity is None and not log.randomized:  # an experiment has no wait
                findings += checks.immortal_time(follow_up, log.action == code, levels.name(code))
        findings += [
            *checks.miscoded(follow_up),
            *checks.accrued_column(log, follow_up),
            *levels.control_findings,
        ]
        announce(findings, stacklevel=4)
        return cls(replace(log, findings=(*log.findings, *findings)), space, levels, follow_up)

    def counts(self) -> pd.DataFrame:
        """By arm, how its rows stand at the horizon."""
        arms = [_in_arm(self.log, code) for code in range(self.space.n_cells)]
        return pd.DataFrame(map(self.follow_up.counts, arms), index=self.space.levels.tolist())


def _in_arm(log: Log, code: int) -> np.ndarray:
    """(n,): the rows that count in one arm."""
    return (log.action == code) & (log.weights > 0)
