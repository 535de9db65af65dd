"""Runs installed copies where the checkout and the build folder are not, by bubblewrap."""

import os
import re
import subprocess
from pathlib import Path

from harness import BUILD, FASHION, ROOT

# What the tarball and the wheel ask of a host.
RUNTIME_PACKAGES = ["libc6", "libgcc-s1", "libstdc++6"]


def run(*command, status=0, timeout=900, **options):
    result = subprocess.run(
        [*map(str, command)],
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
        **options,
    )
    assert result.returncode == status, result.stdout[-3000:] + result.stderr[-3000:]
    return result


def with_dependencies(packages):
    """Those installed packages, and all that they depend on."""
    listing = run("dpkg-query", "-W", "-f", "${Package};${Provides};${Pre-Depends},${Depends}\n")
    depends, providers = {}, {}
    for line in listing.stdout.splitlines():
        name, provides, needs = line.split(";")
        depends[name] = needs
        providers.update({alias: name for alias in names_in(provides)})
    found, waiting = set(), list(packages)
    while waiting:
        name = waiting.pop()
        name = name if name in depends else providers.get(name)
        if name and name not in found:
            found.add(name)
            waiting += names_in(depends[name])
    return found


def names_in(field):
    return re.findall(r"(?:^|[,|])\s*([a-z0-9][a-z0-9+.-]*)", field)


class Root:
    """A view of the files in which `folder` is writable and the working directory."""

    def __init__(self, folder, mounts):
        self.folder = folder
        self.prefix = ["bwrap", "--die-with-parent", *mounts, "--bind", folder, folder]
        self.prefix += ["--chdir", folder, "--clearenv", "--setenv", "HOME", folder]
        self.prefix += ["--setenv", "PATH", "/usr/bin:/bin"]

    def run(self, *command, **options):
        return run(*self.prefix, *command, **options)


def host_without_checkout(folder):
    hidden = [word for path in (BUILD, ROOT) for word in ("--tmpfs", path)]
    return Root(folder, ["--dev-bind", "/", "/", *hidden])


def bare_root(folder, packages, *mounts):
    """Has the shared libraries of those Debian packages, Fashion-MNIST, and nothing else."""
    files = run("dpkg-query", "--listfiles", *sorted(packages)).stdout.splitlines()
    libraries = [
        path for path in files if re.fullmatch(r"(/usr)?/lib(64|/[^/]+)/[^/]+\.so[.\d]*", path)
    ]
    binds = [
        word for path in libraries if os.path.isfile(path) for word in ("--ro-bind", path, path)
    ]
    system = ["--dev", "/dev", "--bind", "/proc", "/proc", "--tmpfs", "/tmp"]
    return Root(folder, [*system, *binds, "--ro-bind", FASHION, FASHION, *mounts])


def loaded_files(maps):
    """The files in the text of a /proc/PID/maps."""
    return {Path(line.split(maxsplit=5)[5]) for line in maps.splitlines() if " /" in line}
