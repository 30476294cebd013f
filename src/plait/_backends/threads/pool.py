"""The workers: threads that stay in compiled code, and so never wait for the GIL. `kernels/team.py` has that code.

Numba's own pools would not do: one aborts when two threads call it, and another after a fork.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import cache

import numpy as np

from plait._backends.threads import board
from plait._backends.threads.code import address_of
from plait._backends.threads.jobs import Instance, Job, packed
from plait._runtime.host.thread_limits import thread_count

LEAD, SERVE = Instance("lead"), Instance("serve")
_WORK_A_THREAD = 8192  # in entries of a product with a vector: less would not repay the hand-over

_INT = ctypes.c_int64
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_release = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_release_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_Lead = ctypes.CFUNCTYPE(None, _INT, _INT, ctypes.c_char_p, _INT, _INT)
_Serve = ctypes.CFUNCTYPE(None, _INT, _INT)


@cache
def _lead() -> Callable[..., None]:
    return _Lead(address_of(LEAD))


class _Team:
    """A team has up to `size` threads, of which the caller is one."""

    def __init__(self, size: int) -> None:
        self.size = size
        memory = np.zeros((size + 2) * board.LINE, np.int64)
        aligned = memory[-memory.ctypes.data // memory.itemsize % board.LINE :]
        self._lines = aligned[: (size + 1) * board.LINE].reshape(size + 1, board.LINE)
        self._address = aligned.ctypes.data
        for slot, function in ((board.ACQUIRE, _acquire), (board.RELEASE, _release)):
            self._lines[0, slot] = ctypes.cast(function, ctypes.c_void_p).value or 0
        for line in self._lines[1:]:
            line[board.LOCK] = lock = _new_lock()
            _acquire(lock, 1)
            weakref.finalize(self, _free_held_lock, lock).atexit = False  # each worker holds the team
        self._workers: list[threading.Thread] = []

    def grow(self, threads: int) -> None:
        # The system may grant fewer threads. The others then take over the tasks of those that are missing.
        for number in range(len(self._workers) + 1, threads):
            arguments = number, threading.get_native_id()
            worker = threading.Thread(target=self._serve, args=arguments, name=f"plait-{number}", daemon=True)
            self._workers.append(worker)  # first, or Ctrl-C could give two workers one number
            try:
                worker.start()
            except RuntimeError:
                self._workers.pop()
                return

    def _serve(self, number: int, starter: int) -> None:
        if threading.get_native_id() != starter:  # under gevent a thread is a greenlet, and would block its starter
            _Serve(address_of(SERVE))(self._address, number)

    def run(self, function: int, job: bytes, tasks: int, threads: int) -> None:
        _lead()(self._address, function, job, tasks, threads)

    def dismiss(self) -> None:
        self.run(0, b"", 0, self.size)
        for worker in filter(threading.Thread.is_alive, self._workers):
            worker.join()


def _free_held_lock(lock: int) -> None:
    _release(lock)
    _free_lock(lock)


_team: _Team | None = None
_turn = threading.RLock()  # callers take turns, since each uses all the cores


def threads_for(work: int) -> int:
    """Says how many threads the work is worth. It is measured in entries of a product with a vector."""
    wanted = work // _WORK_A_THREAD
    return 1 if wanted < 2 else min(wanted, thread_count())


def run(function: int, job: Job, tasks: int, threads: int) -> None:
    """Calls the function with the job, each task's number and that of its thread, and returns when all are done."""
    global _team
    if (threads := min(threads, tasks)) < 2:
        return _lead()(0, function, packed(job), tasks, 1)
    with _turn:
        if not _team or _team.size < threads:
            _dismiss()
            _team = _Team(max(threads, thread_count()))
        _team.grow(threads)
        _team.run(function, packed(job), tasks, threads)


def _dismiss() -> None:
    global _team
    team, _team = _team, None
    if team:
        team.dismiss()


def _before_fork() -> None:
    """Stops the workers, so that neither process is left with any; each starts its own when it next needs them."""
    _turn.acquire()
    _dismiss()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_turn.release, after_in_child=_turn.release)
