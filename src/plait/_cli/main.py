"""The entry point."""

import atexit
import gc

import click

from plait._cli.bench import bench
from plait._cli.compat import compat
from plait._cli.doctor import doctor
from plait._cli.locate import locate


@click.group(commands=[bench, compat, doctor, locate], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="plait", message="plait %(version)s")
def app() -> None:
    """Sparse linear algebra and tensor contraction on NVIDIA GPUs and the CPU.

    Exit status: 0 fine, 1 a problem was found, 2 wrong use or unreadable input.
    """
    atexit.register(gc.freeze)  # collecting garbage at exit would take a tenth of a short command's time
