"""Every method without its right, over a real connection. tests/unit/rights covers the rights that
a listener always grants."""
import re

import pytest

from support import FIXTURES, ROOT, Agent
from wire import Session, pb

RIGHTS = ["status", "profile", "trace", "debug", "execute", "probe"]
TABLE = {(service, int(number)): (name, set(rights.split(","))) for service, number, name, rights in
         map(str.split, (FIXTURES / "rights.txt").read_text().splitlines()[1:])}
UNDECODABLE = b"\xff"  # keeps a method that is allowed from doing anything


def test_the_agent_has_the_methods_of_the_table_and_no_others(agent):
    session = Session(agent.address)
    found = set()
    for service in session.hello.services:
        ids = {number: session.request(service.id, number, UNDECODABLE) for number in range(128)}
        found |= {(service.name, number) for number, id in ids.items() if session.reply(id).status != pb.UNIMPLEMENTED}
    assert found == set(TABLE)


@pytest.mark.parametrize("allowed", [[], ["debug"], ["execute"], ["probe"], ["debug", "execute"]], ids=str)
def test_each_method_is_denied_exactly_when_a_right_of_its_row_is_missing(start, allowed):
    agent = Agent(start, *(("--allow", ",".join(allowed)) if allowed else ()))
    session = Session(agent.address)
    held = {right for bit, right in enumerate(RIGHTS) if session.hello.rights >> bit & 1}
    assert held == {"status", "profile", "trace", *allowed}
    held |= {"probe"} if "debug" in held else set()
    for (service, number), (name, rights) in TABLE.items():
        missing = ",".join(right for right in RIGHTS if right in rights - held)
        if not missing:
            assert session.reply(session.request(service, number, UNDECODABLE)).status != pb.DENIED
            continue
        for body in (b"", UNDECODABLE):
            assert session.refusal(service, number, body) == (
                pb.DENIED, f"{service}.{name} needs the right '{missing}'; start the agent with --allow {missing}")
        assert f"{service}.{name}\n" in agent.log.read_text()
    session.close()
    agent.stop()


def test_the_protocol_page_lists_the_same_services_methods_and_rights():
    page = (ROOT / "docs/protocol.md").read_text().split("## Services")[1].split("\n#")[0]
    listed = {}
    for service, rights, methods, schema in re.findall(r"^\| `(\w+)` \| (.+?) \| (.+?) \| \[`(.+?)`", page, re.M):
        assert f'"{service}" service' in (ROOT / "proto" / schema).read_text()
        for number, name in re.findall(r"(\d+) (\w+)", methods):
            listed[service, int(number)] = (name, set(re.findall(r"`(\w+)`", rights)))
    assert listed == TABLE
