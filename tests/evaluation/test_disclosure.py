"""Nothing that is meant for sharing singles out fewer than 10 rows."""

import base64
import html
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

from cme import TreatmentEffect
from evaluation import plots
from evaluation.cli import main, result_of
from evaluation.cli.stray_rows import _other_rows
from evaluation.cli.subgroups import subgroups
from evaluation.report.privacy.disclosure import LoggedValues, parts_to_withhold, pooled_labels
from evaluation.report.privacy.redaction import Redactor

pytestmark = pytest.mark.usefixtures("quick_charts")
N = 400
FLAGS = "--context x,town,bonus --outcome y --outcome-model kernel"
SECRETS = re.compile(r"Secret|987,?65|9\.877e|31,?415|54\.32|(line|row) \d")


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    """Offer b adds 1. Row 0 alone has its town, bonus and dose, and rows 1 and 2 their offer."""
    rng = np.random.default_rng(0)
    x, urged = rng.normal(size=N), rng.integers(2, size=N)
    takes = np.where(rng.random(N) < 0.8, urged, rng.integers(2, size=N))
    frame = pd.DataFrame({"x": x, "urged": urged, "takes": takes}).assign(
        town=rng.choice(["north", "south", "west"], N),
        bonus=np.nan,
        offer=np.where(takes, "b", "a"),
        dose=urged + rng.normal(size=N),
        y=x + takes + rng.normal(size=N),
        episode=np.arange(N) // 4,
        step=np.arange(N) % 4,
    )
    frame.loc[0, ["town", "bonus", "dose"]] = "Secret's Hollow", 31415.0, 54.32
    frame.loc[1:2, "offer"] = "topSecret"
    monkeypatch.chdir(tmp_path)
    frame.to_csv("log.csv", index=False)
    return frame


def shared(command, capsys):
    """The JSON's data, and the text of the JSON, the report and its plots.

    The top of the report is what a terminal shows.
    """
    assert main([*command.split(), "--json", "--report", "r.html"]) == 0
    printed = capsys.readouterr().out
    page = Path("r.html").read_text(encoding="utf-8")
    drawn = [
        " ".join(ElementTree.XML(base64.b64decode(svg)).itertext())
        for svg in re.findall(r'base64,([^"]+)', page)
    ]
    words = html.unescape(re.sub(r'base64,[^"]+', "", page))
    json_words = re.sub(r"\d*\.\d{9,}", "", printed)  # long decimals hold any digits by chance
    return json.loads(printed), " ".join([json_words, words, *drawn])


def numbers_in(data):
    if isinstance(data, dict | list):
        items = data.values() if isinstance(data, dict) else data
        return [number for item in items for number in numbers_in(item)]
    return [data] if isinstance(data, float) else []


@pytest.mark.parametrize(
    ("command", "has_outlier"),
    [
        (f"evaluate log.csv {FLAGS} --action offer", True),
        (f"effect log.csv {FLAGS} --treatment offer --by town --by x --quantiles 0.001,0.5", False),
        (f"effect log {FLAGS} --treatment offer --by bonus --randomized --estimand att", True),
        (f"effect log.csv {FLAGS} --treatment takes --instrument urged", False),
        (f"effect log.csv {FLAGS} --treatment dose --instrument urged --doses 0,9", False),
        (
            "evaluate log.csv --context x --outcome y --action offer --episode episode --step step",
            True,
        ),
    ],
    ids=["evaluate", "effect", "folder", "compliers", "doses", "episodes"],
)
def test_no_output_quotes_what_few_rows_have(command, has_outlier, log, capsys):
    if has_outlier:
        log.loc[7, "y"] = 98765.0
    log.to_csv("log.csv", index=False)
    Path("log").mkdir()
    log[:200].to_parquet("log/0.parquet")
    log[200:].to_parquet("log/1.parquet")

    data, text = shared(command, capsys)
    assert [text[max(m.start() - 60, 0) : m.end() + 20] for m in SECRETS.finditer(text)] == []
    logged = log[["x", "y", "dose"]].to_numpy().ravel()
    assert not np.isclose(np.c_[numbers_in(data)], logged, rtol=1e-12, atol=0).any()
    assert not np.isclose(numbers_in(data), 4 * 98765.0).any()  # the greatest possible return


def test_the_owner_still_learns_which_cell_to_mend(log, capsys):
    log.assign(y=log.y.mask(log.index == 7, 98765)).to_csv("log.csv")
    assert main(f"evaluate log.csv {FLAGS} --action takes".split()) == 0
    out, err = capsys.readouterr()
    assert "The outcome 98765 in data row 8 makes" in err
    assert "The outcome (withheld) in one row makes" in out


def test_what_many_rows_have_is_still_given(log):
    log.assign(town=log.town.mask(log.index == 0, "west")).to_csv("log.csv", index=False)
    data = result_of(f"effect log.csv {FLAGS} --treatment offer --by town".split())
    (effect,) = data["effects"]
    assert effect["value"] == pytest.approx(1, abs=0.3)
    assert [group["name"] for group in effect["subgroups"]] == ["north", "south", "west"]
    towns = {"town = north", "town = south", "town = west"}
    assert {row["name"] for row in effect["balance"]} == {"x", *towns}
    assert [q["effect"] for q in effect["quantiles"]] == pytest.approx([1] * 5, abs=0.5)
    assert sum("Left out" in note for note in data["notes"]) == 1


@pytest.mark.parametrize(
    "command",
    [
        "evaluate {} --action offer",
        "evaluate {} --action offer --context x --policy rule --baseline a",
        "effect {} --treatment offer --context x --quantiles 0.5",
    ],
)
def test_the_few_rows_of_a_rare_action_leave_no_trace_in_any_figure(command, log):
    log["rule"] = np.where(log.x > 0, "a", "b")
    log.to_csv("log.csv", index=False)
    log.drop([1, 2]).to_csv("without.csv", index=False)
    command += " --outcome y --randomized --outcome-model kernel"
    ours, without = (result_of(command.format(name).split()) for name in ("log.csv", "without.csv"))
    assert "the few rows with a rare offer" in " ".join(ours["notes"])
    assert ours | {"notes": []} == without | {"notes": []}


def test_a_rare_action_with_many_rows_but_few_outcomes_is_refused(log, capsys):
    log.loc[10:39, "offer"] = "c"
    log.loc[1:2, "offer"] = "a"
    log.loc[13:39, "y"] = np.nan
    log.to_csv("log.csv", index=False)
    command = "evaluate log.csv --action offer --outcome y --randomized --missing-outcome adjust"
    assert main(command.split()) == 1
    assert "The offer 'c'" in capsys.readouterr().err


def test_a_folder_loses_the_same_rows():
    dd = pytest.importorskip("dask.dataframe")
    frame = pd.DataFrame({"x": range(12)})
    kept = _other_rows(dd.from_pandas(frame, npartitions=3), frame.x.isin([1, 4, 11]).to_numpy())
    assert kept.x.compute().tolist() == [0, 2, 3, 5, 6, 7, 8, 9, 10]


def test_the_whole_less_the_subgroups_leaves_no_few_rows(log):
    command = "effect log.csv --treatment takes --outcome y --randomized --by town"
    (effect,) = result_of(command.split())["effects"]
    smallest = log.town[(log.takes == log.takes[0]) & (log.index > 0)].value_counts().idxmin()
    towns = log.town.mask(log.town.isin([smallest, log.town[0]]), f"{smallest} + (others)")
    means = log.groupby([towns, "takes"]).y.mean().unstack()
    shown = {group["name"]: group["value"] for group in effect["subgroups"]}
    assert shown == pytest.approx((means[1] - means[0]).to_dict(), abs=0.01)


@given(st.integers(0, 10**6))
@settings(max_examples=20, deadline=None)
def test_each_arm_has_none_or_ten_rows_of_a_pooled_label(seed):
    rng = np.random.default_rng(seed)
    labels = pd.Series(rng.choice(6, 300, p=rng.dirichlet(np.ones(6))))
    treated = rng.random(300) < 0.3
    counts = pd.crosstab(pooled_labels(labels, [~treated, treated]), treated)
    assert not counts.isin(range(1, 10)).any(axis=None)


@pytest.mark.parametrize(
    "command",
    [
        "evaluate --action offer --always topSecret",
        "evaluate --action offer --baseline topSecret",
        "evaluate --action offer --policy-probs p_",
        "evaluate --action offer --policy rule",
        "evaluate --action offer --policy mixed",
        "evaluate --action few --always False",
        "evaluate --action takes --source few",
        "effect --treatment offer --control topSecret",
        "effect --treatment few",
        "effect --treatment few --control True",
        "effect --treatment few --instrument urged",
        "effect --treatment takes --instrument few",
    ],
)
def test_a_question_about_few_rows_is_refused(command, log, capsys):
    log["mixed"] = np.where(log.x > 0, "a", "topSecret")
    log.assign(few=log.index < 9, rule="topSecret", p_topSecret=1, p_a=0).to_csv("log.csv")
    assert main(f"{command} log.csv {FLAGS}".split()) == 1
    assert re.search("rests on [29] of the log's rows", capsys.readouterr().err)


def test_a_curve_steps_only_where_ten_rows_have_passed(log):
    model = TreatmentEffect(outcome_model="kernel").fit(log.x, log.y, log.takes)
    curves = model.distributions()
    knots = dict.fromkeys(curves, LoggedValues(log.y).knots())
    for line in plots.plot_distributions(curves, Figure().subplots(), knots=knots).lines:
        y, cdf = line.get_data()
        steps = y[np.diff(cdf, prepend=0) > 0]
        rows_between = np.diff(np.searchsorted(np.sort(log.y), [-np.inf, *steps, np.inf]))
        assert len(steps) > 30 and rows_between.min() >= 7  # a blurred knot moves by a row or two
        assert not np.isin(y, log.y).any()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(10, 200), st.sampled_from([0, 0.3, 0.9]))
def test_a_blurred_value_is_common_or_new_and_stays_near_its_rank(seed, n, zeros):
    rng = np.random.default_rng(seed)
    values = np.sort(rng.lognormal(size=n) * (rng.random(n) > zeros))
    blurred = LoggedValues(values).blurred(values)
    for rank, (value, shown) in enumerate(zip(values, blurred, strict=True)):
        rows = np.sum(values == value)
        if rows >= 10:
            assert shown == value
        elif min(np.sum(values <= value), np.sum(values >= value)) < 10:
            assert np.isnan(shown)
        else:
            assert shown not in values
            assert values[max(rank - 9, 0)] < shown < values[min(rank + 9, n - 1)]


@given(st.lists(st.lists(st.integers(0, 25), min_size=4, max_size=4), min_size=1, max_size=3))
@settings(max_examples=60)
def test_what_is_withheld_of_a_row_is_nothing_or_ten_rows_or_all(rows):
    counts = pd.DataFrame(rows)
    shown = counts.drop(columns=parts_to_withhold(counts))
    assert not shown.isin(range(1, 10)).any(axis=None)
    for total, visible in zip(counts.sum(axis=1), shown.sum(axis=1), strict=True):
        assert total == visible or total - visible >= 10 or visible == 0
    assert shown.shape == counts.shape or counts.isin(range(1, 10)).any(axis=None)


@pytest.mark.parametrize("west_controls", [20, 0], ids=["rare in one arm", "rare in the log"])
def test_no_table_of_balance_gives_a_small_count_away(west_controls, log):
    treated, controls = np.flatnonzero(log.takes == 1), np.flatnonzero(log.takes == 0)
    log["town"] = np.where(log.index % 3, "north", "south")
    log.loc[[*treated[:3], *controls[:west_controls]], "town"] = "west"
    log["bonus"] = log.x.where(log.index.isin([treated[0], *controls[:20]]), 0)
    log.loc[[treated[5], *controls[:20]], "x"] = np.nan
    log.to_csv("log.csv", index=False)
    flags = "--context town,bonus,x --outcome y --randomized --outcome-model kernel"
    (effect,) = result_of(f"effect log.csv --treatment takes --by urged {flags}".split())["effects"]

    table = pd.DataFrame(effect["arm_balance"]).set_index("column")
    figures = table.filter(regex="^mean|^sd|^smd|^weighted").dropna(how="all")
    assert list(figures.index) == ["town=north", "x"]
    north = np.mean(log.town[treated] == "north")
    assert table.mean_treated["town=north"] == pytest.approx(north)
    assert pd.isna(table.n_treated["x"])  # it is one short of the arm's size
    for estimate in effect, *effect["arms"]:
        assert [row["name"] for row in estimate["balance"]] == ["town = north", "x"]
    assert [group["balance"] for group in effect["subgroups"]] == [[], []]


def test_the_sizes_of_a_panel_s_lags_do_not_give_a_small_cohort_away():
    unit, time = np.indices((83, 5)).reshape(2, -1)
    on = time >= np.select([unit < 30, unit < 33], [2, 3], 9)
    y = on + np.random.default_rng(0).normal(size=len(on))
    pd.DataFrame({"unit": unit, "time": time, "on": on, "y": y}).to_csv("log.csv", index=False)
    data = result_of(
        [
            "effect",
            "log.csv",
            "--unit",
            "unit",
            "--time",
            "time",
            "--treatment",
            "on",
            "--outcome",
            "y",
        ]
    )
    assert {lag["effective_sample_size"] for lag in data["event_study"]} == {30}  # and not 33


def test_quarters_of_dates_are_named_by_their_cuts():
    days = pd.Series(pd.date_range("2024-01-01", periods=101))
    assert subgroups(days).value_counts(sort=False).to_dict() == {
        "1: up to 2024-01-26": 26,
        "2: over 2024-01-26 to 2024-02-20": 25,
        "3: over 2024-02-20 to 2024-03-16": 25,
        "4: over 2024-03-16": 25,
    }


def test_rows_are_counted_across_partitions():
    dd = pytest.importorskip("dask.dataframe")
    frame = pd.DataFrame({"town": ["a", "b"] * 10 + ["c"] * 9, "flag": [0] * 20 + [1] * 9})
    for table in frame, dd.from_pandas(frame, npartitions=4):
        redactor = Redactor.of([table])
        names = ["town = a", "town = b", "town = c", "flag"]
        assert [redactor.hides(name) for name in names] == [False, False, True, True]
        assert redactor.message("It's 'a', not 'c'.") == "It's 'a', not (withheld)."


def test_a_rule_s_report_ranks_no_action_that_few_rows_took(capsys):
    flags = "--context x --action offer --outcome y --outcome-model kernel --save rule"
    _, text = shared(f"learn log.csv {flags}", capsys)
    assert re.search("“[ab]” to", text) and "Secret" not in text
