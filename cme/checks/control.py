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


def control_rank(level: Label) -> int:
    """2 for a name that says control, 1 for one that suggests it, and else 0."""
    if not isinstance(level, str) or "=" in level:
        return 0
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", level).lower()  # parts the words of camelCase
    return 2 if _SURE.search(words) else int(bool(_LIKELY.search(words)))


def default_control(levels: Sequence[Label]) -> tuple[int, list[Finding]]:
    """The position of the level whose name says control, or else 0. If two names are as likely,
    the first is taken, and a finding says so."""
    ranks = list(map(control_rank, levels))
    best, *others = [i for i, rank in enumerate(ranks) if rank == max(ranks)]
    if not others or not ranks[best]:
        return best, []
    problem = Message(
        f"{levels[best]!r} is taken as the control, but {levels[others[0]]!r} sounds like one too. "
        "If it is, pass ",
        Argument("control", levels[others[0]]),
        ".",
    )
    return best, [Finding("control", problem, unreliable=False)]
