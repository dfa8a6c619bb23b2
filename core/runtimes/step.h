// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What every runtime's capture step is made of. A step has no loop, reads a few objects and writes
// at most one entry, so that the oldest verifier accepts it inside bpf_loop.
//
// The includer first declares `long runtime_read(void *to, uint32_t size, uint64_t address)`, which
// returns 0 if it read everything.
#pragma once

#include "runtimes/plan.h"

#define STEP_INLINE static inline __attribute__((always_inline, unused))
// Keeps the compiler from checking a copy of a value in place of the value, as the verifier would
// not follow that.
#define STEP_PIN(value) __asm__ volatile("" : "+r"(value))

STEP_INLINE uint64_t step_mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15ULL;
  return hash ^ hash >> 29;
}

// 0 if it cannot be read.
STEP_INLINE uint64_t step_word(uint64_t address) {
  uint64_t word = 0;
  return runtime_read(&word, sizeof word, address) == 0 ? word : 0;
}

// Reads the start of an object, whose fields the next three then give.
STEP_INLINE bool step_load(struct runtime_progress *progress, uint64_t address, uint64_t size) {
  STEP_PIN(size);
  return size <= sizeof progress->block &&
         runtime_read(&progress->block, (uint32_t)size, address) == 0;
}

// The same for the next frame of a stack that grows upward. A read costs far more than its bytes
// do, so while frames lie close together, those below are read along with it.
STEP_INLINE bool step_load_stacked(struct runtime_progress *progress, uint64_t address,
                                   uint64_t size) {
  const uint64_t most = 8 * RUNTIME_WINDOW_WORDS;
  uint64_t stride = progress->last_stacked - address;
  progress->last_stacked = address;
  if (stride > most / 4 || size > 8 * RUNTIME_STACKED_WORDS || address % 8)
    return step_load(progress, address, size);
  if (address < progress->window_start ||
      address + size > progress->window_start + progress->window_size) {
    uint64_t below = address % 4096 < most - size ? address % 4096 : (most - size) & -8ULL;
    uint64_t bytes = below + size;
    STEP_PIN(bytes);
    progress->window_size = 0;
    if (bytes > most || runtime_read(progress->window, (uint32_t)bytes, address - below) != 0)
      return false;
    progress->window_start = address - below;
    progress->window_size = bytes;
  }
  __builtin_memcpy(progress->block.words,
                   &progress->window[(address - progress->window_start) / 8 % RUNTIME_WINDOW_WORDS],
                   8 * RUNTIME_STACKED_WORDS);
  return true;
}

STEP_INLINE uint64_t step_u64(const struct runtime_progress *progress, uint32_t offset) {
  return progress->block.words[offset / 8 % 32];
}

STEP_INLINE uint32_t step_u32(const struct runtime_progress *progress, uint32_t offset) {
  return progress->block.ints[offset / 4 % 64];
}

STEP_INLINE uint8_t step_u8(const struct runtime_progress *progress, uint32_t offset) {
  return progress->block.bytes[offset % 256];
}

// A hash of a text's size and its last 64 bytes, for a cookie. 0 if it cannot be read.
STEP_INLINE uint64_t step_digest(struct runtime_progress *progress, uint64_t address,
                                 uint64_t size) {
  uint64_t *tail = progress->tail, part = size;
  __builtin_memset(tail, 0, sizeof progress->tail);
  STEP_PIN(part);
  if (part > sizeof progress->tail)
    part = sizeof progress->tail;
  if (runtime_read(tail, (uint32_t)part, address + size - part) != 0)
    return 0;
  uint64_t hash =
      step_mix(step_mix(step_mix(step_mix(size + 1, tail[0]), tail[1]), tail[2]), tail[3]);
  return step_mix(step_mix(step_mix(step_mix(hash, tail[4]), tail[5]), tail[6]), tail[7]) | 1;
}

STEP_INLINE int step_write(struct runtime_entry *entry, enum runtime_entry_type type,
                           uint64_t object) {
  entry->object = object;
  entry->cookie = entry->extra = 0;
  entry->position = 0;
  entry->type = (uint8_t)type;
  entry->flags = entry->text_index = entry->text_size = 0;
  return type == RUNTIME_ENTRY_END ? RUNTIME_CAPTURE_WROTE | RUNTIME_CAPTURE_LAST
                                   : RUNTIME_CAPTURE_WROTE;
}

// Whether a frame's function is seen for the first time. If so, put its names in `progress->texts`
// and set `text_index` to 1, as it may be freed, or its process gone, before the agent looks.
// `owner` stands for the processes in which its cookie means the same.
STEP_INLINE bool step_is_new(struct runtime_memo *memo, struct runtime_progress *progress,
                             const struct runtime_entry *frame, uint32_t owner) {
  uint64_t key = step_mix(frame->cookie + owner, frame->object);
  uint32_t *named = &memo->named[key % 16384];
  if (*named == key >> 32 || progress->written > RUNTIME_ENTRIES / 2)
    return false;
  *named = (uint32_t)(key >> 32);
  progress->has_new_function = true;
  return true;
}

STEP_INLINE int step_write_text(struct runtime_progress *progress, struct runtime_entry *entry) {
  uint64_t index = progress->text_index - 1;
  STEP_PIN(index);
  progress->text_index = 0;
  if (index >= RUNTIME_TEXT_COUNT)
    return 0;
  struct runtime_text *text = &progress->texts[index];
  uint64_t size = text->size;
  if (size > LIMIT_RUNTIME_NAME_BYTES)
    return 0;
  STEP_PIN(size);
  if (size > sizeof entry->text)
    size = sizeof entry->text;
  step_write(entry, RUNTIME_ENTRY_TEXT, 0);
  if (size && runtime_read(entry->text, (uint32_t)size, text->address) != 0)
    return 0;
  entry->text_index = (uint8_t)index;
  entry->text_size = (uint8_t)size;
  text->address += size;
  text->size -= size;
  if (text->size)
    progress->text_index = (uint32_t)index + 1;
  else if (index == RUNTIME_TEXT_NAME || (index == RUNTIME_TEXT_FILE && progress->texts[2].size))
    progress->text_index = (uint32_t)index + 2;
  else
    entry->flags = true;
  return RUNTIME_CAPTURE_WROTE;
}
