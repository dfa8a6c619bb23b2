#!/usr/bin/env python3
"""Prints bpftool's light skeleton with its loader's data compressed, for base/bpf_skeleton.h.

    skeleton.py BPFTOOL ZSTD OBJECT NAME

That data is a quarter of the static agent otherwise. It becomes its size, the compressed size, both as
32 bits, and a zstd frame.
"""
import ast
import re
import struct
import subprocess
import sys

bpftool, zstd, program, name = sys.argv[1:]
skeleton = subprocess.run([bpftool, "gen", "skeleton", "-L", program, "name", name], check=True,
                          stdout=subprocess.PIPE, text=True).stdout
found = re.search(r'opts[._]data\b.*?("\\\n[\s\S]*?");\n', skeleton)
if not found:
    sys.exit("this bpftool's skeleton has an unknown form")
data = ast.literal_eval("b" + found[1])
packed = subprocess.run([zstd, "-19", "-c", f"--stream-size={len(data)}"], check=True, input=data,
                        stdout=subprocess.PIPE).stdout
literal = "".join(f"\\x{byte:02x}" for byte in struct.pack("<II", len(data), len(packed)) + packed)
# The pragma keeps our warnings out of generated code.
print(f'#pragma GCC system_header\n{skeleton[:found.start(1)]}"{literal}"{skeleton[found.end(1):]}')
