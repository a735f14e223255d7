from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cme import storage
from cme.data.encoder import Encoder
from cme.learning.rules.basis import Basis
from cme.learning.rules.contexts import ContextColumns
from cme.learning.rules.surrogate import Surrogate

STORED = Path(__file__).parent / "stored"


@storage.storable("a test's box")
@dataclass(frozen=True)
class Box:
    content: object

    def restore(self):
        return self.content


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.cme"


def again(value, path):
    storage.save(path, Box(value))
    return storage.load(path)


def test_values_come_back_as_they_were(path):
    plain = {1: (None, True, -np.inf, 0.1 + 0.2), ("a", 2): [2**70, "é\0"], "x": pd.Interval(0, 1)}
    assert again(plain, path) == plain
    for array in np.eye(2, dtype="f4"), np.array(["a", "bc"]), np.array([1, "b"], object):
        back = again(array, path)
        assert back.dtype == array.dtype and back.tolist() == array.tolist()


def test_every_changed_byte_and_every_cut_is_noticed(path):
    storage.save(path, Box(np.arange(3.0)))
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match="damaged"):
                storage.load(path)


def test_a_later_version_asks_for_an_upgrade(path):
    storage.save(path, Box(1))
    path.write_bytes(path.read_bytes().replace(b'"version": 6', b'"version": 9'))
    with pytest.raises(ValueError, match=r"version 9.*Upgrade"):
        storage.load(path)


def test_a_failed_save_leaves_the_old_file(path):
    storage.save(path, Box(1))
    with pytest.raises(ValueError, match="cannot be stored"):
        storage.save(path, Box(print))
    assert storage.load(path) == 1 and list(path.parent.iterdir()) == [path]


def test_a_surrogate_copies_a_curve_and_a_step_without_a_logged_row(path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=900), "b": rng.choice(["u", "v", None], 900)})
    contexts = ContextColumns.fit(Encoder.fit(frame), frame)
    x, table = contexts.encode(frame), np.column_stack([np.sin(2 * frame.a), frame.a > 0.5])
    surrogate = Surrogate.fit(x[:700], table[:700], Basis.fit(x, rng), rng)
    assert np.abs(surrogate(x[700:]) - table[700:]).mean() < 0.04
    assert np.abs(surrogate.basis.landmarks[:, None] - x).max(axis=2).min() > 1e-3
    contexts, loaded = again((contexts, surrogate), path)
    np.testing.assert_array_equal(loaded(contexts.encode(frame)), surrogate(x))
    new = pd.DataFrame({"a": [0, 9, np.nan, 0], "b": ["u", "u", "u", "w"]})
    assert contexts.outside(new).tolist() == [False, True, True, True]


@pytest.mark.parametrize("policy", ["tree", "linear"])
def test_version_1_keeps_its_padded_empty_and_rare_levels_and_its_times(policy, path):
    table = pd.read_csv(STORED / "version-1-times.csv", keep_default_na=False, parse_dates=["seen"])
    table["wait"] = pd.to_timedelta(table.wait)
    storage.load(STORED / f"version-1-times-{policy}.cme").save(path)
    learner = storage.load(path)
    assert learner.predict(table).tolist() == table[policy].tolist()
    assert learner.supported(table).tolist() == table[f"{policy}_supported"].tolist()
