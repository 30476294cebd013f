"""The functions beside einsum, tensordot and transpose that cotengra and quimb look up for `backend="plait"`.

They are registered with autoray, and so need not be public. Each leaves the work to the array's own library.
"""

from collections.abc import Sequence
from operator import methodcaller
from typing import Any

import numpy as np

from plait._errors import InvalidTypeError


def register_with(autoray: Any) -> None:
    def by_its_library(name: str, model: Any, *arguments: Any, **options: Any) -> Any:
        if (library := autoray.infer_backend(model)) == "plait":
            raise InvalidTypeError(f"autoray's {name} takes dense arrays, but this is a {type(model).__name__}")
        return autoray.do(name, *arguments, like=library, **options)

    def stack(arrays: Sequence[Any], *axis: int, **options: Any) -> Any:
        return by_its_library("stack", arrays[0], arrays, *axis, **options)

    functions = {
        "stack": stack,  # for the slices of an index of the result
        "array": lambda given: given if hasattr(given, "shape") else np.asarray(given),  # for a network of one tensor
        "conj": methodcaller("conj"),
        # These three are for strip_exponent.
        "abs": abs,
        "max": methodcaller("max"),
        "log10": lambda number: by_its_library("log10", number, number),
    }
    for name, function in functions.items():
        autoray.register_function("plait", name, function)
