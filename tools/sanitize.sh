#!/bin/sh
# Usage: sanitize.sh PYTHON [TOOL...]
# Runs plait's kernels under compute-sanitizer's tools, by default memcheck and racecheck.
# Needs a GPU and the CUDA toolkit.
set -eu
python=$1
shift
# With no pool, each array is an allocation of its own, so that a read past its end shows.
export PLAIT_REQUIRE_GPU=1 PLAIT_TEST_WITHOUT_POOL=1
for tool in ${*:-memcheck racecheck}; do
    # racecheck reports hazards inside kernels of cuSPARSE, cuBLAS and CuPy, which are not ours to mend.
    others=$([ "$tool" = memcheck ] || printf -- '--kernel-name-exclude kns=%s ' cusparse nvjet cupy_nonzero)
    # The sanitizer keeps the Python frames of each launch, and so a call's operands, which one test watches.
    compute-sanitizer --tool "$tool" $others --error-exitcode 1 \
        "$python" -m pytest -q -m gpu -k 'not (test_kernels and cusparse) and not garbage_collector' \
        tests/sparse/backends --ignore tests/sparse/backends/test_cusparse.py \
        tests/sparse/test_views.py::test_triangles_of_any_shape \
        tests/sparse/test_spmm.py::test_a_plan_takes_other_layouts tests/sparse/test_multiply.py::test_views \
        tests/sparse/test_multiply.py::test_against_dense tests/sparse/test_multiply.py::test_no_entries \
        tests/sparse/test_matrix.py::test_raw_arrays_in_any_order_with_duplicates \
        tests/tensor/test_kernels.py tests/tensor/sparse/test_expressions.py::test_named_expressions \
        tests/sparse/test_single_calls.py::test_sums_and_products_of_each_type \
        tests/sparse/entries tests/linalg/test_preconditioners.py tests/linalg/test_spectra.py::test_expm_multiply \
        tests/linalg/test_multigrid.py::test_a_few_iterations_in_every_type \
        tests/linalg/test_multigrid.py::test_incomplete_blocks_fixed_unknowns_and_repeated_modes \
        tests/linalg/test_systems.py::test_solves_in_the_type_of_its_operands \
        tests/sparse/test_batches.py tests/sparse/test_source_order.py \
        tests/engine/test_blocks.py tests/blocks/test_einsum.py::test_many_small_blocks \
        tests/engine/test_program.py tests/engine/test_new_extents.py::test_only_the_first_extents_are_prepared \
        tests/engine/test_sparse_contractions.py::test_each_call_sees_new_values_operands_and_scalars
done
