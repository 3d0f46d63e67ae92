from pathlib import Path

import pytest

from opsarena.errors import UsageError
from opsarena.files import read_yaml, replacing

BOMB = "a0: &a0 [1]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 9))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_reads_the_same_however_it_was_saved(encoding):
    Path("a.yaml").write_bytes("\r\nname: é\r\n\r\nsteps: 3\r\n".encode(encoding))
    assert read_yaml("a.yaml") == {"name": "é", "steps": 3}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a: 1\nb: 2\na: 3", "line 3: 'a' is repeated"),
        (b"a: 1\nb: \xe9", "line 2: this is not UTF-8"),
        (b"a: !!python/object/apply:os.getcwd []", "line 1"),
        (b"- 1", "'name: value'"),
        (b"a: " + b"[" * 30 + b"]" * 30, "nested more than"),
        (BOMB.encode(), "more than 100,000 values"),
    ],
)
def test_bad_yaml_is_refused_with_the_cause(data, message):
    Path("a.yaml").write_bytes(data)
    with pytest.raises(UsageError, match=message):
        read_yaml("a.yaml")


def test_a_failed_write_leaves_the_old_file_whole():
    path = Path("kept")
    path.write_text("old")
    with pytest.raises(OSError, match="full"), replacing(path) as draft:
        draft.write_text("ne")
        raise OSError("the disk is full")
    assert [(file.name, file.read_text()) for file in Path().iterdir()] == [("kept", "old")]
