"""What CPython's frames do not say by themselves: a class before 3.11, and a call that is starting."""
import gzip
import re
from collections import defaultdict
from pathlib import Path

import pytest
from pyroscope import fields, varint
from shops import SHOP, start_shop, versions
from support import needs_root, record, record_running, run

pytestmark = [needs_root, pytest.mark.parametrize("python", versions("python3"))]


def functions_of(profile, pattern):
    return {found[1] for stack in profile.stacks for frame in stack.split(";") if (found := re.fullmatch(pattern, frame))}


def has_qualnames(python):
    return run(python, "-c", "import sys; print(sys.version_info >= (3, 11))").stdout.strip() == "True"


def test_every_version_gives_the_compilers_qualified_name(start, python):
    pid = start_shop(start, python, SHOP / "names.py")
    profile = record_running(start, pid, "-p", pid, "-F", 4999, "--cpu-budget", "100%", seconds=0.25)
    # Nothing leads to the one, and the other claims to be Cart's.
    doubtful = {"Hidden.hidden_x", "Borrower.static_x"} if has_qualnames(python) else {"hidden_x", "static_x"}
    assert functions_of(profile, r"(.*_x) \(names\.py\)") == doubtful | {
        "plain_x", "wrapping.<locals>.wrapper_x", "Cart.method_x", "Cart.__private_x", "Cart.static_x", "Cart.class_x",
        "Cart.getter_x", "Cart.setter_x", "Cart.cached_x", "Cart.closed_x", "Cart.described_x", "Cart.Item.nested_x",
        "Cart.outer.<locals>.inner_x", "Cart.outer.<locals>.Local.local_x"}


@pytest.mark.slow
@pytest.mark.parametrize("worker", ["0", "1"])
def test_a_function_has_one_name_in_all_workers(python, worker):
    profile = record("--", python, SHOP / "heirs.py", worker)
    assert len(functions_of(profile, r"(.*price) \(heirs\.py\)")) == 1


def stacks_by_address(function):
    """In out.pprof, the stacks whose innermost native frame is the function, innermost first."""
    profile = fields(gzip.decompress(Path("out.pprof").read_bytes()))
    names = {row[1][0]: profile[6][row[2][0]].decode() for row in map(fields, profile[5])}
    locations = {row[1][0]: row for row in map(fields, profile[4])}
    found = defaultdict(set)
    for packed in (fields(sample)[1][0] for sample in profile[2]):
        stack, addresses, at = [], [], 0
        while at < len(packed):
            number, at = varint(packed, at)
            stack.append(names[fields(locations[number][4][-1])[1][0]])
            addresses.append(locations[number][3])
        if function in stack[:2] and (stack[0] == function or stack[0].endswith(".py)")):
            found[addresses[stack.index(function)][0]].add(tuple(stack))
    return found


@pytest.mark.parametrize("mode", ["cpu", pytest.param("interrupt", marks=pytest.mark.slow)])
def test_a_call_of_the_loop_is_the_callees_from_its_first_instruction(start, python, mode):
    pid = start_shop(start, python, SHOP / "calls.py")
    profile = record_running(start, pid, "-p", pid, "-F", 4999, "--cpu-budget", "100%", "--mode", mode, "--native",
                             "-o", "out.pprof", seconds=0.3)
    assert profile.count(r";call \(.*;right \(|;resume \(.*;left \(|;(left|right) \(.*\.py\)(.*\.py\))") == 0
    counted = re.search(r"(\d+) stacks? without runtime frames", profile.stderr)
    assert profile.count(r"^(?!.*(\.py\)|\[truncated)).*_PyEval_EvalFrameDefault") <= int(counted[1] if counted else 0)
    stacks = stacks_by_address("_PyEval_EvalFrameDefault")
    # The loop takes dozens of instructions to link its frame, and a tenth of the samples are in those.
    assert {stack[0] for stack in stacks[min(stacks)]} <= {f"{name} (calls.py)" for name in ("left", "right", "call", "resume")}
