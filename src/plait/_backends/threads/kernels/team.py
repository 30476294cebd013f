"""How threads share a job's tasks, through the board.

Each thread has a run of tasks, the same in every call, so that its part of the matrix stays in its cache. When that
is done it takes from the others' runs. The caller waits only for workers that have begun, so a late one costs nothing.
Whoever waits spins a little, and then sleeps.
"""

from typing import Any

from plait._backends.threads.board import (
    ACQUIRE,
    ASLEEP,
    AWAITED,
    DISMISSED,
    END_TASK,
    FUNCTION,
    IDLE,
    INVITED,
    JOB,
    LINE,
    LOCK,
    NEXT_TASK,
    RELEASE,
    STATE,
    THREADS,
    WORKING,
)
from plait._backends.threads.kernels.machine import (
    at,
    call,
    count_up,
    exchange,
    inlined,
    pause,
    peek,
    replace_if,
)

# 0.1 to 0.2 ms: it bridges the Python between two products, and takes little from another library's threads.
_SPINS = 4096


def lead(board: Any, function: int, job: int, tasks: int, threads: int) -> None:
    """Without a function, it dismisses the workers. One thread needs no board."""
    if threads == 1:
        for task in range(tasks):
            call(function, (job, task, 0))
        return
    board[FUNCTION], board[JOB], board[THREADS] = function, job, threads
    for thread in range(threads):
        line = _line(board, thread)
        line[NEXT_TASK], line[END_TASK] = tasks * thread // threads, tasks * (thread + 1) // threads
    for thread in range(1, threads):
        line = _line(board, thread)
        if exchange(at(line, STATE), INVITED if function else DISMISSED) == ASLEEP:
            call(board[RELEASE], (line[LOCK],))
    _work(board, 0)
    for thread in range(1, threads):
        state = at(_line(board, thread), STATE)
        if not replace_if(state, INVITED, IDLE) and _stays(state, WORKING) and replace_if(state, WORKING, AWAITED):
            call(board[ACQUIRE], (_line(board, 0)[LOCK], 1))


def serve(board: Any, thread: int) -> None:
    line = _line(board, thread)
    state = at(line, STATE)
    while peek(state) != DISMISSED:
        if _stays(state, IDLE) and replace_if(state, IDLE, ASLEEP):
            call(board[ACQUIRE], (line[LOCK], 1))
        elif replace_if(state, INVITED, WORKING):
            _work(board, thread)
            if exchange(state, IDLE) == AWAITED:
                call(board[RELEASE], (_line(board, 0)[LOCK],))


@inlined
def _line(board: Any, thread: int) -> Any:
    return at(board, (thread + 1) * LINE)


@inlined
def _stays(state: Any, value: int) -> bool:
    for _ in range(_SPINS):
        if peek(state) != value:
            return False
        pause()
    return True


@inlined
def _work(board: Any, thread: int) -> None:
    function, job, threads = board[FUNCTION], board[JOB], board[THREADS]
    for step in range(threads):
        line = _line(board, (thread + step) % threads)
        next_task, end = at(line, NEXT_TASK), line[END_TASK]
        while peek(next_task) < end:
            task = count_up(next_task)
            if task < end:
                call(function, (job, task, thread))
