"""The same estimator on many functions of the outcome: a CDF's steps, a kernel's features."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from cme.actions.targets import Target
from cme.estimation.counterfactual import Counterfactual
from cme.estimation.model import predict_logged
from cme.estimation.ridge import by_key, products
from cme.estimation.scan import Block
from cme.linalg.backend import Array, like, segment_sum, to_host

BUCKETS = 2_048
"""Groups are merged at random into at most this many. Their sums stay independent, so the
covariance is still right, and nothing of size rows × functions is ever held."""

Transform = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Means:
    """Means (m,), and independent terms (buckets, m) whose termsᵀterms is their covariance."""

    values: np.ndarray
    terms: np.ndarray


def multipliers(n_draws: int, n_terms: int, seed: int) -> np.ndarray:
    """Random signs for a wild bootstrap, (n_draws, n_terms)."""
    return np.random.default_rng(seed).integers(2, size=(n_draws, n_terms)) * 2.0 - 1


def bucketed(terms: np.ndarray) -> np.ndarray:
    """One value's independent terms, merged into at most `BUCKETS`."""
    return np.bincount(np.arange(len(terms)) % BUCKETS, terms)


def _buckets(lottery: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    units = (lottery * len(lottery)).astype(np.int64) if groups is None else groups
    return (units % BUCKETS).astype(np.int16)


def _cross(transform: Transform, n_keys: int, block: Block) -> tuple[tuple[Array, ...], tuple[()]]:
    values = transform(block["y"])
    return (
        products(block.keys, n_keys, block.phi, block.put(values)),
        np.sum(values**2, axis=0),
    ), ()


def _direct(coefficients: Array, block: Block, target: Target) -> Array:
    """E_π of the fitted functions, (n, m)."""
    xp = block.reader.backend.xp

    def fold_part(fold: int, phi: Array, mass: Array) -> Array:
        cells = enumerate(target.cells.tolist())
        return sum(
            mass[:, i : i + 1] * (phi @ like(coefficients[fold, c, ...], phi)) for i, c in cells
        )

    total = xp.zeros_like(block.put(np.zeros((1, 1))))
    for phi, mass in block.layers(target):
        total = total + by_key(block["fold"], fold_part, phi, mass)
    return total


def _direct_sums(coefficients: Array, block: Block) -> tuple[tuple[Array, ...], tuple[()]]:
    focus, targets = block.put(block["focus"])[:, None], _numbered(block, "target")
    parts = (focus * _direct(coefficients, block, target) for target in targets)
    return tuple(segment_sum(part, block["bucket"], BUCKETS) for part in parts), ()


def _correction_sums(
    transform: Transform, coefficients: Array, block: Block
) -> tuple[tuple[Array, ...], tuple[()]]:
    residuals = block.put(transform(block["y"])) - predict_logged(block, coefficients)
    parts = (block.put(weights)[:, None] * residuals for weights in _numbered(block, "weights"))
    return tuple(segment_sum(part, block["bucket"], BUCKETS) for part in parts), ()


def _numbered(block: Block, name: str) -> list[Array]:
    return [column for key, column in block.columns.items() if key.startswith(name)]


def _centred(transform: Transform, centre: np.ndarray, y: np.ndarray) -> np.ndarray:
    return transform(y) - centre


def estimate_means(
    parts: Sequence[Counterfactual], transform: Transform, y: np.ndarray
) -> list[Means]:
    """E[transform(Y)] under counterfactuals that share a model and a population."""
    model, population = parts[0].model, parts[0].request.population
    log, backend = model.log, model.settings.backend
    centre = transform(y[log.sample]).mean(axis=0)
    transform = partial(_centred, transform, centre)
    step = partial(_cross, transform, model.n_folds * model.space.n_cells)
    (cross, squares), _ = model.scan.run("Fitting the distribution", step, y=y)
    cross, few = (
        model.by_fold(cross),
        np.unique(np.linspace(0, len(centre) - 1, 7).astype(int)[1:-1]),
    )
    tuning = backend.xp.take(cross, backend.put(few, None), axis=3)
    penalties = model.ridge.tune(tuning, float(squares[few].sum()))[0]
    coefficients = model.ridge.coefficients(cross, penalties)

    own, theirs = _buckets(log.lottery, log.groups), _buckets(population.lottery, population.groups)
    targets = {f"target{i}": part.request.target for i, part in enumerate(parts)}
    step = partial(_direct_sums, coefficients)
    directs, _ = population.scan(model).run(
        "Predicting the distribution", step, bucket=theirs, focus=population.focus, **targets
    )
    weights = {f"weights{i}": part.weights for i, part in enumerate(parts)}
    step = partial(_correction_sums, transform, coefficients)
    corrections, _ = model.scan.run("Correcting the distribution", step, y=y, bucket=own, **weights)

    share = np.bincount(theirs, population.focus, BUCKETS)[:, None] / len(theirs)
    sizes = np.bincount(own, minlength=BUCKETS)
    results = []
    for direct, correction in zip(directs, corrections, strict=True):
        direct, correction = to_host(direct) / len(theirs), to_host(correction) / len(own)
        values = direct.sum(axis=0) + correction.sum(axis=0)
        if population.is_log:
            terms = (direct + correction - share * values)[sizes > 0]
        else:
            correction -= sizes[:, None] / len(own) * correction.sum(axis=0)
            terms = np.vstack([correction[sizes > 0], direct - share * direct.sum(axis=0)])
        results.append(Means(values + centre, terms))
    return results
