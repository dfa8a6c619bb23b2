#!/usr/bin/env python3
"""Writes docs/limits.md from the limits in the source; with --check, only compares.

A limit stands beside the code that it bounds, as a comment and a definition:

    // Limit: what it is of. Past it: what happens.
    #define LIMIT_NAME_UNIT value
"""
import ast
import operator
import re
import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/limits.md"
INTRODUCTION = """\
# Limits

Each limit of size, depth, count and rate stands beside the code that it bounds, and `./dev lint`
writes this table from those. The sizes of a message's strings and lists are in
[`proto/*.options`](../proto); a request with a larger one is refused as malformed. A file that a
capture has sampled is held open, even once deleted, until that session closes.

| Name | Value | Of | Past it |
|---|---|---|---|
"""
DEFINITION = re.compile(r"((?:^//.*\n)*)^#define (LIMIT_\w+) +(.*)$", re.M)
COMMENT = re.compile(r"Limit: (.+)\. Past it: (.+)\.$")
CONSTANTS = {"KIB": 1 << 10, "MIB": 1 << 20, "UINT32_MAX": (1 << 32) - 1}
OPERATORS = {ast.Mult: operator.mul, ast.LShift: operator.lshift, ast.Add: operator.add, ast.Sub: operator.sub}
SIZES = [(1 << 30, " GiB"), (1 << 20, " MiB"), (1 << 10, " KiB"), (1, " bytes")]
TIMES = [(10**9, " s"), (10**6, " ms"), (1000, " µs"), (1, " ns")]
# By the last word of a name: its scale, and the units to choose from.
UNITS = {"BYTES": (1, SIZES), "MIB": (1 << 20, SIZES), "S": (10**9, TIMES), "MS": (10**6, TIMES),
         "US": (1000, TIMES), "NS": (1, TIMES), "HZ": (1, [(1, " Hz")]), "PERCENT": (1, [(1, "%")]),
         "PPM": (1, [(1, " ppm")])}


def evaluate(node: ast.expr) -> int:
    if isinstance(node, ast.BinOp):
        return int(OPERATORS[type(node.op)](evaluate(node.left), evaluate(node.right)))
    return CONSTANTS[node.id] if isinstance(node, ast.Name) else int(ast.literal_eval(node))


def definitions() -> Iterator[tuple[Path, str, int, str]]:
    """Each limit's file, name, value and comment."""
    for top in ("proto", "core", "backends", "clients"):
        for path in sorted((ROOT / top).rglob("*.[ch]"), key=lambda path: (path.parts[:len(ROOT.parts) + 2], path)):
            for comment, name, text in DEFINITION.findall(path.read_text()):
                value = evaluate(ast.parse(re.sub(r"(?<=\d)U?L*\b|UINT64_C", "", text), mode="eval").body)
                yield path.relative_to(ROOT), name, value, " ".join(comment.replace("//", "").split())


def row(path: Path, name: str, value: int, comment: str) -> str:
    words = COMMENT.search(comment)
    if not words:
        sys.exit(f"{path}: {name} needs a comment of the form 'Limit: ... Past it: ...'")
    scale, units = UNITS.get(name.split("_")[-1], (1, [(1, "")]))
    size, unit = next((size, unit) for size, unit in units if value * scale % size == 0)
    return f"| `{name}` | {value * scale // size:,}{unit} | {words[1]} | {words[2]} |\n"


def page() -> str:
    text = INTRODUCTION
    for folder, limits in groupby(definitions(), lambda limit: "/".join(limit[0].parent.parts[:2])):
        text += f"| **[{folder}](../{folder})** | | | |\n" + "".join(row(*limit) for limit in limits)
    return text


if __name__ == "__main__":
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(page())
    elif PAGE.read_text() != page():
        sys.exit("docs/limits.md is out of date: run ./dev lint")
