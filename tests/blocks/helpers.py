from itertools import product

import numpy as np

import plait
from tests.helpers import host, random_values
from tests.tensor.helpers import assert_einsum


def random_sectors(rng, sizes=(1, 1, 2, 3, 5), most=4):
    keys = rng.choice(7, rng.integers(1, most + 1), replace=False) - 3
    return {int(key): int(rng.choice(sizes)) for key in keys}


def random_blocks(rng, sectors, dtype="float64", fill=0.6):
    keys = [key for key in product(*sectors) if rng.random() < fill]
    shapes = {key: [own[each] for own, each in zip(sectors, key, strict=True)] for key in keys}
    return {key: np.asarray(random_values(rng, shape, dtype)) for key, shape in shapes.items()}


def random_tensor(rng, sectors, device="cpu", dtype="float64", fill=0.6):
    tensor = plait.BlockTensor.from_blocks(random_blocks(rng, sectors, dtype, fill), sectors=sectors)
    return tensor.with_data(tensor.data.astype(dtype)).to(device)


def tensors_for(rng, subscripts, sectors, device="cpu", dtype="float64", fill=0.6):
    """`sectors` has those of each index."""
    terms = subscripts.partition("->")[0].split(",")
    return [random_tensor(rng, [sectors[index] for index in term], device, dtype, fill) for term in terms]


def dense(tensor, sectors=None):
    """The tensor as a NumPy array, written block by block. `sectors` may have more than its own."""
    if not isinstance(tensor, plait.BlockTensor):
        return host(tensor)
    sectors = [dict(sorted(each.items())) for each in sectors or tensor.sectors]
    starts = [dict(zip(each, np.cumsum([0, *each.values()]).tolist(), strict=False)) for each in sectors]
    array = np.zeros([sum(each.values()) for each in sectors], tensor.dtype)
    for key, block in tensor.with_data(host(tensor.data)).blocks.items():
        firsts = [own[each] for own, each in zip(starts, key, strict=True)]
        array[tuple(slice(first, first + size) for first, size in zip(firsts, block.shape, strict=True))] = block
    return array


def united_sectors(subscripts, operands):
    found = {}
    for term, operand in zip(subscripts.partition("->")[0].split(","), operands, strict=True):
        for index, own in zip(term, getattr(operand, "sectors", ()), strict=False):
            found[index] = {**found.get(index, {}), **own}
    return found


def assert_blocks(found, subscripts, *operands, **scalars):
    sectors, terms = united_sectors(subscripts, operands), subscripts.partition("->")[0].split(",")
    arrays = [dense(each, [sectors.get(index) for index in term]) for each, term in zip(operands, terms, strict=True)]
    assert_einsum(dense(found), subscripts, *arrays, **scalars)


def keys_with_a_term(subscripts, operands):
    """By brute force, for block tensors alone."""
    inputs, output = subscripts.split("->")
    chosen = [{}]
    for term, operand in zip(inputs.split(","), operands, strict=True):
        tried = (({**old, **dict(zip(term, key, strict=True))}, old, key) for old in chosen for key in operand.blocks)
        chosen = [new for new, old, key in tried if old.items() <= new.items() and key == tuple(map(new.get, term))]
    return sorted({tuple(each[index] for index in output) for each in chosen})
