"""The unit of a diagnosis."""

from typing import NamedTuple

OK, INFO, WARNING, ERROR = "ok", "info", "warning", "error"


class Finding(NamedTuple):
    """Only an error is a problem. A warning is about something that plait gets around, or can do without."""

    severity: str
    component: str
    message: str
    fix: str | None = None
