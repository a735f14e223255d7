"""A default control that is probably not the one meant."""

from __future__ import annotations

import re
from collections.abc import Sequence

from cme.data.columns import Label
from cme.errors import Argument, Message
from cme.findings import Finding

_CONTROL = re.compile(
    r"(?<![a-z])(controls?|ctrl|ctl|placebo|sham|none|no|not|nothing|off|untreated|unexposed|"
    r"baseline|hold.?out|usual|standard|soc|wait.?list|reference|comparator|vehicle|default)"
    r"(?![a-z])"
)


def _says_control(level: Label) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(level)).lower()
    return isinstance(level, str) and "=" not in level and bool(_CONTROL.search(words))


def misnamed_control(levels: Sequence[Label]) -> list[Finding]:
    """`levels` are sorted, so the first is the default."""
    named = [level for level in levels if _says_control(level)]
    if not named or named[0] == levels[0]:
        return []
    problem = (
        f"{levels[0]!r} is taken as the control because it sorts first, but {named[0]!r} sounds "
        "like the control. If it is, the effect's sign is turned: pass "
    )
    return [Finding("control", Message(problem, Argument("control", named[0]), "."), False)]
