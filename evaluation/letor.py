"""Learning-to-rank files in the LETOR and MSLR format."""

from __future__ import annotations

from os import PathLike
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_svmlight_file


class Documents(NamedTuple):
    """One row for each pair of a query and a document."""

    features: np.ndarray
    relevance: np.ndarray
    query: np.ndarray


def read_letor(path: str | PathLike[str], n_features: int | None = None) -> Documents:
    """Reads lines such as `2 qid:10 1:0.03 2:0.5 # comment`, plain or gzipped.

    Give `n_features` if a file may leave out trailing features that are zero.
    """
    expected = "Each line must read `relevance qid:N 1:value 2:value ...`."
    try:
        features, relevance, query = load_svmlight_file(
            str(path), n_features=n_features, dtype=np.float32, zero_based=False, query_id=True
        )
    except ValueError as error:
        raise ValueError(f"{path} is not a LETOR file: {error}. {expected}") from None
    if not len(query) or len(query) != len(relevance):
        raise ValueError(f"{path} has no lines, or lines without a query. {expected}")
    return Documents(features.toarray(), relevance, query)
