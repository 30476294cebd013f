"""SpMM alone on the large matrices, against bare cuSPARSE: one table and the verdicts. Needs a GPU of 80 GB.

It runs sparse_large.py in short batches, and passes on its options, such as `--parts spmm` or `--matrices mesh`.
The exit status is 1 if one of large_targets.py's targets is missed.
"""

import sys
import tempfile
from pathlib import Path

import sparse_large
from large_records import ALL_SPMM, Run
from large_targets import verdicts
from sparse_large_report import against, print_absences, print_by_matrix


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "run.json")
        sparse_large.main([str(file), "--brief", "--parts", "spmm", "widths", "types", *sys.argv[1:]])
        run = Run.load(file)
    columns = [against(run, work, f"{work.columns} x {work.dtype}") for work in ALL_SPMM if run.of(work)]
    print_by_matrix(f"A plan's speed-up on {run.hardware} over cuSPARSE {run.cusparse} (its us)", columns)
    print_absences(run)
    measured = [verdict for verdict in verdicts(run) if verdict.text != "not measured"]
    for verdict in measured:
        print(f"{verdict.target}: {verdict.text}")
    return int(any(verdict.is_missed for verdict in measured))


if __name__ == "__main__":
    sys.exit(main())
