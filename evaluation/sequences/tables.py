"""The tables in the report of `cme deconfound`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.stats import norm

from cme.results.display import rounded
from evaluation.report.blocks import Block, Bullets, Table
from evaluation.report.text import trust, wording
from evaluation.sequences.findings import SequenceFindings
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
    "delayed_effect": "An action has no later effect that the model lacks",
}
_VERDICTS = {"holds": "not contradicted", "slight": "slightly off", "broken": "BROKEN"}


@dataclass(frozen=True)
class SequenceTables:
    """Puts `findings` into tables. `action` and `outcome` are the names of the log's columns."""

    findings: SequenceFindings
    action: str
    outcome: str

    def returns(self) -> Table:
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
            f"An episode's total {self.outcome} over up to {found.horizon} steps, by a "
            "model of the held-out episodes. The cross-check weighs their real outcomes instead. "
            f"{self._lead()} {wording.INTERVALS}",
            wording.doubtful(found.returns.values()),
        )

    def differences(self) -> Table:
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

    def agents(self) -> Table:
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

    def rewards(self) -> Table:
        """Each action's observational and interventional reward, and its contrast."""
        found, rows = self.findings, []
        errors = found.rewards["stderr"]
        precision = errors[errors > 0].median() if errors.max() > 0 else found.logged.stderr
        for row in found.rewards.itertuples():
            seen = [action_text(row.Index), rounded(row.observational, precision)]
            if np.isnan(row.interventional):
                rows.append([*seen, "unknown", ""])
                continue
            margin = norm.ppf(0.975) * row.stderr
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
        if found.model.diagnostics_.flaws:
            caption += f" {trust.NOT_RELIABLE}, since the model fails a check."
        if errors.isna().any():
            caption += " That is unknown where a stratum, or many contexts, almost never get it."
        return Table(
            [
                self.action,
                "Observational",
                "Interventional",
                f"Against {action_text(found.reference)}",
            ],
            rows,
            caption,
            doubtful=range(len(rows)) if found.model.diagnostics_.flaws else (),
        )

    def strata(self) -> Table:
        """What sets the strata apart, with a column for each."""
        found, strata = self.findings, self.findings.strata
        unit = "steps" if found.model.diagnostics_.switching else "episodes"
        outcomes = (
            "unknown" if np.isnan(mean) else rounded(mean, found.logged.stderr)
            for mean in strata["mean_outcome"]
        )
        rows = [
            [f"Share of {unit}", *(f"{share:.0%}" for share in strata["share"])],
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
            f"In the model, the stratum moves an episode's {self.action} and its {self.outcome}"
        )
        if len(moved) > 1:
            moved = [", ".join(moved[:-1]), moved[-1]]
        caption += f", and also {' and '.join(moved)}." if moved else ", and nothing else."
        return Table(["Stratum", *map(str, strata.index)], rows, caption)

    def assumptions(self) -> list[str | Table | Bullets]:
        """The evidence for the strata, and the test of each assumption."""
        diagnostics = self.findings.model.diagnostics_
        rows = [
            [
                _ASSUMPTIONS[check.name],
                _VERDICTS[check.verdict],
                f"{check.effect:.4f}",
                f"{check.tolerance:.4f}",
                f"{check.pvalue:.2g}",
            ]
            for check in diagnostics.checks
        ]
        caption = (
            "An assumption is slightly off if the departure is significant (p < 0.001), and broken "
            "if it is large too."
        )
        table = Table(["Assumption", "Verdict", "Departure", "Large from", "p"], rows, caption)
        return [str(diagnostics).splitlines()[0] + ".", table] if rows else []

    def rollouts(self) -> Table:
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

    def switches(self) -> list[Block]:
        """The chance of each stratum at the next step; nothing if the strata stay."""
        model, names = self.findings.model, [str(each) for each in self.findings.strata.index]
        if not model.diagnostics_.switching:
            return []
        rows = [
            [f"From {name}", *(f"{chance:.1%}" for chance in chances)]
            for name, chances in zip(names, model.switches_, strict=True)
        ]
        header = ["Stratum", *(f"To {name}" for name in names)]
        return [Table(header, rows, "The chance of each stratum at the next step, as logged.")]

    @property
    def _typical_heading(self) -> str:
        """The heading of a column of typical actions."""
        summary = "Commonest" if self.findings.data.discrete else "Quartiles of"
        return f"{summary} {self.action}"

    def _lead(self) -> str:
        """How the two agents compare."""
        lead = self.findings.return_lead
        if not lead.reliable:
            return "This log cannot say which agent is better."
        if not lead.stderr:
            return "Both agents choose the same actions."
        return (
            "Against the vanilla agent, which ignores the trait, the deconfounding agent is "
            f"{wording.with_interval(lead)}: {lead.verdict}."
        )


def action_text(action: object) -> str:
    """An action as text: a label as it is, and an amount to four digits."""
    return f"{action:.4g}" if isinstance(action, float) else str(action)
