"""No output replaces a table, and a write that fails or is cut short leaves nothing behind."""

import errno
import os
import signal
import subprocess
import sys
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cme.files import replacing, write_atomically
from evaluation import demo
from evaluation.cli import main, running

LEARN = "learn log.csv --context x --action offer --outcome y --outcome-model kernel --tree 1"
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and limits")


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    x, offer = rng.normal(size=200), rng.choice(["a", "b"], 200)
    frame = pd.DataFrame({"x": x, "offer": offer, "y": np.sign(x) * (offer == "a") + x / 10})
    monkeypatch.chdir(tmp_path)
    frame.to_csv("log.csv", index=False)
    return frame


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "flags",
    [
        "--save customers.csv",
        "--save customers",
        "--save customers.parquet",
        "--save link.html",
        "--save rule --sql customers.csv",
        "--save rule --sql dump.sql",
        "--save rule --report link.html",
        "--save twin.csv",
        "--save rule --sql rule",
        "--save rule.html --report rule.html",
        "--save rule --items customers.csv --item-features x --sql customers.csv",
    ],
)
def test_no_output_replaces_a_table_or_another_output(flags, log, capsys):
    log.to_csv("customers.csv")
    log.to_csv("customers")
    log.to_parquet("customers.parquet")
    Path("dump.sql").write_text("INSERT INTO customers VALUES (1);\n")
    Path("link.html").symlink_to("customers.csv")
    Path("twin.csv").hardlink_to("log.csv")
    before = contents()
    assert main(f"{LEARN} {flags}".split()) == 1
    assert "would overwrite" in capsys.readouterr().err
    assert contents() == before


def test_each_output_replaces_its_own_kind():
    Path("rule").touch()
    for depth, sql in (0, "'"), (1, "CASE"), (0, "'"):
        assert main(f"{LEARN} --tree {depth} --save rule --sql rule.txt".split()) == 0
        assert Path("rule.txt").read_text().startswith(sql)


def test_the_demo_keeps_a_table_of_its_name(log):
    log.to_csv("campaign.csv")
    before = contents()
    with pytest.raises(SystemExit):
        demo.main(["--out", ".", "--rows", "100"])
    assert contents() == before


@posix_only
@pytest.mark.parametrize(
    ("command", "name"),
    [(f"{LEARN} --save rule", "rule"), ("apply rule log.csv --out list.csv", "list.csv")],
)
def test_a_failed_write_names_its_file(command, name, capsys):
    import resource

    assert main(f"{LEARN} --save rule".split()) == 0
    before, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        status = main(command.split())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and contents() == before
    assert f"Error: '{name}' could not be written: File too large." in capsys.readouterr().err


def broken(kind):
    """A stream as `| head` leaves it, one that fails as a full disk does, or a closed one."""
    if kind == "pipe":
        reader, writer = os.pipe()
        os.close(reader)
        return open(writer, "w")
    return open(os.open("log.csv", os.O_RDONLY), "w") if kind == "failing" else nullcontext()


@posix_only
@pytest.mark.usefixtures("quick_charts")
@pytest.mark.parametrize(
    ("kind", "flags", "status"), [("pipe", "", 0), ("failing", "--json", 1), ("closed", "", 0)]
)
def test_files_are_written_though_nothing_can_be_printed(kind, flags, status, monkeypatch):
    monkeypatch.setattr(running, "QUIET_SECONDS", 0)  # so progress is printed during the work
    learn = f"{LEARN} --save rule --sql rule.sql --report rule.html"
    for command in (learn, "apply rule log.csv --out list.csv"):
        with broken(kind) as out, broken(kind) as err, redirect_stdout(out), redirect_stderr(err):
            assert main(f"{command} {flags}".split()) == status
    assert set(contents()) == {"log.csv", "rule", "rule.sql", "rule.html", "list.csv"}


def test_an_error_about_another_file_keeps_that_name():
    with pytest.raises(FileNotFoundError) as caught, replacing("list.csv"):
        Path("absent.csv").read_text()
    assert caught.value.filename == "absent.csv" and not hasattr(caught.value, "__notes__")
    with pytest.raises(FileNotFoundError) as caught:
        write_atomically("absent/list.csv", b"rows")
    assert (caught.value.errno, caught.value.filename) == (errno.ENOENT, "absent/list.csv")


@posix_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_during_a_write_leaves_no_rows_behind(name):
    from cme import files

    Path("list.csv").write_text("old")
    before = contents()
    code = f"""
import runpy, signal
signal.signal(signal.{name}, signal.SIG_DFL)
replacing = runpy.run_path({files.__file__!r})["replacing"]  # without the rest of cme, for speed
with replacing("list.csv") as first, replacing("other.csv") as second:
    first.write_text("rows"), second.write_text("rows")
    signal.raise_signal(signal.{name})
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -getattr(signal, name)
    assert contents() == before


def test_a_program_s_own_signal_handler_is_left_alone():
    received = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    try:
        with replacing("list.csv") as draft:
            signal.raise_signal(signal.SIGTERM)
            draft.write_text("rows")
    finally:
        signal.signal(signal.SIGTERM, before)
    assert received == [signal.SIGTERM] and Path("list.csv").read_text() == "rows"
    write_atomically("list.csv", b"more")
    assert signal.getsignal(signal.SIGTERM) is before
