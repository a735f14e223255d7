"""Runs the commands that the benchmark pages name, and writes their tables into the pages.

A table's caption is the title that its script prints, in bold, and then the command in brackets.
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


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("data", type=Path, help="the folder of public data sets")
    arguments.add_argument("scripts", nargs="*", help="run only these, such as doses.py")
    options = arguments.parse_args()
    for path in sorted(HERE.parent.glob("docs/benchmarks*.md")):
        for command in dict.fromkeys(m["command"] for m in CAPTIONED.finditer(path.read_text())):
            script, *flags = shlex.split(command)
            if script in (options.scripts or [script]):
                print(command, flush=True)
                line = [sys.executable, HERE / script, *flags, "--data", options.data]
                printed = subprocess.check_output(line, text=True)
                path.write_text(with_tables(path.read_text(), command, printed))


if __name__ == "__main__":
    main()
