// The interpreter of call-frame instructions.
#pragma once

#include "unwind/cfi_entry.h"

// The row for `address`, from the FDE that `reader` has just read. False if it is malformed.
bool cfi_program_run(struct cfi_reader *reader, const struct cfi_section *section,
                     const struct fde *fde, uint64_t address, struct row *row);
