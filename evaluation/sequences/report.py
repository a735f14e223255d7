"""The findings of `cme deconfound`, in words and figures, with their `tables`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from drl.models import STRATA_ONLY
from evaluation.plots import plot_distributions, plot_estimates
from evaluation.report.blocks import Block, Figure, Section, Summary, Table
from evaluation.report.page import draw
from evaluation.report.privacy.disclosure import FEWEST_ROWS
from evaluation.report.text import basis, headline, trust, wording
from evaluation.report.text.basis import Check, Premises
from evaluation.report.text.verdicts import Comparison
from evaluation.sequences.describe import typical_episodes
from evaluation.sequences.findings import HELD_OUT, SequenceFindings
from evaluation.sequences.plots import plot_action_rewards, plot_learning_curves, plot_strata
from evaluation.sequences.returns import AGREES
from evaluation.sequences.tables import SequenceTables, action_text

_RETURNS = "What each policy returns"
_STRATA = "What sets the strata apart"
_REWARDS = "What each action is worth"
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
        bars = f"Bars are 95% intervals of the difference from {action_text(found.reference)}."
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
                sections.append(Section("How the strata switch", self._tables.switches()))
                sections.append(Section("A few episodes over time", self._episodes()))
        return [
            *sections,
            Section("The model's assumptions", self._tables.assumptions()),
            Section("The agents, a step at a time", self._stepwise(), is_folded=True),
            Section(
                "How far rollouts can be trusted",
                [*found.check.lines(), self._tables.rollouts()],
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
    def _tables(self) -> SequenceTables:
        return SequenceTables(self.findings, action=self.action, outcome=self.outcome)

    def _main_tables(self) -> dict[str, Table]:
        """The tables of both the terminal and the page, by heading."""
        tables = {_RETURNS: self._tables.returns(), _REWARDS: self._tables.rewards()}
        if self.findings.model.n_strata_ == 1:
            return tables | {"What the agent does": self._tables.differences()}
        return tables | {
            _STRATA: self._tables.strata(),
            "Where the agents differ": self._tables.differences(),
        }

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
            self._tables.agents(),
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
