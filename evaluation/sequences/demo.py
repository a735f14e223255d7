"""A Pendulum log that favours the wrong torques, and `cme deconfound` seeing through it.

Run it with `python -m evaluation.sequences.demo [--out DIR]`.
"""

from __future__ import annotations

import argparse
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import typer

from drl import Trajectories
from drl.envs import Pendulum, Simulator
from evaluation.cli import output
from evaluation.cli.running import running
from evaluation.report.blocks import Section, Table
from evaluation.sequences.findings import SequenceFindings, estimators
from evaluation.sequences.report import SequenceReport

CONTEXT = ["cos", "sin", "speed"]


def as_table(data: Trajectories) -> pd.DataFrame:
    """A Pendulum log with one row a step."""
    context = dict(zip(CONTEXT, data.rows.observations.T, strict=True))
    outcomes = {"torque": data.rows.actions, "reward": data.rows.rewards}
    return pd.DataFrame({"episode": data.owner, "step": data.position} | context | outcomes)


def truth(simulator: Simulator, findings: SequenceFindings) -> Table:
    """What the agents really earn, which only a simulation can tell."""
    starts, rows = simulator.world.start(5000, np.random.default_rng(1), spread=True), []
    for name, agent in findings.agents.items():
        short = simulator.run(agent, steps=findings.horizon, start=starts)
        full = simulator.run(agent, n=200, random_state=1)
        upright = (np.abs(full.states[:, -20:, 0]) < 0.5).all(1).mean()
        figures = short.returns.mean(), full.returns.mean()
        shares = f"{full.strong_share.mean():.0%}", f"{upright:.0%}"
        rows.append([name, f"{figures[0]:.1f}", f"{figures[1]:,.0f}", *shares])
    tables = simulator.confounding
    return Table(
        ["Agent", "True return", "Over 200 steps", "Strong torques", "Ends upright"],
        rows,
        f"In the true environment. A strong torque (beyond ±1) is worth {tables.contrast:+.2f} a "
        f"step over a weak one, and the log shows {np.diff(tables.logged_means)[0]:+.2f}.",
    )


def main(arguments: list[str] | None = None) -> None:
    """Write the log, analyse it as the command would, and show the truth beside the scores."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), help="for the log and the report")
    parser.add_argument("--episodes", type=int, default=140_000, help="the size of the log")
    parser.add_argument("--effort", type=float, default=1.0, help="scales the length of training")
    settings = parser.parse_args(arguments)
    path, report = settings.out / "pendulum.parquet", settings.out / "pendulum.html"
    simulator = Simulator(Pendulum())
    roles = {"episode": "episode", "step": "step", "action": "torque", "outcome": "reward"}
    try:
        with running() as notes:
            table = as_table(simulator.log(settings.episodes, random_state=0).data)
            settings.out.mkdir(parents=True, exist_ok=True)
            table.to_parquet(path)
            data = Trajectories.from_frame(table, context=CONTEXT, **roles)
            model, agent = estimators(
                "auto", effort=settings.effort, greater_is_better=True, seed=0
            )
            findings = SequenceFindings.of(data, model, agent, horizon=5)
    except typer.Exit as stop:
        raise SystemExit(stop.exit_code) from None

    flags = [f"--{role}={column}" for role, column in roles.items()]
    command = ["cme", "deconfound", str(path), *flags, f"--context={','.join(CONTEXT)}"]
    if settings.effort != 1:
        command.append(f"--effort={settings.effort:g}")
    print(f"All but the truth is what this prints:\n$ {shlex.join(command)}\n")
    told = SequenceReport(findings, "torque", "reward")
    summary = told.summary()
    heading, true_returns = "What the agents truly return", truth(simulator, findings)
    blocks = [*summary.blocks, f"{heading}:", true_returns]
    output.show(replace(summary, blocks=blocks), {}, notes, as_json=False)
    title = "A pendulum whose log favours the wrong torques"
    facts = told.facts(path, seed=0)
    output.write_report(
        report,
        title,
        told.opening(),
        sections=lambda: [Section(heading, [true_returns]), *told.sections()],
        facts=facts,
        notes=notes,
    )


if __name__ == "__main__":
    main()
