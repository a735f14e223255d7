import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeRegressor

from drl import ActorCritic, PaperModel
from evaluation.cli import main, result_of
from evaluation.sequences import demo, plot_agents, plot_confounder, plot_frames
from evaluation.sequences.describe import _leaf_in_words
from evaluation.simulated.churn import COUPON, ChurnWorld

ROLES = ["--episode=patient", "--step=visit", "--context=age,ward", "--action=drug"]
ROLES += ["--outcome=pain", "--effort=0.06"]
DRUG = "<b>$new$</b>"


def roles_with(*flags):
    """ROLES, with these flags in place of any of the same name."""
    return list({flag.partition("=")[0]: flag for flag in [*ROLES, *flags]}.values())


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    """The new drug lowers pain by 1, but goes to those who have 4 more of it."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(2, 9, 1200)
    patient = np.repeat(np.arange(1200), lengths)
    sick = (rng.random(1200) < 0.4)[patient]
    new = rng.random(len(patient)) < np.where(sick, 0.8, 0.2)
    frame = pd.DataFrame(
        {
            "patient": [f"p{i}" for i in patient],
            "visit": pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(len(patient)), "D"),
            "age": rng.integers(20, 90, 1200)[patient],
            "ward": rng.choice(["east", "west"], 1200)[patient],
            "drug": np.where(new, DRUG, "old"),
            "pain": 4.0 * sick - new + 0.5 * rng.normal(size=len(patient)),
            "milligrams": rng.integers(0, 50, len(patient)),
        }
    )
    frame.loc[:1, "ward"] = "isolation"  # too rare to be named
    path = tmp_path_factory.mktemp("clinic") / "visits.csv"
    frame.sample(frac=1, random_state=0).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def found(clinic):
    """The command's answer. Its page and its agent lie beside the log."""
    files = [f"--report={clinic.with_suffix('.html')}", f"--save={clinic.with_suffix('.agent')}"]
    return result_of(["deconfound", str(clinic), *ROLES, "--minimize", *files])


def test_a_table_to_the_right_drug_and_a_safe_page(clinic, found):
    page = clinic.with_suffix(".html")
    assert [s["share"] for s in found["strata"]] == pytest.approx([0.6, 0.4], abs=0.06)
    new, old = found["actions"]
    assert new["action"] == DRUG
    assert new["observational"] > old["observational"] + 1
    assert new["contrast"] == pytest.approx(-1, abs=0.15)
    assert new["stderr"] < 0.15
    assert (new["interventional"], old["interventional"]) == pytest.approx((0.6, 1.6), abs=0.25)
    assert [s["mean_outcome"] for s in found["strata"]] == pytest.approx([-0.2, 3.2], abs=0.25)
    assert found["lead"]["value"] == pytest.approx(-1, abs=0.35)
    assert found["lead"]["stderr"] < 0.3
    assert found["return_horizon"] == 8
    assert found["return_lead"]["value"] == pytest.approx(-8, abs=1.5)
    (region,) = found["differences"]
    assert (region["deconfounding"], region["vanilla"]) == (f"{DRUG} (100%)", "old (100%)")
    assert "endings are ignored" in " ".join(found["notes"])
    assert found["lead"]["verdict"] == "better"
    assert found["diagnostics"]["warnings"] == []
    html = page.read_text()
    assert "which agrees." not in html
    assert DRUG not in html
    assert "&lt;b&gt;$new$&lt;/b&gt;" in html
    assert "<h2>A few episodes over time</h2>" in html
    assert "isolation" not in html


@pytest.mark.usefixtures("found")
def test_apply_runs_the_saved_agent_on_episodes_in_any_order(clinic, tmp_path, capsys):
    agent, table, out = clinic.with_suffix(".agent"), tmp_path / "new.csv", tmp_path / "out.csv"
    assert b"isolation" not in agent.read_bytes()
    rows = pd.read_csv(clinic).query("patient < 'p11' and ward != 'isolation'")
    rows = rows.drop(columns="pain").reset_index(drop=True)
    rows.loc[0, "ward"], rows.loc[1, "age"], rows.loc[2, "drug"] = "north", 900, None
    command = ["apply", str(agent), str(table), f"--out={out}", "--supported"]

    def apply(frame):
        frame.to_csv(table, index=False)
        return result_of(command), pd.read_csv(out)

    tally, written = apply(rows)
    assert (tally["verdict"], tally["unsupported_by_column"]) == ("better", {"ward": 1})
    assert written["visit"].equals(rows["visit"])
    assert np.flatnonzero(~written["supported"]).tolist() == [0, 1]
    assert set(written["recommended"][2:]) == {DRUG}
    assert "first step" in " ".join(apply(rows[["age", "ward"]])[0]["notes"])
    for frame, message in [
        (rows.drop(columns="patient"), "lacks 'patient'"),
        (rows.drop(columns="visit"), "lacks 'visit'"),
        (rows.assign(drug="third"), "never showed"),
    ]:
        frame.to_csv(table, index=False)
        assert main(command) == 1
        assert message in capsys.readouterr().err.splitlines()[-1]


def test_with_no_confounder_there_is_one_stratum_and_endings_are_read(tmp_path):
    shop, path = ChurnWorld("none", horizon=6), tmp_path / "shop.csv"
    frame = shop.draw(400, 0).frame()
    frame.assign(left=np.where(frame.terminal, "yes", "no")).to_csv(path, index=False)
    roles = "--episode=episode --step=step --context=mood --action=action --outcome=reward"
    found = result_of(["deconfound", str(path), *roles.split(), "--terminal=left", "--effort=0.02"])
    assert "nothing was adjusted" in found["answer"]
    assert max(found["actions"], key=lambda row: row["interventional"])["action"] == COUPON
    assert found["returns"][2]["value"] == pytest.approx(shop.returns(n=5000).mean(), rel=0.1)
    assert found["strata"][0]["ended"] == pytest.approx(frame.terminal.sum() / 400)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--terminal=milligrams"], "Give true or 1 on a row"),
        (["--strata=0"], "--strata takes"),
        (["--context=pain"], "both --context and --outcome"),
        (["--step=age"], "repeats step"),
        (["--action=milligrams"], "--action-type continuous"),
        (["--action-type=continuous"], "needs numbers"),
        (["--episode=milligrams"], "skips from step"),
    ],
)
def test_bad_input_gets_one_line(clinic, capsys, flags, message):
    assert main(["deconfound", str(clinic), *roles_with(*flags)]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_a_small_log_is_refused(clinic, tmp_path, capsys):
    pd.read_csv(clinic).query("patient < 'p11'").to_csv(tmp_path / "few.csv", index=False)
    assert main(["deconfound", str(tmp_path / "few.csv"), *ROLES]) == 1
    assert "at least 200 episodes" in capsys.readouterr().err.splitlines()[-1]


def test_the_demo_tells_the_truth_beside_the_scores(tmp_path, capsys):
    demo.main(["--out", str(tmp_path), "--episodes", "200", "--effort", "0.002"])
    assert "worth +11.14" in capsys.readouterr().out
    assert "True return" in (tmp_path / "pendulum.html").read_text()
    assert len(pd.read_parquet(tmp_path / "pendulum.parquet")) == 1000


def test_the_papers_figures_draw_what_they_are_given(simulator, model, held):
    data, truth = held.data[:30], held.confounder[:30]
    agent = ActorCritic(n_iterations=2).fit(model)
    episodes = simulator.run(agent, 4, 3)
    figure = plot_agents({"ours": agent}, data, {"ours": episodes}, simulator.world.is_strong)
    assert figure.axes[3].lines[0].get_ydata().tolist() == episodes.returns.tolist()

    histogram = plot_confounder(model.confounder_posterior(data), truth, figure.axes[0])
    assert [p.get_data().values.sum() for p in histogram.patches] == np.bincount(truth).tolist()
    u = PaperModel(max_steps=1).fit(data).confounder_posterior(data)
    scatter = plot_confounder(u, truth, figure.axes[1]).collections[1]
    np.testing.assert_allclose(scatter.get_offsets(), u[truth == 1])

    strip = plot_frames({"lit": np.ones((2, 5, 28, 28), bool)}).axes[1].images[0].get_array()
    assert (strip == 1).sum() == 5 * 28 * 28


def test_a_region_names_no_cut_that_another_implies():
    features = pd.DataFrame({"pulse": np.arange(60.0, 90)})
    tree = DecisionTreeRegressor().fit(features.to_numpy(), features.pulse.between(72, 80))
    regions = [_leaf_in_words(tree, features, example=row) for row in (0, 15, 29)]
    assert regions == ["pulse ≤ 71", "pulse ≥ 72, pulse ≤ 80", "pulse ≥ 81"]
