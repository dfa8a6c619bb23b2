// Rules from Go's table, which gives each function's frame size at every address.
#pragma once

#include "elf/go_table.h"
#include "unwind/row.h"

// Narrows the row's range in any case, and adds to `*work`.
enum lookup go_rules_find(const struct go_table *table, struct block_cache *blocks,
                          uint64_t address, struct row *row, size_t *work);
