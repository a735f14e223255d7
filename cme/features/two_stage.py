"""Features for the two-stage solve: a context's, and its terms with a few other variables.

Each block is linear, or what a kernel adds to the linear ones. So a penalty on a block takes away
curvature or interaction and nothing else, and with all of those gone the model is linear
two-stage least squares.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from cme.compute.backend import Array, like, namespace
from cme.compute.nystrom import Nystrom, choose_landmarks
from cme.features.adaptive import LINEAR, SMOOTH, Features, Geometry
from cme.features.given import KernelFeatures
from cme.features.learned import LearnedFeatures
from cme.features.terms import Term, column_products
from cme.kernels import Matern

CONTEXT_BANDWIDTH = 2.5  # × the Gaussian's, for about the same range
CONTEXT_SMOOTHNESS = 1.5  # ν of the context's Matérn kernel
BANDWIDTH = 2.0  # of a variable's Matérn kernel, in standard deviations
SMOOTHNESS = 2.5  # its ν: a rougher one adds noise, and a smoother one misses bends
LANDMARKS, CURVES_A_COLUMN, MAX_CURVES = 100, 20, 60  # the further curves are too faint to fit
BULK = 2.0  # interquartile ranges, beyond which tails are drawn in so as not to set the scale
PRODUCTS = 48  # in each block of products; the sums grow as the square of the width
BENDING = 4  # a variable's leading curves, whose size may change with the context
BENT = 16  # the context's features that may change it
FAINT = 1e-8  # a curve with less variance, from a kernel of size 1, is rounding


class Part(IntEnum):
    """Whose terms a feature is among. The instrument of a proximal fit is the treatment proxy."""

    CONTEXT, TREATMENT, OUTCOME_PROXY, INSTRUMENT = range(4)


def _curve_axes(features: np.ndarray, line: np.ndarray, most: int) -> np.ndarray:
    """The matrix that takes [line, features] to up to `most` curves of total variance 1.

    The curves are the leading principal components of the residuals of `features` (n, r) on `line`
    (n, k).
    """
    to_residuals = np.vstack([-np.linalg.lstsq(line, features)[0], np.eye(features.shape[1])])
    residuals = np.hstack([line, features]) @ to_residuals
    variances, axes = np.linalg.eigh(residuals.T @ residuals / len(residuals))
    kept = np.flatnonzero(variances > FAINT)[::-1][:most]
    return to_residuals @ axes[:, kept] / np.sqrt(variances[kept].sum())


def _leading(columns: Array, most: int) -> Array:
    return columns[:, : min(most, columns.shape[1])]


def _rougher(base: Features) -> Features:
    """The features with a Matérn kernel in place of the Gaussian.

    A two-stage fit has no boosting to catch sharp bends in the context.
    """
    kernel = Matern(CONTEXT_BANDWIDTH * base.smooth.bandwidth, CONTEXT_SMOOTHNESS)
    basis = Nystrom(kernel, base.smooth.basis.landmarks, FAINT)
    blocks = np.sort(np.append(base.blocks[base.blocks != SMOOTH], np.full(basis.rank, SMOOTH)))
    smooth = replace(base.smooth, basis=basis, centre=np.zeros(basis.rank))
    return replace(base, smooth=smooth, blocks=blocks)


class Context(NamedTuple):
    """A context's features. The `linear` ones and the `curves` have their weightiest first, and
    `found` holds the learned kernel's terms."""

    constant: Array
    linear: Array
    curves: Array
    found: Array


@dataclass(frozen=True)
class ContextFeatures:
    """The library's features of a context, regrouped as a `Context`."""

    features: LearnedFeatures | KernelFeatures
    linear: np.ndarray
    curves: np.ndarray

    @classmethod
    def fit(
        cls, base: Features | KernelFeatures, terms: Sequence[Term], x: np.ndarray, *, n_curves: int
    ) -> ContextFeatures:
        """Splits `base` into its lines and `n_curves` curves, and adds the learned `terms`.

        `x` holds some encoded contexts. `linear` and `curves` are matrices on the base features.
        """
        base = _rougher(base) if isinstance(base, Features) else base
        phi = base(x, x[:, :0])
        pick = np.eye(base.width)
        linear = pick[:, :0]
        if isinstance(base, Features):
            linear = pick[:, base.blocks == LINEAR]
            if linear.shape[1] == x.shape[1]:  # else they are already principal directions
                linear = (linear * np.sqrt(base.relevance))[:, np.argsort(-base.relevance)]
            linear = linear[:, (phi @ linear).var(axis=0) > FAINT]
        line = np.hstack([pick[:, :1], linear])
        curves = np.hstack([line, pick]) @ _curve_axes(phi, phi @ line, n_curves)
        if isinstance(base, KernelFeatures):
            return cls(base, linear, curves)
        geometry = Geometry.plain(base.relevance)
        return cls(
            LearnedFeatures.fit(base, geometry, found=list(terms), further_terms=[], z=x),
            linear,
            curves,
        )

    def __call__(self, x: Array) -> Context:
        phi = self.features(x, x[:, :0])
        base = phi[:, : len(self.curves)]
        is_extended = phi.shape[1] > base.shape[1]
        return Context(
            constant=namespace(x).ones_like(phi[:, :1]),
            linear=base @ like(self.linear, x),
            curves=base @ like(self.curves, x),
            found=phi[:, base.shape[1] :] if is_extended else phi[:, :0],
        )


@dataclass(frozen=True)
class Curves:
    """What a Matérn kernel adds to a line, along the columns of more than two values.

    `pick` selects those columns. Their tails are drawn in by asinh((v − median) / bulk), and `axes`
    takes [1, the columns, the kernel's features] to the curves.
    """

    pick: np.ndarray
    median: np.ndarray
    bulk: np.ndarray
    basis: Nystrom
    axes: np.ndarray

    @classmethod
    def fit(cls, v: np.ndarray, rng: np.random.Generator) -> Curves | None:
        """The curves for (n, k) values, or None if every column has two values at most."""
        pick = np.eye(v.shape[1])[:, [len(np.unique(column)) > 2 for column in v.T]]
        if not (k := pick.shape[1]):
            return None
        amounts = v @ pick
        first, median, third = np.quantile(amounts, [0.25, 0.5, 0.75], axis=0)
        bulk = BULK * np.where(third > first, third - first, 1.0)
        drawn_in = np.arcsinh((amounts - median) / bulk)
        kernel = Matern(BANDWIDTH * k**0.5 * drawn_in.std(axis=0), SMOOTHNESS)
        basis = Nystrom(kernel, choose_landmarks(drawn_in, LANDMARKS, rng), FAINT)
        line = np.column_stack([np.ones(len(v)), amounts])
        axes = _curve_axes(basis(drawn_in), line, min(CURVES_A_COLUMN * k, MAX_CURVES))
        return cls(pick, median, bulk, basis, axes)

    def __call__(self, v: Array) -> Array:
        xp = namespace(v)
        amounts = v @ like(self.pick, v)
        drawn_in = xp.asinh((amounts - like(self.median, v)) / like(self.bulk, v))
        parts = [xp.ones_like(v[:, :1]), amounts, self.basis(drawn_in)]
        return xp.concat(parts, axis=1) @ like(self.axes, v)


@dataclass(frozen=True)
class VariableTerms:
    """The features of one variable, which is some `columns` of the vectors.

    Its blocks are, simplest first: the columns; their curves; their products with the context's
    lines; those with the context's curves; and their curves' products with the context.
    """

    columns: slice
    curves: Curves | None

    def __call__(self, context: Context, vectors: Array) -> list[Array]:
        xp, v = namespace(vectors), vectors[:, self.columns]
        most = PRODUCTS // v.shape[1]
        size = v.shape[1] ** -0.5
        curves = self.curves(v) if self.curves else v[:, :0]
        leading = [_leading(context.linear, BENT // 2), _leading(context.curves, BENT // 2)]
        return [
            v,
            curves,
            column_products(size * v, _leading(context.linear, most)),
            column_products(size * v, _leading(context.curves, most)),
            column_products(_leading(curves, BENDING), xp.concat(leading, axis=1)),
        ]


class FeatureKinds(NamedTuple):
    """For each feature: its block's number, its `Part`, and whether it is a plain column."""

    number: np.ndarray
    part: np.ndarray
    linear: np.ndarray

    def plain(self, part: Part) -> np.ndarray:
        """Which features are the plain columns of a part."""
        return (self.part == part) & self.linear


@dataclass(frozen=True)
class TwoStageFeatures:
    """Both stages' features side by side, so that one Gram matrix holds all their sums.

    The vectors are the treatment, the instrument and the outcome proxy, if there is one.
    """

    context: ContextFeatures
    treatment: VariableTerms
    instrument: VariableTerms
    outcome_proxy: VariableTerms | None
    blocks: FeatureKinds

    @classmethod
    def fit(
        cls,
        context: ContextFeatures,
        x: np.ndarray,
        variables: list[np.ndarray],
        rng: np.random.Generator,
    ) -> TwoStageFeatures:
        """Chooses the features on some contexts `x`, and those rows' `variables` in order."""
        edges = np.cumsum([0, *(v.shape[1] for v in variables)]).tolist()
        treatment, instrument, *proxy = (
            VariableTerms(slice(start, end), Curves.fit(v, rng))
            for v, start, end in zip(variables, edges, edges[1:], strict=False)
        )
        unsized = cls(
            context=context,
            treatment=treatment,
            instrument=instrument,
            outcome_proxy=proxy[0] if proxy else None,
            blocks=FeatureKinds(*np.empty((3, 0))),
        )
        # The features of one row show each block's width. A part's first block is its plain one.
        one_row = unsized._parts(context(x[:1]), np.hstack(variables)[:1])
        kinds = [
            (part, place == 0, block.shape[1])
            for part, blocks in one_row.items()
            for place, block in enumerate(blocks)
        ]
        parts, is_linear, widths = map(np.array, zip(*kinds, strict=True))
        numbers = np.repeat(np.arange(len(widths)), widths)
        return replace(unsized, blocks=FeatureKinds(numbers, parts[numbers], is_linear[numbers]))

    @property
    def width(self) -> int:
        return len(self.blocks.number)

    def _parts(
        self, context: Context, v: Array, instrument: bool = True
    ) -> dict[Part, list[Array]]:
        """Each part's blocks of features, for the vectors `v`."""
        parts = {Part.CONTEXT: list(context), Part.TREATMENT: self.treatment(context, v)}
        if self.outcome_proxy:  # what a proxy says may depend on the treatment
            linear = [v[:, self.treatment.columns], context.linear]
            context = context._replace(linear=namespace(v).concat(linear, axis=1))
            parts[Part.OUTCOME_PROXY] = self.outcome_proxy(context, v)
        return parts | ({Part.INSTRUMENT: self.instrument(context, v)} if instrument else {})

    def joined(self, context: Context, v: Array, instrument: bool = True) -> Array:
        """All the features or, without the `instrument`'s, which come last, the outcome model's."""
        parts = self._parts(context, v, instrument).values()
        return namespace(v).concat([block for blocks in parts for block in blocks], axis=1)

    def __call__(self, x: Array, v: Array) -> Array:
        return self.joined(self.context(x), v)
