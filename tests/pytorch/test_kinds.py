"""A matrix that was made from tensors gives tensors, and so do its copies."""

import copy
import pickle

import pytest

import plait
from tests.pytorch.helpers import leaf

COPIES = {
    "copy": lambda a: a.copy(),
    "deepcopy": copy.deepcopy,
    "astype": lambda a: a.astype("float64"),
    "pickle": lambda a: pickle.loads(pickle.dumps(a)),
    "there and back": lambda a: a.to("cpu").to(a.device),
}


@pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)
def test_a_copy_keeps_the_kind_and_the_order(torch, place, copied):
    edges, weights = torch.tensor([[1, 0], [0, 1]], device=place.device), torch.tensor([1.0, 2], device=place.device)
    a = plait.SparseMatrix.from_coo(*edges, None, (2, 2))
    for found in map(copied, [a, a.with_values(weights.expand(3, 2), order="source")]):
        assert {type(found.values), type(found.indices)} == {torch.Tensor}
        assert found.with_values(weights, order="source").values.tolist() == [2, 1]


def test_a_dense_tensor_is_a_source_too(torch, place):
    assert plait.matrix(torch.eye(2, device=place.device)).indices.device == torch.device(place.device)


def test_a_batch_takes_a_trained_temperature(torch, place):
    temperature, a = leaf(torch, place, 2.0), place.matrix([[1.0, 1]])
    batch = a.with_values(torch.ones(3, 2, device=place.device))
    ((batch / temperature).values.sum() + (temperature * batch.T).values.sum()).backward()
    assert temperature.grad.item() == 6 - 6 / 4
