"""`plait compat`."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from plait._cli.output import fail, json_option, show, show_json, sm_option
from plait._errors import PlaitError

if TYPE_CHECKING:
    from plait.toolchain import Resolution
    from plait.toolchain._compat.audit import Audit


@click.command()
@click.argument("requirements", metavar="[REQUIREMENT]...", nargs=-1)
@sm_option
@click.option("--driver", help="The driver's release, such as 550.54.14.")
@click.option("--cuda", help="The toolkit, such as 12 or 12.4.")
@click.option("--gcc", help="The host compiler's version.")
@click.option(
    "--check", metavar="FILE", type=Path, help="Audit a pyproject.toml, pixi.toml, requirements.txt or environment.yml."
)
@click.option("--strict", is_flag=True, help="Fail on versions that plait does not know.")
@json_option
def compat(
    requirements: tuple[str, ...], check: Path | None, strict: bool, as_json: bool, **machine: str | None
) -> None:
    """Say which versions of CUDA and NVIDIA's libraries work together.

    A REQUIREMENT is like 'cutensornet>=2.4'; without any, it answers for every library. It does not look at this
    machine: `plait doctor` does.
    """
    from plait.toolchain import resolve

    if check and requirements:
        fail("give requirements or --check FILE, not both", 2)
    try:
        if check:
            from plait.toolchain._compat.audit import audit_file

            is_fine = _report_audits(check, audit_file(check, **machine), strict, as_json)
        else:
            is_fine = _report(resolve(requirements, **machine), strict, as_json)
    except PlaitError as error:
        fail(str(error), 2)
    sys.exit(0 if is_fine else 1)


def _passes(found: Resolution, strict: bool) -> bool:
    return found.ok and not (strict and found.unknown)


def _as_json(found: Resolution, strict: bool) -> dict[str, Any]:
    from plait.toolchain._versions import shown

    allowed = {name: shown(versions) for name, versions in found.allowed.items()}
    return vars(found) | {"ok": _passes(found, strict), "allowed": allowed}


def _report(found: Resolution, strict: bool, as_json: bool) -> bool:
    report = _as_json(found, strict)
    if as_json:
        show_json(report)
    elif found.ok:
        rows = [("", "newest", "allowed")]
        rows += ((name, str(found.best.get(name, "unknown")), allowed) for name, allowed in report["allowed"].items())
        width = max(13, *(len(name) + 2 for name in found.allowed))
        show("\n".join(f"{name:<{width}}{best:<12}{allowed}".rstrip() for name, best, allowed in rows))
        show("\n".join(["", *filter(None, [found.pip, found.conda, *found.notes])]))
    else:
        show("Nothing fits. These conflict:")
        _show_list(found.reasons)
    return report["ok"]


def _report_audits(path: Path, audits: Mapping[str, Audit], strict: bool, as_json: bool) -> bool:
    from plait.toolchain._compat.audit import Audit

    worst = min(audits.values(), key=lambda each: (each.ok, not each.unknown), default=Audit(True))
    if as_json:
        show_json(_as_json(worst, strict) | {"groups": {name: _as_json(each, strict) for name, each in audits.items()}})
    elif not audits:
        show(f"{path} declares none of NVIDIA's packages that plait knows.")
    else:
        for name, each in audits.items():
            _show_audit(name, each)
    return _passes(worst, strict)


def _show_audit(name: str, audit: Audit) -> None:
    if audit.ok:
        show(f"{name}: no known problem")
    elif audit.example:
        example = ", ".join(f"{component} {version}" for component, version in audit.example.items())
        show(f"{name}: it allows a set that cannot work, such as {example}")
    else:
        show(f"{name}: it cannot work")
    _show_list([*audit.reasons, *audit.notes])
    if audit.tighter:
        show("Tighter ranges:", 2)
        show("\n".join(audit.tighter), 4)


def _show_list(items: list[str]) -> None:
    for item in items:
        show(f"- {item}", 2)
