"""Starts the compiled `nybble` command.

It stands outside the package because importing that loads OpenMP, which may bind this process to
one core before the command inherits it.
"""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    command = Path(__file__).parents[1] / "nybble" / "bin" / "nybble"
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on.
    os.execv(command, ["nybble", *sys.argv[1:]])
