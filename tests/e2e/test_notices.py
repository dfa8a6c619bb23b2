"""What sonde says while a launched command has the terminal."""
import subprocess

import wire
from meddler import Fault, Meddler
from support import SONDE, TIMEOUT_S, words
from wire import pb


def test_a_notice_waits_for_the_end_of_a_commands_output(agent, chain):
    sentence = b"a notice from the agent"

    def add_notice(frame, link):
        record = bytes([pb.PROFILE_RECORD_NOTICE, len(sentence)]) + sentence
        is_start = frame.flags and b"\x09cpu-clock" in frame.body
        return [frame, frame._replace(kind=wire.DATA, flags=0, body=record)] if is_start else None

    with Meddler(agent.address, Fault(down=add_notice, on_first_link=True)) as meddler:
        said = subprocess.run(words(SONDE, "-H", meddler.address, "record", "--no-inline", "-o", "out.folded", "--", "sh", "-c",
                                    f"printf 'half '; {chain} 50; echo a line"), stdin=subprocess.DEVNULL,
                              stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=TIMEOUT_S, check=True).stdout
    assert said.index(b"half a line\n") < said.index(sentence)
