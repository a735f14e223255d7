"""Stored files: those of earlier versions, and the safety of new ones."""

import copy
import json
import runpy
import stat
from pathlib import Path

import numpy as np
import pytest
import torch

from drl import ActorCritic, DeconfoundingModel

OLD = Path(__file__).parent / "version1"


@pytest.mark.parametrize(
    ("version", "name", "log"),
    [
        (1, "strata", "labels"),
        (1, "memory", "doses"),
        (1, "paper", "doses"),
        (2, "images", "frames"),
        (2, "repaired", "frames"),
    ],
)
def test_an_old_file_answers_as_it_did_and_still_does_once_saved_again(
    version, name, log, tmp_path
):
    folder = OLD.with_name(f"version{version}")
    record = runpy.run_path(str(folder / "record.py"))
    recorded = json.loads((folder / "answers.json").read_text())[name]
    old = ActorCritic.load(folder / f"{name}-agent.safetensors")
    old.save(tmp_path / "again")
    for agent in (old, ActorCritic.load(tmp_path / "again")):
        for key, found in record["answers"](agent, record["logs"]()[log]).items():
            if np.asarray(found).dtype.kind == "U":
                assert found == recorded[key], key
            else:
                np.testing.assert_allclose(found, recorded[key], 1e-4, 1e-5, err_msg=key)


@pytest.fixture(scope="module")
def old():
    return DeconfoundingModel.load(OLD / "strata-model.safetensors")


@pytest.mark.parametrize("damage", ["weight", "header"])
def test_one_changed_byte_is_noticed(old, tmp_path, damage):
    old.save(path := tmp_path / "model")
    content = bytearray(path.read_bytes())
    content[-5 if damage == "weight" else content.index(b"east")] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="does not match its checksum"):
        DeconfoundingModel.load(path)


def test_saving_keeps_permissions_and_links_and_leaves_nothing_behind(old, tmp_path):
    (path := tmp_path / "model").write_text("old")
    path.chmod(0o640)
    (link := tmp_path / "latest").symlink_to(path)
    old.save(link)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert link.is_symlink()
    assert sorted(tmp_path.iterdir()) == [link, path]
    assert DeconfoundingModel.load(path).diagnostics_ == old.diagnostics_


def test_a_generator_and_a_device_can_be_saved(old, tmp_path):
    model = copy.copy(old).set_params(
        random_state=np.random.default_rng(), device=torch.device("cpu")
    )
    model.save(tmp_path / "model")
    assert DeconfoundingModel.load(tmp_path / "model").random_state is None


def test_a_folder_is_called_one(old, tmp_path):
    with pytest.raises(ValueError, match="is a folder"):
        DeconfoundingModel.load(tmp_path)
    with pytest.raises(IsADirectoryError, match="is a folder"):
        old.save(tmp_path)
