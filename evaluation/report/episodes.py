"""The answers and the pages of `cme evaluate --episode` and `cme learn --episode`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter

from cme import ReturnEstimate, SequentialEvaluator, SequentialLearner
from cme.designs.sequential.diagnose import MIN_EFFECTIVE_ROWS, counted
from cme.results.display import rounded
from evaluation import plots
from evaluation.report import sections, shares, wording
from evaluation.report.blocks import Block, Bullets, Section, Summary, Table
from evaluation.report.contents import LEADING
from evaluation.report.logs import LogColumns
from evaluation.report.page import draw
from evaluation.report.policies import THE_LOG, PolicyFindings
from evaluation.report.verdicts import compared

LEARNED = "learned"
FLAT = 0.005  # a share that stays so near 0 or 1 is not worth a plot
QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_CURVES = {
    "reward": ("expected reward", "The expected reward at each step. An ended episode earns 0."),
    "going": ("still going", "The share of episodes that reach each step."),
    "effective_sample_size": (
        "effective rows",
        f"{wording.EFFECTIVE_ROWS} Below the dotted line, they are too few.",
    ),
    "unsupported_share": (
        "unsupported",
        "The share of each step's decisions that the log almost never shows in such a state.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class EpisodeColumns(LogColumns):
    """A log whose rows are steps. Means and totals are over its episodes."""

    episode: pd.Series
    step: pd.Series
    terminal: pd.Series | None

    @property
    def size(self) -> float:
        if self.weight is None:
            return self.episode.nunique()
        return float(self.weight[~self.episode.duplicated()].sum())

    @property
    def extent(self) -> str:
        return f"the log's {self.size:,} episodes" if self.weight is None else super().extent

    @property
    def outcome_name(self) -> str:
        return "return"

    def facts(self, path: Path, seed: int) -> dict[str, str]:
        return super().facts(path, seed) | {
            "Outcome": str(self.outcome.name),
            "Episodes": f"{self.episode.nunique():,}, by {self.episode.name} and {self.step.name}",
            "Endings": "none" if self.terminal is None else str(self.terminal.name),
        }


@dataclass(frozen=True)
class Returns:
    """What an answer about episodes says, whichever command gives it."""

    log: EpisodeColumns
    horizon: int
    discount: float
    memory: float

    @classmethod
    def fit(
        cls, estimator: SequentialEvaluator | SequentialLearner, log: EpisodeColumns
    ) -> Returns:
        """Fit the estimator on the log, and note what its returns count."""
        estimator.fit(
            log.context,
            log.outcome,
            action=log.action,
            episode=log.episode,
            step=log.step,
            terminal=log.terminal,
            propensity=log.propensity,
            groups=log.groups,
            sample_weight=log.weight,
        )
        return cls(
            log, horizon=estimator.horizon_, discount=estimator.discount, memory=estimator.memory_
        )

    def explained(self, summary: Summary) -> Summary:
        """With the reward's column named in the note on what a return is."""
        note = partial(counted, self.horizon, self.discount)
        others = [text for text in summary.notes if text != note()]
        return replace(summary, notes=[note(str(self.log.outcome.name)), *others])

    def to_dict(self) -> dict[str, Any]:
        counts = {"rows": len(self.log.outcome), "episodes": self.log.episode.nunique()}
        return counts | {"horizon": self.horizon, "discount": self.discount, "memory": self.memory}

    def assumptions(self, *more: str) -> Section:
        log = self.log
        units = "Episodes" if log.groups is None else f"Episodes of different {log.groups.name}"
        endings = (
            "No episode ends: each was cut off, and went on unseen."
            if log.terminal is None
            else f"An episode ends where {log.terminal.name} is true. Any other was cut off, and "
            "went on unseen."
        )
        items = [
            "No hidden confounding: all that drove both the actions and what followed is in the "
            "context. This is not checked.",
            "The context is the whole state, and the same rules hold at every step. Of what a row "
            f"leaves unexplained, the previous row explains {self.memory:.1%}; it should be 0.",
            f"{endings} Being cut off says nothing that the context does not.",
            f"{units} are independent, and future ones start as the logged ones did.",
        ]
        return Section("Assumptions", [Bullets([*items, *more])])


def plot_steps(
    estimates: Mapping[Any, ReturnEstimate], ax: Axes | None = None, *, column: str = "reward"
) -> Axes:
    """One column of each estimate's `steps`. One that is not reliable is dashed."""
    ax, entries = plots._axes(ax, "step", _CURVES[column][0]), []
    for (name, estimate), colour in zip(estimates.items(), cycle(plots.COLOURS)):
        sound = estimate.diagnostics.reliable
        (line,) = ax.plot(estimate.steps[column], ".-" if sound else ".--", color=colour)
        entries.append((line, name if sound else f"{name} (not reliable)"))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if column == "effective_sample_size":
        ax.set_yscale("log")
        ax.set_ylim(bottom=min(MIN_EFFECTIVE_ROWS, ax.get_ylim()[0]) / 2)
        ax.axhline(MIN_EFFECTIVE_ROWS, color="grey", linestyle=":")
        ax.yaxis.set_major_formatter("{x:,g}")
        ax.yaxis.set_minor_formatter(NullFormatter())
    elif column != "reward":
        ax.yaxis.set_major_formatter(PercentFormatter(1))
        ax.set_ylim(bottom=0)
    plots._legend(ax, entries)
    return ax


def _by_step(estimates: Mapping[str, ReturnEstimate]) -> list[Section]:
    """A curve that is flat for every policy is put in words."""

    def curve(column: str, flat: float = np.nan, words: str = "") -> Block:
        if all(np.allclose(e.steps[column], flat, atol=FLAT) for e in estimates.values()):
            return words
        return draw(partial(plot_steps, estimates, column=column), _CURVES[column][1])

    course = [curve("reward"), curve("going", 1, "Every episode goes on to the horizon.")]
    inside = (
        "At every step, almost all decisions take an action that the log shows in such a state."
    )
    overlap = [curve("effective_sample_size"), curve("unsupported_share", 0, inside)]
    return [Section("Step by step", course), Section("Overlap at each step", overlap)]


def _distributions(estimates: Mapping[str, ReturnEstimate]) -> Section:
    curves = {name: e.distribution for name, e in estimates.items() if e.diagnostics.reliable}
    if not curves:
        return Section("", [])
    caption = (
        "The share of episodes that return at most each value, with a rough 95% band: the lower "
        "the curve, the higher the returns."
    ) + " Policies that are not reliable are left out." * (len(curves) < len(estimates))
    scale = max(np.ptp(curve.quantile(QUANTILES)) for curve in curves.values()) / 30
    rows = [[n, *(rounded(v, scale) for v in c.quantile(QUANTILES))] for n, c in curves.items()]
    table = Table(["Policy", *(f"{q:.0%}" for q in QUANTILES)], rows, "Quantiles of the return.")
    figure = draw(partial(plots.plot_distributions, curves, label="return"), caption)
    return Section("The return's distribution", [figure, table])


def evaluation_sections(findings: PolicyFindings, returns: Returns) -> list[Section]:
    caption = f"Each policy minus {findings.against}, which is the dashed line."
    overview = sections.comparisons(findings.shown, "change in mean return", caption)
    if len(findings.order) > LEADING:
        overview.append(f"The sections below cover the {LEADING} leading policies.")
    leading = {name: findings.estimates[name] for name in findings.order[:LEADING]}
    shown = cast(dict[str, ReturnEstimate], leading | {THE_LOG: findings.logged})
    return [
        Section(f"Each policy against {findings.against}", overview),
        *_by_step(shown),
        _distributions(shown),
        returns.assumptions("No policy was trained on this log: one that was scores too well."),
    ]


@dataclass(frozen=True)
class LearnedReturns:
    """The answer of `cme learn --episode`."""

    learner: SequentialLearner
    returns: Returns
    shares: pd.DataFrame

    @classmethod
    def of(cls, learner: SequentialLearner, returns: Returns) -> LearnedReturns:
        log = returns.log
        chosen = {LEARNED: pd.Series(learner.predict(log.context)), THE_LOG: log.action}
        return cls(learner, returns, shares.action_shares(log, chosen))

    def summary(self) -> Summary:
        learner, gain = self.learner, self.learner.gain_
        answer = (
            f"The learned policy gives a mean return of {wording.with_interval(learner.return_)}, "
            f"against the log's {wording.number(learner.logged_)}. "
            + compared({LEARNED: gain})[LEARNED].sentence("the log")
            if gain.diagnostics.reliable
            else "This log cannot say what the learned policy would return."
        )
        change = wording.plus_minus(gain), wording.verdict(gain)
        rows = [
            [LEARNED, wording.plus_minus(learner.return_), *change],
            [THE_LOG, wording.plus_minus(learner.logged_), "", ""],
        ]
        aim = f"{'Higher' if gain.greater_is_better else 'Lower'} is better."
        header, caption = (
            ["Policy", "Mean return", "Change", "Verdict"],
            f"{wording.INTERVALS} {aim}",
        )
        blocks = [
            Table(header, rows, caption, wording.doubtful([gain])),
            shares.share_table(self.shares, self.returns.log.action_name),
        ]
        return self.returns.explained(wording.summarise(answer, {LEARNED: gain}, blocks))

    def to_dict(self) -> dict[str, Any]:
        learner, taken = self.learner, self.shares.to_dict("index")
        return {
            "gain": learner.gain_.to_dict(),
            "policy": learner.return_.to_dict() | {"shares": taken[LEARNED]},
            "logged": learner.logged_.to_dict() | {"shares": taken[THE_LOG]},
        } | self.returns.to_dict()

    def sections(self) -> list[Section]:
        shown = {LEARNED: self.learner.return_, THE_LOG: self.learner.logged_}
        return [*_by_step(shown), self.returns.assumptions()]
