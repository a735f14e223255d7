import base64
import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2

from cme import Diagnostics, Estimate, Estimates, Finding, PolicyEvaluator
from evaluation.cli import result_of
from evaluation.report.text import trust, wording
from evaluation.report.text.verdicts import Comparison

MARKUP, DOLLARS, COLUMN = "<img src=x.png>", r"$5 or \$^$ 券", "<b>age</b>" + "_long" * 12

# Frames the report at each width, and writes what it measures into its own page.
PROBE = """<body><script>
for (const width of [360, 1000]) {
  const frame = Object.assign(document.createElement("iframe"), {width, srcdoc: REPORT});
  frame.onload = () => {
    const page = frame.contentDocument, root = page.documentElement;
    document.body.dataset["at" + width] = JSON.stringify({
      overflow: root.scrollWidth - root.clientWidth,
      images: [...page.images].map(image => image.naturalWidth > 0),
      first: page.querySelector("tbody").innerText,
    });
  };
  document.body.append(frame);
}
</script>"""


def report(folder, command, *more, **columns):
    """Runs a command on a log in which the second offer adds 1. Returns its JSON and its page."""
    rng, n = np.random.default_rng(1), 400
    x, second = rng.normal(size=n), rng.random(n) < 0.5
    log = pd.DataFrame({COLUMN: x, "offer": np.where(second, MARKUP, DOLLARS)})
    log.assign(y=x + second + rng.normal(size=n)).assign(**columns).to_csv(folder / "log.csv")
    role = {"evaluate": "--action", "effect": "--treatment"}[command]
    flags = ["--context", COLUMN, role, "offer", "--outcome", "y", "--outcome-model", "kernel"]
    flags += [*more, "--report", str(folder / "r.html")]
    data = result_of([command, str(folder / "log.csv"), *flags])
    return data, (folder / "r.html").read_text(encoding="utf-8")


def drawn_text(page):
    drawings = re.findall(r"svg\+xml;base64,([^\"]+)", page)
    return " ".join(" ".join(ElementTree.XML(base64.b64decode(d)).itertext()) for d in drawings)


@pytest.fixture(scope="module")
def policy_report(tmp_path_factory):
    return report(tmp_path_factory.mktemp("report"), "evaluate")


def test_the_page_leads_with_the_answer_and_holds_each_part(policy_report):
    data, page = policy_report
    top = html.unescape(page[: page.index("<table>")])
    assert data["answer"] in top
    checked, assumed = top.split("<h3>Checked in the log</h3>")[1].split("Assumed, and not checked")
    assert "Overlap" in checked and "No hidden confounding" in assumed
    assert re.findall("<h2>(.*)</h2>", page) == [
        "The policies",
        "Outcome distributions",
        "What was adjusted for",
        "What a hidden confounder could do",
        "This run",
    ]


def test_text_stays_text_and_nothing_is_fetched(policy_report):
    page = policy_report[1]
    assert (
        MARKUP not in page and "<b>age" not in page and "<script" not in page and "url(" not in page
    )
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    assert MARKUP in drawn_text(page) and DOLLARS in drawn_text(page)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_in_a_browser_at_phone_and_desk_width(policy_report, tmp_path):
    page, probe = policy_report[1], tmp_path / "probe.html"
    probe.write_text(PROBE.replace("REPORT", json.dumps(page).replace("<", r"\u003c")))
    command = ["chromium", "--headless", "--disable-gpu", "--disable-background-networking"]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", probe.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    measured = re.findall(r'data-at\d+="([^"]*)"', dom.stdout)
    assert len(measured) == 2
    for seen in (json.loads(html.unescape(text)) for text in measured):
        assert seen["overflow"] == 0
        assert seen["images"] == [True] * page.count("<figure>")
        assert MARKUP in seen["first"] and DOLLARS in seen["first"]


def test_nothing_reliable_gets_no_winner(tmp_path):
    offer = lambda log: np.where(log[COLUMN] > 0, "high", "low")  # noqa: E731
    data, page = report(tmp_path, "evaluate", offer=offer, y=lambda log: log.y > 0)
    assert data["leader"] is None and data["answer"].startswith("This log cannot say")
    assert 'class="trust none"' in page and "no result to overturn" in page
    assert 'class="failed"><b>Overlap' in page
    assert not re.search('class="key"|>Lift<|>Total<|Odds ratio', page)


def test_an_effect_on_a_mostly_zero_outcome(tmp_path):
    data, page = report(tmp_path, "effect", "--randomized", y=lambda log: (log.y - 1.5).clip(0))
    assert "confound" not in page and "assigned at random" in page
    assert data["answer"] in html.unescape(page) and "Share at 0" in page
    assert "witness function" in drawn_text(page) and "quantile" in drawn_text(page)
    assert "no clear link" in page and "Propensity scores" not in drawn_text(page)


@pytest.mark.parametrize(("second", "is_close"), [(1.0, True), (0.4, False)])
def test_a_leader_that_is_not_clearly_ahead_says_so(second, is_close, tmp_path):
    noise = np.tile(np.random.default_rng(0).normal(size=200), 3)
    y = noise + np.repeat([0, 1.05, second], 200)
    pd.DataFrame({"arm": np.repeat(["none", "a", "b"], 200), "y": y}).to_csv(tmp_path / "ab.csv")
    flags = ["--treatment", "arm", "--outcome", "y", "--randomized", "--quantiles", ""]
    answer = result_of(["effect", str(tmp_path / "ab.csv"), *flags])["answer"]
    assert answer.startswith("“a” leads")
    assert answer.endswith("It is not clearly ahead of “b”.") == is_close


def test_each_policy_s_quantiles_are_its_own(policy_report):
    """The outcome is normal with variance 2, around 1 under one offer and 0 under the other."""
    table = policy_report[1].split("Quantiles of y")[0].rpartition("<tbody>")[2]
    rows = [re.findall(r">([^<\n]+)</t", row) for row in table.split("</tr>")[:-1]]
    medians = {html.unescape(name): float(cells[2]) for name, *cells in rows}
    truth = {f"always {MARKUP}": 1, f"always {DOLLARS}": 0, "(the log)": 0.5}
    assert medians == pytest.approx(truth, abs=0.3)


def test_the_opening_figures_of_an_ab_test_are_the_textbook_s(tmp_path):
    path = tmp_path / "cells.csv"
    path.write_text("arm,paid,n\nnone,0,4500\nnone,1,500\nmail,0,4400\nmail,1,600\n")
    flags = [
        "--outcome",
        "paid",
        "--counts",
        "n",
        "--randomized",
        "--report",
        str(tmp_path / "r.html"),
    ]
    (effect,) = result_of(["effect", str(path), "--treatment", "arm", *flags])["effects"]
    page = (tmp_path / "r.html").read_text()
    figures = dict(re.findall(r'<dt>([^<]*)</dt><dd class="value">([^<]*)', page))
    assert list(figures.values()) == ["10.00%", "12.00%", "+2.00 pp", "+20.0%", "+200"]
    assert "paid rate by +2.00 percentage points (95% interval 0.7" in page
    assert page.count("5,000 people got it") == 2 and "Odds ratio" in page
    katz = 1.2 * np.exp(np.array([-1.96, 1.96]) * (0.9 / 500 + 0.88 / 600) ** 0.5) - 1
    assert effect["relative_interval"] == pytest.approx(katz, abs=0.005)

    data = result_of(["evaluate", str(path), "--action", "arm", *flags])
    mail, none = data["policies"]
    assert mail["difference"]["value"] == pytest.approx(0.01, abs=1e-4)
    assert mail["over_nothing"]["value"] == pytest.approx(0.02, abs=1e-4)
    assert none["over_nothing"] is None and "Against “always none”" in data["answer"]
    assert data["answer"].index("+0.0200") < data["answer"].index("+0.0100")
    page = (tmp_path / "r.html").read_text()
    assert dict(re.findall(r'<dt>([^<]*)</dt><dd class="value">([^<]*)', page)) == figures


def test_the_test_of_equal_estimates_is_cochran_s_where_errors_are_known():
    samples = [np.random.default_rng(n).normal(n / 150, n / 30, size=n) for n in (30, 50, 80)]
    sizes, means = np.array([len(s) for s in samples]), np.array([s.mean() for s in samples])
    errors = np.array([s.std(ddof=1) for s in samples]) / sizes**0.5
    sound = Diagnostics(True, (), 100, 0)
    family = Estimates(
        {n: Estimate(m, e, sound) for n, m, e in zip("abc", means, errors, strict=True)}
    )
    pooled = np.average(means, weights=errors**-2)
    cochran = np.sum(((means - pooled) / errors) ** 2)
    assert family.equality().pvalue == pytest.approx(chi2.sf(cochran, 2), rel=1e-3)


def test_a_ratio_of_two_outcomes_is_named_by_them():
    y = pd.DataFrame(
        np.random.default_rng(0).poisson([1, 5], (200, 2)), columns=["clicks", "views"]
    )
    evaluator = PolicyEvaluator(random_state=0).fit(None, y, np.arange(200) % 2)
    new, old = (
        evaluator.evaluate(arm, outcome="clicks") / evaluator.evaluate(arm, outcome="views")
        for arm in (1, 0)
    )
    assert (new - old).name == "(clicks / views under always 1) − (clicks / views under always 0)"


def difference(value, *warnings):
    return Estimate(value, 1.0, Diagnostics(not warnings, warnings, 100, 0), baseline=1.0)


def test_a_row_and_its_sentence_give_one_verdict():
    near = Comparison(difference(2.2), (-0.3, 4.7), 5)
    assert near.estimate.verdict == "better"
    assert near.verdict == near.to_dict()["verdict"] == "no clear difference"
    assert near.sentence("the log").endswith("one of 5 could stand out as far by chance.")
    assert Comparison.alone(near.estimate).sentence("the log") == "That is better than the log."


def test_numbers_have_no_exponent_and_no_signed_zero():
    assert [wording.number(difference(v)) for v in (-0.01, 0.01, -15690)] == [
        "0.0",
        "0.0",
        "-15,690.0",
    ]
    assert list(map(wording.exact, [-0.0, 1234567.8, 2.5e-7])) == ["0", "1,234,568", "0.00000025"]
    assert wording.plus_minus(difference(1), (0.5, 3)) == "+1.0 (0.5 to 3.0)"
    assert wording.plus_minus(replace(difference(1.2345), stderr=np.inf)) == "+1.23 (no interval)"


def test_unreliable_estimates_rank_last_and_share_one_warning():
    texts = ["It rests on 0 rows.", "Few rows took it.", *["It rests on 1 row."] * 4]
    estimates = {f"p{n}": difference(9 + n, Finding("few_rows", t)) for n, t in enumerate(texts)}
    estimates["sound"] = difference(-1)
    assert wording.ranked(estimates)[:2] == ["sound", "p5"]
    expected = ["p0: It rests on 0 rows. Likewise p1, p2, p3 and 2 more."]
    assert trust.grouped_warnings(estimates) == expected


def test_the_baseline_s_warning_is_not_taken_for_a_policy_s_own():
    own, shared = Finding("few_rows", "Few."), Finding("few_rows", "Few.", subject="Baseline")
    estimates = {"a": difference(1, own, shared), "b": difference(2, shared)}
    assert trust.grouped_warnings(estimates) == ["a: Few.", "Baseline: Few."]
