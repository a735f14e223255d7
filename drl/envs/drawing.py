"""28 × 28 boolean frames, drawn for a batch at once from tables built on first use."""

from __future__ import annotations

from functools import cache

import numpy as np
from scipy.ndimage import zoom
from sklearn.datasets import load_digits

from drl.trajectories import Array

SIZE = 28
SQUARE = np.s_[..., :2, :2]
"""The corner of a frame that the paper lights in three frames of every five."""
_CENTRE = (SIZE - 1) / 2
_DOWN, _RIGHT = np.indices((SIZE, SIZE)) - _CENTRE


def pendulum(angle: Array) -> Array:
    """(n, 28, 28): a rod pinned at the centre, at each `angle` clockwise from upright."""
    table = _pendulums()
    return table[_nearest_turn(angle, len(table))]


def cart_pole(angle: Array, position: Array) -> Array:
    """(n, 28, 28): a pole at each `angle`, on a cart whose `position` runs from −1 to 1."""
    table = _cart_poles()
    place = np.rint((position + 1) / 2 * (len(table) - 1)).astype(int)
    return table[place, _nearest_turn(angle, table.shape[1])]


def rotated(images: Array, angle: Array) -> Array:
    """Each image turned clockwise by its angle, to the nearest degree and pixel."""
    sources = _rotations()
    flat = np.pad(images.reshape(len(images), -1), ((0, 0), (0, 1)))  # a dark pixel for outside
    offsets = np.arange(0, flat.size, flat.shape[1])[:, None, None]
    return flat.ravel().take(sources[_nearest_turn(angle, len(sources))] + offsets)


def corrupt(frames: Array, square: Array, flip: float, rng: np.random.Generator) -> Array:
    """Flip each bit with chance `flip`, then light the corner of each frame with a `square`."""
    noisy = frames ^ (rng.integers(0, 2**16, frames.shape, np.uint16) < round(flip * 2**16))
    noisy[SQUARE] |= square[..., None, None]
    return noisy


def small_digits() -> Array:
    """scikit-learn's digits at 20 × 20, in a margin like MNIST's."""
    return np.pad(zoom(load_digits().images, (1, 2.5, 2.5), order=1), ((0, 0), (4, 4), (4, 4)))


def _nearest_turn(angle: Array, turns: int) -> Array:
    """The index of the nearest of `turns` evenly spaced directions, where 0 is upright."""
    return np.rint(angle / (2 * np.pi) * turns).astype(int) % turns


def _turned_axes(turns: int, shift: float = 0.0) -> tuple[Array, Array]:
    """Each pixel's distance along, and across, each of `turns` evenly spaced directions. Both are
    (turns, 28, 28), from an origin `shift` pixels right of the centre."""
    angle = np.arange(turns)[:, None, None] * 2 * np.pi / turns
    right = _RIGHT - shift
    return (
        right * np.sin(angle) - _DOWN * np.cos(angle),
        right * np.cos(angle) + _DOWN * np.sin(angle),
    )


def _rods(turns: int, *, length: float, width: float, shift: float = 0.0) -> Array:
    """(turns, 28, 28): a rod with round ends in each direction, pinned `shift` pixels right of the
    centre."""
    along, across = _turned_axes(turns, shift)
    return (along - np.clip(along, 0, length)) ** 2 + across**2 <= (width / 2) ** 2


@cache
def _pendulums() -> Array:
    """(angles, 28, 28): every frame of the pendulum."""
    return _rods(1440, length=11.5, width=4)


@cache
def _cart_poles() -> Array:
    """(positions, angles, 28, 28): every frame of the cart and its pole."""
    frames = []
    for shift in np.linspace(-5, 5, 41):
        cart = (np.abs(_RIGHT - shift) <= 3) & (np.abs(_DOWN) <= 2)
        frames.append(cart | _rods(180, length=8, width=2.5, shift=shift))
    return np.stack(frames)


@cache
def _rotations() -> Array:
    """For each degree and pixel, the pixel it comes from; SIZE² stands for outside the frame."""
    along, across = _turned_axes(360)
    row, column = np.rint(_CENTRE - along).astype(int), np.rint(_CENTRE + across).astype(int)
    inside = (np.minimum(row, column) >= 0) & (np.maximum(row, column) < SIZE)
    return np.where(inside, row * SIZE + column, SIZE**2)
