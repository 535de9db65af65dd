"""Installs the conda-forge packages that some files list: install_conda.py PREFIX FILE...

Debian has no conda client, and this library is the conda project's own.
"""

import asyncio
import sys
from pathlib import Path

import rattler


async def install(prefix, *lists):
    lines = [line for path in lists for line in Path(path).read_text().splitlines()]
    records = await rattler.solve(
        ["conda-forge"],
        [line for line in lines if line and not line.startswith("#")],
        virtual_packages=rattler.VirtualPackage.detect(),
        add_pip_as_python_dependency=True,
    )
    await rattler.install(records, prefix, show_progress=False)


asyncio.run(install(*sys.argv[1:]))
