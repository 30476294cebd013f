"""Finds faults among the installed packages that `pip check` misses."""

import os
from collections.abc import Iterator

from plait.toolchain._advice import new_environment, reinstall
from plait.toolchain._catalogue import OLDEST_CUDA_MAJOR, Library, libraries
from plait.toolchain._compat import policy
from plait.toolchain._doctor.findings import ERROR, OK, Finding
from plait.toolchain._search.inventory import Inventory
from plait.toolchain._search.packages import Package, size_of, wheels_in
from plait.toolchain._search.places import site_folders


def cuda_findings(inventory: Inventory, cuda: int | None) -> Iterator[Finding]:
    frameworks = inventory.frameworks
    listed = ", ".join(f"{name} is for CUDA {major}" for name, major in frameworks.items())
    if len(set(frameworks.values())) > 1:
        # PyTorch is the costliest to change.
        kept = max(frameworks.get("PyTorch") or max(frameworks.values()), OLDEST_CUDA_MAJOR)
        yield Finding(ERROR, "cuda", f"{listed}; one process can use one CUDA major", new_environment(kept))
    elif cuda:
        message = listed or f"the installed libraries are for CUDA {cuda}"
        if refusal := policy.refusal_of_cuda(cuda):
            yield Finding(ERROR, "cuda", f"{message}. {refusal}", new_environment(OLDEST_CUDA_MAJOR))
        else:
            yield Finding(OK, "cuda", message)


def wheel_findings(inventory: Inventory, cuda: int | None) -> Iterator[Finding]:
    main_libraries: dict[str, Library | None] = {library.wheel: library for library in reversed(libraries().values())}
    main_libraries["cupy"] = None
    for site in site_folders():
        by_family: dict[str, list[Package]] = {}
        for wheel in wheels_in(inventory.disk, site):
            if wheel.family in main_libraries:
                by_family.setdefault(wheel.family, []).append(wheel)
        for family, wheels in by_family.items():
            library = main_libraries[family]
            if finding := _overwritten(site, wheels, library, cuda) or (library and _emptied(site, wheels, library)):
                yield finding


def _overwritten(site: str, wheels: list[Package], library: Library | None, cuda: int | None) -> Finding | None:
    names = list(dict.fromkeys(wheel.name for wheel in wheels))
    if len(names) < 2:
        return None
    records = {wheel: wheel.recorded_sizes() for wheel in wheels}
    shared = [file for file in set.intersection(*map(set, records.values())) if ".so" in file or file.endswith(".dll")]
    has_one_folder = not library or (library.kind == "separate" and len(library.folders) == 1)
    if not shared and (all(records.values()) or not has_one_folder):
        return None
    sizes = {file: size_of(os.path.join(site, file)) for file in shared}
    intact = [wheel for wheel, recorded in records.items() if sizes.items() <= recorded.items()]
    kept = next((wheel for wheel in wheels if wheel.cuda_major == cuda), (intact or wheels)[-1])
    owner = f"they are now {intact[0].name}'s" if len(intact) == 1 else "it cannot be told whose they are now"
    message = f"{' and '.join(names)} were written over each other in {site}: they have the same files, and {owner}"
    return Finding(ERROR, kept.family, message, f"pip uninstall -y {' '.join(names)} && pip install {kept.pin}")


def _emptied(site: str, wheels: list[Package], library: Library) -> Finding | None:
    """Reports a wheel whose main library is gone. Only that counts: people delete the others to slim an image."""
    for wheel in wheels:
        for file in wheel.recorded_sizes():
            path = os.path.join(site, file)
            if library.files_among([os.path.basename(file)]) and not os.path.lexists(path):
                cause = "as after uninstalling its twin for another CUDA major"
                message = f"pip lists {wheel.name} {wheel.version}, but {path} is gone, {cause}"
                return Finding(ERROR, wheel.family, message, reinstall(wheel))
    return None
