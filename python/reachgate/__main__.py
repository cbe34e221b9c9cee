"""`python -m reachgate` runs the binary that was installed with this package."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path


def main() -> None:
    binary = str(find_binary())
    if os.name == "nt":
        sys.exit(subprocess.call([binary, *sys.argv[1:]]))
    os.execv(binary, [binary, *sys.argv[1:]])


def find_binary() -> Path:
    folders = [
        Path(sys.executable).parent,
        Path(sysconfig.get_path("scripts")),
        Path(sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user"))),
        # `pip install --target` puts it here.
        Path(__file__).parents[1] / "bin",
    ]
    for folder in folders:
        binary = folder / ("reachgate.exe" if os.name == "nt" else "reachgate")
        if binary.is_file():
            return binary
    print(f"error: the reachgate binary is not in {folders[0]}", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    main()
