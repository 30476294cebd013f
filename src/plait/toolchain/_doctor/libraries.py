"""Each library that plait or its neighbours use: which copy wins, whether it loads, and what is in its way."""

import os
import shlex
from collections.abc import Iterator
from typing import Any

from plait._errors import PlaitError
from plait.toolchain import _host as host
from plait.toolchain._advice import fix, mend
from plait.toolchain._catalogue import Library, libraries
from plait.toolchain._compat import policy
from plait.toolchain._doctor.child import ChildError, run_in_child
from plait.toolchain._doctor.findings import ERROR, INFO, OK, WARNING, Finding
from plait.toolchain._loading import load_nvidia_dynamic_lib
from plait.toolchain._search import checks, places
from plait.toolchain._search.checks import Cause
from plait.toolchain._search.choice import Chooser, Request, Verdict
from plait.toolchain._search.copies import Copy
from plait.toolchain._search.inventory import Inventory

# Those that need the most come last.
_NAMES = "cudart nvrtc nvJitLink cublasLt cublas cusparse cusolver custatevec cutensor cutensorMg cutensornet"
_UNDER_POLICY = ("nvrtc", "cusparse", "cutensor", "cutensorMg", "cutensornet")
_PART_OF_THE_ENVIRONMENT = (places.WHEEL, places.CONDA, places.OVERRIDE)


def _examined() -> list[Library]:
    return [libraries()[name] for name in _NAMES.split() if libraries()[name].is_available]


def installed_cuda(inventory: Inventory) -> int | None:
    """The environment's CUDA major: that of its frameworks, or else of the libraries that would load."""
    if inventory.frameworks:
        return inventory.frameworks.get("cuda-bindings") or next(iter(inventory.frameworks.values()))
    chooser = Chooser(inventory, Request())
    usable = [verdict.copy for library in reversed(_examined()) if (verdict := chooser.best(library))]
    own = (copy for copy in usable if copy.source in _PART_OF_THE_ENVIRONMENT or copy.library.kind == "separate")
    return next((copy.cuda_major for copy in own if copy.cuda_major), None)


def library_findings(inventory: Inventory, cuda: int | None, architectures: list[int]) -> Iterator[Finding]:
    # Libraries are chosen for the newest GPU. plait's floors hold for the version; the GPU is judged by itself.
    requests = {library.name: _request(library, cuda, max(architectures, default=None)) for library in _examined()}
    verdicts = {name: list(Chooser(inventory, each).verdicts(libraries()[name])) for name, each in requests.items()}
    best = {name: next((each for each in found if not each.rejection), None) for name, found in verdicts.items()}
    # A toolkit that only happens to be on this machine sets no major for the others.
    majors = {verdict.copy.cuda_major for verdict in best.values() if verdict} - {None}
    loads = {name: requests[name] for name, verdict in best.items() if verdict}
    outcomes: dict[str, Any] = {}
    for major in majors if len(majors) > 1 else [None]:
        batch = {n: r for n, r in loads.items() if major is None or _major(best[n]) in (major, None)}
        outcomes |= _load_in_child(batch)

    unusable_wheels: set[str] = set()
    for name, request in requests.items():
        library, verdict = libraries()[name], best[name]
        if not verdict:
            if library.wheel not in unusable_wheels:  # its other libraries would only repeat it
                yield _unusable(library, request, verdicts[name], inventory)
            unusable_wheels.add(library.wheel)
        elif "error" in outcomes[name]:
            advice = f"pip install --force-reinstall --no-deps {library.wheel_for(_major(verdict) or 13)}"
            yield Finding(
                ERROR, name, outcomes[name]["error"].rpartition("\nTry: ")[0] or outcomes[name]["error"], advice
            )
        else:
            yield Finding(OK, name, outcomes[name]["loaded"])
            yield from _passed_over(verdicts[name], verdict, request)
            yield from _stale_providers(verdict, inventory)
            for architecture in architectures[:-1]:
                if rejection := checks.wrong_gpu(verdict.copy, architecture):
                    advice = fix(rejection, request._replace(architecture=architecture))
                    yield Finding(WARNING, name, f"{verdict.copy}: {rejection.text}", advice)


def _major(verdict: Verdict | None) -> int | None:
    return verdict.cuda_major if verdict else None


def _request(library: Library, cuda: int | None, architecture: int | None) -> Request:
    is_limited = cuda and not policy.refusal_of_cuda(cuda) and library.name in _UNDER_POLICY
    return Request(policy.versions_for(library.name, cuda, None) if cuda and is_limited else None, cuda, architecture)


def _load_in_child(requests: dict[str, Request]) -> dict[str, dict[str, str]]:
    listed = {
        name: [each.version and str(each.version), each.cuda, each.architecture] for name, each in requests.items()
    }
    try:
        return run_in_child(_load_each, listed, seconds=60) if listed else {}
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


def _unusable(library: Library, request: Request, verdicts: list[Verdict], inventory: Inventory) -> Finding:
    advice = mend(library, request, verdicts, inventory)
    if not verdicts:
        return Finding(INFO, library.name, "not installed", advice)
    lines = (f"{each.copy}: {each.rejection.text}" for each in verdicts if each.rejection)
    # A machine's own toolkit may well be for another CUDA than this environment.
    is_bystander = library.kind == "toolkit" and all(
        each.copy.source not in _PART_OF_THE_ENVIRONMENT and each.rejection.cause in (Cause.CUDA, Cause.VERSION)
        for each in verdicts
        if each.rejection
    )
    return Finding(INFO if is_bystander else ERROR, library.name, "\n".join(["no copy is usable:", *lines]), advice)


def _passed_over(verdicts: list[Verdict], best: Verdict, request: Request) -> Iterator[Finding]:
    """Broken copies ahead of the one that plait takes. Programs that take the first will take them."""
    for copy, rejection, _ in verdicts[: verdicts.index(best)]:
        if rejection and rejection.cause not in (Cause.SHADOWED, Cause.CUDA):
            message = f"plait passes over {copy}, which other programs may take: {rejection.text}"
            yield Finding(WARNING, copy.library.name, message, fix(rejection, request))


def _stale_providers(verdict: Verdict, inventory: Inventory) -> Iterator[Finding]:
    """What the loader would give this copy when PyTorch or JAX loads it, with no preloading by plait."""
    user, variable = verdict.copy, places.loader_variable()
    for library, file in user.needs if host.SYSTEM == "linux" else ():
        tried = inventory.left_to_loader(user, file) if file else ()
        path, source = next((each for each in tried if os.path.exists(each[0])), ("", ""))
        if source != variable:
            continue
        winner = Copy(inventory.disk, library, path, source)
        if (fault := winner.damage or checks.mismatch(user, winner)) and not winner.is_foreign:
            stale = os.path.dirname(path)
            kept = [entry for entry in os.environ[variable].split(":") if entry and os.path.abspath(entry) != stale]
            yield Finding(
                ERROR,
                library.name,
                f"a stale {library.title} wins on {variable}, and {user.label} cannot use it. plait loads the right "
                f"one first, but PyTorch and JAX may not.\n{path}: {fault}",
                f"export {variable}={shlex.quote(':'.join(kept))}" if kept else f"unset {variable}",
            )
