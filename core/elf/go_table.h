// The table of functions that Go's runtime needs, and that stripping therefore leaves: pclntab, in
// the forms of Go 1.18 and later. Every `blocks` may be NULL.
#pragma once

#include "elf/elf_file.h"

// Zeroed, it has no functions.
struct go_table {
  struct elf_part part; // from the table's header on
  uint64_t function_count, text_start;
  uint64_t names, units, files, values, functions; // offsets in the part
  uint8_t instruction_bytes, word_bytes;
  bool is_1_18;                              // or 1.19
  uint64_t header_search, relocation_search; // how far go_table_open has looked
};

bool elf_file_is_go(const struct elf_file *file);

// Starts from a zeroed table. Returns 0, also for a file that is not Go; -EINPROGRESS after a slice
// of a search, or -EAGAIN, to be repeated; -EPROTONOSUPPORT for an unknown form; or another error.
int go_table_open(struct go_table *table, const struct elf_file *file);

// Sets `*address` to that from which a function's `inline_tree` counts. It may read megabytes.
int go_table_find_function_data(const struct go_table *table, const struct elf_file *file,
                                uint64_t *address);

enum {
  GO_FLAG_TOP_FRAME = 1,
  GO_FLAG_WRITES_SP = 2,
};

struct go_function {
  uint64_t start, end;
  uint64_t name; // an offset in the part
  uint32_t unit;
  uint8_t flags;
  uint32_t frame_sizes, files, lines, inlined_calls; // tables for go_table_value, or 0
  uint32_t inline_tree;                              // UINT32_MAX if there is none
};

// The address of one of the `function_count` functions, in their order.
uint64_t go_table_start(const struct go_table *table, uint64_t number);
// Returns 0, -EBADMSG, or -ENOENT with the range set to that of the nearest function.
int go_table_function(const struct go_table *table, struct block_cache *blocks, uint64_t address,
                      struct go_function *function);

struct go_value {
  int32_t value;       // -1 is none
  uint64_t start, end; // the addresses that have it
  size_t bytes_read;
};

// What one of the function's tables says of `address`. False if it is malformed.
bool go_table_value(const struct go_table *table, struct block_cache *blocks,
                    const struct go_function *function, uint32_t values, uint64_t address,
                    struct go_value *value);

// The offset in the part of the path that a value of `files` stands for, or UINT64_MAX.
uint64_t go_table_path(const struct go_table *table, const struct go_function *function,
                       int32_t file);

struct go_inlined_call {
  uint64_t name;    // an offset in the part
  uint64_t address; // has the line of the call, and lies in whatever the caller was inlined into
};

// The call that a value of `inlined_calls` stands for. `tree` begins at the function's inline tree.
bool go_table_inlined_call(const struct go_table *table, const struct go_function *function,
                           const struct file_range *tree, int32_t index,
                           struct go_inlined_call *call);
