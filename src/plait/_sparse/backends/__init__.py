"""The back ends, in the order that `auto` tries them. A new one is a folder and a line here."""

from typing import Any

from plait._planning.choice import Backend
from plait._sparse.backends import cusparse, native, scipy, threads

# Each takes any problem of dense_result or sparse_result.
SPARSE_BACKENDS: dict[str, Backend[Any, Any]] = {
    "native": native.candidates,
    "cusparse": cusparse.candidates,
    "threads": threads.candidates,
    "scipy": scipy.candidates,
}
HOST_BACKENDS = ("threads", "scipy")
