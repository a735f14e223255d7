"""Stored files: those of earlier versions, and the safety of new ones."""

import copy
import json
import pickle
import runpy
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from drl import ActorCritic, DeconfoundingModel

OLD = Path(__file__).parent / "version1"


@pytest.mark.parametrize(
    ("version", "name", "log"),
    [
        (1, "strata", "labels"),
        (1, "memory", "doses"),
        (1, "paper", "doses"),
        (3, "staged", "visits"),
        (3, "mixture", "endings"),
        (3, "images", "frames"),
        (3, "repaired", "frames"),
        (3, "resaved", "labels"),
    ],
)
def test_a_released_file_answers_as_it_did_and_still_does_once_saved_again(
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


def rewrite(source, target, tensors=None, **header):
    """Copy a file of version 1, which has no checksum, with some tensors or fields changed."""
    with safe_open(source, "pt") as file:
        header = json.loads(file.metadata()["cme-drl"]) | header
    save_file(load_file(source) | (tensors or {}), target, {"cme-drl": json.dumps(header)})
    return target


@pytest.mark.parametrize("barred", [0, 1])
def test_an_agent_of_version_1_keeps_off_the_actions_that_it_barred(barred, tmp_path):
    tensors = {"barred": torch.arange(2) == barred}
    old = ActorCritic.load(rewrite(OLD / "strata-agent.safetensors", tmp_path / "old", tensors))
    old.save(tmp_path / "again")
    first = runpy.run_path(str(OLD / "record.py"))["logs"]()["labels"].observations[:, 0]
    for agent in (old, ActorCritic.load(tmp_path / "again"), pickle.loads(pickle.dumps(old))):
        assert set(agent.predict(first)[0]) == {agent.actions_[1 - barred]}
        assert not agent.predict_proba(first)[:, barred].any()
        with pytest.raises(ValueError, match="version 1, without values"):
            agent.predict_value(first)
    assert np.isfinite(old.fit(old.model_).predict_value(first)).all()


def test_version_2_was_never_released_and_is_refused(tmp_path):
    path = rewrite(OLD / "strata-model.safetensors", tmp_path / "model", format_version=2)
    with pytest.raises(ValueError, match=r"format version 2, .* \[1, 3, 4\]"):
        DeconfoundingModel.load(path)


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
