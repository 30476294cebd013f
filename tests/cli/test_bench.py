import json
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from click.testing import CliRunner

import plait
from plait import toolchain
from plait._bench import contenders, measure, suite, summary
from plait._bench.case import CASES, on_host
from plait._bench.matrices import SUITE
from plait._bench.solvers import Solution
from plait._cli import bench as command
from plait._cli.main import app
from plait._runtime import devices
from tests.helpers import random_sparse
from tests.linalg.problems import poisson


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(autouse=True)
def short_timings(monkeypatch):
    """No test here needs a steady time. tests/test_docs.py runs the command at its own pace."""
    monkeypatch.setitem(vars(measure.THOROUGH), "warm_up_seconds", 0.002)
    monkeypatch.setitem(vars(measure.THOROUGH), "batch_seconds", 0.0005)


@pytest.fixture
def file(tmp_path, rng):
    path = tmp_path / "[bold] $a_b^.mtx"
    scipy.io.mmwrite(path, random_sparse(rng, (40, 30), "complex128"))
    return path


def test_json(place, file):
    run = bench(file, "--json", "--device", place.device)
    assert run.exit_code == 0
    assert "[1/1]" in run.stderr
    results = {result["contender"]: result for result in json.loads(run.stdout)["results"]}
    expected = ["plait scipy", "plait A @ x"]
    expected += ["SciPy"] if place.device == "cpu" else ["plait native", "plait cusparse", "cuSPARSE CSR_ALG1", "CuPy"]
    for name in expected:
        result = results[name]
        assert (result["matrix"], result["rows"], result["correct"]) == (file.name, 40, True), result
        assert result["seconds"] > 0 and result["speedup"] > 0 and result["error"] < 1e-14


@pytest.mark.parametrize("operation", CASES)
def test_every_operation(place, rng, tmp_path, file, operation):
    scipy.io.mmwrite(square := tmp_path / "square.mtx", random_sparse(rng, (30, 30), "float64"))
    run = bench(square, file, "--op", operation, "--columns", 3, "--json", "--device", place.device)
    assert run.exit_code == 0, run.stderr
    results = json.loads(run.stdout)["results"]
    solves = operation in ("spsv", "spsm")
    assert ("left out: a solve needs a square matrix" in run.stderr) == solves
    ours = [result for result in results if result["is_plait"]]
    contenders = 3 if place.device == "cpu" else 5
    assert len(ours) == contenders * (1 if solves else 2)
    assert all(result["operation"] == operation and result["correct"] and result["speedup"] for result in ours)


@pytest.mark.parametrize("operation", CASES)
def test_the_check_of_each_operation_finds_a_small_error(rng, operation):
    case = CASES[operation]("", plait.matrix(random_sparse(rng, (30, 30))), 3)
    result = on_host(case.one_call()())
    assert case.error(result) <= case.tolerance
    (result.data if hasattr(result, "nnz") else result.reshape(-1, order="A"))[5] *= 1 + 1e-9
    assert case.error(result) > case.tolerance


def test_a_sparse_result_must_be_sorted_and_on_its_pattern(rng):
    source = random_sparse(rng, (30, 30), density=0.1)
    case = CASES["spgemm"]("", plait.matrix(source), 3)
    assert case.has_right_pattern(on_host(case.one_call()()))
    assert not case.has_right_pattern(source @ source)
    assert not case.has_right_pattern(random_sparse(rng, (30, 30), density=1))


def test_table_and_chart(file, tmp_path):
    pytest.importorskip("matplotlib")
    run = bench(file, "--device", "cpu", "--plot", tmp_path / "chart.png")
    for text in (file.name, "GB/s", "speed-up", "error", "plan time", "calls to repay", "over SciPy"):
        assert text in run.stdout
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_generated_matrices(place, monkeypatch):
    monkeypatch.setattr(suite, "everyone", lambda kind, on_gpu: [contenders.PLAN])
    run = bench("--size", 0.001, "--dtype", "float32", "--json", "--device", place.device)
    results = json.loads(run.stdout)["results"]
    assert [(each["matrix"], each["dtype"], each["correct"]) for each in results] == [
        (name, "float32", True) for name in SUITE
    ]


@pytest.mark.parametrize(
    ("arguments", "ran", "plain_call"),
    [
        (["a.mtx", "b.mtx"], "y = A x on .+, for 2 matrices", "plait A @ x"),
        (["a.mtx", "--op", "solve"], "A x = b .+, for a.mtx", "plait solve"),
        (["--einsum", "ij,j", "--shapes", "2x3", "3"], 'A contraction on .+"ij,j".', "plait einsum"),
    ],
)
def test_it_ends_on_a_summary(place, tmp_path, monkeypatch, arguments, ran, plain_call):
    monkeypatch.chdir(tmp_path)
    for name in ("a.mtx", "b.mtx"):
        scipy.io.mmwrite(name, poisson(2))
    end = bench(*arguments, "--device", place.device).stdout.rpartition("\n\n")[2]
    speedups = r"Speed-up( +plait.*: [\d.]+x \w+.*\n){1,2}"
    assert re.fullmatch(rf"Ran +{ran}\n{speedups}Results +all \d+ right.*\nTry next .* bench --help .*\n", end), end
    assert f" {plain_call}: " in end


def outcomes(seconds, wrong=()):
    """Each contender's results on the matrices "a" and "b"."""
    return [
        Solution(subject, name, name.startswith("plait"), seconds=time, correct=time and (name, subject) not in wrong)
        for name, times in seconds.items()
        for subject, time in zip("ab", times, strict=True)
    ]


def test_the_summary_of_a_run_on_a_gpu():
    seconds = {
        "plait native": (1, 4),
        "plait cusparse": (0.5, None),  # which was fast only where it ran
        "plait scipy": (90, 90),
        "plait, values only": (0.1, 0.1),
        "plait A @ x": (2, 8),
        "cuSPARSE CSR_ALG1": (8, 5),
        "cuSPARSE SpMVOp ALG1": (9, 2),
        "CuPy": (0.1, 12),
        "nvmath": (None, None),
    }
    results = outcomes(seconds, wrong=[("CuPy", "a")])
    assert summary.speeds(results, "plait A @ x") == [
        "plait native: 2.00x cuSPARSE, 3.00x CuPy on average; 0.50x at worst",
        "plait A @ x: 1.00x cuSPARSE, 1.50x CuPy on average; 0.25x at worst",
    ]
    assert summary.checks(results) == "1 of 15 WRONG or failed, from CuPy; 3 gave none, for the reasons above"


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [((1, 1), (None, None), "all 2 right"), ((1, None), (None, 1), "all 2 right"), ((None,) * 2, (None,) * 2, "none")],
)
def test_a_summary_with_nothing_to_compare(ours, theirs, verdict):
    results = outcomes({"plait solve": ours, "SciPy cg": theirs})
    [line] = summary.speeds(results, "plait solve")
    assert line.startswith("no comparison") and summary.checks(results).startswith(verdict)


def test_the_next_steps_run_as_they_are_printed(tmp_path, monkeypatch):
    (script := tmp_path / "plait").touch(0o755)
    monkeypatch.setattr(sys, "orig_argv", [".venv/bin/python", "-m", "plait"])
    monkeypatch.setenv("PATH", str(tmp_path))
    programs = {str(script): "plait", ".venv/bin/plait": ".venv/bin/plait", "__main__.py": ".venv/bin/python -m plait"}
    for started, program in programs.items():
        monkeypatch.setattr(sys, "argv", [started])
        steps = [step.partition("#")[0].strip() for step in command._next_steps(False, "add", needs_doctor=True)]
        assert steps == [f"{program} {each}" for each in ("doctor", "bench my_matrix.mtx --op add", "bench --help")]


def test_a_gpu_extra_is_advised_only_where_there_is_a_driver(monkeypatch):
    monkeypatch.setattr(devices, "why_no_gpu", lambda: "a GPU was asked for, but CuPy is not installed.")
    monkeypatch.setattr("plait.toolchain._host.SYSTEM", "darwin")
    assert command._why_no_gpu() == "there is no usable NVIDIA driver."
    monkeypatch.setattr(toolchain, "locate", lambda name: [])
    assert command._why_no_gpu() == "there is no usable NVIDIA driver."
    monkeypatch.setattr(toolchain, "locate", lambda name: [SimpleNamespace(rejected=None)])
    assert command._why_no_gpu() == "CuPy is not installed."


def test_a_wrong_result_is_a_problem(file, monkeypatch):
    monkeypatch.setattr(plait.SparseMatrix, "__matmul__", lambda a, x: a.to_scipy() @ x * (1 + 1e-9))
    run = bench(file, "--device", "cpu")
    assert run.exit_code == 1
    assert "WRONG" in run.stdout
    assert re.search(r"\nResults   1 of \d WRONG or failed, from plait A @ x\nTry next .* doctor ", run.stdout)
    assert "wrong results or failures from plait A @ x" in run.stderr


def test_a_failure_of_plait_is_a_problem(file, monkeypatch):
    monkeypatch.setattr(plait.SparseMatrix, "__matmul__", lambda a, x: 1 / 0)
    run = bench(file, "--device", "cpu")
    assert run.exit_code == 1
    assert "plait A @ x did not run: ZeroDivisionError" in run.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.mtx"], "absent.mtx: there is no such file"),
        ([__file__], "test_bench.py: a Matrix Market file"),
        (["--device", "tpu"], "not a device"),
        (["--op", "lu"], "not one of"),
        (["--dtype", "int8"], "not supported"),
        (["--plot", "chart.xyz"], "must end in"),
        (["--plot", "absent/chart.png"], "no folder"),
    ],
)
def test_wrong_use(arguments, message):
    run = bench(*arguments)
    assert (run.exit_code, run.stdout) == (2, "")
    assert message in run.stderr


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk->ki", ["20x30", "30x4"]),
        ("ij,jk", ["20,30", "30,4"]),
        ("ij,jk,k", ["20x30,30x4,4"]),
        ("...j,j,", ["(20, 30), (30,), ()"]),
        ("ij->j", ["20,30"]),
    ],
)
def test_a_contraction(place, subscripts, shapes):
    run = bench("--einsum", subscripts, "--shapes", *shapes, "--json", "--device", place.device)
    assert run.exit_code == 0, run.stderr
    results = {result["contender"]: result for result in json.loads(run.stdout)["results"]}
    peers = ["opt_einsum"] if place.device == "cpu" else ["plait native", "plait cublas", "CuPy"]
    for name in ("plait plan", "plait einsum", *peers):
        result = results[name]
        assert (result["shapes"][0], result["correct"]) == ([20, 30], True), result
        assert result["speedup"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--einsum", "ij"], "go together"),
        (["--einsum", "ij", "--shapes"], "one shape for each operand"),
        (["--einsum", "ij", "--shapes", "2xb"], "one shape for each operand"),
        (["--einsum", "ij,j", "--shapes", "2x3", "4"], "index 'j' is 3 in operand 0"),
        (["--einsum", "ij", "--shapes", "9999999x9999999", "--device", "cpu"], "not enough memory"),
    ],
)
def test_a_bad_contraction(arguments, message):
    run = bench(*arguments)
    assert run.exit_code == 2 and message in " ".join(run.stderr.split())


def test_solvers(place, tmp_path, file):
    scipy.io.mmwrite(square := tmp_path / "square.mtx", poisson(6))
    run = bench(square, file, "--op", "solve", "--json", "--device", place.device)
    assert run.exit_code == 0 and "left out: a solve needs a square matrix" in run.stderr
    results = {result["contender"]: result for result in json.loads(run.stdout)["results"]}
    for name in ("plait solve", "plait cg, ic0", f"{'SciPy' if place.device == 'cpu' else 'CuPy'} cg, jacobi"):
        result = results[name]
        assert result["residual"] <= 1.01e-8 and result["speedup"] > 0
        assert len(result["residuals"]) == result["iterations"] + 1 and result["residuals"][0] == pytest.approx(1)


def test_the_chart_of_solvers_and_one_that_fails(tmp_path):
    pytest.importorskip("matplotlib")
    scipy.io.mmwrite(singular := tmp_path / "singular.mtx", scipy.sparse.coo_array(np.triu(np.ones((3, 3)), 1)))
    assert "not converged" in bench(singular, "--op", "solve", "--device", "cpu").stdout
    run = bench("--op", "solve", "--size", 1e-4, "--device", "cpu", "--plot", chart := tmp_path / "residuals.svg")
    assert run.exit_code == 0 and "plait bicgstab, ilu0" in run.stdout
    assert "relative residual" in chart.read_text()
