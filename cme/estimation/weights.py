"""Balancing weights, and the direct term, for several requests in shared passes.

The weights start from sᵢ = π(aᵢ|xᵢ) · tiltᵢ and are wᵢ = sᵢ (1 + φᵢᵀθ), where for each cell
θ = (Φᵀ diag(s) Φ + λI)⁻¹ (μ − Φᵀs) and μ is the target's summed features. A last, small solve
makes them balance a few summaries exactly: the constant, the outcome models' predictions, and the
policy's affinity for the action.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cme.actions.targets import Target, thin
from cme.estimation.link import Link
from cme.estimation.model import OutcomeModel
from cme.estimation.regressor import Regressor
from cme.estimation.request import Request
from cme.estimation.ridge import by_key, products
from cme.estimation.scan import Block
from cme.linalg.backend import Array, Cholesky, double, like, namespace, to_host
from cme.linalg.blocks import one_blas_thread

RIDGE = 1.0
REGRESSOR_CALLS = 500_000
"""Predictions of the second model that one policy may cost; past it, actions are sampled."""


@dataclass(frozen=True, eq=False)
class Weighting:
    """`weights` is on the logged rows, with a mean of 1; `direct` is E_π m(x, a) on the population.

    `share` is π(logged action), and `outside` the mass beyond the log's range. `means` holds the
    columns' means: under the target, among the rows that match it, and after weighting.
    """

    weights: np.ndarray
    direct: np.ndarray
    share: np.ndarray
    outside: float
    cell_mass: np.ndarray
    means: np.ndarray


def kernel_predictions(block: Block, phi: Array, cells: np.ndarray, coefficients: Array) -> Array:
    """(n, cells): each row's prediction for each cell, by its own fold's coefficients."""
    backend = block.reader.backend
    return by_key(
        block["fold"],
        lambda f, rows: rows @ like(backend.take(coefficients[f, :, :, 0], cells), rows).T,
        phi,
    )


def _target_side(
    coefficients: Array,
    link: Link,
    regressor: Regressor | None,
    most: int,
    block: Block,
    index: int,
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    target: Target = block[f"target{index}"]
    xp, space, focus = block.reader.backend.xp, block.reader.space, block["focus"]
    weight, kernel = block.put(focus)[:, None], []
    mu = block.reader.backend.put(np.zeros((1, 1)))
    for phi, mass in block.layers(target):
        mu = mu + double((mass * weight).T @ phi)
        kernel.append(kernel_predictions(block, phi, target.cells, coefficients))
    predicted, mass = link(xp.concat(kernel, axis=1)), target.probabilities

    def expect(probabilities: np.ndarray) -> Array:
        return double(xp.sum(block.put(probabilities) * predicted, axis=1))

    mean, near = expect(mass), mass * target.affinities()
    other = mean
    if regressor:
        # Where actions are sampled, the kernel's predictions serve as a control variate.
        drawn = thin(mass, most, block["lottery"] * 997 % 1)
        rows, columns = np.nonzero(drawn)
        values = regressor.predict(
            block.x[rows], target.actions[rows, columns], block["fold"][rows]
        )
        total = np.bincount(rows, drawn[rows, columns] * values, len(mass))
        other = mean - expect(drawn) + like(total, mean)
    vectors = sum((focus * mass[:, s].sum(axis=1)) @ v for v, s in target.layers())
    cell_mass = np.zeros(space.n_cells)
    cell_mass[target.cells] = (focus @ mass).reshape(len(target.cells), -1).sum(axis=1)
    spread = like(np.zeros((space.n_cells, mu.shape[1])), mu)
    for position, cell in enumerate(target.cells.tolist()):
        spread[cell, :] = mu[position, :]
    totals = np.array([focus @ near.sum(axis=1), focus @ target.outside])
    near_total = xp.reshape(like(focus, mean) @ expect(near), (1,))
    sums = spread, cell_mass, totals, near_total, np.append(focus @ block.x, vectors)
    return sums, (xp.stack([mean, other], axis=1),)


def _log_side(block: Block, index: int) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """Φᵀ diag(s) Φ by cell. The constant feature puts Φᵀs in its first row."""
    policy, action = block.columns.get(f"on_log{index}"), block["action"]
    ones = np.ones(len(action))
    share, near = (
        (ones, ones) if policy is None else (policy.share(action), policy.affinity(action))
    )
    start, backend = share * block[f"tilt{index}"], block.reader.backend
    rows = np.flatnonzero(start)
    scaled = backend.take(block.phi, rows) * block.put(np.sqrt(start[rows]))[:, None]
    gram = products(block.cells[rows], block.reader.space.n_cells, scaled)
    return (gram,), (share.astype(np.float32), near.astype(np.float32))


def _summaries(predictions: np.ndarray, near: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(near)), predictions, near, near * predictions[:, 0]])


def _apply(
    thetas: list[Array], block: Block, index: int
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    start, backend = block[f"start{index}"], block.reader.backend
    theta = like(thetas[index], block.phi)
    lift = by_key(block.cells, lambda cell, phi: phi @ theta[cell, :], block.phi)
    weights = backend.put(start) * (1 + double(lift))
    z = np.hstack([block.x, block.reader.space.vectors(block["action"])])
    summaries = _summaries(block["predictions"], block[f"near{index}"])
    moments = z.T @ (start[:, None] * summaries), summaries.T @ (start[:, None] * summaries)
    tilt = block[f"tilt{index}"]
    matching = np.divide(start, tilt, out=np.zeros(len(start)), where=tilt > 0)
    matched = np.append(matching @ z, matching.sum())
    return (weights @ backend.put(np.hstack([z, summaries])), *moments, matched), (weights,)


def _each(
    steps: list[Any], count: int, block: Block
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    outputs = [step(block, index) for index in range(count) for step in steps]
    return tuple(s for o in outputs for s in o[0]), tuple(r for o in outputs for r in o[1])


def _split(items: Any, count: int) -> list[Any]:
    size = len(items) // count
    return [items[index * size : (index + 1) * size] for index in range(count)]


def _numbered(**lists: list[Any]) -> dict[str, Any]:
    pairs = ((name, pair) for name, items in lists.items() for pair in enumerate(items))
    return {f"{name}{index}": item for name, (index, item) in pairs if item is not None}


def solve_cells(gram: Array, right: Array, ridge: np.ndarray) -> Array:
    """(gram + ridge·I)⁻¹ right for each cell; zero for the cells whose ridge is zero."""
    solved = namespace(right).zeros_like(right)
    with one_blas_thread():
        for cell in np.flatnonzero(ridge).tolist():
            solved[cell, :] = Cholesky(gram[cell, ...], ridge[cell]).solve(right[cell, :])
    return solved


def cell_ridges(cells: np.ndarray, start: np.ndarray, n_cells: int) -> np.ndarray:
    """λ for each cell: `RIDGE` rows of the typical starting weight."""
    total = np.bincount(cells, start, n_cells)
    return RIDGE * np.bincount(cells, start**2, n_cells) / np.where(total > 0, total, 1)


def weigh(model: OutcomeModel, requests: list[Request]) -> list[Weighting]:
    """Answers requests that share a population."""
    log, population, count = model.log, requests[0].population, len(requests)
    n, m, cells = log.n_rows, population.table.n_rows, model.space.cells(log.action)
    target_side = partial(
        _target_side, model.coefficients, model.link, model.regressor, max(1, REGRESSOR_CALLS // m)
    )
    targets = _numbered(target=[r.target for r in requests])
    targets |= {"focus": population.focus, "lottery": population.lottery}
    logged = _numbered(on_log=[r.on_log for r in requests], tilt=[r.tilt for r in requests])
    if population.is_log:
        step = partial(_each, [target_side, _log_side], count)
        sums, rows = (
            _split(o, count) for o in model.scan.run("Balancing", step, **targets, **logged)
        )
    else:
        first = population.scan(model).run(
            "Predicting", partial(_each, [target_side], count), **targets
        )
        second = model.scan.run("Balancing", partial(_each, [_log_side], count), **logged)
        sums, rows = (
            [[*a, *b] for a, b in zip(_split(x, count), _split(y, count), strict=True)]
            for x, y in zip(first, second, strict=True)
        )

    starts, thetas = [], []
    for request, (mu, cell_mass, *_, gram), (_, share, _) in zip(requests, sums, rows, strict=True):
        start = share * request.tilt
        # Cells start at the same level, unless that would leave one out of the target's mix.
        totals = np.bincount(cells, start, len(cell_mass))
        level = np.full(len(totals), n / (start.sum() or 1.0))
        if request.on_log is None:
            level = cell_mass * n / m / np.where(totals > 0, totals, 1)
        starts.append(start * level[cells])
        gram = gram * like(level, gram)[:, None, None]
        ridges = request.firmness * cell_ridges(cells, starts[-1], len(totals))
        thetas.append(solve_cells(gram, mu * (n / m) - gram[:, 0, :] / 3, ridges))
    columns = _numbered(start=starts, near=[r[2] for r in rows], tilt=[r.tilt for r in requests])
    columns["predictions"] = model.predictions
    step = partial(_each, [partial(_apply, thetas)], count)
    moments, weights = model.scan.run("Weighting", step, **columns)
    return [
        _calibrate(model, *parts)
        for parts in zip(requests, sums, rows, starts, _split(moments, count), weights, strict=True)
    ]


def _calibrate(
    model: OutcomeModel,
    request: Request,
    sums: Any,
    rows: Any,
    start: np.ndarray,
    moments: Any,
    weights: np.ndarray,
) -> Weighting:
    (_, cell_mass, (near_total, outside), near_kernel, z_total, _), (direct, share, near) = (
        sums,
        rows,
    )
    n, m, focus = len(weights), len(direct), request.population.focus
    reached, z_summaries, square, matched = map(to_host, moments)
    wanted = np.array([m, *(focus @ direct), near_total, to_host(near_kernel)[0]]) * n / m
    # Few rows cannot carry more than the constant; an unknown policy has no affinity.
    rows_worth = start.sum() ** 2 / (start @ start or 1.0)
    used = 1 if rows_worth < 50 else 3 if request.on_log is None else 5
    square, d = square[:used, :used], len(z_total)
    gentle = np.diag(np.diag(square) * np.append(0, np.full(used - 1, 1e-3)))
    shift = np.linalg.lstsq(square + gentle, (wanted - reached[d:])[:used], rcond=1e-10)[0]
    weights = weights + start * (_summaries(model.predictions, near)[:, :used] @ shift)
    after = reached[:d] + z_summaries[:, :used] @ shift
    means = np.column_stack([z_total / m, matched[:-1] / (matched[-1] or 1.0), after / n])
    direct = model.centre + model.scale * (direct @ model.blend)
    return Weighting(weights, direct, share, outside / m, cell_mass / m, means)
