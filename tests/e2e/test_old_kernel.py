"""Each feature that is newer than Linux 5.10, denied. tests/vm runs the real 5.10."""
from pathlib import Path

import pytest

from support import SONDE, Profile, build, needs_root, run

pytestmark = needs_root  # or BPF would not be tried


@pytest.fixture(scope="module")
def old_kernel(programs):
    return build("faults/old_kernel.c", programs / "old_kernel")


@pytest.mark.parametrize("denied, mode", [
    ("DEFER_TASKRUN", "cpu"), ("SUBMIT_ALL", "cpu"), ("io_uring", "cpu"), ("RESOLVE_CACHED", "cpu"),
    ("bpf", "cpu"), ("bpf,PERF_FORMAT_LOST", "cpu"), ("MADV_POPULATE", "cpu"), ("all", "cpu"), ("all", "wall"),
    ("all", "interrupt"),
])
def test_a_flame_graph_comes_out(old_kernel, chain, pytestconfig, denied, mode):
    done = run(old_kernel, denied, SONDE, "record", "--no-inline", "--mode", mode, "-o", "out.html", "-o", "out.folded",
               "--", chain, 300 if mode == "interrupt" else 100)
    # With --deny, another filter may answer first.
    if not pytestconfig.option.deny:
        for feature in denied.replace("all", "SUBMIT_ALL").split(","):
            assert f"refused {feature}\n" in done.stdout
    assert Profile("out.folded").count(";main;outer;inner")
    assert "inner" in run(SONDE, "report", "out.html").stdout


def test_jit_code_runs_without_landlock(old_kernel):
    Path("seven.c").write_text("int main(void) { return 7; }")
    build(Path("seven.c").resolve(), "seven.o", "-fPIC -c")
    done = run(old_kernel, "all", SONDE, "jit", "run", "seven.o", check=False)
    assert done.returncode == 7 and "refused new_calls" in done.stdout, done.stderr
