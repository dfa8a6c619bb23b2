"""Other versions of compilers and runtimes, from conda-forge, for the slow tier."""
import shutil
import subprocess

import pytest

from support import BUILD


def conda_program(spec, program, *flags):
    """Installs a package such as `go=1.22` once, and returns the path of one of its programs."""
    prefix = BUILD / "test-cache/conda" / spec.replace("=", "")
    if not (prefix / "bin" / program).exists():
        if not shutil.which("micromamba"):
            pytest.skip("needs micromamba")
        subprocess.run(["micromamba", "create", "-qy", *flags, "-p", prefix, "-c", "conda-forge", spec], check=True)
    return prefix / "bin" / program
