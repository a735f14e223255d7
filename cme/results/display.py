"""Results in a terminal, in a notebook, and as plain data."""

from __future__ import annotations

import html
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from cme.compute.backend import to_host
from cme.errors import Argument, InputError

Json = dict[str, Any]
"""A result as plain data."""
MOST_PLACES, LARGEST = 8, 1e15  # past this many decimals, or this size, an exponent is clearer


def printable(text: object) -> str:
    """Text with its control characters spelled out, so that a terminal does not act on them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def shown(value: float, digits: int = 4) -> str:
    """A number to some significant digits, with no exponent unless it is extreme."""
    if not 10.0**-MOST_PLACES < abs(value) < LARGEST:
        return f"{value:z.{digits}g}"
    places = digits - 1 - int(np.floor(np.log10(abs(value))))
    text = f"{value:z,.{max(places, 0)}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def rounded(value: float, stderr: float) -> str:
    """A number to the second digit of its standard error."""
    if not 0 < stderr < np.inf:
        return shown(value, 6)
    places = 1 - int(np.floor(np.log10(stderr)))
    if places > MOST_PLACES or stderr >= LARGEST:
        return shown(value)
    return f"{value:z,.{max(places, 0)}f}"


def pvalue_text(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.2g}"


def plain(value: Any) -> Any:
    """Data as JSON can hold it: Python scalars, lists and dicts, with None for a non-number."""
    if isinstance(value, pd.DataFrame):
        return plain(value.rename_axis(value.index.name or "name").reset_index().to_dict("records"))
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not np.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


class Result:
    """A result says what it is in `lines`, the first of which is its headline."""

    def lines(self) -> list[str]:
        raise NotImplementedError

    def to_dict(self) -> Json:
        raise NotImplementedError

    def to_frame(self) -> pd.DataFrame:
        """One row, with the single values of `to_dict`."""
        items = self.to_dict().items()
        return pd.DataFrame([{k: v for k, v in items if not isinstance(v, list | dict)}])

    def __repr__(self) -> str:
        return "\n  ".join(map(printable, self.lines()))

    def _repr_html_(self) -> str:
        first, *rest = map(html.escape, self.lines())
        items = "".join(f"<li>{line}</li>" for line in rest)
        # Notebooks typeset whatever stands between dollar signs, unless told not to.
        return f'<div class="tex2jax_ignore mathjax_ignore"><b>{first}</b><ul>{items}</ul></div>'


def check_level(level: ArrayLike, name: str = "level") -> np.ndarray:
    """One probability or several, each strictly between 0 and 1. `name` is the argument's."""
    array = np.asarray(to_host(level), dtype=float)
    if not np.all((array > 0) & (array < 1)):
        raise InputError(Argument(name), f" must lie between 0 and 1, such as 0.95, not {level!r}.")
    return array
