"""The client's help texts as completions for bash, zsh and fish."""

import re
from dataclasses import dataclass
from pathlib import Path
from shlex import quote

from help_text import Help, Item

CHOICES = {
    "MODE": "cpu wall interrupt",
    "ORDER": "self total",
    "FORMAT": "text jsonl json dat",
    "HOW": "fp lbr dwarf",
}
# How zsh and fish complete each other kind of value. sonde.bash.in has its own list.
KINDS = {
    "FILE": ("_files", "-F"),
    "DIR": ("_files -/", "-a '(__fish_complete_directories)'"),
    "PID": ("_pids", "-a '(__fish_complete_pids)'"),
    "COMM": ("_process_names -a", "-a '(__fish_complete_proc)'"),
    "ADDRESS": ("_sonde_address", "-a '(__sonde_addresses)'"),
}


def kind(option: Item) -> str:
    return re.split(r"\W", option.value)[0]


@dataclass
class Command:
    name: str
    summary: str
    actions: list[str]
    options: list[Item]
    takes_files: bool


def command(page: Help, record: Help) -> Command:
    """Options that only the usage or the prose mentions count too."""
    options = list(page.options)
    if "as for `sonde record`" in page.prose:
        mentioned = re.findall(r"(?<!\S)-[\w-]+", page.prose[page.prose.index("TARGET is") :])
        options += [option for option in record.options if set(option.flags) & set(mentioned)]
    usage = " ".join(page.usage)
    if "[--json]" in usage and not any("--json" in option.flags for option in options):
        options.append(Item("--json", ["print JSON"]))
    options.append(Item("-h, --help", ["show the help"]))
    takes_files = bool(re.search(r"\] (FILE|OLD|OBJECT)", usage))
    return Command(page.name.split()[-1], page.summary, page.actions, options, takes_files)


def bash(main: Help, commands: list[Command]) -> str:
    def case(name: str, words: list[str], options: list[Item], files: bool = False) -> str:
        flags = [f"{flag}={kind(option)}" for option in options for flag in option.flags]
        return f"  {quote(name)}) next={quote(' '.join(words))} flags={quote(' '.join(flags))} files={int(files)} ;;"

    cases = [case("", [each.name for each in commands], main.options)]
    cases += [case(each.name, each.actions, each.options, each.takes_files) for each in commands]
    choices = [f"  {name}) offer={quote(words)} ;;" for name, words in CHOICES.items()]
    template = Path(__file__).with_name("sonde.bash.in").read_text()
    return template.replace("@COMMANDS@", "\n".join(cases)).replace("@CHOICES@", "\n".join(choices))


def zsh_specs(options: list[Item]) -> list[str]:
    specs = []
    for option in options:
        name = kind(option)
        action = f"({CHOICES[name]})" if name in CHOICES else KINDS.get(name, (" ",))[0]
        gist = re.sub(r"([][:\\])", r"\\\1", option.gist)
        for flag in option.flags:
            joint = "" if not name else "=" if flag.startswith("--") else "+" if len(flag) == 2 else ""
            specs.append(quote(f"*{flag}{joint}[{gist}]" + (f":{name}:{action}" if name else "")))
    return specs


def zsh(main: Help, commands: list[Command]) -> str:
    def arguments(specs: list[str]) -> str:
        return " \\\n      ".join(["_arguments", *specs])

    out = [
        "#compdef sonde",
        "_sonde_address() {",
        "  if compset -P 'ssh:'; then _hosts",
        "  elif compset -P 'unix:'; then _files",
        "  else compadd -S '' ssh: exec: unix: tcp:",
        "  fi",
        "}",
        "local context state state_descr line ret=1",
        "local -A opt_args",
        "local -a described=(",
        *(f"  {quote(f'{each.name}:{each.summary}')}" for each in commands),
        ")",
        arguments([*zsh_specs(main.options), "'(-)1: :->command'", "'(-)*:: :->rest'"]) + " && ret=0",
        "[[ $state != command ]] || { _describe command described; return }",
        "[[ $state == rest ]] || return ret",
        "local dashes=${words[(i)--]}",
        "if (( dashes < CURRENT )); then",
        "  shift dashes words",
        "  (( CURRENT -= dashes ))",
        "  _normal",
        "  return",
        "fi",
        "case $words[1] in",
    ]
    for each in commands:
        specs = zsh_specs(each.options)
        specs += [quote(f"1:action:({' '.join(each.actions)})")] if each.actions else []
        specs += ["'*:file:_files'"] if each.takes_files else []
        out += [f"  {each.name})", f"    {arguments(specs)} ;;"]
    return "\n".join([*out, "esac", ""])


def fish(main: Help, commands: list[Command]) -> str:
    def lines(name: str, options: list[Item]) -> list[str]:
        out = []
        for option in options:
            words = [f"complete -c sonde -n '__sonde_in {name}'"]
            for flag in option.flags:
                words.append(f"-{'l' if flag[1] == '-' else 's' if len(flag) == 2 else 'o'} {flag.lstrip('-')}")
            if value := kind(option):
                words.append("-r" if value == "FILE" else "-x")
                words.append(f"-a '{CHOICES[value]}'" if value in CHOICES else KINDS.get(value, ("", ""))[1])
            out.append(" ".join([*filter(None, words), "-d", quote(option.gist)]))
        return out

    valued = [flag for option in main.options if option.value for flag in option.flags]
    out = [
        "function __sonde_words -d 'The words from the name of the command on'",
        "    set -l words (commandline -opc)[2..]",
        "    while string match -q -- '-*' $words[1]",
        f"        contains -- $words[1] {' '.join(valued)}; and set -e words[1]",
        "        set -e words[1]",
        "    end",
        "    string join \\n -- $words",
        "end",
        "function __sonde_in",
        "    set -l words (__sonde_words)",
        '    test "$words[1]" = "$argv[1]"; and not contains -- -- $words',
        "end",
        "function __sonde_addresses",
        "    printf '%s\\n' exec: unix: tcp: ssh: ssh:(__fish_print_hostnames)",
        "end",
        "function __sonde_launched",
        "    set -l words (commandline -opc)",
        "    set -l dashes (contains -i -- -- $words); or return",
        "    set -e words[1..$dashes]",
        '    complete -C (string join " " -- (string escape -- $words) (commandline -ct))',
        "end",
        "complete -c sonde -f -a '(__sonde_launched)'",
        *lines("", main.options),
    ]
    for each in commands:
        out.append(f"complete -c sonde -n __sonde_in -a {each.name} -d {quote(each.summary)}")
        if each.actions:
            out.append(f"""complete -c sonde -n 'test "$(__sonde_words)" = {each.name}' -a '{" ".join(each.actions)}'""")
        if each.takes_files:
            out.append(f"complete -c sonde -n '__sonde_in {each.name}' -F")
        out += lines(each.name, each.options)
    return "\n".join([*out, ""])
