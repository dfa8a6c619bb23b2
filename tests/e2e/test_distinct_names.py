"""Different functions get different names, one function gets one, and each is readable."""
import json
import re
from pathlib import Path

import pytest

from support import SLOWNESS, build, record, run, sonde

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


@pytest.mark.parametrize("flags, stacks", [
    ("-g", ["first;sum", "second;sum_all", "first;scale(int)", "second;scale(unsigned int)"]),
    ("", ["first;sum | sum_all", "second;sum | sum_all", "second;scale(int) | scale(unsigned int)"]),
])
def test_folded_functions_with_similar_names(flags, stacks):
    program = build("symbols/similar.cc", "similar", f"{flags} {FOLDING}", "clang++")
    profile = record("-F", 1999 // SLOWNESS, "--", program, PART_MS, "sum", "int", "unsigned")
    for stack in stacks:
        profile.expect(re.escape(f";main;{stack}") + "(;|$)", 10, 35)


def scales(*argv):
    rows = json.loads(sonde(*argv, "--json").stdout)["functions"]
    return sorted(row["name"] for row in rows if row["name"].startswith("scale"))


def test_profiles_agree_on_the_name_of_an_overload():
    program = build("symbols/similar.cc", "similar", "", "clang++")
    for name, parts in {"int": ["int"], "unsigned": ["unsigned"], "both": ["int", "unsigned"]}.items():
        sonde("record", "-F", 1999 // SLOWNESS, "-o", f"{name}.sonde", "-o", f"{name}.pb.gz", "-o", f"{name}.folded",
              "--", program, PART_MS, *parts)
    apart = ["scale(int)", "scale(unsigned int)"]
    assert scales("report", "int.sonde") == ["scale"]
    assert scales("report", "int.sonde", "int.sonde") == ["scale"]
    for kind in ("sonde", "pb.gz"):
        assert scales("report", f"int.{kind}", f"both.{kind}") == apart
        assert scales("report", f"int.{kind}", f"unsigned.{kind}", f"int.{kind}") == apart
        assert scales("diff", f"both.{kind}", f"int.{kind}") == apart
    # Its parameters may have changed between the two.
    assert scales("diff", "int.sonde", "unsigned.sonde") == ["scale"]
    # Folded stacks do not say which overload theirs is.
    assert scales("diff", "int.folded", "both.sonde") == ["scale"]
    assert scales("report", "both.folded", "int.folded", "both.sonde") == ["scale"]
    assert scales("diff", "int.sonde", "both.folded") == apart


def test_only_what_tells_overloads_apart_is_dropped():
    pairs = {"f": "f(int (*)(char)) const &", "L::operator()": "L::operator()(int)", "m::{{closure}}": "m::{{closure}}#ab12cd"}
    others = {"Cart": "Cart#add", "run ": "run (shop.py:3)", "Shop.fill": "Shop.fill_2", "g": "g(int)::h"}
    Path("old").write_text("".join(f"main;{name} 1\n" for name in {**pairs, **others}))
    Path("new").write_text("".join(f"main;{name} 1\n" for name in {**pairs, **others}.values()))
    names = {row["name"] for row in json.loads(sonde("report", "old", "new", "--json").stdout)["functions"]}
    assert names >= {*pairs, *others.values()} and not names & {*pairs.values()}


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
