// Reads of a target's memory for a runtime's decoders, in a process that may block. The memory is
// untrusted, and changes meanwhile. Nearby reads share one system call, and their number is
// bounded.
#pragma once

#include "base/macros.h"

// Limit: reads of a runtime's memory for one question or one stack. Past it: that has no answer.
#define LIMIT_RUNTIME_READS (256 * KIB)

// Chooses the target, by any of its threads, and forgets what was read before.
void runtime_memory_open(uint32_t tid);
// Forgets what was read, so that reading it again shows whether it has changed.
void runtime_memory_forget(void);
// Gives the next question its own allowance of reads.
void runtime_memory_renew(void);
// Whether a read has found that the target has ended.
bool runtime_memory_is_gone(void);

// Returns 0 if it read everything, and otherwise zeroes `to`.
long runtime_read(void *to, uint32_t size, uint64_t address);
// An unsigned integer of up to 8 bytes, or 0 if it cannot be read.
uint64_t runtime_read_uint(uint64_t address, uint32_t size);

static inline uint64_t runtime_read_word(uint64_t address) {
  return runtime_read_uint(address, 8);
}

// `size` bytes, or as many as fit with a NUL.
bool runtime_read_text(char *out, size_t out_size, uint64_t address, uint64_t size);
// As UTF-8: `count` characters of `width` bytes each, which is 1 (Latin-1), 2 or 4.
void runtime_text_from_wide(char *out, size_t out_size, const void *characters, size_t count,
                            size_t width);
// A C string, cut to fit.
bool runtime_read_string(char *out, size_t out_size, uint64_t address);
// Scattered words, in few system calls. One that cannot be read gives 0.
void runtime_read_words(const uint64_t *addresses, uint64_t *words, size_t count);
