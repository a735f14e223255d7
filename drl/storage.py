"""Saving and loading: one safetensors file with a JSON header. Reading it runs no code."""

from __future__ import annotations

import hashlib
import json
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from cme.files import write_atomically
from drl import migrations
from drl.arguments import require_device

FORMAT_VERSION = 4
_HEADER_KEY = "cme-drl"
_CHECKSUM_KEY = "sha256"


class Stored(BaseEstimator, ABC):
    """An estimator whose fitted state is one network, a history of losses, and a little JSON.

    A file names each tensor by its path of attributes in `network_`. So to rename an attribute of
    a network is to change the format: raise `FORMAT_VERSION`, and add to `drl.migrations`.
    """

    network_: Any
    history_: pd.DataFrame

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted estimator. An existing file is replaced whole or not at all, and keeps
        its permissions."""
        check_is_fitted(self)
        target = Path(path).resolve()
        if target.is_dir():
            raise IsADirectoryError(f"Cannot save {path}: it is a folder. Name a file in it.")
        if not target.parent.is_dir():
            raise FileNotFoundError(f"Cannot save {path}: its folder does not exist. Create it.")
        header = json.dumps({"format_version": FORMAT_VERSION} | self._header(), default=_as_json)
        tensors = {name: t.cpu().contiguous().clone() for name, t in self._tensors().items()}
        metadata = {_HEADER_KEY: header, _CHECKSUM_KEY: _checksum(header, tensors)}
        write_atomically(target, save(tensors, metadata))

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str = "cpu") -> Self:
        """Read what `save` wrote, in this release or an earlier one, onto `device`."""
        require_device(device)
        if Path(path).is_dir():
            raise ValueError(f"{path} is a folder. Name the file that save() wrote.")
        try:
            header, tensors = _read(path)
            if header["kind"] != cls.__name__:
                raise ValueError(f"{path} holds no {cls.__name__}: use {header['kind']}.load.")
            if header["format_version"] < FORMAT_VERSION:
                tensors = migrations.upgrade(header, tensors)
            estimator = cls._rebuild(header, tensors, device)
        except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged, or was not written by save().") from error
        estimator.network_ = migrations.as_trained(estimator.network_, tensors).to(device)
        return estimator

    def _header(self) -> dict[str, Any]:
        """All that a file holds of this estimator, but its tensors."""
        return {
            "kind": type(self).__name__,
            "parameters": self.get_params(deep=False),
            "history": self.history_.to_dict("list"),
            "fitted": self._describe(),
        }

    def _tensors(self) -> dict[str, Tensor]:
        """The tensors that a file holds of this estimator, by name."""
        return self.network_.state_dict()

    @classmethod
    def _rebuild(cls, header: dict[str, Any], tensors: dict[str, Tensor], device: str) -> Self:
        """The fitted estimator that gave this `_header` and these `_tensors`."""
        self = cls(**header["parameters"])
        self.history_ = pd.DataFrame(header["history"])
        network = self._restore(header["fitted"], tensors, device)
        names = network.state_dict().keys()
        for name, buffer in network.named_buffers():
            if name in names:
                buffer.resize_(tensors[name].shape)  # its size depends on the log
        try:
            network.load_state_dict({name: tensors[name] for name in names})
        except RuntimeError as error:
            raise ValueError("The saved weights do not fit the saved parameters.") from error
        self.network_ = network.to(device).eval().requires_grad_(False)
        return self

    @abstractmethod
    def _describe(self) -> dict[str, Any]:
        """The fitted state that is not a tensor, as JSON's types."""

    @abstractmethod
    def _restore(
        self, fitted: dict[str, Any], tensors: dict[str, Tensor], device: str
    ) -> nn.Module:
        """Take back what `_describe` gave, and return an untrained network of the fitted shape."""


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A file's header and tensors, once its version and its checksum have been checked."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    header = json.loads(metadata[_HEADER_KEY])
    version, readable = header["format_version"], [*migrations.RELEASED_VERSIONS, FORMAT_VERSION]
    if version not in readable:
        raise ValueError(
            f"{path} has format version {version}, and this cme-drl reads the versions "
            f"{readable}. Use the release that saved it."
        )
    has_checksum = version >= migrations.FIRST_WITH_CHECKSUM or _CHECKSUM_KEY in metadata
    if has_checksum and metadata[_CHECKSUM_KEY] != _checksum(metadata[_HEADER_KEY], tensors):
        raise ValueError(f"{path} is damaged: it does not match its checksum.")
    return header, tensors


def _checksum(header: str, tensors: dict[str, Tensor]) -> str:
    """The SHA-256 of the header and then, in the order of their names, of each tensor's name,
    type, shape and bytes."""
    digest = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        values = tensors[name].numpy()
        digest.update(f"{name} {values.dtype} {list(values.shape)}".encode() + values.tobytes())
    return digest.hexdigest()


def _as_json(value: Any) -> Any:
    """A stand-in for a parameter that JSON lacks: a generator, a device or a NumPy number."""
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return None  # the fit has spent it, so it is stored as no seed
    if isinstance(value, torch.device):
        return str(value)
    return value.item()
