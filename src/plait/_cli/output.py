"""What the commands print alike. It is plain text, since importing Rich takes as long as a whole search."""

import json
import os
import sys
import textwrap
from typing import NoReturn

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead.")
sm_option = click.option("--sm", help="The GPU's architecture, such as 7.0 or sm_90.")


def fail(message: str, status: int) -> NoReturn:
    click.echo(f"plait {click.get_current_context().command.name}: {message}", err=True)
    sys.exit(status)


def show(text: str, indent: int = 0) -> None:
    click.echo(os.fsencode(textwrap.indent(text, " " * indent)))  # a path need not be valid text


def show_json(report: object) -> None:
    click.echo(json.dumps(report, indent=2, default=str))
