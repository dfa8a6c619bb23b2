"""What CPython's frames do not say by themselves: a class before 3.11, and a call that is starting."""
import re

import pytest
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
