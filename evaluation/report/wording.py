"""Numbers, verdicts and warnings, worded the same way by every command."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import isfinite

from cme import Estimate
from cme.errors import Message
from cme.results.diagnostics import NOT_CHECKED
from cme.results.display import rounded, shown
from cme.results.estimate import Ratio
from evaluation.report.blocks import Summary, Table
from evaluation.report.verdicts import Comparison

INTERVALS = "Intervals are at 95%."
EFFECTIVE_ROWS = "Effective rows: how many equally weighted rows would be as precise."
LOPSIDED = 0.02
"""An interval's two sides may differ by this share of its width, and still be shown as one ±."""


def intervals(count: int, subject: str) -> str:
    """What ± means, where `count` comparisons are judged together."""
    joint = f" For the {count} {subject} they hold all at once, and decide the verdicts."
    return INTERVALS + joint * (count > 1)


def signed(text: str) -> str:
    """A rounded number with its sign, unless it is zero."""
    digits = text.removeprefix("-")
    if not digits.strip("0.,"):
        return digits
    return text if text != digits else f"+{text}"


def exact(value: float) -> str:
    """A value from the log, as against an estimate."""
    return shown(value, 6)


def pvalue(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.2g}"


def number(estimate: Estimate) -> str:
    """The value, with a sign if it is a difference."""
    known = isfinite(estimate.stderr)
    text = rounded(estimate.value, estimate.stderr) if known else shown(estimate.value, 3)
    return text if estimate.baseline is None or isinstance(estimate, Ratio) else signed(text)


def _ends(estimate: Estimate, interval: tuple[float, float] | None) -> str:
    return " to ".join(rounded(end, estimate.stderr) for end in interval or estimate.interval())


def plus_minus(estimate: Estimate, interval: tuple[float, float] | None = None) -> str:
    """The value with its interval, by default its own. A lopsided one is given by its ends."""
    if not isfinite(estimate.stderr):
        return f"{number(estimate)} (no interval)"
    low, high = interval or estimate.interval()
    below, above = estimate.value - low, high - estimate.value
    if isinstance(estimate, Ratio) or abs(above - below) > LOPSIDED * (above + below):
        return f"{number(estimate)} ({_ends(estimate, interval)})"
    return f"{number(estimate)} ± {rounded(max(below, above), estimate.stderr)}"


def with_interval(estimate: Estimate, interval: tuple[float, float] | None = None) -> str:
    return f"{number(estimate)} (95% interval {_ends(estimate, interval)})"


def verdict(difference: Estimate | Comparison) -> str:
    short = {"unreliable": "NOT RELIABLE", "no clear difference": "unclear"}
    return short.get(str(difference.verdict), str(difference.verdict))


def effective_rows(estimate: Estimate) -> str:
    return f"{estimate.diagnostics.effective_sample_size:,.0f}"


def listed(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def ranked(differences: Mapping[str, Estimate]) -> list[str]:
    """Names from best to worst, the unreliable last."""

    def place(name: str) -> tuple[bool, float]:
        estimate = differences[name]
        sign = -1 if estimate.greater_is_better else 1
        return not estimate.diagnostics.reliable, sign * estimate.value

    return sorted(differences, key=place)


def standing(best: Estimate) -> str:
    """What the first of several differences does, which may still be behind their baseline."""
    return "leads" if (best.value > 0) == best.greater_is_better else "comes closest"


def judgement(best: Estimate, tried: int, baseline: str) -> str:
    """Whether the best of several differences beats its baseline, allowing for the choice."""
    return Comparison(best, best.interval(1 - 0.05 / tried), tried).sentence(baseline)  # Bonferroni


def doubtful(estimates: Iterable[Estimate], start: int = 0) -> list[int]:
    return [row for row, e in enumerate(estimates, start) if not e.diagnostics.reliable]


def grouped_warnings(estimates: Mapping[str, Estimate]) -> list[str]:
    """One warning of each kind, so that many estimates with the same trouble make one line."""
    kinds: dict[tuple[str, int], dict[str, str]] = {}
    for name, estimate in estimates.items():
        seen: Counter[str] = Counter()  # one estimate's warnings are never merged with each other
        for text in estimate.diagnostics.warnings:
            kind = re.sub(r"-?\d[\d.,]*|(?<!\w)'[^']*'", "", text)
            kinds.setdefault((kind, seen[kind]), {})[name] = text
            seen[kind] += 1
    lines = []
    for texts in kinds.values():
        first, *others = texts
        if len(texts) == len(estimates) and len(set(texts.values())) == 1:
            lines.append(texts[first])
        else:
            alike = f" Likewise {listed(others)}." if others else ""
            lines.append(Message(f"{first}: ", texts[first], alike))
    return lines


def summarise(
    answer: str,
    estimates: Mapping[str, Estimate],
    blocks: Sequence[str | Table],
    randomized: bool = False,
) -> Summary:
    """An answer, with how far the estimates behind it can be trusted.

    `randomized` is for estimators that were not told that the log was an experiment.
    """
    bad, total = len(doubtful(estimates.values())), len(estimates)
    checks = [estimate.diagnostics for estimate in estimates.values()]
    notes = list(dict.fromkeys(note for check in checks for note in check.notes))
    said = blocks, grouped_warnings(estimates), notes
    caveat = assumption = " ".join(dict.fromkeys(check.assumption for check in checks))
    if assumption == NOT_CHECKED and randomized:
        caveat = assumption = "The actions are taken to have been assigned at random."
    elif assumption == NOT_CHECKED:
        caveat += " Something unrecorded may drive both the action and the outcome."
    if not bad:
        subject = "this estimate" if total == 1 else f"all {total} estimates"
        trust = f"Reliable as to overlap: the log has enough rows for {subject}. {caveat}"
        return Summary(answer, trust, "all", *said)
    if bad < total:
        names = listed([name for name, e in estimates.items() if not e.diagnostics.reliable])
        trust = f"Reliable as to overlap: {total - bad} of {total} estimates, but not {names}."
        return Summary(answer, f"{trust} {caveat}", "some", *said)
    trust = f"NOT RELIABLE: do not act on these numbers. The warnings say why. {assumption}"
    return Summary(answer, trust, "none", *said)


def source_table(name: str, estimate: Estimate) -> list[Table]:
    """What each of several logs says about one estimate; nothing, for a single log."""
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
