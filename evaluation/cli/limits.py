"""The flags that say what a rule's actions cost, and what it must keep to."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

UNIT = ""
"""In place of an action's name, for the cost of one unit of a dose."""


@dataclass(frozen=True)
class CostFlags:
    """By action: the `amounts` that are the same for all rows, and the `columns` of the others."""

    amounts: dict[str, float]
    columns: dict[str, str]

    @classmethod
    def parse(cls, texts: Sequence[str] | None) -> "CostFlags":
        """From texts such as `call=0.6` and `call=postage`; or for a dose `0.6` or `price`."""
        found = cls({}, {})
        for text in texts or []:
            action, sign, amount = (part.strip() for part in text.rpartition("="))
            expected = f"--cost takes ACTION=C, such as call=0.6, not {text!r}."
            if (sign and not action) or (not sign and len(texts or []) > 1):
                raise ValueError(expected)
            if re.search(r"=[\d.]+\s*[,;]", action):
                raise ValueError(f"--cost takes one action, not {text!r}. Repeat --cost for each.")
            if action in found.amounts or action in found.columns:
                raise ValueError(f"--cost names {action!r} twice. Keep one.")
            try:
                found.amounts[action] = float(amount)
            except ValueError:
                if not re.match(r"[^\W\d]", amount):  # a column's name starts with a letter
                    advice = "Write C as a plain number, with no unit and a point for decimals."
                    raise ValueError(f"{expected} {advice}") from None
                found.columns[action] = amount
        return found

    def check(self, *, are_doses: bool) -> None:
        is_for_doses = UNIT in self.amounts or UNIT in self.columns
        if is_for_doses and not are_doses:
            raise ValueError("--cost takes ACTION=C, such as call=0.6. C alone is for a dose.")
        if are_doses and not is_for_doses and (self.amounts or self.columns):
            raise ValueError("For a dose, --cost takes the cost of one unit, such as --cost 0.5.")

    @property
    def parameter(self) -> dict[str, float] | float | None:
        """As `PolicyLearner(cost=)` takes the amounts."""
        return self.amounts.get(UNIT, self.amounts or None)

    def table(self, frame: "pd.DataFrame") -> "pd.DataFrame | None":
        """As `fit(cost=)` takes the columns."""
        return named_by_action(frame, self.columns)


def named_by_action(frame: "pd.DataFrame", columns: dict[str, str]) -> "pd.DataFrame | None":
    """Some `columns`, each under the name of its action; None if there are none."""
    return frame[list(columns.values())].set_axis(list(columns), axis=1) if columns else None


def allowed_columns(prefix: str, names: Sequence[str], actions: Any) -> dict[str, str]:
    """By action, the one of a table's column `names` that is the `prefix` and then that action."""
    import numpy as np

    from cme.data.columns import find_labels, label_text

    matching = [name for name in names if name.startswith(prefix)]
    endings = np.array([name.removeprefix(prefix).strip() for name in matching], dtype=object)
    found = {}
    for action, place in zip(map(label_text, actions), find_labels(actions, endings), strict=True):
        if place < 0:
            raise ValueError(
                f"--allowed needs a column for each action, and {prefix + action!r} is missing."
            )
        found[action] = matching[place]
    return found


def parse_guardrails(texts: Sequence[str] | None) -> dict[str, tuple[float | None, float | None]]:
    """Each column's least and greatest mean, from texts such as `left=0.06` and `visits>=0.1`."""
    found: dict[str, tuple[float | None, float | None]] = {}
    for text in texts or []:
        parts = re.fullmatch(r"(.*?[^\s<>=])\s*(<=?|>=?|=)\s*([^<>=]+)", text.strip())
        try:
            bound = float(parts[3]) if parts else math.nan
        except ValueError:
            bound = math.nan
        if not (parts and math.isfinite(bound)):
            raise ValueError(
                f"--guardrail takes a column and a plain number, such as left=0.06 for a greatest "
                f"mean or 'visits>=0.1' for a least, not {text!r}."
            )
        least, greatest = found.get(parts[1], (None, None))
        is_floor = parts[2].startswith(">")
        if (least if is_floor else greatest) is not None:
            raise ValueError(f"--guardrail bounds {parts[1]!r} twice on one side. Keep one.")
        found[parts[1]] = (bound, greatest) if is_floor else (least, bound)
    return found
