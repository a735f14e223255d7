"""`predict`, `cme apply` and the SQL give each row of a messy table the same action.

The truth is the tree's decision on the clean values from which the table was written.
"""

import sqlite3
from contextlib import closing
from copy import copy
from dataclasses import replace

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cme
from cme.learning.discrete import tree_search
from cme.learning.discrete.orderings import orderings
from cme.learning.limits import Limits
from cme.learning.rules.discrete import TreeRule
from cme.learning.rules.tree import Decision, decide
from evaluation.cli import result_of

TOWNS = ["O'Brien", 'a "b"', "c\\", "café", "NULL", "${x}", "7"]
ACTIONS = np.array(["it's", "b\\", "'); --"])
HEADERS = {"age": "A ge", "score": "Score", "town": 'it\'s "t"', "member": "select"}
HEADERS |= {"seen": "`seen`", "sent": "sent", "at": "at"}
FLAGS = ["age", "score", *list(HEADERS.values())[2:]]


def draw(rng, n, towns=TOWNS):
    """Clean values with gaps, and the text of a file that holds them."""
    start = pd.Timestamp("2024-03-01")
    clean = pd.DataFrame(
        {
            "age": rng.integers(18, 80, n) * 1.0,
            "score": rng.integers(-10, 11, n) / 10,
            "town": rng.choice(towns, n),
            "member": pd.array(rng.random(n) < 0.5, "boolean"),
            "seen": start + pd.to_timedelta(rng.integers(12, size=n) * 6, "h"),
            "sent": start + pd.to_timedelta(rng.integers(12, size=n) * 6, "h"),
            "at": (start + pd.to_timedelta(rng.integers(48, size=n) * 30, "min")).time,
        }
    )
    spellings = {
        "age": lambda age: [f"{age:.0f}"],
        "score": lambda score: [str(score)],
        "town": lambda town: [town, f" {town}\t", f"{town}\xa0", town.replace("é", "e\u0301")],
        "member": lambda truth: ["yes", "True", "TRUE "] if truth else ["No", "false"],
        "seen": lambda time: [time.isoformat(), time.isoformat(" ")],
        "sent": lambda time: [time.isoformat() + "Z", time.isoformat(" ") + "+00:00"],
        "at": lambda time: [f"{time:%H:%M}", f"{time.hour}:{time:%M}", f"{time:%H:%M:%S}"],
    }
    gaps = {"age": ["99", "NaN"], "score": ["NaN", "NA"], "town": [" ", "?"], "member": ["NA"]}
    text = pd.DataFrame()
    for name, spell in spellings.items():
        missing = rng.random(n) < 0.15
        choices = [
            ["", *gaps.get(name, ["?"])] if is_gap else spell(value)
            for value, is_gap in zip(clean[name], missing, strict=True)
        ]
        text[name] = [each[rng.integers(len(each))] for each in choices]
        clean[name] = clean[name].mask(missing)
    return clean.set_axis(FLAGS, axis=1), text.rename(columns=HEADERS)


def learn(folder):
    """A rule that reads every column, from the command line."""
    rng = np.random.default_rng(0)
    clean, text = draw(rng, 300)
    text["offer"] = rng.integers(2, size=300)
    text["y"] = text.offer * clean.score.fillna(0) + 0.1 * rng.normal(size=300)
    text.to_csv(folder / "log.csv", index=False)
    context = ",".join('"' + name.replace('"', '""') + '"' for name in FLAGS)
    flags = "--action offer --outcome y --outcome-model kernel --missing 99 --missing ?"
    files = [str(folder / "log.csv"), "--save", str(folder / "rule.cme")]
    result_of(["learn", *files, "--context", context, *flags.split()])
    return cme.load(folder / "rule.cme")


def with_random_tree(learner, rng):
    """The learner, with a tree grown on noise in place of its rule."""
    clean, rows = draw(rng, 300)[0], np.arange(300)
    scores, limits = rng.normal(size=(300, 3)), Limits.of_budget(np.zeros(3), None, np.ones(300))
    kinds = learner.policy_.contexts.kinds
    some = {name: kinds[name] for name in rng.choice(FLAGS, 3, replace=False).tolist()}
    draft = tree_search.TreeSearch(orderings(clean, some, scores), scores, limits).best(3)
    learner = copy(learner)
    root = tree_search.finished(draft, rows, lambda action, _: Decision(action))
    rule = TreeRule(ACTIONS, barred={}, root=root, fallbacks=np.arange(3))
    learner.policy_ = replace(learner.policy_, rule=rule)
    return learner


def typed(clean, text):
    """As a warehouse holds it: in float32 with NaN, with real booleans and times."""
    columns = [pa.array(clean[name]) for name in FLAGS]
    columns[0] = pa.array(pd.to_numeric(text.iloc[:, 0], errors="coerce").to_numpy())
    columns[1] = pa.array(clean.score.to_numpy("float32"))
    columns[2] = pa.array(text.iloc[:, 2])
    columns[5] = pa.array(clean.sent.dt.tz_localize("UTC"))
    return pa.table(columns, names=list(text))


def on_sqlite(sql, text):
    with closing(sqlite3.connect(":memory:")) as connection:
        text.to_sql("people", connection, dtype={"A ge": "INTEGER", "Score": "REAL"})
        return [row[0] for row in connection.execute(f"SELECT {sql} FROM people ORDER BY rowid")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("agreement")


@pytest.fixture(scope="module")
def learner(folder):
    return learn(folder)


@pytest.fixture(scope="module")
def duck():
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute("SET TimeZone = 'America/New_York'")
        yield connection


@pytest.mark.filterwarnings("ignore:.*never showed")
@settings(max_examples=15, deadline=None, derandomize=True)
@given(seed=st.integers(0, 10_000))
def test_every_way_of_applying_a_tree_agrees(folder, learner, duck, seed):
    rng = np.random.default_rng(seed)
    learner = with_random_tree(learner, rng)
    learner.save(folder / "tree.cme")
    clean, text = draw(rng, 300, towns=[*TOWNS, "never seen"])
    truth = ACTIONS[decide(learner.rule_.root, clean)].tolist()
    table = typed(clean, text)
    assert len(set(truth)) > 1
    assert learner.predict(table).tolist() == truth

    text.to_csv(folder / "people.csv", index=False)
    pq.write_table(table, folder / "people.parquet")
    for name in "people.csv", "people.parquet":
        out = folder / "out.parquet"
        result_of(["apply", str(folder / "tree.cme"), str(folder / name), "--out", str(out)])
        assert pd.read_parquet(out).recommended.tolist() == truth

    assert on_sqlite(learner.to_sql(), text) == truth
    with_offsets = text.assign(sent=(clean.sent + pd.Timedelta("9h")).dt.strftime("%FT%T+09:00"))
    assert on_sqlite(learner.to_sql("sqlite"), with_offsets) == truth
    mostly_text = pa.table(table.columns[:2] + pa.table(text).columns[2:], names=list(text))
    for people in table, mostly_text:
        duck.register("people", people)
        found = duck.execute(f"SELECT {learner.to_sql()} FROM people").fetchall()
        assert [row[0] for row in found] == truth
