"""`plait.svd` and `plait.qr` on a GPU, against loops of PyTorch's over the sectors. Name parts to run only those.

It needs $PLAIT_WORKLOADS. Each time is the median of whole calls after one that warms up. plait's includes gathering
the blocks, truncating and building the factors; a peer gets its matrices ready, and only factorises them. An error is
the worst of the residual and both factors' orthogonality, in Frobenius' norm and in roundings. A driver is of equal
accuracy if its error is at most 3 times plait's.
"""

import os
import sys
from functools import partial
from itertools import product

import numpy as np
import torch
from solvers import timed, xp
from tables import print_table, verdict

import plait

sys.path.insert(0, os.environ["PLAIT_WORKLOADS"])
from block_structures import CASES, CHAIN, ENVIRONMENT, SPIN, bond, contraction

SPLIT, DECADES, DRIVERS, MOST_ERROR = "astb->ask,ktb", 18, (None, "gesvd", "gesvda"), 150


def heisenberg(size, width):
    return contraction(*ENVIRONMENT, abc=bond(size, width), st=SPIN, x=CHAIN)


def random_matrix(shape, dtype, is_steep):
    normal = partial(torch.randn, dtype=dtype, device="cuda")
    if not is_steep:
        return normal(shape)
    u, v = (torch.linalg.qr(normal(side, min(shape)))[0] for side in shape)
    return (u * min(shape) * torch.logspace(0, -DECADES, min(shape), dtype=torch.float64, device="cuda")) @ v.T


def two_sites(case, dtype=torch.float64, is_steep=False):
    """Gives the tensor astb, and each sector's rows, columns and matrix. Every block of a sector is present."""
    torch.manual_seed(0)
    sizes, columns_of, rows_of = [case.sectors[index].tolist() for index in "astb"], {}, {}
    for a, s, t, b in case.blocks[1].tolist():
        columns_of.setdefault((a, s), []).append((t, b))
    for row, columns in columns_of.items():
        rows_of.setdefault(tuple(columns), []).append(row)
    blocks, sectors = {}, []
    for columns, rows in rows_of.items():
        heights, widths = [sizes[0][a] for a, _ in rows], [sizes[3][b] for _, b in columns]
        sectors.append((rows, columns, matrix := random_matrix((sum(heights), sum(widths)), dtype, is_steep)))
        for row, strip in zip(rows, matrix.split(heights), strict=True):
            for column, block in zip(columns, strip.split(widths, 1), strict=True):
                blocks[*row, *column] = block[:, None, None]
    return plait.BlockTensor.from_blocks(blocks), sectors


def error_of(matrices, products, isometries):
    def norm(parts):
        return float(torch.stack([*map(torch.linalg.norm, parts)]).norm())

    residual = norm(a - b for a, b in zip(matrices, products, strict=True)) / norm(matrices)
    defects = [each.mH @ each - torch.eye(each.shape[1], device="cuda") for each in isometries]
    return max(residual, norm(defects) / sum(map(len, defects)) ** 0.5) / torch.finfo(matrices[0].dtype).eps


def factors_of(sectors, left, right):
    """Yields the number and the two matrices of each sector that plait has kept."""
    keys = {(a, s): k for a, s, k in left.blocks}
    for number, (rows, columns, _) in enumerate(sectors):
        if (k := keys.get(rows[0])) is not None:
            u = torch.cat([left.blocks[*row, k][:, 0] for row in rows])
            yield number, k, u, torch.cat([right.blocks[k, *column][:, 0] for column in columns], 1)


def checked_error(sectors, result, max_rank, expected):
    """Checks the kept values against all that are `expected`, and gives the error of A V = U S and U^H A = S V^H."""
    u, s, vh, discarded = result
    count, rounding = len(s.data), MOST_ERROR * torch.finfo(s.data.dtype).eps
    assert 0.99 * max_rank <= count <= max_rank
    assert (s.data.sort(descending=True)[0] - expected[:count]).abs().max() <= rounding * expected[0]
    assert abs(discarded**0.5 - expected[count:].norm() / expected.norm()) <= rounding
    found, wanted, isometries = [], [], []
    for number, k, left, right in factors_of(sectors, u, vh):
        matrix, values = sectors[number][2], s.blocks[k,]
        found += [left * values, values[:, None] * right]
        wanted += [matrix @ right.mH, left.mH @ matrix]
        isometries += [left, right.mH]
    error = error_of(wanted, found, isometries)
    assert error <= MOST_ERROR, error
    return error


def peer(matrices, driver):
    """Gives the seconds, the error and all singular values in falling order. `gesvda` refuses singular matrices."""
    try:
        loop = partial(lambda some: [torch.linalg.svd(each, full_matrices=False, driver=driver) for each in some])
        loop(sorted(matrices, key=torch.numel)[len(matrices) // 2 :][:2])
        seconds, results = timed(partial(loop, matrices), warm_up=False)
    except torch.linalg.LinAlgError:
        return np.inf, np.inf, None
    isometries = [each for u, _, vh in results for each in (u, vh.mH)]
    error = error_of(matrices, [(u * s) @ vh for u, s, vh in results], isometries)
    return seconds, error, torch.cat([s for _, s, _ in results]).sort(descending=True)[0]


def compare_svd(name, case, max_rank, kinds):
    """Gives plait's gains over the fastest driver of equal accuracy."""
    rows, gains = [], []
    for dtype, is_steep in kinds:
        tensor, sectors = two_sites(case, dtype, is_steep)
        seconds, result = timed(partial(plait.svd, SPLIT, tensor, max_rank=max_rank))
        peers = {driver: peer([matrix for *_, matrix in sectors], driver) for driver in DRIVERS}
        error = checked_error(sectors, result, max_rank, peers["gesvd"][2])
        gains.append(min(time for time, theirs, _ in peers.values() if theirs <= 3 * error) / seconds)
        cells = [(seconds, error), *(each[:2] for each in peers.values())]
        cells = [f"{1e3 * time:,.1f} ({found:.3g})" if time < np.inf else "fails" for time, found in cells]
        rows.append([f"{str(dtype)[6:]}, {'steep' if is_steep else 'random'}", *cells, f"{gains[-1]:.1f}"])
    print_table([f"{name}: ms (error)", "plait", *(driver or "default" for driver in DRIVERS), "Gain"], rows)
    return gains


REAL = [*product([torch.float64], [False, True])]


def hubbard():
    gains = compare_svd("Hubbard, 4,000", CASES["hubbard_4000"](), 4000, [*REAL, (torch.complex128, False)])
    return [verdict("The least gain over a driver of equal accuracy", min(gains), 2)]


def chains():
    compare_svd("Heisenberg, 1,000", heisenberg(1000, 1.25), 1000, REAL)
    compare_svd("Heisenberg, 4,000", heisenberg(4000, 1.35), 4000, REAL)
    return []


def small():
    compare_svd("Heisenberg, 16", heisenberg(16, 1), 16, REAL[:1])
    compare_svd("Heisenberg, 100", heisenberg(100, 1.1), 100, REAL[:1])
    return []


def qr():
    rows = []
    for name, case in ("Hubbard, 4,000", CASES["hubbard_4000"]()), ("Heisenberg, 4,000", heisenberg(4000, 1.35)):
        tensor, sectors = two_sites(case)
        matrices = [matrix for *_, matrix in sectors]
        ours, result = timed(partial(plait.qr, SPLIT, tensor))
        theirs = timed(partial(lambda some: [*map(torch.linalg.qr, some)], matrices))[0]
        factors = [each[2:] for each in factors_of(sectors, *result)]
        assert error_of(matrices, [q @ r for q, r in factors], [q for q, _ in factors]) <= MOST_ERROR
        rows.append([name, f"{1e3 * ours:.1f}", f"{1e3 * theirs:.1f}"])
    print_table(["QR: ms", "plait", "PyTorch"], rows)
    return []


if __name__ == "__main__":
    print(xp.cuda.runtime.getDeviceProperties(0)["name"].decode(), f"with PyTorch {torch.__version__}\n")
    parts = {each.__name__: each for each in (hubbard, chains, small, qr)}
    met = [each for name in [name for name in sys.argv if name in parts] or parts for each in parts[name]()]
    sys.exit(not all(met))
