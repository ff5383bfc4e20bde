"""Whatever happens to the cache costs at most a recompile."""

import compileall
import errno
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

import anymul
from anymul import backends
from anymul.bench.cases import Case
from anymul.compile import cache, sources
from anymul.compile.workers import Worker
from anymul.core import dtypes
from anymul.dispatch import selection

pytestmark = pytest.mark.usefixtures("empty_cache")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and limits")

BINARY = bytes(range(256)) * 1000


def compiles(key="kernel"):
    """Whether fetching had to compile. Either way it must give the right bytes."""
    calls = []
    assert cache.fetch((key,), lambda: calls.append(key) or BINARY) == BINARY
    return bool(calls)


def only_entry():
    ((path, _),) = cache.entries()
    return path


def in_child(function):
    worker = Worker()
    try:
        return worker.call(function, timeout=60)
    finally:
        worker.close()


def test_a_binary_is_compiled_once_for_each_key():
    assert [compiles(), compiles(), compiles("other")] == [True, False, True]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: b"",
        lambda data: data[:99] + b"?" + data[100:],
        lambda data: BINARY,
    ],
)
def test_a_truncated_or_garbled_entry_is_replaced(damage):
    compiles()
    only_entry().write_bytes(damage(only_entry().read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_another_keys_entry_is_a_miss():
    cache.fetch(("other",), lambda: b"other code")
    foreign = only_entry().read_bytes()
    cache.trim(0)
    compiles()
    only_entry().write_bytes(foreign)
    assert compiles()


def rewrite_and_fetch(_):
    for _ in range(30):
        compiles()
        cache.trim(0)


def test_concurrent_writers_and_trimmers():
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(in_child, [partial(rewrite_and_fetch, i) for i in range(3)]))
    assert [compiles(), compiles()] == [True, False]
    assert not cache.entries("*.part")


def test_a_read_only_cache_serves_what_it_has(monkeypatch):
    compiles()

    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    # Permissions would not stop root, as whom containers run.
    for name in ("open", "mkdir", "utime", "replace", "unlink"):
        monkeypatch.setattr(os, name, refuse)
    assert [compiles(), compiles("new"), compiles("new")] == [False, True, True]


def test_a_cache_folder_that_cannot_be_made(empty_cache):
    empty_cache.write_text("a file")
    assert [compiles(), compiles()] == [True, True]


def fetch_with_room_for(nbytes, killed):
    import resource
    import signal

    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, nbytes))
    return compiles()


@posix
def test_a_full_disk_leaves_nothing_behind():
    assert in_child(partial(fetch_with_room_for, 1000, killed=False))
    assert not any(path.stat().st_size for path in cache.folder().iterdir())


@posix
def test_a_kill_during_a_write_leaves_a_scrap_that_is_swept_up_later():
    with pytest.raises(ChildProcessError, match="crashed"):
        in_child(partial(fetch_with_room_for, 1000, killed=True))
    ((scrap, status),) = cache.entries("*.part")
    assert status.st_size == 1000
    assert [compiles(), compiles()] == [True, False]
    os.utime(scrap, (0, 0))
    cache.trim(cache.limit())
    assert not scrap.exists()


@posix
def test_the_cache_is_private_and_what_others_could_write_is_not_loaded(empty_cache):
    compiles()
    assert not any(path.stat().st_mode & 0o077 for path in (empty_cache, cache.folder(), only_entry()))
    only_entry().chmod(0o666)
    assert compiles()


def test_the_longest_unused_binaries_make_room():
    for age, key in enumerate(("newer", "old but used")):
        compiles(key)
        os.utime(cache.entries()[0][0], (9 - age, 9 - age))
    compiles("old but used")
    cache.set_limit(3 * len(BINARY) // 2)
    assert [compiles("old but used"), compiles("newer")] == [False, True]


def test_writing_keeps_the_cache_near_its_limit():
    cache.set_limit(2 * len(BINARY))
    for key in range(100):
        compiles(key)
    assert len(cache.entries()) < 35


@pytest.mark.parametrize(
    ("targets", "version"),
    [
        (("avx2", "avx512"), ("anymul.backends.llvm_jit.VERSION", "99")),
        (("sm_80", "sm_90"), ("anymul.backends.cuda.toolchain.installation.triton_version", lambda: "99")),
    ],
    ids=["cpu", "cuda"],
)
def test_the_key_holds_the_architecture_the_compiler_and_the_source(targets, version, monkeypatch):
    def refuse(key, compile_binary):
        raise LookupError(key)

    def key_for(target):
        problem = Case(5, 7, 3, dtype=dtypes.uint16, into=dtypes.complex128).problem  # in no other test
        kernel, config, _ = selection.choose(problem, backends.target(target))
        with pytest.raises(LookupError) as caught:
            kernel.precompile(problem, config)
        return repr(caught.value)

    monkeypatch.setattr(cache, "fetch", refuse)
    keys = set(map(key_for, targets * 2))
    monkeypatch.setattr(*version)
    keys.add(key_for(targets[0]))
    monkeypatch.setattr(cache, "fingerprint", lambda folder: "edited")
    keys.add(key_for(targets[0]))
    assert len(keys) == 4


PACKAGE = Path(anymul.__file__).parent
# Loads the cache alone, which is quicker than importing the package with NumPy.
PRELUDE = """
import importlib.util, pathlib, sys
sys.modules["anymul"] = importlib.util.module_from_spec(importlib.util.find_spec("anymul"))
from anymul.compile import cache
package = pathlib.Path(cache.__file__).parents[1]
def key(): return cache.fingerprint(package / "backends/cpu")
def edit():
    with open(package / "core/dtypes.py", "a") as file: file.write("# edited")
    return b"binary"
"""


@pytest.fixture
def install(tmp_path):
    """A folder that holds a copy of the package."""
    shutil.copytree(PACKAGE, tmp_path / "site/anymul", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path / "site"


def printed(path, code="print(key())"):
    command = [sys.executable, "-B", "-c", PRELUDE + code]
    return subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(path)}, text=True).strip()


def zipped(install):
    return shutil.make_archive(install.with_name("archive"), "zip", install)


def sourceless(install):
    bytecode = shutil.copytree(install, install.with_name("bytecode"), dirs_exist_ok=True)
    for folder in ("compile", "core"):
        compileall.compile_dir(bytecode / "anymul" / folder, quiet=1, legacy=True, force=True)
        for source in (bytecode / "anymul" / folder).rglob("*.py"):
            source.unlink()
    return bytecode


@pytest.mark.parametrize("packaged", [Path, zipped, sourceless])
def test_the_fingerprint_follows_the_lower_layers_however_they_are_installed(install, packaged):
    path = packaged(install)
    before = printed(path)
    assert printed(path) == before
    with (install / "anymul/core/dtypes.py").open("a") as file:
        file.write("CONSTANT = 1\n")
    assert printed(packaged(install)) != before


def test_a_moved_or_zipped_package_keeps_its_fingerprint(install):
    assert printed(install) == printed(zipped(install)) == printed(PACKAGE.parent)


@pytest.mark.parametrize("kind", backends.KINDS)
def test_the_fingerprint_covers_all_that_a_back_end_imports(kind):
    folder = PACKAGE / "backends" / kind
    names = [path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py")]
    covered = {name for name in names if sources.covers(folder / "any_subfolder", name)}
    assert f"backends/{kind}/__init__.py" in covered
    for name in covered:
        for module in re.findall(r"^\s*from anymul\.([\w.]+) import", (PACKAGE / name).read_text(), re.M):
            path = module.replace(".", "/")
            assert {f"{path}.py", f"{path}/__init__.py"} & covered, f"{name} imports {module}"


@pytest.mark.parametrize(
    "code", ["edit(); cache.fetch((key(),), lambda: b'binary')", "cache.fetch((key(),), edit)"]
)
def test_a_process_whose_package_has_changed_stores_nothing(install, code):
    printed(install, code)
    assert not cache.entries()
    printed(install, "cache.fetch((key(),), lambda: b'binary')")
    assert only_entry()


def test_a_process_whose_package_has_changed_does_not_take_the_new_versions_key(install):
    assert printed(install, "edit(); print(key())") != printed(install)
