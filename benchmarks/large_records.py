"""What sparse_large.py measures and sparse_large_report.py reads: one JSON file for each version of cuSPARSE."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from costs import Costs

from plait._bench.measure import Result

TUNED, UNTUNED, TRANSPOSED, UNPLANNED = "plan", "tune=False", "transposed plan", "no plan"


class Work(NamedTuple):
    part: str
    dtype: str
    columns: int | None = None
    scale: float = 1.0  # of the matrix, relative to the run's size

    @property
    def title(self) -> str:
        operation = "SpMV" if not self.columns else "SDDMM" if self.part == "sddmm" else "SpMM"
        remarks = [f"{self.columns} columns"] * bool(self.columns) + ["real matrices"] * (self.part == "real")
        return ", ".join([f"{operation} {self.dtype}", *remarks, *["a tenth of the size"] * (self.scale != 1)])


SPMV64, SPMV32, REAL = Work("spmv64", "float64"), Work("spmv32", "float32"), Work("real", "float64")
SPMM = [Work("spmm", "float32", columns) for columns in (8, 32, 128)]
ODD_WIDTHS = [Work("widths", "float32", columns) for columns in (5, 47, 100)]
OTHER_TYPES = [Work("types", dtype, 32) for dtype in ("float64", "complex64", "float16")]
ALL_SPMM = SPMM + ODD_WIDTHS + OTHER_TYPES
SDDMM = [Work("sddmm", "float32", columns) for columns in (32, 128)]
TENTH_OF = {work: Work("costs", work.dtype, scale=0.1) for work in (SPMV64, SPMV32)}


@dataclass
class Record:
    work: Work
    matrix: str
    matrix_bytes: int = 0
    results: dict[str, Result] = field(default_factory=dict)  # by contender
    costs: dict[str, Costs] = field(default_factory=dict)  # of TUNED and UNTUNED
    failure: str = ""  # of the case itself, or of measuring the costs
    wall_seconds: float = 0.0

    @property
    def nnz(self) -> int:
        return next(iter(self.results.values())).nnz

    def seconds(self, contender: str) -> float | None:
        """None unless it ran and was right."""
        result = self.results.get(contender)
        return result.seconds if result and result.correct else None

    def speedup(self, contender: str = TUNED) -> float | None:
        result = self.results.get(contender)
        return result.speedup if result else None

    @property
    def absences(self) -> list[str]:
        """Of contenders that declined, or that are not plait's and failed."""
        return [f"{name} did not run: {each.detail}" for name, each in self.results.items() if each.correct is None]

    @property
    def problems(self) -> list[str]:
        found = [self.failure] * bool(self.failure)
        for name, result in self.results.items():
            if result.correct is False and result.seconds:
                found.append(f"{name} is wrong, with an error of {result.error or math.inf:.1e}")
            elif result.correct is False:
                found.append(f"{name} fails: {result.detail}")
        stale = [name for name, costs in self.costs.items() if not costs.follows_new_values]
        return found + [f"{name} is wrong after set_values" for name in stale]


@dataclass
class Run:
    hardware: str
    cusparse: str
    size: float
    records: list[Record] = field(default_factory=list)

    def of(self, *works: Work) -> list[Record]:
        return [record for record in self.records if record.work in works]

    def find(self, work: Work, matrix: str) -> Record | None:
        return next((record for record in self.of(work) if record.matrix == matrix), None)

    def save(self, path: Path) -> None:
        unfinished = path.with_name(f"{path.name}.part")  # so that a run that is cut off leaves a whole file
        unfinished.write_text(json.dumps(asdict(self)))
        unfinished.replace(path)

    @staticmethod
    def load(path: Path) -> Run:
        stored = json.loads(path.read_text())
        for record in stored["records"]:
            record["work"] = Work(*record["work"])
            record["results"] = {name: Result(**each) for name, each in record["results"].items()}
            record["costs"] = {name: Costs(**each) for name, each in record["costs"].items()}
        return Run(**{**stored, "records": [Record(**record) for record in stored["records"]]})
