"""The mean return of policies over whole episodes: the answer of `cme evaluate --episode`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cme import Estimate, SequentialEvaluator, SequentialLearner
from cme.designs.sequential.diagnose import counted
from evaluation.report.answers.policies import NOT_TRAINED_ON_LOG, PolicyFindings
from evaluation.report.blocks import Section, Summary
from evaluation.report.logs import LogColumns
from evaluation.report.privacy.disclosure import common_levels
from evaluation.report.text import basis
from evaluation.report.text.basis import Premises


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
    def size_text(self) -> str:
        return f"{self.size:,} episodes" if self.weight is None else super().size_text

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
        cut_off = "went on unseen. Being cut off says nothing that the context does not."
        endings = f"No episode ends: each was cut off, and {cut_off}"
        if log.all_ended:
            endings = "Every episode ends at its last row."
        elif log.terminal is not None:
            endings = (
                f"An episode ends where {log.terminal.name} is true. Any other was cut off, and "
                + cut_off
            )
        items = [
            "No hidden confounding: all that drove both the actions and what followed is in the "
            "context, or in the episode's own past.",
            "The same rules hold at every step.",
            endings,
            f"{units} are independent, and future ones start as the logged ones did.",
        ]
        passed = f"The previous row explains only {self.memory:.1%} of what the state cannot."
        memory = basis.MEMORY._replace(passed=passed)
        return Premises([basis.OVERLAP, basis.SIZE, basis.BALANCE, memory], [*items, *more])


@dataclass(frozen=True)
class ReturnFindings:
    """The findings on some policies, with what their `returns` count."""

    policies: PolicyFindings
    returns: Returns

    def summary(self) -> Summary:
        design = self.returns.basis(NOT_TRAINED_ON_LOG)
        return self.returns.explained(self.policies.summary(design))

    def sections(self) -> list[Section]:
        from evaluation.report.sections.episodes import return_sections

        return return_sections(self.policies)

    def to_dict(self) -> dict[str, Any]:
        return self.returns.completed(self.policies.to_dict())
