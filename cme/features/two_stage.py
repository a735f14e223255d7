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
from scipy.linalg import block_diag

from cme.compute.backend import Array, like, namespace
from cme.compute.nystrom import KernelColumns, Nystrom, pivot_landmarks
from cme.features.adaptive import CURVE_SCALE, INTERCEPT, LINEAR, SMOOTH, Features, Geometry, bumps
from cme.features.given import KernelFeatures
from cme.features.learned import LearnedFeatures
from cme.features.terms import Term, column_products
from cme.kernels import Matern

CONTEXT_BANDWIDTH = 2.5  # × the Gaussian's, for about the same range
CONTEXT_SMOOTHNESS = 1.5  # ν of the context's Matérn kernel
BANDWIDTH = 2.0  # of a variable's Matérn kernel, in standard deviations
SMOOTHNESS = 2.5  # its ν: a rougher one adds noise, and a smoother one misses bends
CURVES_A_COLUMN, MAX_CURVES = 20, 60  # the further curves are too faint to fit
KNOTS = 32  # at which a dose's curve may have a corner; an instrument cannot tell closer ones apart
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


@dataclass(frozen=True)
class MaternFeatures:
    """[1 | lines | k(x, landmarks) | bumps]: the default features, with a Matérn kernel k.

    That follows sharp bends better than the Gaussian, and a two-stage fit has no boosting to catch
    them. The kernel's columns are left unwhitened, since only a few mixes of them are needed.
    """

    default: Features
    basis: Nystrom

    @classmethod
    def of(cls, default: Features) -> MaternFeatures:
        kernel = Matern(CONTEXT_BANDWIDTH * default.smooth.bandwidth, CONTEXT_SMOOTHNESS)
        return cls(default, Nystrom(kernel, default.smooth.basis.landmarks, FAINT))

    @property
    def blocks(self) -> np.ndarray:
        others = self.default.blocks[self.default.blocks != SMOOTH]
        return np.sort(np.append(others, np.full(self.basis.columns.width, SMOOTH)))

    @property
    def width(self) -> int:
        return len(self.blocks)

    @property
    def whitener(self) -> np.ndarray:
        """The matrix that takes these features to the same with the kernel's Nyström features."""
        before, after = int(np.sum(self.blocks < SMOOTH)), int(np.sum(self.blocks > SMOOTH))
        return np.asarray(block_diag(np.eye(before), self.basis.whitener, np.eye(after)))

    def __call__(self, x: Array, v: Array) -> Array:
        xp = namespace(x)
        parts = [
            xp.full_like(x[:, :1], INTERCEPT),
            x @ like(self.default.linear, x),
            self.basis.columns(x),
            CURVE_SCALE * bumps(x @ like(self.default.directions, x)),
        ]
        return xp.concat(parts, axis=1)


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
        if isinstance(base, KernelFeatures):
            phi, pick = base(x, x[:, :0]), np.eye(base.width)
            axes = _curve_axes(phi, phi[:, :1], n_curves)
            return cls(base, linear=pick[:, :0], curves=np.hstack([pick[:, :1], pick]) @ axes)
        matern = MaternFeatures.of(base)
        phi, pick = matern(x, x[:, :0]), np.eye(matern.width)
        linear = pick[:, matern.blocks == LINEAR]
        if linear.shape[1] == x.shape[1]:  # else they are already principal directions
            linear = (linear * np.sqrt(base.relevance))[:, np.argsort(-base.relevance)]
        linear = linear[:, (phi @ linear).var(axis=0) > FAINT]
        line = np.hstack([pick[:, :1], linear])
        axes = _curve_axes(phi @ matern.whitener, phi @ line, n_curves)
        features = LearnedFeatures.fit(
            matern, Geometry.plain(base.relevance), found=list(terms), further_terms=[], z=x
        )
        return cls(features, linear=linear, curves=np.hstack([line, matern.whitener]) @ axes)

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
    takes [1, the columns, k(v, landmarks)] to the curves.
    """

    pick: np.ndarray
    median: np.ndarray
    bulk: np.ndarray
    kernel: KernelColumns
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
        n_curves = min(CURVES_A_COLUMN * k, MAX_CURVES)
        basis = Nystrom(kernel, pivot_landmarks(kernel, drawn_in, 2 * n_curves, rng), FAINT)
        line = np.column_stack([np.ones(len(v)), amounts])
        axes = _curve_axes(basis(drawn_in), line, n_curves)
        axes = block_diag(np.eye(1 + k), basis.whitener) @ axes
        return cls(pick, median, bulk, basis.columns, axes)

    def __call__(self, v: Array) -> Array:
        xp = namespace(v)
        amounts = v @ like(self.pick, v)
        drawn_in = xp.asinh((amounts - like(self.median, v)) / like(self.bulk, v))
        parts = [xp.ones_like(v[:, :1]), amounts, self.kernel(drawn_in)]
        return xp.concat(parts, axis=1) @ like(self.axes, v)


@dataclass(frozen=True)
class Corners:
    """What |dose − knot| adds to a line, for each of some `knots` at the dose's quantiles.

    `axes` takes [1, the dose, those distances] to features of equal variance, 1 in all. They are
    flat outside the doses' `span`: a knot near a common least dose makes them very steep there.
    """

    knots: np.ndarray
    span: tuple[float, float]
    axes: np.ndarray

    @classmethod
    def fit(cls, v: np.ndarray) -> Corners | None:
        """The corners of (n, k) values, or None unless they are one dose with inner values."""
        shares = (np.arange(KNOTS) + 0.5) / KNOTS
        knots = np.unique(np.quantile(v[:, 0], shares, method="nearest"))
        knots = knots[(knots > v.min()) & (knots < v.max())]
        if v.shape[1] > 1 or not len(knots):
            return None
        line, distances = np.column_stack([np.ones(len(v)), v]), np.abs(v - knots)
        axes = np.vstack([-np.linalg.lstsq(line, distances)[0], np.eye(len(knots))])
        variances = (np.hstack([line, distances]) @ axes).var(axis=0)
        axes /= np.sqrt(len(knots) * np.maximum(variances, FAINT))
        return cls(knots, span=(float(v.min()), float(v.max())), axes=axes)

    @property
    def to_distances(self) -> np.ndarray:
        """The matrix that takes these features to |dose − knot|, apart from a line."""
        return np.diag(1 / self.axes[2:].diagonal())

    def __call__(self, v: Array) -> Array:
        xp = namespace(v)
        v = xp.clip(v, *self.span)
        parts = [xp.ones_like(v), v, xp.abs(v - like(self.knots, v))]
        return xp.concat(parts, axis=1) @ like(self.axes, v)


class Variable(NamedTuple):
    """A variable's features: its `plain` columns, their `curves` and `corners`, the columns'
    products with the context's lines and with its curves, and the curves' products with both."""

    plain: Array
    curves: Array
    corners: Array
    by_lines: Array
    by_curves: Array
    curves_by_context: Array


@dataclass(frozen=True)
class VariableTerms:
    """Gives the features of one variable, which is some `columns` of the vectors."""

    columns: slice
    curves: Curves | None
    corners: Corners | None = None

    def __call__(self, context: Context, vectors: Array) -> Variable:
        xp, v = namespace(vectors), vectors[:, self.columns]
        most = PRODUCTS // v.shape[1]
        size = v.shape[1] ** -0.5
        curves = self.curves(v) if self.curves else v[:, :0]
        leading = [_leading(context.linear, BENT // 2), _leading(context.curves, BENT // 2)]
        return Variable(
            plain=v,
            curves=curves,
            corners=self.corners(v) if self.corners else v[:, :0],
            by_lines=column_products(size * v, _leading(context.linear, most)),
            by_curves=column_products(size * v, _leading(context.curves, most)),
            curves_by_context=column_products(
                _leading(curves, BENDING), xp.concat(leading, axis=1)
            ),
        )


class FeatureKinds(NamedTuple):
    """For each feature: its block's number, its `Part`, and its block's name in a `Context` or a
    `Variable`."""

    number: np.ndarray
    part: np.ndarray
    name: np.ndarray

    @property
    def are_plain(self) -> np.ndarray:
        """Which features are a variable's own columns."""
        return np.asarray(self.name == "plain")

    def of(self, part: Part, name: str) -> np.ndarray:
        """Which features are in one block."""
        return np.asarray((self.part == part) & (self.name == name))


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
            treatment=replace(treatment, corners=Corners.fit(variables[0])),
            instrument=instrument,
            outcome_proxy=proxy[0] if proxy else None,
            blocks=FeatureKinds(*np.empty((3, 0))),
        )
        # The features of one row show each block's width.
        one_row = unsized._parts(x[:1], np.hstack(variables)[:1])
        kinds = [
            (part, name, block.shape[1])
            for part, blocks in one_row.items()
            for name, block in blocks._asdict().items()
        ]
        parts, names, widths = map(np.array, zip(*kinds, strict=True))
        numbers = np.repeat(np.arange(len(widths)), widths)
        return replace(unsized, blocks=FeatureKinds(numbers, parts[numbers], names[numbers]))

    @property
    def width(self) -> int:
        return len(self.blocks.number)

    def _beside(self, context: Context, v: Array) -> Context:
        """What an instrument or a proxy interacts with. For proxies, that has the treatment too."""
        if self.outcome_proxy is None:
            return context
        linear = [v[:, self.treatment.columns], context.linear]
        return context._replace(linear=namespace(v).concat(linear, axis=1))

    def _of_model(self, context: Context, v: Array) -> dict[Part, Variable]:
        """The treatment's and the outcome proxy's features, for the vectors `v`."""
        parts = {Part.TREATMENT: self.treatment(context, v)}
        if self.outcome_proxy:
            parts[Part.OUTCOME_PROXY] = self.outcome_proxy(self._beside(context, v), v)
        return parts

    def _parts(self, x: Array, v: Array) -> dict[Part, Context | Variable]:
        """Each part's blocks, in the order of the features."""
        context = self.context(x)
        parts: dict[Part, Context | Variable] = {Part.CONTEXT: context}
        parts |= self._of_model(context, v)
        return parts | {Part.INSTRUMENT: self.instrument(self._beside(context, v), v)}

    def beyond(self, context: Context, v: Array) -> Array:
        """The features of the outcome model Φ that follow the context's own."""
        parts = self._of_model(context, v).values()
        return namespace(v).concat([block for blocks in parts for block in blocks], axis=1)

    def __call__(self, x: Array, v: Array) -> Array:
        parts = self._parts(x, v).values()
        return namespace(v).concat([block for blocks in parts for block in blocks], axis=1)
