import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cme import InputError, SequentialEvaluator
from drl import Trajectories
from drl.context import ContextColumn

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
        (table(t=[0, 0, 0]), "Episode 'p' repeats step 0"),
        (table(x=[1, np.inf, 2]), "'x' .*is infinite in row 1"),
        (table(x=[np.nan] * 3), "'x' is empty"),
        (table(x=pd.date_range("2020", periods=3).date), "'x' into a number"),
        (table(r=[1, np.nan, 2]), "'r'.* not a finite number in row 1"),
        (table(r=["good", "bad", "bad"]), "'r'.* not a finite number in row 0"),
        (table(id=["p", None, "q"]), "'id'.* missing in row 1"),
        (table(a=["u", "v", None]), "'a'.* missing in row 2"),
        (table(t=["early", "late", "early"]), "'t'.* not a finite number in row 0"),
        (table()[:0], "no rows"),
        (table().drop(columns="a"), "no column 'a'"),
    ],
)
def test_bad_tables(frame, message):
    with pytest.raises(ValueError, match=message):
        Trajectories.from_frame(frame, **ROLES)


WEEKS = pd.date_range("2020-01-01", periods=5, freq="7D")
KINDS_OF_STEP = {
    "integers": np.arange(8, 13),
    "floats": np.arange(5) / 2,
    "numerals": np.arange(8, 13).astype(str),
    "times": WEEKS,
    "dates": WEEKS.date,
    "arrow dates": pd.array(WEEKS.date, dtype="date32[pyarrow]"),
    "durations": WEEKS - WEEKS[0],
    "months": pd.period_range("2020-01", periods=5, freq="M"),
    "ordered labels": pd.Categorical(list("vwazb"), list("vwazb"), ordered=True),
}


@pytest.mark.parametrize("kind", KINDS_OF_STEP)
def test_any_kind_of_step_gives_the_order_and_a_skipped_one_cuts_the_episode_off(kind):
    frame = pd.DataFrame({"id": 1, "t": KINDS_OF_STEP[kind], "x": range(5), "a": 0, "r": range(5)})
    assert Trajectories.from_frame(frame[::-1], **ROLES).rewards.tolist() == [[0, 1, 2, 3, 4]]
    with pytest.warns(UserWarning, match="1 episode skips a step"):
        cut = Trajectories.from_frame(
            frame.drop(index=3).eval("end = x == 4"), terminal="end", **ROLES
        )
    assert cut.rewards.tolist() == [[0, 1, 2]]
    assert not cut.ends
    with pytest.raises(ValueError, match="Episode '1' skips from step"):  # most rows would be lost
        Trajectories.from_frame(frame.drop(index=1), **ROLES)


@pytest.mark.parametrize(("steps", "ends"), [([0, 1, 1], [0, 0, 1]), ([0, 1, 2], [0, 1, 0])])
def test_a_table_out_of_order_is_refused_as_cme_refuses_it(steps, ends):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": np.repeat(range(6), 3), "t": steps * 6, "end": ends * 6})
    frame = frame.assign(x=rng.normal(size=18), a=[0, 1] * 9, r=rng.normal(size=18))
    with pytest.raises(InputError) as ours:
        Trajectories.from_frame(frame, terminal="end", **ROLES)
    with pytest.raises(InputError) as theirs:
        SequentialEvaluator().fit(
            frame[["x"]],
            frame.r,
            action=frame.a,
            episode=frame.id,
            step=frame.t,
            terminal=frame.end,
        )
    assert str(ours.value) == str(theirs.value)


def test_episodes_come_in_the_order_of_their_labels():
    for labels in ([10, 10, 9], pd.Categorical(["a", "a", "b"], ["b", "a"])):
        assert Trajectories.from_frame(table(id=labels), **ROLES).lengths.tolist() == [1, 2]


def test_polars_and_arrow_tables_are_read():
    expected = tuple(Trajectories.from_frame(table(), **ROLES).rows)
    for other in (pl.from_pandas(table()), pa.table(table())):
        np.testing.assert_equal(tuple(Trajectories.from_frame(other, **ROLES).rows), expected)


def test_a_later_table_may_spell_a_level_otherwise():
    column = ContextColumn.of(pd.Series([1, 2], name="grade", dtype="category"))
    for later in ([2, 1], [2.0, 1.0], ["2", "1"]):
        assert column.encode(pd.DataFrame({"grade": later})).tolist() == [[0, 1], [1, 0]]


def test_padding_is_ignored_and_the_input_is_left_alone():
    rewards = np.array([[1, np.nan, np.nan], [1, 2, 3]])
    assert Trajectories(X, A, rewards, [1, 3]).rewards.sum() == 7
    assert np.isnan(rewards[0, 1])


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['torch'] = None; import drl"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "drl needs torch" in error
    assert "pip install 'cme-drl[drl]'" in error
