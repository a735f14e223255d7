"""What each switch of `PaperModel.repaired()` buys: the model without it."""

from __future__ import annotations

from typing import Any

from _repaired import SHOWN, RepairedRun, checks_passed, consecutive
from _sequences import each, options, print_table

from drl.models.paper.repairs import Repairs


def off(*names: str) -> dict[str, Any]:
    """These switches, as published."""
    return {name: getattr(Repairs(), name) for name in names}


STEPS = 750  # on vectors: half of the preset's

# A switch takes with it those that need it.
WITHOUT = {
    "pendulum": {
        "nothing": {},
        "warm_start": off("warm_start"),
        "tables": off("tables", "warm_start"),
        "categorical": off("categorical", "warm_start"),
        "binned": off("binned", "tables", "warm_start"),
        "filtered": off("filtered"),
        "residual": off("residual"),
        "blind_decoder": off("blind_decoder"),
    },
    "pendulum-images": {"nothing": {}, "components": off("components"), "memory": off("memory")},
    "cartpole-images": {
        "nothing": {},
        "blind_decoder": off("blind_decoder"),
        "components": off("components"),
    },
    "mnist": {"nothing": {}, "bilinear": off("bilinear")},
}


def measure(runs: list[RepairedRun], name: str, changes: dict[str, Any]) -> dict[str, str]:
    """One row of the table."""
    stem = f"without-{name}" if changes else "repaired"
    if runs[0].world == "pendulum":
        stem, changes = f"without-{name}", changes | {"max_steps": STEPS}
    fits = [(run, run.repaired(stem, **changes)) for run in runs]
    given = 1 if runs[0].world == "pendulum" else 2  # one frame shows no speed
    row = {
        "Without": name,
        "Contrast": each((run.contrast(model) for run, model in fits), "+.2f"),
        "AUC": each((run.auc(model) for run, model in fits), ".3f"),
        "Forecast error": each((run.forecast_error(model, given) for run, model in fits), ".2g"),
        "CPU seconds": each((run.costs[stem]["seconds"] for run in runs), ".0f"),
    }
    if given == 2:
        seen = (model.reconstruct(run.test.data[:SHOWN], run.seed) for run, model in fits)
        row["Squares"] = each(map(consecutive, seen), ".0%")
        row["Of 7 checks of step one, passed"] = each((checks_passed(m, r) for r, m in fits), "d")
    return row


def main() -> None:
    args = options(__doc__, list(WITHOUT), seeds=[0])
    for world in args.worlds:
        runs = [RepairedRun(world, seed, args) for seed in args.seeds]
        variants = list(WITHOUT[world].items())[: 2 if args.quick else None]
        rows = [measure(runs, name, changes) for name, changes in variants]
        print_table(f"{world} (the true contrast is +11.14)", rows)


if __name__ == "__main__":
    main()
