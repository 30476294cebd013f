"""The published contractions in $PLAIT_WORKLOADS/contractions.json, as cases to time."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np

from plait._bench.contenders import Contender
from plait._bench.einsum.case import EinsumCase, EinsumResult
from plait._bench.measure import THOROUGH, Pace
from plait._bench.peers import Prepared
from plait._runtime.places import Place

NETWORKS = ("dmrg", "ctm", "hotrg", "mps_mpo", "str_", "lm_batch")


def cases(prefixes: Sequence[str], place: Place, longest: int | None = None) -> Iterator[EinsumCase]:
    """Those whose names start so, in float64. `longest` shortens the extents."""
    if not os.environ.get("PLAIT_WORKLOADS"):
        sys.exit("set PLAIT_WORKLOADS to the folder that holds contractions.json")
    listing = Path(os.environ["PLAIT_WORKLOADS"], "contractions.json").read_text(encoding="utf-8")
    for case in json.loads(listing)["cases"]:
        if case["id"].startswith(tuple(prefixes)):
            *terms, output = case["expr"].replace("->", ",").split(",")
            if case.get("order") == "F":  # the source stores the first index fastest
                terms, output = [term[::-1] for term in terms], output[::-1]
            extents = {label: min(extent, longest or extent) for label, extent in case["extents"].items()}
            shapes = [tuple(extents[label] for label in term) for term in terms]
            yield EinsumCase(f"{','.join(terms)}->{output}", shapes, np.dtype(float), place, case["id"])


def without_cutensor(name: str, contender: Contender) -> Contender:
    def prepare(case: EinsumCase, cleanup: ExitStack) -> Prepared:
        with mock.patch("plait._backends.cutensor.open_library", return_value="it is left out"):
            return contender.prepare(case, cleanup)

    return Contender(name, prepare, is_plait=True)


def timed(case: EinsumCase, contenders: Sequence[Contender], pace: Pace = THOROUGH) -> dict[str, EinsumResult]:
    """A peer may fail. plait may not, and nobody may be wrong."""
    print(case.name, file=sys.stderr, flush=True)
    results = case.measure(contenders, pace)
    if wrong := [each for each in results if each.correct is False or (each.is_plait and not each.correct)]:
        sys.exit(f"{case.name}: failed or wrong: {[(each.contender, each.detail, each.error) for each in wrong]}")
    return {result.contender: result for result in results}


def microseconds(result: EinsumResult) -> str:
    return f"{result.seconds * 1e6:.{int(result.seconds < 1e-4)}f}" if result.seconds else "-"
