"""`plait compat --check`."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from plait._cli.main import app
from plait.toolchain._compat.releases import releases

LOOSE = ["nvidia-cusparse-cu12>=12.3", "nvidia-nvjitlink-cu12>=12.4"]


def run(path, *options):
    return CliRunner().invoke(app, ["compat", "--check", str(path), *options], catch_exceptions=False)


@pytest.fixture
def check(tmp_path):
    def report(content, *options, name="requirements.txt"):
        content = "\n".join(content) if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        done = run(tmp_path / name, "--json", *options)
        if done.exit_code == 2:
            return done.stderr
        found = json.loads(done.stdout)
        assert done.exit_code == (not found["ok"]) == run(tmp_path / name, *options).exit_code
        return found

    return report


def environment(*dependencies):
    return "name: x\ndependencies:\n" + "".join(f"  - {each}\n" for each in dependencies)


def test_plaits_own_extras():
    done = run(Path(__file__).parents[2] / "pyproject.toml", "--strict", "--json")
    assert list(json.loads(done.stdout)["groups"]) == [
        "extra cu12",
        "extra cu13",
        "extra cu12-tensor",
        "extra cu13-tensor",
    ]
    assert done.exit_code == 0


@pytest.mark.parametrize(
    ("lines", "options", "example", "tighter"),
    [
        (LOOSE, [], {"cusparse": "12.5.10.65", "nvjitlink": "12.8.93"}, ["nvidia-nvjitlink-cu12>=12.9"]),
        (["nvidia-cusparse-cu12==12.3.1.170"], [], {"nvjitlink": "12.3.101"}, ["nvidia-nvjitlink-cu12>=12.4"]),
        (["cutensor-cu12>=1.6", "cutensornet-cu12>=2.9"], [], {"cutensor": "2.3.0"}, ["cutensor-cu12>=2.3.1"]),
        (
            ["cutensor-cu12<2.3", "cuquantum-cu12>=24.11"],
            [],
            {},
            ["cuquantum-cu12>=24.11,<25.9", "cutensor-cu12>=2.0.2,<2.3"],
        ),
        (["cutensor-cu12>=2.0"], ["--sm", "7.0"], {}, ["cutensor-cu12>=2.0,<2.1"]),
        (["cutensor-cu12", "cuda-toolkit>=12.4"], [], {"cuda": "13.5.1"}, ["cuda-toolkit>=12.4,<13"]),
        (["cuda-toolkit[cusparse]>=12.4,<12.9"], [], {"cuda": "12.8.1"}, ["nvidia-nvjitlink-cu12>=12.8,<13"]),
        (
            ["cuquantum-python-cu12==24.11.0", "cutensor-cu12==2.0.2"],
            ["--sm", "7.0"],
            {"custatevec": "1.16.0"},
            ["custatevec-cu12>=1.7,<1.10"],
        ),
        (["nvidia-cusparse-cu12==12.1.0.106", "nvidia-nvjitlink-cu12==12.1.105"], ["--sm", "12.0"], {}, []),
        (
            ["cutensor-cu12>=1.6,<2.10; os_name != 'x'", "cutensornet-cu12>=2.9"],
            [],
            {},
            ['cutensor-cu12>=2.3.1,<2.10; os_name != "x"'],
        ),
        (["cutensor-cu13"], ["--driver", "550"], {"cutensor": "2.9.0"}, []),
        (["cutensor-cu12==2.0.2"], ["--cuda", "13"], {"cutensor": "2.0.2"}, []),
    ],
)
def test_ranges_that_let_a_broken_set_in(check, lines, options, example, tighter):
    found = check(lines, *options)
    assert (found["ok"], found["tighter"]) == (False, tighter)
    assert found["example"].items() >= example.items()
    assert found["reasons"]


@pytest.mark.parametrize(
    "lines",
    [
        ["numpy", "nvidia-ml-py"],
        ["nvidia-cusparse-cu12==12.3.1.170", "nvidia-nvjitlink-cu12==12.4.127"],
        ["cuda-toolkit[cusparse,nvjitlink]>=12.2"],
        ["cuda-toolkit[cusparse]>=13.2.1"],
        ["cuquantum-python-cu12>=25.3"],
        ["cuquantum-python-cu12==26.9.0", "cutensornet-cu12==2.16.0", "custatevec-cu12==1.16.0"],
        ["cuquantum-python-cu12==25.3.0.post0", "custatevec-cu12==1.9.0.post0"],
        ["cuquantum-cu12>=24.11", "cutensornet-cu12>=2.6"],
        ["nvidia-cusparse-cu11==11.7.5.86", "cupy-cuda11x"],
        ["cuda-toolkit[all]==11.8.0"],
        ["cuda-toolkit[cusparse,nvjitlink]==12.5.1", "nvidia-cusparse-cu12==12.4.1.24"],
        ["cupy-cuda13x", "nvidia-nccl-cu12"],
        ["cutensor-cu12 @ https://example.org/cutensor.whl", "cupy-cuda12x"],
        ["cutensornet-cu12==2.4.0.post1"],
        ["cutensor-cu12; python_version < '3.12'", "cutensor-cu13; python_version >= '3.12'"],
    ],
)
def test_ranges_that_are_safe(check, lines):
    assert check(lines, "--strict")["ok"]


def test_a_pair_that_the_installer_keeps_apart_is_a_note(check):
    found = check(["cutensor-cu13>=2.3.1", "cutensornet-cu13"])
    assert found["ok"]
    assert [note.partition(" ")[0] for note in found["notes"]] == ["cuTensorNet", "cuTENSOR"]
    assert "cannot load without cuBLAS" in found["notes"][-1]


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        (["cupy-cuda12x", "cutensor-cu13"], "cupy-cuda12x is for CUDA 12 and cutensor-cu13 is for CUDA 13"),
        (["cutensor-cu12", "nvidia-cublas"], "nvidia-cublas is for CUDA 13"),
        (["cutensor-cu12==2.1.0"], "PyPI has cutensor-cu12 1.6.2, 1.7.0, 2.0.0, 2.0.1, 2.0.2, 2.2.0"),
        (["cupy-cuda117", "cutensor-cu12"], "cupy-cuda117 is for CUDA 11"),
        (["cutensornet-cu12==2.4.0"], "2.3.0, 2.4.0.post1, 2.5.0"),
        (["cutensor-cu13<2.3"], "PyPI has cutensor-cu13 2.3.0"),
        (["cutensor-cu12==2.2.0", "cutensornet-cu12==2.14.0"], "needs cuTENSOR"),
    ],
)
def test_lists_that_never_work(check, lines, reason):
    found = check(lines)
    assert not found["ok"]
    assert reason in " ".join(found["reasons"])


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("cutensor-cu13==2.12.0", "cutensor"),
        ("cuquantum-cu13==26.11.0", "cuquantum"),
        ("nvidia-cusparse-cu11==11.7.4.91", "cusparse"),
        ("cuda-toolkit[cusparse,nvjitlink]==13.6.0", "cuda"),
        ("cuda-toolkit[all]==14.0.0", "cuda"),
        ("cutensor-cu14", "cuda"),
    ],
)
def test_an_unknown_version(check, line, name):
    assert check(line)["unknown"] == [name]
    assert [check(line, *options)["ok"] for options in ([], ["--strict"])] == [True, False]


def test_an_unknown_release_is_not_judged_as_a_known_one(check):
    found = check(environment("cutensornet", "cutensor>2.9"), name="environment.yml")
    assert (found["ok"], found["unknown"]) == (True, ["cutensor"])


def test_the_machines_toolkit_is_one_that_serves_it(check):
    assert check("cutensor-cu12==2.8.0", "--cuda", "12", "--sm", "12.0")["ok"]
    assert not check("cutensor-cu12==2.8.0", "--cuda", "12.4", "--sm", "12.0")["ok"]


def test_what_was_not_checked_is_named(check):
    assert check(["cutensr-cu12", "cutensor-cuda12", "numpy"])["notes"] == [
        "Not checked: cutensr-cu12, cutensor-cuda12."
    ]


def test_extras_that_all_include_each_other(check):
    extras = (f"e{n} = ['cupy-cuda12x', 'x[{','.join(f'e{other}' for other in range(30))}]']" for n in range(30))
    assert (
        len(check(["[project]", "name = 'x'", "[project.optional-dependencies]", *extras], name="x.toml")["groups"])
        == 30
    )


@given(data=st.data(), options=st.sampled_from([[], ["--sm", "7.0"]]))
def test_the_tighter_ranges_pass(tmp_path_factory, data, options):
    wheels = {"cutensor": "cutensor-cu12", "cutensornet": "cutensornet-cu12", "cusparse": "nvidia-cusparse-cu12"}
    names = data.draw(st.lists(st.sampled_from(list(wheels)), min_size=1, unique=True))
    lines = [f"{wheels[name]}>={data.draw(st.sampled_from(list(releases()[name])[:14]))}" for name in names]
    path = tmp_path_factory.mktemp("check") / "requirements.txt"
    path.write_text("\n".join(lines))
    first = json.loads(run(path, "--json", *options).stdout)
    assert bool(first["tighter"]) == (bool(first["best"]) and not first["ok"])
    if first["tighter"]:
        kept = {re.split("[<>]", line)[0]: line for line in lines + first["tighter"]}
        path.write_text("\n".join(kept.values()))
        second = json.loads(run(path, "--json", *options).stdout)
        assert second["ok"], second["reasons"]
        assert second["pip"] == first["pip"]


@pytest.mark.parametrize(
    "content",
    [
        "\r\n".join(LOOSE).encode("utf-8-sig"),
        "\r\n".join(LOOSE).encode("utf-16"),
        "# caf\xe9\n".encode("latin-1") + "\n".join(LOOSE).encode(),
        "\n  NVIDIA_cuSPARSE_cu12 >= 12.3   # why\n\n\tnvidia-nvjitlink-cu12 (>=12.4)",
        f"{LOOSE[0]} \\\n    --hash=sha256:00\n    # via torch\n{LOOSE[1]}\\",
        "\n".join(["--extra-index-url https://example.org", "-e .", "./x[y]", "git+https://example.org/a", *LOOSE]),
        "-r 'sub folder/base.txt'\n--constraint=pins.txt\n-r requirements.txt",
    ],
)
def test_requirements_as_people_save_them(check, tmp_path, content):
    (tmp_path / "sub folder").mkdir()
    (tmp_path / "sub folder" / "base.txt").write_text(LOOSE[0])
    (tmp_path / "pins.txt").write_text(f"{LOOSE[1]}\ncutensor-cu13==2.9.0")
    found, clean = check(content), check(LOOSE)
    assert [found[key] for key in ("example", "tighter", "allowed")] == [
        clean[key] for key in ("example", "tighter", "allowed")
    ]


def test_each_extra_and_group_is_checked_with_the_base(check):
    content = """
        [project]
        name = "My_Project"
        dependencies = ["nvidia-cusparse-cu12==12.5.10.65", "nvidia-nvjitlink-cu12>=12.9"]
        [project.optional-dependencies]
        new = ["cutensor-cu13"]
        old = ["cutensor-cu12"]
        all = ["my-project[old,all]"]
        docs = ["sphinx"]
        [dependency-groups]
        gpu = ["my-project[new]"]
        dev = [{include-group = "gpu"}, "pytest"]"""
    groups = check(content, name="pyproject.toml")["groups"]
    assert [name for name, found in groups.items() if found["ok"]] == ["dependencies", "extra old", "extra all"]
    assert [name for name, found in groups.items() if not found["ok"]] == ["extra new", "group gpu", "group dev"]


@pytest.mark.parametrize(
    "spec",
    [
        "cutensor=2.3",
        "cutensor 2.3.*",
        "conda-forge::cutensor=2.3.1.0=h15eaa2f_0",
        "cutensor >=2.3.1, <2.4 *_0",
        "cutensor[version='2.3.1|2.0.2']",
    ],
)
def test_conda_knows_a_lower_floor_than_is_true(check, spec):
    found = check(environment("python=3.12", "cutensornet=2.12.0", f'"{spec}"'), name="environment.yml")
    assert (found["ok"], found["example"]["cutensor"]) == (False, "2.3.1")


def test_conda_environments(check):
    def found(*dependencies, options=()):
        return check(environment(*dependencies), *options, name="environment.yml")

    assert found("cuda-version=12.4", "libcusparse", "cutensor")["ok"]
    assert found("libcusparse=11.7.5.86")["ok"]
    assert found("cuda-version=12", "cuquantum")["tighter"] == ["cuquantum>=24.3", "cutensor>=2.5"]
    assert found("cutensornet=2.16", "cutensor")["best"]["cutensor"] == "2.9.0"
    assert found("libcusparse=12.1", options=["--sm", "12.0"])["best"] == {}
    assert found("cutensor", "cuda-version>=12", options=["--sm", "7.0"])["tighter"] == ["cutensor>=1.6.2,<2.2"]
    assert found("cuda-version>=12", "pip", "pip:\n    - cutensor-cu12")["tighter"] == ["cuda-version>=12,<13"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("requirements.txt", "numpy\ncutensor-cu12=2.2", "line 2: 'cutensor-cu12=2.2' is not a requirement"),
        ("requirements.txt", "cutensor-cu12===foo", "is not a requirement"),
        ("requirements.txt", "cutensor-cu12=>2 ; platform_version == 'a/b'", "is not a requirement"),
        ("requirements.txt", "-r gone.txt", "gone.txt: No such file"),
        ("requirements.txt", "-r https://example.org/r.txt", "only local files"),
        ("requirements.txt", b"#" * (5 << 20), "larger than 4 MiB"),
        ("pyproject.toml", "[project", "not valid TOML"),
        ("pyproject.toml", "project = 3", "project must be a table"),
        ("pyproject.toml", "[project]\ndependencies = 'cutensor'", "must be a list"),
        ("pyproject.toml", "[project]\ndynamic = ['dependencies']", "are dynamic"),
        ("pyproject.toml", "[tool.poetry.dependencies]\ncutensor-cu12 = '^2'", "Poetry's own tables"),
        ("environment.yml", "dependencies:\n\t- x", "not valid YAML"),
        ("environment.yml", "", "no list of `dependencies`"),
        ("environment.yml", environment("cutensor: 2.2"), "each dependency must be a package"),
        ("environment.yml", environment("cutensor=>2"), "not a range of versions"),
        ("setup.py", "", "plait reads pyproject.toml"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_unreadable_files(check, name, content, message):
    assert message in check(content, name=name)
