"""Every kernel compiles for the oldest and the newest GPU that the installed NVRTC serves. No GPU is needed."""

import pytest

from plait._kernels import sources
from tests.compiling import assert_compiles
from tests.sparse.instances import batches, decompositions, dense_results, entries, multigrid, solvers, sparse_results

pytest.importorskip("cuda.bindings", reason="`make kernels` installs NVRTC and runs these")

from plait._runtime.cuda import compiler

KINDS = dense_results, sparse_results, entries, solvers, multigrid, decompositions, batches
INSTANCES = [each for kind in KINDS for each in kind.INSTANCES]


def test_no_kernel_is_left_out():
    assert len(sources()) == sum(path.read_text().count("__global__") for path in set(sources().values()))
    of_einsum = {name for name, source in sources().items() if source.parent.name == "contractions"}
    assert set(sources()) - of_einsum == {instance.function for instance in INSTANCES}


@pytest.mark.parametrize("which", [0, -1], ids=["oldest", "newest"])
@pytest.mark.parametrize("instance", INSTANCES, ids=lambda instance: instance.instance)
def test_compiles(instance, which):
    if instance.function == "end_loop_if_stopped" and compiler.version() < (12, 4):
        pytest.skip("graphs have no loops yet")
    assert_compiles(instance, compiler.architectures()[which])
