"""`BlockTensor` and `BlockLayout`."""

import pickle

import numpy as np
import pytest

import plait
from plait import BlockLayout, BlockTensor
from tests.blocks.helpers import dense, random_tensor
from tests.helpers import host

SECTORS = [{0: 2, 1: 3}, {"down": 1, "up": 2}, {(0, 1): 2, (1, -1): 1, (2, 0): 3}]


def test_blocks_are_sorted_and_are_views(anywhere):
    given = {(1, "up"): np.arange(2.0).reshape(1, 2), (0, "down"): np.full((2, 1), 7, np.int8)}
    tensor = BlockTensor.from_blocks(given, anywhere.device)
    assert (tensor.shape, tensor.ndim, tensor.dtype, tensor.device) == ((3, 3), 2, np.float64, anywhere.device)
    assert tensor.sectors == ({0: 2, 1: 1}, {"down": 1, "up": 2})
    assert tensor.layout.keys == ((0, "down"), (1, "up")) == tuple(tensor.blocks)
    assert tensor.layout.offsets.tolist() == [0, 2, 4]
    tensor.blocks[1, "up"][0, 0] = 5
    assert host(tensor.data).tolist() == [7, 7, 5, 1]
    assert host(tensor.to_dense()).tolist() == [[7, 0, 0], [7, 0, 0], [0, 5, 1]]
    assert given[1, "up"][0, 0] == 0
    assert (0, "up") not in tensor.blocks
    assert "2 blocks of 4 elements" in repr(tensor)


def test_another_library_s_array_is_adopted(anywhere):
    """Its blocks are column-major, and in an order of its own."""
    data = anywhere.array(np.arange(8.0))
    tensor = BlockTensor(BlockLayout([{0: 1, 1: 2}, {0: 2, 1: 3}], [(1, 1), (0, 0)], order=(1, 0)), data)
    assert tensor.data is data
    assert host(tensor.blocks[1, 1]).tolist() == [[0, 2, 4], [1, 3, 5]]
    assert host(tensor.to_dense()).tolist() == [[6, 7, 0, 0, 0], [0, 0, 0, 2, 4], [0, 0, 1, 3, 5]]


def test_conjugates_and_transposes_follow_the_data(anywhere, rng):
    tensor = random_tensor(rng, SECTORS, anywhere.device, "complex128")
    view = tensor.conj().transpose(2, 0, 1).transpose((0, -1, 1))
    tensor.data[:] *= 1 + 2j
    expected = dense(tensor).conj().transpose(2, 1, 0)
    assert view.layout == tensor.transpose().layout != tensor.layout
    assert np.array_equal(host(view.to_dense()), expected)
    assert np.array_equal(dense(view), expected)
    assert np.array_equal(dense(BlockTensor.from_blocks(view.blocks, sectors=view.sectors)), expected)
    assert np.array_equal(dense(view.to("cpu").conj()), expected.conj())
    assert np.array_equal(dense(pickle.loads(pickle.dumps(view.to("cpu")))), expected)


def test_arithmetic(anywhere, rng):
    a = random_tensor(rng, SECTORS, anywhere.device, "complex128").conj()
    b = random_tensor(rng, [SECTORS[2], SECTORS[1], {1: 3, 5: 1}], anywhere.device, "float32").transpose()
    whole = [{0: 2, 1: 3, 5: 1}, *SECTORS[1:]]
    x, y = dense(a, whole), dense(b, whole)
    assert {*(a + b).blocks} == {*a.blocks, *b.blocks}
    np.testing.assert_allclose(dense(np.float64(2) * a - b / 4 + (-a) * 1j), 2 * x - y / 4 - 1j * x)
    np.testing.assert_allclose(dense(sum([a, a.conj()]) * anywhere.array(3.0)), 6 * dense(a).real)
    assert (b + b).layout is (2 * b).layout is b.layout
    assert (2.0 * b).dtype == np.float32


def test_tensors_with_no_blocks_or_no_axes(anywhere):
    empty = BlockTensor.from_blocks({}, anywhere.device, sectors=SECTORS)
    assert host(empty.to_dense()).tolist() == np.zeros((5, 3, 6)).tolist()
    assert float(plait.einsum("ijk,ijk->", empty, empty)) == 0
    assert host(BlockTensor.from_blocks({(): 3.0}, anywhere.device).to_dense()).tolist() == 3


def test_a_pickle_holds_only_public_names_and_stays_readable():
    stored = b"cplait\nBlockLayout\n((c__builtin__\ndict\n((dI0\nI2\nstRt((I0\ntt(I0\nttR."
    assert pickle.loads(stored) == BlockLayout([{0: 2}], [(0,)])
    assert b"plait._" not in pickle.dumps(BlockTensor(pickle.loads(stored), np.ones(2)))


def test_mistakes_are_named(rng):
    tensor, ones = random_tensor(rng, SECTORS), np.ones((2, 2))
    for kind, message, attempt in [
        (
            ValueError,
            r"size 2 in block \(0, 0\), but 3 in block \(0, 1\)",
            lambda: BlockTensor.from_blocks({(0, 0): ones, (0, 1): np.ones((3, 2))}),
        ),
        (ValueError, "a tuple of 2 sector keys", lambda: BlockTensor.from_blocks({0: ones})),
        (TypeError, "axis 0 cannot be sorted", lambda: BlockTensor.from_blocks({(0, 0): ones, ("a", 0): ones})),
        (ValueError, "pass sectors=", lambda: BlockTensor.from_blocks({})),
        (TypeError, "pass numbers", lambda: BlockTensor.from_blocks({(0,): np.array(["a"])})),
        (ValueError, "more than once", lambda: BlockLayout([{0: 1}], [(0,), (0,)])),
        (ValueError, "axis 0 lacks", lambda: BlockLayout([{0: 1}], [(1,)])),
        (ValueError, "size -1", lambda: BlockLayout([{0: -1}], [])),
        (ValueError, r"2\^62", lambda: BlockLayout([{0: 2**40}] * 2, [(0, 0)])),
        (ValueError, "needs a flat array", lambda: tensor.with_data(np.ones(1))),
        (TypeError, "data is a list", lambda: tensor.with_data(tensor.data.tolist())),
        (ValueError, "3 axes once", lambda: tensor.transpose(0, 1)),
        (ValueError, "3 in the first tensor, but 1", lambda: tensor + random_tensor(rng, [{1: 1}, *SECTORS[1:]])),
        (TypeError, "to_dense", lambda: tensor + 1),
        (TypeError, "plait.einsum", lambda: tensor * tensor),
        (TypeError, "to_dense", lambda: np.asarray(tensor)),
    ]:
        with pytest.raises(kind, match=message) as caught:
            attempt()
        assert isinstance(caught.value, plait.PlaitError)
    with pytest.raises(ValueError, match="read-only"):
        (1j * tensor).conj().data[0] = 1


def test_updates_in_place(anywhere):
    tensor = BlockTensor.from_blocks({(0,): [1j], (1,): [2, 3]}, anywhere.device)
    tensor.blocks[1,] *= -1
    tensor.data *= 2
    tensor.conj().blocks[0,] = 5j
    assert host(tensor.data).tolist() == [-5j, -4, -6]
    with pytest.raises(AttributeError, match="with_data"):
        tensor.data = 2 * tensor.data
    with pytest.raises(IndexError, match="layout is fixed"):
        tensor.blocks[2,] = 1


def test_arrays_of_jax_stay_so_and_no_gradient_is_dropped():
    jax = pytest.importorskip("jax")
    tensor = BlockTensor.from_blocks({(0,): jax.numpy.ones(2)})
    assert isinstance(plait.einsum("i,j", tensor, tensor).data, jax.Array)
    with pytest.raises(plait.PlaitError):
        jax.grad(lambda x: (tensor.with_data(np.ones(2)) * x).data.sum())(2.0)
