"""The handler that XLA calls for each of plait's operations, through its C interface (`xla/ffi/api/c_api.h`)."""

from __future__ import annotations

import ctypes
import re
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from ctypes import CFUNCTYPE, Structure, c_char_p, c_int, c_size_t, c_void_p
from functools import cache, partial
from itertools import count
from operator import attrgetter
from pathlib import Path
from typing import Any, Protocol, TypeAlias
from weakref import ref

import jax
import numpy as np
from jax.interpreters import mlir

from plait._errors import PlaitError
from plait._runtime.hook import is_jax_tracing
from plait._runtime.jax_private import keep_with_executable, require_tracing, too_new

_MAJOR, _MINOR = 0, 1  # the oldest version with these structures
_CANCELLED, _UNKNOWN, _OUT_OF_MEMORY = 1, 2, 8
_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}  # their names for lowering, and for handlers

# All of memory, by words. A field takes a tenth of the time to read that it would through a ctypes structure.
_WORDS = memoryview((ctypes.c_char * (1 << 60)).from_address(0)).cast("B").cast("Q")

# The places of fields, in words.
EXTENSION, API, CONTEXT, ATTRIBUTES = 1, 2, 3, 20  # of a call
OPERAND_COUNT, OPERANDS, RESULT_COUNT, RESULTS = 7, 9, 12, 14
DATA, VALUE, METADATA, VERSION = 3, 1, 3, 3  # of a buffer, a scalar, the extension that asks for metadata, and that
CREATE_ERROR, GET_STREAM, GET_DEVICE = 6, 10, 23  # of the API


def _arguments(**fields: Any) -> Any:
    """Gives the structure that one of the API's functions takes. Each starts with its size and its extensions."""
    listed = [("struct_size", c_size_t), ("extension", c_size_t), *fields.items()]
    return type("Arguments", (Structure,), {"_fields_": listed})


ErrorArguments = _arguments(message=c_char_p, code=c_int)
StreamArguments = _arguments(context=c_size_t, stream=c_size_t)
DeviceArguments = _arguments(context=c_size_t, ordinal=ctypes.c_int32)
_Function = ctypes.PYFUNCTYPE(c_void_p, c_void_p)  # they are too short to let go of the GIL for


ByAddress: TypeAlias = Callable[[list[int]], bool]  # it gives False where it cannot do the work


class Work(Protocol):
    by_address: dict[int, ByAddress]  # what the handler tries first, on each stream

    def __call__(self, addresses: list[int], stream: int, find_device: Callable[[], int] | None, /) -> None:
        """Gets the operands' addresses and then the result's. On the host there is no device to find."""


_by_key: dict[int, Any] = {}  # weak references, which are quicker to follow than a `WeakValueDictionary`
_keys, _registering = count(), threading.Lock()


class _Thread:
    """This serves one thread's calls, for one platform."""

    def __init__(self, handler: _Handler) -> None:
        self._handler, self._on_gpu, self._api = handler, handler.on_gpu, handler.api
        self._asking = StreamArguments(ctypes.sizeof(StreamArguments))
        self._question = ctypes.addressof(self._asking)

    def serve(self) -> Generator[int | None, int, None]:
        """Takes call frames, and yields XLA's error for each, or None.

        ctypes prints an exception and returns rubbish. A function meets a pending Ctrl-C before its first `try`, but a
        generator resumes within one.
        """
        error, raised = None, None
        while True:
            try:
                if raised:
                    error, raised = self._error(raised), None
                while True:
                    error = self._run((yield error) >> 3)
            except GeneratorExit:
                return
            except BaseException as caught:
                raised = caught

    def _run(self, call: int) -> int | None:
        words, api = _WORDS, self._api
        if not api:
            table = words[call + API] >> 3
            api |= {place: _Function(words[table + place]) for place in (CREATE_ERROR, GET_STREAM, GET_DEVICE)}
        if extension := words[call + EXTENSION] >> 3:  # XLA asks what the handler is
            words[(words[extension + METADATA] >> 3) + VERSION] = _MAJOR | _MINOR << 32
            return None
        key = words[words[(words[words[call + ATTRIBUTES] >> 3] >> 3) + VALUE] >> 3]
        first, addresses = words[call + OPERANDS] >> 3, []
        for buffer in words[first : first + words[call + OPERAND_COUNT]]:
            addresses.append(words[(buffer >> 3) + DATA])
        if words[call + RESULT_COUNT]:
            addresses.append(words[(words[words[call + RESULTS] >> 3] >> 3) + DATA])
        if not self._on_gpu:
            return self._handler.run(_by_key[key](), addresses, 0, None)
        self._asking.context = words[call + CONTEXT]
        if error := api[GET_STREAM](self._question):
            return error
        work, stream = _by_key[key](), self._asking.stream
        if (quick := work.by_address.get(stream)) and quick(addresses):
            return None
        return self._handler.run(work, addresses, stream, self._find_device)

    def _find_device(self) -> int:
        asking = DeviceArguments(ctypes.sizeof(DeviceArguments), 0, self._asking.context)
        if self._api[GET_DEVICE](ctypes.addressof(asking)):
            raise too_new("XLA does not say on which GPU it runs")
        return asking.ordinal

    def _error(self, raised: BaseException) -> int:
        code = _OUT_OF_MEMORY if isinstance(raised, MemoryError) else _UNKNOWN
        name = "plait" if isinstance(raised, PlaitError) else f"plait met {type(raised).__name__}"
        message = f"{name}: {raised}".encode(errors="replace")
        asking = ErrorArguments(
            ctypes.sizeof(ErrorArguments), 0, message, code if isinstance(raised, Exception) else _CANCELLED
        )
        return self._api[CREATE_ERROR](ctypes.addressof(asking))


class _Handler(threading.local):
    """Calling it resumes this thread's generator, with no Python function in between."""

    __call__ = property(attrgetter("_send"))

    def __init__(self, on_gpu: bool, api: dict[int, Any]) -> None:
        """`api` gets XLA's functions at the first call of any thread."""
        self.on_gpu, self.api, self._idle = on_gpu, api, list[Any]()
        self._send = self._started()

    def _started(self) -> Any:
        next(generator := _Thread(self).serve())
        return generator.send

    def run(self, work: Work, *arguments: Any) -> Any:
        """Runs work that may call the user's code, such as `progress`, and so may lead to this handler again."""
        running = self._send
        try:
            self._send = self._idle.pop() if self._idle else self._started()
            with jax.core.eval_context() if is_jax_tracing() else nullcontext():
                work(*arguments)
        finally:
            if self._send is not running:
                self._idle.append(self._send)
            self._send = running


def _require_known_interface() -> None:
    require_tracing()
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    if (major := re.findall(r"#define XLA_FFI_API_MAJOR (\d+)", header)) != [str(_MAJOR)]:
        raise too_new(f"its interface for foreign functions has the major version {', '.join(major)}")


@cache
def target_for(platform: str) -> tuple[str, Any]:
    """Registers the handler, and gives its name in XLA, and the callback that must stay alive."""
    _require_known_interface()
    callback = CFUNCTYPE(c_void_p, c_size_t)(_Handler(platform != "cpu", {}))
    try:
        jax.ffi.register_ffi_target("plait", jax.ffi.pycapsule(callback), platform=platform)
    except RuntimeError as error:
        raise too_new(error) from None
    return "plait", callback


def custom_call(work: Work, platform: str, context: Any, values: Sequence[Any], **options: Any) -> Sequence[Any]:
    """Lowers a call of the work, which the handler finds by an attribute for as long as the executable lives."""
    with _registering:
        lowering, key = jax.ffi.ffi_lowering(target_for(platform)[0], **options), next(_keys)
    _by_key[key] = ref(work, partial(_by_key.pop, key))
    keep_with_executable(context, work)
    return lowering(context, *values, key=np.int64(key))


def register_lowering(primitive: Any, lower: Callable[..., Sequence[Any]]) -> None:
    """`lower` takes the platform first."""
    for name, platform in _PLATFORMS.items():
        mlir.register_lowering(primitive, partial(lower, platform), platform=name)
