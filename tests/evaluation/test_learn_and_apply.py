import csv
import json
import shlex
import sqlite3

import numpy as np
import pandas as pd
import pytest

import cme
from evaluation.cli import main, result_of
from evaluation.tables import stream

LEARN = "learn log.csv --context age,<b>town --action offer --outcome y --outcome-model kernel"
LEARN += " --categorical <b>town"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A call pays from the age of 50, in the north."""
    rng, n, folder = np.random.default_rng(0), 500, tmp_path_factory.mktemp("rules")
    log = pd.DataFrame({"age": rng.integers(2, 8, n) * 10, "<b>town": rng.choice(["01", "n"], n)})
    log["offer"] = rng.choice(["=call", "none"], n)
    pays = (log.age >= 50) & (log["<b>town"] == "n")
    log["y"] = (log.offer == "=call") * pays + 0.1 * rng.normal(size=n)
    log.to_csv(folder / "log.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        flags = "--tree 2 --cost =call=0.4 --save rule.cme --sql rule.sql --report rule.html"
        (folder / "answer.json").write_text(json.dumps(result_of(f"{LEARN} {flags}".split())))
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def written():
    with open("out.csv", newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_the_rule_its_sql_and_the_list_agree_with_the_truth(folder):
    log, answer = pd.read_csv("log.csv"), json.loads((folder / "answer.json").read_text())
    pays = (log.age >= 50) & (log["<b>town"] == "n")
    assert answer["cost"]["value"] == pytest.approx(0.4 * pays.mean())
    low, high = answer["gain_over_single"]["interval"]
    assert answer["best_single"] == "none" and low < 0.6 * pays.mean() < high
    counts = result_of(["apply", "rule.cme", "log.csv", "--out", "out.csv"])
    assert counts["recommended"]["=call"] == pays.sum() and counts["unsupported"] == 0
    assert pd.read_csv("out.csv").recommended.tolist() == np.where(pays, "'=call", "none").tolist()
    log.to_sql("log", connection := sqlite3.connect(":memory:"))
    found = connection.execute(f"SELECT {(folder / 'rule.sql').read_text()} FROM log").fetchall()
    connection.close()
    assert np.ravel(found).tolist() == np.where(pays, "=call", "none").tolist()


@pytest.mark.parametrize("name", ["words.csv", "words.parquet", "flags.parquet", "folder"])
def test_sql_reads_yes_and_no_in_any_spelling(name):
    log = pd.read_csv("log.csv")[:150]
    old = log.age >= 50
    log["y"] = (log.offer == "none") * (0.5 - old) + 0.1 * np.sin(log.index)
    log["old"] = old if name == "flags.parquet" else np.where(old, "true", "false")
    log = log.drop(columns="age")
    if name == "words.csv":
        log.old = log.old.mask(log.index % 3 == 0, log.old.str.title())
        log.to_csv(name, index=False)
    else:
        log.to_parquet(name, partition_cols=["offer"] if name == "folder" else None)
    flags = "--context old --action offer --outcome y --outcome-model kernel --tree 1 --save x.cme"
    sql = result_of(f"learn {name} {flags}".split())["sql"]
    log.to_sql("log", connection := sqlite3.connect(":memory:"))
    found = connection.execute(f"SELECT {sql} FROM log").fetchall()
    connection.close()
    assert np.ravel(found).tolist() == np.where(old, "=call", "none").tolist()
    counts = result_of(["apply", "x.cme", name, "--out", "out.csv"])
    assert counts["recommended"]["=call"] == old.sum()


def test_one_action_for_all_is_applied_to_any_table(folder):
    flags = "--tree 0 --cost =call=5 --budget 1 --save x.cme"
    assert "None of the budget" in result_of(f"{LEARN} {flags}".split())["notes"][-1]
    (folder / "ids.csv").write_text("id,name\n1,a\n2,b\n")
    pd.read_csv("ids.csv").to_parquet("ids.parquet")
    for name in "ids.csv", "ids.parquet":
        result_of(["apply", "x.cme", name, "--out", "out.csv"])
        assert written() == [["id", "name", "recommended"], ["1", "a", "none"], ["2", "b", "none"]]


def test_the_report_leads_with_the_rule_the_gain_and_the_cost(folder):
    page = (folder / "rule.html").read_text()
    parts = "everyone else", "Change in mean y", "The cost is", "treat first", "found gains"
    assert (places := [page.index(part) for part in parts]) == sorted(places)
    assert "&lt;b&gt;town" in page and "<b>town" not in page


def test_apply_keeps_other_columns_as_text_and_counts_strays(folder, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_CELLS", 5)
    rows = [
        ["id", "<B>Town", "@note", "AGE"],
        ["007", "01", "=1+1", ""],
        ["008", "01", "-1.50", ""],
        ["12345678901234567890", "n", "two\r\nlines, é", "70"],
        ["9", "new", "+44 20", "900"],
        ["10", "01", "-", "60"],
    ]
    with open("people.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    counts = result_of(["apply", "rule.cme", "people.csv", "--out", "out.csv", "--supported"])
    assert counts["unsupported"] == 3
    assert counts["unsupported_by_column"] == {"age": 3, "<b>town": 1}
    for row in 0, 1, 4:
        rows[row][2] = "'" + rows[row][2]
    assert [row[:4] for row in written()] == rows
    assert [row[5] for row in written()] == ["supported", "false", "false", "true", "false", "true"]
    assert [written()[row][4] for row in (0, 3, 5)] == ["recommended", "'=call", "none"]


@pytest.mark.parametrize("name", ["a.parquet", "a.feather", "a.jsonl", "a.xlsx", "parts"])
def test_apply_reads_every_format(name):
    table = pd.DataFrame({"id": ["a", "b"], "age": [70, 70], "<b>town": ["01", "n"]})
    writers = {
        "a.parquet": table.to_parquet,
        "a.feather": table.to_feather,
        "a.jsonl": lambda path: table.to_json(path, orient="records", lines=True),
        "a.xlsx": lambda path: table.to_excel(path, index=False),
        "parts": lambda path: table.to_parquet(path, partition_cols=["id"]),
    }
    writers[name](name)
    result_of(["apply", "rule.cme", name, "--out", "out.csv"])
    found = pd.read_csv("out.csv", dtype=str)[[*table, "recommended"]]
    assert found.to_numpy().tolist() == [["a", "70", "01", "none"], ["b", "70", "n", "'=call"]]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{LEARN} --save x --cost none=-1", "at least 0"),
        (f"{LEARN} --save x --cost mail=1", "unknown action 'mail'"),
        (f"{LEARN} --save x --cost 0.5", "takes ACTION=C"),
        (f"{LEARN} --save x --cost none=1 --cost =call=1 --budget 0.5", "No policy meets"),
        (f"{LEARN} --save x --cost none=$1", "plain number"),
        (f"{LEARN} --save x --cost none=1,=call=2", "Repeat --cost"),
        ("apply absent.cme log.csv --out out.csv", "'absent.cme' does not exist"),
        ("apply rule.cme text.csv --out out.csv", "'old' is not like the numbers"),
        ("apply rule.cme log.csv --out out.csv --column ''", "is empty"),
        (f"{LEARN} --save log.csv", "overwrite"),
        (f"{LEARN} --save x --sql x.sql", "pass --tree"),
        (f"{LEARN} --save x --episode age --step age --tree 1", "--tree does not apply"),
        ("apply rule.cme short.csv --out out.csv", "no column 'age'"),
        ("apply rule.cme late.csv --out out.csv --overwrite", "line 42"),
        ("apply rule.cme log.csv --out text.csv", "cme apply did not write"),
        ("apply rule.cme dates.csv --out out.csv", "is not like the numbers"),
        ("apply cut.cme log.csv --out out.csv", "damaged"),
        ("apply log.csv log.csv --out out.csv", "not a stored policy"),
        ("apply rule.cme log.csv --out log.csv", "overwrite"),
        ("apply rule.cme log.csv --out out.csv --column y", "already has a column 'y'"),
    ],
    ids=lambda text: text[-20:],
)
def test_bad_input_is_one_line_and_loses_nothing(command, message, folder, capsys, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_CELLS", 50)
    (folder / "short.csv").write_text("id,<b>town\n1,n\n")
    (folder / "dates.csv").write_text("age,<b>town\n2024-01-01,n\n")
    (folder / "text.csv").write_text("age,<b>town\nold,n\n")
    (folder / "late.csv").write_text("age,<b>town\n" + "20,n\n" * 40 + "old,n\n")
    (folder / "cut.cme").write_bytes((folder / "rule.cme").read_bytes()[:-9])
    (folder / "out.csv").write_text("kept")
    before = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    assert main(shlex.split(command)) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert {path: path.read_bytes() for path in folder.iterdir() if path.is_file()} == before
    assert cme.load("rule.cme").cost == {"=call": 0.4}


def test_a_dose_rule_shows_its_doses(tmp_path, monkeypatch, capsys):
    """The best dose is uniform from 3 to 7, and the logged one from 0 to 10."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    need, dose = rng.uniform(3, 7, 1500), rng.uniform(0, 10, 1500)
    y = rng.normal(size=1500) - (dose - need) ** 2
    pd.DataFrame({"need": need, "dose": dose, "y": y}).to_csv("log.csv", index=False)
    flags = "--context need --action dose --outcome y --outcome-model kernel --save rule.cme"
    assert main(f"learn log.csv {flags}".split()) == 0
    lines = capsys.readouterr().out.splitlines()
    rule, logged = (
        [*map(float, line.split()[4:])]
        for line in lines
        if line.startswith("dose ") and "=" not in line
    )
    assert rule == pytest.approx([5, 3.4, 4, 5, 6, 6.6], abs=0.3)
    quantiles = np.quantile(dose, [0.1, 0.25, 0.5, 0.75, 0.9])
    assert logged == pytest.approx([dose.mean(), *quantiles], abs=0.03)
