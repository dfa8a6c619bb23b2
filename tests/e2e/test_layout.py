"""The directions of the dependencies, as docs/architecture.md gives them."""
import re

from support import ROOT

# Each may use only those before it.
CORE = ["core/base", "proto", "core/include", "core/budget", "core/elf", "core/unwind", "core/session",
        "core/loop", "core/process", "core/ebpf", "core/helper", "core/stream", "core/modules", "core/runtimes", "core/profile", "core/daemon"]
CLIENTS = [f"clients/{name}" for name in ("lib", "symbols", "run", "profile", "viewer", "formats", "heap", "capture", "recorder", "latency", "top",
                                          "trace", "check", "jit", "debug", "bridges", "bench", "cli", "examples")]
SHARED_WITH_CLIENTS = {"core/base", "proto", "core/elf", "core/include"}


def area(path):
    return "proto" if path.parts[0] == "proto" else "/".join(path.parts[:2])


def includes():
    for top in ("proto", "core", "backends", "clients"):
        for source in (ROOT / top).rglob("*.[ch]"):
            for name in re.findall(r'^#include "(.*)"', source.read_text(), re.M):
                places = [(ROOT / folder / name).resolve()
                          for folder in (source.parent, ".", "core", "core/include", "clients")]
                found = next((place for place in places if place.exists()), None)
                if found or name.startswith("proto/"):  # the schemas' headers are generated
                    yield source.relative_to(ROOT), (found or ROOT / name).relative_to(ROOT)
                else:
                    assert name.endswith((".inc", ".pb.h")), f"{source} includes {name}, which is neither here nor generated"


def is_allowed(user, used):
    if user == used:
        return True
    if user.startswith("clients/"):
        return used in CLIENTS[:CLIENTS.index(user)] or used in SHARED_WITH_CLIENTS
    if used.startswith("backends/"):
        return user == "core/daemon"
    if user.startswith("backends/"):
        return used in CORE and used not in ("core/daemon", "core/session")
    return used in CORE[:CORE.index(user)]


def test_dependencies_point_one_way():
    found = list(includes())
    assert len(found) > 1000
    assert [(str(user), str(used)) for user, used in found if not is_allowed(area(user), area(used))] == []


def test_only_the_reactor_knows_io_uring():
    users = [source for top in ("core", "backends", "clients") for source in (ROOT / top).rglob("*.[ch]")
             if "<liburing.h>" in source.read_text()]
    assert users == [ROOT / "core/loop/uring.c"]
