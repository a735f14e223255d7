"""A test for confounding that is spread over more columns than any term can hold.

Customer segments, a deep tree of rules or a neural network are only partly fitted by terms on a few
columns, and no one further term is beyond chance. But what is left shows faintly in each of a
Gaussian kernel's many directions, in the outcome's residuals r and the action's residuals s alike:

    z = Σ fᵢ sᵢ / √Σ (fᵢ sᵢ)²

Here fᵢ is the kernel's regression of r on the other rows, with the terms regressed out. The kernel
reads the columns and the terms' fitted values, since much of what is missed depends on how the
terms combine.
"""

from __future__ import annotations

import numpy as np

from cme.compute.ridge import Ridge
from cme.features.adaptive import AXIS_ROWS, GaussianFeatures
from cme.features.search.found import FoundTerms
from cme.features.search.selection import LEAST_PENALTY
from cme.features.terms import Values

TESTED_ROWS = 20_000  # at most: a pattern that matters shows on fewer
RANK = 160  # landmarks of the kernel
CHANCE_Z = 2.0
ERRORS_A_Z = 2.5  # the bias for each unit of z past chance, as seen in simulated worlds
WIDE_SHARE = 0.1  # of the kernel's variance, that lies beyond its landmarks in ten or so columns


def diffuse_bias(
    found: FoundTerms, *, x: np.ndarray, rows: np.ndarray, rng: np.random.Generator
) -> float:
    """The bias that such confounding leaves, in an estimate's standard errors.

    `x` holds the search's (n, d) encoded contexts, and `rows` numbers independent ones among them.
    The test sees only a little of the bias, so what passes chance is scaled up. It counts for less
    in few columns, where the model's own Gaussian kernel can hold most of the pattern.
    """
    if found.action_residuals is None:
        return 0.0
    rows = rows[:TESTED_ROWS]
    x = x[rows].astype(np.float32)
    d = x.shape[1]
    values = Values(x)
    terms = {term: term(values) for term in found.terms if max(term.columns) < d}

    # The columns and the fitted values each get half of the kernel's distances.
    parts = _fitted_parts(found, values)
    stds = parts.std(axis=0)
    z = np.hstack([x, parts[:, stds > 0] / stds[stds > 0]])
    of_columns = found.geometry(x, n_context=d).relevance
    relevance = np.append(of_columns / of_columns.sum(), stds[stds > 0] / (stds.sum() or 1.0))
    kernel = GaussianFeatures.fit(z[:AXIS_ROWS].astype(float), relevance, RANK, rng)
    phi = kernel(z)
    beyond_landmarks = 1 - np.mean(np.sum((phi[:AXIS_ROWS] + kernel.centre) ** 2, axis=1))

    known = np.concatenate([x.T, *terms.values()])
    smoothed = _smoothed(_regressed_out(phi, known), found.residuals[rows].astype(np.float32))
    products = smoothed * found.action_residuals[rows]
    score = abs(products.sum()) / (np.linalg.norm(products) or 1.0)
    share = np.clip(beyond_landmarks / WIDE_SHARE, 0, 1)
    return float(share * ERRORS_A_Z * max(score - CHANCE_Z, 0))


def _fitted_parts(found: FoundTerms, values: Values) -> np.ndarray:
    """(n, k): what each term of the context adds to the outcome's fit, and their total with the
    lines."""
    n, d = values.z.shape
    parts = []
    total = np.zeros(n, np.float32)
    for term, coefficients in found.outcome.coefficients.items():
        if max(term.columns) < d:
            part = coefficients[0].astype(np.float32) @ term(values)
            total += part
            if not term.is_line:
                parts.append(part)
    return np.column_stack([*parts, total])


def _regressed_out(phi: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The residuals of (n, r) features, on a constant and the (p, n) `known` ones."""
    known = known - known.mean(axis=1, keepdims=True)
    known /= np.maximum(known.std(axis=1, keepdims=True), 1e-6)
    ridge = Ridge.factor((known @ known.T).astype(float), LEAST_PENALTY + 1e-5 * len(phi))
    slopes = ridge.solve((known @ phi).astype(float))
    return phi - phi.mean(axis=0) - known.T @ slopes.astype(np.float32)


def _smoothed(phi: np.ndarray, r: np.ndarray) -> np.ndarray:
    """fᵢ = Σ over j ≠ i of Hᵢⱼ rⱼ, for features Φ (n, k) and H = Φ (ΦᵀΦ + λI)⁻¹ Φᵀ.

    λ is the median eigenvalue, so that about half of the kernel's directions count in full.
    """
    sizes, axes = np.linalg.eigh((phi.T @ phi).astype(float))
    penalty = max(np.median(sizes), LEAST_PENALTY)
    root = phi @ (axes / np.sqrt(np.maximum(sizes, 0) + penalty)).astype(np.float32)
    return root @ (r @ root) - np.vecdot(root, root) * r
