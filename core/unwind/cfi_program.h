// The interpreter of call-frame instructions.
#pragma once

#include "elf/cfi_entry.h"
#include "unwind/row.h"

// Limit: one function's rules. Past it: they are not used.
#define LIMIT_UNWIND_FDE_BYTES (128 * KIB)

// The row for `address`, from the FDE that `reader` has just read. False if it is malformed.
bool cfi_program_run(struct cfi_reader *reader, const struct cfi_section *section,
                     const struct fde *fde, uint64_t address, struct row *row);
