# The bridge without the debugger that it drives: the harness stands in for that.
harnesses += {'gdb': {
  'sources': files('gdb_packet_fuzz.c') + target_cpu_sources + gdb_bridge_sources,
  'dependencies': capture,
}}
