"""The snippets and links of the README and of every page under docs/."""

import ast
import os
import re
import shlex
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest
from click.testing import CliRunner

from plait import toolchain
from plait._cli.main import app
from tests.distributed.launching import require_launcher
from tests.helpers import run_python

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)

# What a snippet's code shows it to need. A page's later snippets go on from its earlier ones.
NEEDS_A_GPU = re.compile(r"\bcupyx?\b|'cuda(:\d+)?'|backend='(native|cu\w+)'")
NEEDS_A_PACKAGE = {"torch": r"\btorch\b", "jax": r"\bjax\b", "numba": "'threads'"}
NEEDS_CUTENSOR = re.compile(r"(load_nvidia_dynamic_lib\(|backend=)'cutensor")


def blocks(page, language):
    """Each block's first line and its text."""
    text = (ROOT / page).read_text()
    return [
        (text.count("\n", 0, block.start(3)) + 1, re.sub(f"(?m)^{block[1]}", "", block[3]))
        for block in FENCE.finditer(text)
        if block[2] == language
    ]


def prose(path):
    return FENCE.sub("", path.read_text())


def without_comments(snippet):
    return ast.unparse(ast.parse(snippet))


def programs():
    """For each page, its snippets that need no GPU, and all of them if some do."""
    for page in PAGES:
        snippets = blocks(page, "python")
        on_cpu = [(line, text) for line, text in snippets if not NEEDS_A_GPU.search(without_comments(text))]
        if on_cpu:
            yield pytest.param(
                page, on_cpu, id=page, marks=[pytest.mark.slow] * any("torch" in text for _, text in on_cpu)
            )
        if on_cpu != snippets:
            yield pytest.param(page, snippets, id=f"{page}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "snippets"), list(programs()))
def test_the_python_snippets_run(page, snippets, tmp_path, monkeypatch):
    code = "\n".join(without_comments(text) for _, text in snippets)
    for package, sign in NEEDS_A_PACKAGE.items():
        if re.search(sign, code) and not find_spec(package):
            pytest.skip(f"needs {package}")
    if re.search("mpi4py|distributed", code):
        require_launcher()
    if NEEDS_CUTENSOR.search(code) and all(copy.rejected for copy in toolchain.locate("cutensor")):
        (pytest.fail if os.environ.get("PLAIT_REQUIRE_WHEELS") else pytest.skip)("needs a tensor extra")
    lines = []
    for first, text in snippets:  # so that a traceback has the page's line numbers
        lines += [""] * (first - 1 - len(lines)) + text.splitlines()
    monkeypatch.chdir(tmp_path)
    script = f"{Path(page).stem}_page.py"  # it must not hide a package
    Path(script).write_text("\n".join(lines))
    # Collecting garbage at every turn, and at exit, would take a third of the time.
    run_python(f"import gc, runpy; gc.set_threshold(50_000); runpy.run_path({script!r}, None, '__main__'); gc.freeze()")


def plait_commands():
    lines = (line for page in PAGES for _, text in blocks(page, "sh") for line in text.splitlines())
    return sorted({tuple(shlex.split(line, comments=True)) for line in lines if line.startswith("plait ")})


@pytest.mark.parametrize("words", plait_commands(), ids=" ".join)
def test_the_plait_commands_run(words, tmp_path, monkeypatch):
    if "--plot" in words:
        pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    Path("my_matrix.mtx").write_text("%%MatrixMarket matrix coordinate real general\n2 2 2\n1 1 3\n2 2 4\n")
    done = CliRunner().invoke(app, words[1:], catch_exceptions=False)
    assert done.exit_code in ((0, 1) if words[1] in ("doctor", "locate") else (0,)), done.output  # they judge a machine


def test_the_other_commands_name_what_exists():
    targets = re.findall(r"(?m)^(\w+):", (ROOT / "Makefile").read_text())
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for page in PAGES:
        text = (ROOT / page).read_text()
        assert set(re.findall(r"(?m)(?:^|`)make (\w+)(?=`| [A-Z]| +#|$)", text)) <= set(targets), page
        assert {name for names in re.findall(r"\.\[([\w,-]+)\]", text) for name in names.split(",")} <= set(extras), (
            page
        )
        for script in re.findall(r"\b(?:benchmarks|examples|tests|tools)/[\w/]+\.(?:py|sh)", text):
            assert (ROOT / script).is_file(), page


@pytest.mark.parametrize(
    "session", [text for page in PAGES for _, text in blocks(page, "console")], ids=lambda t: t[:60]
)
def test_a_session_shows_what_is_printed(session, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("requirements.txt").write_text("nvidia-cusparse-cu12>=12.3\nnvidia-nvjitlink-cu12>=12.4")
    command, _, printed = session.removeprefix("$ plait ").partition("\n")
    assert CliRunner().invoke(app, shlex.split(command)).stdout == printed


def anchors(path):
    """As GitHub makes them of headings."""
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall("(?m)^#+ (.*)", prose(path))
    }


def links(page):
    """Each as a file and an anchor."""
    path = ROOT / page
    for target in re.findall(r"\]\(([^)]*)\)", re.sub("`[^`\n]*`", "", prose(path))):
        file, _, anchor = target.partition("#")
        if "://" not in file:
            yield (path.parent / file).resolve() if file else path, anchor


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_somewhere(page):
    assert not [(file, at) for file, at in links(page) if not file.exists() or (at and at not in anchors(file))]


def test_the_readme_lists_every_page():
    assert {(ROOT / page).resolve() for page in PAGES[1:]} <= {file for file, _ in links("README.md")}
