"""`plait compat --check`."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.toolchain._compat.declared import essential
from plait.toolchain._compat.reading.lists import read_declarations
from plait.toolchain._compat.releases import releases
from tests.toolchain.checking import environment, run

LOOSE = ["nvidia-cusparse-cu12>=12.3", "nvidia-nvjitlink-cu12>=12.4"]


def test_plaits_own_extras():
    done = run(Path(__file__).parents[2] / "pyproject.toml", "--strict", "--json")
    assert list(json.loads(done.stdout)["groups"]) == [
        "extra cu12",
        "extra cu13",
        "extra cu12-tensor",
        "extra cu13-tensor",
        "extra cu12-direct",
        "extra cu13-direct",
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
        ("cupy-cuda12x==14.0.0rc1", "cupy"),
    ],
)
def test_an_unknown_version(check, line, name):
    assert check(line)["unknown"] == [name]
    assert [check(line, *options)["ok"] for options in ([], ["--strict"])] == [True, False]


def test_an_unknown_release_can_be_outside_a_known_range(check):
    assert not check(["cutensor-cu12==3.0.0", "cutensornet-cu12==2.16.0"])["ok"]
    assert not check(["cutensor-cu12>=3", "cupy-cuda12x==13.6.0"])["ok"]
    assert check(["cutensor-cu12==2.12.0", "cupy-cuda12x==13.6.0", "cutensornet-cu12"])["ok"]


def test_an_unknown_release_is_not_judged_as_a_known_one(check):
    found = check(environment("cutensornet", "cutensor>2.9"), name="environment.yml")
    assert (found["ok"], found["unknown"]) == (True, ["cutensor"])


def test_the_machines_toolkit_is_one_that_serves_it(check):
    assert check("cutensor-cu12==2.8.0", "--cuda", "12", "--sm", "12.0")["ok"]
    assert not check("cutensor-cu12==2.8.0", "--cuda", "12.4", "--sm", "12.0")["ok"]


@pytest.mark.parametrize(
    ("cupy", "cutensor", "works"),
    [
        ("12.3.0", "1.7.0", True),
        ("12.3.0", "2.0.2", False),
        ("13.3.0", "2.0.2", True),
        ("13.3.0", "2.2.0", False),
        ("13.4.1", "2.0.2", False),
        ("13.4.1", "2.2.0", True),
        ("13.6.0", "1.7.0", False),
        ("13.6.0", "2.0.2", True),
        ("14.3.0", "1.7.0", False),
        ("14.3.0", "2.0.2", True),
    ],
)
def test_which_cutensor_each_cupy_takes(check, cupy, cutensor, works):
    found = check([f"cupy-cuda12x=={cupy}", f"cutensor-cu12=={cutensor}"], "--strict")
    assert found["ok"] == works == (not any("CuPy" in reason for reason in found["reasons"]))


def test_cupy_beside_other_ways_to_get_cutensor(check):
    assert check(["cupy-cuda12x>=13.5", "cutensor-cu12"])["tighter"] == ["cutensor-cu12>=2.0"]
    assert not check(["cupy-cuda12x==13.6.0", "cutensornet-cu12==2.3.0"])["ok"]
    assert check(["cupy-cuda12x", "cuquantum-python-cu12>=25.3"])["tighter"] == ["cupy-cuda12x>=13.0"]
    assert check(["cupy-cuda12x>=13", "cuquantum-python-cu12>=25.3"])["ok"]
    assert check(["cupy-cuda12x", "cuquantum-cu12"])["tighter"] == [
        "cuquantum-cu12>=24.3",
        "cupy-cuda12x>=13.4",
        "cutensor-cu12>=2.2",
    ]
    assert check(environment("cupy=13.3", "cutensor=2.2"), name="environment.yml")["ok"]
    assert not check(environment("cupy=13.6", "cutensor=1.7"), name="environment.yml")["ok"]
    assert "supports only cuTENSOR >=2.3" in check(["cupy-cuda12x>=14", "cutensor-cu12==2.0.2"])["notes"][-1]
    assert "built without cuTENSOR" in check(["cupy-cuda13x", "cutensor-cu13"])["notes"][-1]


@pytest.mark.parametrize(
    "lines",
    [
        ["legate-cu12", "cutensor-cu12==2.0.2; sys_platform=='linux'"],
        ["legate-cu12"],
        ["cuda-python", "cupy-cuda12x; python_version < '3.13'"],
        ["cupy"],
    ],
)
def test_a_toolkit_that_nothing_installs_is_the_machines(check, lines):
    assert check(lines, "--sm", "7.0")["ok"]
    assert check(lines, "--driver", "550")["ok"]


@pytest.mark.parametrize("framework", ["jax[cuda12]", "torch==2.5.1+cu124"])
def test_a_framework_that_names_its_cuda_major(check, framework):
    assert [check([framework, f"cutensor-cu{major}"])["ok"] for major in (12, 13)] == [True, False]


def test_a_long_list_comes_down_to_the_lines_that_narrow(check, folder):
    lines = [f"{line},!=99.{number}" for number in range(1000) for line in LOOSE]
    lines.insert(700, "nvidia-cusparse-cu12<12.5.9")
    found, short = check(lines), check([*LOOSE, lines[700]])
    assert (found["example"], found["allowed"]) == (short["example"], short["allowed"])
    assert len(essential(read_declarations(folder.write("long.txt", lines))["long.txt"])) == 3


def test_a_conflict_of_many_lines(check):
    found = check(
        [f"nvidia-cusparse-cu12!={version}" for version in releases()["cusparse"]] + ["nvidia-cusparse-cu12<12.6"]
    )
    assert found["reasons"][0] == "nothing that it declares can be installed together"


def test_what_was_not_checked_is_named(check):
    assert check(["cutensr-cu12", "cutensor-cuda12", "numpy"])["notes"] == [
        "Not checked: cutensr-cu12, cutensor-cuda12."
    ]
    lines = ["torch", "git+https://me:secret@example.org/a", "cutensor-cu12; platform_machine == 'ppc64le'"]
    assert check(lines)["notes"] == [
        'Not checked: torch, git+https://example.org/a, cutensor-cu12 where platform_machine == "ppc64le".'
    ]
    assert check(["torch"])["groups"] == {}


@pytest.mark.parametrize(
    ("content", "status", "start"),
    [
        (LOOSE, 1, "x.txt: it allows a set"),
        ("cutensor-cu12", 0, "x.txt: no known problem"),
        ("-r y", 2, "plait compat:"),
    ],
)
def test_the_plain_report(folder, content, status, start):
    done = run(folder.write("x.txt", content))
    assert (done.exit_code, done.output[: len(start)]) == (status, start)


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
        "\n".join(["--extra-index-url https://example.org", "x @ file:///gone", "x.zip", "git+https://a.org", *LOOSE]),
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
