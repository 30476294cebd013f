"""`tensordot` and `transpose`, plait as the back end of opt_einsum, cotengra and quimb, and array-likes as operands."""

import array
from importlib.util import find_spec
from types import SimpleNamespace

import cotengra
import numpy as np
import opt_einsum
import pytest
import scipy.sparse

import plait
from plait._einsum import tensordot as tensordot_module
from tests.emulator import not_emulated
from tests.helpers import SMALL, SMALL_X, host, listed, random_values, refused
from tests.pytorch.conftest import torch  # noqa: F401, a fixture
from tests.pytorch.helpers import assert_same_gradients, leaf
from tests.tensor.helpers import operands_for

NETWORK, EXTENTS = "abx,bcx,cde,ef->fda", dict(zip("abcdefx", (2, 3, 4, 5, 3, 2, 3), strict=True))
TERMS, OUTPUT = ["abx", "bcx", "cde", "ef"], "fda"


def assert_close(found, expected):
    found = found.to_dense() if isinstance(found, plait.BlockTensor) else found
    np.testing.assert_allclose(host(found), expected, rtol=1e-12, atol=1e-12, strict=True)


def in_blocks(place, dense):
    """Cuts each axis after its first element, and keeps the blocks of even parity. Gives the dense tensor too."""
    cuts, kept, blocks = (slice(1), slice(1, None)), np.zeros_like(dense), {}
    for key in np.ndindex((2,) * dense.ndim):
        if sum(key) % 2 == 0:
            part = tuple(cuts[sector] for sector in key)
            kept[part] = blocks[key] = dense[part]
    return plait.BlockTensor.from_blocks(blocks, place.device), kept


@pytest.mark.parametrize(
    ("left", "right", "axes"),
    [
        ((2, 3, 4), (3, 4, 5), 2),
        ((2, 3), (3,), np.int64(1)),
        ((2, 3), (4,), 0),
        ((), (), ((), ())),
        ((2, 3), (2, 3), 2),
        ((2, 3, 3), (3, 5, 3), ([2, 1], [0, 2])),
        ((2, 3, 3), (3, 5, 3), np.array([[1, -1], [-3, 2]])),
        ((2, 3), (4, 2), (0, -1)),
        ((2, 3), (3, 2), [range(1, 2), 0]),
        ((1, 3, 1), (1, 2), 1),
        ((2, 0), (0, 3), 1),
        ((2, *[1] * 28, 3), (2, *[1] * 28, 3, 2), ([-1], [-2])),
    ],
)
def test_tensordot_means_what_numpys_does(anywhere, rng, left, right, axes):
    a, b = np.asarray(random_values(rng, left, "float32")), np.asarray(random_values(rng, right, "complex128"))
    found = plait.tensordot(*anywhere.arrays(a, b), axes)
    assert_close(found, np.tensordot(a, b, axes))
    assert isinstance(found, (anywhere.xp.ndarray, np.generic))


def test_tensordot_takes_einsums_options(contractor):
    a, out = contractor.arrays(SMALL, np.ones((3, 3)))
    assert plait.tensordot(a, a, 1, out=out, alpha=2, beta=3, backend=contractor.backend) is out
    assert_close(out, 2 * SMALL @ SMALL + 3)


def test_numbers_and_lists():
    assert listed(plait.tensordot(2, [1, 2], 0)) == [2, 4]
    assert plait.tensordot([[1, 2]], [[3, 4]]) == 11
    assert listed(plait.transpose([[1, 2]])) == [[1], [2]]


@pytest.mark.parametrize(
    ("error", "message", "axes"),
    [
        (ValueError, r"axis 1 of a, shape \(2, 1\), with axis 0 of b, shape \(3, 2\).*1 and 3", (1, 0)),
        (ValueError, "extents are 2 and 3", 2),
        (ValueError, "as many for each", ([0, 1], [1])),
        (ValueError, "name one twice", ([0, -2], [1, 0])),
        (ValueError, "cannot sum over -1 axes", -1),
        (ValueError, "a list for each operand", [0, 1, 0]),
        (IndexError, "of a, which has 2 axes", 3),
        (IndexError, "of b, which has 2 axes", (0, 2)),
        (TypeError, "axes=1.0", 1.0),
        (TypeError, "axes=None", None),
        (TypeError, "a list for each operand", ([0.0], [1])),
    ],
)
def test_mistakes_of_tensordot(error, message, axes):
    with refused(error, message):
        plait.tensordot(np.ones((2, 1)), np.ones((3, 2)), axes)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((2, 3, 4), None), ((2, 3, 4), [1, -1, 0]), ((2, 3), np.array([0, 1])), ((3,), 0), ((), None), ((), ())],
)
def test_transpose_gives_numpys_view(anywhere, rng, shape, axes):
    values = np.asarray(random_values(rng, shape))
    found = plait.transpose(given := anywhere.array(values), axes)
    given *= 2
    assert_close(found, 2 * np.transpose(values, axes))


@pytest.mark.parametrize(
    ("error", "axes"), [(ValueError, (0, 0)), (ValueError, 0), (ValueError, (0, 2)), (TypeError, 1.0)]
)
def test_mistakes_of_transpose(error, axes):
    with refused(error, "axes="):
        plait.transpose(SMALL, axes)


def test_sparse_matrices(place, rng):
    dense, x = SMALL[:2], random_values(rng, (4, 3, 2))
    for a in (place.matrix(dense), scipy.sparse.csr_array(dense)):
        assert_close(plait.tensordot(a, place.array(x), (1, 1), device=place.device), np.tensordot(dense, x, (1, 1)))
        assert_close(plait.tensordot(a, a, (0, 0)).toarray(), dense.T @ dense)
        assert_close(plait.transpose(a).toarray(), dense.T)
        assert_close(plait.transpose(a, (0, 1)).toarray(), dense)
        with refused(ValueError, "extents are 3 and 1"):
            plait.tensordot(a, place.array([1.0]), 1)


def test_block_tensors(place, rng):
    (a, dense_a), (b, dense_b) = (in_blocks(place, random_values(rng, shape)) for shape in [(3, 4, 5), (5, 2, 4)])
    found = plait.transpose(plait.tensordot(a, b, ([1, 2], [2, 0])))
    assert isinstance(found, plait.BlockTensor)
    assert_close(found, np.tensordot(dense_a, dense_b, ([1, 2], [2, 0])).T)
    with refused(ValueError, "extents are 5 and 1"):
        plait.tensordot(a, place.array([1.0]), 1)


def test_block_tensors_may_differ_in_a_summed_extent(place):
    a = plait.BlockTensor.from_blocks({(0, 0): np.ones((2, 1)), (0, 1): SMALL[:2]}, place.device)
    b = plait.BlockTensor.from_blocks({(1, 0): SMALL}, place.device)
    assert_close(plait.tensordot(a, b, 1), SMALL[:2] @ SMALL)


def test_gradients_and_one_compiled_graph(torch, place, rng):  # noqa: F811
    matrix = place.matrix(SMALL)

    def function(a, b):
        product = plait.transpose(plait.tensordot(a, b, ([0, -1], [2, 1]), alpha=2), (1, 0))
        return plait.tensordot(plait.transpose(matrix), plait.transpose(product), 1)

    def in_pytorch(a, b):
        return torch.tensor(SMALL.T, device=a.device) @ torch.tensordot(2 * a, b, ([0, -1], [2, 1]))

    tensors = [leaf(torch, place, random_values(rng, shape)) for shape in [(2, 3, 4), (5, 4, 2)]]
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for each in (function, compiled):
        assert_same_gradients(torch, each, in_pytorch, tensors)


def test_the_compiler_may_take_the_axes_as_a_variable(torch, place):  # noqa: F811
    compiled = torch.compile(lambda a, axes: plait.tensordot(a, a, axes), fullgraph=True, backend="eager")
    a = torch.tensor(SMALL, device=place.device)
    for axes in (1, 2, 0):
        assert_close(compiled(a, axes), np.tensordot(SMALL, SMALL, axes))


def test_tensors_are_transposed_in_kind(torch, place):  # noqa: F811
    dense = torch.arange(24.0, device=place.device).reshape(2, 3, 4)
    assert torch.equal(plait.transpose(dense, (1, 2, 0)), dense.permute(1, 2, 0))
    for matrix in (dense[0].to_sparse_csr(), dense[0].to_sparse_coo()):
        assert torch.equal(plait.transpose(matrix).to_dense(), dense[0].T)
        assert torch.equal(plait.transpose(matrix, (0, 1)).to_dense(), dense[0])


def test_arrays_of_jax():
    jax = pytest.importorskip("jax")
    a = jax.device_put(SMALL.astype("float32"), jax.devices("cpu")[0])
    found = plait.transpose(plait.tensordot(a, a, 1))
    assert isinstance(found, jax.Array) and listed(found) == listed((SMALL @ SMALL).T)


@pytest.fixture
def steps(monkeypatch):
    """Fails the test unless plait.tensordot has contracted something."""
    seen = []

    def einsum(*arguments):
        seen.append(arguments[0])
        return plait.einsum(*arguments)

    monkeypatch.setattr(tensordot_module, "einsum", einsum)
    yield
    assert seen


def network_in(kind, place, rng):
    dense = operands_for(rng, NETWORK, EXTENTS, "complex128")
    arrays, dense = zip(*(in_blocks(place, each) for each in dense), strict=True) if kind == "blocks" else (None, dense)
    arrays = arrays or [*map(place.array, dense)]
    expected = np.einsum(NETWORK, *dense)

    def check(found):
        assert type(found) is type(arrays[0])
        assert_close(found, expected)

    return SimpleNamespace(arrays=arrays, expected=expected, check=check)


@pytest.fixture(params=["dense", "blocks"])
def network(request, place, rng, steps):
    return network_in(request.param, place, rng)


@pytest.fixture
def dense_network(place, rng, steps):
    return network_in("dense", place, rng)


def test_opt_einsum(network):
    arrays, shapes = network.arrays, [each.shape for each in network.arrays]
    network.check(opt_einsum.contract(NETWORK, *arrays, backend="plait"))
    network.check(opt_einsum.contract_expression(NETWORK, *shapes)(*arrays, backend="plait"))
    with_constants = opt_einsum.contract_expression(NETWORK, *arrays[:2], *shapes[2:], constants=[0, 1])
    network.check(with_constants(*arrays[2:], backend="plait"))


def test_opt_einsum_with_out_a_trace_and_a_sparse_matrix(place, steps):
    a, x, out = place.matrix(SMALL), place.array(SMALL), place.array(np.zeros((3, 3)))
    opt_einsum.contract("ij,jk,kl,mm->li", a, x, x, x, out=out, backend="plait")
    assert_close(out, np.trace(SMALL) * (SMALL @ SMALL @ SMALL).T)


def test_cotengra(network):
    network.check(cotengra.einsum(NETWORK, *network.arrays, backend="plait"))
    network.check(cotengra.array_contract(network.arrays, TERMS, OUTPUT, backend="plait"))
    tree = cotengra.array_contract_tree(TERMS, OUTPUT, EXTENTS)
    network.check(tree.contract(network.arrays, backend="plait"))
    network.check(tree.contract(network.arrays, backend="plait", prefer_einsum=True))


@not_emulated  # autoray does not know its arrays
@pytest.mark.parametrize("sliced", ["c", "d", "adx"])
def test_cotengra_with_slices_and_exponents(dense_network, sliced):
    tree = cotengra.array_contract_tree(TERMS, OUTPUT, EXTENTS, canonicalize=False)
    for label in sliced:
        tree.remove_ind_(label)
    dense_network.check(tree.contract(dense_network.arrays, backend="plait"))
    mantissa, exponent = tree.contract(dense_network.arrays, backend="plait", strip_exponent=True)
    dense_network.check(mantissa * 10**exponent)


@pytest.mark.parametrize("subscripts", ["ij->ij", "ij->ji", "ii->i"])
def test_cotengra_with_one_operand(place, subscripts):
    assert_close(cotengra.einsum(subscripts, place.array(SMALL), backend="plait"), np.einsum(subscripts, SMALL))


def test_they_find_the_back_end_of_block_tensors(place, rng, steps):
    network = network_in("blocks", place, rng)
    network.check(opt_einsum.contract(NETWORK, *network.arrays))
    network.check(cotengra.einsum(NETWORK, *network.arrays))


@not_emulated
@pytest.mark.skipif(not find_spec("quimb"), reason="no quimb")
def test_quimb(place, rng, steps, monkeypatch):
    """All is in one test, so that only one process imports quimb."""
    with monkeypatch.context() as patch:  # or its first import compiles for 15 s, though no contraction needs that
        patch.setattr(pytest.importorskip("numba").config, "DISABLE_JIT", True)
        before = {
            kind: {**vars(kind)}
            for kind in (getattr(scipy.sparse, f"{name}_matrix") for name in ("csr", "csc", "coo", "bsr"))
        }
        quimb = pytest.importorskip("quimb.tensor")
    for kind, own in before.items():  # other tests need SciPy's own products as their reference
        for name in [name for name, value in vars(kind).items() if name not in own or value is not own[name]]:
            setattr(kind, name, own[name]) if name in own else delattr(kind, name)
    assert "quimb" not in scipy.sparse.csr_matrix._matmul_vector.__code__.co_filename
    for kind in ("dense", "blocks"):
        network = network_in(kind, place, rng)
        whole = quimb.TensorNetwork(map(quimb.Tensor, network.arrays, TERMS))
        network.check(whole.contract(output_inds=OUTPUT, backend="plait").data)
        with quimb.contract_backend("plait"):
            network.check((whole ^ ...).transpose(*OUTPUT).data)
            assert complex(whole.H @ whole) == pytest.approx(np.vdot(network.expected, network.expected))


class Counted:
    """An array-like that counts how often it is read."""

    def __init__(self, values):
        self.values, self.reads = values, 0

    def __array__(self, dtype=None, copy=None):
        self.reads += 1
        return self.values.copy()


class Exposed:
    def __init__(self, values):
        self.values, self.__array_interface__ = values, values.__array_interface__


def planned(operation, *operands):
    with plait.plan(operation, *operands[:-1], SMALL_X) as plan:
        return plan(operands[-1])


USES = {
    "einsum": lambda a, x: plait.einsum("ij,j", SMALL, x, device=a.device),
    "sparse einsum": lambda a, x: plait.einsum("ij,j", a, x),
    "einsum's plan": lambda a, x: planned(plait.einsum, "i->i", x),
    "sparse einsum's plan": lambda a, x: planned(plait.einsum, "ij,j", a, x),
    "tensordot": lambda a, x: plait.tensordot(a, x, 1),
    "transpose": lambda a, x: plait.transpose(x),
    "A @ x": lambda a, x: a @ x,
    "x @ A": lambda a, x: x @ a,
    "multiply's plan": lambda a, x: planned(plait.multiply, a, x),
    "triangular_solve": lambda a, x: plait.triangular_solve(a.triangle("lower"), x),
    "solve": lambda a, x: plait.linalg.solve(a, x),
    "element-wise": lambda a, x: a.multiply(x).values,
    "from_coo": lambda a, x: plait.SparseMatrix.from_coo([0, 1, 2], [0, 1, 2], x, (3, 3)).values,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_an_array_like_is_read_once_in_each_call(place, use):
    a, x = place.matrix(SMALL), Counted(SMALL_X)
    for turn in range(1, 5):  # a loop takes other ways than a first call
        x.values = turn * SMALL_X
        assert_close(use(a, x), host(use(a, x.values)))
        assert x.reads == turn


@pytest.mark.parametrize("kind", [Counted, Exposed, memoryview, lambda values: array.array("d", values)])
def test_each_protocol_gives_an_operand_but_no_out(place, kind):
    a, x = place.matrix(SMALL), kind(SMALL_X.copy())
    for call in (plait.multiply, lambda *own, **out: plait.einsum("ij,j", *own, **out)):
        assert listed(call(a, x)) == [7, 6, 19]
        with refused(TypeError, "out is a"):
            call(a, SMALL_X, out=x)
    with refused(TypeError, "out is a"):
        plait.einsum("i->i", SMALL_X, out=x)
    with refused(TypeError, "data is a"):  # the matrix could not follow it
        place.matrix(np.eye(3)).with_values(x)


def test_datasets_of_h5py(place, tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "arrays.h5", "w") as file:
        x = file.create_dataset("x", data=SMALL.astype(">f8"), compression="gzip")
        assert_close(plait.einsum("ij,jk", x, place.array(SMALL)), SMALL @ SMALL)
        assert_close(opt_einsum.contract("ij,jk->ki", x, x, backend="plait"), (SMALL @ SMALL).T)
        assert_close(plait.sampled_multiply(place.matrix(SMALL), x, x).toarray(), SMALL @ SMALL)
        with refused(TypeError, "out is a Dataset"):
            plait.multiply(place.matrix(SMALL), SMALL, out=x)
        with refused(TypeError, "operand 0"):
            plait.einsum("i", file.create_dataset("words", data=["a", "b"]))
    with pytest.raises(plait.PlaitError, match="could not read"):
        plait.einsum("ij", x)


def test_an_array_like_beside_a_gradient(torch, place):  # noqa: F811
    x = leaf(torch, place, np.ones(3))
    plait.tensordot(x, Counted(SMALL_X), 1).backward()
    plait.einsum("i,i", x, Counted(SMALL_X)).backward()
    assert listed(x.grad) == [2, 4, 6]


def counted_with(**attributes):
    return type("Other", (Counted,), attributes)(SMALL_X)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.ma.masked_equal(SMALL_X, 2), "mask would be lost"),
        (Counted(np.ma.masked_equal(SMALL_X, 2)), "mask would be lost"),
        (counted_with(nnz=3, shape=(3,)), "sparse"),
        (counted_with(to_dense=None), "sparse"),
        (counted_with(sparse=SimpleNamespace(density=1)), "sparse"),
        (counted_with(__cuda_array_interface__={}), "on a GPU"),
        (counted_with(__dlpack_device__=lambda self: (2, 0)), "on a GPU"),
        (counted_with(requires_grad=True), "gradient would be dropped"),
        (plait.matrix(SMALL)[0], "sparse"),
        ("123", "is a str"),
        (b"123", "is a bytes"),
    ],
    ids=lambda each: each if isinstance(each, str) else type(each).__name__,
)
def test_what_numpy_would_misread_is_refused(given, message):
    for use in ("einsum", "tensordot", "triangular_solve"):
        with refused(TypeError, message):
            USES[use](plait.matrix(SMALL), given)


def test_neither_a_sparse_matrix_nor_a_block_tensor_is_made_dense():
    a = plait.matrix(SMALL)
    for given in (a, a.to_scipy(), plait.BlockTensor.from_blocks({(0, 0): SMALL})):
        with refused(TypeError, f"U is a {type(given).__name__}"):
            plait.sampled_multiply(a, given, SMALL)


def test_array_likes_make_and_index_matrices(place):
    values, picks = np.array([[4.0, 1], [1, 3]]), memoryview(np.array([1]))
    assert host(plait.matrix(memoryview(values), device=place.device)[picks].toarray()).tolist() == [[1, 3]]
    assert plait.diags(memoryview(values[0])).toarray().tolist() == [[4, 0], [0, 1]]
    assert plait.linalg.solve(memoryview(values), np.array([5.0, 4]), device=place.device) == pytest.approx([1, 1])
