import io
from dataclasses import replace
from itertools import pairwise

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy.stats import norm

from cme import Diagnostics, DoseResponse, Estimate, Estimates, Sensitivity, TreatmentEffect
from evaluation import plots


@pytest.fixture(scope="module")
def effect():
    """Outcomes are N(0, 1) under the control and N(2, 1) under the treatment."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=800)
    treated = (rng.random(800) < norm.cdf(0.5 * x)).astype(int)
    y = 0.6 * x + 2 * treated + 0.8 * rng.normal(size=800)
    model = TreatmentEffect(outcome_model="kernel", random_state=0)
    return model.fit(pd.DataFrame({"x": x}), y, treated)


@pytest.fixture
def ax():
    before = repr(matplotlib.rcParams)
    yield Figure().subplots()
    assert repr(matplotlib.rcParams) == before


def estimate(value, reliable=True):
    return Estimate(value, 1.0, Diagnostics(reliable, (), 100, 0))


def test_estimates_show_their_intervals_and_the_unreliable_are_hollow(ax):
    assert plots.plot_estimates({"a": estimate(3), "b": estimate(5, False)}, ax) is ax
    (solid, _, (bars,)), (hollow, _, _) = ax.containers
    assert bars.get_segments()[0][:, 0] == pytest.approx([1.04, 4.96], abs=0.001)
    assert hollow.get_xydata().tolist() == [[5, 1]]
    assert hollow.get_mfc() == "white" != solid.get_mfc()


@pytest.mark.parametrize("size", [1e-5, 1, 3e4, 2e9])
def test_labels_neither_collide_nor_hold_exponents(size):
    ax = Figure((5, 2), layout="constrained").subplots()
    names = [f"a very long campaign name, wave {n} of the spring mailing" for n in (1, 2, 12)]
    ends = dict.fromkeys(names, (-size, 3 * size))
    plots.plot_estimates(dict.fromkeys(names, estimate(0)), ax, intervals=ends)
    ax.figure.draw_without_rendering()
    assert ax.containers[0][2][0].get_segments()[0][:, 0] == pytest.approx([-size, 3 * size])
    assert len({label.get_text() for label in ax.get_yticklabels()}) == 3
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert all(left.x1 < right.x0 for left, right in pairwise(boxes))
    shown = [float(t.get_text().replace(",", "").replace("−", "-")) for t in ax.get_xticklabels()]
    assert shown == pytest.approx(ax.get_xticks()) and not ax.xaxis.get_offset_text().get_text()


def test_an_endless_interval_runs_across_the_axes(ax):
    plots.plot_estimates({"a": estimate(3), "b": replace(estimate(5, False), stderr=np.inf)}, ax)
    assert ax.lines[0].get_xydata().tolist() == [[0, 1], [1, 1]]
    assert 0 < ax.get_xlim()[0] < ax.get_xlim()[1] < 6


def test_distributions_follow_the_true_curves(effect, ax):
    first, second = effect.distributions().values()
    plots.plot_distributions({"_treated": first, "control": second}, ax)
    for line, mean in zip(ax.lines, (2, 0), strict=True):
        assert line.get_ydata() == pytest.approx(norm.cdf(line.get_xdata(), mean), abs=0.08)
    assert [text.get_text().strip() for text in ax.get_legend().texts] == ["_treated", "control"]


def test_densities_follow_the_true_ones(effect, ax):
    plots.plot_densities(effect.distributions(), ax)
    for line, mean in zip(ax.lines, (2, 0), strict=True):
        assert line.get_ydata() == pytest.approx(norm.pdf(line.get_xdata(), mean), abs=0.08)


def test_propensities_are_higher_among_the_treated_and_no_bar_holds_few_rows(effect, ax):
    table = effect.propensities().sort_values("arm")
    control, treated = (
        bars.get_data() for bars in plots.plot_propensities(table, ax).patches[1::2]
    )
    means = []
    for bars, size in zip((control, treated), table.groupby("arm").size(), strict=True):
        shares = bars.values * np.diff(bars.edges)
        assert all(count == 0 or count >= 10 for count in np.round(shares * size))
        means.append(shares @ (bars.edges[1:] + bars.edges[:-1]) / 2)
    assert means == pytest.approx([0.436, 0.564], abs=0.04)  # E[e(x) | arm] for e = Φ(x / 2)


def test_an_effect_curve_has_a_joint_band_in_the_order_of_its_places(ax):
    plots.plot_effect_curve(Estimates({"late": estimate(3), "early": estimate(1)}), ax, at=[9, 2])
    assert ax.lines[1].get_xydata().tolist() == [[2, 1], [9, 3]]
    band = ax.collections[0].get_paths()[0].vertices
    assert band[:, 1].max() == pytest.approx(3 + norm.ppf((1 + 0.95**0.5) / 2))


def test_columns_and_examples_show_where_curves_differ():
    rng, treated = np.random.default_rng(0), np.arange(300) % 2
    y = pd.DataFrame(rng.normal(size=(300, 3)) + np.outer(treated, [0, 2, 0]), columns=list("abc"))
    test = TreatmentEffect(random_state=0).fit(None, y, treated).test()
    assert plots.plot_columns(test, Figure().subplots()).get_yticklabels()[0].get_text() == "b"
    first, second = plots.plot_examples(test, Figure().subplots()).lines
    assert np.argmax(first.get_ydata() - second.get_ydata()) == 1


def test_the_witness_changes_sign_between_the_two_means(effect, ax):
    y, witness = plots.plot_witness(effect.test(), ax).lines[-1].get_data()
    assert np.interp(0, y, witness) < 0 < np.interp(2, y, witness)


def test_balance_improves(effect, ax):
    before, after = plots.plot_balance(effect.arms()[1].diagnostics, ax).lines
    assert after.get_xdata()[0] < 0.05 and before.get_xdata()[0] > 0.25


def test_quantile_effects_of_a_shift_are_flat(effect, ax):
    points = plots.plot_quantile_effects(effect.quantile_effects([0.25, 0.75]), ax).containers[0][0]
    assert points.get_xydata() == pytest.approx(np.array([[0.25, 2], [0.75, 2]]), abs=0.25)


def test_the_sensitivity_curve_is_where_the_bias_equals_the_estimate(ax):
    observed = pd.DataFrame({"outcome": [0.1], "action": [0.2]}, index=["x"])
    bound = Sensitivity(1.0, (0.6, 1.4), 0.0, 5.0, observed)
    value, interval, benchmark = plots.plot_sensitivity(bound, ax).lines
    for line, bias in ((value, 1.0), (interval, 0.6)):
        action, outcome = line.get_xydata()[200]
        assert bound.bias(outcome, action) == pytest.approx(bias)
    assert benchmark.get_xydata().tolist() == [[0.2, 0.1]]


def test_doses_are_drawn_in_order_on_new_axes():
    from matplotlib import pyplot

    curve = DoseResponse(np.array([2.0, 1.0]), [estimate(4), estimate(1)], np.ones(9))
    ax = plots.plot_dose_response(curve)
    pyplot.close(ax.figure)
    assert ax.lines[0].get_xydata().tolist() == [[1, 1], [2, 4]]


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.text("$\\^_{a", min_size=2, max_size=8).map("${}$".format))
def test_names_are_never_read_as_formulas(name):
    ax, svg = (
        plots.plot_estimates({name: estimate(1)}, Figure().subplots(), label=name),
        io.StringIO(),
    )
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg, format="svg")
    assert svg.getvalue().count(f">{name}</text>") == 2
