import numpy as np
import pandas as pd
import pytest

from cme import TreatmentEffect
from evaluation.cli import main, result_of
from evaluation.simulated.sepsis import ward

pytestmark = pytest.mark.usefixtures("quick_charts")
EFFECT = "effect log.csv --treatment arm --outcome y --outcome-model kernel"
EVALUATE = "evaluate log.csv --action arm --outcome y --outcome-model kernel"


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    """The arms differ by 2.6 standard errors: clear at one look, and not at one of many."""
    rng, is_b = np.random.default_rng(0), np.arange(800) % 2
    noise = pd.Series(rng.normal(size=800)).groupby(is_b).transform(lambda e: e - e.mean())
    frame = pd.DataFrame({"arm": np.where(is_b, "b", "a"), "x": rng.normal(size=800)}).assign(
        y=noise / noise.std() + is_b * 2.6 / 200**0.5,
        paid=1 * (noise > 0),
        town=rng.choice(["north", "south"], 800),
        took=is_b * (rng.random(800) < 0.8),
        dose=rng.normal(size=800),
    )
    monkeypatch.chdir(tmp_path)
    frame.to_csv("log.csv", index=False)
    return frame


def intervals(data, path=""):
    """Every interval in a command's JSON, by where it stands."""
    if isinstance(data, dict):
        if "lower" in data:
            yield path, np.subtract(data["upper"], data["lower"])
        for key, value in data.items():
            if key.endswith("interval") and value is not None:
                yield f"{path}/{key}", value[1] - value[0]
            elif key != "sensitivity":
                yield from intervals(value, f"{path}/{key}")
    elif isinstance(data, list):
        for place, item in enumerate(data):
            yield from intervals(item, f"{path}/{place}")


@pytest.mark.parametrize(
    "command",
    [
        f"{EFFECT} --context x --by town",
        f"{EFFECT} --randomized --outcome paid",
        f"{EFFECT} --treatment took --instrument arm",
        f"{EVALUATE} --randomized --always b --baseline a",
        f"{EVALUATE} --context x --action dose",
        "evaluate steps.csv --context fever,health --action action --outcome reward "
        "--episode episode --step step --terminal terminal --always 1",
    ],
)
def test_every_interval_widens(command):
    ward(horizon=2).draw(300, 0).frame().to_csv("steps.csv", index=False)
    usual = dict(intervals(result_of(command.split())))
    found = result_of([*command.split(), "--anytime"])
    assert found["anytime"] and len(usual) > 2
    for path, width in intervals(found):
        assert np.all(width > 1.25 * usual[path]), path


def test_verdicts_and_pvalues_allow_for_peeking(log, capsys, tmp_path):
    command = f"{EFFECT} --randomized".split()
    (usual,), (effect,) = (result_of(command + more)["effects"] for more in ([], ["--anytime"]))
    assert usual["verdict"] == "better" and usual["pvalue"] < 0.02 and usual["test"]
    assert effect["verdict"] == "no clear difference" and effect["pvalue"] > 0.2
    assert effect["test"] is None
    own = TreatmentEffect().fit(None, log.y, log.arm).effect_
    assert effect["interval"] == pytest.approx(own.interval(anytime=True))

    assert main([*command, "--anytime", "--report", "page.html"]) == 0
    for text in capsys.readouterr().out, (tmp_path / "page.html").read_text():
        assert "95% anytime interval" in text and "however often you look" in text
        assert "MMD" not in text and "p = " not in text


def test_a_report_gives_the_e_value_and_the_benchmarks(tmp_path):
    found = result_of(f"{EFFECT} --context x,town --report page.html".split())
    bound, page = found["effects"][0]["sensitivity"], (tmp_path / "page.html").read_text()
    assert bound["e_value"] > bound["interval_e_value"] > 1 and len(bound["benchmarks"]) == 2
    assert f"The E-value is {bound['e_value']:.2f}" in page
