"""Several outcomes at once: their columns, their ratios, and the direction of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated

from evaluation.cli.options import flag, given_flags, split
from evaluation.tables.names import fold, match_columns, quote

if TYPE_CHECKING:
    from evaluation.report.answers.scorecards import ScorecardRequest


@dataclass(frozen=True, kw_only=True)
class ScorecardFlags:
    """These go with an --outcome of several columns."""

    ratio: Annotated[
        list[str] | None,
        flag("NAME=A/B", "With several outcomes: add the ratio of two of their means. Repeatable."),
    ] = None
    lower_is_better: Annotated[
        list[str] | None, flag("COLS", "With several outcomes: those for which lower is better.")
    ] = None

    def check(self, *, minimize: bool) -> None:
        if minimize and self.lower_is_better:
            raise ValueError("--minimize is for all the outcomes. Drop it, or --lower-is-better.")

    def refuse_for_one_outcome(self) -> None:
        if given := given_flags(self):
            raise ValueError(f"{given[0]} needs several outcomes, as in --outcome revenue,orders.")

    def request(self, outcomes: Sequence[str]) -> "ScorecardRequest":
        """These flags as the arguments of `scorecard`."""
        from evaluation.report.answers.scorecards import ScorecardRequest

        ratios = dict(_parse_ratio(text, outcomes) for text in self.ratio or [])
        if len({*ratios, *outcomes}) < len(self.ratio or []) + len(outcomes):
            raise ValueError("Each --ratio needs a name that no outcome or other ratio has.")
        if not self.lower_is_better:
            return ScorecardRequest(ratios, minimize=None)
        metrics = [*outcomes, *ratios]
        lower = expanded(split(*self.lower_is_better), metrics, "--lower-is-better")
        return ScorecardRequest(ratios, minimize=_among(lower, metrics, "--lower-is-better"))


def outcome_columns(text: str, header: Sequence[str], *, taken: Sequence[str]) -> list[str]:
    """The columns that --outcome names. A pattern passes over those that are already `taken`."""
    if fold(text) in map(fold, header):
        return [text]
    free = [name for name in header if fold(name) not in map(fold, taken)]
    return expanded(split(text), free, "--outcome") or [text]


def expanded(items: Sequence[str], names: Sequence[str], flag: str) -> list[str]:
    """The items, with each pattern such as `pain_*` replaced by the `names` that it matches."""
    found = []
    for item in items:
        if "*" not in item or item in names or not names:
            found.append(item)
        elif matching := [name for name in names if is_match(name, item)]:
            found += matching
        else:
            raise ValueError(f"{flag} {quote(item)} matches no column.")
    return list(dict.fromkeys(found))


def is_match(name: str, pattern: str) -> bool:
    """A star stands for any text, and every other character for itself."""
    return fnmatchcase(name, pattern.replace("[", "[[]").replace("?", "[?]"))


def _parse_ratio(text: str, outcomes: Sequence[str]) -> tuple[str, tuple[str, str]]:
    """From `per order=revenue/orders`. Without a name, the formula is the name."""
    name, _, formula = text.rpartition("=")
    sides = [side.strip() for side in formula.split("/")]
    if len(sides) != 2 or not all(sides):
        raise ValueError(f"--ratio takes the form 'per order=revenue/orders', not {quote(text)}.")
    numerator, denominator = _among(sides, outcomes, "--ratio")
    return name.strip() or f"{numerator} / {denominator}", (numerator, denominator)


def _among(names: Sequence[str], outcomes: Sequence[str], flag: str) -> list[str]:
    """The names, as the `outcomes` spell them."""
    try:
        matches = match_columns(names, outcomes)
    except ValueError as error:
        raise ValueError(f"{flag} must name columns of --outcome. {error}") from None
    return [matches[name] for name in names]
