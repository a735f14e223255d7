"""From the estimates' diagnostics to what a summary says about trusting them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal

from cme import Estimate
from cme.errors import Message
from cme.results.diagnostics import NOT_CHECKED
from evaluation.report.blocks import Grounds, KeyFigure, Summary, Table
from evaluation.report.text.basis import OVERLAP, Premises
from evaluation.report.text.wording import listed

NOT_RELIABLE = "NOT RELIABLE"
DO_NOT_ACT = f"{NOT_RELIABLE}: do not act on these numbers. The warnings say why."
ANYTIME = "The intervals and verdicts hold however often you look, and whenever you stop."


def summarise(
    answer: str,
    estimates: Mapping[str, Estimate],
    blocks: Sequence[str | Table],
    *,
    key_figures: Sequence[KeyFigure],
    basis: Premises,
    details: Sequence[str | Table] = (),
    randomized: bool = False,
    json_answer: str = "",
) -> Summary:
    """An answer, with how far the estimates behind it can be trusted.

    Args:
        estimates: All that the answer shows, by the names that its warnings should give them.
        basis: What the study design checks and assumes.
        randomized: Says that the log was an experiment, for an estimator that was not told.
        json_answer: As in `Summary`.
    """
    diagnostics = [estimate.diagnostics for estimate in estimates.values()]
    reliable, verdict = _reliability(estimates, basis)
    assumption = " ".join(assumptions(estimates))
    if assumption == NOT_CHECKED and randomized:
        assumption = "The actions are taken to have been assigned at random."
    elif assumption == NOT_CHECKED and reliable != "none":
        assumption += " Something unrecorded may drive both the action and the outcome."
    is_anytime = all(estimate.is_anytime for estimate in estimates.values())
    on_looks = f" {ANYTIME}" if is_anytime and reliable != "none" else ""
    caveat = " That is no proof: see what is assumed." if reliable == "all" else ""
    return Summary(
        answer=answer,
        json_answer=json_answer,
        trust=f"{verdict} {assumption}{on_looks}",
        reliable=reliable,
        blocks=blocks,
        details=details,
        warnings=grouped_warnings(estimates),
        notes=list(dict.fromkeys(note for each in diagnostics for note in each.notes)),
        is_anytime=is_anytime,
        key_figures=key_figures,
        grounds=Grounds(
            verdict=verdict + caveat + on_looks,
            checked=basis.checked(estimates),
            assumed=basis.assumed,
        ),
    )


def assumptions(estimates: Mapping[str, Estimate]) -> list[str]:
    """What the estimates assume, once each. Of two lists that differ only in their last item, the
    second is cut to that item."""
    sentences, openings = [], set[str]()
    for text in dict.fromkeys(each.diagnostics.assumption for each in estimates.values()):
        opening, _, last_item = text.rpartition(", or that ")
        is_repeat = bool(opening) and opening in openings
        sentences.append(f"Some of these estimates assume that {last_item}" if is_repeat else text)
        openings.add(opening)
    return sentences


def _reliability(
    estimates: Mapping[str, Estimate], basis: Premises
) -> tuple[Literal["all", "some", "none"], str]:
    """How many of the estimates are reliable, and a sentence that says so."""
    unreliable = [name for name, each in estimates.items() if not each.reliable]
    total = len(estimates)
    checks = [OVERLAP] if OVERLAP in basis.checks else basis.checks
    opening = f"Reliable as to {' and '.join(check.name.lower() for check in checks)}"
    if not unreliable:
        subject = {1: "this estimate", 2: "both estimates"}.get(total, f"all {total} estimates")
        return "all", f"{opening}: the log has enough rows for {subject}."
    if len(unreliable) < total:
        count = f"{total - len(unreliable)} of {total} estimates"
        return "some", f"{NOT_RELIABLE} for {listed(unreliable)}. {opening}: {count}."
    return "none", DO_NOT_ACT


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
    return [one_line(texts, n_estimates=len(estimates)) for texts in groups.values()]


def one_line(texts: Mapping[str, str], *, n_estimates: int) -> str:
    """Like messages, by the names of their estimates, as one: the first, and who else has one.

    It names no estimate if all `n_estimates` have the very same message.
    """
    first, *others = texts
    if len(texts) == n_estimates and len(set(texts.values())) == 1:
        return texts[first]
    likewise = f" Likewise {listed(others)}." if others else ""
    return Message(f"{first}: ", texts[first], likewise)
