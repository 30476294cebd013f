"""Nothing on the disk crashes or hangs a search."""

import os
import random
import shutil
import sys

import pytest
from elftools.elf.elffile import ELFFile

from plait.toolchain._binaries import read_binary
from plait.toolchain._binaries.base import UnreadableError
from plait.toolchain._binaries.elf import read_symbols
from plait.toolchain._binaries.fatbin import read_targets

pytestmark = pytest.mark.slow


def patched(offset, data):
    def spoil(path, good):
        content = bytearray(good)
        content[offset : offset + len(data)] = data
        path.write_bytes(content)

    return spoil


SPOILERS = {
    "it is empty": lambda path, good: path.write_bytes(b""),
    "invalid ELF header": lambda path, good: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "file too short": lambda path, good: path.write_bytes(good[:20]),
    "it is truncated": lambda path, good: path.write_bytes(good[: len(good) // 2]),
    "its end is all zeros": lambda path, good: path.write_bytes(good[:4096].ljust(len(good), b"\0")),
    "wrong ELF class": patched(4, b"\1"),
    "it is for another processor": patched(18, b"\xf3\0"),
    "not a shared library": patched(16, b"\1\0"),
    "it is damaged": patched(62, b"\xf0\xff"),
    "under another name": lambda path, good: path.write_bytes(good.replace(b"libcu", b"libzz")),
    "it is a dangling link": lambda path, good: path.symlink_to("nowhere"),
    "Too many levels of symbolic links": lambda path, good: path.symlink_to(path.name),
    "it is not a regular file": lambda path, good: os.mkfifo(path),
    "not a regular file": lambda path, good: path.mkdir(),
}


@pytest.mark.parametrize("reason", SPOILERS)
def test_a_broken_copy_and_a_broken_dependency_are_passed_over(world, reason):
    folder = world.top / "env" / "lib"
    good = [world.cutensor(folder, "2.5.0", 13), world.cublas_lt(folder, 13)]
    bad = [world.site / "cutensor/lib" / good[0].name, world.site / "nvidia/cu13/lib" / good[1].name]
    for path, source in zip(bad, good, strict=True):
        path.parent.mkdir(parents=True)
        SPOILERS[reason](path, source.read_bytes())
    asked = "[copy.rejected for copy in locate('cutensor')], load('cutensor') and mapped()"
    (accepted, rejected), mapped = world.value(asked, CONDA_PREFIX=folder.parent)
    assert (accepted, mapped) == (None, sorted(map(str, good)))
    assert reason in rejected

    # With no good cuBLAS, the loader must not be left to find the bad one.
    good[1].unlink()
    error = world.value("load('cutensor')", CONDA_PREFIX=folder.parent, LD_LIBRARY_PATH=bad[1].parent)
    assert f"{bad[1]} (site-packages): " in error


def test_pipes_in_place_of_records_and_headers(world):
    world.cublas_wheel(13)
    world.cutensor_wheel("2.5.0", 13)
    for path in (world.site / "cutensor_cu13-2.5.0.dist-info/RECORD", world.site / "cutensor/include/cutensor.h"):
        path.unlink()
        os.mkfifo(path)
    assert world.value("load('cutensor').version, headers('cutensor')") == ["2.5.0", None]


def test_an_unreadable_folder_and_file(world):
    world.cublas_wheel(13)
    closed = world.cutensor_wheel("2.5.0", 13)
    hidden = world.cutensor(world.top / "a/lib", "2.5.0", 13)
    good = world.cutensor(world.top / "b/lib", "2.5.0", 13)
    # Permissions do not bind root, so they are refused where the system would refuse them.
    before = f"""
def refuse(event, arguments):
    if event in ("open", "os.listdir") and arguments[0] in {(str(closed), str(hidden.parent))}:
        raise PermissionError(13, "Permission denied")
sys.addaudithook(refuse)"""
    world.variables = {"CUTENSOR_ROOT": world.top / "a", "CUDA_HOME": world.top / "b"}
    found = world.value("[(copy.path, copy.rejected) for copy in locate('cutensor')]", before)
    assert found == [[str(good), None], [str(closed), "it cannot be read: Permission denied"]]


@pytest.mark.parametrize(
    "name", ["with space", 'it\'s "quoted"', "[a]*?", "$HOME;x", "new\nline", os.fsdecode(b"\xff")]
)
def test_odd_paths(world, name):
    plain = world.cutensor(world.top / "plain/lib", "2.5.0", 13)
    world.cublas_lt(plain.parent, 13)
    root = shutil.move(world.top / "plain", world.top / name)
    world.variables["CUTENSOR_ROOT"] = root
    before = (
        f"[ctypes.CDLL(os.path.join({str(root)!r}, 'lib', file)) for file in ('libcublasLt.so.13', {plain.name!r})]"
    )
    for start in ("", before):
        found = world.value("load('cutensor').abs_path, headers('cutensor')", start)
        assert found == [f"{root}/lib/{plain.name}", f"{root}/include"]
    assert world.plait("locate", "cutensor").stdout.startswith(f"{root}/lib/")
    assert world.plait("doctor").returncode == 0


def test_random_damage_is_read_or_refused(world):
    versions = "libcutensor.2.0.0 { cutensorGetVersion; };"
    path = world.cutensor(world.top, "2.5.0", 13, headers=False, code={"sm_80": 3}, symbol_versions=versions)
    good, generator, refused = path.read_bytes(), random.Random(0), 0
    used = [offset for offset, byte in enumerate(good) if byte]
    for _ in range(1500):
        data = bytearray(good)
        for offset in generator.sample(used, 8):
            data[offset : offset + 2] = generator.choice([b"\0\0", b"\xff\xff", generator.randbytes(2)])
        path.write_bytes(data)
        try:
            binary = read_binary(str(path))
            read_symbols(binary), read_targets(binary)
        except UnreadableError:
            refused += 1
    assert 0 < refused < 1500


@pytest.mark.skipif(sys.platform != "linux", reason="reads this process's own libraries")
def test_the_reader_agrees_with_pyelftools():
    with open("/proc/self/maps") as maps:
        paths = sorted({line.split()[-1] for line in maps if ".so" in line and os.path.isfile(line.split()[-1])})
    paths = [path for path in paths if os.path.getsize(path) < 300_000][:8]
    assert paths
    for path in paths:
        with open(path, "rb") as file:
            reference, binary = ELFFile(file), read_binary(path)
            tags = reference.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")
            assert binary.needed == [tag.needed for tag in tags]
            table = list(reference.get_section_by_name(".dynsym").iter_symbols())
            undefined = [each for each in table if each["st_shndx"] == "SHN_UNDEF"]
            symbols = read_symbols(binary)
            assert symbols.exported == {each.name for each in table if each not in undefined}
            assert symbols.imported.keys() == {e.name for e in undefined if e["st_info"]["bind"] == "STB_GLOBAL"}
            needs = reference.get_section_by_name(".gnu.version_r")
            pairs = {
                (need.name, each.name)
                for need, versions in (needs.iter_versions() if needs else ())
                for each in versions
            }
            assert set(binary.needed_versions.values()) == pairs


def test_an_empty_entry_of_the_loaders_path_is_the_current_folder(world):
    path = world.cutensor(world.top / "here", "2.5.0", 13)
    path.write_bytes(path.read_bytes()[:4096])
    assert "truncated" in world.value("load('cutensor')", f"os.chdir({str(path.parent)!r})", LD_LIBRARY_PATH="/none:")
