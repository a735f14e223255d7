import dataclasses
import json
import os
import shlex
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import typer
from scipy.special import softmax

import evaluation
from cme import PolicyEvaluator
from evaluation.cli import main, output, result_of, running
from evaluation.report.blocks import Summary
from evaluation.tables import ReadOptions

pytestmark = pytest.mark.usefixtures("quick_charts")
EVALUATE = "evaluate log.csv --context x,town --action offer --outcome y"
EFFECT = "effect log.csv --context x,town --treatment offer --outcome y"
DOSES = "evaluate log.csv --context x --action dose --outcome response"
PAIRS = DOSES.replace("dose", "dose,second")


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    """Offer b adds 1 and c adds 2 in the north; x drives both the offer and the outcome."""
    rng, n = np.random.default_rng(3), 600
    x, north = rng.normal(size=n), rng.random(n) < 0.5
    chances = softmax(np.outer(x, [0.6, -0.6, 0]), axis=1)
    code = (rng.random((n, 1)) > chances.cumsum(axis=1)[:, :2]).sum(axis=1)
    dose, second = 5 + 0.5 * x + rng.normal(size=n), rng.normal(size=n)
    frame = pd.DataFrame({"x": x, "town": np.where(north, "north", "south"), "dose": dose}).assign(
        offer=np.array(["a", "b", "c"])[code],
        y=2 * x + (code == 1) + 2 * north * (code == 2) + 0.3 * rng.normal(size=n),
        chance=chances[np.arange(n), code],
        rule=np.where(north, "c", "b"),
        second=second,
        response=x + 0.5 * dose + second + 0.2 * rng.normal(size=n),
        user=np.arange(n) // 3,
        site=np.where(np.arange(n) < 300, "old", "new"),
        p_b=0.25,
        p_a=0.75,
    )
    monkeypatch.chdir(tmp_path)
    frame.to_csv("log.csv", index=False)
    return frame


def words(command):
    return [*shlex.split(command), "--outcome-model", "kernel"]


def result(command):
    return result_of(words(command))


def by_name(items):
    return {item["name"]: item for item in items}


def test_every_form_of_policy_finds_the_truth(log):
    found = result(f"{EVALUATE} --always a --always b --policy rule --policy-probs p_")
    base, north = 2 * log.x.mean(), (log.town == "north").mean()
    truth = {"always a": base, "always b": base + 1, "rule": base + 1 + north, "p_*": base + 0.25}
    assert {p["name"]: p["value"] for p in found["policies"]} == pytest.approx(truth, abs=0.1)
    assert log.y[log.offer == "a"].mean() > log.y[log.offer == "b"].mean()  # the trap
    assert found["leader"] == "rule"
    assert found["logged"]["value"] == pytest.approx(log.y.mean())
    for policy in found["policies"]:
        assert policy["reliable"] and policy["interval"][0] < policy["value"]
        assert policy["difference"]["value"] == pytest.approx(policy["value"] - log.y.mean())


def test_flags_reach_the_evaluator(log):
    flags = "--propensity chance --groups user --source site --seed 5 --minimize"
    found = result(f"{EVALUATE} {flags}")
    evaluator = PolicyEvaluator("kernel", random_state=5)
    evaluator.fit(log[["x", "town"]], log.y, log.offer, log.chance, log.user, log.site)
    expected, policy = evaluator.evaluate("b"), by_name(found["policies"])["always b"]
    assert [policy["value"], policy["stderr"]] == pytest.approx([expected.value, expected.stderr])
    assert (found["leader"], policy["difference"]["verdict"]) == ("always a", "worse")
    assert found == result(f"{EVALUATE} {flags}")


def test_the_terminal_leads_with_the_answer(capsys):
    assert main(words(f"{EVALUATE} --always a --policy rule --source site --randomized new")) == 0
    out = capsys.readouterr().out
    assert out.startswith("“rule” leads") and "That is better than the log." in out
    assert "confounding" not in out and "new (randomised)" in out


def test_a_baseline_with_shares_and_totals(log):
    north, flags = (log.town == "north").mean(), "--always b --policy-probs p_ --seed 1 --seed 1"
    found = result(f"{EVALUATE} {flags} --baseline rule")  # a column that no other flag names
    always, mixed = found["policies"]
    assert found["baseline"]["shares"] == pytest.approx({"a": 0, "b": 1 - north, "c": north})
    assert (always["shares"]["b"], mixed["shares"]) == (1, {"a": 0.75, "b": 0.25, "c": 0})
    assert found["logged"]["shares"] == pytest.approx(dict(log.offer.value_counts(normalize=True)))
    gain = always["difference"]
    assert gain["value"] == pytest.approx(always["value"] - found["baseline"]["value"])
    assert (gain["total"], gain["verdict"]) == (pytest.approx(-600 * north, abs=60), "worse")
    assert gain["simultaneous_interval"][0] < gain["interval"][0]
    gains = [p["difference"]["value"] for p in result(f"{EVALUATE} --baseline a")["policies"]]
    assert gains == pytest.approx([0, 1, 2 * north], abs=0.12)


def test_doses(log):
    found = result(DOSES)
    curve = found["dose_response"]
    below = [np.mean(log.dose <= dose) for dose in curve["dose"]]
    assert below == pytest.approx(np.linspace(0.05, 0.95, 10), abs=0.01)
    assert np.polyfit(curve["dose"], curve["value"], 1)[0] == pytest.approx(0.5, abs=0.12)
    inside, outside = result(f"{DOSES} --always 5 --always 50")["policies"]
    assert (inside["name"], inside["reliable"], outside["reliable"]) == ("always 5", True, False)
    (pair,) = result(f"{PAIRS} --always 5,0.5")["policies"]
    assert pair["value"] == pytest.approx(log.x.mean() + 3, abs=0.15)


@pytest.mark.parametrize(("form", "five"), [("{:.1f}%", 0.05), ("${:.2f}", 5)])
def test_doses_with_a_percent_or_a_currency_sign(log, form, five):
    log.assign(dose=log.dose.map(form.format), new=form.format(5)).to_csv("log.csv", index=False)
    always, column = result(f"{DOSES} --always {form.format(5)} --policy new")["policies"]
    assert always["name"] == f"always {five}"
    assert always["value"] == pytest.approx(log.x.mean() + 2.5, abs=0.15)
    assert column["value"] == pytest.approx(always["value"], abs=0.02)


def test_a_dose_that_is_off_by_a_percent_sign_is_refused(log, capsys):
    def error(flags):
        assert main(words(f"{DOSES} {flags}")) == 1
        return capsys.readouterr().err

    assert "without the percent sign" in error("--always 5%")
    percentages = log.dose.map("{:.1f}%".format)
    log.assign(dose=percentages).to_csv("log.csv", index=False)
    for flags in "--always 5", "--always 4% --baseline 5":
        assert "would be 500%. Write 5% or 0.05" in error(flags)
    log.assign(dose=percentages.mask(log.index == 7, "lots")).to_csv("log.csv", index=False)
    assert "'lots' is not a number" in error("")


def test_effects_by_subgroup_and_quantile():
    found = result(f"{EFFECT} --by town --by site --quantiles 0.5")
    b, c = found["effects"]
    assert (found["control"], b["treatment"], c["treatment"]) == ("a", "b", "c")
    assert [b["value"], b["quantiles"][0]["effect"]] == pytest.approx([1, 1], abs=0.3)
    groups = {group["name"]: group["value"] for group in c["subgroups"]}
    assert groups == pytest.approx({"north": 2, "south": 0, "new": 1, "old": 1}, abs=0.2)
    assert [group["by"] for group in c["subgroups"]] == ["town", "town", "site", "site"]
    witness = b["test"]["witness"]
    assert b["test"]["pvalue"] < 0.05
    assert np.argmax(witness["value"]) > np.argmin(witness["value"])
    assert sorted(len(e["sensitivity"]["benchmarks"]) for e in (b, c)) == [0, 2]


def test_control_estimand_and_a_numeric_subgroup_with_gaps(log):
    log = log[log.offer != "a"].assign(y=lambda log: log.x - (log.offer == "b") + 0.1 * log.second)
    log.assign(age=(log.user % 40).where(log.user % 4 > 0)).to_csv("log.csv")
    flags = "--control c --estimand att --minimize --by age --quantiles ''"
    (effect,) = result(f"{EFFECT} {flags}")["effects"]
    assert (effect["value"], effect["verdict"]) == (pytest.approx(-1, abs=0.15), "better")
    names = [group["name"] for group in effect["subgroups"]]
    assert [name.partition(":")[0] for name in names] == ["(missing)", "1", "2", "3", "4"]
    assert float(names[1].removeprefix("1: up to ")) == pytest.approx(10, abs=1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{EVALUATE} --context Offer", "'offer' is in both --context and --action"),
        (f"{EVALUATE} --context y", "'y' is in both --context and --outcome"),
        (f"{EFFECT} --context chance --propensity chance", "--context and --propensity"),
        (f"{EFFECT} --by y", "'y' is in both --by and --outcome"),
        (f"{EVALUATE} --context dosee", "Did you mean 'dose'?"),
        (f"{EVALUATE} --always d", "never shows the action 'd'"),
        (f"{EVALUATE} --policy town", "--policy 'town': The log never shows the action 'north'"),
        (f"{EVALUATE} --policy-probs p_a", "--policy-probs 'p_a': "),
        (f"{EVALUATE} --propensity dose", "but data row 1 holds"),
        (f"{EVALUATE} --randomized new", "pass --source"),
        (f"{EVALUATE} --action-type discrete".replace("offer", "user"), "Name some with --always"),
        (f"{EVALUATE} --action-type slate", "--action-type takes"),
        (f"{EVALUATE} --memory-limit lots", "--memory-limit must be"),
        (f"{EVALUATE} --decimal x", "--decimal takes"),
        (f"{EVALUATE} --seed x", "--seed"),
        (f"{EVALUATE} --report log.csv", "would overwrite or add to the log"),
        (f"{EVALUATE} --report other.csv", "ends in .html"),
        (f"{EVALUATE} --context dosee --report nowhere/r.html", "folder that does not exist"),
        (f"{DOSES} --always much", "--always takes a number"),
        (PAIRS, "Name --always or --policy"),
        (f"{DOSES} --policy-probs p_", "needs discrete actions"),
        (f"{DOSES} --action-type discrete", "pass --action-type continuous"),
        (f"{EFFECT} --weight y,response", "with --weight y, then with --weight response."),
        (f"{EVALUATE} --baseline d", "--baseline 'd' must be an action ("),
        (f"{EVALUATE} --baseline town", "--baseline 'town': The log never shows the action"),
        (f"{EVALUATE} --always a --baseline a", "is the only policy"),
        (f"{EFFECT} --quantiles 50", "between 0 and 1"),
        (EFFECT.replace("offer", "dose"), "use cme evaluate"),
        (f"{EFFECT} --control z", "never shows the treatment 'z'"),
        ("evaluate log.csv --action offer --outcome y", "Missing option '--context'"),
        (EVALUATE.replace("log.csv", "absent.csv"), "does not exist"),
    ],
)
def test_bad_input_is_one_line(command, message, capsys, log):
    assert main(words(command)) in (1, 2)
    out, err = capsys.readouterr()
    assert out == "" and err.startswith("Error: ") and err.count("\n") == 1
    assert message in err
    assert pd.read_csv("log.csv").shape == log.shape


def test_a_repeated_flag_is_named(capsys):
    assert (
        result_of(words(f"{EFFECT} --control a --baseline=b --randomized --quantiles ''"))[
            "control"
        ]
        == "b"
    )
    assert "--control takes one value, so 'b' was used and 'a' ignored" in capsys.readouterr().err


def test_a_link_to_the_log_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "report.html").symlink_to("log.csv")
    assert main(words(f"{EVALUATE} --report report.html")) == 1
    assert "would overwrite or add to the log" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="needs limits on the size of files")
def test_a_report_that_cannot_be_written_leaves_the_old_one(tmp_path, capsys):
    import resource

    report, summary = tmp_path / "r.html", Summary("New.", "Sure.", "all")
    report.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(typer.Exit):
            output.write_report(report, "Title", summary, list, {}, [])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert report.read_text() == "old" and "could not be written" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.csv", "r.html"]


@pytest.mark.parametrize("as_json", [True, False])
def test_output_that_cannot_be_written_is_one_line(as_json, capsys, monkeypatch):
    with open(os.open("log.csv", os.O_RDONLY), "w") as unwritable:
        monkeypatch.setattr(sys, "stdout", unwritable)
        assert not output.show(Summary("New.", "Sure.", "all"), {}, [], as_json)
    assert capsys.readouterr().err.startswith("Error: The answer could not be written")


def test_an_answer_that_cannot_be_printed_gets_its_report_and_a_failing_status(monkeypatch):
    with open(os.open("log.csv", os.O_RDONLY), "w") as unwritable:
        monkeypatch.setattr(sys, "stdout", unwritable)
        assert main([*words(EVALUATE), "--report", "r.html"]) == 1
    assert os.path.getsize("r.html") > 1000


@pytest.mark.parametrize("stage", ["evaluation.cli.commands.run", "evaluation.cli.logs.load"])
@pytest.mark.parametrize(
    ("mishap", "status", "line"),
    [(KeyboardInterrupt, 130, "Interrupted."), (MemoryError, 1, "Error: Out of memory.")],
)
def test_ctrl_c_and_a_full_memory_are_one_line(stage, mishap, status, line, capsys, monkeypatch):
    monkeypatch.setattr(stage, Mock(side_effect=mishap))
    assert main(words(EVALUATE)) == status
    err = capsys.readouterr().err
    assert err.startswith(line) and err.count("\n") == 1


def test_notes_and_progress_stay_off_stdout(log, capsys, monkeypatch):
    monkeypatch.setattr(running, "QUIET_SECONDS", 0)
    log.assign(offer=log.user % 25, y=0).to_csv("log.csv")
    assert main(words(f"{EVALUATE} --always 3 --json")) == 0
    out, err = capsys.readouterr()
    found = json.loads(out, parse_constant=pytest.fail)  # the lift over a mean of 0 is no number
    assert found["policies"][0]["difference"]["relative"] is None and found["leader"] is None
    assert "--action-type continuous" in found["notes"][0]
    assert f"Note: {found['notes'][0]}" in err and "Reading the log" in err


def test_two_spellings_of_a_level_get_a_note(log, capsys):
    log.assign(town=log.town.mask(log.index == 0, "North")).to_csv("log.csv")
    (note,) = result(f"{EVALUATE} --always a")["notes"]
    assert "(withheld) and 'north'" in note and "line" not in note
    assert "line 3: " in (whole := capsys.readouterr().err) and "'North' and 'north'" in whole
    assert result(f"{EVALUATE} --always a --categorical town")["notes"] == []


def test_only_the_library_s_own_terms_become_flags(log, capsys):
    log.assign(action_type=np.where(log.index == 0, "row 7 of X", log.index)).to_csv("log.csv")
    assert main(words(f"{EVALUATE} --context action_type --categorical action_type")) == 1
    err = capsys.readouterr().err
    assert "Column 'action_type' of --context has 600" in err and "pass it as --groups" in err


def test_a_plain_ab_test_of_a_rate_gives_the_textbook_numbers(capsys):
    """30 of 100 against 20 of 200."""
    won = np.r_[np.arange(100) < 30, np.arange(200) < 20]
    pd.DataFrame({"arm": ["b"] * 100 + ["a"] * 200, "won": won}).to_csv("ab.csv")
    (effect,) = result("effect ab.csv --treatment arm --outcome won --randomized")["effects"]
    (policy,) = result(
        "evaluate ab.csv --action arm --outcome won --always b --baseline a --randomized"
    )["policies"]
    for found, gain in (effect, effect), (policy, policy["difference"]):
        assert gain["value"] == pytest.approx(0.2, abs=0.003)
        assert gain["sampling_error"] == pytest.approx((0.21 / 100 + 0.09 / 200) ** 0.5, rel=0.03)
        assert gain["stderr"] == pytest.approx(
            np.hypot(gain["sampling_error"], gain["bias_allowance"])
        )
        assert found["odds_ratio"]["value"] == pytest.approx(30 / 70 / (20 / 180), rel=0.03)
        katz = 3 * np.exp(np.array([-1.96, 1.96]) * (0.7 / 30 + 0.9 / 20) ** 0.5)
        assert found["risk_ratio"]["interval"] == pytest.approx(katz, rel=0.08)
    assert effect["sensitivity"] is None


def test_a_table_of_cell_counts_is_read_as_its_people(capsys):
    cells = pd.DataFrame({"arm": list("aabb"), "won": [0, 1, 0, 1], "n": [900, 100, 850, 150]})
    cells.to_csv("cells.csv")
    effect = "effect cells.csv --treatment arm --outcome won --randomized"
    (found,) = result(f"{effect} --counts n")["effects"]
    stderr = ((0.1 * 0.9 + 0.15 * 0.85) / 1000) ** 0.5
    assert [found["value"], found["stderr"]] == pytest.approx([0.05, stderr], rel=0.03)
    assert found["reliable"] and not found["warnings"]
    flags = "--action arm --outcome won --randomized --counts n --always b --baseline a"
    (policy,) = result(f"evaluate cells.csv {flags}")["policies"]
    assert policy["difference"]["total"] == pytest.approx(100, rel=0.03)

    pd.concat([cells] * 10).to_csv("cells.csv")
    assert "pass them as --counts" in result(f"{effect} --weight n")["notes"][0]
    for counts, chance, message in (2.5, 0.5, "--counts is 2.5"), (50, 7, "holds 7"):
        cells.assign(n=[90, 10, counts, 15], p=[0.5, 0.5, chance, 0.5]).to_csv("cells.csv")
        capsys.readouterr()
        assert main(words(f"{effect} --counts n --propensity p")) == 1
        assert message in (err := capsys.readouterr().err) and "data row 3" in err


def test_policies_keep_to_the_open_actions(log, capsys):
    """Offer c is open in the north alone."""
    log = log[(log.offer != "c") | (log.town == "north")]
    log.assign(open_a=1, open_b="yes", open_c=log.town == "north").to_csv("log.csv")
    found = by_name(result(f"{EVALUATE} --allowed open_")["policies"])
    truth = 2 * log.x.mean() + np.where(log.town == "north", 2, 0.5).mean()
    assert found["c if open"]["value"] == pytest.approx(truth, abs=0.1)
    assert main(words(f"{EVALUATE} --allowed open_ --always c")) == 1
    assert "--allowed rules out" in capsys.readouterr().err


def test_weights_and_missing_outcomes(log, capsys):
    """The north counts thrice, and high outcomes are seldom recorded."""
    north, lost = log.town == "north", (log.x > 0) & (log.user % 2 == 0)
    log.assign(y=log.y.mask(lost), people=1 + 2 * north).to_csv("log.csv")
    assert main(words(EFFECT)) == 1
    assert "pass --missing-outcome adjust" in capsys.readouterr().err
    flags, weights = "--weight people --missing-outcome adjust", 1 + 2 * north
    found = result(f"{EFFECT} {flags} --quantiles ''")
    effect = found["effects"][1]
    assert effect["value"] == pytest.approx(np.average(2 * north, weights=weights), abs=0.12)
    assert "outcome is missing in" in found["notes"][0] and effect["warnings"] == []
    found = result(f"{EVALUATE} {flags} --policy rule")
    assert found["logged"]["value"] == pytest.approx(np.average(log.y, weights=weights), abs=0.08)
    (rule,) = found["policies"]
    assert rule["shares"]["c"] == pytest.approx(np.average(north, weights=weights))
    assert rule["difference"]["total"] == pytest.approx(rule["difference"]["value"] * weights.sum())


def test_two_switches_make_four_arms(log):
    mail, call = log.user % 2, log.index % 2
    y = log.x + mail + 2 * call - 4 * mail * call + 0.1 * log.second
    log.assign(mail=mail, call=call, y=y).to_csv("log.csv")
    found = result("effect log.csv --context x --treatment mail,call --outcome y --quantiles ''")
    truth = {"mail=0, call=1": 2, "mail=1, call=0": 1, "mail=1, call=1": -1}
    assert {e["treatment"]: e["value"] for e in found["effects"]} == pytest.approx(truth, abs=0.1)


def test_each_warning_is_said_once_and_in_flags(log, capsys, tmp_path):
    log = log[log.offer != "c"].replace({"offer": {"a": "control", "b": "sham"}})
    log.assign(x=log.x.mask(log.user % 20 == 0, -999)).to_csv("log.csv")
    assert main(words(f"{EFFECT} --by site --randomized --quantiles '' --report r.html")) == 0
    for text in "".join(capsys.readouterr()), (tmp_path / "r.html").read_text(encoding="utf-8"):
        assert text.count("pass --control sham") == text.count("pass it to --missing") == 1


def test_text_from_the_log_stays_text(log, capsys):
    log.replace({"offer": {"a": "[/bold]:smile:", "b": "\x1b[2Jb"}}).to_csv("log.csv")
    assert main(words(EVALUATE)) == 0
    out = capsys.readouterr().out
    assert "always [/bold]:smile:" in out and r"always \x1b[2Jb" in out and "\x1b" not in out


def test_reading_flags(log, capsys):
    clean = result(f"{EVALUATE} --always b")["policies"][0]["value"]
    log.to_csv("log.csv", sep=";", decimal=",", encoding="utf-16")
    messy = result(f"{EVALUATE} --always b --encoding utf-16 --missing ? --missing -")
    assert messy["policies"][0]["value"] == pytest.approx(clean)
    for command in ("evaluate", "effect"):
        assert main([command, "--help"]) == 0
        text = capsys.readouterr().out
        assert all(
            f"--{f.name.replace('_', '-')} " in text for f in dataclasses.fields(ReadOptions)
        )


def test_help_loads_nothing_heavy_and_imports_add_no_warning_filters():
    code = (
        "import sys; from evaluation.cli import main; main(['evaluate', '--help']); "
        "print({'numpy', 'pandas', 'torch', 'matplotlib', 'dask', 'cme'} & set(sys.modules)); "
        "import warnings; before = warnings.filters[:]; from evaluation import read_table; "
        "print(warnings.filters == before)"
    )
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--policy-probs" in out.stdout and out.stdout.endswith("set()\nTrue\n")
    assert evaluation.Baseline.__name__ == "Baseline" and callable(evaluation.read_table)
