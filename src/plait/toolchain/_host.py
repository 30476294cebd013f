"""The machine whose folders are searched. Use these as `host.SYSTEM`: tests replace them with a made-up one."""

import os
import sys

SYSTEM: str = sys.platform
ROOT = "/"

if sys.platform == "win32":  # the interpreter's processor counts: x64 Python runs on Arm too
    MACHINE = "x86_64" if "(AMD64)" in sys.version else "aarch64" if "(ARM64)" in sys.version else "x86"
else:
    MACHINE = os.uname().machine
