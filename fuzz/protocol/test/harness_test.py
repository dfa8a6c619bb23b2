#!/usr/bin/env python3
"""Shows that the harness's checks can fail, and that an input always does the same.

harness_test.py BUILD
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = Path(sys.argv.pop(1)).resolve()


class HarnessTest(unittest.TestCase):
    def setUp(self) -> None:
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.fuzzer = self.scratch / "fuzzer"

    def execute(self, *command: str | Path) -> subprocess.CompletedProcess[str]:
        environment = os.environ | {"SONDE_FUZZ_TRACE": "1", "ASAN_OPTIONS": "symbolize=0"}
        return subprocess.run(
            command, capture_output=True, errors="replace", cwd=self.scratch, env=environment
        )

    def build_faulty(self, *flags: str) -> subprocess.CompletedProcess[str]:
        options: list[str | Path] = ["--build", BUILD, "-o", self.fuzzer, *flags]
        options += ["--stand-ins", HERE / "stand_ins.c", HERE / "faulty.c"]
        return self.execute(HERE.parent / "with_plugin.py", *options)

    def test_a_way_to_the_real_kernel_fails_the_build(self) -> None:
        for flag, error_text in [
            ("-DWITH_IMPORT", "could reach the real system through: inotify_init1."),
            ("-DWITH_INSTRUCTION", "makes a system call without libc"),
        ]:
            result = self.build_faulty(flag)
            self.assertEqual(result.returncode, 1)
            self.assertIn(error_text, result.stderr)
            self.assertFalse(self.fuzzer.exists())

    def test_each_fault_of_a_plugin_is_found(self) -> None:
        built = self.build_faulty()
        self.assertEqual(built.returncode, 0, built.stderr)
        findings = [
            None,
            "call 3 never ends",
            "1 blocks of memory are left, 1 bytes in all",
            "a descriptor outlives every session",
            "the agent made a call that blocks",
            "faulty.Erase ran with only the rights 0x7",
            "heap-use-after-free",
        ]
        for method, expected in enumerate(findings):
            # The second client makes one request to the plug-in.
            (self.scratch / "input").write_bytes(bytes([0, 0x20, 0xE0, method, 0]))
            result = self.execute(self.fuzzer, "input")
            found = re.search("(?:FINDING|SUMMARY: AddressSanitizer): (.*?)(?: \\(|$)", result.stderr, re.M)
            self.assertEqual(found and found[1], expected)
            self.assertEqual(result.returncode == 0, expected is None)

    def transcripts(self, inputs: list[Path]) -> dict[str, str]:
        result = self.execute(BUILD / "fuzz/fuzz-protocol", *inputs)
        self.assertEqual(result.returncode, 0, result.stderr[-2000:])
        return dict(re.findall(r"Running: (\S+)\n(.*?\| digest \w+)", result.stderr, re.DOTALL))

    def test_an_input_does_the_same_whatever_ran_before(self) -> None:
        corpora = HERE.parent.parent / "corpus"
        shutil.unpack_archive(corpora / "protocol.tar.xz", self.scratch)
        inputs = [*sorted(self.scratch.iterdir())[::8], *sorted((corpora / "protocol").iterdir())]
        forwards, backwards = self.transcripts(inputs), self.transcripts(inputs[::-1])
        self.assertEqual(len(forwards), len(inputs))
        self.assertEqual([name for name in forwards if forwards[name] != backwards[name]], [])


unittest.main()
