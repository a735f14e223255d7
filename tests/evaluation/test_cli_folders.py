import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evaluation.cli import main, result_of
from evaluation.tables import ReadOptions, read_table
from evaluation.tables import folder as reader
from evaluation.tables.names import Request

pytestmark = pytest.mark.usefixtures("quick_charts")
FLAGS = ["--context", "X,shop", "--outcome", "y", "--outcome-model", "kernel"]
EVALUATE = [*FLAGS, "--action", "offer", "--policy", "rule", "--policy-probs", "p_"]


@pytest.fixture
def folder(tmp_path):
    """Two Parquet files in a folder, and the same rows in one file beside it."""
    rng, n = np.random.default_rng(0), 400
    x = rng.normal(size=n)
    treated = rng.random(n) < 1 / (1 + np.exp(-x))
    log = pd.DataFrame({"x": x, "shop": rng.integers(3, size=n), "p_a": 0.5, "p_b": 0.5}).assign(
        offer=np.where(treated, "b", "a"),
        rule=np.where(x > 0, "b", "a"),
        y=x + treated + 0.2 * rng.normal(size=n),
    )
    log.to_parquet(tmp_path / "log.parquet")
    (tmp_path / "log").mkdir()
    for part in range(2):
        log.iloc[200 * part : 200 * (part + 1)].to_parquet(tmp_path / f"log/{part}.parquet")
    return tmp_path / "log"


def test_a_cluster_gives_the_answer_of_one_file(folder, tmp_path):
    distributed = pytest.importorskip("distributed")
    flags = [*EVALUATE, "--categorical", "shop"]
    expected = result_of(["evaluate", f"{folder}.parquet", *flags])
    with distributed.LocalCluster(
        n_workers=1, processes=False, host="127.0.0.1", protocol="tcp", dashboard_address=None
    ) as cluster:
        flags += ["--scheduler", cluster.scheduler_address, "--report", str(tmp_path / "r.html")]
        found = result_of(["evaluate", str(folder), *flags])
        assert cluster.scheduler.n_tasks > 0
    for ours, theirs in zip(found["policies"], expected["policies"], strict=True):
        assert [ours["value"], ours["stderr"]] == pytest.approx([theirs["value"], theirs["stderr"]])
        assert "shop = 2" in [row["name"] for row in ours["balance"]]
    assert "The largest difference is" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_an_effect_from_a_folder_needs_no_scheduler(folder):
    pytest.importorskip("dask.dataframe")
    found = result_of(["effect", str(folder), *FLAGS, "--treatment", "offer", "--quantiles", ""])
    assert found["effects"][0]["value"] == pytest.approx(1, abs=0.1)


def test_refusals(folder, capsys, monkeypatch):
    def error(path, *more):
        assert main(["evaluate", str(path), *EVALUATE, *more]) == 1
        return capsys.readouterr().err

    (folder / "empty").mkdir()
    assert "holds no .parquet files" in error(folder / "empty")
    pd.read_parquet(folder).iloc[:0].to_parquet(folder / "empty/0.parquet")
    assert "has no rows of data" in error(folder / "empty")
    (folder / "empty/_delta_log").mkdir()
    assert "a table in the Delta format" in error(folder / "empty")
    assert "--categorical alone" in error(folder, "--decimal", ",")
    assert "needs a folder" in error(f"{folder}.parquet", "--scheduler", "")
    monkeypatch.setattr(reader, "find_spec", lambda name: None)
    assert "cme-drl[dask]" in error(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda part: part.drop(columns="x"), "'x' is absent in '1.parquet' but holds numbers"),
        (lambda part: part.rename(columns={"y": "Y"}), "'y' is absent in '1.parquet'"),
        (lambda part: part.astype({"x": str}), "'x' holds text in '1.parquet'"),
        (lambda part: part.replace({"offer": {"b": "B"}}), "'B' is nearly 'b'"),
        (lambda part: part.assign(y=part.y.mask(part.index == 204)), "'y', row 205: .*missing"),
        (None, "Cannot read '1.parquet'"),
    ],
)
def test_a_file_that_disagrees_is_named(folder, capsys, change, message):
    second = folder / "1.parquet"
    if change:
        change(pd.read_parquet(second)).to_parquet(second)
    else:
        second.write_bytes(second.read_bytes()[:100])
    assert main(["evaluate", str(folder), *EVALUATE]) == 1
    assert re.search(message, capsys.readouterr().err)


def test_a_folder_as_spark_leaves_it(tmp_path):
    """With leftovers, a summary of files that are gone, and keys that are numbers or null."""
    for name, shops in {
        "year=2024/rate=0.5/part.parquet": [10, 20],
        "year=__HIVE_DEFAULT_PARTITION__/rate=1.5/part.parquet": [30, 10],
        "_temporary/0/part.parquet": ["bad", "bad"],
        ".staging/part.parquet": ["bad", "bad"],
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        pd.DataFrame({"shop": pd.Categorical(shops), "y": [1, 2]}).to_parquet(tmp_path / name)
    pq.write_metadata(pa.schema({"gone": pa.int64()}), tmp_path / "_metadata")
    X, frame = reader.read_folder(
        tmp_path, ["shop", "year", "rate"], Request(numeric=["y"]), ReadOptions()
    )
    assert frame.y.tolist() == [1, 2, 1, 2]
    one = read_table(tmp_path / "year=2024/rate=0.5/part.parquet", context=["shop"])
    assert one.shop.cat.categories.tolist() == ["10", "20"]
    assert X.shop.compute().tolist() == ["10", "20", "30", "10"]
    assert sorted(X.partitions[1].compute().shop.cat.categories) == ["10", "20", "30"]
    expected = [[2024, 0.5], [2024, 0.5], [np.nan, 1.5], [np.nan, 1.5]]
    np.testing.assert_array_equal(X[["year", "rate"]].compute(), expected)


def test_subfolders_may_hold_the_action(folder, tmp_path):
    table = pd.read_parquet(folder).assign(**{"home town": "Le Mans"})  # written as in a URL
    table.to_parquet(tmp_path / "hive", partition_cols=["offer", "home town"])
    found, expected = (
        result_of(["evaluate", str(p), *EVALUATE]) for p in (tmp_path / "hive", folder)
    )
    assert found["policies"][0]["value"] == pytest.approx(expected["policies"][0]["value"])
