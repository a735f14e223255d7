"""Each dialect's SQL, read back by a parser for that database."""

import datetime

import numpy as np
import pandas as pd
import pytest
import sqlglot
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlglot import exp

from cme.data.notation import TEXT, Notation
from cme.learning.rules.dialects import DIALECTS
from cme.learning.rules.sql import as_sql
from cme.learning.rules.tree import Among, Branch, Decision, Threshold

awkward = st.text("ab '\"`\\\n\r%_;-/*é", min_size=1, max_size=8)


def sql_of(question, dialect, actions=(1, 2), notation=None):
    tree = Branch(question, Decision(0), Decision(1))
    return as_sql(
        tree, np.array(actions), DIALECTS[dialect], {question.column: notation or Notation()}
    )


def parsed(sql, dialect):
    return sqlglot.parse_one(sql, read="postgres" if dialect == "standard" else dialect)


@pytest.mark.parametrize("dialect", DIALECTS)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(name=awkward, level=awkward, action=awkward)
def test_names_and_text_come_back_as_they_were(dialect, name, level, action):
    question = Among(f"{name}!", (level,), or_missing=False)
    case = parsed(sql_of(question, dialect, (action, "no"), Notation(holds=TEXT)), dialect)
    (branch,) = case.args["ifs"]
    assert [column.name for column in case.find_all(exp.Column)] == [f"{name}!"]
    assert branch.this.expressions[0].name == level
    assert (branch.args["true"].name, case.args["default"].name) == (action, "no")


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("bound", [0.5, pd.Timestamp("2024-03-01 08:00"), datetime.time(8, 30)])
def test_a_threshold_reads_its_column_and_nothing_else(dialect, bound):
    notation = Notation(header="Seen at", missing=("99", "1900-01-01"))
    question = Threshold("seenat", "time", bound, below=False, or_missing=True)
    case = parsed(sql_of(question, dialect, notation=notation), dialect)
    assert {column.name for column in case.find_all(exp.Column)} == {"Seen at"}


def test_snowflake_gets_a_plain_name_as_it_stores_it():
    question = Threshold("order", "number", 5.0, below=True, or_missing=False)
    assert 'WHEN "ORDER" < 5 THEN' in sql_of(question, "snowflake")


def test_spark_is_given_no_variable_to_substitute():
    assert r"IN ('$\u007Bx}')" in sql_of(Among("a", ("${x}",), or_missing=False), "spark")
    with pytest.raises(ValueError, match="as a variable"):
        sql_of(Among("${a}", ("x",), or_missing=False), "spark")


def test_a_time_zone_is_stated():
    bound = pd.Timestamp("2024-03-10", tz="UTC")
    sql = sql_of(Threshold("when", "time", bound, below=True, or_missing=False), "standard")
    assert sql.startswith("/* Times are compared in UTC") and "'2024-03-10 00:00:00+00:00'" in sql
