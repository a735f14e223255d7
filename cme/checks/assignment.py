"""Does the log look like the experiment that it is said to be?"""

from __future__ import annotations

import numpy as np
from scipy.special import ndtri

from cme.actions import ActionSpace, Discrete
from cme.data.columns import label_text
from cme.data.log import Log
from cme.data.units import by_cluster
from cme.errors import Argument, Message
from cme.findings import Finding

LEVEL = 1e-3  # of each test; the usual one for a sample ratio mismatch
MOST_ARMS = 20


def planned_shares(log: Log, space: ActionSpace) -> np.ndarray | None:
    """(K,): each arm's share of the rows, if the propensities give every row the same chances."""
    if log.propensity is None or not isinstance(space, Discrete) or space.n_cells > MOST_ARMS:
        return None
    action = log.action[log.sample]
    propensity = log.propensity[log.sample]
    shares = np.zeros(space.n_cells)
    shares[action] = propensity
    if not shares.all() or not np.allclose(shares[action], propensity):
        return None
    return shares / shares.sum()


def sample_ratio(log: Log, space: ActionSpace) -> list[Finding]:
    """A finding of a sample ratio mismatch: an arm's size is not what its propensity promises."""
    shares = planned_shares(log, space)
    if shares is None or not isinstance(space, Discrete):
        return []
    critical_z = _critical_z(n_tests=len(shares) - 1)
    for arm, share in enumerate(shares):
        excess = by_cluster(log.weights * ((log.action == arm) - share), log.groups)
        if abs(excess.sum()) > critical_z * np.linalg.norm(excess):
            problem = (
                f"Sample ratio mismatch: {label_text(space.levels[arm])!r} has "
                f"{share + excess.sum() / log.n_rows:.1%} of the rows, and its propensity promises "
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
    """A finding if a claimed experiment's arms differ in a column of `sample_x`, the encoded
    contexts of the log's sample. The estimate adjusts for those, so it may be right even so."""
    if not is_experiment(log, space) or not log.encoder.owners:
        return []
    column = _unbalanced_column(log, sample_x)
    if column is None:
        return []
    name = log.encoder.owners[column]
    problem = (
        f"The arms differ in column {name!r} beyond chance, so they were not assigned with even "
        "chances. That column is adjusted for, but whatever else moved the assignment is not."
    )
    return [Finding("not_randomized", problem, unreliable=log.propensity is not None)]


def depends_on_label(log: Log, space: ActionSpace, codes: np.ndarray, name: str) -> list[Finding]:
    """A finding if a claimed experiment's arms differ in a label that the estimate does not adjust
    for, such as the day. `codes` (n,) numbers the labels, and a trend in them counts too."""
    if not is_experiment(log, space):
        return []
    numbers = codes[log.sample, None]
    indicators = numbers == np.arange(numbers.max() + 1)
    if _unbalanced_column(log, np.hstack([indicators, numbers]).astype(np.float32)) is None:
        return []
    problem = Message(
        f"The arms' shares change with {name} beyond chance, as in a ramp-up. The average then "
        f"compares rows that differ in {name}. Add it to ",
        Argument("X"),
        ".",
    )
    return [Finding("assignment_changes", problem)]


def _critical_z(*, n_tests: int) -> float:
    """The two-sided critical value at `LEVEL`, with Bonferroni's correction."""
    return float(-ndtri(LEVEL / 2 / max(n_tests, 1)))


def _unbalanced_column(log: Log, columns: np.ndarray) -> int | None:
    """Of (n, d) `columns` on the log's sample, the one that goes most with an arm, if that is
    beyond chance. The statistic is their covariance with the arm's indicator, over its error."""
    weights = log.weights[log.sample]
    action = log.action[log.sample]
    groups = None if log.groups is None else log.groups[log.sample]
    centred = columns - np.average(columns, axis=0, weights=weights)
    z_by_arm = []
    for arm in np.unique(action)[1:]:
        in_arm = weights * ((action == arm) - np.average(action == arm, weights=weights))
        if groups is None:  # the error under the null, which a rare level cannot understate
            errors = np.sqrt(np.mean(in_arm**2) * np.einsum("nd,nd->d", centred, centred))
        else:
            errors = np.linalg.norm(by_cluster(in_arm[:, None] * centred, groups), axis=0)
        errors = np.maximum(errors, np.sqrt(in_arm**2 @ centred**2))  # or the sandwich's, if larger
        z_by_arm.append(np.abs(in_arm @ centred) / np.where(errors > 0, errors, np.inf))
    if not z_by_arm or np.max(z_by_arm) <= _critical_z(n_tests=np.size(z_by_arm)):
        return None
    return int(np.max(z_by_arm, axis=0).argmax())
