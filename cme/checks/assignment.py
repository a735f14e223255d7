"""Does the log look like the experiment that it is said to be?"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from cme.actions import ActionSpace, Discrete
from cme.data.columns import Label, label_text
from cme.data.log import Log
from cme.data.units import by_cluster
from cme.errors import Argument, Message
from cme.findings import Finding

LEVEL = 1e-3  # of each test; the usual one for a sample ratio mismatch
MOST_ARMS = 20


def planned_shares(log: Log, space: ActionSpace) -> np.ndarray | None:
    """Each arm's, if the propensities say that every row had the same chances."""
    if log.propensity is None or not isinstance(space, Discrete) or space.n_cells > MOST_ARMS:
        return None
    action, propensity = log.action[log.sample], log.propensity[log.sample]
    shares = np.zeros(space.n_cells)
    shares[action] = propensity
    return (
        shares / shares.sum() if shares.all() and np.allclose(shares[action], propensity) else None
    )


def sample_ratio(log: Log, space: ActionSpace) -> list[Finding]:
    """A sample ratio mismatch: an arm's size is not what its propensity promises."""
    if (shares := planned_shares(log, space)) is None or not isinstance(space, Discrete):
        return []
    for arm, share in enumerate(shares):
        terms = by_cluster(log.weights * ((log.action == arm) - share), log.groups)
        if abs(terms.sum()) > _critical(len(shares) - 1) * np.linalg.norm(terms):
            problem = (
                f"Sample ratio mismatch: {label_text(space.levels[arm])!r} has "
                f"{share + terms.sum() / log.n_rows:.1%} of the rows, and its propensity promises "
                f"{share:.1%}. Rows were lost or assigned by another rule, which can bias any "
                "answer. Find the cause; if the plan was another, give its propensities."
            )
            return [Finding("sample_ratio", problem)]
    return []


def is_experiment(log: Log, space: ActionSpace) -> bool:
    """Whether the user says that all the rows had the same chances."""
    if not isinstance(space, Discrete) or not 1 < space.n_cells <= MOST_ARMS:
        return False
    if log.propensity is None:
        return log.randomized and not (log.sources or log.periods or log.allowed is not None)
    return planned_shares(log, space) is not None


def depends_on_context(log: Log, space: ActionSpace, sample_x: np.ndarray) -> list[Finding]:
    """The estimate adjusts for the context, so it may be right all the same."""
    if not is_experiment(log, space) or not log.encoder.owners:
        return []
    if (name := _telling(log, sample_x, log.encoder.owners)) is None:
        return []
    problem = (
        f"The arms differ in column {name!r} beyond chance, so they were not assigned with even "
        "chances. That column is adjusted for, but whatever else moved the assignment is not."
    )
    return [Finding("not_randomized", problem, unreliable=log.propensity is not None)]


def depends_on_label(log: Log, space: ActionSpace, codes: np.ndarray, name: str) -> list[Finding]:
    """For a label of each row, such as its day, which the estimate does not adjust for."""
    own = codes[log.sample, None]
    levels = np.arange(own.max() + 1)
    columns = np.hstack([own == levels, own]).astype(np.float32)
    if not is_experiment(log, space) or _telling(log, columns, [name] * columns.shape[1]) is None:
        return []
    problem = Message(
        f"The arms' shares change with {name} beyond chance, as in a ramp-up. The average then "
        f"compares rows that differ in {name}. Add it to ",
        Argument("X"),
        ".",
    )
    return [Finding("assignment_changes", problem)]


def _critical(n_tests: int) -> float:
    return float(-ndtri(LEVEL / 2 / max(n_tests, 1)))


def _telling(log: Log, columns: np.ndarray, names: Sequence[Label]) -> Label:
    """Of some columns of the log's sample, the name of one that goes with an arm beyond chance."""
    rows, sizes = log.sample, []
    weights, action = log.weights[rows], log.action[rows]
    groups = None if log.groups is None else log.groups[rows]
    centred = columns - np.average(columns, axis=0, weights=weights)
    for arm in np.unique(action)[1:]:
        pull = weights * ((action == arm) - np.average(action == arm, weights=weights))
        if groups is None:  # the variance under the null, which a rare level cannot understate
            errors = np.sqrt(np.mean(pull**2) * np.einsum("nd,nd->d", centred, centred))
        else:
            errors = np.linalg.norm(by_cluster(pull[:, None] * centred, groups), axis=0)
        errors = np.maximum(errors, np.sqrt(pull**2 @ centred**2))
        sizes.append(np.abs(pull @ centred) / np.where(errors > 0, errors, np.inf))
    if not sizes or np.max(sizes) <= _critical(np.size(sizes)):
        return None
    return names[int(np.max(sizes, axis=0).argmax())]
