"""Installs packages from conda-forge into a folder. It needs no conda.

Usage: install_from_conda_forge.py FOLDER PACKAGE...
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install(folder: Path, packages: list[str]) -> None:
    records = await rattler.solve(
        ["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect()
    )
    # Some packages have the folder's path written into their files, so it must be absolute.
    await rattler.install(records, folder.absolute(), show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(Path(sys.argv[1]), sys.argv[2:]))
    # One of rattler's threads may still be running, and would then abort Python's usual exit.
    os._exit(0)
