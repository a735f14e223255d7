"""Compressed text, and archives that hold something else."""

import bz2
import gzip
import io
import lzma
import zipfile

import pandas as pd
import pytest

from evaluation.tables import ReadOptions
from evaluation.tables.names import Request
from evaluation.tables.stream import read_blocks

CSV = "city,y\nZürich,1.5\nOslo,2\n"
JSON = '{"city": "Zürich", "y": 1.5}\n{"city": "Oslo", "y": 2}\n'.encode()
ROLES = {"context": ["city"], "numeric": ["y"]}


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    return content.getvalue()


FILES = {
    "log.csv.gz": gzip.compress(CSV.encode(), mtime=0),
    "log.csv.bz2": bz2.compress(CSV.encode()),
    "LOG.CSV.XZ": lzma.compress(CSV.encode()),
    "log.jsonl.bz2": bz2.compress(JSON),
    "log.csv.zip": zipped({"log.csv": CSV}),
    "export.zip": zipped({"out/": "", "out/rows.jsonl": JSON, "__MACOSX/out/._rows.jsonl": "x"}),
}


@pytest.mark.parametrize("name", FILES)
def test_each_kind_is_read_whole_or_in_blocks_and_refused_if_cut(read, name, tmp_path):
    frame = read(FILES[name], name, **ROLES)
    assert frame.to_dict("list") == {"city": ["Zürich", "Oslo"], "y": [1.5, 2]}
    (block,) = read_blocks(tmp_path / name, Request(["city"]), ReadOptions())
    assert block.table["city"].to_pylist() == ["Zürich", "Oslo"]
    for damaged in FILES[name][:-12], CSV:
        with pytest.raises(ValueError, match=f"Cannot read '{name}'"):
            read(damaged, name, **ROLES)


def test_the_encoding_applies_inside_an_archive(read):
    frame = read(zipped({"log.csv": CSV.encode("utf-16")}), "log.zip", **ROLES, encoding="utf-16")
    assert frame.city.tolist() == ["Zürich", "Oslo"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.zip", zipped({"a.csv": CSV, "b.csv": CSV}), "holds 2 files"),
        ("log.zip", zipped({}), "holds 0 files"),
        ("log.zip", zipped({"log.parquet": pd.DataFrame({"y": [1]}).to_parquet()}), "Unpack it"),
        ("log.sav.xz", lzma.compress(b"$FL2"), "Unpack it"),
        ("log.tar.gz", gzip.compress(b"log.csv\0\0", mtime=0), "Unpack it"),
    ],
    ids=["two", "none", "parquet", "spss", "tar"],
)
def test_an_archive_of_anything_else_is_to_be_unpacked(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, name, **ROLES)
