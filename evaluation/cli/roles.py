"""Which columns of a log the flags name, and how each is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from evaluation.tables.names import fold, quote

ReadAs = Literal["number", "label", "any", "covariate"]
"""A "number" is finite, and a "label" is an id with no gaps. "any" column may hold numbers, dates
or text, with gaps. So may a "covariate", which also joins the context in `LoadedLog.covariates`."""

_CAUSES = ("--action", "--treatment", "--instrument", "--treatment-proxy", "--outcome-proxy")
_MUTUALLY_EXCLUSIVE = (
    ("--context", *_CAUSES, "--outcome", "--episode", "--terminal", "--propensity"),
    ("--by", *_CAUSES, "--outcome", "--event"),
    ("--context", *_CAUSES, "--outcome", "--event", "--unit"),
    (*_CAUSES, "--outcome", "--unit", "--time"),
    (*_CAUSES, "--outcome", "--weight", "--counts"),
    ("--context", "--counts"),
    ("--context", "--action", "--guardrail"),
    ("--action", "--outcome", "--cost"),
    (*_CAUSES, "--outcome", "--episode", "--terminal", "--propensity", "--step"),
)
"""No column may stand under two flags of one line. Others may share, as --context and --by do."""


@dataclass(frozen=True)
class Role:
    """The columns that one flag names. There are none if the flag was not given."""

    flag: str
    names: Sequence[str]
    read_as: ReadAs

    @classmethod
    def single(cls, flag: str, name: str | None, read_as: ReadAs) -> "Role":
        """The role of a flag that takes one column."""
        return cls(flag, [] if name is None else [name], read_as)


@dataclass(frozen=True, kw_only=True)
class Roles:
    """All the columns that a command reads.

    Attributes:
        metrics: The columns that the `outcome` stands for, if they are several. Loading finds them.
        groups_before: A group is what stands before this text, in a cell of `groups`.
        counts: The number of people in each row. The log is then loaded with a row for each person.
        allowed: The prefix of the columns that say which actions were open to each row.
        others: The roles that only some commands have, such as --by.
        prefixes: Every column that starts with one of these is read as numbers.
        outcome_may_be_missing: Whether a gap in the outcome is NaN, and no error.
        outcome_may_be_many: Whether the outcome may be a list of columns, or a pattern.
        checks_dates: Whether to read the `unused_dates` too: the date columns that nothing adjusts
            for, other than the `ignored_dates`. Loading finds them.
        action_may_be_crossed: Whether an action `a,b` that is no column's name stands for the
            combinations of the columns `a` and `b`.
        randomized: Whether the log, or a part that the answer rests on, was an experiment.
    """

    context: Sequence[str]
    action: Role
    outcome: str
    metrics: Sequence[str] = ()
    propensity: str | None = None
    groups: str | None = None
    groups_before: str | None = None
    weight: str | None = None
    counts: str | None = None
    allowed: str | None = None
    others: Sequence[Role] = ()
    prefixes: Sequence[str] = ()
    outcome_may_be_missing: bool = False
    outcome_may_be_many: bool = False
    checks_dates: bool = False
    ignored_dates: Sequence[str] = ()
    unused_dates: Sequence[str] = ()
    action_may_be_crossed: bool = False
    randomized: bool = False

    @property
    def outcomes(self) -> Sequence[str]:
        return self.metrics or [self.outcome]

    @property
    def time(self) -> str | None:
        """The column of --time."""
        names = (name for role in self.others if role.flag == "--time" for name in role.names)
        return next(names, None)

    @property
    def each(self) -> list[Role]:
        return [
            Role("--context", self.context, "covariate"),
            self.action,
            Role("--outcome", self.outcomes, "number"),
            Role.single("--propensity", self.propensity, "number"),
            Role.single("--weight", self.weight, "number"),
            Role.single("--counts", self.counts, "number"),
            Role.single("--groups", self.groups, "label"),
            *self.others,
        ]

    def names(self, read_as: ReadAs | None = None) -> list[str]:
        """The columns that are read in one way or, by default, in any."""
        roles = [role for role in self.each if read_as in (None, role.read_as)]
        return [name for role in roles for name in role.names]

    def check(self) -> None:
        """Refuse a column that stands under two flags which exclude each other."""
        if self.groups_before is not None and not (self.groups and self.groups_before):
            raise ValueError("--groups-before takes some text, and goes with --groups.")
        columns = {role.flag: role.names for role in self.each}
        for flags in _MUTUALLY_EXCLUSIVE:
            first_flag: dict[str, str] = {}
            for flag in flags:
                for name in columns.get(flag, ()):
                    earlier = first_flag.setdefault(fold(name), flag)
                    if earlier != flag:
                        raise _shared_column(name, earlier, flag)


def _shared_column(name: str, first: str, second: str) -> ValueError:
    advice = "They must be different columns."
    if first in ("--context", "--by"):
        advice = f"Take it out of {first}, which must be known before the action."
    return ValueError(f"Column {quote(name)} is in both {first} and {second}. {advice}")
