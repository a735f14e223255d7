"""Baselines, log files, plots, reports and the command line.

Each name is imported on first use, so that importing this package loads neither pandas,
matplotlib nor torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evaluation import plots
    from evaluation.baselines import Baseline
    from evaluation.tables import ReadOptions, read_table

__all__ = ["Baseline", "ReadOptions", "plots", "read_table"]

_HOMES = {"Baseline": "baselines", "ReadOptions": "tables", "read_table": "tables"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
