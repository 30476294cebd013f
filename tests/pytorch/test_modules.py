"""`plait.nn.Matrix`, which holds a matrix in a module."""

import copy
import io

import numpy as np
import pytest

import plait
from tests.helpers import listed

ROWS, COLUMNS = [2, 0, 1, 0, 2], [0, 2, 1, 2, 1]  # out of order, and one is there twice
DENSE = [[0, 0, 6], [0, 3, 0], [1, 5, 0]]


@pytest.fixture
def model(torch, place):
    class Model(torch.nn.Module):
        def __init__(self, rows=ROWS, columns=COLUMNS, shape=(3, 3), factor=1, trainable=True):
            super().__init__()
            data = factor * np.arange(1, len(rows) + 1, dtype="float32")
            a = plait.SparseMatrix.from_coo(rows, columns, data, shape, device=place.device)
            self.a = plait.nn.Matrix(a, trainable=trainable)

        def forward(self, x):
            return self.a() @ x

    return Model


def dense(torch, module):
    values = module.a.weight
    return listed(module(torch.eye(3, dtype=values.dtype, device=values.device)).detach().float())


def in_source_order(torch, module):
    weights = torch.arange(1.0, 6, device=module.a.weight.device)
    return listed(module.a().with_values(weights, order="source").toarray())


def through_a_file(torch, saved, **options):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("trainable", [False, True])
def test_it_follows_the_module(torch, place, model, trainable):
    module = model(trainable=trainable)
    assert [name for name, _ in module.named_parameters()] == ["a.weight"] * trainable
    assert repr(module.a) == f"Matrix(3 x 3, 4 entries, trainable={trainable})"
    for target in (torch.float64, "cpu", torch.float16, place.device, torch.bfloat16):
        a, values = module.to(target).a(), module.a.weight
        assert (f"torch.{a.dtype}", a.device, a.requires_grad) == (str(values.dtype), str(values.device), trainable)
        assert dense(torch, module) == in_source_order(torch, module) == DENSE
    module.a.weight.data = torch.ones(4, device=place.device)
    a = module.a()
    a *= 2
    assert dense(torch, module) == np.sign(DENSE).tolist()


def test_training(torch, place, model):
    module, x = model(), torch.tensor([1.0, 2, 3], device=place.device)
    optimiser = torch.optim.SGD(module.parameters(), lr=1)
    for step in range(3):
        optimiser.zero_grad()
        (loss := module(x).sum()).backward()
        optimiser.step()
        assert (loss.item(), listed(module.a.weight.grad)) == (35 - 18 * step, [3, 2, 1, 2])
    assert module.a()._plans is module.a()._plans


def test_what_it_takes(torch, place):
    a = place.matrix(np.array(DENSE, "float32"))
    for given, expected in [(a.T, np.transpose(DENSE)), (a.to_torch(), DENSE), (a @ a, np.dot(DENSE, DENSE))]:
        assert listed(plait.nn.Matrix(given)().toarray()) == np.array(expected).tolist()
    held = plait.nn.Matrix(a)
    a *= 2
    assert listed(held().toarray()) == DENSE
    with pytest.raises(ValueError, match="on the meta device"):
        held.to("meta")()
    assert plait.nn.Matrix(place.matrix(np.zeros((0, 2))))().shape == (0, 2)
    with pytest.raises(ValueError, match="need a gradient"):
        plait.nn.Matrix(a.with_values(torch.ones(4, device=place.device, requires_grad=True)))


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_of_the_same_pattern(torch, place, model, assign):
    state = through_a_file(torch, model().state_dict(), weights_only=True, map_location="cpu")
    assert [listed(state[f"a.{name}"]) for name in ("rows", "columns", "shape")] == [ROWS, COLUMNS, [3, 3]]
    assert all(type(each) is torch.Tensor and each.is_contiguous() for each in state.values())
    bits = [int(sign > 0) << bit for bit, sign in enumerate(state["a.fingerprint"].tolist())]
    assert sum(bits) == 7902747463335188186  # checkpoints hold it
    for module in (model(factor=2), model().to("meta") if assign else model().to_empty(device=place.device)):
        module.load_state_dict(state, assign=assign)
        assert dense(torch, module) == DENSE
    module.load_state_dict({}, strict=False)


OTHERS = {
    "other positions": {"columns": [0, 1, 1, 1, 1]},
    "fewer entries": {"rows": [0], "columns": [0]},
    "another shape": {"shape": (3, 4)},
    "another order": {"rows": ROWS[::-1], "columns": COLUMNS[::-1]},
}


@pytest.mark.parametrize("other", OTHERS)
def test_another_pattern_is_refused(torch, place, model, other):
    module, other, x = model(), model(**OTHERS[other], factor=2), torch.ones(3, device=place.device)
    tensors = {**dict(other.named_parameters()), **dict(other.named_buffers())}
    for state in (other.state_dict(), tensors):
        for options in ({}, {"strict": False}, {"assign": True}):
            with pytest.raises(RuntimeError, match="a: the state has another pattern"):
                module.load_state_dict(state, **options)
        with pytest.raises(ValueError, match="fingerprint of another pattern"):
            torch.func.functional_call(module, state, x)
        assert dense(torch, module) == DENSE
    module.a.fingerprint.detach().copy_(other.a.fingerprint)  # as DDP does
    for use in (lambda: module(x), module.double):
        with pytest.raises(ValueError, match="fingerprint of another pattern"):
            use()


def test_a_damaged_state_is_refused(torch, model):
    module, state = model(), model(factor=2).state_dict()
    rows = state["a.rows"]
    for damaged in (rows + 10**6, -rows, rows[:-1], rows[None], rows.float(), rows.to("meta"), None):
        with pytest.raises(RuntimeError, match="`rows` differs"):
            module.load_state_dict({**state, "a.rows": damaged})
    with pytest.raises(RuntimeError, match="does not say which pattern"):
        module.load_state_dict({"a.weight": state["a.weight"]}, strict=False)
    assert dense(torch, module) == DENSE


def test_copies_have_their_own_values(torch, model):
    module = model()
    loaded = [through_a_file(torch, module.a, weights_only=False, map_location=each) for each in (None, "cpu")]
    for held in (copy.deepcopy(module.a), *loaded):
        (other := model()).a = held
        with torch.no_grad():
            other.a.weight *= 2
        assert dense(torch, other) == (2 * np.array(DENSE)).tolist()
        assert dense(torch, module) == in_source_order(torch, other) == DENSE
        other.load_state_dict(module.state_dict())


def test_averages_and_ensembles(torch, place, model):
    from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

    modules, x = [model(), model(factor=3)], torch.ones(3, device=place.device)
    average = AveragedModel(modules[0], multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)
    for module in modules:
        average.update_parameters(module)
    assert listed(average(x).detach()) == [12, 6, 12]
    ensemble = torch.vmap(lambda *tensors: torch.func.functional_call(modules[0], tensors, x))
    assert listed(ensemble(*torch.func.stack_module_state(modules)).detach()) == [[6, 3, 6], [18, 9, 18]]
    with pytest.raises(ValueError, match="fingerprint of another pattern"):
        ensemble(*torch.func.stack_module_state([model(), model(**OTHERS["other positions"])]))


def test_a_parametrisation(torch, place, model, compiled):
    class Square(torch.nn.Module):
        def forward(self, values):
            return values.square()

    module, other, x = model(), model(**OTHERS["other positions"]), torch.ones(3, device=place.device)
    for each in (module, other):
        torch.nn.utils.parametrize.register_parametrization(each.a, "weight", Square())
    original = module.double().a.parametrizations.weight.original
    for function in (module, compiled(module)):
        found = function(x)
        assert listed(found.detach()) == [36, 9, 26]
        assert listed(torch.autograd.grad(found.sum(), original)[0]) == [12, 6, 2, 10]
    with pytest.raises(RuntimeError, match="the state has another pattern"):
        module.load_state_dict(other.state_dict())
    twin = copy.deepcopy(module)
    module.load_state_dict({**module.state_dict(), "a.parametrizations.weight.original": torch.ones(4)})
    assert (dense(torch, module), dense(torch, twin)) == (np.sign(DENSE).tolist(), np.square(DENSE).tolist())
    torch.nn.utils.parametrize.remove_parametrizations(twin.a, "weight")
    assert dense(torch, twin) == np.square(DENSE).tolist()


def test_pruning(torch, place, model):
    from torch.nn.utils import prune

    module, x = model().cpu(), torch.ones(3, device=place.device)
    prune.l1_unstructured(module.a, "weight", amount=2)
    optimiser = torch.optim.SGD(module.to(place.device, torch.float64).parameters(), lr=1)
    for expected in ([6, 0, 5], [5, 0, 4]):
        optimiser.zero_grad()
        (found := module(x)).sum().backward()
        optimiser.step()
        assert (listed(found.detach()), found.dtype, module.a._matrix.device) == (expected, torch.float64, place.device)
    assert listed(module.a.weight_orig.grad) == [1, 0, 0, 1]
    prune.remove(module.a, "weight")
    assert listed(module(x).detach()) == [4, 0, 3]


def test_it_may_be_made_under_a_transform(torch, place, model):
    found = torch.func.grad(lambda x: model(trainable=False)(x).sum())(torch.ones(3, device=place.device))
    assert listed(found) == [1, 8, 6]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_functional_call(torch, place, model, is_compiled):
    module, x = model(), torch.tensor([1.0, 2, 3], device=place.device)

    def function(tensors):
        return torch.func.functional_call(module, tensors, x)

    function = torch.compile(function, fullgraph=True, backend="aot_eager") if is_compiled else function
    values = torch.ones(4, device=place.device, requires_grad=True)
    found = function({"a.weight": values, "a.fingerprint": module.a.fingerprint.clone()})
    assert (listed(found.detach()), listed(torch.autograd.grad(found.sum(), values)[0])) == ([3, 2, 3], [3, 2, 1, 2])
    with pytest.raises(ValueError, match="fingerprint of another pattern"):
        function({"a.weight": values, "a.fingerprint": -module.a.fingerprint})
    assert dense(torch, module) == DENSE
