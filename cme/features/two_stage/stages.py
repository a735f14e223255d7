"""The features of both stages: the context's, each variable's, and their products."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from cme.compute.backend import Array, namespace
from cme.features.terms import column_products
from cme.features.two_stage.context import Context, ContextFeatures
from cme.features.two_stage.curves import Corners, Curves

PRODUCTS = 48  # in each block of products; the sums grow as the square of the width
BENDING = 4  # a variable's leading curves, whose size may change with the context
BENT = 16  # the context's features that may change it


class Part(IntEnum):
    """Whose terms a feature is among. The instrument of a proximal fit is the treatment proxy."""

    CONTEXT, TREATMENT, OUTCOME_PROXY, INSTRUMENT = range(4)


def _leading(columns: Array, most: int) -> Array:
    return columns[:, : min(most, columns.shape[1])]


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
