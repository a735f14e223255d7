"""For a log with --time: the actions' shares and the estimate, in a few stretches of time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import PercentFormatter

from cme import Estimate, PolicyEvaluator
from cme.data.times import as_dates, as_times
from cme.estimation.analysis import estimate
from cme.estimation.answers import answer
from cme.nuisance.question import Question
from cme.results.display import pvalue_text
from cme.results.estimate import LEVEL
from evaluation.axes import COLOURS, GREY, add_legend, add_points, styled_axes
from evaluation.report.blocks import Block, Section
from evaluation.report.logs import LogColumns
from evaluation.report.page import draw
from evaluation.report.parts.shares import SHOWN, followers
from evaluation.report.parts.subgroups import equality
from evaluation.report.privacy.disclosure import FEWEST_ROWS, parts_to_withhold
from evaluation.report.text.verdicts import compared

MOST_STRETCHES = 10
STRETCH_ROWS = 200  # a log is cut into fewer stretches, rather than into shorter ones


@dataclass(frozen=True)
class Stretches:
    """Stretches of time with about as many rows each. No period is split between two.

    Attributes:
        codes: Each row's stretch.
        middles: By code, the mean time of each stretch that has enough rows to be shown.
    """

    log: LogColumns
    codes: pd.Series
    middles: pd.Series

    @classmethod
    def of(cls, log: LogColumns) -> Stretches:
        numbers, shown = as_times(log.time, "time")
        dates = as_dates(shown)
        times = pd.Series(numbers) if dates is None else dates
        count = np.clip(len(times) // STRETCH_ROWS, 2, MOST_STRETCHES)
        middle_ranks = times.rank(method="average").to_numpy() - 0.5
        codes = pd.Series((middle_ranks * count // len(times)).astype(int), name="stretch")
        by_stretch = times.groupby(codes.to_numpy())
        return cls(log, codes, by_stretch.mean()[by_stretch.size() >= FEWEST_ROWS])

    def section(self, changes: Mapping[int, Estimate], *, subject: str) -> Section:
        """The shares and, if any are given by code, the `changes` that a `subject` makes."""
        if len(self.middles) < 2:
            return Section("Over time", [])
        name = getattr(self.log.time, "name", "time")
        caption = (
            f"Each point is a stretch of time. Every estimate is adjusted for {name}. An action "
            f"with under {FEWEST_ROWS} rows in a stretch is left out of it."
        )
        title = f"The share of rows that got each {self.log.action_name}"
        blocks: list[Block] = [draw(self._plot_shares, caption, title=title)]
        changes = {code: each for code, each in changes.items() if code in self.middles.index}
        if len(changes) > 1:
            caption = "Each stretch by itself. The 95% bars hold all at once."
            plot = partial(self._plot_changes, changes)
            unit = self.log.scale.change
            blocks.append(draw(plot, caption, title=f"{subject}, over time", y_unit=unit))
        else:
            blocks.append(f"{subject} is not drawn: too few stretches show both sides.")
        if test := equality(changes):
            pvalue = pvalue_text(test.pvalue)
            finding = f"{subject} shows no clear change over time ({pvalue})."
            if test.pvalue <= LEVEL:
                finding = (
                    f"{subject} changes over time ({pvalue}). The overall figure is an average, "
                    "and the latest stretches may be the better guide to what comes next."
                )
            blocks.insert(0, finding)
        return Section("Over time", blocks)

    def _axes(self, ax: Axes, label: str) -> Axes:
        ax = styled_axes(ax, getattr(self.log.time, "name", "time"), label)
        if self.middles.dtype.kind == "M":
            ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=7))
            ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        return ax

    def _plot_shares(self, ax: Axes) -> None:
        ax = self._axes(ax, "share of rows")
        counts = pd.crosstab(self.codes, np.asarray(self.log.action)).loc[self.middles.index]
        counts = counts.where(counts >= FEWEST_ROWS, 0)
        shares = counts.div(counts.sum(axis=1), axis=0)
        commonest = shares.sum().nlargest(SHOWN)
        entries = []
        for action, colour in zip(commonest.index[commonest > 0], cycle(COLOURS)):
            (line,) = ax.plot(self.middles, shares[action], "o-", ms=3, color=colour)
            entries.append((line, action))
        ax.set_ylim(bottom=0)
        ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        if entries:
            add_legend(ax, entries)

    def _plot_changes(self, changes: Mapping[int, Estimate], ax: Axes) -> None:
        ax = self._axes(ax, f"change in {self.log.measure}")
        ax.axhline(0, color=GREY, lw=1, ls="--")
        values = np.array([each.value for each in changes.values()])
        lower, upper = np.transpose([each.interval for each in compared(changes).values()])
        bars = np.nan_to_num([values - lower, upper - values], posinf=0).clip(0)
        reliable = [each.reliable for each in changes.values()]
        add_points(ax, self.middles[list(changes)], values, reliable, yerr=bars)

    def gains(self, evaluator: PolicyEvaluator, policy: Any, baseline: Any) -> dict[int, Estimate]:
        """In each stretch with enough rows for both: a policy less a `baseline` or the log."""
        nuisances, log = evaluator.outcomes_.first, self.log
        policies = [policy] if baseline is None else [policy, baseline]
        followed = [followers(log, each) & log.informative.to_numpy() for each in policies]
        logged = evaluator.logged()
        assert logged.by_row is not None
        counts = pd.DataFrame([self.codes[own].value_counts() for own in followed]).fillna(0)
        withheld = parts_to_withhold(counts)
        gains = {}
        for code in self.middles.index:
            rows = (self.codes == code).to_numpy()
            if code in withheld or min(own[rows].sum() for own in followed) < FEWEST_ROWS:
                continue
            population = nuisances.log.within(rows)
            questions = [Question.of(nuisances, population, each) for each in policies]
            sides = [estimate(part, "") for part in answer(nuisances, questions)]
            if baseline is None:
                scores = logged.by_row.within(rows)
                sides.append(replace(logged, value=float(scores.mean), by_row=scores))
            gains[code] = log.as_shown(sides[0] - sides[1])
        return gains
