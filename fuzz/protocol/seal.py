#!/usr/bin/env python3
"""Links the agent and one plug-in into an object that cannot reach the real kernel.

    seal.py BUILD OUTPUT PLUGIN_OBJECT...

Each import NAME for which the stand-ins define fake_NAME is bound to that. Any other must be in
allowed_imports.txt, or nothing is written.
"""

import fnmatch
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
# One section, so that the harness can put every variable back before each input, and give each helper
# its own. The runtimes' buffers are left out: they are large, and hold nothing between two calls.
LINKER_SCRIPT = """SECTIONS {
  agent_state : { *(.data .data.* COMMON) EXCLUDE_FILE(*libruntimes.a:*) *(.bss .bss.*) }
}"""


class Refusal(Exception):
    pass


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def symbols(files: Sequence[Path], which: str) -> set[str]:
    lines = run("nm", "--portability", "--extern-only", "--quiet", which, *files).splitlines()
    return {line.split()[0] for line in lines if line and not line.endswith(":")}


def imports(files: Sequence[Path]) -> set[str]:
    return symbols(files, "--undefined-only") - symbols(files, "--defined-only")


def allowed_patterns() -> tuple[list[str], list[str]]:
    """Those of the agent, and those of the stand-ins."""
    text = re.sub("#.*", "", (HERE / "allowed_imports.txt").read_text())
    shared, extra = (part.split() for part in text.split("[stand-ins]"))
    return shared, shared + extra


def check_imports(owner: str, names: Iterable[str], patterns: list[str]) -> None:
    unlisted = sorted(name for name in names if not any(fnmatch.fnmatch(name, p) for p in patterns))
    if unlisted:
        raise Refusal(
            f"{owner} could reach the real system through: {', '.join(unlisted)}. Write a stand-in "
            "for each, or list one that only computes in fuzz/protocol/allowed_imports.txt"
        )


def check_instructions(plugin: Path) -> None:
    code = run("objdump", "--disassemble", "--no-show-raw-insn", plugin)
    if re.search(r":\t(syscall|sysenter|int\s+\$0x80)\b", code):
        raise Refusal("the plug-in makes a system call without libc; use syscall() instead")


def harness_library(build: Path) -> Path:
    return build / "fuzz/protocol/libprotocol-harness.a"


def agent_libraries(build: Path) -> list[Path]:
    patterns = ["fuzz/protocol/libprotocol-daemon.a", "core/*/*.a", "backends/*/*.a", "proto/*.a"]
    return [path for pattern in patterns for path in sorted(build.glob(pattern))]


def seal(build: Path, output: Path, objects: Sequence[Path], stand_ins: Sequence[Path] = ()) -> None:
    harness = [harness_library(build), *stand_ins]
    provided, wanted = symbols(harness, "--defined-only"), imports(harness)
    nanopb = run("clang", "-print-file-name=libprotobuf-nanopb.a").strip()
    with tempfile.TemporaryDirectory() as scratch:
        plugin, agent, script = (Path(scratch, name) for name in ("plugin.o", "agent.o", "state.ld"))
        run("ld", "-r", "-o", plugin, "--whole-archive", *objects)
        if "sonde_backend" not in symbols([plugin], "--defined-only"):
            raise Refusal("the plug-in does not define sonde_backend")
        check_instructions(plugin)
        # In a coverage build, every object must share the counters' settings.
        run("objcopy", "--wildcard", "-G", "sonde_backend", "-G", "__llvm_profile_*", plugin)
        script.write_text(LINKER_SCRIPT)
        spied = [name.removeprefix("__wrap_") for name in provided if name.startswith("__wrap_")]
        roots = wanted - {f"__real_{name}" for name in spied}
        libraries = agent_libraries(build)
        roots = (roots & symbols(libraries, "--defined-only")) | set(spied)
        run(
            *("ld", "-r", "-T", str(script), "-o", str(agent), str(plugin)),
            *(f"--wrap={name}" for name in sorted(spied)),
            *(f"--undefined={name}" for name in sorted(roots)),
            *("--start-group", *map(str, libraries), "--end-group", "--whole-archive", str(nanopb)),
        )
        needed = imports([agent])
        faked = {name for name in needed if f"fake_{name}" in provided}
        for_agent, for_stand_ins = allowed_patterns()
        check_imports("the agent or its plug-in", needed - faked - provided, for_agent)
        hooks = {"plugin_populate", "plugin_rights", *(f"__real_{name}" for name in spied)}
        check_imports("the harness", wanted - hooks - symbols([agent], "--defined-only"), for_stand_ins)
        renames = [f"--redefine-sym={name}=fake_{name}" for name in sorted(faked)]
        renames += [f"--redefine-sym={name}=__real_{name}" for name in sorted(spied)]
        run("objcopy", *renames, agent, output)


if __name__ == "__main__":
    try:
        seal(Path(sys.argv[1]), Path(sys.argv[2]), [Path(name) for name in sys.argv[3:]])
    except Refusal as refusal:
        sys.exit(f"seal.py: {refusal}")
