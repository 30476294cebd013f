"""A sweep of examples/dmrg.py on a Heisenberg chain, on a GPU or with --cpu, against TeNPy's on all the host's cores.

The chain is swept until its bonds have their full size. Each then makes one sweep from that same state, with its own
eigensolver's defaults, and the energies must agree. Numbers among the arguments are the bond dimensions.
"""

import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
from tables import print_table, verdict

sys.path.append(str(Path(__file__).parents[1]))
from examples.dmrg import Chain

SPINS = 32
DEVICE = "cpu" if "--cpu" in sys.argv else "cuda"
BONDS = [int(each) for each in sys.argv if each.isdigit()] or [1000, 4000]
PARTS = {"lowest": "eigsh and its plan", "split": "svd", "grow": "Environments", "pair": "Joining sites"}


def now():
    if DEVICE == "cuda":
        import cupy

        cupy.cuda.Device().synchronize()
    return time.perf_counter()


def seconds_by_part(chain, bond):
    """Makes one more sweep, with a wait after each part."""
    seconds = Counter()

    def timed(name):
        def call(*arguments):
            start, result = now(), getattr(Chain, name)(chain, *arguments)
            seconds[name] += now() - start
            return result

        return call

    vars(chain).update({name: timed(name) for name in PARTS})
    chain.sweep(bond)
    for name in PARTS:
        delattr(chain, name)
    return [seconds[name] for name in PARTS]


def tenpy_sweep(sites, bond):
    """Gives the seconds, the energy and the largest bond. The sites are orthonormal from the right."""
    from tenpy import MPS, SpinChain, TwoSiteDMRGEngine
    from tenpy.linalg import np_conserved as npc

    model = SpinChain({"L": len(sites), "S": 0.5, "conserve": "Sz", "bc_MPS": "finite", "sort_charge": True})
    own = model.lat.mps_sites()

    def leg(sectors, site, direction):
        charges = [[2 * ups - site] for ups in sectors]
        return npc.LegCharge.from_qind(own[0].leg.chinfo, np.cumsum([0, *sectors.values()]), charges, direction)

    arrays = []
    for site, tensor in enumerate(sites):
        legs = [leg(tensor.sectors[0], site, 1), own[site].leg, leg(tensor.sectors[2], site + 1, -1)]
        arrays.append(npc.Array.from_ndarray(tensor.to("cpu").to_dense(), legs, labels=["vL", "p", "vR"], cutoff=0))
    weights = [np.ones(each.shape[0]) for each in sites] + [np.ones(1)]  # a sweep reads only the first
    state = MPS(own, arrays, weights, form="B", unit_cell_width=len(sites))
    truncation = {"chi_max": bond, "svd_min": None, "trunc_cut": None}
    engine = TwoSiteDMRGEngine(state, model, {"trunc_params": truncation, "combine": True})
    engine.env.get_RP(1)
    start = time.perf_counter()
    engine.sweep()
    return time.perf_counter() - start, engine.update_stats["E_total"][-1], max(state.chi)


if __name__ == "__main__":
    chain, rows, met = Chain(SPINS, DEVICE), [], []
    for bond in BONDS:
        while max(each.shape[0] for each in chain.sites) < 0.9 * bond:
            chain.sweep(bond)
        parts, sites, start = seconds_by_part(chain, bond), [*chain.sites], now()
        energy = chain.sweep(bond)
        seconds, theirs = now() - start, np.nan
        if "--alone" not in sys.argv:
            theirs, their_energy, their_bond = tenpy_sweep(sites, bond)
            assert abs(energy - their_energy) < 1e-8 and their_bond > 0.9 * bond, (energy, their_energy, their_bond)
        rows.append([f"{bond:,}", *(f"{each:.3g}" for each in (seconds, theirs, theirs / seconds, *parts))])
        print(f"Energy {energy:.12f} with {max(each.shape[0] for each in chain.sites)} states, {rows[-1]}")
        met += [verdict("Over TeNPy", theirs / seconds, 10)] if bond == 4000 else []
    print_table([f"Bond, {SPINS} spins", "Sweep, s", "TeNPy", "Gain", *PARTS.values()], rows)
    sys.exit(not all(met))
