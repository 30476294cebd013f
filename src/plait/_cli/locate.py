"""`plait locate`."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from plait._cli.output import fail, json_option, show, show_json, sm_option
from plait._errors import PlaitError
from plait.toolchain import DynamicLibNotAvailableError, UnsupportedArchError

if TYPE_CHECKING:
    from plait.toolchain import Candidate


@click.command()
@click.argument("name")
@click.option("--version", help="A range, such as '>=2.3'.")
@click.option("--cuda", help="The CUDA major.")
@sm_option
@json_option
@click.option("--cmake", is_flag=True, help="Print CMake's set() lines for the best copy.")
def locate(name: str, version: str | None, cuda: str | None, sm: str | None, as_json: bool, cmake: bool) -> None:
    """List every copy of a library such as cutensor, and why one wins. Nothing is loaded."""
    from plait.toolchain._locating import Survey

    if as_json and cmake:
        fail("give --json or --cmake, not both", 2)
    try:
        survey = Survey(name, version, cuda, sm)
    except PlaitError as error:
        fail(str(error), 1 if isinstance(error, DynamicLibNotAvailableError | UnsupportedArchError) else 2)
    found = survey.candidates
    is_usable = bool(found) and not found[0].rejected

    if as_json:
        fix = None if is_usable else survey.fix()
        show_json({"ok": is_usable, "candidates": [asdict(each) for each in found], "fix": fix})
    elif not is_usable:
        fail(survey.failure(), 1)
    elif cmake:
        show("\n".join(_cmake_lines(name, found[0], survey.linker_file())))
    else:
        for index, candidate in enumerate(found):
            _show_candidate(candidate, survey.why_ranked(index))
    sys.exit(0 if is_usable else 1)


def _show_candidate(candidate: Candidate, standing: str) -> None:
    built_for = f" for CUDA {candidate.cuda_major}" if candidate.cuda_major else ""
    show(f"{candidate.path}\n  {candidate.version or 'unknown version'}{built_for}, from {candidate.source}")
    show(standing, 2)
    details = {
        "headers": candidate.include_dir,
        "links to": " ".join(candidate.links_to),
        "GPU code": " ".join(candidate.gpus),
        "loads first": "\n             ".join(candidate.dependencies),
    }
    for label, value in details.items():
        if value and not candidate.rejected:
            show(f"{label + ':':<13}{value}", 2)


def _cmake_lines(name: str, best: Candidate, linker_file: str) -> Iterator[str]:
    prefix = name.upper()
    values = {
        "LIBRARY": [linker_file],
        "INCLUDE_DIR": [best.include_dir or f"{prefix}_INCLUDE_DIR-NOTFOUND"],
        "VERSION": [str(best.version or "")],
        "CUDA_MAJOR": [str(best.cuda_major or "")],
        "DEPENDENCIES": [path.replace(";", r"\;") for path in best.dependencies] or [""],
    }
    for suffix, items in values.items():
        yield f"set({prefix}_{suffix} {' '.join(map(_quoted, items))})"


def _quoted(text: str) -> str:
    """Gives a CMake argument that is just this text, whatever it holds."""
    escaped = re.sub(r'[\\"$@]', r"\\\g<0>", text).replace("\n", r"\n").replace("\r", r"\r")
    return f'"{escaped}"'
