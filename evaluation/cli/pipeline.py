"""The steps that every command on a log takes: check, read, fit, answer, print and report."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Protocol, Self

import typer

from evaluation.cli import options
from evaluation.cli.destinations import check_destinations
from evaluation.cli.options import flag
from evaluation.cli.roles import Roles
from evaluation.cli.running import complain, running
from evaluation.report.blocks import Section, Summary
from evaluation.tables import ReadOptions

if TYPE_CHECKING:
    from evaluation.cli.logs import LoadedLog


class Findings(Protocol):
    """An analysis of a log, which can put itself in words, in data and on a page."""

    def summary(self) -> Summary: ...

    def to_dict(self) -> Mapping[str, Any]: ...

    def sections(self) -> Sequence[Section]: ...


@dataclass(frozen=True, kw_only=True)
class CommandResult:
    """What a command found, in the form that each output needs.

    Attributes:
        summary: What the terminal shows, and the top of the report.
        data: Makes what --json prints, on demand.
        title: The report's heading.
        sections: Makes the body of the report. It may fit more models, so it runs only on demand.
        facts: The report's last section, on the input.
        saved: The file that --save wrote, if any, by what it holds.
    """

    summary: Summary
    data: Callable[[], Mapping[str, Any]]
    title: str
    sections: Callable[[], Sequence[Section]]
    facts: Mapping[str, str]
    saved: Mapping[str, Path] = field(default_factory=dict)

    @classmethod
    def of(cls, findings: Findings, *, title: str, facts: Mapping[str, str]) -> Self:
        return cls(
            summary=findings.summary(),
            data=findings.to_dict,
            title=title,
            sections=findings.sections,
            facts=facts,
        )


@dataclass(kw_only=True)
class Command(ABC):
    """A command that analyses a log.

    A subclass is a dataclass whose fields are the command's flags, and whose docstring is its help.
    """

    path: options.LogPath
    minimize: Annotated[bool, typer.Option("--minimize", help="Lower outcomes are better.")] = False
    report: Annotated[Path | None, flag("FILE.html", "Also write a self-contained report.")] = None
    as_json: options.Json = False
    reading: ReadOptions

    @property
    def is_anytime(self) -> bool:
        """Whether the answer must hold however often the command is run on a growing log."""
        return False

    @abstractmethod
    def check_flags(self) -> None:
        """Raise `ValueError` for flags that are wrong whatever the log holds."""

    @abstractmethod
    def roles(self) -> Roles:
        """The columns to read."""

    @abstractmethod
    def analyse(self, log: "LoadedLog") -> CommandResult:
        """Fit the estimator, and put its answer in words and data."""

    def load(self, roles: Roles, until_reported: ExitStack) -> "LoadedLog":
        """Read the log. What must stay open for as long as it is in use joins `until_reported`."""
        from evaluation.cli import logs

        return logs.load(self.path, self.reading, roles)

    def inputs(self) -> dict[str, Path | None]:
        """The files that the command reads, by what they hold."""
        return {"the log": self.path}

    def outputs(self) -> dict[str, Path | None]:
        """The files that the command writes, by flag."""
        return {"--report": self.report}


def run(command: Command) -> None:
    """Run a command. All that can be refused without the log is refused before it is read."""
    from evaluation.cli import output

    with ExitStack() as until_reported:
        with running(hold=True) as notes:
            command.check_flags()
            roles = command.roles()
            roles.check()
            check_destinations(command.outputs(), command.inputs())
            log = command.load(roles, until_reported)
            result = command.analyse(log)
            if command.is_anytime and not result.summary.is_anytime:
                raise ValueError("This analysis has no --anytime intervals. Run it once, without.")
            data = dict(result.data()) if command.as_json else {}
            for path in result.saved.values():
                data["saved"] = str(path)

        redactor = log.columns.redactor
        is_shown = output.show(
            result.summary, data, notes, as_json=command.as_json, redactor=redactor
        )
        for content, path in result.saved.items():
            complain(str(path), label=content)
        if command.report:
            output.write_report(
                command.report,
                title=result.title,
                summary=result.summary,
                sections=result.sections,
                facts=result.facts,
                notes=notes,
                redactor=redactor,
            )
        if not is_shown:  # an answer that could not be printed has still got its report
            raise typer.Exit(1)
