"""A named pandas index is a column, whether the file stores its values or only their range."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from cme import PolicyLearner
from evaluation.cli import result_of
from evaluation.tables import ReadOptions, read_table
from evaluation.tables.folder import read_folder
from evaluation.tables.names import Request

IDS = pd.RangeIndex(2**60 + 30, 2**60, -3, name="customer_id")  # too long for a float
TABLE = pd.DataFrame({"age": np.tile([20, 70], 5)}, index=IDS)
FORMS = ["t.parquet", "t.feather", "ranges", "mixed"]


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def rule(tmp_path_factory):
    age, called = np.tile([20, 20, 70, 70], 50), np.tile([0, 1], 100)
    y = called * (age - 50) + np.random.default_rng(0).normal(size=200)
    path = tmp_path_factory.mktemp("rule") / "rule.cme"
    PolicyLearner(policy="tree", random_state=0).fit({"age": age}, y, called).save(path)
    return str(path)


def save(form):
    if form == "t.parquet":
        TABLE.to_parquet(form, row_group_size=3)
    elif form == "t.feather":
        feather.write_feather(TABLE, form, chunksize=3)
    else:
        Path(form, "year=2024").mkdir(parents=True)
        for part, rows in enumerate([slice(4), slice(4, 7), slice(7, None)]):
            as_column = True if form == "mixed" and part == 1 else None
            name = f"{form}/year=2024/{5 * part}.parquet"
            TABLE.iloc[rows].to_parquet(name, index=as_column, row_group_size=2)
    return form


@pytest.mark.parametrize("form", FORMS)
def test_apply_writes_each_id_beside_its_action(rule, form):
    for out in "out.csv", "out.parquet":
        result_of(["apply", rule, save(form) if out == "out.csv" else form, "--out", out])
    for found in pd.read_csv("out.csv", index_col="customer_id"), pd.read_parquet("out.parquet"):
        assert found.recommended.to_dict() == (TABLE.age > 50).to_dict()
    assert pq.read_table("out.parquet")["customer_id"].to_pylist() == list(IDS)


@pytest.mark.parametrize("form", FORMS)
def test_a_log_s_index_can_name_its_groups(form):
    roles = {"numeric": ["age"], "labels": ["Customer_ID"]}
    if Path(save(form)).is_dir():
        _, found = read_folder(Path(form), [], Request(**roles), ReadOptions())
    else:
        found = read_table(form, **roles)
        assert read_table(form, labels=["customer_id"]).customer_id.tolist() == list(IDS)
    assert dict(zip(found.Customer_ID, found.age, strict=True)) == TABLE.age.to_dict()


def test_a_folder_refuses_a_range_as_context():
    with pytest.raises(ValueError, match=r"'customer_id' is a pandas index.*reset_index"):
        read_folder(Path(save("mixed")), ["customer_id"], Request(numeric=["age"]), ReadOptions())


@pytest.mark.parametrize(
    ("table", "names"),
    [
        (TABLE.rename_axis(None), ["age"]),
        (TABLE.assign(customer_id=IDS), ["age", "customer_id"]),
    ],
)
def test_row_numbers_and_copies_are_not_added(rule, table, names):
    table.to_parquet("t.parquet")
    result_of(["apply", rule, "t.parquet", "--out", "out.csv"])
    assert list(pd.read_csv("out.csv")) == [*names, "recommended"]


def test_the_range_of_a_larger_table_gives_no_ids_and_says_so():
    pq.write_table(pa.Table.from_pandas(TABLE).slice(2), "t.parquet")
    with (
        pytest.warns(UserWarning, match="index 'customer_id' is left out"),
        pytest.raises(ValueError, match="customer_id"),
    ):
        read_table("t.parquet", labels=["customer_id"])
