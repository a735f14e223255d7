"""A yes/no instrument: the paired ratio of its effects on the outcome and on the treatment."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import numpy as np
import pandas as pd
from pandas.api import types

from cme.data.columns import label_text
from cme.data.log import Log
from cme.data.roles import RoleColumn
from cme.data.times import DATES, time_form
from cme.data.units import Units
from cme.designs.two_stage.answers import MeanOnly
from cme.designs.two_stage.one_step import adjusted_arms
from cme.designs.two_stage.strength import MIN_STRENGTH, f_statistic
from cme.inference.scores import Scores
from cme.nuisance.settings import Settings
from cme.results.diagnostics import Diagnostics
from cme.results.estimate import Estimate
from cme.results.instruments import ComplierEffect, Compliers, Quotient

PROFILED_LEVELS = 8  # the commonest of a category; more would bury the table
LEAST_MOVE = 1e-12  # stands in for an effect on the treatment of exactly 0


@dataclass(frozen=True, eq=False)
class Encouragement:
    """A yes/no instrument's doubly robust effects on the `outcome` and on the treatment's `uptake`.

    They run from the level at which uptake is lower to the other. The `baseline_` values are the
    means at that first level.
    """

    log: Log
    outcome: Scores
    uptake: Scores
    baseline_outcome: float
    baseline_uptake: float
    overlap: Diagnostics
    name: str

    @classmethod
    def fit(
        cls, log: Log, instrument: RoleColumn, taken: np.ndarray, settings: Settings
    ) -> Encouragement:
        """Both effects, each adjusted for the context.

        `taken` (n,) is the treatment as a number.
        """
        assert instrument.levels is not None
        outcome = adjusted_arms(log, instrument, settings)
        uptake = adjusted_arms(replace(log, y=taken[:, None]), instrument, settings)
        off, on = (0, 1) if uptake[1].value >= uptake[0].value else (1, 0)
        return cls(
            log=log,
            outcome=outcome[on].scores - outcome[off].scores,
            uptake=uptake[on].scores - uptake[off].scores,
            baseline_outcome=outcome[off].value,
            baseline_uptake=uptake[off].value,
            overlap=outcome[on].diagnostics.merged(outcome[off].diagnostics),
            name=f"{instrument.levels[on]} − {instrument.levels[off]}",
        )

    @property
    def strength(self) -> float:
        return f_statistic(self.uptake)

    def effect(self, checks: Diagnostics, name: str, greater_is_better: bool) -> ComplierEffect:
        """The Wald ratio outcome / uptake: the local average treatment effect."""
        uptake = self.uptake + LEAST_MOVE
        scores = self.outcome / uptake
        ratio = Estimate.of(scores, checks, name, greater_is_better, baseline=self.baseline_outcome)
        # Widened as the ratio's own error is, by its allowances.
        terms = np.column_stack([self.outcome.terms, uptake.terms])
        terms *= ratio.stderr / (np.linalg.norm(scores.terms) or np.inf) or 1.0
        quotient = Quotient(np.array([self.outcome.mean, uptake.mean]), terms.T @ terms)
        shared = {field.name: getattr(ratio, field.name) for field in fields(ratio)}
        shared["details"] = MeanOnly()
        margin = self.strength**0.5 - MIN_STRENGTH**0.5
        return ComplierEffect(**shared, quotient=quotient, margin=margin if margin >= 0 else np.inf)

    def compliers(self, checks: Diagnostics) -> Compliers:
        """The shares of compliers, always-takers and never-takers, and how compliers differ."""
        share = Estimate.of(self.uptake, checks, "share of compliers")
        always, never = np.clip(
            [self.baseline_uptake, 1 - self.baseline_uptake - share.value], 0, 1
        )
        columns = ["compliers", "others", "difference", "stderr"]
        profile = pd.DataFrame.from_dict(dict(self._profile()), orient="index", columns=columns)
        return Compliers(share, float(always), float(never), profile.rename_axis("column"))

    def _profile(self) -> Iterator[tuple[str, list[float]]]:
        """For each column: its mean among compliers and the others, their gap, and its error.

        A row's uptake score is unbiased for its chance of being a complier, so it is the weight.
        """
        log, rows, uptake = self.log, self.log.sample, self.uptake
        weights = log.weights[rows]
        groups = None if log.groups is None else log.groups[rows]
        complies = uptake.values[rows] - uptake.mean + weights * uptake.mean

        def mean(values: np.ndarray, shares: np.ndarray) -> Scores:
            units = Units.of_rows(len(shares), weights=shares, clusters=groups)
            return Scores.of(np.nan_to_num(values), units)

        for name, values in _numeric_columns(log.sample_frame):
            seen = ~np.isnan(values)
            as_complier = complies * seen
            as_other = (weights - complies) * seen
            if min(as_complier.sum(), as_other.sum()) > 0:
                one = mean(values, as_complier)
                other = mean(values, as_other)
                gap = one - other
                yield (
                    name,
                    [float(one.mean), float(other.mean), float(gap.mean), gap.sampling_error],
                )


def _numeric_columns(frame: pd.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
    """Numbers as they are, and the commonest levels of a category as flags. Dates are left out."""
    for name, column in frame.infer_objects().items():
        if column.nunique() < 2 or column.dtype.kind == "m" or time_form(column) == DATES:
            continue
        if types.is_numeric_dtype(column):
            yield str(name), column.to_numpy(float, na_value=np.nan)
            continue
        for level in column.value_counts().index[: PROFILED_LEVELS if column.nunique() > 2 else 1]:
            yield f"{name} = {label_text(level)}", column.isin([level]).to_numpy(float)
