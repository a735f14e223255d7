"""A log as every nuisance reads it: its features Φ, its folds and its sample."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cme.actions import ActionSpace, Discrete
from cme.compute.blocks import InMemory
from cme.compute.design import Design
from cme.compute.products import Split
from cme.data.log import Log
from cme.data.population import Population
from cme.nuisance import sketch
from cme.nuisance.settings import Settings


@dataclass(frozen=True, eq=False)
class FeaturedLog:
    """A log with its features.

    Attributes:
        space: Encodes its actions.
        design: Stands for the logged rows' features Φ.
        folds: Each row's fold.
        cells: Each row's discrete action. Doses and slates all count as one.
        sample_x: The encoded contexts of the log's sample, in the sample's order.
    """

    log: Log
    space: ActionSpace
    settings: Settings
    design: Design
    folds: Split
    cells: Split
    sample_x: np.ndarray

    @property
    def is_plain(self) -> bool:
        """Whether there is nothing to adjust for, so that the fit is each action's mean."""
        return not self.log.encoder.labels and isinstance(self.space, Discrete)

    @cached_property
    def deviations(self) -> np.ndarray:
        """The encoded columns' standard deviations."""
        return self.sample_x.std(axis=0)

    def is_log(self, population: Population) -> bool:
        """Whether a population is the logged rows, however they are weighted."""
        return population.table is self.log.table

    def on(self, population: Population) -> tuple[Design, Split]:
        """A population's design, and the fold whose fit predicts each of its rows."""
        if self.is_log(population):
            return self.design, self.folds
        folds = Split(population.random_split(self.folds.shape[0]), self.folds.shape)
        source = population.table.source
        return replace(self.design, source=source, vectors=None, classes=folds), folds

    def sampled(self) -> SampleDesign:
        """A design that holds the log's sample. A short log's own is at hand, and serves."""
        sample = self.log.sample
        design = self.design
        n_rows = self.log.n_rows
        if len(sample) == n_rows or (design.is_kept and n_rows <= sketch.FEWEST_ROWS):
            return SampleDesign(design, rows=np.arange(n_rows), order=sample)
        assert design.vectors is not None and design.classes is not None
        of_sample = replace(
            design,
            source=InMemory(self.log.sample_frame),
            vectors=design.vectors[sample],
            classes=design.classes[sample],
        )
        return SampleDesign(of_sample, rows=sample, order=np.arange(len(sample)))


@dataclass(frozen=True, eq=False)
class SampleDesign:
    """The `design` of some logged `rows`. A result on them, indexed by `order`, is in the order of
    the log's sample."""

    design: Design
    rows: np.ndarray
    order: np.ndarray
