"""A main that ends in a tail call."""
import re

from support import build, record, run


def test_main_keeps_its_frame_and_gains_no_callee_that_it_never_had():
    program = build("programs/tail_main.c", "tail_main")
    assert re.search(r"\t(jmp|b)\s+\w+ <jumped_to>", run("objdump", "-d", program).stdout)
    profile = record("--", program)
    assert profile.count(";__libc_start_call_main;main;jumped_to") == profile.count(";jumped_to") > 0
    assert profile.count(";before") > 0 and profile.count(";after") > 0
    assert profile.count(";main(;.*)?;(before|after|main)(;|$)") == 0
