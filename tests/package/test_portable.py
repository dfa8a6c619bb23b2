"""The portable archive, in roots of Debian releases that have none of the client's libraries."""
import os
import re
import shutil
import subprocess

import pytest

from support import ROOT, Profile, needs_root, run, words

pytestmark = needs_root
GLIBC = {"bullseye": "2.31", "trixie": "2.41"}
ENTER = 'mount --rbind /proc "$0/proc"; mount --rbind /dev "$0/dev"; mount --rbind /sys "$0/sys"; exec chroot "$0" "$@"'
FOLDER = "/opt/an odd one"


@pytest.fixture(scope="module", params=GLIBC)
def root(request, packages, programs):
    architecture = run("dpkg", "--print-architecture").stdout.strip()
    pristine, folder = ROOT / f"build/roots/{architecture}-{request.param}", programs / request.param
    subprocess.run(words(ROOT / "packaging/debian-root", architecture, pristine, "coreutils", "dash", "libc-bin"),
                   env={**os.environ, "DEBIAN_RELEASE": request.param}, check=True)
    shutil.copytree(pristine, folder, symlinks=True)
    for name in ("dev", "proc", "sys", "tmp", FOLDER[1:]):
        (folder / name).mkdir(parents=True, exist_ok=True)
    [archive] = packages.glob(f"sonde-*-{os.uname().machine}.tar.gz")
    run("tar", "-xf", archive, "--strip-components=1", "-C", folder / FOLDER[1:])
    (folder / "usr/bin/sonde").symlink_to(f"{FOLDER}/bin/sonde")
    assert inside(folder, "getconf", "GNU_LIBC_VERSION").stdout.split()[1] == GLIBC[request.param]
    return folder


def inside(root, *argv, **options):
    return run("unshare", "--mount", "sh", "-ec", ENTER, root, *argv, **options)


def test_it_records_and_reads_its_page(root):
    inside(root, "sonde", "record", "-o", "/tmp/a.html", "-o", "/tmp/a.folded", "--", "dash", "-c",
           "i=0; while [ $i -lt 200000 ]; do i=$((i + 1)); done")
    Profile(root / "tmp/a.folded").expect("^dash;.*;__libc_start_main")
    assert "__libc_start_main" in inside(root, "sonde", "report", "/tmp/a.html", "-o", "-").stdout


def test_a_command_gets_the_environment_as_it_was(root):
    done = inside(root, "env", "-i", "odd.name=1", "/usr/bin/sonde", "record", "-q", "-o", "/dev/null", "--", "/usr/bin/env")
    assert done.stdout == "odd.name=1\n"


def test_it_finds_its_other_programs(root):
    assert "/metrics" in inside(root, "sonde", "serve", "--help").stdout
    assert re.search("yes +the agent", inside(root, "sonde", "-H", "exec:dash", "--deploy", "doctor", check=False).stdout)
