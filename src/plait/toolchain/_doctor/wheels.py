"""Faults among the installed wheels that `pip check` passes."""

import os
from collections.abc import Iterator

from plait.toolchain._catalogue import libraries
from plait.toolchain._compat import policy
from plait.toolchain._doctor.driver import new_environment
from plait.toolchain._doctor.findings import ERROR, OK, Finding
from plait.toolchain._search.inventory import Inventory
from plait.toolchain._search.packages import Package, size_of, wheels_in
from plait.toolchain._search.places import site_folders


def framework_findings(inventory: Inventory) -> Iterator[Finding]:
    frameworks = inventory.frameworks
    if not frameworks:
        return
    listed = ", ".join(f"{name} is for CUDA {major}" for name, major in frameworks.items())
    # PyTorch's is the costliest to change.
    major = frameworks.get("PyTorch") or max(frameworks.values())
    if len(set(frameworks.values())) > 1:
        yield Finding(ERROR, "cuda", f"{listed}; one process can use one CUDA major", new_environment(max(major, 12)))
    elif refusal := policy.refusal_of_cuda(major):
        yield Finding(ERROR, "cuda", f"{listed}. {refusal}", new_environment(12))
    else:
        yield Finding(OK, "cuda", listed)


def wheel_findings(inventory: Inventory, cuda: int | None) -> Iterator[Finding]:
    families = {"cupy", *(library.wheel for library in libraries().values())}
    for site in site_folders():
        by_family: dict[str, list[Package]] = {}
        for wheel in wheels_in(inventory.disk, site):
            if wheel.family in families:
                by_family.setdefault(wheel.family, []).append(wheel)
        for family, wheels in by_family.items():
            if finding := _overwritten(site, family, wheels, cuda) or _emptied(site, family, wheels):
                yield finding


def _binaries(wheel: Package) -> dict[str, int | None]:
    return {file: size for file, size in wheel.recorded_sizes().items() if ".so" in file or file.endswith(".dll")}


def _overwritten(site: str, family: str, wheels: list[Package], cuda: int | None) -> Finding | None:
    if len({wheel.name for wheel in wheels}) < 2:
        return None
    records = {wheel: _binaries(wheel) for wheel in wheels}
    shared = set.intersection(*map(set, records.values()))
    if not shared:
        return None
    intact = [
        wheel for wheel, sizes in records.items() if all(sizes[f] == size_of(os.path.join(site, f)) for f in shared)
    ]
    kept = next((wheel for wheel in wheels if wheel.cuda_major == cuda), (intact or wheels)[-1])
    owner = f"they are now {intact[0].name}'s" if len(intact) == 1 else "it cannot be told whose they are now"
    names = [wheel.name for wheel in wheels]
    return Finding(
        ERROR,
        family,
        f"{' and '.join(names)} were written over each other in {site}: they have the same files, and {owner}",
        f"pip uninstall -y {' '.join(names)} && pip install {kept.name}",
    )


def _emptied(site: str, family: str, wheels: list[Package]) -> Finding | None:
    for wheel in wheels:
        binaries = _binaries(wheel)
        # One missing file is someone slimming an image; the first is the library itself.
        if binaries and not os.path.lexists(lost := os.path.join(site, min(binaries))):
            return Finding(
                ERROR,
                family,
                f"pip lists {wheel.name} {wheel.version}, but {lost} is gone, "
                "as after uninstalling its twin for another CUDA major",
                f"pip install --force-reinstall --no-deps {wheel.name}",
            )
    return None
