"""Each request and event of the debug service, spoken with stock protobuf."""
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

import wire
from debugging import (FIRST_ARGUMENT, FIRST_SAVED, PC, SP, TRAP, Crowd, Debugger, debuggees,  # noqa: F401
                       frames_of, symbols)
from support import Agent, run, wait_until
from wire import pb


def test_attach_describes_the_process_and_detach_ends_the_stream(agent, start, debuggees):
    target = Crowd(start, debuggees, "busy", threads=5)
    debugger = Debugger(agent, target.tids()[-1])
    assert (debugger.pid, debugger.context.name, debugger.context.invocations) == (target.pid, "crowd", 5)
    assert debugger.event("CONTEXT_REGISTERED").pid == target.pid
    assert sorted(debugger.event("INVOCATION_REGISTERED").tid for _ in range(5)) == target.tids()
    loaded = {Path(module.file.path).name for module in debugger.all_seen("MODULE_LOADED")}
    assert {"crowd", "libc.so.6", "[vdso]"} <= loaded

    other = wire.Session(agent.address)
    status = other.call("debug", pb.DEBUG_GET_STATUS, reply_type=pb.DebugStatus)
    assert (status.contexts, status.invocations, status.breakpoints) == (1, 5, 0)
    [context] = other.call("debug", pb.DEBUG_LIST_CONTEXTS, reply_type=pb.DebugContexts).contexts
    assert (context.pid, context.suspended, context.sessions) == (target.pid, 0, 1)
    assert "not attached" in other.refusal("debug", pb.DEBUG_SUSPEND, pb.DebugThreads(pid=target.pid))[1]
    assert agent.task_count() == 1

    debugger.ask("DETACH")
    assert target.is_free()
    assert not debugger.event("CONTEXT_UNREGISTERED").has_exited
    target.finish()


def test_modules_and_functions_match_the_file(agent, start, debuggees):
    debugger = Debugger(agent, Crowd(start, debuggees, "busy").pid)

    def functions(module, position=0):
        page = debugger.ask("GET_MODULE", module=module.file.id, with_functions=True, page=position)
        return [*page.functions, *(functions(module, page.next_page) if page.next_page else ())]

    program = debugger.program()
    page = debugger.ask("GET_MODULE", module=program.file.id)
    headers = run("readelf", "-lnW", debuggees.crowd).stdout
    assert f"Build ID: {page.module.file.build_id.hex()}" in headers
    assert [segment.address - program.bias for segment in page.segments] == [
        int(address, 16) for address in re.findall(r"LOAD +\S+ (\S+)", headers)]
    listed = {function.name: (function.address - program.bias, function.size) for function in functions(program)}
    wanted = {name: place[:2] for name, place in symbols(debuggees.crowd).items() if place[2] in "tT"}
    assert wanted.items() <= listed.items()

    debugger.event("INVOCATION_REGISTERED")
    [libc] = [module for module in debugger.all_seen("MODULE_LOADED") if "libc.so" in module.file.path]
    names = {function.name for function in functions(libc)}
    assert len(names) > 1500 and {"malloc", "qsort", "epoll_wait"} <= names

    address, size, _ = symbols(debuggees.crowd)["work"]
    code = debugger.function("work")
    assert (code.function.address, code.code) == (
        address + program.bias, debuggees.crowd.read_bytes()[address:address + size])
    assert "no function 'absent'" in debugger.refused("GET_FUNCTION", module=program.file.id, name="absent")


def test_any_set_of_threads_is_suspended_and_resumed(agent, start, debuggees):
    target = Crowd(start, debuggees, "busy", threads=5)
    debugger = Debugger(agent, target.pid)
    chosen = target.tids()[1:3]

    def suspended():
        return [thread.tid for thread in debugger.threads() if thread.state == pb.DEBUG_SUSPENDED]

    debugger.ask("SUSPEND", tids=chosen)
    assert suspended() == chosen
    for thread in debugger.threads(with_stacks=True):
        assert (debugger.names_in(thread)[-1:] == ["busy"]) == (thread.tid in chosen)
        assert not thread.truncation
    assert "is running" in debugger.refused("STEP", tid=target.pid)
    assert "has no thread 1" in debugger.refused("SUSPEND", tids=[1])
    debugger.ask("RESUME", tids=chosen[:1])
    assert suspended() == chosen[1:]
    debugger.ask("SUSPEND")
    assert target.statuses("State") == {"t"}
    debugger.ask("RESUME")
    target.finish()
    end = debugger.event("CONTEXT_UNREGISTERED")
    assert (end.has_exited, end.code, end.signal) == (True, 0, 0)


def test_breakpoints_are_hit_listed_hidden_and_removed(agent, start, debuggees):
    target = Crowd(start, debuggees, "count")
    debugger, onlooker = Debugger(agent, target.pid), Debugger(agent, target.pid)
    work = debugger.function("work")
    address = work.function.address
    added = [debugger.ask("ADD_BREAKPOINT", **place) for place in (
        {"address": address}, {"module": "crowd", "function": "work"},
        {"module": str(debuggees.crowd), "module_address": address - debugger.program().bias})]
    assert [breakpoint.address for breakpoint in added] == [address] * 3
    assert target.code_at(address) == TRAP
    assert debugger.ask("GET_LOCAL", address=address, size=4).value == work.code[:4]
    assert debugger.function("work").code == work.code
    debugger.ask("SET_LOCAL", address=address, value=work.code)
    assert target.code_at(address) == TRAP
    if len(TRAP) > 1:
        assert debugger.ask("GET_LOCAL", address=address + 2, size=4).value == work.code[2:6]
        assert "no instruction begins" in debugger.refused("ADD_BREAKPOINT", address=address + 2)
    assert "no code at 0x10" in debugger.refused("ADD_BREAKPOINT", address=16)
    assert "needs a function" in debugger.refused("ADD_BREAKPOINT", module="crowd")

    target.go()
    stop = debugger.event("STOPPED")
    assert (stop.reason, list(stop.breakpoints)) == (pb.DEBUG_STOP_BREAKPOINT, [1, 2, 3])
    assert debugger.names_in(stop.invocation) == ["work", "check_work", "counted"]
    assert onlooker.event("STOPPED") == stop and len(onlooker.all_seen("BREAKPOINT_RESOLVED")) == 3
    assert [(found.id, found.hits) for found in onlooker.listing("LIST_BREAKPOINTS", pb.DebugBreakpoint)] == [
        (1, 1), (2, 1), (3, 1)]
    assert "no breakpoint 1" in onlooker.refused("REMOVE_BREAKPOINT", id=1)
    for breakpoint in added:
        debugger.ask("REMOVE_BREAKPOINT", id=breakpoint.id)
    debugger.ask("RESUME")
    target.finish()
    debugger.event("CONTEXT_UNREGISTERED")
    assert len(debugger.all_seen("STOPPED")) == 1
    assert len(debugger.all_seen("INVOCATION_REGISTERED")) == 5
    assert len(debugger.all_seen("INVOCATION_UNREGISTERED")) == 5


def test_a_pending_breakpoint_follows_its_module_in_and_out(agent, start, debuggees):
    target = Crowd(start, debuggees, "load", debuggees.plugin)
    debugger = Debugger(agent, target.pid)
    assert debugger.ask("ADD_BREAKPOINT", module="plugin", function="plugin_twice").address == 0
    debugger.event("INVOCATION_REGISTERED")
    debugger.seen.clear()
    debugger.count_stops(target)
    assert [name for name, _ in debugger.seen if name.startswith(("MODULE", "BREAK", "STOP"))] == [
        "MODULE_LOADED", "BREAKPOINT_RESOLVED", "STOPPED", "MODULE_UNLOADED"] * 2
    target.finish()


def test_an_address_in_a_module_is_not_placed_in_another_build_of_it(agent, start, debuggees, work):
    plugin = Path(shutil.copy(debuggees.plugin, work))
    target = Crowd(start, debuggees, "load", plugin)
    debugger = Debugger(agent, target.pid)
    debugger.ask("ADD_BREAKPOINT", module="plugin", module_address=symbols(plugin)["plugin_twice"][0])
    target.go()
    debugger.event("STOPPED")
    os.replace(shutil.copy(plugin, work / "rebuilt"), plugin)
    debugger.ask("RESUME")
    debugger.event("MODULE_LOADED")
    assert [found.address for found in debugger.listing("LIST_BREAKPOINTS", pb.DebugBreakpoint)] == [0]
    target.finish()


def test_a_step_outlasts_a_suspension_by_another_session(agent, start, debuggees):
    target = Crowd(start, debuggees, "count")
    wait_until(lambda: target.statuses("State") == {"S"})
    debugger = Debugger(agent, target.pid, suspend=True)
    back = debugger.register(target.pid, PC, frame=1)
    debugger.ask("STEP", tid=target.pid, kind=pb.DEBUG_STEP_OUT)
    run(*agent.client, "stacks", "-p", target.pid)
    other = Debugger(agent, target.pid)
    other.ask("SUSPEND")
    other.ask("DETACH")
    target.go()
    assert debugger.event("STOPPED").reason == pb.DEBUG_STOP_STEP
    assert debugger.register(target.pid, PC) == back
    debugger.ask("DETACH")
    target.finish()


def test_a_step_keeps_out_of_handlers_and_loses_no_signal(agent, start, debuggees):
    target = Crowd(start, debuggees, "busy", threads=5)
    debugger, other = Debugger(agent, target.pid), Debugger(agent, target.pid)
    debugger.ask("ADD_BREAKPOINT", function="check_work")
    tid = debugger.event("STOPPED").invocation.tid
    debugger.ask("REMOVE_BREAKPOINT", id=1)
    # The range holds the thread's loop and not the handler, so only going into that would end the step.
    handler = debugger.function("count_signal").function
    assert handler.address < min(debugger.function(name).function.address for name in ("busy", "check_work"))
    debugger.ask("STEP", tid=tid, kind=pb.DEBUG_STEP_OVER, address=handler.address + handler.size,
                 end_address=2**63)
    for _ in range(50):
        other.request(*other.message("SEND_SIGNAL", {"tid": tid, "signal": signal.SIGRTMIN}))
        other.ask("SUSPEND", tids=[tid])
        other.ask("RESUME", tids=[tid])
    for _ in range(50):
        assert not hasattr(debugger.event("SIGNAL_RECEIVED", "STOPPED"), "reason")
    other.close()
    debugger.ask("DETACH")
    assert target.finish() == 50


def test_a_step_ends_when_a_handler_makes_its_system_call_fail(agent, start, debuggees):
    target = Crowd(start, debuggees, "wake", threads=2)
    wait_until(lambda: target.statuses("State") == {"S"})
    debugger, tid = Debugger(agent, target.pid, suspend=True), target.tids()[1]
    debugger.ask("SEND_SIGNAL", tid=tid, signal=signal.SIGUSR1)
    debugger.ask("STEP", tid=tid, resume_others=True)
    stop = debugger.event("STOPPED")
    assert (stop.reason, debugger.names_in(stop.invocation)) == (pb.DEBUG_STOP_STEP, ["waking"])
    debugger.ask("DETACH")
    assert target.process.stdout.readline() == b"woken\n"
    assert target.finish() == 1


def test_each_kind_of_step(agent, start, debuggees):
    target = Crowd(start, debuggees, "count")
    debugger = Debugger(agent, target.pid)
    debugger.ask("ADD_BREAKPOINT", function="check_work")
    target.go()
    tid = debugger.event("STOPPED").invocation.tid
    debugger.ask("REMOVE_BREAKPOINT", id=1)
    caller = debugger.function("check_work").function
    code = debugger.instructions("check_work")
    call = next(index for index, (_, name) in enumerate(code) if name in ("call", "blr"))

    def step(**fields):
        debugger.ask("STEP", tid=tid, **fields)
        stop = debugger.event("STOPPED")
        assert (stop.reason, stop.invocation.tid) == (pb.DEBUG_STOP_STEP, tid)
        return debugger.register(tid, PC)

    assert step() == code[1][0]
    assert step(kind=pb.DEBUG_STEP_TO, address=code[call][0]) == code[call][0]
    assert step(kind=pb.DEBUG_STEP_OVER) == code[call + 1][0]
    back = debugger.register(tid, PC, frame=1)
    assert step(kind=pb.DEBUG_STEP_OUT, resume_others=True) == back
    assert step(kind=pb.DEBUG_STEP_TO, address=caller.address) == caller.address
    whole = {"address": caller.address, "end_address": caller.address + caller.size}
    assert step(**whole) == debugger.function("work").function.address
    assert step(kind=pb.DEBUG_STEP_OUT) == code[call + 1][0]
    assert step(kind=pb.DEBUG_STEP_OVER, **whole) == back
    debugger.ask("RESUME")
    target.finish()


def test_locals_of_any_frame_are_read_and_changed(agent, start, debuggees):
    target = Crowd(start, debuggees, "count")
    debugger = Debugger(agent, target.pid)
    debugger.ask("ADD_BREAKPOINT", function="work")
    target.go()
    tid = debugger.event("STOPPED").invocation.tid
    assert debugger.register(tid, FIRST_ARGUMENT) == 0
    bottom, top = (debugger.register(tid, SP, frame) for frame in (1, 2))
    slots = debugger.ask("GET_LOCAL", kind=pb.DEBUG_SLOT, tid=tid, frame=1, offset=bottom - top, size=top - bottom)
    assert slots.address == bottom and debugger.register(tid, PC, frame=2).to_bytes(8, "little") in slots.value
    assert "not saved" in debugger.refused("GET_LOCAL", kind=pb.DEBUG_REGISTER, tid=tid, frame=1,
                                           number=FIRST_ARGUMENT)
    assert "no frame 99" in debugger.refused("GET_LOCAL", kind=pb.DEBUG_REGISTER, tid=tid, frame=99)
    assert "cannot read memory at 0x8" in debugger.refused("GET_LOCAL", address=8, size=1)

    # check_work has saved its caller's register, so the two frames have their own.
    inner, outer = (debugger.register(tid, FIRST_SAVED, frame) for frame in (1, 2))
    place = {"kind": pb.DEBUG_REGISTER, "tid": tid, "number": FIRST_SAVED, "frame": 2}
    debugger.ask("SET_LOCAL", **place, value=(77).to_bytes(8, "little"))
    assert [debugger.register(tid, FIRST_SAVED, frame) for frame in (1, 2)] == [inner, 77]
    debugger.ask("SET_LOCAL", **place, value=outer.to_bytes(8, "little"))

    debugger.ask("SET_LOCAL", kind=pb.DEBUG_REGISTER, tid=tid, number=FIRST_ARGUMENT, value=b"\5")
    debugger.ask("DETACH")
    assert target.process.wait() == 9  # the program has noticed a wrong result


def test_watchpoints_cover_threads_that_start_later(agent, start, debuggees):
    target = Crowd(start, debuggees, "count")
    debugger = Debugger(agent, target.pid)
    address = debugger.variable("last_input")
    watch = {"kind": pb.DEBUG_WATCH_WRITE, "address": address}
    assert "multiple of" in debugger.refused("ADD_BREAKPOINT", **watch, size=3)
    assert "kernel refused" in debugger.refused("ADD_BREAKPOINT", kind=pb.DEBUG_WATCH_WRITE,
                                                address=2**64 - 8, size=8)
    added = [debugger.ask("ADD_BREAKPOINT", **watch, size=size) for size in (1, 2, 4, 8)]
    assert "only 4" in debugger.refused("ADD_BREAKPOINT", **watch, size=8)
    for watchpoint in added[:3]:
        debugger.ask("REMOVE_BREAKPOINT", id=watchpoint.id)
    stops = debugger.count_stops(target)
    assert [(stop.reason, list(stop.breakpoints)) for stop in stops] == [
        (pb.DEBUG_STOP_WATCHPOINT, [added[3].id])] * 400
    target.finish()


def test_each_watchpoint_that_an_access_touches_is_hit_after_it(agent, start, debuggees):
    target = Crowd(start, debuggees, "count")
    debugger = Debugger(agent, target.pid)
    address = debugger.variable("last_input")
    debugger.ask("ADD_BREAKPOINT", kind=pb.DEBUG_WATCH_WRITE, address=address, size=1)
    debugger.ask("ADD_BREAKPOINT", kind=pb.DEBUG_WATCH_ACCESS, address=address, size=8)
    debugger.ask("ADD_BREAKPOINT", kind=pb.DEBUG_WATCH_WRITE, address=debugger.variable("signal_count"), size=8)
    debugger.ask("SET_LOCAL", address=address, value=b"\xff" * 8)
    target.go()
    assert list(debugger.event("STOPPED").breakpoints) == [1, 2]
    assert debugger.ask("GET_LOCAL", address=address, size=8).value == bytes(8)
    debugger.ask("DETACH")
    target.finish()


@pytest.mark.parametrize("way", ["step", "break", "watch"])
def test_an_atomic_update_gets_done_however_it_is_stopped(agent, start, debuggees, way):
    """On AArch64 it is a loop, which starts again after any trap between its load and its store."""
    target = Crowd(start, debuggees, "atomic")
    debugger = Debugger(agent, target.pid)
    code, updates = debugger.instructions("add_atomically"), 20
    if way == "step":
        debugger.ask("ADD_BREAKPOINT", function="add_atomically")
        target.go()
        tid = debugger.event("STOPPED").invocation.tid
        debugger.ask("REMOVE_BREAKPOINT", id=1)
        path = []
        while (pc := debugger.register(tid, PC)) in dict(code):
            assert pc not in path
            path.append(pc)
            debugger.ask("STEP", tid=tid)
            debugger.event("STOPPED")
        assert path[-1] == code[-1][0]
        assert debugger.ask("GET_LOCAL", address=debugger.variable("atomic_sum"), size=1).value == b"\1"
        debugger.ask("DETACH")
    else:
        [store] = [address for address, name in code if name in ("lock", "stlxr")]
        watch = {"kind": pb.DEBUG_WATCH_WRITE, "address": debugger.variable("atomic_sum"), "size": 8}
        debugger.ask("ADD_BREAKPOINT", **(watch if way == "watch" else {"address": store}))
        assert len(debugger.count_stops(target)) == updates
    target.finish()


def test_a_hit_can_suspend_its_thread_alone_and_brings_a_deep_stack(agent, start, debuggees):
    target = Crowd(start, debuggees, "deep")
    debugger = Debugger(agent, target.pid)
    debugger.ask("ADD_BREAKPOINT", function="work", thread_only=True)
    target.go()
    stop = debugger.event("STOPPED")
    assert len(frames_of(stop.invocation)) > 2000 and not stop.invocation.truncation
    assert [thread.state for thread in debugger.threads()] == [pb.DEBUG_RUNNING, pb.DEBUG_SUSPENDED]
    debugger.ask("RESUME")
    target.finish()


def test_signals_are_reported_and_can_be_held_dropped_or_replaced(agent, start, debuggees):
    target = Crowd(start, debuggees, "wait", threads=5)
    debugger = Debugger(agent, target.pid)
    debugger.ask("SEND_SIGNAL", tid=target.pid, signal=signal.SIGRTMIN)
    received = debugger.event("SIGNAL_RECEIVED")
    assert (received.tid, received.signal) == (target.pid, signal.SIGRTMIN)
    debugger.ask("SET_STOP_SIGNALS", stop_signals=1 << signal.SIGTERM - 1)
    for instead in (0, signal.SIGUSR1):
        debugger.ask("SEND_SIGNAL", tid=target.pid, signal=signal.SIGTERM)
        stop = debugger.event("STOPPED")
        assert (stop.reason, stop.signal) == (pb.DEBUG_STOP_SIGNAL, signal.SIGTERM)
        debugger.ask("RESUME", deliveries=[pb.DebugDelivery(tid=target.pid, signal=instead)])
    assert target.finish() == 2


def test_a_launched_program_is_held_until_every_session_is_ready(agent, debuggees):
    first = Debugger(agent, launch=[debuggees.story, debuggees.plugin])
    assert first.event("STOPPED").reason == pb.DEBUG_STOP_EXEC
    second = Debugger(agent, first.pid)
    assert second.context.is_held
    first.ask("MAKE_READY")
    assert "MakeReady" in first.refused("STEP", tid=first.pid)
    assert [thread.state for thread in first.threads()] == [pb.DEBUG_SUSPENDED]
    second.ask("MAKE_READY")
    assert first.event("CONTEXT_UNREGISTERED").code == second.event("CONTEXT_UNREGISTERED").code == 9
    assert b"".join(first.all_seen("OUTPUT")) == b"total 44\n"

    abandoned = Debugger(agent, launch=["sleep", "1000"])
    abandoned.close()
    wait_until(lambda: not os.path.exists(f"/proc/{abandoned.pid}"), "the launched program to end")


def test_breakpoints_by_name_outlast_an_exec_from_any_thread(agent, start, debuggees):
    target = Crowd(start, debuggees, "exec")
    debugger = Debugger(agent, target.pid, suspend=True)
    debugger.ask("ADD_BREAKPOINT", module="crowd", function="main")
    for _ in range(5):
        assert debugger.run_to_stop().invocation.tid == target.pid
        assert len(debugger.threads()) == 1
    debugger.ask("DETACH")
    target.finish()


def test_shutdown_is_announced_and_frees_the_target(agent, start, debuggees):
    target = Crowd(start, debuggees, "busy", threads=5)
    debugger = Debugger(agent, target.pid)
    debugger.ask("ADD_BREAKPOINT", function="work")
    debugger.event("STOPPED")
    agent.process.terminate()
    assert debugger.receive(lambda frame: frame.kind == wire.EVENT).method == pb.SESSION_EVENT_SHUTDOWN
    assert not debugger.event("CONTEXT_UNREGISTERED").has_exited
    assert target.is_free()
    debugger.close()
    assert agent.process.wait() == 0
    target.finish()


def test_a_slow_session_blocks_nothing_and_is_told_what_it_missed(agent, start, debuggees):
    target = Crowd(start, debuggees, "deep")
    fast, slow = Debugger(agent, target.pid), Debugger(agent, target.pid)
    fast.ask("ADD_BREAKPOINT", function="work")
    target.go()
    tid = fast.event("STOPPED").invocation.tid
    fast.ask("REMOVE_BREAKPOINT", id=1)
    stops = 300  # each with a stack of 2,000 frames
    for _ in range(stops - 1):
        fast.ask("STEP", tid=tid)
        fast.event("STOPPED")
    fast.ask("RESUME")
    target.finish()
    slow.event("CONTEXT_UNREGISTERED")
    missed = sum(event.stops for event in slow.all_seen("MISSED"))
    assert missed and missed + len(slow.all_seen("STOPPED")) == stops


def test_the_debug_right_is_needed(start):
    session = wire.Session(Agent(start).address)
    status, sentence = session.refusal("debug", pb.DEBUG_ATTACH, pb.DebugAttach(pid=start("sleep", 100).pid))
    assert status == pb.DENIED and "--allow debug" in sentence
