"""The docs' examples run and print what the pages show, and every benchmark's quick size runs."""

import doctest
import importlib
import re
import runpy
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from evaluation import cli, demo

ROOT = Path(__file__).parents[1]
pages = SimpleNamespace(**runpy.run_path(str(ROOT / "tests" / "pages.py")))
SCRIPTS = sorted(ROOT.glob("benchmarks/[!_]*.py"))
# What the pages say is true of their examples, by the names that each page ends with.
CLAIMS = {
    "README.md": {"estimate": 10.4},
    "policies.md": {"estimate": 12},
    "bandits.md": {"bandit.evaluate(2)": 1.28},
    "rollouts.md": {"panel.effect_": 0.86},
    "survival.md": {"study.arms()[1]": 3.49, "study.arms()[0]": 3.33},
    "effects.md": {"effect.effect_": 0.5},
    "code.md": {"change": 0.4},
    "obp.md": {"evaluator.evaluate(policy_from_obp(action_dist, feedback))": 0.5},
    "episodes.md": {"evaluator.compare(protocol)": 0.497},
    "sequences.md": {"contrast": 1},
    "d3rlpy.md": {"evaluator.evaluate(1)": 2.95},
    "scale.md": {"evaluator.evaluate(lambda X: (X.age > 0).astype(int))": 0.399},
}
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for package in ("cme", "drl", "evaluation")
    for path in sorted((ROOT / package).rglob("*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.parametrize("module", MODULES)
def test_docstring_examples_hold(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testmod(importlib.import_module(module))
    assert results.attempted and not results.failed


@pytest.mark.parametrize("package", ["cme", "drl", "evaluation"])
def test_the_api_page_lists_every_public_name(package):
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert {f"{package}.{name}" for name in importlib.import_module(package).__all__} <= set(listed)


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    names = {"__name__": "example"}
    for example in pages.EXAMPLE.finditer(page.read_text()):
        printed = pages.printed_by(example["code"], names)
        is_current = example["output"] is None or pages.agrees(example["output"], printed)
        assert is_current, f"Run `make examples`. The example now prints:\n{printed}"
    for expression, truth in CLAIMS.get(page.name, {}).items():
        estimate = eval(expression, names)
        assert abs(estimate.value - truth) < 3 * estimate.stderr < abs(truth) / 2, expression


def test_a_page_may_differ_from_its_output_only_by_a_little():
    shown = "change: 1,204.50 (-0.02 to 3), better"
    assert pages.agrees(shown, "change:  1,210.07 (0.01 to 3), better\n")
    for old, new in ("1,204", "1,504"), ("-0.02", "0.20"), ("3", "4"), ("better", "worse"):
        assert not pages.agrees(shown, shown.replace(old, new))
    assert not pages.agrees(shown, shown + " 7")


def test_the_tutorial_quotes_what_its_commands_print(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    page = (ROOT / "docs/tutorial.md").read_text().replace("\\\n", "")
    Path("out").mkdir()
    log, _ = demo.campaign()
    log.to_csv("out/campaign.csv", index=False)
    for command in re.findall(r"^cme (.*?)(?: --report .*)?$", page, re.MULTILINE):
        assert cli.main(shlex.split(command)) == 0
    printed = log.head(3).to_csv(index=False) + capsys.readouterr().out
    words = printed.split()
    quoted = "".join(re.findall(r"^```text\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    for line in set(quoted.splitlines()) - {"", "…"}:
        length = len(line.split())
        runs = (" ".join(words[start : start + length]) for start in range(len(words)))
        assert any(pages.agrees(line, run) for run in runs), line


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_benchmark_runs(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [str(script), "--quick"])
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    assert re.search(r"^\|.*\d", printed, re.MULTILINE)
    assert not re.search(r"\| -?(inf|nan) ", printed)


def test_a_script_s_table_replaces_only_its_own():
    with_tables = runpy.run_path(str(ROOT / "benchmarks" / "_tables.py"))["with_tables"]
    page = "**Error (RMSE)** (`a.py`)\n\n| {} |\n\nText.\n\n**Error (RMSE)** (`b.py`)\n\n| 2 |\n"
    printed = "\nTime\n\n| 9 |\n\nError (RMSE)\n\n| 3 |\n"
    assert with_tables(page.format(1), "a.py", printed) == page.format(3)
    with pytest.raises(ValueError, match="no table"):
        with_tables(page, "b.py", "\nTime\n\n| 9 |\n")


def test_the_benchmarks_page_has_one_line_for_its_commit():
    with_commit = runpy.run_path(str(ROOT / "benchmarks" / "_tables.py"))["with_commit"]
    page = with_commit(with_commit((ROOT / "docs/benchmarks.md").read_text(), "older"), "newer")
    assert page.count("commit `newer`") == 1 and "`older`" not in page
