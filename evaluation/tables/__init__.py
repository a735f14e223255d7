"""Users' log files, read into checked data frames.

pandas is loaded only when ``read_table`` is asked for, so that ``cme --help`` answers at once.
"""

from typing import TYPE_CHECKING, Any

from evaluation.tables.names import match_columns
from evaluation.tables.options import ReadOptions

if TYPE_CHECKING:
    from evaluation.tables.read import read_table

__all__ = ["ReadOptions", "match_columns", "read_table"]


def __getattr__(name: str) -> Any:
    if name == "read_table":
        from evaluation.tables.read import read_table

        return read_table
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
