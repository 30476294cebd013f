"""The handler that XLA calls for each of plait's operations, through its C interface (`xla/ffi/api/c_api.h`)."""

from __future__ import annotations

import ctypes
import re
import threading
from collections.abc import Callable, Generator
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from itertools import count
from operator import attrgetter
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakValueDictionary

import jax

from plait._errors import PlaitError
from plait._runtime.jax_private import require_tracing, too_new

_MAJOR, _MINOR = 0, 1  # the oldest version with these structures
_CANCELLED, _UNKNOWN, _OUT_OF_MEMORY = 1, 2, 8
_ON_THE_HOST = "cpu"


def _structure(**fields: Any) -> Any:
    """Each of XLA's structures starts with its size and a list of extensions."""
    listed = [("struct_size", c_size_t), ("extension", c_size_t), *fields.items()]
    return type("Structure", (Structure,), {"_fields_": listed})


def _list(name: str, **fields: Any) -> dict[str, Any]:
    """Gives the fields of a nested list. A flat structure is quicker to read."""
    own = {"struct_size": c_size_t, "extension": c_size_t, "size": c_int64, "types": c_void_p, **fields}
    return {f"{name}_{field}": kind for field, kind in own.items()}


class Scalar(Structure):
    _fields_ = (("dtype", c_int), ("value", POINTER(c_int64)))


class Metadata(Structure):
    _fields_ = (
        *(("struct_size", c_size_t), ("version_size", c_size_t), ("version_extension", c_size_t)),
        *(("major", c_int), ("minor", c_int), ("traits", ctypes.c_uint32)),
    )


class MetadataExtension(Structure):
    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_size_t), ("metadata", POINTER(Metadata)))


Buffer = _structure(dtype=c_int, data=c_size_t)
ErrorArguments = _structure(message=c_char_p, code=c_int)
StreamArguments = _structure(context=c_size_t, stream=c_size_t)
DeviceArguments = _structure(context=c_size_t, ordinal=ctypes.c_int32)
_Function = ctypes.PYFUNCTYPE(c_void_p, c_void_p)  # these are too short to let go of the GIL for
Api = _structure(
    version=c_size_t * 3, internal=c_void_p, create_error=_Function, unused=c_void_p * 3, get_stream=_Function,
    more_unused=c_void_p * 12, get_device=_Function,
)  # fmt: skip
CallFrame = _structure(
    api=c_size_t,
    context=c_size_t,
    stage=c_int,
    **_list("operands", buffers=POINTER(POINTER(Buffer))),
    **_list("results", buffers=POINTER(POINTER(Buffer))),
    **_list("attributes", names=c_void_p, values=POINTER(POINTER(Scalar))),
)


class Work(Protocol):
    def __call__(self, addresses: list[int], stream: int, find_device: Callable[[], int] | None, /) -> None:
        """Gets the operands' addresses and then the result's. On the host there is no device to find."""


_by_key, _keys = WeakValueDictionary[int, Work](), count()


def key_of(work: Work) -> int:
    """Gives the attribute by which the handler finds the work, for as long as someone holds that."""
    _by_key[key := next(_keys)] = work
    return key


class _Thread:
    """This serves one thread's calls, for one platform."""

    def __init__(self, on_gpu: bool, apis: list[Any]) -> None:
        self._on_gpu, self._apis = on_gpu, apis
        self._asking = StreamArguments(ctypes.sizeof(StreamArguments))
        self._question = ctypes.addressof(self._asking)

    def serve(self) -> Generator[int | None, int, None]:
        """Takes call frames, and yields XLA's error for each, or None.

        ctypes prints an exception and returns rubbish. A function meets a pending Ctrl-C before its first `try`, but a
        generator resumes within one.
        """
        error = None
        while True:
            try:
                while True:
                    error = self._run(CallFrame.from_address((yield error)))
            except GeneratorExit:
                return
            except BaseException as raised:
                error = self._error(raised)

    def _run(self, frame: Any) -> int | None:
        if not self._apis and frame.api:
            self._apis.append(Api.from_address(frame.api))
        if frame.extension:  # XLA asks what the handler is
            metadata = MetadataExtension.from_address(frame.extension).metadata[0]
            metadata.major, metadata.minor, metadata.traits = _MAJOR, _MINOR, 0
            return None
        work = _by_key[frame.attributes_values[0][0].value[0]]
        addresses = [each[0].data for each in frame.operands_buffers[: frame.operands_size]]
        if frame.results_size:
            addresses.append(frame.results_buffers[0][0].data)
        if not self._on_gpu:
            work(addresses, 0, None)
            return None
        self._asking.context = frame.context
        if not (error := self._apis[0].get_stream(self._question)):
            work(addresses, self._asking.stream, self._find_device)
        return error

    def _find_device(self) -> int:
        asking = DeviceArguments(ctypes.sizeof(DeviceArguments), 0, self._asking.context)
        if self._apis[0].get_device(ctypes.addressof(asking)):
            raise too_new("XLA does not say on which GPU it runs")
        return asking.ordinal

    def _error(self, raised: BaseException) -> int:
        code = _OUT_OF_MEMORY if isinstance(raised, MemoryError) else _UNKNOWN
        name = "plait" if isinstance(raised, PlaitError) else f"plait met {type(raised).__name__}"
        message = f"{name}: {raised}".encode(errors="replace")
        asking = ErrorArguments(
            ctypes.sizeof(ErrorArguments), 0, message, code if isinstance(raised, Exception) else _CANCELLED
        )
        return self._apis[0].create_error(ctypes.addressof(asking))


class _Handler(threading.local):
    """Calling it resumes this thread's generator, with no Python function in between."""

    __call__ = property(attrgetter("_send"))

    def __init__(self, on_gpu: bool, apis: list[Any]) -> None:
        next(generator := _Thread(on_gpu, apis).serve())
        self._send = generator.send


def _require_known_interface() -> None:
    require_tracing()
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    if (major := re.findall(r"#define XLA_FFI_API_MAJOR (\d+)", header)) != [str(_MAJOR)]:
        raise too_new(f"its interface for foreign functions has the major version {', '.join(major)}")


@cache
def target_for(platform: str) -> tuple[str, Any]:
    """Registers the handler, and gives its name in XLA, and the callback that must stay alive."""
    _require_known_interface()
    callback = CFUNCTYPE(c_void_p, c_size_t)(_Handler(platform != _ON_THE_HOST, []))
    try:
        jax.ffi.register_ffi_target("plait", jax.ffi.pycapsule(callback), platform=platform)
    except RuntimeError as error:
        raise too_new(error) from None
    return "plait", callback
