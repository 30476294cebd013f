"""The time of `import plait`, and of its first use, in fresh interpreters. Target: the import under 50 ms."""

import statistics
import subprocess
import sys

RUNS = 15
TARGET_MS = 50


def median_ms(statement: str) -> float:
    program = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    return 1e3 * statistics.median(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(RUNS))


if __name__ == "__main__":
    measured = median_ms("import plait")
    print(f"import plait: {measured:.1f} ms (target: under {TARGET_MS})")
    print(f"with plait.matrix, which loads NumPy and SciPy: {median_ms('import plait; plait.matrix'):.0f} ms")
    sys.exit(measured >= TARGET_MS)
