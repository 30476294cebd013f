"""What an operation asks of a back end."""

from typing import ClassVar


class Problem:
    """A problem is the frozen task of one kernel. Its exact type selects the entry of each back end's table."""

    name: ClassVar[str]  # such as "sampled product"

    @property
    def on_gpu(self) -> bool:
        raise NotImplementedError
