"""The agent of `cme deconfound --save`, and what `cme apply` does with it."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from cme.data.columns import find_labels, label_text
from cme.data.kinds import column_kind
from cme.data.notation import Notation
from cme.data.timeline import Chronology
from evaluation.report.privacy.disclosure import OTHERS
from evaluation.tables import ReadOptions
from evaluation.tables.like_the_log import ColumnReader, log_notations, read_columns
from evaluation.tables.names import Request, fold
from evaluation.tables.stream import TablePart, read_blocks

if TYPE_CHECKING:
    from drl import ActorCritic


@dataclass(frozen=True, kw_only=True)
class LogFormat:
    """The columns of the log that an agent was trained on, and how its file wrote them.

    Attributes:
        kinds: Each column's `column_kind`.
        levels: Those of each context column that is a category.
    """

    episode: str
    step: str
    action: str
    context: Sequence[str]
    kinds: Mapping[str, str]
    notations: Mapping[str, Notation]
    levels: Mapping[str, Sequence[str]]

    @classmethod
    def of(
        cls,
        frame: pd.DataFrame,
        path: Path,
        reading: ReadOptions,
        *,
        episode: str,
        step: str,
        action: str,
        context: Sequence[str],
    ) -> "LogFormat":
        """From the `frame` that was read from `path`."""
        kinds = {name: column_kind(frame[name]) for name in [*context, step, action]}
        known = {name: Notation.of(frame[name], kind) for name, kind in kinds.items()}
        numeric = [name for name in frame if name not in known and frame[name].dtype.kind == "f"]
        return cls(
            episode=episode,
            step=step,
            action=action,
            context=list(context),
            kinds=kinds | {episode: "category"},  # later ids need not look like the log's
            notations=log_notations(path, known, numeric, reading) | {episode: Notation()},
            levels={
                name: [label_text(level) for level in frame[name].dropna().unique()]
                for name in context
                if kinds[name] == "category"
            },
        )

    @classmethod
    def restore(cls, fields: dict[str, Any]) -> "LogFormat":
        """The format of which `fields` is `dataclasses.asdict`."""
        notations = {name: Notation(**each) for name, each in fields["notations"].items()}
        return replace(cls(**fields), notations=notations)

    def read(self, blocks: Sequence[TablePart], reading: ReadOptions) -> pd.DataFrame:
        """The context of a table, and whichever of the episode, step and action it has."""
        present = {fold(name) for name in blocks[0].table.column_names}
        readers = {
            name: ColumnReader(kind, self.notations[name], reading)
            for name, kind in self.kinds.items()
            if name in self.context or fold(name) in present
        }
        parts = [read_columns(block, readers, reading) for block in blocks]
        return pd.concat(parts, ignore_index=True)


class Recommendations(NamedTuple):
    """What an agent makes of each row of a table.

    Attributes:
        actions: (rows,) its choices.
        supported: (rows,) whether the log had rows with such values.
        strays: By column, the rows with a level that the log lacks.
    """

    actions: np.ndarray
    supported: np.ndarray
    strays: Counter[str]


@dataclass(frozen=True)
class StoredAgent:
    """An agent, with the format of its log and the `verdict` on its gain over the logger."""

    agent: "ActorCritic"
    log_format: LogFormat
    verdict: str

    def save(self, path: Path) -> None:
        """Write a file that holds no logged row."""
        agent = self.agent.without_log()
        agent.annotations_ = {"log_format": asdict(self.log_format), "verdict": self.verdict}
        agent.save(path)

    @classmethod
    def load(cls, path: Path) -> "StoredAgent":
        """Read what `save` wrote."""
        try:
            from drl import ActorCritic
        except ModuleNotFoundError as error:  # its message names the extra to install
            raise ValueError(str(error)) from None

        agent = ActorCritic.load(path)
        if "log_format" not in agent.annotations_:
            raise ValueError(
                f"{str(path)!r} was saved from Python, and does not say how to read a table. Run "
                "it with ActorCritic.load, or give what cme deconfound --save wrote."
            )
        log_format = LogFormat.restore(agent.annotations_["log_format"])
        return cls(agent, log_format, agent.annotations_["verdict"])

    def blocks(self, path: Path, reading: ReadOptions) -> list[TablePart]:
        """All rows of a table. An episode's may lie anywhere in it, so it is held whole."""
        blocks = list(read_blocks(path, Request(self.log_format.context), reading))
        if not blocks:
            raise ValueError(f"{path.name!r} has no rows of data.")
        return blocks

    def advise(self, frame: pd.DataFrame) -> Recommendations:
        """The agent's action on each row of `frame`, given the earlier rows of its episode."""
        context, unknown = self._known_context(frame)
        taken, episodes = self._taken(frame), list(self._episodes(frame))
        actions = np.empty(len(frame), self.agent.actions_.dtype)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* lies well outside")  # such rows are counted
            for rows, lengths in episodes:
                actions[rows] = self.agent.replay_rows(context.iloc[rows], lengths, taken[rows])
        supported = self.agent.supported(context) & ~unknown.any(axis=1).to_numpy()
        return Recommendations(actions, supported, +Counter(unknown.sum().to_dict()))

    def _known_context(self, frame: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The context, and which of its cells hold a level that the log lacks. Such a level joins
        the log's rare ones if it had any, and is otherwise a gap."""
        context = frame[list(self.log_format.context)].copy()
        unknown = pd.DataFrame(index=frame.index)
        for name, levels in self.log_format.levels.items():
            codes, given = pd.factorize(self.log_format.notations[name].read(context[name]))
            found = find_labels(given, np.array(levels, object))
            choices = np.array([*levels, OTHERS if OTHERS in levels else None], object)
            context[name] = np.append(choices[found], [None])[codes]  # a gap's code is −1
            unknown[name] = np.append(found < 0, False)[codes]
        return context, unknown

    def _taken(self, frame: pd.DataFrame) -> np.ndarray:
        """(rows,): the action that was carried out on each row, or None if the table has none."""
        name, labels = self.log_format.action, self.agent.model_.action_labels_
        if name not in frame:
            return np.full(len(frame), None)
        codes, given = pd.factorize(self.log_format.notations[name].read(frame[name]))
        values = np.array(given, object)
        if labels is not None:
            found = find_labels(given, np.array(labels, object))
            if (found < 0).any():
                raise ValueError(
                    f"The column {name!r} holds {label_text(given[found.argmin()])!r}, which the "
                    "log never showed. Mend it, or leave the cell empty."
                )
            values = np.array(labels, object)[found]
        return np.append(values, [None])[codes]

    def _episodes(self, frame: pd.DataFrame) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        """Batches of episodes: their rows in time order, and their lengths. Every row is in one.
        The rows after a skipped step start an episode of their own."""
        episode, step = self.log_format.episode, self.log_format.step
        remaining = np.arange(len(frame))
        if episode not in frame:
            if step in frame and step not in self.log_format.context:
                raise ValueError(
                    f"The table has {step!r} but lacks {episode!r}, which says whose steps they "
                    "are. Add it, or drop both if every row is a first step."
                )
            note = f"The table has no {episode!r}, so each row is taken as an episode's first step."
            warnings.warn(note, stacklevel=2)
            yield remaining, np.ones(len(frame), int)
            return
        if step not in frame:
            raise ValueError(f"The table lacks {step!r}, which orders an episode's rows.")
        while len(remaining):
            rest = frame.iloc[remaining]
            time = Chronology.check(rest[episode], rest[step], terminal=None)
            yield remaining[time.order], time.lengths
            remaining = np.delete(remaining, time.order)
            if len(remaining):
                warnings.warn("Where an episode skips a step, the agent starts anew.", stacklevel=2)
