"""`python -m mcax` and the `mcax` script: executes the mcax command that is bundled in the package."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.environ["NIXL_MCAX_PYTHON"] = sys.executable  # for `mcax nixl`, which looks for NIXL in this environment
    os.execv(Path(__file__).parent / "_native/bin/mcax", ["mcax", *sys.argv[1:]])


if __name__ == "__main__":
    main()
