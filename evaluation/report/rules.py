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
        """The best policy that ignores the context, in words."""
        best = self.learner.best_single_
        if random_shares := self.learner.random_shares_:
            cheap, dear = random_shares
            text = f"“{label_text(dear)}” for a random {random_shares[dear]:.1%}"
            if cheap != self.learner.safe_action_:
                text += f", else “{label_text(cheap)}”"
            return text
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
        """Whether the rule is no more than the best single action."""
        return list(self.given) == [self.learner.best_single_] and not self.learner.random_shares_

    def _rule_in_brief(self) -> str:
        parts = [f"“{label_text(a)}” to {share:.1%}" for a, share in self.given.items()]
        if len(parts) == 1:
            return f"Give “{label_text(next(iter(self.given)))}” to everyone."
        if not parts:
            return f"Give each row its own {self.log.action_name}."
        return f"Give {wording.listed([f'{parts[0]} of rows', *parts[1:]])}."

    def answer(self) -> str:
        """The opening sentences: the rule in brief, its gain and its cost."""
        learner = self.learner
        sentences = [self._rule_in_brief()]
        if not learner.gain_.diagnostics.reliable:
            return f"{sentences[0]} This log cannot say what that would earn."
        net = ", net of cost," if learner.cost else ""
        sentences.append(
            f"Against the log, that changes the mean {self.log.outcome_name}{net} by "
            f"{wording.with_interval(learner.gain_)}."
        )
        if learner.cost:
            sentences.append(f"It costs {_short(learner.cost_.value)} a row.")
        if not self.is_single and learner.gain_over_single_.diagnostics.reliable:
            verdict = wording.judgement(learner.gain_over_single_, tried=1, baseline=self.single)
            sentences.append("It" + verdict.removeprefix("That"))
        return " ".join(sentences)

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
        caption = ""
        if self.learner.action_type_ == "discrete":
            caption = f"{rule} For a rule that can be read, pass --tree."
        return [Table(["Action", "Share"], rows[:LISTED_ACTIONS], caption)]

    def _gains(self) -> dict[str, Estimate]:
        """The rule's gains, by what they are measured against."""
        gains = {"the log": self.learner.gain_}
        if not self.is_single:
            gains[self.single] = self.learner.gain_over_single_
        return gains

    def _gain_table(self) -> Table:
        learner, gains = self.learner, self._gains()
        header = ["Against", f"Change in mean {self.log.outcome_name}", "Verdict", "Eff. rows"]
        rows = [
            [name, wording.plus_minus(gain), wording.verdict(gain), wording.effective_rows(gain)]
            for name, gain in gains.items()
        ]
        net = ", net of cost" if learner.cost else ""
        caption = (
            f"Measured on {len(learner.holdout_):,} rows that took no part in choosing the rule"
            f"{net}. {wording.INTERVALS} {wording.direction(learner.greater_is_better)} "
            + wording.EFFECTIVE_ROWS
        )
        return Table(header, rows, caption, wording.doubtful(gains.values()))

    def _cost_in_words(self) -> str:
        cost = self.learner.cost_
        low, high = map(_short, cost.interval())
        text = f"The cost is {_short(cost.value)} a row"
        if low != high:
            text += f" ({low} to {high})"
        text += f", or {_short(cost.value * self.log.size)} over {self.log.extent}."
        if self.learner.budget is not None:
            text += f" The budget is {_short(self.learner.budget)}."
        return text

    def summary(self) -> Summary:
        learner, gains = self.learner, self._gains()
        blocks: list[str | Table] = [*self._rule(), self._gain_table()]
        if learner.cost:
            blocks.append(self._cost_in_words())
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
    """An amount to three significant digits."""
    return wording.exact(float(f"{amount:.3g}"))
