"""Every row of a Parquet folder is read exactly once, or the folder is refused."""

import gzip

import pandas as pd
import pytest

from evaluation.tables import ReadOptions
from evaluation.tables.folder import read_folder
from evaluation.tables.names import Request

dd = pytest.importorskip("dask.dataframe")


def write(folder, *names):
    """A file for each name. The i-th holds two rows whose x and y are i."""
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame({"x": [number] * 2, "y": [number] * 2}).to_parquet(folder / name)


def read(folder, *more):
    """The sorted outcomes, once the context on disk is seen to have the same rows."""
    X, frame = read_folder(folder, ["x", *more], Request(numeric=["y"]), ReadOptions())
    assert X.x.compute().tolist() == frame.y.tolist()
    return sorted(frame.y)


def test_files_of_any_name_are_read_once(tmp_path):
    names = ["export[1].parquet", "export1.parquet", "B.PARQUET", "000000_0", "a*.pq", "ab.pq"]
    names += ["what?.parquet", "part-0.c000", "c.parquet.gzip", "{d,e}.parquet", "50% f.parquet"]
    folder = tmp_path / "log [2024]"
    write(folder, *names)
    (folder / "README").write_text("Notes.")
    (folder / "log_$folder$").touch()
    assert read(folder) == sorted([*range(len(names))] * 2)


def test_links_are_followed_and_no_file_counts_twice(tmp_path):
    write(tmp_path, "log/year=2023/a.parquet", "archive/b.parquet", "other/c.parquet")
    log = tmp_path / "log"
    (log / "year=2024").symlink_to(tmp_path / "archive")
    (log / "latest").symlink_to("year=2023")
    (log / "year=2023/again.parquet").symlink_to("a.parquet")
    (log / "year=2023/back").symlink_to(log)
    (log / "up").symlink_to(tmp_path)
    assert read(log) == [0, 0, 1, 1]
    X, _ = read_folder(log, ["year"], Request(numeric=["y"]), ReadOptions())
    assert X.year.compute().tolist() == [2023, 2023, 2024, 2024]
    (log / "year=2025").symlink_to(tmp_path / "unmounted")
    with pytest.raises(ValueError, match=r"year=2025' is a link to .*unmounted"):
        read(log)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet.bak", lambda parquet: parquet, "spare copy"),
        ("b.parquet.gz", gzip.compress, "is no Parquet file"),
        ("part-1.csv", lambda parquet: b"x,y\n1,1\n", "is no Parquet file"),
        ("year=2024/rows.orc", lambda parquet: b"ORC", "is no Parquet file"),
        ("000001_0", lambda parquet: parquet[:50], "Cannot read '000001_0'"),
    ],
)
def test_a_file_that_may_or_may_not_belong_is_refused(tmp_path, name, content, message):
    write(tmp_path, "a.parquet")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content((tmp_path / "a.parquet").read_bytes()))
    with pytest.raises(ValueError, match=message):
        read(tmp_path)


def test_rows_are_counted_against_the_footers(tmp_path, monkeypatch):
    write(tmp_path, "a.parquet", "b.parquet")
    original = dd.read_parquet
    monkeypatch.setattr(dd, "read_parquet", lambda files, **rest: original(files[:1], **rest))
    with pytest.raises(ValueError, match="hold 4 rows, but 2 were read"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("journal", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
@pytest.mark.parametrize("given", ["lake", "lake/t", "lake/t/data", "lake/t/data/k=1", "links"])
def test_no_path_leads_into_a_table_format(tmp_path, journal, kind, given):
    write(tmp_path, "lake/t/data/k=1/a.parquet")
    (tmp_path / "lake/t" / journal).parent.mkdir()
    (tmp_path / "lake/t" / journal).write_text("{}")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/k=1").symlink_to(tmp_path / "lake/t/data/k=1")
    with pytest.raises(ValueError, match=f"a table in the {kind} format"):
        read(tmp_path / given)
