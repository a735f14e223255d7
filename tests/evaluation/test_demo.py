import re

import pytest

from evaluation import demo


@pytest.mark.parametrize("seed", range(3))
def test_the_plain_averages_mislead_whatever_the_seed(seed):
    log, truth = demo.campaign(seed=seed)
    assert log.groupby("offer")["spend"].mean().idxmax() == "gift"
    assert truth["targeted"] > truth["always coupon"] > truth["always gift"] + 4


def test_the_demo_finds_the_right_offer_and_leaves_a_report(tmp_path, capsys):
    demo.main(["--out", str(tmp_path / "new"), "--rows", "1500"])
    out = capsys.readouterr().out
    assert "by the plain average: gift" in out and "by the estimate: coupon" in out
    rows = re.findall(r"([\d.]+) +[\d.]+ to [\d.]+ +([\d.]+) +True", out)
    assert len(rows) == 5 and all(abs(float(ours) - float(truth)) < 2.5 for ours, truth in rows)
    assert "always coupon" in (tmp_path / "new/campaign.html").read_text(encoding="utf-8")
