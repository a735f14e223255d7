"""Arrow's parser against the one in Python, on lines of every kind."""

import numpy as np

from evaluation.tables import ReadOptions, stream
from evaluation.tables.names import Request

PLAIN = ["1", "é", " x ", "", '"a,b"', '"say ""x"""', '""', "a", "b"]
ODD = ['"two\nlines"', ' "q"', 'in"ch', '"x"y', "\ufeffz", "\r", "\n", "1,2", "\0"]


def rows_of(path):
    try:
        blocks = list(stream.read_blocks(path, Request(["a"]), ReadOptions()))
    except ValueError as error:
        return str(error)[:12]
    return [row for b in blocks for row in zip(b.positions, b.table.to_pylist(), strict=True)]


def test_both_parsers_give_the_same_cells_and_lines(tmp_path, monkeypatch):
    rng, path, n_plain = np.random.default_rng(0), tmp_path / "table.csv", 0
    monkeypatch.setattr(stream, "BLOCK_CELLS", 2)
    plain_blocks = stream.plain_blocks
    for _ in range(150):
        cells = rng.choice(np.array(PLAIN * 6 + ODD, dtype=object), (8, 2))
        lines = ["a,b", *map(",".join, cells), *[""] * rng.integers(3)]
        path.write_bytes(rng.choice(["\n", "\r\n"]).join(lines).encode())
        monkeypatch.setattr(stream, "plain_blocks", lambda *_, **__: [None])
        expected, found = rows_of(path), []
        monkeypatch.setattr(
            stream,
            "plain_blocks",
            lambda *a, found=found, **k: found.extend(plain_blocks(*a, **k)) or found,
        )
        assert rows_of(path) == expected
        n_plain += bool(found and found[0])
    assert n_plain > 30
