"""Calls between source files run one way, as the linker sees them."""
import json
import os
from collections import defaultdict
from pathlib import Path

from support import BUILD, ROOT, run


def calls():
    """For each source file, those whose symbols it uses."""
    sources = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        source = Path(os.path.relpath(Path(entry["directory"], entry["file"]), ROOT))
        if source.parts[0] in ("proto", "core", "backends", "clients") and (BUILD / entry["output"]).exists():
            sources[entry["output"]] = source
    definers, users = defaultdict(set), defaultdict(set)
    for line in run("nm", "--extern-only", "--portability", "--print-file-name", *sources, cwd=BUILD).stdout.splitlines():
        output, name, kind = line.split()[:3]
        (users if kind in "Uw" else definers)[name].add(sources[output.rstrip(":")])
    graph = defaultdict(set)
    for name in users.keys() & definers.keys():
        for user in users[name]:
            graph[user] |= {definer for definer in definers[name] if definer.parts[:2] == user.parts[:2]}
    return graph


def circles(graph):
    def reached(start):
        seen, todo = set(), [start]
        while todo:
            new = graph.get(todo.pop(), set()) - seen
            seen |= new
            todo += new
        return seen

    reach = {file: reached(file) for file in graph}
    groups = {tuple(sorted(str(other) for other in reach[file] if file in reach.get(other, ()))) for file in graph}
    return sorted(group for group in groups if len(group) > 1)


def test_no_files_call_one_another_in_a_circle():
    assert circles({"a": {"b"}, "b": {"c"}, "c": {"a", "d"}}) == [("a", "b", "c")]
    graph = calls()
    assert len(graph) > 200
    assert circles(graph) == [], "\n".join(map(" ".join, circles(graph)))
