"""`cme apply`: a table with each row's action, by a stored policy."""

import warnings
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
    import pandas as pd
    import pyarrow as pa

    from cme.learning.rules.contexts import ContextColumns
    from evaluation.report.blocks import Summary
    from evaluation.tables.stream import TablePart

LISTED_ACTIONS = 12  # in the terminal; --json has them all


def apply(
    policy: Annotated[
        Path, typer.Argument(metavar="FILE", help="What cme learn or deconfound saved.")
    ],
    table: Annotated[
        Path, typer.Argument(metavar="TABLE", help="Rows with the log's context columns.")
    ],
    *,
    out: Annotated[Path, flag("FILE", "The .csv or .parquet file to write, with the actions.")],
    column: Annotated[str, flag("NAME", "The new column, if not 'recommended'.")] = "recommended",
    supported: Annotated[
        bool, typer.Option("--supported", help="Add a column: does the log support this row?")
    ] = False,
    as_json: options.Json = False,
    reading: ReadOptions,
) -> None:
    """Give each row of a table its action, by a stored policy or agent."""
    import pyarrow as pa

    from cme.files import replacing
    from evaluation.cli import output
    from evaluation.tables.write import TableWriter

    with running() as notes:
        _check_flags(policy, table, out, column)
        tally = Tally()
        decide = _by_agent if is_agent_file(policy) else _by_rule
        with replacing(out) as draft, TableWriter(draft, name=out.name) as writer:
            for block, actions, is_supported in decide(policy, table, reading, tally):
                added = _action_columns(column, actions)
                if supported:
                    added.append(("supported", pa.array(is_supported)))
                writer.write(_with_columns(block.table, added))
                progress(f"{tally.rows:,} rows done")
            if not tally.rows:
                raise ValueError(f"{table.name!r} has no rows of data.")
            tally.escaped = writer.escaped
    output.show(tally.summary(out), tally.to_dict(out), notes, as_json=as_json)


Decisions = Iterator[tuple["TablePart", "np.ndarray", "np.ndarray"]]
"""Each block of a table, with its rows' actions and whether the log supports them."""


def _by_rule(policy: Path, table: Path, reading: ReadOptions, tally: "Tally") -> Decisions:
    """The decisions of what `cme learn` saved. They are counted in `tally`."""
    import cme

    learner = cme.load(policy)
    for block, frame in _blocks(learner, table, reading):
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # are counted
            actions, is_supported = learner.predict(frame), learner.supported(frame)
        tally.add(actions, is_supported, are_labels=learner.actions_ is not None)
        tally.add_strays(learner, frame[~is_supported])
        yield block, actions, is_supported


def _by_agent(policy: Path, table: Path, reading: ReadOptions, tally: "Tally") -> Decisions:
    """The decisions of what `cme deconfound` saved. They are counted in `tally`."""
    from evaluation.cli.stored_agents import StoredAgent

    stored = StoredAgent.load(policy)
    blocks = stored.blocks(table, reading)
    advice = stored.advise(stored.log_format.read(blocks, reading))
    tally.strays, tally.verdict = advice.strays, stored.verdict
    for block in blocks:
        rows = slice(tally.rows, tally.rows + len(block.table))
        actions, is_supported = advice.actions[rows], advice.supported[rows]
        tally.add(actions, is_supported, are_labels=bool(stored.agent.model_.action_labels_))
        yield block, actions, is_supported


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


def _contexts(learner: Any, present: Iterable[str]) -> "ContextColumns":
    """The columns to read: the rule's, and those of its coverage if all are `present`."""
    from cme.learning.rules.tree import column_title
    from evaluation.tables.names import fold

    if coverage := getattr(learner, "coverage_", None):
        needed = {fold(column_title(name)) for name in coverage.contexts.kinds}
        if needed <= {fold(name) for name in present}:
            return coverage.contexts
    return learner.contexts_


def _blocks(
    learner: Any, path: Path, reading: ReadOptions
) -> Iterator[tuple["TablePart", "pd.DataFrame"]]:
    """Each block of the table, and its columns as the learner takes them."""
    from cme.learning.rules.tree import column_title
    from evaluation.tables.like_the_log import ColumnReader, read_columns
    from evaluation.tables.names import Request
    from evaluation.tables.stream import read_blocks

    request = Request([column_title(name) for name in learner.contexts_.kinds])
    readers: dict[str, ColumnReader] = {}
    for number, block in enumerate(read_blocks(path, request, reading)):
        if number == 0:
            contexts = _contexts(learner, present=block.table.column_names)
            for name, kind in contexts.kinds.items():
                readers[column_title(name)] = ColumnReader(kind, contexts.notations[name], reading)
        frame = read_columns(block, readers, reading)
        yield block, frame.set_axis(list(contexts.kinds), axis=1)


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
        actions: The rows that got each action, if the actions are labels.
        strays: By column, the rows with a value that the log lacks.
        verdict: For an agent, the verdict on its gain over the logger.
    """

    rows: int = 0
    unsupported: int = 0
    escaped: int = 0
    actions: Counter[str] = field(default_factory=Counter)
    strays: Counter[str] = field(default_factory=Counter)
    verdict: str | None = None

    def add(self, actions: "np.ndarray", supported: "np.ndarray", *, are_labels: bool) -> None:
        self.rows += len(actions)
        self.unsupported += int((~supported).sum())
        if actions.ndim == 1 and are_labels:
            counts = _label_texts(actions).value_counts().to_pylist()
            self.actions.update({each["values"]: each["counts"] for each in counts})

    def add_strays(self, learner: Any, unsupported: "pd.DataFrame") -> None:
        from cme.learning.rules.tree import column_title

        contexts = _contexts(learner, present=map(column_title, unsupported.columns))
        strays = contexts.strays(contexts.read(unsupported))
        self.strays += Counter({str(name): int(rows.sum()) for name, rows in strays.items()})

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
