"""The ranks of a communicator, and how they agree that a call may go on."""

from __future__ import annotations

import hashlib
import itertools
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeAlias

from plait._errors import DeviceError, InvalidTypeError, InvalidValueError, OutOfMemoryError, PlaitError
from plait._runtime.devices import CPU, all_gpus, open_gpu
from plait._runtime.launcher import ranks_on_host

Facts: TypeAlias = dict[str, object]  # what must be the same on every rank, by name


class MissingMpiError(PlaitError, ImportError):
    pass


class RankError(PlaitError, RuntimeError):
    """A rank met an error that is not one of plait's."""


@cache
def mpi() -> Any:
    """Importing it starts MPI, so that waits for the first call."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise MissingMpiError(
            f"plait.distributed needs mpi4py and an MPI library, but: {str(error).splitlines()[0]}. Install the extra, "
            "`pip install '.[mpi]'`, and your system's MPI, such as `apt install openmpi-bin`, or `pip install mpich`."
        ) from error
    return MPI


_teams: list[Team] = []


class Team:
    """It talks on a copy of the user's communicator, so that its messages and the user's never meet."""

    def __init__(self, given: Any) -> None:
        self.given, self.comm = given, given.Dup()
        self.rank: int = given.rank
        self.size: int = given.size
        on_host = given.Split_type(mpi().COMM_TYPE_SHARED)
        # The launcher also counts the ranks outside this communicator, if it is one that plait knows.
        self.ranks_on_host, self._rank_on_host = max(
            (on_host.size, on_host.rank), ranks_on_host(), key=lambda count_and_rank: count_and_rank[0]
        )
        on_host.Free()
        self.next_number = partial(next, itertools.count(1))  # names a matrix or a plan alike on every rank

    def device_for(self, asked: Any, data_device: int) -> Any:
        """The option `device=`. For data on the CPU, "cuda" and "auto" deal a host's GPUs out to its ranks."""
        if data_device != CPU or str(asked) not in ("cuda", "auto"):
            return asked
        try:
            return f"cuda:{self._rank_on_host % len(all_gpus())}"
        except PlaitError:
            return asked  # which then falls to the CPU, or says why there is no GPU

    def ranks_sharing(self, device: int) -> int:
        """Collective. How many draw on the memory of this rank's device."""
        own = None if device == CPU else (mpi().Get_processor_name(), open_gpu(device).bus_id)
        everyones = self.comm.allgather(own)
        return everyones.count(own) if own else self.ranks_on_host

    @contextmanager
    def agreeing(self, doing: str) -> Iterator[Facts]:
        """Runs a block that waits for no other rank. If it fails on any, or their facts differ, all raise alike."""
        if not self.comm:
            raise InvalidValueError(f"{doing} needs its communicator, which has been freed")
        facts: Facts = {"the call": doing}
        try:
            yield facts
        except Exception as error:
            self._agree(facts, error)
        else:
            self._agree(facts, None)

    def _agree(self, facts: Facts, error: Exception | None) -> None:
        mark = int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=7).digest())
        highest = array("q", (error is not None, mark, -mark))
        self.comm.Allreduce(mpi().IN_PLACE, highest, mpi().MAX)
        if highest[0]:
            failures = self.comm.allgather(error and _portable(error))
            rank, (kind, message) = next((rank, each) for rank, each in enumerate(failures) if each)
            others = sum(map(bool, failures)) - 1
            raise kind(f"on rank {rank}{f' (and {others} more)' * bool(others)}: {message}") from error
        if highest[1] != -highest[2]:
            raise _disagreement(self.comm.allgather({name: str(value) for name, value in facts.items()}))

    def free(self) -> None:
        _teams.remove(self)
        self.comm.Free()


def _portable(error: Exception) -> tuple[type[Exception], str]:
    """All ranks raise one class, or an `except` might stop the error on only some of them."""
    if isinstance(error, PlaitError):
        return type(error) if type(error).__module__ == PlaitError.__module__ else DeviceError, str(error)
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
    if comm is None:
        return mpi().COMM_WORLD
    if not isinstance(comm, mpi().Intracomm) or not comm:
        found = "null, or joins two groups" if isinstance(comm, mpi().Comm) else f"a {type(comm).__name__}"
        raise InvalidTypeError(f"comm is {found}; pass a communicator of mpi4py that has this rank")
    return comm


def team_of(comm: Any) -> Team:
    """Its first call for a communicator is collective."""
    comm = checked_comm(comm)
    if not (team := comm.Get_attr(_team_key())):
        comm.Set_attr(_team_key(), team := Team(comm))
        _teams.append(team)
    return team


def refused_by_all(error: PlaitError) -> PlaitError:
    """For a call whose arguments name no team. If this rank has just one with others, that is where they wait."""
    if len(shared := [team for team in _teams if team.size > 1]) == 1:
        with shared[0].agreeing("a call"):
            raise error
    return error


def even_share(count: int, rank: int, size: int) -> slice:
    return slice(count * rank // size, count * (rank + 1) // size)
