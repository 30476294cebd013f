"""Runs a function in a child process, where a broken driver or library can crash or hang without harm."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

_MARK = "\nplait's answer: "  # libraries print to stdout too
_PROGRAM = f"""
import importlib, json, os, sys
sys.path[:], module, function, arguments = json.load(sys.stdin)
answer = getattr(importlib.import_module(module), function)(*arguments)
print({_MARK!r} + json.dumps(answer), flush=True)
os._exit(0)
"""


class ChildError(Exception):
    """The child ended without an answer. The message says how."""


def run_in_child(function: Callable[..., Any], *arguments: object, seconds: int) -> Any:
    """Calls `function` in a child process. The arguments and the result must be JSON."""
    request = json.dumps([list(map(os.fspath, sys.path)), function.__module__, function.__name__, arguments])
    command = [sys.executable, "-P", "-c", _PROGRAM]
    try:
        done = subprocess.run(command, input=request, capture_output=True, text=True, errors="replace", timeout=seconds)
    except subprocess.TimeoutExpired:
        raise ChildError(f"did not end within {seconds} s") from None
    if _MARK not in done.stdout:
        ending = f"crashed with signal {-done.returncode}" if done.returncode < 0 else "failed"
        raise ChildError(": ".join([ending, *done.stderr.strip().splitlines()[-1:]]))
    return json.loads(done.stdout.rpartition(_MARK)[2].splitlines()[0])
