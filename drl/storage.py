"""One safetensors file with a JSON header. Reading it runs no code."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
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

from drl.migrations import upgraded
from drl.networks import usable

FORMAT_VERSION = 3
_KEY = "cme-drl"
_CHECKSUM = "sha256"


def _checksum(header: str, tensors: dict[str, Tensor]) -> str:
    """Of the header, then each tensor's name, type, shape and bytes, in the order of the names."""
    digest = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        values = tensors[name].numpy()
        digest.update(f"{name} {values.dtype} {list(values.shape)}".encode() + values.tobytes())
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    """What JSON lacks. A generator is spent by the fit, so it is stored as no seed."""
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return None
    return str(value) if isinstance(value, torch.device) else value.item()


class Stored(BaseEstimator, ABC):
    """An estimator whose fitted state is one network, a history, and a little JSON."""

    network_: Any
    history_: pd.DataFrame

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted estimator. An existing file is replaced whole or not at all, and keeps
        its permissions."""
        check_is_fitted(self)
        target = Path(path).resolve()  # through a link, so that the link stays one
        if target.is_dir():
            raise IsADirectoryError(f"Cannot save {path}: it is a folder. Name a file in it.")
        if not target.parent.is_dir():
            raise FileNotFoundError(f"Cannot save {path}: its folder does not exist. Create it.")
        header = {"format_version": FORMAT_VERSION} | self._header()
        text = json.dumps(header, default=_plain)
        tensors = {name: t.cpu().contiguous().clone() for name, t in self._tensors().items()}
        content = save(tensors, {_KEY: text, _CHECKSUM: _checksum(text, tensors)})
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".saving-") as folder:
            draft = Path(folder, "draft")
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str = "cpu") -> Self:
        """Read what `save` wrote, in this release or an earlier one, onto `device`."""
        usable(device)
        if Path(path).is_dir():
            raise ValueError(f"{path} is a folder. Name the file that save() wrote.")
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            header = json.loads(metadata[_KEY])
            version = header["format_version"]
            if version not in range(1, FORMAT_VERSION + 1):
                raise ValueError(
                    f"{path} has format version {version}, and this cme-drl reads up to version "
                    f"{FORMAT_VERSION}. Use the release that saved it."
                )
            checked = version > 1 or _CHECKSUM in metadata
            if checked and metadata[_CHECKSUM] != _checksum(metadata[_KEY], tensors):
                raise ValueError(f"{path} is damaged: it does not match its checksum.")
            if header["kind"] != cls.__name__:
                raise ValueError(f"{path} holds no {cls.__name__}: use {header['kind']}.load.")
            return cls._rebuild(header, upgraded(tensors, version), device)
        except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged, or was not written by save().") from error

    def _header(self) -> dict[str, Any]:
        return {
            "kind": type(self).__name__,
            "parameters": self.get_params(deep=False),
            "history": self.history_.to_dict("list"),
            "fitted": self._describe(),
        }

    def _tensors(self) -> dict[str, Tensor]:
        return self.network_.state_dict()

    @classmethod
    def _rebuild(cls, header: dict[str, Any], tensors: dict[str, Tensor], device: str) -> Self:
        self = cls(**header["parameters"])
        self.history_ = pd.DataFrame(header["history"])
        network = self._restore(header["fitted"], tensors, device)
        stored = network.state_dict()
        for name, buffer in network.named_buffers():
            if name in stored:
                buffer.resize_(tensors[name].shape)  # its size depends on the log
        try:
            network.load_state_dict({name: tensors[name] for name in stored})
        except RuntimeError as error:
            raise ValueError("The saved weights do not fit the saved parameters.") from error
        self.network_ = network.to(device).eval().requires_grad_(False)
        return self

    @abstractmethod
    def _describe(self) -> dict[str, Any]:
        """The fitted state that is not a tensor."""

    @abstractmethod
    def _restore(
        self, fitted: dict[str, Any], tensors: dict[str, Tensor], device: str
    ) -> nn.Module:
        """Take back what `_describe` gave, and return a blank network of the right shape."""
