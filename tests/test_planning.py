"""What `plait.plan` and its plans say of ordinary mistakes. Those with a distributed matrix run on the ranks."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse

import plait
from tests.helpers import refused

EYE = np.eye(2)


class Unhashable:
    __hash__ = None

    def __call__(self):
        raise AssertionError("it must not be called")


@pytest.mark.parametrize(
    ("first", "message"),
    [
        (plait.matrix(EYE), r"a SparseMatrix; write plait.plan\(plait.multiply, A, x\)"),
        (scipy.sparse.csr_array(EYE), "a csr_array"),
        (EYE, "a ndarray"),
        ([1, 2], "a list"),
        (Unhashable(), "a Unhashable"),
        ("ij,j", r"write plait.plan\(plait.einsum, 'ij,j', \*operands"),
        ("multiply", r"write plait.plan\(plait.multiply, A, x\)"),
        (np.einsum, "plan takes one of plait's operations first"),
        (plait.matrix, "the function matrix, which has no plan"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_the_first_argument_must_be_an_operation(first, message):
    with refused(TypeError, message):
        plait.plan(first, np.ones(2))


def test_arguments_that_do_not_fit_are_told_with_those_that_do():
    with refused(TypeError, r"missing a required argument: 'x'. They are \(a, x, /, \*, reduce="):
        plait.plan(plait.multiply, plait.matrix(EYE))
    with refused(TypeError, r"'constant'. They are .*, and plan adds tune, mutable, constants\.$"):
        plait.plan(plait.einsum, "ij", EYE, constant=[0])


@pytest.mark.parametrize(
    "arguments", [(plait.multiply, plait.matrix(EYE)), (plait.einsum, "ij")], ids=["SpMM", "einsum"]
)
def test_a_plan_is_no_matrix_and_cannot_be_copied(arguments):
    with plait.plan(*arguments, EYE, tune=False) as plan:
        for left, right in (plan, EYE), (EYE, plan):
            with refused(TypeError, r"as in plan\(x\)"):
                left @ right
        for copier in copy.copy, copy.deepcopy, pickle.dumps:
            with refused(TypeError, "make another with plait.plan"):
                copier(plan)


@pytest.mark.parametrize("kind", ["product", "sampled", "einsum", "sparse einsum"])
def test_a_misspelled_keyword_in_the_call_of_a_plan(kind):
    a, x = plait.matrix(np.eye(2)), np.ones((2, 2))
    operation, *operands = {
        "product": (plait.multiply, a, x),
        "sampled": (plait.sampled_multiply, a, x, x),
        "einsum": (plait.einsum, "ij->i", x),
        "sparse einsum": (plait.einsum, "ij,jk", a, x),
    }[kind]
    with refused(TypeError, "'bet'"):
        plait.plan(operation, *operands)(*(each for each in operands if each is x), bet=1)
