import pytest

from evaluation.tables import ReadOptions, read_table


@pytest.fixture
def read(tmp_path):
    """Write a file and read it. Keywords are the roles of columns, then the options."""

    def read(content, name="log.csv", **keywords):
        path = tmp_path / name
        if callable(content):
            content(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        roles = {
            role: keywords.pop(role, ()) for role in ("context", "numeric", "labels", "prefixes")
        }
        return read_table(path, **roles, options=ReadOptions(**keywords))

    return read
