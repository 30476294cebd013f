"""Prepares another library when a program imports it, so that plait need not. `import plait` loads this module."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


def when_imported(name: str, prepare: Callable[[ModuleType], None]) -> None:
    """Calls `prepare` with the module, which lies within a package, now or on its import."""
    if module := sys.modules.get(name):
        return prepare(module)
    if not _waiting:
        sys.meta_path.insert(0, _Finder())
    _waiting.setdefault(name, []).append(prepare)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _waiting else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_prepare(module: ModuleType) -> None:
                execute(module)
                for prepare in _waiting[name]:
                    prepare(module)

            spec.loader.exec_module = execute_and_prepare  # type: ignore[method-assign]
        return spec
