"""The findings of `cme deconfound`, in words, tables and figures."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from scipy.stats import norm

from cme.results.display import rounded
from drl.models import STRATA_ONLY
from evaluation.plots import plot_distributions, plot_estimates
from evaluation.report.blocks import Block, Bullets, Figure, Section, Summary, Table
from evaluation.report.page import draw
from evaluation.report.privacy.disclosure import FEWEST_ROWS
from evaluation.report.text import basis, headline, trust, wording
from evaluation.report.text.basis import Check, Premises
from evaluation.report.text.verdicts import Comparison
from evaluation.sequences.describe import typical_episodes
from evaluation.sequences.findings import HELD_OUT, SequenceFindings
from evaluation.sequences.plots import plot_action_rewards, plot_learning_curves, plot_strata
from evaluation.sequences.returns import AGREES
from evaluation.sequences.scoring import AS_GIVEN

_RETURNS = "What each policy returns"
_STRATA = "What sets the strata apart"
_REWARDS = "What each action is worth"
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
_OVERLAP = basis.OVERLAP._replace(codes={"no_overlap", "outside_range"})
_CROSS_CHECK = Check(
    "Cross-check", "The real outcomes, weighted, give like returns.", {"cross_check_differs"}
)
_OF_THE_MODEL = [
    Check(
        "Strata",
        "They account for what links an episode's actions to its outcomes.",
        {"strata_not_identified", "strata_alike", "strata_unclear", "within_sequences"}
        | {"left_over", "first_state", "transitions", "length", "delayed_effect"},
    ),
    Check(
        "Logger",
        "It follows neither its own last action nor the last outcome, to any extent that matters.",
        {"action_carry_over", "reward_feedback"},
    ),
]
_ASSUMED = [
    STRATA_ONLY,
    "Each context column was known before the action.",
    "Episodes are independent, and future ones start as the logged ones did.",
]


@dataclass(frozen=True)
class SequenceReport:
    """Puts `findings` into words. `action` and `outcome` are the names of the log's columns."""

    findings: SequenceFindings
    action: str
    outcome: str

    def opening(self) -> Summary:
        """The answer and how far to trust it: the top of the page."""
        found, gain, episodes = self.findings, self.findings.gain, len(self.findings.data)
        figures = headline.key_figures(
            Comparison(gain, gain.interval(), family_size=1),
            measure=f"total {self.outcome}",
            baseline=headline.Arm("as logged", f"up to {found.horizon} steps"),
            target=headline.Arm("under the agent", "judged on held-out episodes"),
            population=headline.AveragedOver(episodes, f"{episodes:,} such episodes"),
        )
        tested = {check.name for check in found.model.diagnostics_.checks}
        checks = [_OVERLAP, *(each for each in _OF_THE_MODEL if each.codes & tested), _CROSS_CHECK]
        summary = trust.summarise(
            self._answer(), found.returns, [], key_figures=figures, basis=Premises(checks, _ASSUMED)
        )
        assert summary.grounds
        reliable, verdict = self._trust()
        return replace(
            summary,
            reliable=reliable,
            trust=f"{verdict} {STRATA_ONLY}",
            grounds=replace(summary.grounds, verdict=verdict),
            # The table shows each cross-check, so one that simply agrees needs no note.
            notes=[note for note in summary.notes if not note.endswith(AGREES + ".")],
        )

    def summary(self) -> Summary:
        """The opening, and the tables that a terminal shows, each under its heading."""
        blocks: list[str | Table] = []
        for heading, table in self._main_tables().items():
            blocks += [f"{heading}:", table]
        return replace(self.opening(), details=[*blocks, *self.findings.check.lines()])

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
        bars = f"Bars are 95% intervals of the difference from {_named(found.reference)}."
        figures: dict[str, list[Figure]] = {
            _RETURNS: [
                draw(
                    returns,
                    "The dashed line is the logger's. These 95% intervals share much of their "
                    "error, so compare the policies by the table.",
                    rows=3,
                    title="The return of each policy",
                )
            ],
            _REWARDS: [
                draw(
                    rewards,
                    f"Where the two part, the log's averages mislead. {bars}",
                    title=f"The mean {label} under each {self.action}",
                )
            ],
        }
        sections = []
        for heading, table in self._main_tables().items():
            sections.append(Section(heading, [table, *figures.get(heading, [])]))
            if heading == _STRATA:
                sections.append(Section("How the strata switch", self._switches()))
                sections.append(Section("A few episodes over time", self._episodes()))
        return [
            *sections,
            Section("The model's assumptions", self._assumptions()),
            Section("The agents, a step at a time", self._stepwise(), is_folded=True),
            Section(
                "How far rollouts can be trusted",
                [*found.check.lines(), self._rollouts()],
                is_folded=True,
            ),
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

    def _main_tables(self) -> dict[str, Table]:
        """The tables of both the terminal and the page, by heading."""
        tables = {_RETURNS: self._returns(), _REWARDS: self._rewards()}
        if self.findings.model.n_strata_ == 1:
            return tables | {"What the agent does": self._differences()}
        return tables | {_STRATA: self._strata(), "Where the agents differ": self._differences()}

    def _answer(self) -> str:
        """Whether the agent beats the logger, and then what was adjusted for."""
        gain = self.findings.gain
        if not gain.reliable:
            return f"This log cannot say whether the agent would beat the logger. {self._found()}"
        return (
            f"The deconfounding agent changes an episode's total {self.outcome} by "
            f"{wording.with_interval(gain)}. "
            f"{Comparison.alone(gain).sentence('the logger')} {self._found()}"
        )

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

    def _found(self) -> str:
        """The hidden trait, in a sentence."""
        model = self.findings.model
        if model.n_strata_ == 1:
            caveat = " A small log can hide strata." if model.n_strata == "auto" else ""
            return (
                "The model has one stratum, so nothing was adjusted and the agents are the same."
                + caveat
            )
        if model.diagnostics_.flaws:
            return f"The {model.n_strata_} strata that were fitted may not be real."
        course = "changes over" if model.diagnostics_.switching else "stays the same throughout"
        return (
            f"The log reveals a hidden trait with {model.n_strata_} levels, or strata, which "
            f"{course} an episode."
        )

    def _trust(self) -> tuple[Literal["all", "some", "none"], str]:
        """How much of the answer is reliable, and that in words."""
        found = self.findings
        if not found.gain.reliable:
            return "none", trust.DO_NOT_ACT
        doubts = []
        if not found.returns["vanilla"].reliable:
            doubts.append("The vanilla agent's return is not.")
        if found.model.diagnostics_.unclear:
            doubts.append("The number of strata is in doubt.")
        if found.rewards["interventional"].isna().any():
            doubts.append(
                "Some actions are too rare, in a stratum or in many contexts, to be judged."
            )
        if found.check.pvalue <= found.check.level:
            doubts.append("The model's episodes can be told from real ones.")
        verdict = "The agent's gain is reliable, as far as the log can show."
        return "some" if doubts else "all", " ".join([verdict, *doubts])

    def _switches(self) -> list[Block]:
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

    def _episodes(self) -> list[Block]:
        """The posterior over time in a few typical episodes."""
        model = self.findings.model
        given = "the whole episode" if model.diagnostics_.switching else "the episode so far"
        blocks: list[Block] = [
            f"The chance of each stratum at each step, given {given}. So that none is singled "
            f"out, each chart is the mean of {FEWEST_ROWS} episodes that are much alike."
        ]
        for number, episode in enumerate(typical_episodes(model, self.findings.data), 1):
            caption = f"{episode.share:.0%} of the episodes are most like this one."
            plot = partial(plot_strata, episode.posterior)
            blocks.append(draw(plot, caption, rows=5, title=f"Typical episode {number}"))
        return blocks if len(blocks) > 1 else []

    def _stepwise(self) -> list[Block]:
        """The agents' rewards a step, their training, and the distribution of a step's reward."""
        found, label = self.findings, self.outcome
        blocks: list[Block] = [
            self._agents(),
            draw(
                partial(plot_learning_curves, found.agents, label=label),
                "Each agent is paid by its own model, so the heights do not compare.",
                title="The agents' training",
            ),
        ]
        reliable = {name: each.distribution for name, each in found.scores.items() if each.reliable}
        if reliable:
            plot = partial(plot_distributions, reliable, label=label)
            title = f"The distribution of a step's {label}"
            blocks.append(draw(plot, "Under each agent, with a 95% band.", title=title))
        return blocks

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
            f"An episode's total {self.outcome} over up to {found.horizon} steps, by a "
            "model of the held-out episodes. The cross-check weighs their real outcomes instead. "
            f"{self._lead()} {wording.INTERVALS}",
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
            [self.action, "Observational", "Interventional", f"Against {_named(found.reference)}"],
            rows,
            caption,
            doubtful=range(len(rows)) if found.model.diagnostics_.flaws else (),
        )

    def _strata(self) -> Table:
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

    def _assumptions(self) -> list[str | Table | Bullets]:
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
