// Lets probes, in place of a clock, drive a source that copies stacks. The source still follows the
// target and reads the ring.
#pragma once

#include "ebpf/note.h"
#include "profile/source.h"

struct probe_hooks {
  // Set before the source's `open`.
  uint32_t attach_type; // of the probe's program
  bool has_stacks;
  bool has_faults; // notes of page faults come too
  // Set by `open`, and the source's until `close`: the program to jump to, and its `probe_notes`.
  int program_fd, notes_fd;

  // In place of source_yield. Without PROBE_WITH_STACK, `raw` has only its header.
  int (*note)(struct sample_source *source, const struct probe_note *note, struct raw_sample *raw);
  // After the tracker has taken it.
  void (*sideband)(struct sample_source *source, const struct sideband *sideband);
};
