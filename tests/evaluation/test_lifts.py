"""Every design gives its lift an interval, which is checked here against the bootstrap."""

import numpy as np
import pandas as pd
import pytest

from evaluation.cli import main, result_of

PANEL = "effect log.csv --unit unit --time time --treatment on --outcome y"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_like_bootstrap(effect, lift_of, n_units):
    """`lift_of` takes the positions of some units."""
    draws = np.random.default_rng(1).integers(n_units, size=(1000, n_units))
    low, high = np.quantile(list(map(lift_of, draws)), [0.025, 0.975])
    assert effect["relative"] == pytest.approx(lift_of(np.arange(n_units)), abs=0.05 * (high - low))
    assert effect["relative_interval"] == pytest.approx([low, high], abs=0.1 * (high - low))


def test_a_panel_s_lift_allows_for_the_error_of_its_baseline(capsys):
    rng = np.random.default_rng(0)
    treated = np.arange(400) < 200
    y = rng.normal(5, 3, size=(400, 1)) + rng.normal(size=(400, 2)) + np.outer(treated, [0, 5])
    unit, time = np.indices(y.shape).reshape(2, -1)
    on = treated[unit] & (time == 1)
    pd.DataFrame({"unit": unit, "time": time, "on": on, "y": y.ravel()}).to_csv("log.csv")

    def lift_of(units):
        before, after = y[units[treated[units]]].mean(axis=0)
        return after / (before + np.diff(y[units[~treated[units]]]).mean()) - 1

    assert_like_bootstrap(result_of(PANEL.split())["effects"][0], lift_of, n_units=400)

    assert main(PANEL.split()) == 0
    printed = capsys.readouterr().out
    assert "Reliable as to size" in printed and "as to overlap" not in printed


def test_the_compliers_lift():
    rng = np.random.default_rng(0)
    urged, hidden = rng.integers(2, size=1500), rng.normal(size=1500)
    takes = (hidden + 2 * urged > 1).astype(int)
    y = 4 + hidden + 2 * takes + rng.normal(size=1500)
    pd.DataFrame({"urged": urged, "takes": takes, "y": y}).to_csv("log.csv")

    def lift_of(rows):
        z, untreated = urged[rows], -y[rows] * (1 - takes[rows])
        return np.cov(z, y[rows])[0, 1] / np.cov(z, untreated)[0, 1]

    data = result_of(
        ["effect", "log.csv", "--treatment", "takes", "--instrument", "urged", "--outcome", "y"]
    )
    assert_like_bootstrap(data["effects"][0], lift_of, n_units=1500)


def test_a_rule_s_lift_net_of_cost():
    rng = np.random.default_rng(0)
    x, offer = rng.normal(size=600), rng.choice(["none", "gift"], 600)
    y = 10 + 3 * (offer == "gift") + rng.normal(size=600)
    pd.DataFrame({"x": x, "offer": offer, "y": y}).to_csv("log.csv")
    command = "learn log.csv --context x --action offer --outcome y --cost gift=1 --save rule"
    gain = result_of(f"{command} --outcome-model kernel".split())["gain_over_safe"]
    low, high = gain["relative_interval"]
    assert low < (3 - 1) / 10 < high
    assert high - low == pytest.approx(np.ptp(gain["interval"]) / 10, rel=0.25)
