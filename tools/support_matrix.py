"""Prints the support matrix of docs/installing.md, from plait's policy and release data."""

from plait.toolchain._compat import policy
from plait.toolchain._compat.facts import TITLES
from plait.toolchain._versions import shown

# Each profile's GPUs, CUDA major and oldest architecture.
PROFILES = {
    "Baseline": ("Turing (SM 7.5) or newer", 12, 75),
    "CUDA 13": ("Turing or newer", 13, 75),
    "Legacy": ("Volta (SM 7.0)", 12, 70),
}
COLUMNS = ["cuda", "cusparse", "cutensor", "cutensornet", "cuquantum"]


def table() -> str:
    rows = [["Profile", "GPU", "Driver", *(TITLES[name] for name in COLUMNS)], ["---"] * (3 + len(COLUMNS))]
    for profile, (gpus, cuda, architecture) in PROFILES.items():
        ranges = (f"`{shown(policy.supported(name, cuda, architecture).allowed[name])}`" for name in COLUMNS)
        rows.append([profile, gpus, f"`>={policy.first_driver(cuda)}`", *ranges])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    print(table(), end="")
