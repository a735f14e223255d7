"""Runs the commands that the benchmark pages name, and writes their tables into the pages.

A table's caption is the title that its script prints, in bold, and then the command in brackets.
A run of all the commands also records its commit on the main page.
"""

from __future__ import annotations

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
TABLE = r"\n\n(?P<table>(?:\|.*\n)*)"
CAPTIONED = re.compile(r"^(?P<caption>\*\*(?P<title>.+)\*\* \(`(?P<command>.+)`\))" + TABLE, re.M)
NEEDS_GPU = "gpu.py"  # is run only if it is named
COMMIT = "The tables were measured at "  # opens a line of the main page


def with_tables(page: str, command: str, printed: str) -> str:
    """The page, with the tables of `command` replaced by those that it `printed`."""

    def table(old: re.Match[str]) -> str:
        if old["command"] != command:
            return old[0]
        new = re.search("^" + re.escape(old["title"]) + TABLE, printed, re.M)
        if new is None:
            raise ValueError(f"{command} printed no table called {old['title']!r}.")
        return f"{old['caption']}\n\n{new['table']}"

    return CAPTIONED.sub(table, page)


def with_commit(page: str, commit: str) -> str:
    """The main page, saying that every table was measured at `commit`."""
    return re.sub(f"^{COMMIT}.*$", f"{COMMIT}commit `{commit}`.", page, flags=re.M)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("data", type=Path, help="the folder of public data sets")
    arguments.add_argument("scripts", nargs="*", help="run only these, such as doses.py")
    options = arguments.parse_args()
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=HERE, text=True)
    for path in sorted(HERE.parent.glob("docs/benchmarks*.md")):
        for command in dict.fromkeys(m["command"] for m in CAPTIONED.finditer(path.read_text())):
            script, *flags = shlex.split(command)
            if script in options.scripts or not (options.scripts or script == NEEDS_GPU):
                print(command, flush=True)
                line = [sys.executable, HERE / script, *flags, "--data", options.data]
                printed = subprocess.check_output(line, text=True)
                path.write_text(with_tables(path.read_text(), command, printed))
    if not options.scripts:
        main_page = HERE.parent / "docs" / "benchmarks.md"
        main_page.write_text(with_commit(main_page.read_text(), commit.strip()))


if __name__ == "__main__":
    main()
