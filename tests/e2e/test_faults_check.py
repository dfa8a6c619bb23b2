"""The check that follows every fault notices each thing that can be left behind."""
import signal

import pytest

from fault_scenarios import SEEKS, fault_programs, on, packed, stage, target_of  # noqa: F401
from faults import Client
from support import needs_root, wait_until
from wire import pb

pytestmark = needs_root


def notices(stage, *names):
    with pytest.raises(AssertionError, match="left behind") as caught:
        stage.check(patience_s=0)
    assert all(f"'{name}'" in str(caught.value) for name in names), caught.value


@on("cpu")
def test_it_notices_descriptors_memory_and_rings(stage):
    stage.warm_up()
    with Client(stage) as client:
        client.open("sampler", pb.PROFILE_METHOD_START, pb.ProfileRequest(target=target_of(client)))
        notices(stage, "descriptors", "heap blocks", "heap bytes", "shared mappings")
    stage.check()


@on("command")
def test_it_notices_children_and_orphans(stage):
    with Client(stage) as client:
        client.ask("launcher", pb.LAUNCHER_RELEASE, client.open("launcher", pb.LAUNCHER_LAUNCH, pb.LaunchRequest(
            arguments=packed("sh", "-c", "setsid sleep 1d > /dev/null 2>&1 & echo; wait")), pb.Launched)[1])
        wait_until(lambda: len(stage.descendants()) == 2)
        orphan = stage.descendants()[1]
        try:
            notices(stage, "children", "orphans")
        finally:
            orphan.kill()
    stage.check()


@on("trace")
def test_it_notices_trace_instances(stage):
    with Client(stage) as client:
        client.open("trace", pb.TRACE_METHOD_START, pb.TraceRequest(target=target_of(client), events=[SEEKS]))
        notices(stage, "trace instances")
    stage.check()


@on("gator")
def test_it_notices_an_enabled_driver(stage):
    with Client(stage) as client:
        client.open("gator", pb.GATOR_METHOD_START)
        notices(stage, "enabled drivers")
    stage.check()


@on("debug")
def test_it_notices_stopped_threads_and_a_harmed_target(stage):
    with Client(stage) as client:
        client.open("debug", pb.DEBUG_ATTACH, pb.DebugAttach(pid=stage.target.pid, suspend=True))
        notices(stage, "stopped threads")
    stage.check()
    stage.target.process.send_signal(signal.SIGTERM)
    with pytest.raises(AssertionError, match="the target was harmed"):
        stage.check()
    stage.renew_target()


@on("queries")
def test_it_notices_an_agent_that_has_died(stage):
    stage.agent.process.kill()
    stage.agent.process.wait()
    with pytest.raises(AssertionError, match="the agent died"):
        stage.check()
