// Finds FDEs in a section that has no index, by building a coarse one in slices. Linkers keep FDEs
// mostly in the order of their code, so one small entry stands for a whole run of them.
#pragma once

#include "elf/cfi_entry.h"
#include "elf/debug_section.h"
#include "unwind/row.h"

enum cfi_scan_state {
  CFI_SCAN_INFLATING,
  CFI_SCAN_INDEXING,
  CFI_SCAN_COMPLETE,
  CFI_SCAN_INCOMPLETE, // some FDEs could not be indexed
};

// Zeroed, it stands for a section that is not there.
struct cfi_scan {
  struct cfi_section section;
  enum cfi_scan_state state;
  struct debug_section compressed;
  struct inflater *inflater;
  uint64_t code_start, code_size;
  uint64_t next_offset;
  bool has_skipped;
  struct cfi_run *runs;
  size_t count, capacity;
};

// `code_size` must fit in 32 bits. `compressed` is NULL, or has the section's bytes.
void cfi_scan_open(struct cfi_scan *scan, const struct cfi_section *section,
                   const struct debug_section *compressed, uint64_t code_start, uint64_t code_size);
void cfi_scan_close(struct cfi_scan *scan);

// Leaves the FDE's CIE in the reader. If there is no FDE, narrows the row's range to the gap.
enum lookup cfi_scan_find(struct cfi_scan *scan, struct cfi_reader *reader, uint64_t address,
                          struct fde *fde, struct row *row);
