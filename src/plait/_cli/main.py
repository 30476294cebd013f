"""The entry point."""

import click

from plait._cli.bench import bench
from plait._cli.compat import compat
from plait._cli.doctor import doctor
from plait._cli.locate import locate


@click.group(commands=[bench, compat, doctor, locate])
def app() -> None:
    """Sparse linear algebra on NVIDIA GPUs and the CPU.

    Exit status: 0 fine, 1 a problem was found, 2 wrong use or unreadable input.
    """
