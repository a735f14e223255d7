"""The features of one block of rows, and their products, on any device."""

from cme.compute.products.block import Block, Layered
from cme.compute.products.featurizer import Encode, FeatureMap, Featurizer
from cme.compute.products.mixing import Mixing
from cme.compute.products.split import Split

__all__ = ["Block", "Encode", "FeatureMap", "Featurizer", "Layered", "Mixing", "Split"]
