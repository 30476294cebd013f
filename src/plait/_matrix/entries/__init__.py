"""The few routines on a matrix's entries of which indexing, stacking, reductions and the like are made."""

from plait._matrix.entries.gpu import GpuRoutines
from plait._matrix.entries.host import HostRoutines
from plait._matrix.entries.routines import Routines
from plait._runtime.places import Place


def routines_at(place: Place) -> Routines:
    return GpuRoutines(place) if place.gpu else HostRoutines(place)
