"""The structure of a program's --help, from which its manual page and its completions are made.

A help text is usage lines, then prose at the margin and indented lists. An item of a list is an
option or another term, and its meaning, which may go on in lines that are indented further.
"""

import re
from dataclasses import dataclass, field

FLAG = r"--?[a-zA-Z][\w-]*"
VALUE = r"(?:unix:)?[A-Z][A-Z_.:,=%]*(?:so)?(?= |$)"
# Such as "-F, --freq HZ", "-x, or --csv", "--from WHEN, --to WHEN" and "-- COMMAND...".
OPTION = re.compile(rf"((?:{FLAG}|--)(?: {VALUE})?(?:(?:,|(?<=,)) (?:or )?{FLAG}(?: {VALUE})?)*)(?: +|$)(.*)")
TERM = re.compile(r"(\S.*?)  +(.*)")
ITEM_INDENT = 6  # the most: that of a long option with no short one


@dataclass
class Prose:
    lines: list[str]


@dataclass
class Example:
    lines: list[str]


@dataclass
class Item:
    term: str
    lines: list[str]

    @property
    def flags(self) -> list[str]:
        return re.findall(rf"(?<!\S){FLAG}", self.term)

    @property
    def value(self) -> str:
        """The name of what an option takes, or ""."""
        found = re.search(rf" ({VALUE})", self.term)
        return found[1] if found else ""

    @property
    def gist(self) -> str:
        """The meaning's first clause."""
        return re.split(r"; | \(", " ".join(" ".join(self.lines).split()))[0]


@dataclass
class Help:
    name: str  # such as "sonde record"
    summary: str
    usage: list[str] = field(default_factory=list)
    blocks: list[Prose | Example | Item] = field(default_factory=list)

    @property
    def items(self) -> list[Item]:
        return [block for block in self.blocks if isinstance(block, Item)]

    @property
    def options(self) -> list[Item]:
        return [item for item in self.items if item.flags]

    @property
    def prose(self) -> str:
        return " ".join(line for block in self.blocks if isinstance(block, Prose) for line in block.lines)

    @property
    def actions(self) -> list[str]:
        """The words that may follow a command's name, as in `perf record|stat`."""
        pattern = rf" {self.name.split()[-1]} ([a-z|]+)"
        return [word for words in re.findall(pattern, "\n".join(self.usage)) for word in words.split("|")]


def parse(name: str, summary: str, text: str) -> Help:
    usage, body = text.split("\n\n", 1)
    parsed = Help(name, summary, [re.sub(r"^Usage.*?: ", "", line).strip() for line in usage.splitlines()])
    last: Prose | Example | Item | None = None
    for line in body.splitlines():
        words = line.strip()
        indent = len(line) - len(line.lstrip())
        block: Prose | Example | Item
        if not words:
            last = None
            continue
        if not indent:
            block = Prose([words])
        elif indent > ITEM_INDENT and isinstance(last, Item):
            last.lines.append(words)
            continue
        elif found := OPTION.fullmatch(words) or TERM.fullmatch(words):
            block = Item(found[1], [found[2]] if found[2] else [])
        else:
            block = Example([line])
        if last and type(block) is type(last) and not isinstance(block, Item):
            last.lines += block.lines
        else:
            parsed.blocks.append(last := block)
    return parsed
