"""A learned rule, its gain and its cost: the answer of `cme learn`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cme import Estimate, PolicyLearner
from cme.data.columns import label_text
from cme.learning.rules.discrete import TreeRule
from cme.learning.rules.tree import cases_of, time_notes
from evaluation.report import wording
from evaluation.report.blocks import Summary, Table
from evaluation.report.logs import LogColumns

LISTED_ACTIONS = 12  # of a catalogue's; --json has them all


@dataclass(frozen=True)
class RuleFindings:
    """`dialect` is that of the SQL."""

    learner: PolicyLearner
    log: LogColumns
    dialect: str = "standard"

    @property
    def single(self) -> str:
        """The best policy that ignores the context."""
        best = self.learner.best_single_
        if random_shares := self.learner.random_shares_:
            cheap, dear = random_shares
            rest = f", else “{label_text(cheap)}”" * (cheap != self.learner.safe_action_)
            return f"“{label_text(dear)}” for a random {random_shares[dear]:.1%}{rest}"
        if self.learner.actions_ is not None:
            return f"“{label_text(best)}” for everyone"
        doses = ", ".join(map(_short, np.ravel(best)))
        return f"{self.log.action_name} = {doses} for everyone"

    @property
    def given(self) -> dict[Any, float]:
        """The share of each action that anyone gets, the commonest first."""
        shares = self.learner.shares_
        return {} if shares is None else shares[shares > 0].sort_values(ascending=False).to_dict()

    @property
    def is_single(self) -> bool:
        return list(self.given) == [self.learner.best_single_] and not self.learner.random_shares_

    def _rule_in_brief(self) -> str:
        parts = [f"“{label_text(a)}” to {share:.1%}" for a, share in self.given.items()]
        if len(parts) == 1:
            return f"Give “{label_text(next(iter(self.given)))}” to everyone."
        if not parts:
            return f"Give each row its own {self.log.action_name}."
        return f"Give {wording.listed([f'{parts[0]} of rows', *parts[1:]])}."

    def answer(self) -> str:
        learner, gain = self.learner, self.learner.gain_
        text, net = self._rule_in_brief(), ", net of cost," * bool(learner.cost)
        if not gain.diagnostics.reliable:
            return f"{text} This log cannot say what that would earn."
        text += (
            f" Against the log, that changes the mean {self.log.outcome_name}{net} by "
            f"{wording.with_interval(gain)}."
        )
        if learner.cost:
            text += f" It costs {_short(learner.cost_.value)} a row."
        if not self.is_single and learner.gain_over_single_.diagnostics.reliable:
            text += " " + wording.judgement(learner.gain_over_single_, 1, self.single).replace(
                "That is", "It is", 1
            )
        return text

    def _rule(self) -> list[Table]:
        rule = self.learner.rule_
        if len(self.given) < 2:
            return []
        if isinstance(rule, TreeRule):
            rows = [
                [who, label_text(rule.actions[leaf.action]), f"{leaf.share:.1%}"]
                for who, leaf in cases_of(rule.root)
            ]
            caption = " ".join(["The first line that fits decides.", *time_notes(rule.root)])
            return [Table(["Who", "Action", "Share"], rows, caption)]
        rows = [[label_text(a), f"{share:.1%}"] for a, share in self.given.items()]
        caption = f"{rule} For a rule that can be read, pass --tree." * (
            self.learner.action_type_ == "discrete"
        )
        return [Table(["Action", "Share"], rows[:LISTED_ACTIONS], caption)]

    def _gains(self) -> dict[str, Estimate]:
        gains = {"the log": self.learner.gain_, self.single: self.learner.gain_over_single_}
        return dict(list(gains.items())[: 1 if self.is_single else 2])

    def summary(self) -> Summary:
        learner, gains = self.learner, self._gains()
        rows = [
            [name, wording.plus_minus(gain), wording.verdict(gain), wording.effective_rows(gain)]
            for name, gain in gains.items()
        ]
        caption = (
            f"Measured on {len(learner.holdout_):,} rows that took no part in choosing the rule"
            f"{', net of cost' * bool(learner.cost)}. {wording.INTERVALS} "
            f"{'Higher' if learner.greater_is_better else 'Lower'} is better. "
            + wording.EFFECTIVE_ROWS
        )
        header = ["Against", f"Change in mean {self.log.outcome_name}", "Verdict", "Eff. rows"]
        blocks: list[str | Table] = [*self._rule()]
        blocks.append(Table(header, rows, caption, wording.doubtful(gains.values())))
        if learner.cost:
            cost, (low, high) = learner.cost_.value, map(_short, learner.cost_.interval())
            blocks.append(
                f"The cost is {_short(cost)} a row{f' ({low} to {high})' * (low != high)}, or "
                f"{_short(cost * self.log.size)} over {self.log.extent}."
                + (
                    f" The budget is {_short(learner.budget)}."
                    if learner.budget is not None
                    else ""
                )
            )
        if self.is_single and not learner.caution:
            blocks.append("No rule that treats people differently was shown to do better.")
        named = {f"the gain over {name}": gain for name, gain in gains.items()}
        summary = wording.summarise(self.answer(), named, blocks, self.log.randomized)
        return replace(summary, notes=[*summary.notes, *learner.cost_.diagnostics.notes])

    def to_dict(self) -> dict[str, Any]:
        learner, rule = self.learner, self.learner.rule_
        random_shares = learner.random_shares_ and {
            label_text(a): p for a, p in learner.random_shares_.items()
        }
        return {
            "rule": str(rule),
            "sql": learner.to_sql(self.dialect) if isinstance(rule, TreeRule) else None,
            "columns": learner.columns_,
            "shares": {label_text(action): share for action, share in self.given.items()},
            "gain": learner.gain_.to_dict(),
            "gain_over_single": learner.gain_over_single_.to_dict(),
            "best_single": learner.best_single_,
            "random_shares": random_shares,
            "cost": {"value": learner.cost_.value, "interval": learner.cost_.interval()},
            "budget": learner.budget,
            "rows": len(self.log.outcome),
            "held_out_rows": len(learner.holdout_),
            "action_type": learner.action_type_,
        }


def _short(amount: float) -> str:
    return wording.exact(float(f"{amount:.3g}"))
