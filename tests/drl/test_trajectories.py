import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drl import Trajectories

ROLES = {"episode": "id", "step": "t", "context": ["x"], "action": "a", "outcome": "r"}
X, A, R = np.zeros((2, 3, 4)), np.zeros((2, 3), int), np.zeros((2, 3))


def table(**changes):
    columns = {"id": ["p", "p", "q"], "t": [0, 1, 0], "x": [1.0, 2, 3], "a": [0, 1, 1]}
    return pd.DataFrame(columns | {"r": [4.0, 5, 6]} | changes)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=6), st.integers(0, 99))
def test_a_shuffled_table_lands_in_its_places(lengths, seed):
    rows = [(i, t, 10 * i + t, f"a{t}", -t) for i, n in enumerate(lengths) for t in range(n)]
    frame = pd.DataFrame(rows, columns=["id", "t", "x", "a", "r"]).sample(frac=1, random_state=seed)
    data = Trajectories.from_frame(frame.set_axis([0] * len(frame)), **ROLES)
    assert data.lengths.tolist() == lengths
    for i, t, x, a, r in rows:
        assert (data.observations[i, t, 0], data.actions[i, t], data.rewards[i, t]) == (x, a, r)


def test_text_context_becomes_named_indicators_and_dates_order_steps():
    frame = table(x=["m", "f", "m"], t=pd.to_datetime(["2020-03-01", "2020-01-01", "2020-01-01"]))
    data = Trajectories.from_frame(frame, **ROLES)
    assert data.columns == ["x=f", "x=m"]
    assert data.observations[0].tolist() == [[1, 0], [0, 1]]
    assert data[1].rewards.tolist() == [[6, 0]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((2, 4, 4)), A, R), "drop a last observation"),
        ((X, A[:1], R), "actions have shape"),
        ((X, A, R[0]), "rewards must have shape"),
        ((X, A, [[0, 0, 0], [0]]), "differ in length"),
        ((X, A, R, [3, 4]), "from 1 to 3"),
        ((X, A, [[0, 0, 0], [0, np.inf, 0]]), "rewards .* sequence 1, step 1"),
        ((X, R * np.nan, R), "actions hold a missing"),
        ((X, np.full((2, 3), None), R), "actions hold a missing"),
        ((X, np.zeros((2, 3, 2), int), R), "one integer or text"),
        ((np.full((2, 3), "x"), A, R), "must be numbers"),
    ],
)
def test_bad_arrays(arguments, message):
    with pytest.raises(ValueError, match=message):
        Trajectories(*arguments)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (table(t=[0, 0, 0]), "Episode p has step 0 twice"),
        (table(x=[1, np.inf, 2]), "'x' is infinite in 1 rows"),
        (table(x=[np.nan] * 3), "'x' is empty"),
        (table(r=[1, np.nan, 2]), "'r' is missing or infinite in 1 rows"),
        (table(id=["p", None, "q"]), "'id' is missing"),
        (table(t=["9", "10", "9"]), "no safe order"),
        (table(t=pd.Categorical(["9", "10", "9"])), "no safe order"),
        (table(r=["good", "bad", "bad"]), "must be numeric"),
        (table().drop(columns="a"), "no column 'a'"),
    ],
)
def test_bad_tables(frame, message):
    with pytest.raises(ValueError, match=message):
        Trajectories.from_frame(frame, **ROLES)


WEEKS = pd.to_datetime(["2020-01-01", "2020-01-08", "2020-01-22"])


@pytest.mark.parametrize("steps", [[0, 1, 3], [0.0, 1.0, 3.0], WEEKS, WEEKS.date, WEEKS - WEEKS[0]])
def test_a_skipped_step_warns(steps):
    with pytest.warns(UserWarning, match="unevenly spaced"):
        Trajectories.from_frame(table(id=[1, 1, 1], t=steps), **ROLES)


def test_padding_is_ignored_and_the_input_is_left_alone():
    rewards = np.array([[1, np.nan, np.nan], [1, 2, 3]])
    assert Trajectories(X, A, rewards, [1, 3]).rewards.sum() == 7
    assert np.isnan(rewards[0, 1])


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['torch'] = None; import drl"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "drl needs torch" in error
    assert "pip install 'cme-drl[drl]'" in error
