// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// PHP's capture step: follows the one chain of calls that a process without threads has.
#pragma once

#include "runtimes/step.h"

// Indexes of runtime_plan.at. Its root is the address of the current call.
enum php_field {
  PHP_FUNCTION_OPCODES,
  PHP_FUNCTION_OPCODE_COUNT,
  PHP_FUNCTION_FILE, // the first line follows it
};

// What every version has alike.
enum {
  PHP_CALL_OPCODE = 0,
  PHP_CALL_FUNCTION = 24,
  PHP_CALL_FLAGS = 40,
  PHP_CALL_PREVIOUS = 48,
  PHP_CALL_IS_FROM_C = 1 << 17,
  PHP_FUNCTION_NAME = 8,
  PHP_FUNCTION_CLASS = 16,
  PHP_FUNCTION_IS_INTERNAL = 1, // its first byte
  PHP_CLASS_NAME = 8,
  PHP_STRING_HASH = 8,
  PHP_STRING_LENGTH = 16,
  PHP_STRING_TEXT = 24,
  PHP_OPCODE_LINE = 24,
  PHP_OPCODE_BYTES = 32,
};

enum {
  PHP_AT, // indexes runtime_progress.slot: the call to read next
};

// 0 if it cannot be read. Nearly all names have their hash already.
STEP_INLINE uint64_t php_digest(struct runtime_progress *progress, uint64_t string,
                                uint32_t index) {
  struct runtime_text *text = &progress->texts[index];
  uint64_t header[2] = {0};
  if (string && runtime_read(header, sizeof header, string + PHP_STRING_HASH) != 0)
    return 0;
  text->address = string + PHP_STRING_TEXT;
  text->size = header[1];
  if (!string)
    return 1;
  return header[0] ? header[0] : step_digest(progress, text->address, text->size);
}

// Describes a function by its contents, as each closure has a copy and each request compiles it
// anew: `object` is its first line, and `extra` its address. Leaves the function loaded.
STEP_INLINE bool php_identify(const uint16_t *at, struct runtime_progress *progress,
                              uint64_t function, struct runtime_entry *entry) {
  // An internal function is shorter, and can be the last thing in its page.
  bool is_whole = step_load(progress, function, at[PHP_FUNCTION_FILE] + 16U);
  bool is_internal = (is_whole || step_load(progress, function, PHP_FUNCTION_CLASS + 8)) &&
                     step_u8(progress, 0) == PHP_FUNCTION_IS_INTERNAL;
  if (!is_whole && !is_internal)
    return false;
  entry->object = is_internal ? 0 : step_u32(progress, at[PHP_FUNCTION_FILE] + 8U);
  entry->extra = function;
  uint64_t class = step_u64(progress, PHP_FUNCTION_CLASS);
  uint64_t name = php_digest(progress, step_u64(progress, PHP_FUNCTION_NAME), RUNTIME_TEXT_NAME);
  uint64_t file = php_digest(progress, is_internal ? 0 : step_u64(progress, at[PHP_FUNCTION_FILE]),
                             RUNTIME_TEXT_FILE);
  uint64_t scope =
      php_digest(progress, class ? step_word(class + PHP_CLASS_NAME) : 0, RUNTIME_TEXT_SCOPE);
  entry->cookie = step_mix(step_mix(step_mix(0, name), file), scope);
  return name && file && scope;
}

// The innermost call's instruction is in a register, and is saved only now and then.
STEP_INLINE uint32_t php_line(const uint16_t *at, const struct runtime_progress *progress,
                              uint64_t saved) {
  uint64_t start = step_u64(progress, at[PHP_FUNCTION_OPCODES]);
  uint64_t size = (uint64_t)step_u32(progress, at[PHP_FUNCTION_OPCODE_COUNT]) * PHP_OPCODE_BYTES;
  uint64_t offset = progress->written == 1 ? progress->opcode_register - start : size;
  if (offset >= size || offset % PHP_OPCODE_BYTES)
    offset = saved - start;
  return offset < size ? (uint32_t)step_word(start + offset + PHP_OPCODE_LINE) : 0;
}

STEP_INLINE int php_step(const struct runtime_plan *plan, struct runtime_memo *memo,
                         struct runtime_progress *progress, struct runtime_entry *entry) {
  uint64_t call = progress->phase ? progress->slot[PHP_AT] : step_word(plan->root);
  progress->phase = 1;
  if (!call)
    return step_write(entry, RUNTIME_ENTRY_END, 0);
  if (!step_load_stacked(progress, call, PHP_CALL_PREVIOUS + 8))
    return RUNTIME_CAPTURE_LAST;
  progress->slot[PHP_AT] = step_u64(progress, PHP_CALL_PREVIOUS);
  uint64_t function = step_u64(progress, PHP_CALL_FUNCTION);
  uint64_t opcode = step_u64(progress, PHP_CALL_OPCODE);
  bool is_from_c = step_u32(progress, PHP_CALL_FLAGS) & PHP_CALL_IS_FROM_C;
  if (!function) // it stands for generators that have delegated
    return 0;
  step_write(entry, RUNTIME_ENTRY_FRAME, 0);
  if (!php_identify(plan->at, progress, function, entry))
    return RUNTIME_CAPTURE_LAST;
  if (step_u8(progress, 0) != PHP_FUNCTION_IS_INTERNAL) {
    entry->position = php_line(plan->at, progress, opcode);
    entry->flags = is_from_c ? RUNTIME_FRAME_ENDS_RUN : 0;
  } else if (!step_u64(progress, PHP_FUNCTION_NAME)) {
    // A fiber's first call. What resumed it is on another stack.
    return step_write(entry, RUNTIME_ENTRY_END, 0);
  }
  progress->text_index = step_is_new(memo, progress, entry, plan->serial);
  return RUNTIME_CAPTURE_WROTE;
}
