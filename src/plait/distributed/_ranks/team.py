"""The ranks of a communicator, and how they agree that a call may go on."""

from __future__ import annotations

import hashlib
import itertools
import threading
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from operator import itemgetter
from typing import Any, NoReturn, TypeAlias

from plait._errors import DeviceError, InvalidTypeError, InvalidValueError, OutOfMemoryError, PlaitError
from plait._runtime.devices import CPU, all_gpus
from plait._runtime.host.launcher import ranks_on_host
from plait.distributed._ranks.job import (
    JobError,
    aborting_if_stuck,
    before_leaving,
    mpi,
    refuse_forked_process,
    require_running,
    world,
)

Facts: TypeAlias = dict[str, object]  # what must be the same on every rank, by name


class RankError(PlaitError, RuntimeError):
    """A rank met an error that is not one of plait's."""


_teams: list[Team] = []  # in use
_freed: list[Team] = []  # by this rank, but not yet by all
_freeing = threading.Lock()

_NO_RANK = -1
_POLL_SECONDS = 0.005  # MPI's own wait would keep a core busy for as long as the other ranks work


class Team:
    """A team talks on a copy of the user's communicator, so that its messages and the user's never meet."""

    def __init__(self, given: Any) -> None:
        self.given, self.comm = given, given.Dup()
        self.rank: int = given.rank
        self.size: int = given.size
        on_host = given.Split_type(mpi().COMM_TYPE_SHARED)
        # The launcher also counts the ranks outside this communicator, if it is one that plait knows.
        self.ranks_on_host, self._rank_on_host = max((on_host.size, on_host.rank), ranks_on_host(), key=itemgetter(0))
        on_host.Free()
        self.next_number = partial(next, itertools.count(1))  # names a matrix or a plan alike on every rank
        self._in_a_call = threading.RLock()
        self._is_freed, self._gave_notice, self._absent_rank = False, False, _NO_RANK
        self._notice: tuple[Any, array[int]] | None = None  # that this rank leaves, while it is on its way

    def device_for(self, asked: Any, data_device: int) -> Any:
        """Resolves `device=`. For data on the CPU, "cuda" and "auto" deal a host's GPUs out to its ranks."""
        if data_device != CPU or str(asked) not in ("cuda", "auto"):
            return asked
        try:
            return f"cuda:{self._rank_on_host % len(all_gpus())}"
        except PlaitError:
            return asked  # which then falls to the CPU, or says why there is no GPU

    def ranks_sharing(self, gpu_uuid: bytes | None) -> int:
        """Counts the ranks that share the memory of this rank's GPU, or of its host. It is collective."""
        everyones = self.comm.allgather(gpu_uuid)
        return everyones.count(gpu_uuid) if gpu_uuid else self.ranks_on_host

    @contextmanager
    def collective_errors(self, doing: str) -> Iterator[Facts]:
        """Runs a block that waits for no other rank. If it fails on any, or their facts differ, all raise alike."""
        self._require_the_others(doing)
        if not self._in_a_call.acquire(blocking=self.size == 1):
            raise JobError(
                f"{doing} began while another thread was in a call on this communicator, so the ranks might pair "
                "different calls; give each thread a communicator of its own, from comm.Dup()"
            )
        facts: Facts = {"the call": doing}
        try:
            yield facts
        except Exception as error:
            self._agree(facts, error)
        except KeyboardInterrupt:
            with suppress(PlaitError):
                self._agree(facts, RankError("the call was interrupted"))
            raise
        else:
            self._agree(facts, None)
        finally:
            self._in_a_call.release()

    def _require_the_others(self, doing: object) -> None:
        require_running()
        if self._is_freed:
            raise InvalidValueError(f"{doing} needs its communicator, which has been freed")
        if self.size > 1:
            refuse_forked_process()
        if self._absent_rank != _NO_RANK:
            raise JobError(
                f"{doing} needs rank {self._absent_rank}, which has ended its program or freed the communicator. "
                "Every rank, even one with no rows, must make the same calls in the same order."
            )

    def _agree(self, facts: Facts, error: Exception | None) -> None:
        mark = int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=7).digest())
        highest = array("q", (error is not None, mark, -mark, _NO_RANK))
        # Only a nonblocking reduction pairs with that of `give_notice`. Within `map`, Ctrl-C cannot drop its request.
        next(map(mpi().Request.Wait, map(self.comm.Iallreduce, [mpi().IN_PLACE], [highest], [mpi().MAX])))
        if highest[3] != _NO_RANK:
            self._absent_rank = highest[3]
            self._require_the_others(facts["the call"])
        if highest[0]:
            failures = self.comm.allgather(error and _portable(error))
            rank, (kind, message) = next((rank, each) for rank, each in enumerate(failures) if each)
            others = sum(map(bool, failures)) - 1
            raise kind(f"on rank {rank}{f' (and {others} more)' * bool(others)}: {message}") from error
        if highest[1] != -highest[2]:
            raise _disagreement(self.comm.allgather({name: str(value) for name, value in facts.items()}))

    def refuse(self, error: PlaitError) -> NoReturn:
        """Raises `error` on all ranks. It is collective, and pairs with the first agreement of any call of theirs."""
        with self.collective_errors("a call"):
            raise error

    def give_notice(self) -> None:
        """Tells the others that this rank leaves, without waiting. It takes the place of their next agreement."""
        if self.size > 1 and self._absent_rank == _NO_RANK and not self._gave_notice:
            self._gave_notice = True
            highest = array("q", (False, -1, -1, self.rank))  # below any mark
            self._notice = self.comm.Iallreduce(mpi().IN_PLACE, highest, mpi().MAX), highest

    def is_notice_taken(self) -> bool:
        if self._notice and self._notice[0].Test():
            highest, self._notice = self._notice[1], None
            if highest[1] >= 0:  # some rank was in a call. Otherwise all may go on, as in a later exit handler.
                self._absent_rank = highest[3]
        return not self._notice

    def free(self) -> None:
        self._is_freed = True
        self.give_notice()
        with _freeing:
            _teams.remove(self)
            _freed.append(self)
            for team in [each for each in _freed if each.is_notice_taken()]:
                _freed.remove(team)
                team.comm.Free()


def _leave_all() -> None:
    """Tells every team that this rank leaves. If it skipped a call, the others would otherwise wait in it."""
    for team in _teams:
        team.give_notice()
    while [team for team in (*_teams, *_freed) if not team.is_notice_taken()]:
        time.sleep(_POLL_SECONDS)


def comparable(scalar: complex) -> str:
    """Spells a number for `Facts`, so that equal ones read alike, whatever their types."""
    return repr(scalar + 0 if scalar.imag else scalar.real + 0).removesuffix(".0")


def _portable(error: Exception) -> tuple[type[Exception], str]:
    """Gives the class and message that all ranks raise. With several classes, an `except` might stop only some."""
    if isinstance(error, PlaitError):
        is_portable = type(error).__module__ in (PlaitError.__module__, __name__)
        return type(error) if is_portable else DeviceError, str(error)
    return OutOfMemoryError if isinstance(error, MemoryError) else RankError, f"{type(error).__name__}: {error}"


def _disagreement(everyones: list[dict[str, str]]) -> InvalidValueError:
    first = everyones[0]
    rank, other = next((rank, facts) for rank, facts in enumerate(everyones) if facts != first)
    name = next(name for name in (*first, *other) if first.get(name) != other.get(name))
    return InvalidValueError(
        f"the ranks disagree about {name}: rank 0 has {first.get(name)}, but rank {rank} has {other.get(name)}. "
        "Every rank, even one with no rows, must make the same calls in the same order, with the same types."
    )


@cache
def _team_key() -> int:
    return mpi().Comm.Create_keyval(delete_fn=lambda comm, key, team: team.free())


def checked_comm(comm: Any) -> Any:
    require_running()
    if comm is None:
        return world()
    if not isinstance(comm, mpi().Intracomm) or not comm:
        found = "null, or joins two groups" if isinstance(comm, mpi().Comm) else f"a {type(comm).__name__}"
        raise InvalidTypeError(f"comm is {found}; pass a communicator of mpi4py that has this rank")
    return comm


def team_of(comm: Any) -> Team:
    """Gives a communicator's team. The first call for each communicator is collective."""
    try:
        comm = checked_comm(comm)
    except InvalidTypeError as error:
        if isinstance(comm, mpi().Comm) and not comm:
            raise  # this rank is no member, so none waits for it
        refuse_without_team(error)
    if not (team := comm.Get_attr(_team_key())):
        if comm.size > 1:
            refuse_forked_process()
            before_leaving(_leave_all)
        comm.Set_attr(_team_key(), team := Team(comm))
        _teams.append(team)
    return team


def refuse_without_team(error: PlaitError) -> NoReturn:
    """Refuses a call that names no team, on this rank's only one or the world's, where the others most likely wait."""
    shared = [team for team in _teams if team.size > 1]
    for team in shared:
        if len(shared) == 1 or team.given == mpi().COMM_WORLD:
            with aborting_if_stuck(error):
                team.refuse(error)
    raise error


def even_share(count: int, rank: int, size: int) -> slice:
    return slice(count * rank // size, count * (rank + 1) // size)
