"""The programs and the library, from the packages and from `meson install`."""
import json
import os
import re
import shlex
from pathlib import Path

import pytest

from support import ROOT, build, record, run
from test_deploy import host, over_ssh  # noqa: F401
from test_remote import CHAIN, sshd  # noqa: F401


def test_record_works_with_the_checkout_gone(prefix, chain):
    record("-o", "out.html", "--", chain, 200, program=(prefix / "bin/sonde",)).expect(CHAIN)
    assert "inner" in run(prefix / "bin/sonde", "report", "out.html").stdout


def test_the_programs_find_each_other_even_through_a_link(prefix):
    os.symlink(prefix / "bin/sonde", "link")
    assert json.loads(run("./link", "jit", "info", "--json").stdout)
    assert "/metrics" in run("./link", "serve", "--help").stdout


def test_every_program_has_a_version(prefix):
    programs = [*prefix.glob("bin/*"), prefix / f"lib/sonde/sonded-{os.uname().machine}"]
    versions = {re.fullmatch(r"sonde[\w-]* ([\d.]+)\n", run(each, "--version").stdout)[1] for each in programs}
    assert len(programs) == 6 and len(versions) == 1


def test_deploy_finds_the_installed_agent(prefix, over_ssh, chain):  # noqa: F811
    record("--", chain, 200, program=(prefix / "bin/sonde", *over_ssh[1:])).expect(CHAIN)
    assert not os.listdir("tmp")


def test_the_unit_names_the_installed_agent(prefix, unpacked):
    unit = prefix / "lib/systemd/system/sonded.service"
    program = shlex.split(re.search("ExecStart=(.*)", unit.read_text())[1])[0].replace("%%", "%")
    assert Path(program) == (Path("/usr") if prefix == unpacked else prefix) / "bin/sonded"


def test_the_library_exports_exactly_what_its_headers_declare(prefix):
    [library] = prefix.glob("lib*/**/libsonde.so")
    assert "Library soname: [libsonde.so.1]" in run("readelf", "-d", library).stdout
    exported = set(run("nm", "-D", "--defined-only", "--format=just-symbols", library).stdout.split())
    headers = "".join((prefix / "include/sonde" / name).read_text() for name in ("client.h", "jit.h"))
    declared = re.findall(r"^(?!typedef)\w.*?\b(sonde_\w+)\(", headers, re.M)
    assert exported == {"SONDE_1", *(f"{name}@@SONDE_1" for name in declared)}


@pytest.mark.parametrize("language", [("gcc", "-xc", "-std=c99"), ("g++", "-xc++")])
def test_each_header_compiles_alone(unpacked, language):
    for name in ("client.h", "jit.h"):
        run(*language, "-fsyntax-only", "-pedantic", "-Wall", "-Werror", f"-I{unpacked}/include", "-",
            input=f"#include <sonde/{name}>\n")


def test_the_examples_build_and_run_against_the_installed_library(prefix):
    [library] = prefix.glob("lib*/**/libsonde.so")
    # pkg-config's output cannot carry every name.
    os.symlink(prefix, "prefix")
    folder = Path.cwd() / "prefix" / library.parent.relative_to(prefix)
    environment = {**os.environ, "PKG_CONFIG_LIBDIR": str(folder / "pkgconfig"), "LD_LIBRARY_PATH": str(folder),
                   "PATH": f"{prefix}/bin:{os.environ['PATH']}"}
    flags = run("pkg-config", "--cflags", "--libs", "sonde", env=environment).stdout
    for name in ("call", "lazy"):
        build(ROOT / f"clients/examples/{name}.c", name, f"-Wall -Werror {flags}")
    assert run("./lazy", env=environment).stdout == "compiling answer\n" + "answer() = 42\n" * 2

    reply = run("./call", "agent", 1, env=environment, text=False).stdout
    schemas = run("pkg-config", "--variable=protodir", "sonde", env=environment).stdout.strip()
    status = run("protoc", "-I", schemas, "proto/agent.proto", "--decode=sonde.AgentStatus", input=reply, text=False)
    assert f'kernel: "{os.uname().release}"'.encode() in status.stdout
    assert b"./call" in run("./call", "agent", 2, env=environment, text=False).stdout
    refused = run("./call", "nothing", 1, env=environment, check=False)
    assert refused.returncode == 1 and "nothing" in refused.stderr
