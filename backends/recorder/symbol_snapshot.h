// What is kept of a module so that its frames can be named once the file is gone or rewritten: its
// description, then the parts of the file that names come from, each in a block tagged with its
// offset. Code and data are left out, and so is the DWARF of all but a small file.
#pragma once

#include "backends/recorder/blocks.h"
#include "elf/source.h"
#include "proto/profile.pb.h"
#include <elf.h>

struct symbol_snapshot_range {
  uint64_t offset, size;
};

// Zeroed is finished. It borrows `source`.
struct symbol_snapshot_plan {
  struct elf_source *source;
  struct symbol_snapshot_range *ranges;
  size_t range_count;
  Elf64_Shdr *sections; // with those that are left out marked as having no bytes
  size_t section_count;
  uint64_t sections_offset;
  uint64_t bytes; // about how many the snapshot will take
};

// Appends the header and the description, which alone are also a snapshot.
void symbol_snapshot_begin(struct buffer *out, const sonde_Module *description);

// An `offset` is for a perf map that is kept up to there.
int symbol_snapshot_plan(struct symbol_snapshot_plan *plan, struct elf_source *source,
                         const sonde_Module *description, bool is_debug_file, uint64_t offset);
// Appends one block. Returns 1, 0 when there are no more, or a negative errno.
int symbol_snapshot_next(struct symbol_snapshot_plan *plan, struct buffer *out);
void symbol_snapshot_plan_free(struct symbol_snapshot_plan *plan);

// Reads the header and the description.
bool symbol_snapshot_describe(struct cursor *snapshot, sonde_Module *description);
// Returns a descriptor for a file in memory that has the kept parts, or -ENOENT if there are none.
// The description is set even then, if it can be read.
int symbol_snapshot_open(struct cursor snapshot, bool is_debug_file, sonde_Module *description);
