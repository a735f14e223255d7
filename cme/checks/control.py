"""Which level is the control, where the user names none."""

from __future__ import annotations

import re
from collections.abc import Sequence

from cme.data.columns import Label
from cme.errors import Argument, Message
from cme.findings import Finding

_SURE = re.compile(
    r"(?<![a-z])(controls?|ctrl|ctl|placebo|sham|untreated|unexposed|hold.?out|comparator)(?![a-z])"
)
_LIKELY = re.compile(
    r"^\W*(none|no|not|non|nothing|off|without|usual|standard|soc|default)(?![a-z])|"
    r"(?<![a-z])(baseline|wait.?list|reference|vehicle|usual)(?![a-z])"
)
# These words also describe people and places, as in "current smoker". So they count only alone, or
# before the name of something that is tried out.
_TRIED = r"[\W_]*(page|design|version|model|system|flow|policy|offer|price|care|drug|arm|group)?"
_IN_USE = re.compile(
    r"(old|current|existing|legacy|previous|original|incumbent|champion|classic|conventional|"
    rf"status.?quo|bau|before|pre|unchanged){_TRIED}"
)
_ON_TRIAL = re.compile(
    rf"(new|treatment|treated|test|variant|challenger|experimental|intervention){_TRIED}"
)
NO_ACTION = 2
"""The least `control_rank` of a name that says that nothing, or nothing special, was done."""


def _words(level: Label) -> str:
    """A level's name in lower case, with the words of camelCase parted. Other levels have none."""
    if not isinstance(level, str) or "=" in level:
        return ""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", level).lower()


def control_rank(level: Label) -> int:
    """3 for a name that says control, 2 for one that suggests it, 1 for one that says what is in
    use, such as "old", and else 0."""
    words = _words(level)
    if _SURE.search(words):
        return 3
    if _LIKELY.search(words):
        return NO_ACTION
    return int(bool(_IN_USE.fullmatch(words)))


def default_control(levels: Sequence[Label]) -> tuple[int, list[Finding]]:
    """The position of the level whose name says control, or else of the first whose name does not
    say that it is on trial, as "new" does. If two names are as likely, the first is taken, and a
    finding says so."""
    ranks = list(map(control_rank, levels))
    if not any(ranks):
        untried = (i for i, level in enumerate(levels) if not _ON_TRIAL.fullmatch(_words(level)))
        return next(untried, 0), []
    best, *others = [i for i, rank in enumerate(ranks) if rank == max(ranks)]
    if not others:
        return best, []
    problem = Message(
        f"{levels[best]!r} is taken as the control, but {levels[others[0]]!r} sounds like one too. "
        "If it is, pass ",
        Argument("control", levels[others[0]]),
        ".",
    )
    return best, [Finding("control", problem, unreliable=False)]
