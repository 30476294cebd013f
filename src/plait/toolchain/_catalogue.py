"""The records of catalogue.toml."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True)
class Build:
    """A library as built for one CUDA major."""

    cuda: int
    file: str
    folder: str
    wheel: str
    versions: str


@dataclass(frozen=True)
class Library:
    name: str
    builds: tuple[Build, ...]
    needs: tuple[str, ...]
    companions: tuple[str, ...]

    @property
    def override_variable(self) -> str:
        return f"PLAIT_{self.name.upper()}_PATH"


@cache
def catalogue() -> dict[str, Library]:
    records = tomllib.loads(Path(__file__).with_name("catalogue.toml").read_text(encoding="utf-8"))
    return {
        name: Library(
            name,
            tuple(Build(**build) for build in record["builds"]),
            tuple(record.get("needs", ())),
            tuple(record.get("companions", ())),
        )
        for name, record in records.items()
    }
