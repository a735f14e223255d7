"""From a column of --by to a subgroup for each row."""

import pandas as pd

from cme.data.columns import label_text
from cme.designs.one_step.effects import MAX_SUBGROUPS
from evaluation.report.wording import exact

MAX_NUMBERED_SUBGROUPS = 12


def subgroups(column: pd.Series) -> pd.Series:
    """A label for each row: its value or, among many numbers or dates, its quarter of them."""
    if column.dtype.kind in "iufM" and column.nunique() > MAX_NUMBERED_SUBGROUPS:
        edges = column.quantile([0.25, 0.5, 0.75], interpolation="lower").unique()
        quarter = pd.Series(edges.searchsorted(column), column.index).where(column.notna())
        ranges = column.groupby(quarter).agg(["min", "max"])
        text = "{:%Y-%m-%d}".format if column.dtype.kind == "M" else exact
        names = {
            key: f"{number}: {text(low)} to {text(high)}"
            for number, (key, low, high) in enumerate(ranges.itertuples(), 1)
        }
        column = quarter.map(names).rename(column.name)
    if column.nunique(dropna=False) > MAX_SUBGROUPS:
        raise ValueError(f"--by has over {MAX_SUBGROUPS} levels. Merge some of them in the file.")
    if column.hasnans:
        texts = ["(missing)" if pd.isna(value) else label_text(value) for value in column]
        return pd.Series(texts, column.index, name=column.name)
    return column
