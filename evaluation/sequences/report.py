"""The findings of `cme deconfound`, in words, tables and figures."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from cme.results.display import rounded
from drl.models import STRATA_ONLY
from evaluation.plots import plot_distributions, plot_estimates
from evaluation.report import wording
from evaluation.report.blocks import Block, Bullets, Section, Summary, Table
from evaluation.report.page import draw
from evaluation.sequences.findings import HELD_OUT, SequenceFindings
from evaluation.sequences.plots import plot_action_rewards, plot_learning_curves
from evaluation.sequences.returns import AGREES
from evaluation.sequences.scoring import AS_GIVEN

_MOVES = {
    "first_state": "how it starts",
    "transitions": "how its context moves",
    "endings": "when it ends",
}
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
    """Puts `findings` into words. `action` and `outcome` are the names of the log's columns."""

    findings: SequenceFindings
    action: str
    outcome: str

    def summary(self) -> Summary:
        """The answer, and the tables that a terminal shows."""
        found = self.findings
        blocks: list[str | Table] = [self._returns(), *self._strata(), self._differences()]
        blocks += [self._rewards(), *found.check.lines()]
        summary = wording.summarise(self._answer(), found.returns, blocks)
        # The table shows each cross-check, so one that simply agrees needs no note.
        summary = replace(summary, notes=[n for n in summary.notes if not n.endswith(AGREES + ".")])
        doubtful = [name for name, each in found.returns.items() if not each.diagnostics.reliable]
        if summary.reliable == "none":
            trust = "NOT RELIABLE: do not act on these numbers. The warnings say why."
            return replace(summary, trust=f"{trust} {STRATA_ONLY}")
        which = f"the returns, except for {wording.listed(doubtful)}" if doubtful else "all returns"
        doubts = []
        if found.model.diagnostics_.unclear:
            doubts.append("The number of strata is in doubt.")
        if found.rewards["interventional"].isna().any():
            doubts.append(
                "Some actions are too rare, in a stratum or in many contexts, to be judged."
            )
        if found.check.pvalue <= found.check.level:
            doubts.append("The model's episodes can be told from real ones.")
        trust = " ".join([f"Reliable as to overlap: {which}.", *doubts, STRATA_ONLY])
        return replace(summary, trust=trust, reliable="some" if doubts else summary.reliable)

    def sections(self) -> list[Section]:
        """The figures and tables that only the HTML page shows."""
        found, label = self.findings, self.outcome
        rewards = partial(plot_action_rewards, found.rewards, action=self.action, label=label)
        returns = partial(
            plot_estimates,
            found.returns,
            reference=found.returns["logger"].value,
            label=f"total {label} of an episode",
        )
        agents: list[Block] = [
            draw(returns, "Returns with 95% intervals. The dashed line is the logger's.", 3),
            self._agents(),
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
            "Episodes": f"{len(data):,}, of which {HELD_OUT:.0%} were held out to judge the agents",
            "Rows": f"{data.lengths.sum():,}",
            "Context": ", ".join(data.columns or ()),
            "Action": self.action,
            "Outcome": self.outcome,
            "Seed": str(seed),
        }

    @property
    def _typical_heading(self) -> str:
        """The heading of a column of typical actions."""
        summary = "Commonest" if self.findings.data.discrete else "Quartiles of"
        return f"{summary} {self.action}"

    def _answer(self) -> str:
        """The opening lines: the strata found, and whether the agent beats the logger."""
        found, diagnostics = self.findings, self.findings.model.diagnostics_
        opening = f"The episodes reveal {diagnostics.n_strata} hidden strata."
        if diagnostics.n_strata == 1:
            opening = (
                "The model has one stratum, so nothing was adjusted and the agents are the same."
            )
            if found.model.n_strata == "auto":
                opening += " A small log can hide strata."
        elif diagnostics.flaws:
            opening = f"The {diagnostics.n_strata} strata that were fitted may not be real."
        if not found.gain.diagnostics.reliable:
            return f"{opening} This log cannot say whether the agent would beat the logger."
        answer = (
            f"{opening} On held-out episodes, the deconfounding agent changes an episode's total "
            f"{self.outcome} by {wording.with_interval(found.gain)}. "
            + wording.judgement(found.gain, 1, "the logger")
        )
        lead = found.return_lead
        if diagnostics.n_strata == 1:
            return answer
        if not lead.diagnostics.reliable:
            return f"{answer} This log cannot say which agent is better."
        if not lead.stderr:
            return f"{answer} Both agents choose the same actions."
        return (
            f"{answer} Against the vanilla agent, which ignores the strata, it is "
            f"{wording.with_interval(lead)}: {lead.verdict}."
        )

    def _returns(self) -> Table:
        """Each policy's return, its gain over the logger, and its cross-check."""
        found, logger = self.findings, self.findings.returns["logger"]
        rows = [
            [
                name,
                wording.plus_minus(estimate),
                "" if estimate is logger else wording.plus_minus(estimate - logger),
                wording.plus_minus(estimate.cross_check) if estimate.cross_check else "",
            ]
            for name, estimate in found.returns.items()
        ]
        return Table(
            ["Policy", "Return", "Against the logger", "Cross-check"],
            rows,
            f"An episode's total {self.outcome} over up to {found.return_horizon} steps, by a "
            "model of the held-out episodes. The cross-check weighs their real outcomes instead. "
            + wording.INTERVALS,
            wording.doubtful(found.returns.values()),
        )

    def _differences(self) -> Table:
        """Where the two agents differ; or what the one agent does, if there is one stratum."""
        table = self.findings.differences
        if self.findings.model.n_strata_ == 1:
            row = table.iloc[0]
            header = ["Policy", self._typical_heading]
            return Table(header, [["agent", row["deconfounding"]], ["logger", row["logger"]]])
        rows = [
            [
                str(r.Index),
                f"{r.share:.0%}",
                f"{r.differ:.0%}",
                r.deconfounding,
                r.vanilla,
                r.logger,
            ]
            for r in table.itertuples()
        ]
        return Table(
            ["Where", "Steps", "Differ", "Deconfounding", "Vanilla", "Logger"],
            rows,
            f"{self._typical_heading} on the held-out steps, and how often the two agents differ "
            "there.",
        )

    def _agents(self) -> Table:
        """Each agent's mean reward a step: adjusted, unadjusted, and by its own model."""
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
            ["Agent", "Score", "Unadjusted", "Own model", self._typical_heading],
            [*rows, ["the log", wording.plus_minus(found.logged), "", "", ""]],
            f"Mean {self.outcome} of a step that is played, in the first {found.horizon}. Scores "
            "weigh the held-out episodes' real outcomes; unadjusted ones ignore the strata. "
            f"{AS_GIVEN} {wording.INTERVALS}",
            wording.doubtful(found.scores.values()),
        )

    def _rewards(self) -> Table:
        """Each action's observational and interventional reward, and its contrast."""
        found, rows = self.findings, []
        errors = found.rewards["stderr"]
        precision = errors[errors > 0].median() if errors.max() > 0 else found.logged.stderr
        for row in found.rewards.itertuples():
            seen = [_named(row.Index), rounded(row.observational, precision)]
            if np.isnan(row.interventional):
                rows.append([*seen, "unknown", ""])
                continue
            margin = 1.96 * row.stderr
            gain = wording.signed(rounded(row.contrast, precision))
            rows.append(
                [
                    *seen,
                    rounded(row.interventional, precision),
                    f"{gain} ± {rounded(margin, precision)}" if row.stderr else "",
                ]
            )
        caption = (
            f"Mean {self.outcome} of one step, over the logged contexts: as the log shows it, and "
            "if everyone got that action. What it does to later steps is not counted."
        )
        if errors.isna().any():
            caption += " That is unknown where a stratum, or many contexts, almost never get it."
        return Table(
            [self.action, "Observational", "Interventional", f"Against {_named(found.reference)}"],
            rows,
            caption,
        )

    def _strata(self) -> list[Table]:
        """What sets the strata apart, with a column for each; no table if there is one."""
        found, strata = self.findings, self.findings.strata
        if len(strata) == 1:
            return []
        outcomes = (
            "unknown" if np.isnan(mean) else rounded(mean, found.logged.stderr)
            for mean in strata["mean_outcome"]
        )
        rows = [
            ["Share of episodes", *(f"{share:.0%}" for share in strata["share"])],
            [f"Mean {self.outcome} a step", *outcomes],
            [self._typical_heading, *strata["typical_action"]],
        ]
        if np.ptp(found.data.lengths):
            rows.append(["Mean steps", *(f"{length:.1f}" for length in strata["mean_length"])])
        if found.data.ends:
            rows.append(["Ended", *(f"{share:.0%}" for share in strata["ended"])])
        for trait, means in found.traits.iterrows():
            rows.append([str(trait), *(rounded(mean, np.ptp(means)) for mean in means)])
        moved = [_MOVES[part] for part in found.model.diagnostics_.moves]
        caption = (
            f"In the model, an episode's stratum moves its {self.action} and its {self.outcome}"
        )
        if len(moved) > 1:
            moved = [", ".join(moved[:-1]), moved[-1]]
        caption += f", and also {' and '.join(moved)}." if moved else ", and nothing else."
        return [Table(["Stratum", *map(str, strata.index)], rows, caption)]

    def _assumptions(self) -> list[str | Table | Bullets]:
        """The evidence for the strata, and the test of each assumption."""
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
        """The adjusted p-values of the MMD tests, by horizon."""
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
    """An action as text: a label as it is, and an amount to four digits."""
    return f"{action:.4g}" if isinstance(action, float) else str(action)
