from string import ascii_lowercase

import numpy as np
import scipy.sparse

import plait
from tests.helpers import host, random_sparse, random_values
from tests.tensor.helpers import assert_einsum

# A sparse operand's subscripts are in capitals.
NAMED = [
    "IJ,jk,kl->il",
    "IJ,ajb->aib",
    "IJ,ik,jk->ij",
    "i,IJ,j->",
    "IJ,IJ->",
    "IJ,ij->",
    "IJ,j->i",
    "i,IJ->j",
    "IJ->i",
    "IJ->j",
    "IJ->",
    "IJ,jk->k",
    "IJ->ji",
    "II->i",
    "II->",
    "IJ,JK->ik",
    "IJ,KJ->ki",
    "IJ,JK,KL->il",
    "IJ,JK,KI->",
    "IJ,JK,IK->ik",
    "IJ,JI->ij",
    "IJ,ij->ji",
    "i,IJ,j->ij",
    "IJ,->ij",
    "IJ,JK,->ik",
    "IJ,ia,ak,jb,bk->ij",
    "IJ,ihk,jhk->ijh",
    "IJ,ih,jh,jhd->ihd",
    "IJ,ijk->ik",
    "IJ,KL,jl->ik",
    "IJ,KL->ijkl",
    "IJ,KL->ik",
    "IJ,IK,IL->jkl",
    "IJ,IK,IL,JK,JL,KL->",
]


def mixed_operands(rng, subscripts, extents, dtype="float64", density=0.4):
    """SciPy's matrices and NumPy's arrays. `extents` is a number, or gives one for each label."""
    extent_of = extents.get if isinstance(extents, dict) else lambda label: extents
    shapes = [(term, [*map(extent_of, term.lower())]) for term in subscripts.partition("->")[0].split(",")]
    return [
        random_sparse(rng, shape, dtype, density) if term.isupper() else np.asarray(random_values(rng, shape, dtype))
        for term, shape in shapes
    ]


def unequal_extents(subscripts):
    square = "II" in subscripts or "JI" in subscripts
    return 6 if square else dict(zip(ascii_lowercase, [3, 9, 2, 3, 2, 2, 2, 2, 7, 6, 5, 4], strict=False))


def random_mixed_expression(rng, most_operands=5, extents=(1, 2, 3, 4, 5, 7)):
    labels = [*ascii_lowercase[: rng.integers(2, 7)]]
    terms = []
    for place in range(rng.integers(1, most_operands + 1)):
        size = 2 if (is_sparse := not place or rng.random() < 0.4) else rng.integers(0, 4)
        term = "".join(rng.choice(labels, size, size > len(labels) or rng.random() < 0.1))
        terms.append(term.upper() if is_sparse else term)
    used = rng.permutation(sorted({*"".join(terms).lower()}))
    output = used[:2] if rng.random() < 0.4 else [label for label in used if rng.random() < 0.4]
    return f"{','.join(rng.permutation(terms))}->{''.join(output)}", {
        label: int(rng.choice(extents)) for label in labels
    }


def placed(place, operands):
    return [place.matrix(each) if scipy.sparse.issparse(each) else place.array(each) for each in operands]


def dense_of(operand):
    operand = operand.to_scipy() if isinstance(operand, plait.SparseMatrix) else operand
    return operand.toarray() if scipy.sparse.issparse(operand) else host(operand)


def dense_only(operands):
    return [each for each in operands if not isinstance(each, plait.SparseMatrix)]


def einsum(planned, subscripts, *operands, **options):
    if not planned:
        return plait.einsum(subscripts.lower(), *operands, **options)
    with plait.plan(plait.einsum, subscripts.lower(), *operands, tune=False, **options) as plan:
        return plan(*dense_only(operands), out=options.get("out"))


def marks(matrix):
    return scipy.sparse.csr_array((np.ones(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape).toarray()


def expected_entries(subscripts, sources):
    """Where a sparse result stores something. None for a dense one."""
    inputs, output = subscripts.split("->")
    sparse = [
        (term.lower(), marks(each)) for term, each in zip(inputs.split(","), sources, strict=True) if term.isupper()
    ]
    deciding = [pair for pair in sparse if set(pair[0]) == set(output)] or (
        sparse if len(sparse) == len(sources) else []
    )
    if len(output) != 2 or not deciding:
        return None
    return np.einsum(f"{','.join(term for term, _ in deciding)}->{output}", *(each for _, each in deciding)) > 0


def assert_mixed(found, subscripts, sources, **scalars):
    stored = expected_entries(subscripts, sources)
    assert isinstance(found, plait.SparseMatrix) == (stored is not None), subscripts
    if stored is not None:
        assert np.array_equal(marks(found.to_scipy()), stored), subscripts
        assert found.to_scipy().has_canonical_format
    assert_einsum(dense_of(found), subscripts.lower(), *map(dense_of, sources), **scalars)
