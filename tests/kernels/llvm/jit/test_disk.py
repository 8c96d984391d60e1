"""Generated kernels that outlive their process."""

import json
import os
import shutil
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs
import numpy as np
import pytest
from scipy import special

import opswitch as osw
from opswitch import cli
from opswitch.kernels import llvm as generator
from opswitch.kernels.llvm.jit import compiler, disk, keys, linker, machine
from opswitch.kernels.llvm.jit.variant import Access, Patch, Routine, Tile, Variant
from opswitch.operators.fused import loop_functions
from opswitch.operators.fused.loop import Loop, Reduce, loop
from tests.kernels.llvm.support import F4, F8, function_of, single
from tests.support import run_on, run_python

X = np.linspace(-2, 2, 99)
NOBODY = 65534
# It prints whether it had to compile.
EVERY_KIND = """
import sys, numpy as np, opswitch as osw, scipy.sparse
from tests.support import assert_close, normal, reference, run_on
x, image, filters = normal(40, 50), normal(1, 16, 9, 9), osw.constant(normal(16, 1, 3, 3))
for name, inputs, given in [
    ("tanh", [x], {}),
    ("softmax", [x], {"axis": 0}),
    ("fully_connected", [x, osw.constant(x)], {}),
    ("convolution", [image, filters], dict(kernel=(3, 3), num_filter=16, num_group=16)),
    ("dot", [scipy.sparse.csr_array(x * (x > 1)), x.T.copy()], {}),
]:
    assert_close(run_on("llvm", name, *inputs, **given), reference(name, *inputs, **given))
print(any(name.startswith(("llvmlite.ir", "llvmlite.binding")) for name in sys.modules))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSWITCH_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setenv("OPSWITCH_DISK_CACHE", "1")
    osw.reload_flags()
    return tmp_path / "kernels"


@pytest.fixture
def compiles(folder, monkeypatch):
    """Runs a ufunc as a new process would, checks its values, and says if it was compiled."""
    made, object_code = [], compiler.object_code
    monkeypatch.setattr(
        compiler, "object_code", lambda kernel: made.append(1) or object_code(kernel)
    )

    def run(function=np.tanh):
        made.clear()
        machine.compiled.cache_clear()
        with osw.config(cache_size=0):
            (result,) = run_on("llvm", loop, X, program=single(function, 1, F8))
        np.testing.assert_allclose(result, function(X), 1e-13)
        return bool(made)

    return run


def contents(folder):
    return {each.name: (each.stat().st_ino, each.read_bytes()) for each in folder.iterdir()}


def test_a_new_process_finds_every_kind_of_kernel_whatever_its_hash_seed(folder):
    assert run_python(EVERY_KIND, PYTHONHASHSEED="1").stdout.strip() == "True"
    written = contents(folder)
    loaded_llvm = run_python(EVERY_KIND, PYTHONHASHSEED="2").stdout.strip()
    assert contents(folder) == written and len(written) >= 6
    assert loaded_llvm == str(not linker.WORKS_HERE)


def test_two_processes_fill_one_folder_at_once(folder):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_python, [EVERY_KIND] * 2))
    written = contents(folder)
    assert {Path(name).suffix for name in written} == {".kernel"}
    assert all(disk.read(Path(name).stem) for name in written)


def test_a_reader_sees_a_whole_entry_while_others_replace_it(folder):
    key, versions = "a" * 64, [bytes([number]) * 50_000 for number in range(3)]

    def rewrite(code):
        return [disk.write(key, code) or disk.read(key) for _ in range(50)]

    with ThreadPoolExecutor(3) as pool:
        assert {each for seen in pool.map(rewrite, versions) for each in seen} <= {*versions}


def test_the_folder_and_its_entries_are_private_whatever_the_umask(folder, compiles):
    before = os.umask(0)
    try:
        assert compiles() and not compiles()
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (folder, *folder.iterdir())]
    assert modes == [0o700, 0o600]


def test_the_setting_stops_reading_and_writing(folder, compiles, monkeypatch):
    with osw.config(disk_cache=False):
        assert compiles() and not folder.exists()
    assert compiles() and not compiles()
    monkeypatch.setenv("OPSWITCH_DISK_CACHE", "0")
    osw.reload_flags()
    assert compiles()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such variable")
def test_by_default_it_lies_in_the_users_cache_folder(tmp_path, compiles, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("OPSWITCH_CACHE_DIR")
    assert compiles() and not compiles()
    assert len(contents(tmp_path / "cache" / "opswitch")) == 1


def test_a_user_without_a_home_gets_no_folder(tmp_path, compiles, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("OPSWITCH_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert compiles() and compiles()
    assert not [*tmp_path.iterdir()] and "no home" in disk.usage().reason


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: b"", id="empty"),
        pytest.param(lambda data: data[:20], id="cut in the digest"),
        pytest.param(lambda data: data[:-1], id="cut in the code"),
        pytest.param(lambda data: data + b"\0", id="longer"),
        pytest.param(lambda data: bytes(len(data)), id="zeros"),
        pytest.param(lambda data: flipped(data, 3), id="a bit of the digest"),
        pytest.param(lambda data: flipped(data, 500), id="a bit of the code"),
    ],
)
def test_a_damaged_entry_is_compiled_again_and_repaired(folder, compiles, damage):
    compiles(np.negative)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiles(np.negative) and not compiles(np.negative)


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.symlink_to("missing")])
def test_something_else_in_an_entrys_place_is_passed_over(folder, compiles, make):
    compiles(np.negative)
    (entry,) = folder.iterdir()
    entry.unlink()
    make(entry)
    assert compiles(np.negative) and [*folder.iterdir()] == [entry]


def test_another_kernels_entry_is_not_run(folder, compiles):
    compiles(np.negative), compiles(np.square)
    first, second = folder.iterdir()
    swapped = second.read_bytes(), first.read_bytes()
    first.write_bytes(swapped[0]), second.write_bytes(swapped[1])
    assert compiles(np.negative) and compiles(np.square)


def test_another_cpus_entry_is_not_run_even_under_our_name(folder, compiles, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(machine, "cpu_flags", lambda: {"avx2", "a_later_extension"})
        patch.setattr(machine, "_cpu", machine._cpu.__wrapped__)
        assert compiles() and not compiles()
    (theirs,) = folder.iterdir()
    assert compiles()
    (ours,) = set(folder.iterdir()) - {theirs}
    theirs.replace(ours)
    assert compiles()


def test_the_key_covers_llvm_the_instruction_set_and_the_generators_source(tmp_path, monkeypatch):
    found = [keys.key_of(tile := Tile(1, 1, 4), "")]
    monkeypatch.setattr("llvmlite.__version__", "99.0")
    found.append(keys.key_of(tile, ""))
    limited = attrs.evolve(keys.llvm(), model="another")
    monkeypatch.setattr(keys, "llvm", lambda: limited)
    found.append(keys.key_of(tile, ""))

    copy = shutil.copytree(generator.__path__[0], tmp_path / "llvm")
    monkeypatch.setattr(generator, "__path__", [str(copy)])
    monkeypatch.setattr(keys, "_source_digest", keys._source_digest.__wrapped__)
    assert keys.key_of(tile, "") == found[-1]
    (copy / "new" / "room").mkdir(parents=True)
    for text in ("STEP = 1", "STEP = 2"):
        (copy / "new" / "room" / "rule.py").write_text(text)
        found.append(keys.key_of(tile, ""))
    assert len(set(found)) == 5


def test_a_process_whose_source_has_changed_under_it_writes_nothing(folder, compiles, monkeypatch):
    (upgraded := folder.with_name("upgraded")).mkdir()
    (upgraded / "rule.py").touch()
    monkeypatch.setattr(generator, "__path__", [*generator.__path__, str(upgraded)])
    monkeypatch.setattr(keys, "_source_digest", keys._source_digest.__wrapped__)
    assert compiles() and not folder.exists()


def test_kernels_that_differ_in_anything_have_different_keys():
    program, access = single(np.add, 2, F4), Access(0, F4, 1, False, False)
    named = loop_functions.EXACT | loop_functions.TRANSCENDENTAL | {np.where, np.clip}
    named |= {loop_functions.cast, loop_functions.finite, loop_functions.chain}
    functions = [*map(function_of, named), *map(Reduce, loop_functions.REDUCING)]
    assert special.erf in functions
    programs = [single(each, 1, F4) for each in functions]
    programs += [program, single(np.add, 2, F8), Loop(3, program.instructions, [2])]
    changes = {"axes": [0], "keepdims": False, "writes": [(0, 2)], "outputs": [1]}
    programs += [attrs.evolve(program, **{name: value}) for name, value in changes.items()]
    plain = Variant(program, (access,), (access,), 8)
    kernels = [plain._replace(program=each) for each in programs]
    kernels += [plain._replace(sinks=(access._replace(step=step),)) for step in (None, 0, -1)]
    kernels += [plain._replace(patch=Patch((2,), x)) for x in (((1, 2),), ((1,), (2,)))]
    kernels += [Routine("merge", each, (F4,)) for each in (None, 0, 1, np.add, program)]
    assert len({keys.key_of(each, "") for each in kernels}) == len(kernels)
    assert keys.key_of(plain._replace(lanes=np.int64(8)), "") == keys.key_of(plain, "")


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777], ids=oct)
def test_a_folder_that_others_can_write_is_neither_read_nor_written(folder, compiles, mode):
    compiles(np.negative)
    folder.chmod(mode)
    written = contents(folder)
    assert compiles(np.negative) and compiles(np.square) and contents(folder) == written
    assert disk.usage().reason == "others can write to it"


def test_an_entry_that_others_can_write_is_replaced(folder, compiles):
    compiles(np.negative)
    next(folder.iterdir()).chmod(0o666)
    assert compiles(np.negative) and not compiles(np.negative)


def test_another_users_folder_is_neither_read_nor_written(folder, compiles, monkeypatch):
    compiles(np.negative)
    written = contents(folder)
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert compiles(np.negative) and compiles(np.square) and contents(folder) == written


def test_a_read_only_folder_serves_what_it_has(folder, compiles, monkeypatch):
    compiles(np.negative)
    written, user = contents(folder), os.geteuid()
    folder.chmod(0o500)
    # Permissions do not bind root, so it takes another's place, who cannot reach the parents.
    if not user:
        for each in (folder, *folder.iterdir()):
            os.chown(each, NOBODY, -1)
        monkeypatch.chdir(folder)
        monkeypatch.setattr(disk, "folder", Path)
        monkeypatch.setattr(keys, "is_source_as_imported", lambda: True)
    os.seteuid(user or NOBODY)
    try:
        assert not compiles(np.negative) and compiles(np.square) and compiles(np.square)
    finally:
        os.seteuid(user)
        folder.chmod(0o700)
    assert contents(folder) == written


def test_a_folder_that_cannot_be_made_costs_only_time(folder, compiles):
    folder.write_text("a file")
    assert compiles(np.negative) and compiles(np.negative) and folder.read_text() == "a file"


def test_a_full_disk_leaves_no_part_of_an_entry(folder):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    done = run_python(limit + EVERY_KIND, PYTHONDONTWRITEBYTECODE="1")
    assert contents(folder) == {} and not done.stderr


def test_the_entries_used_longest_ago_make_room_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(disk, "MAX_BYTES", 256 << 10)
    folder.mkdir(0o700)
    (notes := folder / "notes.kernel").write_bytes(bytes(1 << 20))
    (draft := folder / f"{'f' * 64}.kernel.{'0' * 16}").write_bytes(b"left by a crash")
    os.utime(notes, (0, 0)), os.utime(draft, (0, 0))
    names = [f"{number:064x}" for number in range(100)]
    for number, key in enumerate(names):
        disk.write(key, bytes(8000))
        os.utime(folder / f"{key}.kernel", (then := time.time() - 1e6 + number, then))
        assert disk.read(names[0]) and disk.usage().bytes <= disk.MAX_BYTES
    kept = [key for key in names[1:] if disk.read(key)]
    assert len(kept) > 25 and kept == names[-len(kept) :]
    assert notes.exists() and not draft.exists()


def test_doctor_shows_the_folder_and_its_size(folder, compiles, capsys):
    def doctor(*options):
        cli.main(["doctor", *options])
        return capsys.readouterr().out

    assert str(folder) in doctor() and not folder.exists()
    compiles(np.negative)
    (entry,), shown = folder.iterdir(), json.loads(doctor("--json"))["disk_cache"]
    assert (shown["folder"], shown["kernels"], shown["enabled"]) == (str(folder), 1, True)
    assert 0 <= shown["bytes"] - entry.stat().st_size < 4096
    folder.chmod(0o777)
    assert "not used: others can write to it" in doctor()
