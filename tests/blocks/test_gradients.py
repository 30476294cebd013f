"""Block tensors over PyTorch's tensors, and their gradients against those of the dense contraction."""

import numpy as np
import pytest

import plait
from plait import BlockTensor
from tests.blocks.helpers import assert_blocks, random_blocks, tensors_for
from tests.emulator import not_emulated

torch = pytest.importorskip("torch")

SECTORS = dict.fromkeys("ijkl", {0: 2} | {1: 1, 2: 2})


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, not_emulated])])
def device(request):
    return request.param


def on_tensors(operands, device):
    return [each.with_data(torch.tensor(each.data, device=device, requires_grad=True)) for each in operands]


def as_dense(tensor):
    """By PyTorch's own operations."""
    if not isinstance(tensor, BlockTensor):
        return tensor
    array, starts = tensor.data.new_zeros(tensor.shape), {0: 0, 1: 2, 2: 3}
    for key, block in tensor.blocks.items():
        array[tuple(slice(starts[at], starts[at] + size) for at, size in zip(key, block.shape, strict=True))] = block
    return array


@pytest.mark.parametrize("options", [{}, {"memory_limit": 200, "alpha": 2.5}], ids=["plain", "limited"])
@pytest.mark.parametrize("subscripts", ["ij,jk->ki", "iij,kl->jk", "ii->", "ij,jk,kl,li->", "ij,ij,jk->ik"])
def test_first_and_second_derivatives(rng, device, subscripts, options):
    operands = on_tensors(tensors_for(rng, subscripts, SECTORS, dtype="complex128", fill=0.7), device)
    leaves = [each.data for each in operands]
    operands[0] = operands[0].conj().transpose()
    if len(operands) > 2:
        operands[1] = leaves[1] = torch.tensor(rng.random((5, 5)), device=device, requires_grad=True)

    def derivatives(result):
        first = torch.autograd.grad((result.abs() ** 2).sum(), leaves, create_graph=True)
        return result, *first, *torch.autograd.grad(sum((each.abs() ** 2).sum() for each in first), leaves)

    found = plait.einsum(subscripts, *operands, **options)
    expected = torch.einsum(subscripts, *(as_dense(each).to(torch.complex128) for each in operands))
    found = found.to_dense() if isinstance(found, BlockTensor) else found
    torch.testing.assert_close(derivatives(found), derivatives(expected * options.get("alpha", 1)))


def test_gradients_pass_through_the_methods(rng, device):
    first, second = (random_blocks(rng, [SECTORS["i"]] * 2) for _ in range(2))
    blocks = {key: torch.tensor(block, requires_grad=True) for key, block in first.items()}
    other = BlockTensor.from_blocks({key: torch.tensor(block) for key, block in second.items()}, device)
    total = (2 * BlockTensor.from_blocks(blocks).to(device) - other.transpose()).to_dense()
    assert total.device.type == device
    total.sum().backward()
    assert all((each.grad == 2).all() for each in blocks.values())


def test_a_gradient_is_never_dropped(rng, device):
    a, b = on_tensors(tensors_for(rng, "ij,jk", SECTORS), device)
    with torch.no_grad():
        out, plan = plait.einsum("ij,jk->ik", a, b), plait.plan(plait.einsum, "ij,jk->ik", a, b)
        assert_blocks(plan(a, b), "ij,jk->ik", a, b)
    assert isinstance(out.data, torch.Tensor)
    for attempt in (lambda: plait.einsum("ij,jk->ik", a, b, out=out), lambda: plan(a, b)):
        with pytest.raises(ValueError, match="requires a gradient"):
            attempt()


def test_a_compiled_function_runs_it_outside_the_graph(rng):
    (a,) = on_tensors(tensors_for(rng, "ij", SECTORS), "cpu")

    def norm(data):
        tensor = a.with_data(2 * data)
        return plait.einsum("ij,ij->", tensor, tensor).sqrt()

    torch.compile(norm, backend="eager")(a.data).backward()
    np.testing.assert_allclose(a.data.grad, 2 * a.data.detach() / a.data.detach().norm())


def test_numpy_s_complex_numbers_scale_a_tensor():
    tensor = BlockTensor.from_blocks({(0,): torch.ones(1, requires_grad=True)}).detach()
    for number in (np.complex64(2j), np.array(2j, np.complex64), torch.tensor(2j)):
        assert (tensor * number).data.tolist() == [2j] and (tensor / number).data.tolist() == [-0.5j]
