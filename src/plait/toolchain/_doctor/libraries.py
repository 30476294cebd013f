"""Each library that plait or its neighbours use: which copy wins, whether it loads, and what is in its way."""

import os
from collections.abc import Iterator
from typing import Any

from plait._errors import PlaitError
from plait.toolchain import _host as host
from plait.toolchain._advice import Adviser, drop_from_loader_path
from plait.toolchain._catalogue import OLDEST_CUDA_MAJOR, Library, libraries
from plait.toolchain._compat import policy
from plait.toolchain._doctor.child import ChildError, run_in_child
from plait.toolchain._doctor.findings import ERROR, INFO, OK, WARNING, Finding
from plait.toolchain._loading import load_nvidia_dynamic_lib
from plait.toolchain._search import checks, places
from plait.toolchain._search.checks import Cause, Rejection
from plait.toolchain._search.choice import Chooser, Request, Verdict
from plait.toolchain._search.copies import Copy
from plait.toolchain._search.inventory import Inventory

# Those that need the most come last.
_NAMES = "cudart nvrtc nvJitLink cublasLt cublas cusparse cusolver cudss custatevec cutensor cutensorMg cutensornet"
_UNDER_POLICY = ("nvrtc", "cusparse", "cudss", "cutensor", "cutensorMg", "cutensornet")
_PART_OF_THE_ENVIRONMENT = (places.WHEEL, places.CONDA, places.OVERRIDE)


def _examined() -> list[Library]:
    return [libraries()[name] for name in _NAMES.split() if libraries()[name].is_available]


def _is_wanted(copy: Copy) -> bool:
    """Says whether someone installed the copy on purpose. A machine's own toolkit may well be for another CUDA."""
    return copy.source in _PART_OF_THE_ENVIRONMENT or copy.library.kind == "separate"


def installed_cuda(inventory: Inventory) -> int | None:
    """Gives the CUDA major of the environment's packages, or else of the libraries that would load."""
    if inventory.environment_cuda:
        return inventory.environment_cuda
    chooser = Chooser(inventory, Request())
    usable = (verdict.copy for library in reversed(_examined()) if (verdict := chooser.best(library)))
    return next((copy.cuda_major for copy in usable if _is_wanted(copy) and copy.cuda_major), None)


def library_findings(inventory: Inventory, cuda: int | None, architectures: list[int]) -> Iterator[Finding]:
    requests = {library.name: _request(library, cuda, architectures) for library in _examined()}
    verdicts = {name: list(Chooser(inventory, each).verdicts(libraries()[name])) for name, each in requests.items()}
    best = {name: usable[0] for name, found in verdicts.items() if (usable := [v for v in found if not v.rejection])}
    outcomes: dict[str, dict[str, str]] = {}
    for major in {verdict.cuda_major or cuda for verdict in best.values()}:  # a process can load only one
        outcomes |= _load_in_child({n: requests[n] for n, each in best.items() if (each.cuda_major or cuda) == major})

    adviser = Adviser(inventory, Request(None, cuda, max(architectures, default=None)))
    told: set[tuple[str, str]] = set()
    for library in _examined():
        name = library.name
        if name not in best:
            finding = _unusable(library, verdicts[name], adviser)
            if (library.wheel, finding.severity) not in told:  # a wheel's other libraries would only repeat it
                yield finding
            told.add((library.wheel, finding.severity))
        elif failure := outcomes[name].get("error"):
            copy = best[name].copy
            message = failure.rpartition("\nTry: ")[0] or f"{copy}: {failure}"
            yield Finding(ERROR, name, message, adviser.fix(Rejection(Cause.DAMAGED, failure, copy)))
        else:
            yield Finding(OK, name, outcomes[name]["loaded"])
            yield from _passed_over(verdicts[name], best[name], adviser)
            yield from _shortcomings(best[name].copy, architectures[:-1], inventory)
            yield from _stale_providers(best[name].copy, inventory)


def _request(library: Library, cuda: int | None, architectures: list[int]) -> Request:
    """Gives the request by which a library is chosen, which is for the newest GPU."""
    architecture = max(architectures, default=None)
    if not cuda:
        return Request(architecture=architecture)
    if architecture and library.kind == "toolkit" and policy.refusal_of_gpu(cuda, architecture):
        architecture = None  # that is one finding, and not one for each part of the toolkit
    is_limited = cuda >= OLDEST_CUDA_MAJOR and library.name in _UNDER_POLICY
    return Request(policy.versions_for(library.name, cuda, None) if is_limited else None, cuda, architecture)


def _load_in_child(requests: dict[str, Request]) -> dict[str, dict[str, str]]:
    listed = {name: [str(each.version or "") or None, each.cuda, each.architecture] for name, each in requests.items()}
    try:
        return run_in_child(_load_each, listed, seconds=60)
    except ChildError as error:
        if len(requests) == 1:
            return {name: {"error": f"loading it {error}"} for name in requests}
    return {name: _load_in_child({name: request})[name] for name, request in requests.items()}  # to tell which


def _load_each(requests: dict[str, list[Any]]) -> dict[str, dict[str, str]]:
    outcomes = {}
    for name, (version, cuda, architecture) in reversed(requests.items()):
        try:
            loaded = load_nvidia_dynamic_lib(name, version=version, cuda=cuda, sm=architecture)
        except PlaitError as error:
            outcomes[name] = {"error": str(error)}
        else:
            built_for = f" for CUDA {loaded.cuda_major}" if loaded.cuda_major else ""
            outcomes[name] = {"loaded": f"{loaded.version or 'unknown version'}{built_for}: {loaded.abs_path}"}
    return outcomes


def _unusable(library: Library, verdicts: list[Verdict], adviser: Adviser) -> Finding:
    advice = adviser.mend(library, verdicts)
    rejected = {each.copy: each.rejection for each in verdicts if each.rejection}
    if not rejected:
        return Finding(INFO, library.name, "not installed", advice)
    is_other_toolkit = all(
        not _is_wanted(copy) and rejection.cause in (Cause.CUDA, Cause.VERSION, Cause.GPU)
        for copy, rejection in rejected.items()
    )
    lines = ["no copy is usable:", *(f"{copy}: {rejection.text}" for copy, rejection in rejected.items())]
    return Finding(INFO if is_other_toolkit else ERROR, library.name, "\n".join(lines), advice)


def _passed_over(verdicts: list[Verdict], best: Verdict, adviser: Adviser) -> Iterator[Finding]:
    """Reports broken copies ahead of the one that plait takes. Programs that take the first will take them."""
    for copy, rejection, _ in verdicts[: verdicts.index(best)]:
        if rejection and rejection.cause not in (Cause.SHADOWED, Cause.CUDA):
            message = f"plait passes over {copy}, which other programs may take: {rejection.text}"
            yield Finding(WARNING, copy.library.name, message, adviser.fix(rejection))


def _shortcomings(copy: Copy, older_gpus: list[int], inventory: Inventory) -> Iterator[Finding]:
    if copy.library.companion and not copy.companions:
        rejection = Rejection(Cause.DAMAGED, f"{copy.library.companion}, which it opens later, is not beside it", copy)
        advice = Adviser(inventory, Request()).fix(rejection)
        yield Finding(WARNING, copy.library.name, f"{copy}: {rejection.text}", advice)
    for architecture in older_gpus if copy.library.kind == "separate" else ():
        if dropped := checks.wrong_gpu(copy, architecture):
            advice = Adviser(inventory, Request(architecture=architecture)).fix(dropped)
            yield Finding(WARNING, copy.library.name, f"{copy}: {dropped.text}", advice)


def _stale_providers(user: Copy, inventory: Inventory) -> Iterator[Finding]:
    """Reports a bad library that the loader would give this copy if PyTorch or JAX loaded it before plait did."""
    for library, file in user.needs if host.SYSTEM == "linux" else ():
        tried = inventory.left_to_loader(user, file) if file else ()
        present = (Copy(inventory.disk, library, path, source) for path, source in tried if os.path.exists(path))
        winner = next((copy for copy in present if not copy.is_foreign), None)
        if not winner or winner.source != places.loader_variable():
            continue
        if fault := winner.damage or checks.mismatch(user, winner):
            message = (
                f"a stale {library.title} wins on {winner.source}, and {user.label} cannot use it. plait loads the "
                f"right one first, but PyTorch and JAX may not.\n{winner.path}: {fault}"
            )
            yield Finding(ERROR, library.name, message, drop_from_loader_path(os.path.dirname(winner.path)))
