"""Brings the tensors of an earlier format version up to the present one."""

from __future__ import annotations

import torch
from torch import Tensor


def upgraded(tensors: dict[str, Tensor], version: int) -> dict[str, Tensor]:
    """The tensors that today's networks need to give the file's own answers."""
    added = {}
    if version < 3:  # an image's surprises had no steady part, and one size a cell
        for name in tensors:
            if name.endswith("surprises.axes"):
                prefix = name.removesuffix("axes")
                added[prefix + "biases"] = torch.zeros_like(tensors[prefix + "centres"])
                added[prefix + "slopes"] = torch.zeros_like(tensors[name])
                added[prefix + "minors"] = tensors[name][..., :0]
                added[prefix + "swells"] = torch.tensor([1.0, 0.0]).repeat(len(tensors[name]), 1)
    return tensors | added
