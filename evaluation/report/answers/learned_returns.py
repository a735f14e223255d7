"""A policy that looks a whole episode ahead: the answer of `cme learn --episode`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pandas as pd

from cme import SequentialLearner
from evaluation.report.answers.episodes import Returns
from evaluation.report.blocks import Section, Summary, Table
from evaluation.report.parts import shares
from evaluation.report.text import headline, trust, wording
from evaluation.report.text.headline import Arm
from evaluation.report.text.verdicts import Comparison
from evaluation.report.text.wording import THE_LOG

LEARNED = "learned"


@dataclass(frozen=True)
class LearnedReturns:
    """`shares` holds each action's share of the steps, under the learned policy and as logged."""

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
        if gain.reliable:
            answer = (
                "The learned policy gives a mean return of "
                f"{wording.with_interval(learner.return_)}, against the log's "
                f"{wording.number(learner.logged_)}. " + Comparison.alone(gain).sentence("the log")
            )
        header = ["Policy", "Mean return", "Change", "Verdict"]
        rows = [
            [
                LEARNED,
                wording.plus_minus(learner.return_),
                wording.plus_minus(gain),
                str(gain.verdict),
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
            baseline=log.as_logged,
            target=Arm("under the policy", f"{wording.effective_rows(gain)} effective rows"),
            population=log.population(),
        )
        summary = trust.summarise(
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
        from evaluation.report.sections.episodes import step_sections

        return step_sections({LEARNED: self.learner.return_, THE_LOG: self.learner.logged_})
