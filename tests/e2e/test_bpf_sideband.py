"""The BPF source keeps up with what a target does between samples, even where the kernel skips its programs."""
import os
import subprocess
import sys
import textwrap

import pytest
from support import SLOWNESS, TIMEOUT_S, build, needs_root, record

pytestmark = needs_root
BPF = ("--source", "bpf", "--no-inline")
ONE_CPU = ("taskset", "-c", min(os.sched_getaffinity(0)))


@pytest.fixture(scope="session")
def remap(programs):
    return build("bpf/remap.c", programs / "remap", "-D_GNU_SOURCE")


@pytest.fixture(scope="session")
def libraries(programs):
    return [build("bpf/remap.c", programs / f"{side}.so", f"-D_GNU_SOURCE -DSPIN={side} -shared -fPIC -nostdlib")
            for side in ("left", "right")]


@pytest.fixture
def churn(start, remap):
    """A kernel with full preemption often stops this inside the program for mappings, and then skips that."""
    start(*ONE_CPU, remap, "churn")


@pytest.mark.parametrize("scene", ["mmap", "mprotect", "mremap"])
def test_code_that_replaces_code_has_its_own_names(remap, libraries, churn, scene):
    profile = record(*BPF, "-F", 4999 // SLOWNESS, "--", *ONE_CPU, remap, scene, *libraries, 600)
    for side in ("left", "right"):
        assert profile.count(f";main;calls_{side};{side}(;|$)") > 20 / SLOWNESS
    assert profile.count(";calls_left;right|;calls_right;left") == 0, profile.stacks.most_common(4)


def test_every_brief_descendant_is_followed_through_its_exec(chain, churn):
    loop = f"for i in $(seq 40); do sh -c '{chain} 3; true'; done"
    profile = record(*BPF, "--", *ONE_CPU, "sh", "-c", loop)
    assert profile.count(";_start;.*;main;outer;inner") > 60 / SLOWNESS
    assert profile.count("^chain;.*;inner") == profile.count(";inner")
    assert profile.stats["truncated_by_reason"].get("unknown_mapping", 0) <= profile.total / 50


def test_a_capture_gets_nothing_of_a_later_target_with_the_same_id(chain):
    """The first capture lasts for as long as either of its two processes."""
    script = f"""
        import subprocess
        from pathlib import Path
        from support import Agent, Recording, record_running

        def start(*argv, **options):
            return subprocess.Popen([str(word) for word in argv], **options)

        agent, sleeper, first = Agent(start), start("sleep", 1000), start("sleep", 1000)
        target = ("--source", "bpf", "-p", f"{{sleeper.pid}},{{first.pid}}")
        recording = Recording(start, *target, program=agent.client, name="first")
        first.kill()
        first.wait()
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(first.pid - 1))
        heir = start("{chain}")
        assert heir.pid == first.pid
        record_running(start, heir.pid, *target, seconds=0.05, program=agent.client).expect("^chain;")
        assert recording.stop().count("^chain;") == 0
    """
    subprocess.run(["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", sys.executable, "-B", "-c",
                    textwrap.dedent(script)], check=True, timeout=TIMEOUT_S,
                   env=dict(os.environ, PYTHONPATH=os.path.dirname(__file__)))
