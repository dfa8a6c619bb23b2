"""Different functions get different names, one function gets one, and each is readable."""
import re
from pathlib import Path

import pytest

from support import SLOWNESS, build, record, run

PART_MS = 40 * SLOWNESS
FOLDING = "-ffunction-sections -fuse-ld=lld -Wl,--icf=all"


def expect_each(profile, *stacks):
    for stack in stacks:
        profile.expect(re.escape(stack) + "(;|$)", 4, 25)


@pytest.mark.parametrize("flags", ["-g", "-gdwarf-4 -gsplit-dwarf"])
def test_overloads_lambdas_and_folded_functions(flags):
    program = build("symbols/twins.cc", "twins", f"{flags} {FOLDING} -fno-ipa-icf", "g++")
    expect_each(record("-F", 1999 // SLOWNESS, "--", program, PART_MS),
                ";main;Blob::Blob(Blob const&)", ";main;Blob::Blob(Blob&&)",
                ";main;shop::total;shop::price(int)", ";main;shop::total;shop::price(char const*)",
                ";main;shop::total;shop::total(double)::{lambda(int)#1}::operator()",
                ";main;shop::total;shop::total(double)::{lambda(int)#2}::operator()",
                ";main;count;sum_ages", ";main;bill;sum_prices")


def test_without_debug_info_folded_functions_are_listed():
    program = build("symbols/twins.cc", "twins", f"{FOLDING} -fno-ipa-icf", "g++")
    expect_each(record("-F", 1999 // SLOWNESS, "--", program, PART_MS),
                ";main;count;sum_ages | sum_prices", ";main;bill;sum_ages | sum_prices")


def test_a_reused_jit_address_has_the_name_of_its_time():
    program = build("symbols/reused_address.c", "reused")
    profile = record("--", "sh", "-c", f"exec {program} {600 * SLOWNESS} >map")
    Path(Path("map").read_text()).unlink()
    profile.expect(r";early;shop\.Cart\.fill(;|$)", 40, 55)
    profile.expect(r";late;second(;|$)", 40, 55)
    profile.expect(r";early;second", 0, 2)


def test_ocaml():
    Path("shop.ml").write_text("""
        let rec ( +! ) a b = if b = 0 then a else 1 + (a +! (b - 1))
        let () = while Sys.time () < 0.1 do ignore (List.map (fun a -> a +! 50) (List.init 500 succ)) done
    """)
    run("ocamlopt", "-inline", 0, "-o", "shop", "shop.ml")
    record("-F", 1999 // SLOWNESS, "--", Path("shop").resolve()).expect(r";Stdlib\.List\.map;.*Shop\.\+!", 30)
