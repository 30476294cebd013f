"""`plait.linalg` on a distributed matrix."""

from types import SimpleNamespace

import numpy as np
import pytest

import plait
from plait import distributed, linalg
from plait.distributed._matrix import solving
from plait.distributed._ranks.team import Team
from tests.helpers import counted_calls, host, refused
from tests.linalg.problems import Counter, assert_solves, convection, in_type, poisson, right_side

every_method = pytest.mark.parametrize("name", ["cg", "minres", "bicgstab", "gmres"])


def whole(world, x):
    return np.concatenate(world.allgather(host(x)))


@every_method
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_it_takes_the_steps_of_one_process(place, world, name, dtype):
    source = in_type((poisson if name in ("cg", "minres") else convection)(9), dtype)
    a, b = distributed.matrix(source[distributed.share(81)], device=place.device), right_side(source)
    method, own = getattr(linalg, name), place.array(b[a.own_rows])
    for view, other in [(a, source), ((2 * a).H, 2 * source.conj().T)]:
        x, info = method(view, own, maxiter=2, rtol=0, M=linalg.jacobi(view))
        np.testing.assert_allclose(
            whole(world, x), method(other, b, maxiter=2, rtol=0, M=linalg.jacobi(other))[0], atol=1e-12
        )
        assert info == 2
    x, info = method(a, own * 1e-200, rtol=1e-9, M=linalg.ilu0(a))
    assert_solves(source, (1e200 * whole(world, x), info), b, 1e-9)


@every_method
def test_a_rank_may_have_no_rows(place, world, name):
    rows = slice(0, 25 * (world.rank == 0))
    a = distributed.matrix(poisson(5)[rows], device=place.device)
    x, info = getattr(linalg, name)(a, np.ones(25)[rows], M=linalg.jacobi(a))
    assert_solves(poisson(5), (whole(world, x), info), np.ones(25), 1e-5)


def test_multigrid_of_each_ranks_block(place, world):
    source = poisson(24)
    a, b = distributed.matrix(source[distributed.share(576)], device=place.device), right_side(source)
    (m := linalg.amg(a, np.ones(576)[a.own_rows])).update()
    x, info = linalg.cg(a, place.array(b[a.own_rows]), rtol=1e-8, maxiter=40, M=m)
    assert_solves(source, (whole(world, x), info), b, 1e-8)


def test_the_ranks_agree_once_for_many_products(place, monkeypatch):
    a = distributed.matrix(poisson(200, 1)[distributed.share(200)], device=place.device)
    agreements, products = (
        counted_calls(monkeypatch, Team, "_agree"),
        counted_calls(monkeypatch, solving.Exchange, "running"),
    )
    assert linalg.cg(a, right_side(poisson(200, 1))[a.own_rows], rtol=1e-10)[1] == 0
    assert len(products) >= max(200, 4 * len(agreements))


@every_method
@pytest.mark.parametrize("where", ["arguments", "preconditioner", "callback", "product"])
def test_an_error_on_one_rank_is_raised_on_all(place, world, last, monkeypatch, name, where):
    a, counter = distributed.matrix(poisson(6)[distributed.share(36)], device=place.device), Counter()
    b, method = place.array(right_side(poisson(6))[a.own_rows]), getattr(linalg, name)

    def failing(place_of_fault, result):
        counter.calls += where == place_of_fault
        if last(counter.calls > 3 and where == place_of_fault, False):
            raise ZeroDivisionError
        return result

    exchange = solving.Exchange

    def failing_exchange(team, place, outgoing, *spans):
        made = exchange(team, place, outgoing, *spans)
        return failing("product", made) if outgoing.any() or world.size == 1 else made  # else it is the stand-in

    monkeypatch.setattr(solving, "Exchange", failing_exchange)
    m = SimpleNamespace(shape=(len(b), len(b)), matvec=lambda r: failing("preconditioner", r))
    with pytest.raises(plait.PlaitError, match=f"on rank {world.size - 1}: (ZeroDivisionError|A has shape)"):
        method(a, b[last(where == "arguments", 0) :], M=m, callback=lambda x: failing("callback", x))
    monkeypatch.undo()
    assert method(a, b)[1] == 0


def test_the_ranks_must_ask_the_same(a, x, last, disagreement):
    with disagreement("the goal"):
        linalg.cg(a, x, rtol=last(1e-3, 1e-4))
    with disagreement("the method"):
        last(linalg.cg, linalg.bicgstab)(a, x)


def test_a_preconditioner_that_one_rank_lacks_fails_on_all(world):
    a = distributed.matrix(np.diag([1.0, 1, 1, 1, 1, 0])[distributed.share(6)])
    with refused(ValueError, f"on rank {world.size - 1}: Jacobi divides"):
        linalg.jacobi(a)


def test_the_other_functions_refuse(a, x):
    for call in (lambda: linalg.solve(a, x), lambda: linalg.eigsh(a), lambda: linalg.lsmr(a, x)):
        with refused(TypeError, "only cg, minres, bicgstab and gmres"):
            call()
