#!/usr/bin/env python3
"""Builds the protocol harness around a backend from outside this tree."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

sys.dont_write_bytecode = True
from seal import HERE, Refusal, harness_library, run, seal  # noqa: E402

ROOT = HERE.parent.parent
SANITIZERS = "-fsanitize=fuzzer,address,undefined"
FLAGS = ["-g", "-O1", "-fPIE", "-D_GNU_SOURCE", "-D_FILE_OFFSET_BITS=64", "-U_FORTIFY_SOURCE"]


def compile_all(sources: list[Path], flags: list[str], folder: Path) -> list[Path]:
    folder.mkdir()
    objects = [folder / f"{index}-{source.stem}.o" for index, source in enumerate(sources)]
    for source, output in zip(sources, objects):
        run("clang", *FLAGS, SANITIZERS, *flags, "-c", source, "-o", output)
    return objects


def build(options: argparse.Namespace, scratch: Path) -> None:
    if not harness_library(options.build).exists():
        raise Refusal(f"{options.build} has no protocol harness; run ./dev fuzz protocol 1 first")
    sources = [path for path in options.files if path.suffix != ".proto"]
    for schema in (path.resolve() for path in options.files if path.suffix == ".proto"):
        run("nanopb_generator.py", "--quiet", "-I", schema.parent, "-D", scratch, schema)
        sources.append(scratch / f"{schema.stem}.pb.c")
    flags = [f"-I{path}" for path in (scratch, *options.include, ROOT / "core/include")]
    flags += ["-idirafter", "/usr/include/nanopb"]  # from 0.4.8
    flags += [f"-D{macro}" for macro in options.define]
    objects = compile_all(sources, flags, scratch / "plugin")
    flags += [f"-I{ROOT}", f"-I{ROOT / 'core'}", "-fno-sanitize=fuzzer"]
    stand_ins = compile_all(options.stand_ins, flags, scratch / "stand-ins")
    sealed = scratch / "sealed.o"
    seal(options.build, sealed, objects, stand_ins)
    run(
        *("clang", SANITIZERS, "-o", options.output, sealed, *stand_ins),
        *("-Wl,--whole-archive", harness_library(options.build), "-Wl,--no-whole-archive", "-lz", "-lzstd"),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="the backend's .c and .proto files")
    add("-o", dest="output", type=Path, required=True, help="the fuzzer to write")
    add("-I", dest="include", type=Path, action="append", default=[], metavar="FOLDER")
    add("-D", dest="define", action="append", default=[], metavar="MACRO")
    add("--stand-ins", type=Path, action="append", default=[], metavar="FILE.c")
    add("--build", type=Path, default=ROOT / "build/sanitize", help="sonde's sanitizer build")
    options = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            build(options, Path(scratch))
    except (Refusal, OSError) as refusal:
        sys.exit(f"with_plugin.py: {refusal}")
    except subprocess.CalledProcessError as failure:
        sys.exit(f"with_plugin.py: {failure.cmd[0]} failed")


if __name__ == "__main__":
    main()
