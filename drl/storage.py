"""One safetensors file with a JSON header. Reading it runs no code."""

from __future__ import annotations

import json
import os
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Self

import pandas as pd
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from drl.networks import usable

FORMAT_VERSION = 1
_KEY = "cme-drl"


class Stored(BaseEstimator, ABC):
    """An estimator whose fitted state is one network, a history, and a little JSON."""

    network_: Any
    history_: pd.DataFrame

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted estimator. An existing file is replaced whole or not at all."""
        check_is_fitted(self)
        if not Path(path).parent.is_dir():
            raise FileNotFoundError(f"Cannot save {path}: its folder does not exist. Create it.")
        header = {"format_version": FORMAT_VERSION} | self._header()
        text = json.dumps(header, default=lambda number: number.item())
        tensors = {name: t.cpu().contiguous().clone() for name, t in self._tensors().items()}
        with tempfile.TemporaryDirectory(dir=Path(path).parent, prefix=".saving-") as folder:
            draft = Path(folder, "draft")
            with draft.open("wb") as file:
                file.write(save(tensors, {_KEY: text}))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str = "cpu") -> Self:
        """Read what `save` wrote, onto `device`."""
        usable(device)
        try:
            with safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})[_KEY])
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            if header["format_version"] != FORMAT_VERSION:
                raise ValueError(
                    f"{path} has format version {header['format_version']}, and this cme-drl "
                    f"reads version {FORMAT_VERSION}. Use the release that saved it."
                )
            if header["kind"] != cls.__name__:
                raise ValueError(f"{path} holds a {header['kind']}: use {header['kind']}.load.")
            return cls._rebuild(header, tensors, device)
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
        for name, buffer in network.named_buffers():  # their sizes depend on the log
            buffer.resize_(tensors[name].shape)
        try:
            network.load_state_dict({name: tensors[name] for name in network.state_dict()})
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
