"""What a user gets from a fresh clone of the last commit, with that clone deleted."""
import os
import shutil
import subprocess

import pytest

from support import ROOT, run, words

ODD_PREFIX = "an odd+prefix/ü 100%"


@pytest.fixture(scope="session")
def made(programs):
    """A folder with `packages`, and an installation in ODD_PREFIX."""
    clone = programs / "clone"
    run("git", "clone", "-q", ROOT, clone)
    # Debian's files need not be fetched for each run.
    (ROOT / "build/roots").mkdir(parents=True, exist_ok=True)
    (clone / "build").mkdir()
    (clone / "build/roots").symlink_to(ROOT / "build/roots")
    for command in (("packaging/build",),
                    ("meson", "setup", "-Ddebug=false", "-Doptimization=2", "--prefix", programs / ODD_PREFIX,
                     "build/plain"),
                    ("meson", "install", "--quiet", "-C", "build/plain")):
        subprocess.run(words(*command), cwd=clone, check=True, stdin=subprocess.DEVNULL,
                       env={**os.environ, "CCACHE_BASEDIR": str(clone)})
    (clone / "build/packages").rename(programs / "packages")
    shutil.rmtree(clone)
    return programs


@pytest.fixture(scope="session")
def packages(made):
    return made / "packages"


@pytest.fixture(scope="session")
def unpacked(made, packages):
    """The /usr of all the packages, somewhere else."""
    for package in packages.glob("sonde*.deb"):
        run("dpkg-deb", "-x", package, made / "unpacked")
    return made / "unpacked/usr"


@pytest.fixture(scope="session", params=["packages", "meson install"])
def prefix(request, made, unpacked):
    return unpacked if request.param == "packages" else made / ODD_PREFIX
