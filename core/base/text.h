// Text from targets, peers and people.
#pragma once

#include "base/macros.h"

// Copies as much as fits, and always terminates.
void text_copy(char *out, size_t out_size, const char *text);
#define TEXT_COPY(array, text) text_copy(array, sizeof(array), text)

// In place, replaces with '?' each byte that is not part of valid UTF-8 or that belongs to a
// control character or line separator.
void text_make_printable(char *text);

// Of UTF-8. A wide character counts as one.
size_t text_count_characters(const char *text);
// The bytes that the first `count` characters take, or all if there are fewer.
size_t text_prefix_size(const char *text, size_t count);

// Cuts a byte-order mark and surrounding white space. Returns a pointer into `text`.
char *text_trim(char *text);

bool text_starts_with(const char *text, const char *prefix);
bool text_ends_with(const char *text, const char *suffix);

// Parses the whole of `text` as a decimal number up to `max`. Returns 0, -EINVAL or -ERANGE.
int text_to_u64(const char *text, uint64_t max, uint64_t *value);

// Writes `size * 2 + 1` bytes.
void text_from_bytes_hex(char *out, const uint8_t *bytes, size_t size);
