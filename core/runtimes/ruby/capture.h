// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Ruby's capture step: finds the thread's context, and goes through its array of frames.
#pragma once

#include "runtimes/step.h"

// Indexes of runtime_plan.at. Its root is the address of the pointer to the virtual machine.
enum ruby_field {
  RB_VERSION, // 31 for 3.1
  RB_THREAD_CONTEXT,
  RB_FRAME_BYTES,
  RB_BODY_LINES, // the table's address, then its positions, its size and its index
  RB_CLASS_PATH, // 0 where it is an instance variable
  RB_CLASS_ATTACHED,
  RB_SINGLETON_FLAG,
};

// What every version has alike.
enum {
  RB_VM_MAIN_RACTOR = 32,
  RB_VM_MAIN_THREAD = 40,
  RB_THREAD_RACTOR = 24,
  RB_THREAD_VM = 32,
  RB_CONTEXT_STACK = 0,
  RB_CONTEXT_STACK_WORDS = 8,
  RB_CONTEXT_FRAME = 16,
  RB_CONTEXT_TAG = 24,
  RB_CONTEXT_THREAD = 48,
  RB_FRAME_PC = 0,
  RB_FRAME_CODE = 16,
  RB_FRAME_ENVIRONMENT = 32,
  RB_CODE_BODY = 16,
  RB_BODY_WORDS = 4,
  RB_BODY_INSTRUCTIONS = 8,
  RB_BODY_PATH = 64,
  RB_BODY_LABEL = 80,
  RB_BODY_FIRST_LINE = 88,
  RB_METHOD_DEFINITION = 16,
  RB_METHOD_OWNER = 32,
  RB_DEFINITION_NAME = 32, // its serial number follows
  RB_VARIABLES_METHOD = 8,

  // An environment's flags. The method and the enclosing environment are in the words below them.
  RB_MAGIC_MASK = 0x7fff0001,
  RB_MAGIC_C_METHOD = 0x55550001,
  RB_MAGIC_EVAL = 0x77770001,
  RB_MAGIC_PLACEHOLDER = 0x79990001,
  RB_IS_LOCAL = 0x2,
  RB_IS_FROM_C = 0x20,
  RB_IS_C_FRAME = 0x80,

  // An object's flags.
  RB_TYPE_MASK = 0x1f,
  RB_TYPE_CLASS = 0x2,
  RB_TYPE_MODULE = 0x3,
  RB_TYPE_STRING = 0x5,
  RB_TYPE_ARRAY = 0x7,
  RB_INTERNAL_MASK = 0xf01f,
  RB_INTERNAL_VARIABLES = 0x201a,
  RB_INTERNAL_METHOD = 0x601a,
  RB_LAYOUT_FLAG = 0x2000, // a string is apart from its object; an array is within it

  // An entry's flag.
  RB_FRAME_IS_BY_NAMES = 1 << RUNTIME_FRAME_OWN_SHIFT,

  // A thread that runs Ruby code has a tag on its C stack, most often near the innermost frame.
  RB_NEAR_TAG_BYTES = 16384,
};

enum {
  RB_PHASE_START,
  RB_PHASE_THREAD,
  RB_PHASE_FRAME,
  RB_PHASE_ENVIRONMENT,
};

// Indexes of runtime_progress.slot.
enum {
  RB_AT,   // the thread or frame to read next
  RB_END,  // the main thread, or the end of the frames
  RB_BEST, // the context whose tag is nearest above the stack pointer
  RB_DISTANCE,
  RB_ENVIRONMENT,
  RB_CODE,
  RB_PC,
  RB_FLAGS,        // of the frame's own environment
  RB_IS_EVALUATED, // its code came from a string, within its method
  RB_OWNER,        // of the method that was identified last
  RB_NAME,
};

STEP_INLINE bool ruby_string(const uint16_t *at, uint64_t string, struct runtime_text *text) {
  uint64_t words[4];
  if (runtime_read(words, sizeof words, string) != 0 || (words[0] & RB_TYPE_MASK) != RB_TYPE_STRING)
    return false;
  bool is_apart = words[0] & RB_LAYOUT_FLAG, is_short = !is_apart && at[RB_VERSION] == 31;
  text->size = is_short ? words[0] >> 14 & 31 : words[2];
  text->address = is_apart ? words[3] : string + (is_short ? 16 : 24);
  return true;
}

// The address of its elements, or 0 if it is no array.
STEP_INLINE uint64_t ruby_elements(uint64_t array) {
  uint64_t flags = step_word(array);
  if ((flags & RB_TYPE_MASK) != RB_TYPE_ARRAY)
    return 0;
  return flags & RB_LAYOUT_FLAG ? array + 16 : step_word(array + 32);
}

// The label and path of the body that is loaded. The path may come with the real path, in an array.
STEP_INLINE bool ruby_texts(const uint16_t *at, struct runtime_progress *progress) {
  uint64_t path = step_u64(progress, RB_BODY_PATH), paths = ruby_elements(path);
  return ruby_string(at, step_u64(progress, RB_BODY_LABEL), &progress->texts[RUNTIME_TEXT_NAME]) &&
         ruby_string(at, paths ? step_word(paths) : path, &progress->texts[RUNTIME_TEXT_FILE]);
}

// Returns a method entry's cookie, or 0 if it is none. A process never gives two definitions one
// serial number, though its children may.
STEP_INLINE uint64_t ruby_identify_method(struct runtime_progress *progress, uint64_t method) {
  if (!step_load(progress, method, RB_METHOD_OWNER + 8) ||
      (step_u64(progress, 0) & RB_INTERNAL_MASK) != RB_INTERNAL_METHOD)
    return 0;
  uint64_t owner = step_u64(progress, RB_METHOD_OWNER);
  if (!step_load(progress, step_u64(progress, RB_METHOD_DEFINITION) + RB_DEFINITION_NAME, 16))
    return 0;
  progress->slot[RB_OWNER] = owner;
  progress->slot[RB_NAME] = step_u64(progress, 0);
  return step_mix(step_mix(owner, step_u64(progress, 0)), step_u64(progress, 8)) | 1;
}

// Loads the body of some code, and returns its cookie, or 0. `method` is the cookie of the method
// that it is in. Only code that is no part of a method's definition need be known by its names.
STEP_INLINE uint64_t ruby_identify(const uint16_t *at, struct runtime_progress *progress,
                                   uint64_t body, uint64_t method, bool is_by_names) {
  if (!step_load(progress, body, RB_BODY_FIRST_LINE + 8))
    return 0;
  uint64_t cookie =
      step_mix(step_u64(progress, 0) + method, step_u64(progress, RB_BODY_INSTRUCTIONS));
  cookie = step_mix(step_mix(cookie, step_u64(progress, RB_BODY_LABEL)),
                    step_u32(progress, RB_BODY_FIRST_LINE));
  const struct runtime_text *texts = progress->texts;
  if (is_by_names && ruby_texts(at, progress))
    cookie = step_mix(step_mix(cookie, step_digest(progress, texts[0].address, texts[0].size)),
                      step_digest(progress, texts[1].address, texts[1].size));
  return cookie | 1;
}

// Loads the thread's context. Returns how far its tag is above the stack pointer, or the greatest
// number. The list of threads also passes through its own head, which is no thread.
STEP_INLINE uint64_t ruby_distance(struct runtime_progress *progress, uint64_t thread,
                                   uint64_t context) {
  if (!step_load(progress, context, RB_CONTEXT_THREAD + 8) ||
      step_u64(progress, RB_CONTEXT_THREAD) != thread)
    return ~0ULL;
  uint64_t tag = step_u64(progress, RB_CONTEXT_TAG);
  return tag >= progress->sp ? tag - progress->sp : ~0ULL;
}

STEP_INLINE int ruby_enter_context(struct runtime_progress *progress) {
  progress->slot[RB_AT] = step_u64(progress, RB_CONTEXT_FRAME);
  progress->slot[RB_END] =
      step_u64(progress, RB_CONTEXT_STACK) + 8 * step_u64(progress, RB_CONTEXT_STACK_WORDS);
  progress->phase = RB_PHASE_FRAME;
  return 0;
}

// The first time, this tries the thread that was found last.
STEP_INLINE int ruby_next_thread(const struct runtime_plan *plan, struct runtime_memo *memo,
                                 struct runtime_progress *progress, struct runtime_entry *entry) {
  uint64_t *slot = progress->slot, *hint = &memo->threads[progress->tid % 1024];
  uint64_t thread = progress->phase == RB_PHASE_START ? *hint : slot[RB_AT];
  uint64_t context = step_word(thread + plan->at[RB_THREAD_CONTEXT]);
  uint64_t distance = ruby_distance(progress, thread, context);
  if (distance < RB_NEAR_TAG_BYTES) {
    *hint = thread;
    return ruby_enter_context(progress);
  }
  if (progress->phase == RB_PHASE_START) {
    slot[RB_AT] = slot[RB_END] = step_word(step_word(plan->root) + RB_VM_MAIN_THREAD);
    slot[RB_DISTANCE] = ~0ULL;
    progress->phase = RB_PHASE_THREAD;
    return 0;
  }
  if (distance < slot[RB_DISTANCE]) {
    slot[RB_DISTANCE] = distance;
    slot[RB_BEST] = context;
  }
  slot[RB_AT] = step_word(thread);
  if (slot[RB_AT] && slot[RB_AT] != slot[RB_END])
    return 0;
  if (!step_load(progress, slot[RB_BEST], RB_CONTEXT_THREAD + 8))
    return step_write(entry, RUNTIME_ENTRY_END, 0);
  // The agent checks that this tag is in the thread's own stack.
  ruby_enter_context(progress);
  return step_write(entry, RUNTIME_ENTRY_BOUNDARY, step_u64(progress, RB_CONTEXT_TAG));
}

// A C method has no object. `extra` is the method's entry, or 0.
STEP_INLINE int ruby_write_frame(const struct runtime_plan *plan, struct runtime_memo *memo,
                                 struct runtime_progress *progress, struct runtime_entry *entry,
                                 uint64_t method) {
  uint64_t *slot = progress->slot;
  step_write(entry, RUNTIME_ENTRY_FRAME, 0);
  progress->phase = RB_PHASE_FRAME;
  entry->cookie = method ? ruby_identify_method(progress, method) : 0;
  if (method && !entry->cookie &&
      (step_u64(progress, 0) & RB_INTERNAL_MASK) == RB_INTERNAL_VARIABLES)
    entry->cookie =
        ruby_identify_method(progress, method = step_u64(progress, RB_VARIABLES_METHOD));
  entry->extra = entry->cookie ? method : 0;
  if (slot[RB_FLAGS] & RB_IS_C_FRAME) {
    step_is_new(memo, progress, entry, progress->pid);
    return entry->cookie ? RUNTIME_CAPTURE_WROTE : 0;
  }
  bool is_by_names = !entry->cookie || slot[RB_IS_EVALUATED];
  entry->flags = (slot[RB_FLAGS] & RB_IS_FROM_C ? RUNTIME_FRAME_ENDS_RUN : 0) |
                 (is_by_names ? RB_FRAME_IS_BY_NAMES : 0);
  entry->object = step_word(slot[RB_CODE] + RB_CODE_BODY);
  entry->cookie = ruby_identify(plan->at, progress, entry->object, entry->cookie, is_by_names);
  if (!entry->cookie)
    return RUNTIME_CAPTURE_LAST;
  entry->position = (uint32_t)((slot[RB_PC] - step_u64(progress, RB_BODY_INSTRUCTIONS)) / 8);
  progress->text_index =
      step_is_new(memo, progress, entry, progress->pid) && ruby_texts(plan->at, progress);
  return RUNTIME_CAPTURE_WROTE;
}

// A block's method is that of the outermost environment around it.
STEP_INLINE int ruby_next_frame(const struct runtime_plan *plan, struct runtime_memo *memo,
                                struct runtime_progress *progress, struct runtime_entry *entry) {
  uint64_t *slot = progress->slot;
  if (progress->phase == RB_PHASE_FRAME) {
    if (slot[RB_AT] >= slot[RB_END])
      return step_write(entry, RUNTIME_ENTRY_END, 0);
    if (!step_load(progress, slot[RB_AT], RB_FRAME_ENVIRONMENT + 8))
      return RUNTIME_CAPTURE_LAST;
    slot[RB_AT] += plan->at[RB_FRAME_BYTES];
    slot[RB_CODE] = step_u64(progress, RB_FRAME_CODE);
    slot[RB_PC] = step_u64(progress, RB_FRAME_PC);
    slot[RB_ENVIRONMENT] = step_u64(progress, RB_FRAME_ENVIRONMENT);
  }
  if (!step_load_stacked(progress, slot[RB_ENVIRONMENT] - 16, 24))
    return RUNTIME_CAPTURE_LAST;
  uint64_t flags = step_u64(progress, 16);
  if (progress->phase == RB_PHASE_FRAME) {
    slot[RB_FLAGS] = flags;
    slot[RB_IS_EVALUATED] = false;
    // The others are blocks that are written in C, and placeholders.
    if (flags & RB_IS_C_FRAME ? (flags & RB_MAGIC_MASK) != RB_MAGIC_C_METHOD
                              : (flags & RB_MAGIC_MASK) == RB_MAGIC_PLACEHOLDER || !slot[RB_CODE])
      return 0;
  }
  if ((flags & RB_MAGIC_MASK) == RB_MAGIC_EVAL)
    slot[RB_IS_EVALUATED] = true;
  if (flags & RB_IS_LOCAL)
    return ruby_write_frame(plan, memo, progress, entry, step_u64(progress, 0));
  slot[RB_ENVIRONMENT] = step_u64(progress, 8) & ~3ULL;
  progress->phase = RB_PHASE_ENVIRONMENT;
  return 0;
}

STEP_INLINE int ruby_step(const struct runtime_plan *plan, struct runtime_memo *memo,
                          struct runtime_progress *progress, struct runtime_entry *entry) {
  return progress->phase < RB_PHASE_FRAME ? ruby_next_thread(plan, memo, progress, entry)
                                          : ruby_next_frame(plan, memo, progress, entry);
}
