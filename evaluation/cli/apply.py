"""`cme apply`: a table with each row's action, by a stored policy."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evaluation.cli import options
from evaluation.cli.destinations import check_target, is_agent_file
from evaluation.cli.options import flag
from evaluation.cli.running import progress, running
from evaluation.tables import ReadOptions

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

    from evaluation.cli.deciding import Decided
    from evaluation.report.blocks import Summary

LISTED_ACTIONS = 12  # in the terminal; --json has them all
COLUMN = "recommended"
OPTIONAL_COLUMNS = {"supported", "best_offer", "expected_gain", "rank"}


def apply(
    policy: Annotated[
        Path, typer.Argument(metavar="FILE", help="What cme learn or deconfound saved.")
    ],
    table: Annotated[
        Path, typer.Argument(metavar="TABLE", help="Rows with the log's context columns.")
    ],
    *,
    out: Annotated[Path, flag("FILE", "The .csv or .parquet file to write, with the actions.")],
    column: Annotated[str, flag("NAME", "The new column, if not 'recommended'.")] = COLUMN,
    supported: Annotated[
        bool, typer.Option("--supported", help="Add a column: does the log support this row?")
    ] = False,
    scores: Annotated[
        bool,
        typer.Option("--scores", help="Add each row's offer, its expected gain, and its rank."),
    ] = False,
    allowed: options.Allowed = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Let --out replace any table, and not only its own.")
    ] = False,
    as_json: options.Json = False,
    reading: ReadOptions,
) -> None:
    """Give each row of a table its action, by a stored policy or agent."""
    import pyarrow as pa

    from cme.files import replacing
    from evaluation.cli import output
    from evaluation.cli.deciding import Decider
    from evaluation.tables.write import TableWriter

    with running() as notes:
        _check_flags(policy, table, out, column)
        tally = Tally()
        if is_agent_file(policy):
            if scores or allowed is not None:
                raise ValueError("--scores and --allowed need a rule that cme learn saved.")
            blocks = _by_agent(policy, table, reading, tally)
        else:
            decider = Decider.load(policy, table, reading, allowed=allowed)
            tally.are_labels = decider.policy.actions is not None
            if scores:  # a rank depends on all the rows
                ranks = _ranks(decider.blocks(with_offers=True))
            blocks = decider.blocks(with_offers=scores)
        with replacing(out) as draft, TableWriter(draft, name=out.name) as writer:
            for block in blocks:
                added = _action_columns(column, block.actions)
                if supported:
                    added.append(("supported", pa.array(block.is_supported)))
                if block.offers is not None:
                    added += _action_columns("best_offer", block.offers.actions)
                    added.append(("expected_gain", pa.array(block.offers.gains, pa.float32())))
                    added.append(("rank", pa.array(ranks[tally.rows :][: len(block.table)])))
                written = _with_columns(block.table, added)
                if not (tally.rows or overwrite):
                    _check_replaceable(out, written.column_names, column=column)
                writer.write(written)
                tally.add(block)
                progress(f"{tally.rows:,} rows done")
            tally.escaped = writer.escaped
    if not output.show(tally.summary(out), tally.to_dict(out), notes, as_json=as_json):
        raise typer.Exit(1)


def _by_agent(
    policy: Path, table: Path, reading: ReadOptions, tally: "Tally"
) -> Iterator["Decided"]:
    """The decisions of what `cme deconfound` saved. What holds for them all goes into `tally`."""
    from evaluation.cli.deciding import Decided
    from evaluation.cli.stored_agents import StoredAgent

    stored = StoredAgent.load(policy)
    blocks = stored.blocks(table, reading)
    if not any(len(block.table) for block in blocks):
        raise ValueError(f"{table.name!r} has no rows of data.")
    advice = stored.advise(stored.log_format.read(blocks, reading))
    tally.strays, tally.verdict = advice.strays, stored.verdict
    tally.are_labels = bool(stored.agent.model_.action_labels_)
    for block in blocks:
        rows = slice(tally.rows, tally.rows + len(block.table))
        actions, is_supported = advice.actions[rows], advice.supported[rows]
        yield Decided(block.table, actions, is_supported, offers=None, strays=Counter())


def _check_flags(policy: Path, table: Path, out: Path, column: str) -> None:
    from evaluation.tables.write import CSV_SUFFIXES, PARQUET_SUFFIXES

    check_target("--out", out, {"the policy": policy, "the table": table})
    if not out.name.lower().endswith(CSV_SUFFIXES + PARQUET_SUFFIXES):
        raise ValueError(f"--out {str(out)!r} must be a file whose name ends in .csv or .parquet.")
    if not column.strip():
        raise ValueError("--column is empty. Give the new column a name.")
    if not policy.is_file():
        problem = "is not a file" if policy.exists() else "does not exist"
        raise ValueError(f"{str(policy)!r} {problem}. Give what --save wrote.")


def _check_replaceable(out: Path, names: list[str], *, column: str) -> None:
    """Refuse to replace a file unless it is an earlier output, which ends in the action's columns.

    `names` are those of the new output. A `column` that the user named may as well end a table of
    their own, so then all the names must agree.
    """
    from evaluation.tables.write import written_names

    def compared(names: list[str]) -> list[str]:
        kept = [name.removeprefix("'") for name in names if name not in OPTIONAL_COLUMNS]
        return kept[-1:] if column == COLUMN else kept

    if out.exists() and out.stat().st_size and compared(written_names(out)) != compared(names):
        raise ValueError(
            f"--out {str(out)!r} would overwrite a file that cme apply did not write. Give it "
            "another name, or pass --overwrite."
        )


def _ranks(blocks: Iterable["Decided"]) -> "np.ndarray":
    import numpy as np

    from cme.learning.rules.policy import ranks

    parts = [(block.offers.gains, block.offers.is_taken) for block in blocks if block.offers]
    gains, is_taken = map(np.concatenate, zip(*parts, strict=True))
    return ranks(gains, is_taken)


def _action_columns(name: str, actions: "np.ndarray") -> list[tuple[str, "pa.Array"]]:
    """One column, or one for each place of a slate or a vector of doses.

    Numbers keep their type, and other labels become text.
    """
    import pyarrow as pa

    convert = pa.array if actions.dtype.kind in "iuf" else _label_texts
    if actions.ndim == 1:
        return [(name, convert(actions))]
    return [(f"{name}_{place}", convert(values)) for place, values in enumerate(actions.T, 1)]


def _with_columns(table: "pa.Table", added: list[tuple[str, "pa.Array"]]) -> "pa.Table":
    for name, values in added:
        if name in table.column_names:
            raise ValueError(
                f"The table already has a column {name!r}. Rename it or, for the recommended "
                "action, give another name with --column."
            )
        table = table.append_column(name, values)
    return table


def _label_texts(labels: "np.ndarray") -> "pa.Array":
    import pandas as pd
    import pyarrow as pa

    from cme.data.columns import label_text

    codes, levels = pd.factorize(labels)
    return pa.array([label_text(level) for level in levels], pa.string()).take(codes)


@dataclass
class Tally:
    """What has been written so far.

    Attributes:
        unsupported: The rows whose action is a guess.
        escaped: The cells that got an apostrophe, so that no spreadsheet runs them.
        actions: The rows that got each action, if the actions `are_labels`.
        strays: By column, the rows with a value that the log lacks.
        verdict: For an agent, the verdict on its gain over the logger.
    """

    rows: int = 0
    unsupported: int = 0
    escaped: int = 0
    actions: Counter[str] = field(default_factory=Counter)
    strays: Counter[str] = field(default_factory=Counter)
    verdict: str | None = None
    are_labels: bool = False

    def add(self, block: "Decided") -> None:
        self.rows += len(block.table)
        self.unsupported += int((~block.is_supported).sum())
        if self.are_labels and block.actions.ndim == 1:
            counts = _label_texts(block.actions).value_counts().to_pylist()
            self.actions.update({each["values"]: each["counts"] for each in counts})
        self.strays += block.strays

    def to_dict(self, out: Path) -> dict[str, Any]:
        return {
            "out": str(out),
            "rows": self.rows,
            "unsupported": self.unsupported,
            "recommended": dict(self.actions),
            "unsupported_by_column": dict(self.strays),
            "escaped_cells": self.escaped,
        } | ({"verdict": self.verdict} if self.verdict else {})

    def summary(self, out: Path) -> "Summary":
        from evaluation.report.blocks import Summary, Table

        common = self.actions.most_common(LISTED_ACTIONS)
        rows = [[name, f"{count:,}", f"{count / self.rows:.1%}"] for name, count in common]
        more = len(self.actions) - len(common)
        table = Table(["Action", "Rows", "Share"], rows, f"And {more:,} more." if more else "")
        guesses = (
            ", so their actions are guesses. --supported marks them" if self.unsupported else ""
        )
        escapes = (
            f"A leading ' was put before {_counted(self.escaped, 'cell')} that a spreadsheet would "
            "run as a formula. An --out that ends in .parquet keeps every cell as it is."
        )
        summary = Summary(
            answer=f"Wrote {_counted(self.rows, 'row')} to {out}.",
            trust=(
                f"{self.unsupported:,} of {self.rows:,} rows lie outside what the log "
                f"supported{guesses}."
            ),
            reliable="some" if self.unsupported else "all",
            blocks=[table] if rows else [],
            warnings=[
                f"In {_counted(count, 'row')}, {name!r} holds a level, a gap or a size of number "
                "that the log never showed, or showed in under 10 rows."
                for name, count in self.strays.most_common()
            ],
            notes=[escapes] if self.escaped else [],
        )
        if self.verdict in (None, "better"):
            return summary
        doubt = f"NOT SHOWN TO HELP: against the logger, this agent's verdict was {self.verdict!r}."
        return replace(summary, trust=f"{doubt} {summary.trust}", reliable="none")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
