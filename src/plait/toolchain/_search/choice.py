"""Ranks the copies of a library, and finds for each a set of what it needs in which all fit together."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from plait.toolchain._catalogue import Library, libraries
from plait.toolchain._errors import OverrideConflictError
from plait.toolchain._search import checks
from plait.toolchain._search.checks import Cause, Rejection
from plait.toolchain._search.copies import Copy, Need
from plait.toolchain._search.inventory import Inventory
from plait.toolchain._versions import parse_architecture, parse_cuda_major, parse_range

_Chosen = dict[str, Copy]


class Request(NamedTuple):
    version: SpecifierSet | None = None
    cuda: int | None = None
    architecture: int | None = None

    @staticmethod
    def parse(version: object, cuda: object, sm: object) -> "Request":
        return Request(
            None if version is None else parse_range(version, "version"),
            None if cuda is None else parse_cuda_major(cuda),
            None if sm is None else parse_architecture(sm),
        )


class Verdict(NamedTuple):
    copy: Copy
    rejection: Rejection | None
    load_order: Sequence[Copy] = ()  # what it needs, then itself

    @property
    def cuda_major(self) -> int | None:
        """Gives the copy's CUDA major, or else that of what it links to, as cuTENSORMg needs."""
        files = [need.file for need in self.copy.needs if need.file]
        linked = (each for each in self.load_order if any(map(each.is_called, files)))
        return next(filter(None, (copy.cuda_major for copy in (self.copy, *linked))), None)


class Chooser:
    """A chooser ranks copies. `failures` has files that the loader refused; `known_to_loader`, names it alone found."""

    def __init__(
        self,
        inventory: Inventory,
        request: Request,
        failures: dict[str, tuple[Cause, str]] | None = None,
        known_to_loader: set[str] | None = None,
    ) -> None:
        self._inventory, self._request = inventory, request
        self._failures, self._known_to_loader = failures or {}, known_to_loader or set()
        self._rejections: dict[Copy, Rejection | None] = {}
        self._mismatch = cache(checks.mismatch)

    def verdicts(self, library: Library) -> Iterator[Verdict]:
        """Gives a verdict on each copy, best first if none were rejected. Each is judged only when it is asked for."""
        for copy in sorted(self._inventory.copies(library), key=self._rank):
            rejection = self._shadowed(copy) or self._unwanted(copy) or self._rejection(copy)
            chosen = None if rejection else self._complete({library.name: copy}, _pending(copy))
            if chosen:
                yield Verdict(copy, None, _in_load_order(copy, chosen))
            else:
                text = "each library that it needs is there, but no set of them fits together"
                yield Verdict(copy, rejection or Rejection(Cause.MISMATCHED, text, copy))

    def best(self, library: Library) -> Verdict | None:
        return next((verdict for verdict in self.verdicts(library) if not verdict.rejection), None)

    def _rank(self, copy: Copy) -> tuple[bool, ...]:
        return tuple(map(bool, self.drawbacks(copy)))

    def drawbacks(self, copy: Copy) -> list[str | None]:
        """Lists what ranks a usable copy behind a later one, weightiest first, with None for each that does not."""
        inventory, major = self._inventory, copy.cuda_major
        expected = {} if self._request.cuda else inventory.frameworks
        is_stranger = major and expected and major not in expected.values()
        installed = {package.cuda_major for package in inventory.packages}
        is_odd_one_out = major and installed and major not in installed
        is_too_new = major and inventory.driver_cuda and major > inventory.driver_cuda
        kin = [each for each in inventory.loaded if each.library.wheel == copy.library.wheel]
        has_rival = not copy.is_loaded and any(each.library is copy.library for each in kin)
        return [
            "another copy is loaded" if has_rival else None,
            f"the installed {' and '.join(expected)} need another CUDA major" if is_stranger else None,
            f"the driver goes up to CUDA {inventory.driver_cuda}" if is_too_new else None,
            "NVIDIA's other packages are for another CUDA major" if is_odd_one_out else None,
            f"{kin[0].path} is loaded from another install" if kin and not _has_kin(copy, kin) else None,
            "its version is known only once it is loaded" if self._request.version and not copy.version else None,
        ]

    def _unwanted(self, copy: Copy) -> Rejection | None:
        """Gives what counts against the library that was asked for, but not against those that it needs."""
        version, cuda, _ = self._request
        if copy.damage and not copy.is_loaded:
            return None
        if rejection := checks.wrong_cuda(copy, cuda, self._inventory.majors_in_process):
            return rejection  # it says more than the version that follows from it
        if version is not None:
            return checks.wrong_version(copy, copy.version, version)
        # Asking for a CUDA major asks for the toolkit's interface under it, but not for an older cuTENSOR.
        if copy.library.kind == "toolkit" and copy.cuda_major and (cuda or self._inventory.majors_in_process):
            return None
        return None if self._inventory.overrides(copy.library) else checks.unasked_interface(copy)

    def _rejection(self, copy: Copy) -> Rejection | None:
        if copy not in self._rejections:
            self._rejections[copy] = None  # for libraries that need each other
            self._rejections[copy] = (
                self._shadowed(copy)
                or self._broken(copy)
                or checks.wrong_cuda(copy, self._request.cuda, self._inventory.majors_in_process)
                or checks.wrong_gpu(copy, self._request.architecture)
                or next(filter(None, (self._unmet(copy, need) for need in copy.needs if self._is_required(need))), None)
                or (None if copy.is_loaded else checks.unmet_system_need(copy, self._inventory, self._known_to_loader))
            )
        return self._rejections[copy]

    def _is_required(self, need: Need) -> bool:
        return bool(need.file or self._inventory.overrides(need.library))

    def _shadowed(self, copy: Copy) -> Rejection | None:
        library = copy.library
        overrides = self._inventory.overrides(library)
        if overrides and copy.real_path not in [override.real_path for override in overrides]:
            return Rejection(Cause.SHADOWED, f"{library.override_variable} names another copy", copy)
        for loaded in (each for each in self._inventory.loaded if each.library is library):
            # Another ABI exports the same names, so it counts too. Another major is judged as such.
            if not copy.is_loaded and (loaded.is_called(copy.file) or loaded.cuda_major == copy.cuda_major):
                return Rejection(Cause.SHADOWED, f"this process has already loaded {loaded.path}", copy)
        return None

    def _broken(self, copy: Copy) -> Rejection | None:
        if copy.real_path in self._failures:
            return Rejection(*self._failures[copy.real_path], copy)
        return Rejection(Cause.DAMAGED, copy.damage, copy) if copy.damage and not copy.is_loaded else None

    def _unmet(self, user: Copy, need: Need) -> Rejection | None:
        if any(self._providers(user, need, ())):
            return None
        copies = self._inventory.copies(need.library, user)
        named = [copy for copy in copies if _answers(copy, need) or copy.damage]
        if user.is_loaded and not any(copy.is_loaded for copy in named):  # the loader has met this need somehow
            return None
        if not named:
            others = "".join(f"; {copy} is for CUDA {copy.cuda_major}" for copy in copies if copy.cuda_major)
            others = f" (it is built for CUDA {user.cuda_major}{others})" if others and user.cuda_major else ""
            text = f"it needs {need.file}, which was not found{others}"
            return Rejection(Cause.MISSING, text, user, need.library, unseen_file=need.file)
        objections = {copy: self._objection(user, need, copy) for copy in named}
        lines = "".join(f"\n{copy}: {objection.text}" for copy, objection in objections.items())
        first = min(objections.values(), key=lambda objection: objection.cause is Cause.SHADOWED)
        heading = f"it needs {need.file or need.library.title}, and no copy of that fits:"
        return first._replace(text=heading + lines.replace("\n", "\n    "))

    def _objection(self, user: Copy, need: Need, provider: Copy) -> Rejection:
        rejection = self._rejection(provider)
        if rejection and rejection.cause in (Cause.SHADOWED, Cause.DAMAGED):
            return rejection
        if mismatch := self._mismatch(user, provider):
            return Rejection(Cause.MISMATCHED, mismatch, user, need.library)
        assert rejection
        return rejection

    def _providers(self, user: Copy, need: Need, chosen: Collection[Copy]) -> Iterator[Copy]:
        def rank(copy: Copy) -> tuple[bool, bool]:
            return not _has_kin(copy, (*chosen, *self._inventory.loaded)), copy.folder != user.folder

        for copy in sorted(self._inventory.copies(need.library, user), key=rank):
            if _answers(copy, need) and not self._rejection(copy) and not self._mismatch(user, copy):
                yield copy

    def _complete(self, chosen: _Chosen, pending: list[tuple[Copy, Need]]) -> _Chosen | None:
        """Adds a provider for each pending need, and goes back on a choice that does not fit a later need."""
        if not pending:
            return chosen
        (user, need), *rest = pending
        is_optional = not self._is_required(need) or user.is_loaded
        if settled := chosen.get(need.library.name):
            fits = _answers(settled, need) and not self._mismatch(user, settled)
            return self._complete(chosen, rest) if fits or is_optional else None
        majors = {copy.cuda_major for copy in chosen.values()} - {None}
        for provider in self._providers(user, need, chosen.values()):
            is_of_the_set = not majors or provider.cuda_major in (None, *majors)
            extended = chosen | {need.library.name: provider}
            if is_of_the_set and (found := self._complete(extended, rest + _pending(provider))):
                return found
        return self._complete(chosen, rest) if is_optional else None

    def refuse_conflicting_override(self, library: Library) -> None:
        overrides = self._inventory.overrides(library)
        for loaded in self._inventory.loaded:
            if overrides and loaded.library is library and self._shadowed(loaded):
                raise OverrideConflictError(
                    f"{library.override_variable} asks for {overrides[0].path}, but this process has already loaded "
                    f"{loaded.path}. Load {library.name} through plait before importing what loaded it, "
                    "or unset the variable."
                )
        for name in library.uses:
            self.refuse_conflicting_override(libraries()[name])


def _pending(copy: Copy) -> list[tuple[Copy, Need]]:
    return [(copy, need) for need in copy.needs]


def _answers(copy: Copy, need: Need) -> bool:
    return copy.is_called(need.file) if need.file else not checks.unasked_interface(copy)


def _has_kin(copy: Copy, others: Collection[Copy]) -> bool:
    """Says whether `others` has a part of the same install. cuBLAS and cuBLASLt, for one, must be of one release."""
    return any(other.folder == copy.folder and other.library.wheel == copy.library.wheel for other in others)


def _in_load_order(copy: Copy, chosen: _Chosen) -> list[Copy]:
    waiting, order = dict(chosen), []

    def visit(name: str) -> None:
        if member := waiting.pop(name, None):
            for need in member.needs:
                visit(need.library.name)
            order.append(member)

    visit(copy.library.name)
    return order
