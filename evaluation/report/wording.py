"""Numbers, verdicts and warnings, worded the same way by every command."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from cme import Estimate
from cme.results.diagnostics import NOT_CHECKED
from cme.results.display import rounded
from evaluation.report.blocks import Summary, Table

INTERVALS = "± gives the 95% interval."
EFFECTIVE_ROWS = "Effective rows: how many equally weighted rows would be as precise."


def number(estimate: Estimate) -> str:
    """The value, with a sign if it is a difference."""
    text = rounded(estimate.value, estimate.stderr)
    return "+" * (estimate.baseline is not None and not text.startswith("-")) + text


def plus_minus(estimate: Estimate) -> str:
    reach = estimate.interval()[1] - estimate.value
    return f"{number(estimate)} ± {rounded(reach, estimate.stderr)}"


def with_interval(estimate: Estimate) -> str:
    low, high = (rounded(end, estimate.stderr) for end in estimate.interval())
    return f"{number(estimate)} (95% interval {low} to {high})"


def verdict(difference: Estimate) -> str:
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


def judgement(best: Estimate, tried: int, baseline: str) -> str:
    """Whether the best of several differences beats its baseline, allowing for the choice."""
    if best.verdict == "no clear difference":
        return f"That is not clearly different from {baseline}."
    if best.verdict == "better" and best.pvalue * tried > 0.05:  # Bonferroni
        return f"That looks better than {baseline}, but the best of {tried} could do so by chance."
    return f"That is {best.verdict} than {baseline}."


def doubtful(estimates: Iterable[Estimate], start: int = 0) -> list[int]:
    return [row for row, e in enumerate(estimates, start) if not e.diagnostics.reliable]


def grouped_warnings(estimates: Mapping[str, Estimate]) -> list[str]:
    """One warning of each kind, so that many estimates with the same trouble make one line."""
    kinds: dict[str, dict[str, str]] = {}
    for name, estimate in estimates.items():
        for text in estimate.diagnostics.warnings:
            kind = re.sub(r"-?\d[\d.,]*|(?<!\w)'[^']*'", "", text)
            kinds.setdefault(kind, {}).setdefault(name, text)
    lines = []
    for texts in kinds.values():
        first, *others = texts
        if len(texts) == len(estimates) and len(set(texts.values())) == 1:
            lines.append(texts[first])
        else:
            alike = f" Likewise {listed(others)}." if others else ""
            lines.append(f"{first}: {texts[first]}{alike}")
    return lines


def summarise(
    answer: str, estimates: Mapping[str, Estimate], blocks: Sequence[str | Table]
) -> Summary:
    """An answer, with how far the estimates behind it can be trusted."""
    bad, total = len(doubtful(estimates.values())), len(estimates)
    warnings = grouped_warnings(estimates)
    caveat = f"{NOT_CHECKED} Something unrecorded may drive both the action and the outcome."
    if not bad:
        subject = "this estimate" if total == 1 else f"all {total} estimates"
        trust = f"Reliable as to overlap: the log has enough rows for {subject}. {caveat}"
        return Summary(answer, trust, "all", blocks, warnings)
    if bad < total:
        names = listed([name for name, e in estimates.items() if not e.diagnostics.reliable])
        trust = f"Reliable as to overlap: {total - bad} of {total} estimates, but not {names}."
        trust += f" {caveat}"
        return Summary(answer, trust, "some", blocks, warnings)
    trust = f"NOT RELIABLE: do not act on these numbers. The warnings say why. {NOT_CHECKED}"
    return Summary(answer, trust, "none", blocks, warnings)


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
