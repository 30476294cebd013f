"""Takes the raw arrays out of other libraries' matrices, unchecked and, where the format allows, uncopied."""

from __future__ import annotations

import sys
from typing import Any, Literal, NamedTuple, TypeAlias

import scipy.sparse

from plait._errors import InvalidTypeError, InvalidValueError
from plait._matrix.building.checks import check_indptr
from plait._runtime.arrays import describe, framework_of, is_array_like, refuse_gradient
from plait._runtime.numbers.sparse_types import sum_dtype
from plait._runtime.numbers.subnormals import is_nonzero
from plait._runtime.places import Place
from plait._runtime.pytorch.private import internals

Format: TypeAlias = Literal["csr", "csc", "coo"]


class RawMatrix(NamedTuple):
    format: Format
    first: Any  # indptr, or the rows
    second: Any  # indices, or the columns
    data: Any
    shape: Any
    base: int = 0


def is_foreign_sparse(source: object) -> bool:
    return _is_cupy_sparse(source) or scipy.sparse.issparse(source) or _is_torch_sparse(source) or is_jax_sparse(source)


def raw_arrays(source: Any) -> RawMatrix:
    if isinstance(source, tuple):  # SciPy's raw arrays, if of one length, would pass for a dense matrix's rows
        raise InvalidTypeError(
            "a tuple is not a matrix. For (data, indices, indptr) use SparseMatrix.from_csr, for (data, (rows, "
            "columns)) SparseMatrix.from_coo, and for a dense matrix pass an array or a list of rows."
        )
    if is_foreign_sparse(source):
        _check_two_dimensions(tuple(source.shape))
        if is_jax_sparse(source):
            return _from_jax(source)
        return _from_torch(source) if _is_torch_sparse(source) else _from_scipy_like(source)
    if not framework_of(source) and not isinstance(source, list) and not is_array_like(source):
        raise InvalidTypeError(
            f"a {type(source).__name__} is not a matrix; pass a sparse matrix of SciPy, CuPy, PyTorch or JAX, or "
            "a dense one. For raw arrays use SparseMatrix.from_csr, and for a file plait.read_matrix."
        )
    return _from_dense(source)


def csr_arrays(source: Any) -> RawMatrix | None:
    """Gives the arrays of a CSR matrix of CuPy, or of PyTorch on a GPU, and None for anything else."""
    if _is_cupy_sparse(source):
        return raw_arrays(source) if source.format == "csr" else None
    is_csr = _is_torch_sparse(source) and source.is_cuda and source.layout is sys.modules["torch"].sparse_csr
    return raw_arrays(source) if is_csr else None


def _is_cupy_sparse(source: object) -> bool:
    module = sys.modules.get("cupyx.scipy.sparse")
    return module is not None and module.issparse(source)


def _is_torch_sparse(source: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.Tensor) and source.layout is not torch.strided


def is_jax_sparse(source: object) -> bool:
    module = sys.modules.get("jax.experimental.sparse")
    return module is not None and isinstance(source, (module.BCOO, module.BCSR))


def _check_two_dimensions(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise InvalidValueError(f"a matrix has two dimensions, but this has shape {shape}; reshape it first")


def _from_scipy_like(source: Any) -> RawMatrix:
    if source.format == "dia" and _is_cupy_sparse(source):
        source = source.tocsc()
    if source.format in ("csr", "csc"):
        return RawMatrix(source.format, source.indptr, source.indices, source.data, source.shape)
    if source.format == "lil" and [*map(len, source.rows)] != [*map(len, source.data)]:
        raise InvalidValueError("the LIL matrix is not valid: its rows and its data differ in length")
    try:
        source = source.tocoo(copy=False)
    except ValueError as error:
        raise InvalidValueError(f"the {source.format.upper()} matrix is not valid: {error}") from None
    return RawMatrix("coo", source.row, source.col, source.data, source.shape)


def _from_torch(tensor: Any) -> RawMatrix:
    refuse_gradient(tensor)
    tensor, shape, layout = tensor.detach(), tuple(tensor.shape), str(tensor.layout).removeprefix("torch.")
    if not layout.startswith("sparse_") or tensor.dense_dim():
        raise InvalidTypeError(
            f"the tensor is {layout} with dense dimensions, but both of a matrix's must be sparse; "
            "convert it with .to_dense()"
        )
    if layout == "sparse_coo":
        rows, columns = internals().coo_indices(tensor)
        return RawMatrix("coo", rows, columns, internals().coo_values(tensor), shape)
    by_rows = layout in ("sparse_csr", "sparse_bsr")
    starts = tensor.crow_indices() if by_rows else tensor.ccol_indices()
    listed = tensor.col_indices() if by_rows else tensor.row_indices()
    if layout in ("sparse_bsr", "sparse_bsc"):
        return _from_torch_blocks(tensor, starts, listed, by_rows)
    return RawMatrix("csr" if by_rows else "csc", starts, listed, tensor.values(), shape)


def _from_torch_blocks(tensor: Any, starts: Any, listed: Any, by_rows: bool) -> RawMatrix:
    """Gives every position of each block, as for SciPy's blocks. PyTorch's own conversions may drop the zeros."""
    torch, blocks = sys.modules["torch"], tensor.values()
    check_indptr(starts.cpu().numpy(), len(blocks), base=0)
    numbers, down, across = (torch.arange(extent, device=tensor.device) for extent in blocks.shape)
    compressed = torch.searchsorted(starts.long(), numbers, right=True) - 1
    rows, columns = (compressed, listed.long()) if by_rows else (listed.long(), compressed)
    rows, columns = rows[:, None, None] * len(down) + down[:, None], columns[:, None, None] * len(across) + across
    arrays = (each.expand(blocks.shape).reshape(-1) for each in (rows, columns, blocks))
    return RawMatrix("coo", next(arrays), next(arrays), next(arrays), tuple(tensor.shape))


def _from_jax(source: Any) -> RawMatrix:
    """Leaves out the padding, whose indices lie past the shape. Only the data may be traced."""
    jax = sys.modules["jax"]
    with jax.ensure_compile_time_eval():
        source = jax.tree.map(lambda leaf: leaf if leaf is source.data else leaf.astype(int), source)  # no extent wraps
        source = source.to_bcoo() if hasattr(source, "indptr") else source
        if count := source.n_batch:  # such an axis may be broadcast
            batch = source.shape[:count]
            source = jax.tree.map(lambda leaf: jax.numpy.broadcast_to(leaf, batch + leaf.shape[count:]), source)
        if count or source.n_dense:
            source = source.update_layout(n_batch=0, n_dense=0)
        (rows, columns), data = source.indices.T, source.data
        if not isinstance(rows, jax.core.Tracer):  # which is refused later
            is_stored = (rows < source.shape[0]) & (columns < source.shape[1])
            if not is_stored.all():
                rows, columns, data = rows[is_stored], columns[is_stored], data[is_stored]
    return RawMatrix("coo", rows, columns, data, source.shape)


def _from_dense(source: Any) -> RawMatrix:
    dense = describe(source, "the matrix")
    _check_two_dimensions(dense.shape)
    place = Place.on(dense.device, dense)
    with place.allocating("reading a dense matrix"):
        array = place.fetch(dense)
        rows, columns = (is_nonzero(array) if place.gpu else array.astype(sum_dtype(array.dtype), copy=False)).nonzero()
        data = array[rows, columns]
        place.wait()
    return RawMatrix("coo", rows, columns, data, dense.shape)
