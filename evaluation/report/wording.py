"""Numbers, verdicts and warnings, worded the same way by every command."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from math import isfinite
from typing import TYPE_CHECKING, Literal

from cme import Estimate
from cme.errors import Message
from cme.results.diagnostics import NOT_CHECKED
from cme.results.display import pvalue_text, rounded, shown
from cme.results.estimate import Ratio
from evaluation.report.blocks import Grounds, KeyFigure, Summary, Table
from evaluation.report.verdicts import Comparison

if TYPE_CHECKING:
    from evaluation.report.basis import Premises

NOT_RELIABLE = "NOT RELIABLE"
UNRELIABLE = "unreliable"
"""In a table's cell. It is the word that `Estimate.verdict` has."""
DO_NOT_ACT = f"{NOT_RELIABLE}: do not act on these numbers. The warnings say why."
INTERVALS = "Intervals are at 95%."
ANYTIME = "The intervals and verdicts hold however often you look, and whenever you stop."
EFFECTIVE_ROWS = "Effective rows: how many equally weighted rows would be as precise."
AMONG = {
    "ate": "",
    "att": ", among those who got it,",
    "atc": ", among the controls,",
    "overlap": ", among those who could have had either,",
}
"""By estimand: whom an effect is averaged over, as a clause of a sentence."""
LOPSIDED = 0.02
"""An interval's two sides may differ by this share of its width, and still be shown as one ±."""


def intervals(count: int, subject: str) -> str:
    """What ± means, where `count` comparisons are judged together."""
    if count <= 1:
        return INTERVALS
    return f"{INTERVALS} For the {count} {subject} they hold all at once, and decide the verdicts."


def direction(greater_is_better: bool) -> str:
    return "Higher is better." if greater_is_better else "Lower is better."


def signed(text: str) -> str:
    """A rounded number with its sign, unless it is zero."""
    digits = text.removeprefix("-")
    if not digits.strip("0.,"):
        return digits
    return text if text != digits else f"+{text}"


def exact(value: float) -> str:
    """A value from the log, as against an estimate."""
    return shown(value, 6)


pvalue = pvalue_text


def number(estimate: Estimate) -> str:
    """The value, with a sign if it is a difference."""
    known = isfinite(estimate.stderr)
    text = rounded(estimate.value, estimate.stderr) if known else shown(estimate.value, 3)
    return text if estimate.baseline is None or isinstance(estimate, Ratio) else signed(text)


def ends(estimate: Estimate, interval: tuple[float, float] | None = None) -> str:
    """An interval, by default the estimate's own, as "0.8 to 1.2"."""
    return " to ".join(rounded(end, estimate.stderr) for end in interval or estimate.interval())


def plus_minus(estimate: Estimate, interval: tuple[float, float] | None = None) -> str:
    """The value with its interval, by default its own. A lopsided one is given by its ends."""
    if not isfinite(estimate.stderr):
        return f"{number(estimate)} (no interval)"
    low, high = interval or estimate.interval()
    below, above = estimate.value - low, high - estimate.value
    if isinstance(estimate, Ratio) or abs(above - below) > LOPSIDED * (above + below):
        return f"{number(estimate)} ({ends(estimate, interval)})"
    return f"{number(estimate)} ± {rounded(max(below, above), estimate.stderr)}"


def with_interval(estimate: Estimate, interval: tuple[float, float] | None = None) -> str:
    """The value and its interval as a sentence has them: "+1.0 (95% interval 0.8 to 1.2)"."""
    kind = "anytime interval" if estimate.is_anytime else "interval"
    return f"{number(estimate)} (95% {kind} {ends(estimate, interval)})"


def verdict(difference: Estimate | Comparison) -> str:
    """The verdict, in the words that Python and JSON have for it."""
    return str(difference.verdict)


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
        return not estimate.diagnostics.reliable, sign * estimate.value

    return sorted(differences, key=place)


def standing(best: Estimate) -> str:
    """The verb for the best of several differences, which may still be behind their baseline."""
    return "leads" if (best.value > 0) == best.greater_is_better else "comes closest"


def judgement(best: Estimate, tried: int, baseline: str) -> str:
    """Whether the best of several differences beats its baseline, allowing for the choice."""
    bonferroni = best.interval(1 - 0.05 / tried)
    return Comparison(best, interval=bonferroni, family_size=tried).sentence(baseline)


def doubtful(estimates: Iterable[Estimate]) -> list[int]:
    """The positions of the estimates that are not reliable."""
    return [row for row, estimate in enumerate(estimates) if not estimate.diagnostics.reliable]


def table(
    header: Sequence[str], rows: Sequence[Sequence[str]], caption: str, doubtful: Sequence[int] = ()
) -> Table:
    """A table without the columns that no row fills."""
    kept = [place for place in range(len(header)) if any(row[place] for row in rows)]
    cells = [[row[place] for place in kept] for row in rows]
    return Table([header[place] for place in kept], cells, caption, doubtful)


def grouped_warnings(estimates: Mapping[str, Estimate]) -> list[str]:
    """The estimates' warnings, with one line for all that have the same code.

    A warning that every estimate has word for word is given as it is. Any other line starts with
    the first estimate that has it, and ends with the names of the rest.
    """
    counts: Counter[str] = Counter(
        text for each in estimates.values() for text in set(each.diagnostics.warnings)
    )
    groups: dict[Hashable, dict[str, str]] = {}
    for name, estimate in estimates.items():
        earlier: Counter[str] = Counter()  # so that one estimate's own warnings stay apart
        for warning in estimate.diagnostics.warnings:
            key: Hashable = warning
            if counts[warning] < len(estimates):
                key = (warning.code, earlier[warning.code])
                earlier[warning.code] += 1
            groups.setdefault(key, {})[name] = warning

    lines = []
    for texts in groups.values():
        first, *others = texts
        if counts[texts[first]] == len(estimates):
            lines.append(texts[first])
        else:
            alike = f" Likewise {listed(others)}." if others else ""
            lines.append(Message(f"{first}: ", texts[first], alike))
    return lines


def reliability(estimates: Mapping[str, Estimate]) -> tuple[Literal["all", "some", "none"], str]:
    """How many of the estimates are reliable, and a sentence that says so."""
    unreliable = [name for name, each in estimates.items() if not each.diagnostics.reliable]
    total = len(estimates)
    if not unreliable:
        subject = {1: "this estimate", 2: "both estimates"}.get(total, f"all {total} estimates")
        return "all", f"Reliable as to overlap: the log has enough rows for {subject}."
    if len(unreliable) < total:
        count = f"{total - len(unreliable)} of {total} estimates"
        return "some", f"{NOT_RELIABLE} for {listed(unreliable)}. Reliable as to overlap: {count}."
    return "none", DO_NOT_ACT


def summarise(
    answer: str,
    estimates: Mapping[str, Estimate],
    blocks: Sequence[str | Table],
    randomized: bool = False,
    *,
    key_figures: Sequence[KeyFigure] = (),
    basis: Premises | None = None,
) -> Summary:
    """An answer, with how far the estimates behind it can be trusted.

    `randomized` is for estimators that were not told that the log was an experiment. `basis` is
    what the study design checks and assumes.
    """
    diagnostics = [estimate.diagnostics for estimate in estimates.values()]
    reliable, verdict = reliability(estimates)
    assumption = " ".join(dict.fromkeys(each.assumption for each in diagnostics))
    if assumption == NOT_CHECKED and randomized:
        assumption = "The actions are taken to have been assigned at random."
    elif assumption == NOT_CHECKED and reliable != "none":
        assumption += " Something unrecorded may drive both the action and the outcome."
    is_anytime = all(estimate.is_anytime for estimate in estimates.values())
    looks = f" {ANYTIME}" if is_anytime and reliable != "none" else ""
    grounds = None
    if basis:
        caveat = " That is no proof: see what is assumed." if reliable == "all" else ""
        grounds = Grounds(verdict + caveat + looks, basis.checked(estimates), basis.assumed)
    return Summary(
        answer=answer,
        trust=f"{verdict} {assumption}{looks}",
        reliable=reliable,
        blocks=blocks,
        warnings=grouped_warnings(estimates),
        notes=list(dict.fromkeys(note for each in diagnostics for note in each.notes)),
        is_anytime=is_anytime,
        key_figures=key_figures,
        grounds=grounds,
    )


def source_table(name: str, estimate: Estimate) -> list[Table]:
    """A table of what each source of --source says about an estimate. One source has none."""
    sources = estimate.diagnostics.sources
    if sources is None:
        return []
    rows = [
        [
            f"{row.Index}{' (randomised)' if row.randomized else ''}",
            f"{row.rows:,}",
            f"{row.weight:.0%}",
            f"{row.effective_sample_size:,.0f}",
            rounded(row.value, row.stderr) if row.weight else "none",
            rounded(row.stderr, row.stderr) if row.weight else "",
        ]
        for row in sources.itertuples()
    ]
    header = ["Source", "Rows", "Weight", "Effective rows", "Its answer", "Standard error"]
    return [Table(header, rows, f"What each source says about {name}.")]
