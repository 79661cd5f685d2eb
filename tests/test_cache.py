"""The cache of compiled code: the CPU kernels', and that of `compile_cached`."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numba
import numpy as np
import pytest

import rotadj
from rotadj._backends import disk
from rotadj.extend import compile_cached

TURN = """
    import numpy as np, rotadj
    from rotadj._backends.cpu import native

    compiled, compile = [], native._compile
    native._compile = lambda write: compiled.append(write) or compile(write)
    print(rotadj.rotate(np.arange(4.0).reshape(2, 2), np.pi, method="nearest")[0, 0], len(compiled))
"""
PARTS = 3  # They are the routine for a strip, the kernel that calls it, and the team's.


def flip_a_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 4]) + content[middle + 1 :]


DAMAGES = [
    flip_a_bit,
    lambda content: content[:8] + bytes(len(content) - 8),
    lambda content: content[: len(content) // 2],
    lambda content: b"",
]


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty cache, for this process and its children."""
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "rotadj"


def test_a_kernel_is_compiled_once_and_again_when_it_is_damaged(python, home, tmp_path):
    assert python(TURN) == f"3.0 {PARTS}\n"
    for path, damage in zip((home / "cpu").iterdir(), DAMAGES[:PARTS], strict=True):
        path.write_bytes(damage(path.read_bytes()))
    with ThreadPoolExecutor(2) as pool:
        both = [each.split() for each in pool.map(python, [tmp_path / "script.py"] * 2)]
    assert [value for value, _ in both] == ["3.0"] * 2
    assert sum(int(count) for _, count in both) == PARTS
    assert python(TURN) == "3.0 0\n"


def test_a_kernel_s_key_is_its_code_and_processor_and_not_its_place(python, home, tmp_path):
    assert python(TURN) == f"3.0 {PARTS}\n"
    copy = tmp_path / "installed" / "rotadj"
    shutil.copytree(Path(rotadj.__file__).parent, copy, copy_function=shutil.copy)
    assert python(TURN, PYTHONPATH=str(copy.parent)) == "3.0 0\n"
    assert python(TURN, NUMBA_CPU_NAME="generic") == f"3.0 {PARTS}\n"
    helper = copy / "_backends" / "cpu" / "frames.py"
    helper.write_text(helper.read_text().replace("= angle.cos(),", "= -angle.cos(),"))
    assert python(TURN, PYTHONPATH=str(copy.parent)) == f"0.0 {PARTS}\n"


def test_a_kernel_needs_no_folder(python, home):
    home.parent.touch()  # A file in the folder's place stops even root.
    assert python(TURN) == f"3.0 {PARTS}\n"


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_bytes_are_made_again(home, damage):
    assert disk.kept("part", "key", lambda: b"first" * 99) == b"first" * 99
    path = home / "part" / "key"
    path.write_bytes(damage(path.read_bytes()))
    assert [disk.kept("part", "key", partial(bytes, text)) for text in (b"2", b"3")] == [b"2"] * 2


def test_a_file_under_another_key_is_not_used(home):
    disk.kept("part", "one", lambda: b"1")
    shutil.copy(home / "part" / "one", home / "part" / "two")
    assert disk.kept("part", "two", lambda: b"2") == b"2"


def test_a_second_maker_waits_for_the_first(home, monkeypatch):
    is_waiting = threading.Event()
    monkeypatch.setattr(disk.time, "sleep", lambda _: is_waiting.set())
    with ThreadPoolExecutor(1) as pool:
        others = []

        def make():
            others.append(pool.submit(disk.kept, "part", "key", lambda: b"second"))
            assert is_waiting.wait(60)
            return b"first"

        assert disk.kept("part", "key", make) == others[0].result() == b"first"


def test_a_lock_that_is_never_released_is_not_awaited_for_ever(home, monkeypatch):
    monkeypatch.setattr(disk, "PATIENCE_SECONDS", 0)
    with disk.locked(home / "part" / "key"):
        assert disk.kept("part", "key", lambda: b"own") == b"own"


def test_a_read_only_cache_is_read(home, monkeypatch):
    disk.kept("part", "old", lambda: b"kept")
    unguarded = Path.open

    def open_to_read(path, mode="r", *others, **options):
        if mode not in ("r", "rb"):  # Permissions would not stop root.
            raise PermissionError(path)
        return unguarded(path, mode, *others, **options)

    monkeypatch.setattr(Path, "open", open_to_read)
    assert [disk.kept("part", key, lambda: b"made") for key in ("old", "new")] == [b"kept", b"made"]
    assert os.listdir(home / "part") == ["old"]


def test_where_the_cache_is(home, monkeypatch, tmp_path):
    assert disk.folder("cpu") == home / "cpu"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert disk.folder("cpu") == tmp_path / ".cache" / "rotadj" / "cpu"
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "numba"))
    assert disk.folder("cpu") == tmp_path / "numba" / "rotadj" / "cpu"


factor = 0


def scale(x):
    return factor * x


def scaled(jit, by=3, sources=()):
    """The value at 2 of a new copy of `scale`, and whether it came from the cache."""
    compiled = compile_cached(scale, jit, sources, str(by), factor=by)
    return compiled(2), any(compiled.stats.cache_hits.values())


JITS = pytest.mark.parametrize(
    "jit", [numba.njit, partial(numba.njit, "int64(int64)")], ids=["lazy", "eager"]
)


@JITS
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc", "checksum"])
def test_numba_compiles_a_damaged_function_again(home, jit, pattern):
    assert scaled(jit) == (6, False)
    for damage in DAMAGES:
        assert scaled(jit) == (6, True)
        (path,) = home.rglob(pattern)
        path.write_bytes(damage(path.read_bytes()))
        assert scaled(jit) == (6, False)


def test_a_function_s_key_is_its_label_and_what_its_sources_hold(home, tmp_path):
    sources = [tmp_path / name for name in ("one.py", "moved.py", "edited.py")]
    for path, text in zip(sources, ("1", "1", "2"), strict=True):
        path.write_text(text)
    assert [scaled(numba.njit, 3, (path,))[1] for path in sources] == [False, True, False]
    assert scaled(numba.njit, 4, (sources[0],)) == (8, False)


def test_a_function_s_file_may_move_but_not_change(python, home, tmp_path):
    code = """import numba, rotadj.extend
def triple(x):
    return 3 * x
compiled = rotadj.extend.compile_cached(triple, numba.njit, ())
print(compiled(2), sum(compiled.stats.cache_hits.values()))
"""
    assert python(code) == "6 0\n"
    moved = tmp_path / "moved" / "script.py"
    moved.parent.mkdir()
    moved.write_text(code)
    assert python(moved) == "6 1\n"
    assert python(code.replace("3 * x", "4 * x")) == "8 0\n"
    assert not list(tmp_path.rglob("__pycache__"))


def test_a_ufunc_is_kept_too(home):
    ufunc = compile_cached(scale, numba.vectorize, (), factor=3)
    assert ufunc(np.arange(3)).tolist() == [0, 3, 6]
    # This copy has the first one's label, so it shows whose code is run.
    assert compile_cached(scale, numba.vectorize, (), factor=4)(np.arange(3)).tolist() == [0, 3, 6]


@JITS
def test_numba_needs_no_folder(home, jit):
    home.parent.touch()
    assert scaled(jit) == (6, False)


def test_a_folder_may_go_before_a_function_is_first_called(home):
    compiled = compile_cached(scale, numba.njit, (), factor=3)
    shutil.rmtree(home)
    home.touch()
    assert compiled(2) == 6
