"""Logs whose confounder is hidden, with an instrument or with proxies that can remove it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

from evaluation.simulated.random_worlds import RandomWorld

Curve = Callable[[np.ndarray], np.ndarray]

SHAPES: dict[str, Curve] = {
    "line": lambda dose: -0.8 * dose,
    "parabola": lambda dose: 0.4 * dose**2 - 0.8 * dose,
    "wave": lambda dose: 2 * np.sin(dose),
    "plateau": lambda dose: 2 * np.tanh(1.2 * dose),
    "kink": lambda dose: 1.5 * np.abs(dose),
}
_POPULATION = 200_000  # rows over which a truth with no closed form is averaged


@dataclass(frozen=True)
class InstrumentLog:
    """`truth` maps doses to the mean outcome if everyone got each. For an encouragement it speaks
    of the compliers, and gives their gain over no treatment."""

    X: np.ndarray | pd.DataFrame
    y: np.ndarray
    treatment: np.ndarray
    instrument: np.ndarray
    truth: Curve


@dataclass(frozen=True)
class ProxyLog:
    """`truth` maps treatments to the mean outcome if everyone got each."""

    X: np.ndarray | pd.DataFrame
    y: np.ndarray
    treatment: np.ndarray
    treatment_proxy: np.ndarray
    outcome_proxy: np.ndarray
    truth: Curve


def demand(n: int, seed: int, confounding: float = 0.5) -> InstrumentLog:
    """Airline tickets, after Hartford et al. (2017): the cost of fuel moves the price. The context
    is the time of year and the kind of customer."""

    def season(time: np.ndarray) -> np.ndarray:
        return 2 * ((time - 5) ** 4 / 600 + np.exp(-4 * (time - 5) ** 2) + time / 10 - 2)

    rng = np.random.default_rng(seed)
    time, kind = rng.uniform(0, 10, n), rng.integers(1, 8, n)
    fuel, shock, noise = rng.standard_normal((3, n))
    price = 25 + (fuel + 3) * season(time) + shock
    sales = 100 + (10 + price) * kind * season(time) - 2 * price
    sales += confounding * shock + np.sqrt(1 - confounding**2) * noise
    mean = 4 * season(np.linspace(0, 10, _POPULATION)).mean()
    X = np.column_stack([time, kind])
    return InstrumentLog(X, sales, price, fuel, lambda dose: 100 + (10 + dose) * mean - 2 * dose)


def cost_shock(
    n: int,
    seed: int,
    shape: str = "line",
    strength: float = 1.0,
    n_instruments: int = 1,
    leak: float = 0.0,
) -> InstrumentLog:
    """Shocks move a dose, whose effect is one of `SHAPES`. With "line" the whole world is linear.
    `leak` is the last shock's own effect on the outcome, which makes it no instrument."""
    rng = np.random.default_rng(seed)
    X, hidden = rng.standard_normal((n, 3)), rng.standard_normal(n)
    shocks = rng.standard_normal((n, n_instruments)) + 0.3 * X[:, :1]
    push = shocks.sum(axis=1) / np.sqrt(n_instruments)
    dose = strength * push + 0.4 * X[:, 1] + 0.7 * hidden + 0.3 * rng.standard_normal(n)
    y = SHAPES[shape](dose) + X[:, 0] - 0.5 * X[:, 1] + hidden + 0.5 * rng.standard_normal(n)
    if shape != "line":
        y += np.sin(1.5 * X[:, 1]) + 0.3 * dose * X[:, 2]
    return InstrumentLog(X, y + leak * shocks[:, -1], dose, shocks, SHAPES[shape])


def encouragement(n: int, seed: int, strength: float = 1.5, curved: bool = True) -> InstrumentLog:
    """An offer that depends on the context. Take-up depends on it, by `strength`, and on a hidden
    cause of the outcome. If `curved`, so does the effect, and the context acts through curves."""

    def draw(n: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        X, hidden = rng.standard_normal((n, 4)), rng.standard_normal(n)
        appetite = 0.5 * X[:, 1] + hidden + 0.5 * rng.standard_normal(n) - 0.8
        return X, hidden, appetite, 1 + curved * (0.5 * X[:, 1] + 0.5 * hidden)

    rng = np.random.default_rng(seed)
    X, hidden, appetite, effect = draw(n, rng)
    bend = curved * (np.abs(X[:, 0]) - 0.8)
    offer = rng.random(n) < expit(0.5 * X[:, 2] + bend)
    taken = appetite + strength * offer > 0
    y = effect * taken + X[:, 2] + 2 * bend + hidden + 0.5 * rng.standard_normal(n)

    def truth(dose: np.ndarray) -> np.ndarray:
        _, _, appetite, effect = draw(_POPULATION, np.random.default_rng(0))
        # With no strength there are no compliers; the limit is those on the brink.
        return dose * effect[(appetite <= 0) & (appetite + max(strength, 0.05) > 0)].mean()

    return InstrumentLog(X, y, taken.astype(int), offer.astype(int), truth)


def two_proxies(
    n: int,
    seed: int,
    continuous: bool = False,
    curved: bool = True,
    strength: float = 1.0,
    n_proxies: int = 1,
) -> ProxyLog:
    """A hidden cause, seen through `n_proxies` noisy columns of each kind. `strength` is how much
    of it the treatment proxies hold."""
    rng = np.random.default_rng(seed)
    X, hidden = rng.standard_normal((n, 3)), rng.standard_normal((n, 1))
    Z = strength * hidden + 0.3 * X[:, :1] + 0.5 * rng.standard_normal((n, n_proxies))
    W = hidden + 0.3 * X[:, 1:2] + 0.5 * rng.standard_normal((n, n_proxies))
    u = hidden[:, 0]
    pull = 0.7 * u + 0.4 * X[:, 0] + curved * 0.5 * (np.abs(u) - 0.8)
    if continuous:
        treatment, truth = pull + rng.standard_normal(n), SHAPES["wave" if curved else "line"]
    else:
        treatment, truth = (rng.random(n) < expit(1.5 * pull)).astype(int), np.asarray
    y = truth(treatment) + X[:, 0] - 0.5 * X[:, 1] + u + 0.5 * rng.standard_normal(n)
    y += curved * (0.8 * (u**2 - 1) + 0.3 * treatment * X[:, 2])
    return ProxyLog(X, y, treatment, treatment_proxy=Z, outcome_proxy=W, truth=truth)


def two_causes(n: int, seed: int, strength: float = 0.25) -> ProxyLog:
    """A linear world with two hidden causes, and a proxy of each kind for each. The second cause's
    treatment proxy holds only `strength` of it."""
    rng = np.random.default_rng(seed)
    X, hidden = rng.standard_normal((n, 3)), rng.standard_normal((n, 2))
    noise = rng.standard_normal((2, n, 2)) * [0.5, 1.0]
    Z, W, both = hidden * [1.0, strength] + noise[0], hidden + noise[1], hidden.sum(axis=1)
    treatment = (rng.random(n) < expit(0.7 * both + 0.4 * X[:, 0])).astype(int)
    y = treatment + X[:, 0] + both + 0.5 * rng.standard_normal(n)
    return ProxyLog(X, y, treatment, treatment_proxy=Z, outcome_proxy=W, truth=np.asarray)


def random_instrument(n: int, seed: int) -> InstrumentLog:
    """Each seed draws a new table, whose columns move both the instrument and the outcome. The
    dose's effect is one of `SHAPES`."""
    world, rng = RandomWorld(seed).confounders(n), np.random.default_rng(seed)
    hidden, shape = rng.standard_normal(n), list(SHAPES.values())[seed % len(SHAPES)]
    shock = 0.5 * world.exposure + rng.standard_normal(n)
    dose = rng.uniform(0.4, 1) * shock + 0.7 * hidden + 0.3 * rng.standard_normal(n)
    y = shape(dose) + world.outcome + hidden + 0.5 * rng.standard_normal(n)
    return InstrumentLog(world.X, y, dose, shock, lambda dose: shape(dose) + world.outcome.mean())


def random_proxies(n: int, seed: int) -> ProxyLog:
    """The same for a yes/no treatment that adds 1, with a hidden cause seen through two proxies."""
    world, rng = RandomWorld(seed).confounders(n), np.random.default_rng(seed)
    hidden, noise = rng.standard_normal(n), rng.uniform(0.4, 1.2, (2, 1)) * rng.normal(size=(2, n))
    treatment = (rng.random(n) < expit(0.7 * (hidden + world.exposure))).astype(int)
    y = treatment + world.outcome + hidden + 0.5 * rng.standard_normal(n)
    Z, W = hidden + noise[0], hidden + noise[1]
    return ProxyLog(world.X, y, treatment, treatment_proxy=Z, outcome_proxy=W, truth=np.asarray)
