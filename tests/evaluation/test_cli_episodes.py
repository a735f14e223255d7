import pandas as pd
import pytest

from cme import SequentialEvaluator
from evaluation.cli import main, result_of
from evaluation.simulated.sepsis import ward

pytestmark = pytest.mark.usefixtures("quick_charts")
WORLD = ward(horizon=4)
FLAGS = "log.csv --context diabetic,fever,health --action action --outcome reward"
FLAGS += " --episode episode --step step --terminal terminal"


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    drawn = WORLD.draw(500, 0)
    monkeypatch.chdir(tmp_path)
    table = drawn.frame().assign(**{"<best>": WORLD.best(drawn.X)})
    table.sample(frac=1, random_state=0).to_csv("log.csv", index=False)
    return drawn


def test_evaluate_answers_as_python_does(log):
    flags = "--policy <best> --horizon 3 --discount 0.9 --propensity propensity --seed 2"
    found = result_of(f"evaluate {FLAGS} {flags}".split())
    evaluator = SequentialEvaluator(3, 0.9, 2).fit(
        log.X, log.y, **log.roles(), propensity=log.propensity
    )
    (policy,) = found["policies"]
    assert policy["value"] == pytest.approx(evaluator.evaluate(WORLD.best).value, rel=1e-4)
    assert [step["step"] for step in policy["steps"]] == [0, 1, 2]
    assert policy["difference"]["total"] == pytest.approx(500 * policy["difference"]["value"])
    assert (found["episodes"], found["horizon"], found["leader"]) == (500, 3, "<best>")


def test_the_report_goes_step_by_step(tmp_path, capsys):
    assert main(f"evaluate {FLAGS} --policy <best> --report page.html".split()) == 0
    assert "“<best>” gives a mean return of" in capsys.readouterr().out
    page = (tmp_path / "page.html").read_text()
    assert "Step by step" in page and "Quantiles of the return" in page and "<best>" not in page
    assert page.count("A return is the sum of") == page.count("sum of reward over") == 1


def test_a_learned_policy_is_applied(tmp_path):
    found = result_of(f"learn {FLAGS} --save policy --report page.html".split())
    assert found["gain"]["verdict"] == "better"
    assert main(["apply", "policy", "log.csv", "--out", "out.csv"]) == 0
    table = pd.read_csv("out.csv")
    assert (table.recommended == table["<best>"]).mean() > 0.9


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{FLAGS} --horizon 0", "--horizon must be a whole number"),
        (FLAGS.replace("--step step", ""), "both --episode and --step"),
        (FLAGS.replace("--step step", "--step health"), "repeats step"),
        (FLAGS.replace("health", "terminal"), "in both --context and --terminal"),
        (f"{FLAGS} --outcome-model kernel", "--outcome-model does not apply"),
    ],
)
def test_bad_flags_get_one_line(flags, message, capsys):
    assert main(f"evaluate {flags}".split()) == 1
    assert message in capsys.readouterr().err
