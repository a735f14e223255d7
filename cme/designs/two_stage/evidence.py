"""A normal likelihood of some coefficients, and its evidence for each prior variance on them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cme.compute.ridge import Ridge

VARIANCES = 10 ** np.arange(-7, 2.1, 0.25)  # of a block's coefficients: from absent to unpenalised
ENTRY_EVIDENCE = 3.0  # in nats, for a block to enter; chance gives it about 1% of the time
PLAUSIBLE_EVIDENCE = 1.0  # below the best, within which a larger variance is allowed for


class Moments(NamedTuple):
    """The log likelihood of k coefficients h, as hᵀ signal − ½ hᵀ information h."""

    information: np.ndarray
    signal: np.ndarray

    def along(self, shapes: np.ndarray) -> Moments:
        """That of m coefficients a, where h = `shapes` · a for (k, m) shapes."""
        return Moments(shapes.T @ self.information @ shapes, shapes.T @ self.signal)

    def beside(self, shapes: np.ndarray) -> Moments:
        """That of h, if `shapes` · a is added to it, for a standard normal a."""
        across = shapes.T @ self.information
        shared = np.linalg.solve(across @ shapes + np.eye(len(across)), across)
        return Moments(
            information=self.information - across.T @ shared,
            signal=self.signal - shared.T @ (shapes.T @ self.signal),
        )

    def marginal(self, kept: np.ndarray, variances: np.ndarray) -> Moments:
        """That of the `kept` coefficients, with the others integrated out at their `variances`."""
        across = self.information[~kept][:, kept]
        shared = Ridge.factor(self.information[~kept][:, ~kept], 1 / variances[~kept]).solve(across)
        return Moments(
            information=self.information[kept][:, kept] - across.T @ shared,
            signal=self.signal[kept] - shared.T @ self.signal[~kept],
        )

    def evidence(self) -> np.ndarray:
        """The log marginal likelihood for each of `VARIANCES`, if all k coefficients share it."""
        information, axes = np.linalg.eigh(self.information)
        return np.sum(evidence_apart(information, axes.T @ self.signal), axis=1)

    def posterior(self, prior_root: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean of h and a root of its covariance, from a (k, m) root of the prior's."""
        information, axes = np.linalg.eigh(self.along(prior_root).information)
        root = prior_root @ axes / np.sqrt(1 + np.maximum(information, 0))
        return root @ (root.T @ self.signal), root


def evidence_apart(
    information: np.ndarray, signal: np.ndarray, variances: np.ndarray = VARIANCES
) -> np.ndarray:
    """The log marginal likelihoods of coefficients, each by itself. The first axis is `variances`.

    For information e and signal s, at a variance v it is ½ (v s² / (1 + v e) − log(1 + v e)).
    """
    ratio = 1 + np.multiply.outer(variances, np.maximum(information, 0))
    return np.asarray(np.multiply.outer(variances, signal**2) / ratio - np.log(ratio)) / 2


def best_and_plausible(evidence: np.ndarray) -> tuple[int, int]:
    """Two places in `VARIANCES`: the best if its evidence is clear, and else the least; and the
    largest that is nearly as likely as the best."""
    best = evidence.argmax() if evidence.max() > evidence[0] + ENTRY_EVIDENCE else 0
    return int(best), int(np.flatnonzero(evidence >= evidence.max() - PLAUSIBLE_EVIDENCE)[-1])
