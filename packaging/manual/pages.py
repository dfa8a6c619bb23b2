"""A help text as a manual page."""

import re

from help_text import Example, Help, Item, Prose


def escape(text: str) -> str:
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq").replace("~", r"\(ti")
    text = re.sub(r"`(.*?)`", r"\\fB\1\\fR", text)
    return r"\&" + text if text.startswith(".") else text


def syntax(text: str) -> str:
    """What is typed as it stands in bold, and what stands for a value in italics."""

    def mark(found: re.Match[str]) -> str:
        is_value = found[0][0].isupper() and not found[0].startswith("SONDE_")
        return rf"\f{'I' if is_value else 'B'}{escape(found[0])}\fR"

    return re.sub(r"[A-Z][A-Z_]*|(?!or\b)[a-z/-][\w/=-]*?(?=[^\w/=-]|$)", mark, text)


def meaning(lines: list[str]) -> list[str]:
    """Lines that are laid out as a list of their own keep their breaks."""
    out: list[str] = []
    for line in lines:
        if out and re.match(r"[a-z]+:", line):
            out.append(".br")
        out.append(escape(line))
    return out


def render(page: Help, section: int, version: str, sections: dict[str, str], see_also: list[str]) -> str:
    title = page.name.replace(" ", "-")
    out = [f'.TH {escape(title.upper())} {section} "" "sonde {version}" "sonde manual"', ".nh", ".ad l"]
    out += [".SH NAME", rf"{escape(title)} \- {escape(page.summary)}"]
    out += [".SH SYNOPSIS", "\n.br\n".join(map(syntax, page.usage)), ".SH DESCRIPTION"]
    for block in page.blocks:
        match block:
            case Prose([heading]) if heading.endswith(":"):
                out.append(f".SS {escape(heading[:-1])}")
            case Prose(lines):
                if lines[0].startswith("TARGET is") and any(line.startswith(".SS") for line in out):
                    out.append(".SS Target")
                out += [] if out[-1].startswith(".S") else [".PP"]
                out += map(escape, lines)
            case Example(lines):
                out += [".PP", ".nf", *map(escape, lines), ".fi"]
            case Item(term, lines):
                out += [".TP", syntax(term), *meaning(lines)]
    for heading, text in sections.items():
        out += [f".SH {heading}", escape(text)]
    references = (rf".BR {escape(name[:-2])} ({name[-1]})" for name in see_also)
    out += [".SH SEE ALSO", ",\n".join(references)]
    return "\n".join(out) + "\n"
