"""A campaign whose plain averages pick the wrong offer, and `cme evaluate` finding the right one.

Run it with `python -m evaluation.demo [--out DIR]`.
"""

import argparse
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import softmax

from cme.files import write_atomically
from evaluation.cli import result_of

OFFERS = np.array(["none", "coupon", "free shipping", "gift"])
CONTEXT = "past_spend,tenure,region,mobile"


def campaign(n: int = 8_000, seed: int = 0) -> tuple[pd.DataFrame, dict[str, float]]:
    """A log, and the true mean spend of each policy on its customers.

    Marketers sent gifts to their best customers and coupons to the weakest. So gifts look best,
    though they do little. The column `targeted` is a proposed rule.
    """
    rng = np.random.default_rng(seed)
    value = rng.normal(size=n)
    tenure = rng.integers(1, 60, n)
    region = rng.choice(["city", "suburb", "rural"], n, p=[0.45, 0.3, 0.25])
    mobile = rng.random(n) < 0.6
    rural = region == "rural"
    zero = np.zeros(n)

    usual = 50 + 11 * value + 2 * value**2 + 0.1 * tenure - 3 * mobile
    gains = np.column_stack([zero, 7 - 2 * np.tanh(value), 1 + 12 * rural, 1.5 + zero])
    means = usual[:, None] + gains
    chances = 0.1 / 4 + 0.9 * softmax(np.column_stack([zero, -0.8 * value, rural, value]), axis=1)
    offer = (rng.random(n)[:, None] > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
    targeted = np.where(rural, 2, 1)  # free shipping in the country, and else a coupon
    rows = np.arange(n)

    log = pd.DataFrame(
        {
            "past_spend": np.round(120 * np.exp(0.4 * value), 2),
            "tenure": tenure,
            "region": region,
            "mobile": mobile,
            "offer": OFFERS[offer],
            "spend": np.round(means[rows, offer] * rng.gamma(30, 1 / 30, n), 2),
            "targeted": OFFERS[targeted],
        }
    )
    truth = {f"always {name}": mean for name, mean in zip(OFFERS, means.mean(axis=0), strict=True)}
    return log, truth | {"targeted": means[rows, targeted].mean()}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), help="for the log and the report")
    parser.add_argument("--rows", type=int, default=8_000, help="the size of the log")
    settings = parser.parse_args(arguments)
    path, report = settings.out / "campaign.csv", settings.out / "campaign.html"
    try:
        log, truth = campaign(settings.rows)
        settings.out.mkdir(parents=True, exist_ok=True)
        if path.exists() and list(pd.read_csv(path, nrows=0)) != list(log):
            raise ValueError(f"{path} is a table that this demo did not write. Give another --out.")
        write_atomically(path, log.to_csv(index=False).encode())
    except (OSError, ValueError) as error:
        parser.error(str(error))

    command = ["evaluate", str(path), "--context", CONTEXT, "--action", "offer"]
    command += ["--outcome", "spend", *(f"--always={offer}" for offer in OFFERS)]
    command += ["--policy", "targeted", "--report", str(report)]
    print(f"A shop sent one of four offers to {len(log):,} customers, and not at random.")
    print(f"Which should it send to everyone?\n\n$ cme {shlex.join(command)}\n", flush=True)
    result = result_of(command)

    averages = log.groupby("offer")["spend"].mean().add_prefix("always ")
    table = pd.DataFrame(result["policies"]).set_index("name").rename_axis(None)
    table = pd.DataFrame(
        {
            "plain average": averages,
            "estimate": table["value"],
            "95% interval": table["interval"].map(lambda ends: "{:.1f} to {:.1f}".format(*ends)),
            "truth": truth,
            "reliable": table["reliable"],
        },
        index=table.index,
    )
    print(f"\n{table.to_string(float_format='{:.1f}'.format, na_rep='', col_space=10)}\n")
    picks = table.loc[averages.index, ["plain average", "estimate", "truth"]].idxmax()
    for judge, pick in picks.items():
        print(f"The best single offer, by the {judge}: {pick.removeprefix('always ')}")
    print(f"\n{result['answer']}")
    print("Reliable speaks of overlap alone: hidden confounding is not checked.")
    print(f"\nOpen {report} in a browser.")


if __name__ == "__main__":
    main()
