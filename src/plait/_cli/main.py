"""The entry point."""

import typer

from plait._cli.bench import bench

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(bench)


@app.callback()
def main() -> None:
    """Sparse linear algebra on NVIDIA GPUs and the CPU.

    Exit status: 0 fine, 1 a problem was found, 2 wrong use or unreadable input.
    """
