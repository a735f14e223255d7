"""`cme apply`."""

import csv
import gzip
import re
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evaluation.cli import options
from evaluation.cli.options import flag
from evaluation.cli.running import progress, running
from evaluation.tables import ReadOptions

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from evaluation.report.blocks import Summary

LISTED_ACTIONS = 12  # in the terminal; --json has them all
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@＝＋－＠].", re.DOTALL)
_NUMBER = re.compile(r"\s*[-+][\d.,]+([eE][-+]?\d+)?%?\s*")


def apply(
    policy: Annotated[Path, typer.Argument(metavar="FILE", help="What cme learn --save wrote.")],
    table: Annotated[
        Path, typer.Argument(metavar="TABLE", help="Rows with the log's context columns.")
    ],
    *,
    out: Annotated[Path, flag("CSV", "Where to write the table with its recommended actions.")],
    column: Annotated[str, flag("NAME", "The new column, if not 'recommended'.")] = "recommended",
    supported: Annotated[
        bool, typer.Option("--supported", help="Add a column: does the log support this row?")
    ] = False,
    as_json: options.Json = False,
    reading: ReadOptions,
) -> None:
    """Give each row of a table its action, by a stored policy."""
    import cme
    from cme.files import replacing
    from cme.learning.rules.tree import column_title
    from evaluation.cli import output
    from evaluation.cli.learn import check_target
    from evaluation.tables.stream import read_blocks

    with running() as notes:
        check_target("--out", out, {"the policy": policy, "the table": table})
        if not out.name.lower().endswith((".csv", ".csv.gz")):
            raise ValueError(f"--out {str(out)!r} must be a file whose name ends in .csv.")
        if not column.strip():
            raise ValueError("--column is empty. Give the new column a name.")
        if not policy.is_file():
            problem = "is not a file" if policy.exists() else "does not exist"
            raise ValueError(f"{str(policy)!r} {problem}. Give what cme learn --save wrote.")
        learner, tally = cme.load(policy), Tally()
        names = learner.contexts_.kinds
        kinds = {column_title(name): kind for name, kind in names.items()}
        opener: Any = gzip.open if out.suffix.lower() == ".gz" else open
        with replacing(out) as draft, opener(draft, "wt", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            for block in read_blocks(table, kinds, reading):
                _check_numbers(block.context, kinds)
                frame = block.context.set_axis(list(names), axis=1)
                with warnings.catch_warnings(action="ignore", category=UserWarning):  # are counted
                    actions, sound = learner.predict(frame), learner.supported(frame)
                added = _columns(column, actions)
                if supported:
                    added["supported"] = [str(flag).lower() for flag in sound]
                if not tally.rows:
                    writer.writerow(map(as_text, _header(block.header, list(added))))
                rows = zip(block.rows, *added.values(), strict=True)
                writer.writerows(map(as_text, [*cells, *more]) for cells, *more in rows)
                labelled = actions.ndim == 1 and getattr(learner, "actions_", None) is not None
                tally.add(added[column] if labelled else [], sound, learner.contexts_.strays(frame))
                progress(f"{tally.rows:,} rows done")
            if not tally.rows:
                raise ValueError(f"{table.name!r} has no rows of data.")
    output.show(tally.summary(out), tally.to_dict(out), notes, as_json)


def as_text(cell: str) -> str:
    """A cell that a spreadsheet would run as a formula gets the apostrophe that marks text."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def _check_numbers(frame: "pd.DataFrame", kinds: dict[str, str]) -> None:
    for name, cells in frame.items():
        if kinds[name] == "number" and cells.dtype.kind not in "biuf":
            raise ValueError(
                f"Column {name!r} held numbers in the log, but here it holds text such as "
                f"{cells.dropna().iloc[0]!r}. Write it as the log did, or pass a gap to --missing."
            )


def _columns(name: str, actions: "np.ndarray") -> dict[str, list[str]]:
    """One column, or one for each place of a slate or a vector of doses."""
    from cme.data.columns import label_text

    if actions.ndim == 1:
        return {name: list(map(label_text, actions))}
    return {f"{name}_{j}": list(map(label_text, each)) for j, each in enumerate(actions.T, 1)}


def _header(own: list[str], added: list[str]) -> list[str]:
    if taken := [name for name in added if name in own]:
        raise ValueError(
            f"The table already has a column {taken[0]!r}. Rename it or, for the recommended "
            "action, give another name with --column."
        )
    return own + added


@dataclass
class Tally:
    """`strays` counts, by column, the rows whose value the log never showed."""

    rows: int = 0
    unsupported: int = 0
    actions: Counter[str] = field(default_factory=Counter)
    strays: Counter[str] = field(default_factory=Counter)

    def add(self, actions: list[str], sound: "np.ndarray", strays: dict[Any, "np.ndarray"]) -> None:
        self.rows += len(sound)
        self.unsupported += int((~sound).sum())
        self.actions.update(actions)
        self.strays += Counter({str(name): int(rows.sum()) for name, rows in strays.items()})

    def to_dict(self, out: Path) -> dict[str, Any]:
        counts = {"recommended": dict(self.actions), "unsupported_by_column": dict(self.strays)}
        return {"out": str(out), "rows": self.rows, "unsupported": self.unsupported} | counts

    def summary(self, out: Path) -> "Summary":
        from evaluation.report.blocks import Summary, Table

        answer = f"Wrote {self.rows:,} rows to {out}."
        common = self.actions.most_common(LISTED_ACTIONS)
        rows = [[name, f"{count:,}", f"{count / self.rows:.1%}"] for name, count in common]
        more = len(self.actions) - len(common)
        tables = [Table(["Action", "Rows", "Share"], rows, f"And {more:,} more." * bool(more))]
        trust = f"{self.unsupported:,} of {self.rows:,} rows lie outside what the log supported"
        if not self.unsupported:
            return Summary(answer, f"{trust}.", "all", tables * bool(rows))
        reasons = [
            f"In {count:,} row{'s' * (count > 1)}, {name!r} holds a level, a gap or a size of "
            "number that the log never showed."
            for name, count in self.strays.most_common()
        ]
        trust += ", so their actions are guesses. --supported marks them."
        return Summary(answer, trust, "some", tables * bool(rows), reasons)
