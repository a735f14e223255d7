"""The findings of `cme deconfound`, in words, tables and figures."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from cme.results.display import rounded
from drl.models import Contrast
from evaluation.plots import plot_distributions, plot_estimates
from evaluation.report import wording
from evaluation.report.blocks import Bullets, Section, Summary, Table
from evaluation.report.page import draw
from evaluation.sequences.findings import HELD_OUT, SequenceFindings
from evaluation.sequences.plots import plot_action_rewards, plot_learning_curves
from evaluation.sequences.scoring import AS_GIVEN

_SCOPE = (
    "Strata stand only for what is fixed over an episode and shows in its repeated actions. "
    f"Other hidden confounding is not checked. {AS_GIVEN}"
)
_ASSUMPTIONS = {
    "action_carry_over": "An action does not follow from the one before",
    "reward_feedback": "An action does not follow from the last outcome",
    "within_sequences": "The strata account for what differs between episodes",
    "first_state": "Strata start from the same contexts",
    "transitions": "Strata's contexts move alike",
    "length": "Strata's episodes last alike",
    "unmarked_endings": "Episodes stop for no reason that the log shows",
    "left_over": "No confounding is left within a stratum",
}


@dataclass(frozen=True)
class SequenceReport:
    """`action` and `outcome` are the names of the log's columns."""

    findings: SequenceFindings
    action: str
    outcome: str

    def summary(self) -> Summary:
        """The answer, and the tables that a terminal shows."""
        found, diagnostics = self.findings, self.findings.model.diagnostics_
        blocks: list[str | Table] = [self._agents(), self._rewards(), self._strata()]
        summary = wording.summarise(self._answer(), found.scores, [*blocks, *found.check.lines()])
        summary = replace(summary, warnings=[w for w in summary.warnings if AS_GIVEN not in w])
        if summary.reliable == "none":
            return summary
        which = "both scores" if summary.reliable == "all" else "one score only"
        overlap = f"Reliable as to overlap: {which}"
        if diagnostics.warnings:
            trust = f"{overlap}. But the strata are in doubt: see the warnings. {_SCOPE}"
            return replace(summary, trust=trust, reliable="some")
        if found.rewards["interventional"].isna().any():
            gap = "But some actions are too rare, in a stratum or in many contexts, to be judged."
            return replace(summary, trust=f"{overlap}. {gap} {_SCOPE}", reliable="some")
        if found.check.trusted_horizon < found.horizon - 1:
            reach = "The rollouts go further than the check of them vouches for."
            return replace(summary, trust=f"{overlap}. {reach} {_SCOPE}", reliable="some")
        return replace(summary, trust=f"{overlap}. {_SCOPE}")

    def sections(self) -> list[Section]:
        """The rest of the page."""
        found, label = self.findings, self.outcome
        rewards = partial(plot_action_rewards, found.rewards, action=self.action, label=label)
        scores = partial(
            plot_estimates, found.scores, reference=found.logged.value, label=f"mean {label} a step"
        )
        agents = [
            draw(scores, "Scores with 95% intervals. The dashed line is the log's own mean.", 3),
            draw(
                partial(plot_learning_curves, found.agents, label=label),
                "Training. Each agent is paid by its own model, so the heights do not compare.",
            ),
        ]
        reliable = {n: s.distribution for n, s in found.scores.items() if s.diagnostics.reliable}
        if reliable:
            plot = partial(plot_distributions, reliable, label=label)
            agents.append(draw(plot, f"The distribution of a step's {label} under each agent."))
        bars = f"Bars are 95% intervals of the difference from {_named(found.reference)}."
        return [
            Section(
                "Seeing and doing",
                [draw(rewards, f"Where the two part, the log's averages mislead. {bars}")],
            ),
            Section("The agents", agents),
            Section("The model's assumptions", self._assumptions()),
            Section("How far rollouts can be trusted", [self._rollouts()]),
        ]

    def facts(self, path: Path, seed: int) -> dict[str, str]:
        """What a reader needs to know about the input."""
        data = self.findings.data
        return {
            "Log": path.name,
            "Episodes": f"{len(data):,}, of which {HELD_OUT:.0%} were held out for the scores",
            "Rows": f"{data.lengths.sum():,}",
            "Context": ", ".join(data.columns or ()),
            "Action": self.action,
            "Outcome": self.outcome,
            "Seed": str(seed),
        }

    @property
    def _typical(self) -> str:
        return (
            f"Commonest {self.action}"
            if self.findings.data.discrete
            else f"Quartiles of {self.action}"
        )

    def _answer(self) -> str:
        found, diagnostics = self.findings, self.findings.model.diagnostics_
        if diagnostics.n_strata == 1:
            one = "The model has one stratum, so nothing was adjusted and the agents are the same."
            return f"{one} A small log can hide strata." if found.model.n_strata == "auto" else one
        opening = f"The repeated actions reveal {diagnostics.n_strata} hidden strata."
        if diagnostics.warnings:
            opening = f"The {diagnostics.n_strata} strata that were fitted may not be real."
        if not found.lead.diagnostics.reliable:
            return f"{opening} This log cannot say which agent is better."
        if not found.lead.stderr:
            return f"{opening} Both agents choose the same actions."
        return (
            f"{opening} Adjusting for them changes an agent's mean {self.outcome} a step by "
            f"{wording.with_interval(found.lead)}. "
            + wording.judgement(found.lead, 1, "the vanilla agent")
        )

    def _agents(self) -> Table:
        found = self.findings
        rows = [
            [
                name,
                wording.plus_minus(score),
                wording.number(found.unadjusted[name]),
                rounded(found.imagined[name], score.stderr),
                found.choices[name],
            ]
            for name, score in found.scores.items()
        ]
        return Table(
            ["Agent", "Score", "Unadjusted", "Own model", self._typical],
            [*rows, ["the log", wording.plus_minus(found.logged), "", "", ""]],
            f"Mean {self.outcome} a step over {found.horizon} steps. Scores weigh the held-out "
            f"episodes' real outcomes; unadjusted ones ignore the strata. {wording.INTERVALS}",
            wording.doubtful(found.scores.values()),
        )

    def _rewards(self) -> Table:
        found, rows = self.findings, []
        errors = found.rewards["stderr"]
        precision = errors[errors > 0].median() if errors.max() > 0 else found.logged.stderr
        for row in found.rewards.itertuples():
            seen = [_named(row.Index), rounded(row.observational, precision)]
            if np.isnan(row.interventional):
                rows.append([*seen, "unknown", ""])
                continue
            reach = Contrast(row.contrast, row.stderr).interval()[1] - row.contrast
            gain = f"{'+' if row.contrast > 0 else ''}{rounded(row.contrast, precision)}"
            rows.append(
                [
                    *seen,
                    rounded(row.interventional, precision),
                    f"{gain} ± {rounded(reach, precision)}" if row.stderr else "",
                ]
            )
        caption = (
            f"Mean {self.outcome} of one step, over the logged contexts: as the log shows it, and "
            "if everyone got that action."
        )
        if errors.isna().any():
            caption += " That is unknown where a stratum, or many contexts, almost never get it."
        return Table(
            [self.action, "Observational", "Interventional", f"Against {_named(found.reference)}"],
            rows,
            caption,
        )

    def _strata(self) -> Table:
        precision = self.findings.logged.stderr
        rows = [
            [
                str(r.Index),
                f"{r.share:.0%}",
                "unknown" if np.isnan(r.mean_outcome) else rounded(r.mean_outcome, precision),
                r.typical_action,
            ]
            for r in self.findings.strata.itertuples()
        ]
        return Table(["Stratum", "Share", f"Mean {self.outcome}", self._typical], rows)

    def _assumptions(self) -> list[str | Table | Bullets]:
        diagnostics = self.findings.model.diagnostics_
        rows = [
            [
                _ASSUMPTIONS[check.name],
                "not contradicted" if check.passed else "BROKEN",
                f"{check.effect:.4f}",
                f"{check.tolerance:.4f}",
                f"{check.pvalue:.2g}",
            ]
            for check in diagnostics.checks
        ]
        caption = "An assumption counts as broken if the departure is both significant and large."
        table = Table(["Assumption", "Verdict", "Departure", "Large from", "p"], rows, caption)
        return [str(diagnostics).splitlines()[0] + ".", table] if rows else []

    def _rollouts(self) -> Table:
        check = self.findings.check
        pvalues = check.table.pivot(index="horizon", columns="part", values="adjusted")
        rows = [[str(h), *(f"p = {p:.2g}" for p in row)] for h, row in pvalues.iterrows()]
        return Table(
            ["Steps ahead", *(part.capitalize() for part in pvalues.columns)],
            rows,
            "MMD tests of the model's imagined episodes against held-out ones, adjusted for their "
            "number. A small p says that they differ.",
        )


def _named(action: object) -> str:
    return f"{action:.4g}" if isinstance(action, float) else str(action)
