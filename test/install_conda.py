"""Installs the conda-forge packages that some files list: install_conda.py PREFIX FILE...

Debian has no conda client, and this library is the conda project's own. A line that begins with +
is solved by itself, so what it forbids does not bind the others.
"""

import asyncio
import subprocess
import sys
from pathlib import Path

import rattler


async def solve(specs):
    return await rattler.solve(
        ["conda-forge"],
        specs,
        virtual_packages=rattler.VirtualPackage.detect(),
        add_pip_as_python_dependency=True,
    )


async def install(prefix, *lists):
    lines = [line for path in lists for line in Path(path).read_text().splitlines()]
    records = await solve([line for line in lines if line and line[0] not in "#+"])
    for spec in (line[1:] for line in lines if line.startswith("+")):
        names = {record.name for record in records}
        records += [record for record in await solve([spec]) if record.name not in names]
    await rattler.install(records, prefix, show_progress=False)


def compile_modules(prefix):
    """The packages' bytecode is stale or missing, which would double each start of PyTorch. A few
    files are for newer Pythons, so failures do not count."""
    command = [Path(prefix, "bin", "python"), "-m", "compileall", "-qq", "-j0", "-x", "/tests?/"]
    subprocess.run([*command, *Path(prefix).glob("lib/python3.??")], check=False)


asyncio.run(install(*sys.argv[1:]))
if Path(sys.argv[1], "bin", "python").exists():
    compile_modules(sys.argv[1])
