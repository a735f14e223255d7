"""The README's and the guides' Python examples run, and so does every benchmark's quick size."""

import doctest
import importlib
import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if BLOCK.search(p.read_text())
]
SCRIPTS = [p for p in sorted(ROOT.glob("benchmarks/*.py")) if '"__main__"' in p.read_text()]
# What the pages say is true of their examples, by the names that each page ends with.
CLAIMS = {
    "README.md": {"estimate": 10.4},
    "policies.md": {"estimate": 12, "baseline.evaluate(by_area)": 12},
    "bandits.md": {"bandit.evaluate(2)": 0.8},
    "rollouts.md": {"panel.effect_": 0.86},
    "survival.md": {"study.arms()[1]": 3.49, "study.arms()[0]": 3.33},
    "effects.md": {"effect.effect_": 0.5},
    "code.md": {"change": 0.4},
    "kernel.md": {"effect.effect_": 1},
    "obp.md": {"evaluator.evaluate(policy_from_obp(action_dist, feedback))": 0.5},
    "econml.md": {"effect.effect_": 1},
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    script = tmp_path / "example.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    names = runpy.run_path(str(script), run_name="example")
    for expression, truth in CLAIMS.get(page.name, {}).items():
        estimate = eval(expression, names)
        assert abs(estimate.value - truth) < 3 * estimate.stderr < abs(truth) / 2, expression


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_benchmark_runs(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [str(script), "--quick"])
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    assert re.search(r"^\|.*\d", printed, re.MULTILINE)
    assert not re.search(r"\| -?(inf|nan) ", printed)
