"""The answers and the pages of `cme evaluate --episode` and `cme learn --episode`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter

from cme import Estimate, ReturnEstimate, SequentialEvaluator, SequentialLearner
from cme.designs.sequential.diagnose import MIN_EFFECTIVE_ROWS, counted
from evaluation import plots
from evaluation.axes import COLOURS, add_legend, styled_axes
from evaluation.plots.confounding import BALANCED
from evaluation.report import basis, headline, sections, shares, wording
from evaluation.report.basis import Premises
from evaluation.report.blocks import Block, Section, Summary, Table
from evaluation.report.disclosure import LoggedValues, common_levels
from evaluation.report.headline import Arm
from evaluation.report.logs import LogColumns
from evaluation.report.one_step_sections import policy_overview
from evaluation.report.page import draw
from evaluation.report.policies import THE_LOG, PolicyFindings
from evaluation.report.verdicts import Comparison

LEARNED = "learned"
FLAT = 0.005  # a share that stays so near 0 or 1 is not worth a plot


class _Curve(NamedTuple):
    title: str
    label: str
    caption: str


_CURVES = {
    "reward": _Curve("The reward at each step", "expected reward", "An ended episode earns 0."),
    "going": _Curve(
        "How long episodes last", "still going", "The share of episodes that reach each step."
    ),
    "effective_sample_size": _Curve(
        "The rows behind each step",
        "effective rows",
        f"{wording.EFFECTIVE_ROWS} Below the dotted line, they are too few.",
    ),
    "imbalance": _Curve(
        "Balance at each step",
        "largest difference, in standard deviations",
        "After weighting: how far the rows behind each step are from the states that it reaches.",
    ),
    "unsupported_share": _Curve(
        "Decisions that the log does not show",
        "unsupported",
        "The share of each step's decisions that the log almost never shows in such a state.",
    ),
}
"""For each column of `ReturnEstimate.steps`."""


@dataclass(frozen=True, kw_only=True)
class EpisodeColumns(LogColumns):
    """A log whose rows are steps. Means and totals are over its episodes. Without a
    `terminal` column, `all_ended` may say whether every episode ended or none did."""

    episode: pd.Series
    step: pd.Series
    terminal: pd.Series | None
    all_ended: bool | None = None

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
            "Endings": str(getattr(self.terminal, "name", "all" if self.all_ended else "none")),
        }


@dataclass(frozen=True)
class Returns:
    """What a return counts, which every answer about episodes states.

    Attributes:
        horizon: The number of steps whose rewards are added up.
        discount: The factor by which each step's reward counts less than the one before.
        memory: The share of a row's residual variance that the previous row explains.
    """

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
            terminal=log.all_ended if log.terminal is None else log.terminal,
            propensity=log.propensity,
            groups=log.groups,
            sample_weight=log.weight,
        )
        return cls(
            log, horizon=estimator.horizon_, discount=estimator.discount, memory=estimator.memory_
        )

    def explained(self, summary: Summary) -> Summary:
        """The summary, with the reward's column named in its note on what a return is."""
        general = counted(self.horizon, self.discount)
        named = counted(self.horizon, self.discount, reward=str(self.log.outcome.name))
        others = [note for note in summary.notes if note != general]
        return replace(summary, notes=[named, *others])

    def withhold_bounds(self, estimate: Estimate) -> None:
        """Keep a return's `bounds` out of all warnings, if they come from rare rewards."""
        if not all(self._extremes_are_common):
            low, high = estimate.bounds
            self.log.redactor.withhold_range(low, high)

    def completed(self, data: dict[str, Any]) -> dict[str, Any]:
        """A command's JSON data, with what a return counts."""
        return self._without_rare_bounds(data) | {
            "rows": len(self.log.outcome),
            "episodes": self.log.episode.nunique(),
            "horizon": self.horizon,
            "discount": self.discount,
            "memory": self.memory,
        }

    def _without_rare_bounds(self, data: Any) -> Any:
        """The data, with None for each of a return's `bounds` that comes from a rare reward.

        A bound adds up the most extreme reward that ends an episode, and the most extreme other.
        """
        if isinstance(data, list):
            return [self._without_rare_bounds(item) for item in data]
        if not isinstance(data, dict):
            return data
        data = {key: self._without_rare_bounds(value) for key, value in data.items()}
        if "bounds" in data and "steps" in data:
            sides = zip(data["bounds"], self._extremes_are_common, strict=True)
            data["bounds"] = [bound if is_common else None for bound, is_common in sides]
        return data

    @cached_property
    def _extremes_are_common(self) -> list[bool]:
        """Whether enough rows have the least rewards, and whether enough have the greatest."""
        reward = self.log.outcome
        ends = np.zeros(len(reward)) if self.log.terminal is None else self.log.terminal
        if self.log.all_ended:
            ends = self.log.step == self.log.step.groupby(self.log.episode).transform("max")
        common = common_levels(reward)
        extremes = reward.groupby(ends, observed=True).agg(["min", "max"])
        return [bool(extremes[side].isin(common).all()) for side in ("min", "max")]

    def basis(self, *more: str) -> Premises:
        """What is checked of a return, and what it takes for granted, ending with `more`."""
        log = self.log
        units = "Episodes" if log.groups is None else f"Episodes of different {log.groups.name}"
        endings = "No episode ends: each was cut off, and went on unseen."
        if log.all_ended:
            endings = "Every episode ends at its last row."
        elif log.terminal is not None:
            endings = (
                f"An episode ends where {log.terminal.name} is true. Any other was cut off, and "
                "went on unseen."
            )
        items = [
            "No hidden confounding: all that drove both the actions and what followed is in the "
            "context, or in the episode's own past.",
            "The same rules hold at every step.",
            f"{endings} Being cut off says nothing that the context does not.",
            f"{units} are independent, and future ones start as the logged ones did.",
        ]
        passed = f"The previous row explains only {self.memory:.1%} of what the state leaves over."
        memory = basis.MEMORY._replace(passed=passed)
        return Premises([basis.OVERLAP, basis.SIZE, basis.BALANCE, memory], [*items, *more])


def plot_steps(
    estimates: Mapping[Any, ReturnEstimate], ax: Axes | None = None, *, column: str = "reward"
) -> Axes:
    """One column of each estimate's `steps`. One that is not reliable is dashed."""
    ax = styled_axes(ax, "step", _CURVES[column].label)
    entries = []
    for (name, estimate), colour in zip(estimates.items(), cycle(COLOURS)):
        reliable = estimate.diagnostics.reliable
        (line,) = ax.plot(estimate.steps[column], ".-" if reliable else ".--", color=colour)
        entries.append((line, name if reliable else f"{name} (not reliable)"))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if column == "effective_sample_size":
        ax.set_yscale("log")
        ax.set_ylim(bottom=min(MIN_EFFECTIVE_ROWS, ax.get_ylim()[0]) / 2)
        ax.axhline(MIN_EFFECTIVE_ROWS, color="grey", linestyle=":")
        ax.yaxis.set_major_formatter("{x:,g}")
        ax.yaxis.set_minor_formatter(NullFormatter())
    elif column == "imbalance":
        ax.axhspan(0, BALANCED, color="grey", alpha=0.1, lw=0)
    elif column != "reward":
        ax.yaxis.set_major_formatter(PercentFormatter(1))
        ax.set_ylim(bottom=0)
    add_legend(ax, entries)
    return ax


def _by_step(estimates: Mapping[str, ReturnEstimate]) -> list[Section]:
    """Plots of the course of an episode, and of overlap. A flat curve is put in words."""

    def figure(column: str) -> Block:
        curve = _CURVES[column]
        return draw(partial(plot_steps, estimates, column=column), curve.caption, title=curve.title)

    def stays_at(level: float, column: str) -> bool:
        return all(np.allclose(e.steps[column], level, atol=FLAT) for e in estimates.values())

    no_endings = "Every episode goes on to the horizon."
    supported = (
        "At every step, almost all decisions take an action that the log shows in such a state."
    )
    course = [figure("reward"), no_endings if stays_at(1, "going") else figure("going")]
    overlap = [
        figure("effective_sample_size"),
        figure("imbalance"),
        supported if stays_at(0, "unsupported_share") else figure("unsupported_share"),
    ]
    return [Section("Step by step", course), Section("Overlap and balance", overlap)]


def _distributions(estimates: Mapping[str, ReturnEstimate]) -> Section:
    """The distribution of the return under each reliable policy. `estimates` has the log's too."""
    title = "The return's distribution"
    curves = {name: e.distribution for name, e in estimates.items() if e.diagnostics.reliable}
    if not curves:
        return Section(title, [])
    caption = (
        "The share of episodes that return at most each value, with a rough 95% band: the lower "
        "the curve, the higher the returns."
    )
    if len(curves) < len(estimates):
        caption += " Policies that are not reliable are left out."
    if estimates[THE_LOG].is_anytime:
        caption += f" {sections.ONE_LOOK}"
    logged = LoggedValues(estimates[THE_LOG].scores)  # each episode's own return, if it was seen
    knots = logged.knots()
    if not len(knots):
        return Section(title, [])
    plot = partial(plots.plot_distributions, curves, label="return", knots={THE_LOG: knots})
    figure = draw(plot, caption, title="The distribution of the return")
    widest = max(np.ptp(curve.quantile(sections.QUANTILES)) for curve in curves.values())
    table = sections.quantile_table(
        curves, "Policy", logged=logged, precision=widest / 30, caption="Quantiles of the return."
    )
    return Section(title, [figure, table])


def evaluation_sections(findings: PolicyFindings) -> list[Section]:
    """The body of the report of `cme evaluate --episode`."""
    baseline = (
        {f"{findings.baseline.name} (baseline)": findings.reference} if findings.baseline else {}
    )
    shown = cast(
        dict[str, ReturnEstimate], findings.leading | baseline | {THE_LOG: findings.logged}
    )
    return [policy_overview(findings), *_by_step(shown), _distributions(shown)]


@dataclass(frozen=True)
class LearnedReturns:
    """The answer of `cme learn --episode`. `shares` holds each action's, learned and logged."""

    learner: SequentialLearner
    returns: Returns
    shares: pd.DataFrame

    @classmethod
    def of(cls, learner: SequentialLearner, returns: Returns) -> LearnedReturns:
        log = returns.log
        returns.withhold_bounds(learner.logged_)
        chosen = {LEARNED: pd.Series(learner.predict(log.context)), THE_LOG: log.action}
        return cls(learner, returns, shares.action_shares(log, chosen))

    def summary(self) -> Summary:
        learner, gain = self.learner, self.learner.gain_
        answer = "This log cannot say what the learned policy would return."
        if gain.diagnostics.reliable:
            answer = (
                "The learned policy gives a mean return of "
                f"{wording.with_interval(learner.return_)}, against the log's "
                f"{wording.number(learner.logged_)}. "
                + wording.judgement(gain, tried=1, baseline="the log")
            )
        header = ["Policy", "Mean return", "Change", "Verdict"]
        rows = [
            [
                LEARNED,
                wording.plus_minus(learner.return_),
                wording.plus_minus(gain),
                wording.verdict(gain),
            ],
            [THE_LOG, wording.plus_minus(learner.logged_), "", ""],
        ]
        caption = f"{wording.INTERVALS} {wording.direction(gain.greater_is_better)}"
        blocks = [
            Table(header, rows, caption, wording.doubtful([gain])),
            shares.share_table(self.shares, self.returns.log.action_name),
        ]
        log = self.returns.log
        figures = headline.key_figures(
            Comparison.alone(gain),
            measure="mean return",
            baseline=Arm("as logged", log.extent.removeprefix("the log's ")),
            target=Arm("under the policy", f"{wording.effective_rows(gain)} effective rows"),
            population=log.population(),
        )
        summary = wording.summarise(
            answer, {LEARNED: gain}, blocks, key_figures=figures, basis=self.returns.basis()
        )
        return self.returns.explained(summary)

    def to_dict(self) -> dict[str, Any]:
        learner, taken = self.learner, self.shares.to_dict("index")
        data = {
            "gain": learner.gain_.to_dict(),
            "policy": learner.return_.to_dict() | {"shares": taken[LEARNED]},
            "logged": learner.logged_.to_dict() | {"shares": taken[THE_LOG]},
        }
        return self.returns.completed(data)

    def sections(self) -> list[Section]:
        shown = {LEARNED: self.learner.return_, THE_LOG: self.learner.logged_}
        return _by_step(shown)
