"""A learned rule, its gain and its cost: the answer of `cme learn`."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cme import Estimate, PolicyLearner
from cme.data.columns import find_labels, label_text
from cme.learning.guardrails import checked_guardrails
from cme.learning.rules.discrete import TreeRule
from cme.learning.rules.doses import DoseRule
from cme.learning.rules.tree import cases_of, time_notes
from evaluation.report.blocks import KeyFigure, Section, Summary, Table
from evaluation.report.logs import LogColumns
from evaluation.report.parts.shares import dose_spread_table
from evaluation.report.privacy.disclosure import common_levels
from evaluation.report.text import basis, headline, trust, wording
from evaluation.report.text.headline import Arm
from evaluation.report.text.units import AMOUNT, OutcomeUnits
from evaluation.report.text.verdicts import Comparison

LISTED_ACTIONS = 12  # of a catalogue's; --json has them all
DOSED_ROWS = 20_000  # enough for the quantiles of a rule's doses
LOGGER = "the log"
GUARDRAILS = basis.Check(
    "Guardrails", "The held-out rows do not show the rule to break one.", {"guardrail_broken"}
)


@dataclass(frozen=True)
class RuleFindings:
    """`dialect` is that of the SQL."""

    learner: PolicyLearner
    log: LogColumns
    dialect: str = "standard"

    def _named(self, action: Any) -> str:
        if self.learner.action_type_ == "continuous":
            return f"{self.log.action_name} = {', '.join(map(_short, np.ravel(action)))}"
        return f"“{label_text(action)}”"

    @property
    def safe(self) -> str:
        """The safe action, in words."""
        return self._named(self.learner.safe_action_)

    @property
    def has_baseline(self) -> bool:
        """Whether the rule can be compared with its safe action: enough rows took that."""
        learner = self.learner
        if learner.gain_over_safe_ is None or learner.action_type_ != "discrete":
            return learner.gain_over_safe_ is not None
        common = common_levels(self.log.action[self.log.informative]).to_numpy(object)
        return bool(find_labels([learner.safe_action_], common)[0] >= 0)

    @property
    def has_costs(self) -> bool:
        return self.learner.policy_.costs.any

    @property
    def scale(self) -> OutcomeUnits:
        """How the gains are written. Net of a cost, they are no change in a rate."""
        return AMOUNT if self.has_costs else self.log.scale

    @property
    def measure(self) -> str:
        return self.scale.measure(self.log.outcome_name)

    @property
    def single(self) -> str:
        """The best policy that ignores the context, in words."""
        if not (random_shares := self.learner.random_shares_):
            return f"{self._named(self.learner.best_single_)} for everyone"
        first, *others = random_shares
        parts = [f"{self._named(a)} for a random {random_shares[a]:.1%}" for a in others]
        if first != self.learner.safe_action_:
            parts.append(f"else {self._named(first)}")
        return ", ".join(parts)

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
        parts = [f"{self._named(a)} to {share:.1%}" for a, share in self.given.items()]
        if len(parts) == 1:
            return f"Give {self._named(next(iter(self.given)))} to everyone."
        if not parts:
            return f"Give each row its own {self.log.action_name}."
        if self.learner.action_type_ == "continuous":  # "dose = 5 to 40%" would read as a range
            parts = [f"{self._named(a)} ({share:.1%} of rows)" for a, share in self.given.items()]
            return f"Give {wording.listed(parts)}."
        return f"Give {wording.listed([f'{parts[0]} of rows', *parts[1:]])}."

    @cached_property
    def gains(self) -> dict[str, Estimate]:
        """The rule's gains, by what they are measured against. Doing nothing comes first, unless
        that is the rule itself."""
        learner, gains = self.learner, {}
        if self.has_baseline and list(self.given) != [learner.safe_action_]:
            assert learner.gain_over_safe_ is not None
            gains[f"{self.safe} for everyone"] = learner.gain_over_safe_
        gains[LOGGER] = learner.gain_
        if not self.is_single:
            gains.setdefault(self.single, learner.gain_over_single_)
        return {name: self.log.as_shown(gain) for name, gain in gains.items()}

    @property
    def _leading(self) -> str:
        """What the answer opens with: the first of the `gains` that is reliable, if any is."""
        reliable = (name for name, gain in self.gains.items() if gain.reliable)
        return next(reliable, LOGGER)

    def answer(self) -> str:
        """The opening sentences: the rule in brief, its gain and its cost."""
        sentences, gain = [self._rule_in_brief()], self.gains[self._leading]
        if "guardrail_broken" in gain.diagnostics.codes:
            return f"{sentences[0]} That breaks a guardrail on the held-out rows."
        if not gain.reliable:
            return f"{sentences[0]} This log cannot say what that would earn."
        net = ", net of cost," if self.has_costs else ""
        sentences.append(
            f"Against {self._leading}, that changes the {self.measure}{net} by "
            f"{wording.with_interval(gain, unit=self.scale.change)}."
        )
        if self.has_costs:
            sentences.append(f"It costs {_short(self.learner.cost_.value)} a row.")
        if not self.is_single and self.gains[self.single].reliable:
            over_single = Comparison.alone(self.gains[self.single])
            sentences.append(over_single.sentence(self.single, subject="It"))
        return " ".join(sentences)

    def _key_figures(self) -> list[KeyFigure]:
        gain, held_out = self.gains[self._leading], len(self.learner.holdout_)
        rows = f"judged on {held_out:,} held-out {self.log.row_noun}"
        net = ", net of the extra cost" if self.has_costs else ""
        return headline.key_figures(
            Comparison.alone(gain),
            measure=self.measure,
            baseline=Arm(f"{'in' if self._leading == LOGGER else 'with'} {self._leading}", rows),
            target=Arm(f"with the rule{net}", rows),
            population=self.log.population(),
            scale=self.scale,
        )

    def _dose_table(self) -> Table:
        """The spread of the doses that the rule gives the log's rows, beside those they got."""
        log = self.log
        rows = np.random.default_rng(0).permutation(len(log.outcome))[:DOSED_ROWS]
        with warnings.catch_warnings(action="ignore"):  # the fit has spoken of these rows
            doses = self.learner.predict(log.context.iloc[rows])
        table = dose_spread_table(log, pd.DataFrame(doses), rows=rows)
        advice = "cme apply gives each row's own. For a rule that can be read, pass --tree."
        return replace(table, caption=f"{table.caption} {advice}")

    def _rule(self) -> list[Table]:
        rule = self.learner.rule_
        if isinstance(rule, DoseRule) and not self.given and self.log.context is not None:
            return [self._dose_table()]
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
        if self.learner.safe_action_ is not None:
            caption = f"{rule} For a rule that can be read, pass --tree."
        return [Table(["Action", "Share"], rows[:LISTED_ACTIONS], caption)]

    def _gain_table(self) -> Table:
        learner, gains = self.learner, self.gains
        header = ["Against", f"Change in {self.measure}", "Verdict", "Eff. rows"]
        rows = [
            [
                name,
                wording.plus_minus(gain, unit=self.scale.change),
                str(gain.verdict),
                wording.effective_rows(gain),
            ]
            for name, gain in gains.items()
        ]
        net = ", net of cost" if self.has_costs else ""
        caption = (
            f"Measured on {len(learner.holdout_):,} {self.log.row_noun} that took no part in "
            f"choosing the rule{net}. {wording.INTERVALS} "
            f"{wording.direction(learner.greater_is_better)} {wording.EFFECTIVE_ROWS}"
        )
        return Table(header, rows, caption, wording.doubtful(gains.values()))

    def _guardrail_table(self) -> list[Table]:
        guardrails = checked_guardrails(self.learner.guardrails)
        means = [self.log.as_shown(self.learner.guardrails_[each.column]) for each in guardrails]
        rows = [
            [str(each.column), each.words, wording.plus_minus(mean), each.verdict(mean)]
            for each, mean in zip(guardrails, means, strict=True)
        ]
        caption = (
            "The rule aims just inside each bound, so the held-out rows can seldom show more than "
            "that it is not broken."
        )
        header = ["Guardrail", "Bound", "Mean with the rule", "Verdict"]
        return [Table(header, rows, caption, wording.doubtful(means))] if rows else []

    def _cost_in_words(self) -> str:
        cost = self.learner.cost_
        low, high = map(_short, cost.interval())
        text = f"The cost is {_short(cost.value)} a row"
        if low != high:
            text += f" ({low} to {high})"
        text += f", or {_short(cost.value * self.log.size)} over {self.log.population().name}."
        if self.learner.budget is not None:
            text += f" The budget is {_short(self.learner.budget)}."
        return text

    def summary(self) -> Summary:
        learner = self.learner
        blocks: list[str | Table] = [*self._rule(), self._gain_table(), *self._guardrail_table()]
        if self.has_costs:
            blocks.append(self._cost_in_words())
        if self.is_single and not learner.caution:
            blocks.append("No rule that treats people differently was shown to do better.")
        named = {f"the gain over {name}": gain for name, gain in self.gains.items()}
        named |= {f"the mean {k}": self.log.as_shown(v) for k, v in learner.guardrails_.items()}
        checks = [basis.OUTLIERS, *([GUARDRAILS] if learner.guardrails_ else [])]
        summary = trust.summarise(
            self.answer(),
            named,
            blocks,
            randomized=self.log.randomized,
            key_figures=self._key_figures(),
            json_answer=replace(self, log=self.log.in_own_units()).answer(),
            basis=basis.adjusted(self.log, checks=checks),
        )
        return replace(summary, notes=[*summary.notes, *learner.cost_.diagnostics.notes])

    def sections(self) -> list[Section]:
        from evaluation.report.sections.rules import rule_sections

        return rule_sections(self)

    def _data(self, estimate: Estimate | None) -> dict[str, Any] | None:
        if estimate is None:
            return None
        shown = self.log.as_shown(estimate)
        if shown.baseline is None:
            return shown.to_dict()
        return shown.to_dict() | headline.change_data(
            Comparison.alone(shown), self.log.population()
        )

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
            "gain": self._data(learner.gain_),
            "gain_over_single": self._data(learner.gain_over_single_),
            "gain_over_safe": self._data(learner.gain_over_safe_ if self.has_baseline else None),
            "safe_action": learner.safe_action_ if self.has_baseline else None,
            "guardrails": {str(k): self._data(mean) for k, mean in learner.guardrails_.items()},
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
