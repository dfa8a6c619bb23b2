#!/usr/bin/python3 -B
"""Runs clang-tidy once on each file given, with its command from the first build that has one."""
import json
import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILDS = ("sanitize", "release", "arm64")
DATABASE = ROOT / "build/tidy"
# The tests compile the fixtures themselves, with gcc's attributes, so no build has commands for those.
FIXTURE_FLAGS = ("-D_GNU_SOURCE -Itests/fixtures/programs -Icore/include -isystem /usr/include/fuse3 "
                 f"-isystem /usr/include/nanopb -isystem {sysconfig.get_path('include')} -Wno-macro-redefined "
                 "-Wno-unknown-attributes")
BPF_FLAGS = "-target bpf -ffreestanding -g -D__TARGET_ARCH_x86_64 -DRUNTIME_KIND=RUNTIME_PYTHON -I. -Icore -Iclients"


def commands_for(files: list[Path]) -> list[dict[str, str]]:
    known: dict[Path, dict[str, str]] = {}
    for build in BUILDS:
        for entry in json.loads((ROOT / "build" / build / "compile_commands.json").read_text()):
            known.setdefault(Path(entry["directory"], entry["file"]).resolve(), entry)
    for file in files:
        if file.is_relative_to(ROOT / "tests/fixtures"):
            known[file] = {"directory": str(ROOT), "file": str(file),
                           "command": f"clang {FIXTURE_FLAGS} -c {file.relative_to(ROOT)}"}
        elif file.name.endswith(".bpf.c"):
            known[file] = {"directory": str(ROOT), "file": str(file),
                           "command": f"clang {BPF_FLAGS} -c {file.relative_to(ROOT)}"}
        elif file not in known:
            sys.exit(f"tidy: no build compiles {file.relative_to(ROOT)}")
    return [known[file] for file in files]


def passes(file: Path) -> bool:
    done = subprocess.run(
        ["clang-tidy", "--quiet", "-p", DATABASE, "--extra-arg=-Wno-unknown-warning-option", file],
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        print(done.stdout, end="", flush=True)
    return done.returncode == 0


def main() -> bool:
    files = [Path(name).resolve() for name in sys.argv[1:]]
    DATABASE.mkdir(exist_ok=True)
    (DATABASE / "compile_commands.json").write_text(json.dumps(commands_for(files)))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return all(list(pool.map(passes, files)))


sys.exit(not main())
