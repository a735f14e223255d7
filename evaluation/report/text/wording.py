"""Numbers, intervals and tables, worded the same way by every command."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import isfinite

from cme import Estimate
from cme.results.display import shown
from cme.results.estimate import Ratio
from evaluation.report.blocks import Table
from evaluation.report.text.units import PLAIN, Unit

UNRELIABLE = "unreliable"
"""In a table's cell. It is the word that `Estimate.verdict` has."""
THE_LOG = "(the log)"
"""The logger's name among the policies."""
INTERVALS = "Intervals are at 95%."
ALL_AT_ONCE = "The 95% intervals hold all at once."
EFFECTIVE_ROWS = "Effective rows are the number of unweighted rows that would be as precise."
LEADING = 3
"""How many levels or policies get their details in a terminal or a page. JSON has them all."""
LOPSIDED = 0.02
"""An interval's two sides may differ by this share of its width, and still be shown as one ±."""


def intervals(count: int, subject: str) -> str:
    """What ± means, where `count` comparisons are judged together."""
    if count <= 1:
        return INTERVALS
    return f"{INTERVALS} They are widened to hold for all {count} {subject} at once."


def direction(greater_is_better: bool) -> str:
    return "Higher is better." if greater_is_better else "Lower is better."


def preference(measure: str, greater_is_better: bool) -> str:
    """`direction`, as a sentence that can stand apart from a table."""
    return f"A {'higher' if greater_is_better else 'lower'} {measure} counts as better."


def signed(text: str) -> str:
    """A rounded number with its sign, unless it is zero."""
    digits = text.removeprefix("-")
    if not digits.strip("0.,"):
        return digits
    return text if text != digits else f"+{text}"


def exact(value: float) -> str:
    """A value from the log, as against an estimate."""
    return shown(value, 6)


def _digits(estimate: Estimate, unit: Unit) -> str:
    text = unit.rounded(estimate.value, estimate.stderr).removesuffix(unit.sign)
    if not isfinite(estimate.stderr):
        text = shown(unit.factor * estimate.value, 3)
    is_difference = estimate.baseline is not None and not isinstance(estimate, Ratio)
    return (signed(text) if is_difference else text) + unit.sign


def number(estimate: Estimate, *, unit: Unit = PLAIN) -> str:
    """The value, with a sign if it is a difference."""
    return _digits(estimate, unit) + unit.short


def ends(
    estimate: Estimate, interval: tuple[float, float] | None = None, *, unit: Unit = PLAIN
) -> str:
    """An interval, by default the estimate's own, as "0.8 to 1.2"."""
    limits = interval or estimate.interval()
    return " to ".join(unit.rounded(end, estimate.stderr) for end in limits)


def plus_minus(
    estimate: Estimate, interval: tuple[float, float] | None = None, *, unit: Unit = PLAIN
) -> str:
    """The value with its interval, by default its own. A lopsided one is given by its ends."""
    if not isfinite(estimate.stderr):
        return f"{number(estimate, unit=unit)} (no interval)"
    low, high = interval or estimate.interval()
    below, above = estimate.value - low, high - estimate.value
    if isinstance(estimate, Ratio) or abs(above - below) > LOPSIDED * (above + below):
        return f"{number(estimate, unit=unit)} ({ends(estimate, interval, unit=unit)})"
    margin = unit.rounded(max(below, above), estimate.stderr)
    return f"{_digits(estimate, unit)} ± {margin}{unit.short}"


def interval_text(estimate: Estimate, limits: str) -> str:
    """The estimate's kind of interval, before its `limits`: "95% interval 0.8 to 1.2"."""
    return f"95% anytime interval {limits}" if estimate.is_anytime else f"95% interval {limits}"


def with_interval(
    estimate: Estimate, interval: tuple[float, float] | None = None, *, unit: Unit = PLAIN
) -> str:
    """The value and its interval as a sentence has them: "+1.0 (95% interval 0.8 to 1.2)"."""
    limits = ends(estimate, interval, unit=unit)
    return f"{_digits(estimate, unit)}{unit.long} ({interval_text(estimate, limits)})"


def effective_rows(estimate: Estimate) -> str:
    return f"{estimate.diagnostics.effective_sample_size:,.0f}"


def listed(names: Sequence[str], most: int = 3) -> str:
    """The first few names, and a count of the rest: "a, b, c and 2 more"."""
    text = ", ".join(names[:most])
    return f"{text} and {len(names) - most} more" if len(names) > most else text


def ranked(differences: Mapping[str, Estimate]) -> list[str]:
    """Names from best to worst, the unreliable last."""

    def place(name: str) -> tuple[bool, float]:
        estimate = differences[name]
        sign = -1 if estimate.greater_is_better else 1
        return not estimate.reliable, sign * estimate.value

    return sorted(differences, key=place)


def standing(best: Estimate) -> str:
    """The verb for the best of several differences, which may still be behind their baseline."""
    return "leads" if (best.value > 0) == best.greater_is_better else "comes closest"


def doubtful(estimates: Iterable[Estimate]) -> list[int]:
    """The positions of the estimates that are not reliable."""
    return [row for row, estimate in enumerate(estimates) if not estimate.reliable]


def table(
    header: Sequence[str], rows: Sequence[Sequence[str]], caption: str, doubtful: Sequence[int] = ()
) -> Table:
    """A table without the columns that no row fills."""
    kept = [place for place in range(len(header)) if any(row[place] for row in rows)]
    cells = [[row[place] for place in kept] for row in rows]
    return Table([header[place] for place in kept], cells, caption, doubtful)
