// Reading JSON where it lies, for documents whose values would take many times their size as
// json-c's objects. A value is a cursor over its text. What is not as expected fails the cursor.
#pragma once

#include "base/buffer.h"
#include "base/cursor.h"

// Finds the value of each key in an object. That of a missing key is empty.
void json_scan_members(struct cursor *object, const char *const *keys, size_t count,
                       struct cursor *values);
// What lies between an array's brackets. Each of the below takes one value from it, and its comma.
struct cursor json_scan_items(struct cursor array);

// Any value, unread.
struct cursor json_scan_value(struct cursor *values);
uint64_t json_scan_number(struct cursor *values);
// Valid until the next use of `scratch`; "" on failure.
const char *json_scan_text(struct cursor *values, struct buffer *scratch);
// Takes the next value only if it is spelled just so.
bool json_scan_word(struct cursor *values, const char *word);
