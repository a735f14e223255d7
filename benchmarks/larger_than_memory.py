"""Ten million rows of Parquet, in memory and through two Dask workers with default settings."""

from __future__ import annotations

import os
import signal
import tempfile
import threading
from collections import Counter
from importlib import import_module
from pathlib import Path
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
from _common import parser, show
from distributed import Client, LocalCluster, wait
from speed import measure

from cme import Estimate, PolicyEvaluator
from evaluation.simulated.discrete import Smooth

LOST_AFTER = 6e-6  # seconds a row: about halfway, on two cores
COLUMNS = [f"x{j}" for j in range(20)]


def evaluate(table: Any, world: Smooth) -> Estimate:
    evaluator = PolicyEvaluator("kernel", random_state=0).fit(table[COLUMNS], table.y, table.action)
    return evaluator.evaluate(lambda X: world.target(X.to_numpy(float)))


def readings(files: list[Path]) -> int:
    """How often a fit and an evaluation read the context of a file."""
    table, counts = dd.read_parquet(files), Counter[int]()

    def counted(part: pd.DataFrame, partition_info: dict[str, int]) -> pd.DataFrame:
        counts[partition_info["number"]] += 1
        return part

    X = table[COLUMNS].map_partitions(counted, meta=table[COLUMNS]._meta)
    PolicyEvaluator("kernel", random_state=0).fit(X, table.y, table.action).evaluate(0)
    return counts[0]


def load_modules() -> None:
    """As the process that holds the table has, before it is timed."""
    for name in (
        "cme.designs.one_step.evaluator",
        "cme.data.sharding",
        "dask.dataframe",
        "pyarrow.dataset",
    ):
        import_module(name)


def on_cluster(
    folder: str, world: Smooth, lose_after: float | None, persist: bool = False
) -> dict[str, Any]:
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    limit = "4GiB" if persist else "2GiB"
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, memory_limit=limit, **options) as cluster,
        Client(cluster) as client,
    ):
        client.run(load_modules)
        workers, peaks = [psutil.Process(pid) for pid in client.run(os.getpid).values()], [0]
        done, table = threading.Event(), dd.read_parquet(folder)
        if persist:  # read beforehand, as the table in memory is
            wait(table := table.persist())

        def watch() -> None:
            while not done.wait(0.2):
                peaks.append(max(worker.memory_info().rss for worker in workers))

        if lose_after is None:
            threading.Thread(target=watch, daemon=True).start()
        else:
            threading.Timer(lose_after, workers[0].send_signal, [signal.SIGKILL]).start()
        cost, estimate = measure(lambda: evaluate(table, world))
        done.set()
    return cost | {"worker MiB": max(peaks) / 2**20 or np.nan, "value": f"{estimate.value:.6f}"}


def main() -> None:
    arguments = parser(__doc__, ["files", "persisted", "lost"])
    arguments.add_argument("--rows", type=int, default=10_000_000)
    options = arguments.parse_args()
    files, n, world = *((2, 1000) if options.quick else (40, options.rows)), Smooth(20, 4)
    with tempfile.TemporaryDirectory() as folder:
        for index in range(files):
            log = world.draw(n // files, index)
            frame = pd.DataFrame(log.X, columns=COLUMNS).assign(y=log.y, action=log.action)
            frame.to_parquet(Path(folder) / f"part-{index:03}.parquet")
        runs = {}
        # A cluster takes longer to start than all the rest of a quick run.
        parts = [] if options.quick else options.only or ["files", "persisted", "lost"]
        if "files" in parts:
            runs["Dask"] = on_cluster(folder, world, None)
        if "persisted" in parts:
            runs["Dask, persisted"] = on_cluster(folder, world, None, persist=True)
        if "lost" in parts:
            runs["Dask, a worker lost"] = on_cluster(folder, world, LOST_AFTER * n)
        count = readings(sorted(Path(folder).iterdir())[:2])
        reading, table = measure(lambda: pd.read_parquet(folder))
        cost, estimate = measure(lambda: evaluate(table, world))
        runs["in memory"] = cost | {"value": f"{estimate.value:.6f}"}
    show(f"{n:,} rows; MiB is the calling process's", pd.DataFrame(runs).T.rename_axis("run"))
    print(f"\nDask reads the context {count} times.")
    print(f"Reading it into memory, which that row leaves out, took {reading['seconds']:.1f} s.")
    print(f"Standard error {estimate.stderr:.4f}; the truth is {world.value(n=n):.4f}.")


if __name__ == "__main__":
    main()
