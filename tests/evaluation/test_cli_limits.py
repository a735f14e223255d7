"""`cme learn` within limits, and what `cme apply` then guarantees."""

import shlex
import sqlite3
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from evaluation.cli import main, result_of
from evaluation.tables import stream

LEARN = "learn log.csv --context keen,touchy --action offer --outcome sales --outcome-model kernel"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    rng, n, folder = np.random.default_rng(0), 600, tmp_path_factory.mktemp("limits")
    log = pd.DataFrame(rng.random((n, 3)).round(3), columns=["keen", "touchy", "postage"])
    log = log.assign(may_call=rng.random(n) < 0.8, may_none=True, postage=log.postage / 4)
    called = log.may_call & (rng.random(n) < 0.5)
    log["offer"] = np.where(called, "call", "none")
    log["sales"] = called * log.keen + 0.1 * rng.normal(size=n)
    log["anger"] = called * log.touchy + 0.1 * rng.normal(size=n)
    log.to_csv(folder / "log.csv", index=False)
    flags = "--allowed may_ --cost call=postage --guardrail anger=0.1 --save rule.cme"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        result_of(f"{LEARN} {flags} --report rule.html".split())
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(stream, "BLOCK_CELLS", 2_000)


def test_the_list_keeps_to_the_limits_and_is_ranked_across_blocks():
    result_of(["apply", "rule.cme", "log.csv", "--out", "out.csv", "--scores"])
    out = pd.read_csv("out.csv").sort_values("rank")
    calls = out.recommended == "call"
    assert out["rank"].tolist() == list(range(1, 601)) and calls[: calls.sum()].all()
    assert out.expected_gain[calls].is_monotonic_decreasing and out.may_call[calls].all()
    assert np.abs(out.expected_gain - out.keen + out.postage)[calls].mean() < 0.04
    assert 0.07 < np.mean(calls * out.touchy) < 0.11


def test_the_report_compares_the_rule_first_with_doing_nothing(folder):
    page = (folder / "rule.html").read_text()
    assert "Against “none” for everyone, that changes the mean sales" in page
    assert "at most 0.1" in page


def test_a_trees_sql_gives_no_closed_action():
    sql = result_of(f"{LEARN} --allowed may_ --tree 0 --save tree.cme".split())["sql"]
    rows = pd.DataFrame({"may_call": [1, 0, 0], "may_none": [1, 1, 0]})
    rows.to_sql("rows", connection := sqlite3.connect(":memory:"))
    found = connection.execute(f"SELECT {sql} FROM rows").fetchall()
    connection.close()
    assert found == [("call",), ("none",), (None,)]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("apply rule.cme shut.csv --out new.csv", "no action open in data row 591"),
        ("apply rule.cme short.csv --out new.csv", "needs its column 'may_call'"),
        ("apply rule.cme log.csv --out new.csv --allowed can_", "'can_call' is missing"),
        ("apply rule.cme log.csv --out shut.csv", "cme apply did not write"),
        (f"{LEARN} --save x --guardrail anger", "takes a column and a plain number"),
        (f"{LEARN} --save x --guardrail keen=1", "in both --context and --guardrail"),
        (f"{LEARN} --save x --counts postage", "--counts is 0."),
    ],
    ids=lambda text: text[-20:],
)
def test_bad_input_is_named(command, message, capsys):
    log = pd.read_csv("log.csv")
    log.drop(columns="may_call").to_csv("short.csv", index=False)
    log.assign(may_call=False, may_none=log.index != 590).to_csv("shut.csv", index=False)
    assert main(shlex.split(command)) == 1 and message in capsys.readouterr().err


def test_an_unused_date_that_moves_action_and_outcome_spoils_the_gain():
    rng, day = np.random.default_rng(0), np.arange(400) // 20
    log = pd.DataFrame(rng.random((400, 2)), columns=["keen", "touchy"])
    log["offer"] = np.where(rng.random(400) < 0.15 + day / 28, "call", "none")
    log["sales"] = day / 10 + 0.2 * rng.normal(size=400)
    log["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")
    log.to_csv("dated.csv", index=False)
    command = f"{LEARN.replace('log.csv', 'dated.csv')} --tree 0 --save dated.cme"
    assert result_of(command.split())["gain"]["verdict"] == "unreliable"
    low, high = result_of([*command.split(), "--time", "day"])["gain"]["interval"]
    assert low < 0 < high


def test_apply_loads_no_estimator():
    program = (
        "import sys; from evaluation.cli import main\n"
        "assert not main('apply rule.cme log.csv --out light.csv'.split())\n"
        "slow = {'sklearn', 'scipy.stats', 'scipy.linalg', 'scipy.sparse', 'pyreadstat'}\n"
        "slow |= {'pyarrow.dataset', 'pyarrow.parquet', 'pyarrow.feather'}\n"
        "sys.exit(' '.join(slow & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
