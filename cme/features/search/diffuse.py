"""A test for confounding that is spread over more columns than any term can hold.

Customer segments, a deep tree of rules or a neural network are only partly fitted by terms on a few
columns, and no one further term is beyond chance. But what is left shows faintly in hundreds of
products of the fit's own parts and columns, in the outcome's residuals r and the action's residuals
s alike. With u those parts and columns, whitened, the test is of

    z = Σ fᵢ sᵢ / √Σ (fᵢ sᵢ)²,    fᵢ = Σ over the rows j of other folds of (uᵢᵀuⱼ)² rⱼ

The search for confounders that move both the same way, and then in opposite ways, leaves two sets
of residuals s. The score is the geometric mean of their z, so that it is large only if neither
search has used the pattern up.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from cme.compute.blocks import groups_of
from cme.data.units import by_cluster
from cme.features.search.fit import FitState, TermFit

LEADING = 18  # the strongest parts of the fit, and as many columns
SHRINKAGE = 0.3  # of a variance, added before whitening, since parts and columns overlap
FOLDS = 32  # which keep groups whole
CHANCE_Z = 2.0
ERRORS_A_Z = 2.0  # the bias for each unit of z past chance, as seen in simulated worlds


def diffuse_bias(
    fit: TermFit, state: FitState, *, action_residuals: list[np.ndarray], groups: np.ndarray | None
) -> float:
    """The bias that such confounding leaves, in an estimate's standard errors.

    It is `ERRORS_A_Z` × max(√(z₁ z₂) − `CHANCE_Z`, 0), for the z of each of the two (n,)
    `action_residuals`. `state` is the `fit` to the outcome, and `groups` labels rows that are not
    independent.
    """
    u = np.tanh(_parts_and_columns(fit, state))
    n = u.shape[1]
    u -= u.mean(axis=1, keepdims=True)
    u /= np.maximum(u.std(axis=1, keepdims=True), 1e-6)
    variances, axes = np.linalg.eigh((u @ u.T).astype(float) / n)
    u = (axes / np.sqrt(variances + SHRINKAGE)).T.astype(u.dtype) @ u

    # f is the quadratic form of Σ r u uᵀ, summed over the other folds.
    clusters = np.arange(n) if groups is None else np.unique_inverse(groups).inverse_indices
    weighted = u * (state.residuals / state.residual_std)
    total = weighted @ u.T
    f = np.empty(n)
    for _, rows in groups_of(clusters % FOLDS):
        own = u[:, rows]
        f[rows] = np.sum(((total - weighted[:, rows] @ own.T) @ own) * own, axis=0)

    products = np.array([by_cluster(f * s, clusters) for s in action_residuals])
    first, second = products.sum(axis=1) / np.maximum(np.linalg.norm(products, axis=1), 1e-30)
    z = max(first * second, 0) ** 0.5
    return float(ERRORS_A_Z * max(z - CHANCE_Z, 0))


def _parts_and_columns(fit: TermFit, state: FitState) -> np.ndarray:
    """(k, n), standardised: the fit's strongest terms of the context, their total with its lines,
    and the columns that count most in it."""
    sample = fit.sample
    importances = Counter(
        {t: size for t, size in fit.importances(state).items() if max(t.columns) < sample.n_context}
    )
    by_column = Counter[int]()
    for term, size in importances.items():
        by_column.update(dict.fromkeys(term.columns, size / len(term.columns)))
    parts = fit.parts(state)
    terms = [term for term, _ in importances.most_common() if term in parts][:LEADING]
    leading = [parts[term] for term in terms] + [fit.fitted_by(list(importances), state)]
    standardised = [part / (part.std() or 1.0) for part in leading]
    columns = [sample.values.z[:, j] for j, _ in by_column.most_common(LEADING)]
    return np.array(standardised + columns)
