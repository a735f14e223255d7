"""`cme apply` reads a table as the log was read, and writes back all that it read."""

import csv
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

import cme
from evaluation import read_table
from evaluation.cli import main, result_of
from evaluation.tables import stream

N = 200
HIGH = np.arange(N) % 4 >= 2


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def learn(values, *flags, name="log.csv", sep=","):
    """A rule that mails the rows with the last two of four `values`."""
    mailed = np.random.default_rng(0).random(N) < 0.5
    log = pd.DataFrame({"x": pd.Series(values).take(np.arange(N) % 4).to_numpy()})
    log["offer"] = np.where(mailed, "mail", "none")
    log["y"] = 100 * mailed * (2 * HIGH - 1) + np.arange(N) % 7
    log.to_csv(name, index=False, sep=sep) if name.endswith(".csv") else log.to_parquet(name)
    roles = "--context x --action offer --outcome y --outcome-model kernel --tree 1"
    return result_of(["learn", name, *roles.split(), "--save", "rule.cme", *flags])


def mailed(table, *flags):
    """Which rows get mail. `table` is a file's name, or the cells of the column x."""
    if not isinstance(table, str):
        pd.DataFrame({"x": table, "id": range(len(table))}).to_csv("new.csv", index=False)
    name = table if isinstance(table, str) else "new.csv"
    result_of(["apply", "rule.cme", name, "--out", "out.parquet", *flags])
    return (pd.read_parquet("out.parquet").recommended == "mail").tolist()


def written():
    with open("out.csv", newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_a_code_for_a_gap_stays_a_gap():
    learn([99, 20, 60, 70], "--missing", "99")
    assert mailed([99, 98, 20, "?"], "--missing", "?") == [False, True, False, False]
    assert cme.load("rule.cme").predict({"x": [99, 98]}).tolist() == ["none", "mail"]


@pytest.mark.parametrize(
    ("logged", "flags", "cells", "expected"),
    [
        (["1", "2", "1.200", "1.300"], ["--thousands", "."], ["1.250", "2"], [True, False]),
        (["1,5", "2", "1.200,5", "1.300"], [], ["1.250", "2"], [True, False]),
        (["1,5", "2", "1.200,5", "1.300"], [], ["1.250", "1250.5"], [False, True]),
        (["1,5", "2", "1200", "1300"], [], ["1,250", "1250"], [False, True]),
        (["1.5", "2", "1,200.5", "1,300"], [], ["1,250", "2"], [True, False]),
        (["13/01/2024", "01/02/2024", "01/06/2024", "02/06/2024"], [], ["02/07/2024"], [True]),
        (["01/13/2024", "02/01/2024", "06/01/2024", "06/02/2024"], [], ["02/07/2024"], [False]),
        (["13/01/2024", "01/02/2024", "01/06/2024", "02/06/2024"], [], ["2024-07-02"], [True]),
        (["01", "1", "2", "3"], ["--categorical", "x"], ["01", "1.0", " 2.0"], [0, 0, 1]),
    ],
)
def test_the_log_settles_what_the_table_leaves_open(logged, flags, cells, expected):
    learn(logged, *flags, sep=";")
    assert mailed(cells) == expected


@pytest.mark.parametrize(
    ("logged", "first", "same", "contrary"),
    [
        ([1, 2, 1200, 1300], "1.200,5", "1.250", "1250.5"),
        (pd.date_range("2024", periods=4, freq="2MS"), "13/07/2024", "02/07/2024", "07/13/2024"),
    ],
)
def test_a_spelling_has_one_reading_in_all_blocks(
    logged, first, same, contrary, monkeypatch, capsys
):
    learn(logged)
    monkeypatch.setattr(stream, "BLOCK_CELLS", 2)
    assert all(mailed([first, same, same, same, same, same]))
    pd.DataFrame({"x": [first, same, contrary, same], "id": 1}).to_csv("new.csv", index=False)
    assert main(["apply", "rule.cme", "new.csv", "--out", "out.csv"]) == 1
    assert "line 4" in capsys.readouterr().err


def test_durations_are_read_in_any_unit(capsys):
    hours = pd.to_timedelta([1, 2, 30, 40], "h")
    assert "seconds" in learn(hours.as_unit("ns"), name="log.parquet")["rule"]
    for unit in "us", "s":
        pd.DataFrame({"x": hours.as_unit(unit)}).to_parquet("new.parquet")
        assert mailed("new.parquet") == [False, False, True, True]
    result_of(["apply", "rule.cme", "new.parquet", "--out", "out.csv"])
    assert written()[3] == ["1 days 06:00:00", "mail"]
    assert mailed(hours) == mailed(["1:00", "2:00", "30:00", "40:00"]) == [0, 0, 1, 1]
    pd.DataFrame({"x": [3600]}).to_csv("new.csv", index=False)
    assert main(["apply", "rule.cme", "new.csv", "--out", "out.csv"]) == 1
    assert "'3600' is not like the durations" in capsys.readouterr().err


def test_a_rule_of_version_1_reads_durations_as_it_did():
    rule = Path(__file__).parents[1] / "cme/stored/version-1-durations.cme"
    table = pd.DataFrame({"wait": pd.to_timedelta([1, 23, 24, 40], "h").as_unit("us")})
    table.to_parquet("new.parquet")
    result_of(["apply", str(rule), "new.parquet", "--out", "old.csv"])
    assert [*pd.read_csv("old.csv").recommended] == [*cme.load(rule).predict(table)] == [*"nnmm"]


def test_clock_times_are_a_context():
    for _ in range(2):  # the second run replaces SQL that starts with a comment
        rule = learn(["08:24", "9:05", "13:10", "23:59"], "--sql", "rule.sql")["rule"]
    assert rule.startswith("if x < 13:00:")
    cells = ["12:30 AM", "12:59 PM", "1:00 pm", "13:00:01"]
    assert mailed(cells) == [False, False, True, True]


@pytest.mark.parametrize(("hours", "first"), [(24, "1: up to 05:"), (48, "1: up to 0 days 11:")])
def test_an_effect_is_adjusted_for_times_and_split_by_them(hours, first):
    rng, minutes = np.random.default_rng(0), np.arange(600) * hours // 10
    treated = rng.random(600) < 0.2 + 0.6 * minutes / minutes.max()
    y = treated + 5 * minutes / minutes.max() + 0.1 * rng.normal(size=600)
    times = [f"{m // 60:02}:{m % 60:02}" for m in minutes]
    pd.DataFrame({"at": times, "t": treated * 1, "y": y}).to_csv("log.csv", index=False)
    flags = "--context at --by at --treatment t --outcome y --outcome-model kernel"
    (effect,) = result_of(f"effect log.csv {flags}".split())["effects"]
    assert effect["value"] == pytest.approx(1, abs=0.03)
    assert len(effect["subgroups"]) == 4 and first in str(effect["subgroups"][0])


@pytest.mark.parametrize(
    ("cells", "seconds"),
    [
        (["24:00", "0:01"], [86_400, 60]),
        (["26:30:00", "0:00:01.5"], [95_400, 1.5]),
        (["-1 days +23:00:00", "1 day, 2:00:00", "5 days"], [-3_600, 93_600, 432_000]),
    ],
)
def test_text_beyond_a_day_is_a_duration(cells, seconds):
    pd.DataFrame({"x": cells, "id": 1}).to_csv("a.csv", index=False)
    assert read_table("a.csv", context=["x"]).x.dt.total_seconds().tolist() == seconds


@pytest.mark.parametrize(
    ("cells", "words"),
    [(["59:30", "1:02:03"], "minutes and seconds"), (["08:24", "8:61"], "as a clock time")],
)
def test_an_unclear_clock_time_is_refused(cells, words):
    pd.DataFrame({"x": cells, "id": 1}).to_csv("a.csv", index=False)
    with pytest.raises(ValueError, match=words):
        read_table("a.csv", context=["x"])


def test_every_row_and_every_space_is_written_back():
    learn([1, 2, 8, 9])
    Path("new.csv").write_text('x,a,b\n 9, two,  \n,,\n\n1, "a, b",  c\n1,"  d", =e\n,,\n')
    counts = result_of(["apply", "rule.cme", "new.csv", "--out", "out.csv"])
    assert [row[:3] for row in written()[1:]] == [
        [" 9", " two", "  "],
        ["", "", ""],
        ["1", "a, b", "  c"],
        ["1", "  d", "' =e"],
        ["", "", ""],
    ]
    assert (counts["rows"], counts["unsupported"], counts["escaped_cells"]) == (5, 2, 1)
    assert "before 1 cell" in counts["notes"][0]

    Path("new.csv").write_text("x\n9\n\n1\n\n")
    assert len(mailed("new.csv")) == 3
    Path("new.csv").write_text("a,x\nb,9\n,\nc,1\n,\nTotal,10\n")
    assert len(mailed("new.csv", "--skip-footer", "1")) == 3
    assert main(["apply", "rule.cme", "new.csv", "--out", "out.csv"]) == 1


def test_parquet_output_keeps_types_and_escapes_nothing():
    learn([1, 2, 8, 9])
    table = pd.DataFrame({"x": np.float32([1, 9]), "note": ["=1+1", None], "list": [[1], [2, 3]]})
    table.to_parquet("new.parquet")
    counts = result_of(["apply", "rule.cme", "new.parquet", "--out", "out.parquet", "--supported"])
    expected = pd.read_parquet("new.parquet").assign(recommended=["none", "mail"], supported=True)
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), expected)
    assert counts["escaped_cells"] == 0


def test_a_workbook_keeps_its_leading_zeros_and_spaces():
    learn(["02134", "02135", "09001", "09002"], "--categorical", "x")
    book = openpyxl.Workbook()
    for row in (
        [],
        [None, "x", "long", "note"],
        [None, 9001, 21340001, " a"],
        [None, 2134, 7, "007"],
    ):
        book.active.append(row)
    book.active["B3"].number_format = book.active["B4"].number_format = "00000"
    book.active["C3"].number_format = "00000\\-0000"
    book.save("new.xlsx")
    result_of(["apply", "rule.cme", "new.xlsx", "--out", "out.csv"])
    assert [row[1:] for row in written()[1:]] == [
        ["09001", "02134-0001", " a", "mail"],
        ["02134", "7", "007", "none"],
    ]


def test_a_folder_keeps_the_leading_zeros_of_its_partitions():
    learn(["02134", "02135", "09001", "09002"], "--categorical", "x")
    pd.DataFrame({"x": ["02134", "09001"], "id": 1}).to_parquet("parts", partition_cols=["x"])
    result_of(["apply", "rule.cme", "parts", "--out", "out.csv"])
    assert written()[1:] == [["1", "02134", "none"], ["1", "09001", "mail"]]


def test_support_reads_a_column_that_the_tree_does_not_ask_about():
    rng, n = np.random.default_rng(0), 1000
    ages = rng.choice([20, 40, 60, 99], n, p=[0.31, 0.31, 0.31, 0.07])
    log = pd.DataFrame({"Age": ages, "x": rng.integers(2, size=n)})
    log["offer"] = np.where((rng.random(n) < 0.6) & (ages != 99), "mail", "none")
    log["y"] = 3 * (log.offer == "mail") + 0.1 * rng.normal(size=n)
    log.to_csv("log.csv", index=False)
    flags = "--context age,x --action offer --outcome y --outcome-model kernel --tree 0"
    result_of(f"learn log.csv {flags} --missing 99 --save rule.cme".split())
    assert all(mailed("log.csv", "--supported"))
    assert pd.read_parquet("out.parquet").supported.tolist() == (log.Age != 99).tolist()
