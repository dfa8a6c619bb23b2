#!/usr/bin/env python3
"""Writes the manual pages and the completions, from the --help of the built programs.

    generate.py OUTPUT PROGRAMS [EMULATOR...]
"""

import shutil
import subprocess
import sys
from pathlib import Path

sys.dont_write_bytecode = True
import completions  # noqa: E402
import help_text  # noqa: E402
import pages  # noqa: E402

CLIENT_SECTIONS = {
    "EXIT STATUS": "0, 1 for a failure, or 2 for wrong usage. With -- COMMAND, the command's own.",
    "ENVIRONMENT": "`SONDE_HOST` and `SONDE_TOKEN_FILE` stand for -H and --token-file. An address that "
    "begins with deploy: implies --deploy. `SONDE_AGENT_DIR` is the folder of the static agents that "
    "--deploy copies, sonded-x86_64 and sonded-aarch64.",
    "FILES": "The Debian package has the whole manual in `/usr/share/doc/sonde`. `sonde-http` is the "
    "program that runs `sonde serve` and `sonde push`.",
}
AGENT_SECTIONS = {
    "FILES": "`/etc/sonde/sonded.conf` configures the system service; its keys are the long options "
    "above. The service listens on `/run/sonde.sock`, and keeps history in `/var/lib/sonde`.",
}


def main(output: Path, programs: Path, emulator: list[str]) -> None:
    def ask(program: str, *arguments: str) -> str:
        return subprocess.check_output([*emulator, programs / program, *arguments], text=True)

    def listed(page: help_text.Help) -> dict[str, str]:
        return {item.term: item.lines[0] for item in page.items if not item.flags}

    def write(page: help_text.Help, section: int, sections: dict[str, str], see_also: list[str]) -> None:
        path = output / f"man{section}" / f"{page.name.replace(' ', '-')}.{section}"
        path.write_text(pages.render(page, section, version, sections, see_also))

    version = ask("sonde", "--version").split()[1]
    client = help_text.parse("sonde", "profile, trace and debug Linux programs", ask("sonde", "--help"))
    # An emulated sonde cannot start its sibling.
    in_sibling = listed(help_text.parse("", "", ask("sonde-http", "--help")))
    commands = {
        name: help_text.parse(f"sonde {name}", summary, ask("sonde-http" if name in in_sibling else "sonde", name, "--help"))
        for name, summary in listed(client).items()
    }

    for folder in (output / "man1", output / "man8"):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    write(client, 1, CLIENT_SECTIONS, [*(f"sonde-{name}.1" for name in commands), "sonde-epc.1", "sonded.8"])
    for page in commands.values():
        write(page, 1, {}, ["sonde.1"])
    summary = "let llvm-jitlink run objects through a sonde agent"
    write(help_text.parse("sonde-epc", summary, ask("sonde-epc", "--help")), 1, {}, ["sonde-jit.1"])
    summary = "the profiling, tracing and debugging agent"
    write(help_text.parse("sonded", summary, ask("sonded", "--help")), 8, AGENT_SECTIONS, ["sonde.1"])

    described = [completions.command(page, commands["record"]) for page in commands.values()]
    for name, render in (("sonde", completions.bash), ("_sonde", completions.zsh), ("sonde.fish", completions.fish)):
        (output / name).write_text(render(client, described))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
