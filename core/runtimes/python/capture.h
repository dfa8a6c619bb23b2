// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// CPython's capture step: finds the thread's state, and follows its frames.
//
// Up to 3.10 each frame has a C call of its own. From 3.11 one call runs many, and leaves an object
// on the C stack that says where they belong: a _PyCFrame in 3.11, and then a shim frame.
#pragma once

#include "runtimes/step.h"

// Indexes of runtime_plan.at. Its root is the address of the list of interpreters, and its code
// is the loop.
enum python_field {
  PY_MINOR,
  PY_IS_FREE_THREADED,
  PY_INTERPRETER_NEXT,
  PY_INTERPRETER_THREADS,
  PY_THREAD_NEXT,
  PY_THREAD_ID,
  PY_THREAD_FRAME, // in 3.11 and 3.12, a _PyCFrame
  PY_THREAD_BYTES, // each of these covers the fields above it
  PY_FRAME_PREVIOUS,
  PY_FRAME_CODE,
  PY_FRAME_POSITION,
  PY_FRAME_OWNER, // in 3.11, is_entry; in 3.10, f_state, which is 0 while it executes
  PY_FRAME_BYTECODE_INDEX,
  PY_FRAME_BYTES,
  PY_OBJECT_TYPE,
  PY_CODE_FILE,
  PY_CODE_NAME,
  PY_CODE_LINES,
  PY_CODE_FIRST_LINE,
  PY_CODE_BYTECODES, // each thread's copy, without the global lock
  PY_CODE_BYTES,
  PY_CODE_BYTECODE,
  PY_STRING_LENGTH,
  PY_STRING_STATE,
  PY_STRING_ASCII_TEXT,
  PY_STRING_WIDE_TEXT,
  PY_STRING_KIND_SHIFT,
  PY_BYTES_SIZE,
  PY_BYTES_DATA,
  PY_EVAL_REGISTER_END, // these three are the machine_argument of the frame that the loop is given
  PY_EVAL_SPILL_END,
  PY_EVAL_SPILL,
};

enum {
  PY_PHASE_PROLOGUE,
  PY_PHASE_ARGUMENT,
  PY_PHASE_START,
  PY_PHASE_THREAD,
  PY_PHASE_FRAME,
  PY_PHASE_BOUNDARY,
  PY_PHASE_UNLINKED,
};

// Indexes of runtime_cursor.slot.
enum {
  PY_AT,        // the thread state or frame to read next
  PY_OUTER,     // its interpreter, or its _PyCFrame
  PY_BEST,      // the likeliest thread state so far
  PY_DISTANCE,  // from the stack pointer up to that one's pthread
  PY_FILE,      // the last frame's file name
  PY_FILE_HASH, // and its digest
  PY_HAS_RUN,   // a boundary has been written
  PY_CODE,      // the last frame's
  PY_COOKIE,
  PY_NAME,
  PY_FIRST_LINE,
  PY_MAY_DELEGATE, // the last frame is a generator's or a coroutine's, and has a caller
};

enum {
  PY_STRING_COMPACT = 8, // in a string's state, above the shift
  PY_STRING_ASCII = 16,
  // In a frame's flags: the size of each character of the names that follow it.
  PY_NAME_WIDTH_SHIFT = RUNTIME_FRAME_OWN_SHIFT,
  PY_FILE_WIDTH_SHIFT = RUNTIME_FRAME_OWN_SHIFT + 3,
  // Also in the flags: it comes before all others, and is what a call of the loop starts with.
  PY_FRAME_IS_ARGUMENT = 1 << (RUNTIME_FRAME_OWN_SHIFT + 6),
  PY_FIRST_SHIM_OWNER = 3,
  PY_GENERATOR_OWNER = 1, // in 3.11 the owner follows is_entry
  // A frame's `extra` has its first line in these bits, or 0 if that does not fit. Before 3.11 the
  // rest is the address of its globals, in units of the allocator's alignment.
  PY_LINE_BITS = 20,
  PY_OBJECT_ALIGNMENT = 16,
  PY_FRAME_310_GLOBALS = 48,
  PY_FRAME_310_TRACE = 72,
  PY_FRAME_310_DEPTH = 80, // -1 while it is evaluated, unless it is being traced
  PY_FRAME_310_GENERATOR = 88,
  PY_CODE_39_FLAGS = 36,
  PY_CODE_IS_RESUMABLE = 0x2a0, // a generator, a coroutine or an asynchronous generator
  PY_CFRAME_311_FRAME = 8,
  PY_CFRAME_311_PREVIOUS = 16,
  PY_CFRAME_312_PREVIOUS = 8,
  // A pthread is at the thread pointer on x86-64, and a little below it on AArch64.
  PY_PTHREAD_REACH_BYTES = 4096,
};

// Sets `*text` to a string's characters, and leaves its header loaded. Returns the size of each, or
// 0 if it is no string.
STEP_INLINE uint32_t python_string(const uint16_t *at, struct runtime_progress *progress,
                                   uint64_t string, struct runtime_text *text) {
  if (!step_load(progress, string, at[PY_STRING_STATE] + 4U))
    return 0;
  uint32_t state = step_u32(progress, at[PY_STRING_STATE]) >> (at[PY_STRING_KIND_SHIFT] & 31);
  uint32_t width = state & 7;
  if (!(state & PY_STRING_COMPACT))
    return 0;
  text->size = step_u64(progress, at[PY_STRING_LENGTH]) * width;
  text->address = string + at[state & PY_STRING_ASCII ? PY_STRING_ASCII_TEXT : PY_STRING_WIDE_TEXT];
  return width;
}

// The string's own hash, which follows its length, if it has been computed. 0 if it is no string.
STEP_INLINE uint64_t python_digest(const uint16_t *at, struct runtime_progress *progress,
                                   uint64_t string) {
  struct runtime_text *text = progress->texts;
  if (!python_string(at, progress, string, text))
    return 0;
  uint64_t hash = step_u64(progress, at[PY_STRING_LENGTH] + 8U);
  return hash == ~0ULL ? step_digest(progress, text->address, text->size) : hash | 1;
}

// Sets the cookie and first line of the code object in `entry`. Reads are most of a sample's cost,
// so what the frame before it had is not read again.
STEP_INLINE bool python_identify(const uint16_t *at, struct runtime_progress *progress,
                                 struct runtime_entry *entry) {
  uint64_t *slot = progress->slot;
  if (entry->object != slot[PY_CODE]) {
    slot[PY_CODE] = slot[PY_COOKIE] = 0;
    if (!step_load(progress, entry->object, at[PY_CODE_BYTES]))
      return false;
    uint64_t file = step_u64(progress, at[PY_CODE_FILE]);
    slot[PY_NAME] = step_u64(progress, at[PY_CODE_NAME]);
    slot[PY_FIRST_LINE] = step_u32(progress, at[PY_CODE_FIRST_LINE]);
    // After the type comes the size of the bytecode, or before 3.11 the number of arguments.
    uint64_t cookie = step_mix(step_u64(progress, at[PY_OBJECT_TYPE]), slot[PY_FIRST_LINE]);
    cookie = step_mix(step_mix(cookie, step_u64(progress, at[PY_OBJECT_TYPE] + 8U)),
                      step_u64(progress, at[PY_CODE_LINES]));
    if (file != slot[PY_FILE]) {
      slot[PY_FILE] = file;
      slot[PY_FILE_HASH] = python_digest(at, progress, file);
    }
    uint64_t digest = python_digest(at, progress, slot[PY_NAME]);
    slot[PY_CODE] = entry->object;
    if (digest && slot[PY_FILE_HASH])
      slot[PY_COOKIE] = step_mix(step_mix(cookie, digest), slot[PY_FILE_HASH]) | 1;
  }
  entry->cookie = slot[PY_COOKIE];
  entry->extra |= slot[PY_FIRST_LINE] >> PY_LINE_BITS ? 0 : slot[PY_FIRST_LINE];
  return entry->cookie;
}

// Has the names of the code that was identified last follow its frame.
STEP_INLINE void python_offer_texts(const uint16_t *at, struct runtime_progress *progress,
                                    struct runtime_entry *entry) {
  struct runtime_text *texts = progress->texts;
  entry->flags |=
      (uint8_t)(python_string(at, progress, progress->slot[PY_NAME], &texts[RUNTIME_TEXT_NAME])
                << PY_NAME_WIDTH_SHIFT);
  entry->flags |=
      (uint8_t)(python_string(at, progress, progress->slot[PY_FILE], &texts[RUNTIME_TEXT_FILE])
                << PY_FILE_WIDTH_SHIFT);
  progress->text_index = 1;
}

// The innermost frame of the thread state that is loaded.
STEP_INLINE uint64_t python_thread_frame(const uint16_t *at,
                                         const struct runtime_progress *progress) {
  uint64_t frame = step_u64(progress, at[PY_THREAD_FRAME]);
  if (at[PY_MINOR] == 11)
    return step_word(frame + PY_CFRAME_311_FRAME);
  return at[PY_MINOR] == 12 ? step_word(frame) : frame;
}

STEP_INLINE int python_enter_thread(const uint16_t *at, struct runtime_progress *progress) {
  progress->slot[PY_AT] = python_thread_frame(at, progress);
  progress->slot[PY_OUTER] = step_u64(progress, at[PY_THREAD_FRAME]);
  progress->phase = PY_PHASE_FRAME;
  return 0;
}

// A thread has a state in each interpreter that it has entered, so an idle one is passed over.
STEP_INLINE bool python_is_own_thread(const uint16_t *at, const struct runtime_progress *progress) {
  return progress->thread_pointer &&
         progress->thread_pointer - step_u64(progress, at[PY_THREAD_ID]) < PY_PTHREAD_REACH_BYTES &&
         python_thread_frame(at, progress);
}

STEP_INLINE unsigned python_frame_argument(const uint16_t *at) {
  return at[PY_MINOR] > 8; // from 3.9 the thread's state comes first
}

// Until a call of the loop has linked its frame, only its argument says whose call it is.
STEP_INLINE int python_find_argument(const struct runtime_plan *plan,
                                     struct runtime_progress *progress) {
  const uint16_t *at = plan->at;
  uint64_t offset = progress->pc - plan->code;
  if (offset < at[PY_EVAL_REGISTER_END])
    progress->slot[PY_AT] = progress->arguments[python_frame_argument(at)];
  else if (offset < at[PY_EVAL_SPILL_END])
    progress->slot[PY_AT] = step_word(progress->sp + at[PY_EVAL_SPILL]);
  progress->phase = progress->slot[PY_AT] ? PY_PHASE_ARGUMENT : PY_PHASE_START;
  return 0;
}

STEP_INLINE int python_start(const struct runtime_plan *plan, struct runtime_memo *memo,
                             struct runtime_progress *progress) {
  const uint16_t *at = plan->at;
  uint64_t hint = memo->threads[progress->tid % 1024];
  if (hint && step_load(progress, hint, at[PY_THREAD_BYTES]) && python_is_own_thread(at, progress))
    return python_enter_thread(at, progress);
  progress->slot[PY_OUTER] = step_word(plan->root);
  progress->slot[PY_AT] = step_word(progress->slot[PY_OUTER] + at[PY_INTERPRETER_THREADS]);
  progress->slot[PY_DISTANCE] = ~0ULL;
  progress->phase = PY_PHASE_THREAD;
  return 0;
}

// Without a thread pointer: a pthread lies just above its own stack. The first thread's stack is
// above them all, and its state is the oldest, which comes last.
STEP_INLINE void python_weigh_thread(const uint16_t *at, struct runtime_progress *progress,
                                     uint64_t thread) {
  uint64_t id = step_u64(progress, at[PY_THREAD_ID]);
  uint64_t distance = id > progress->sp ? id - progress->sp : ~0ULL;
  if (distance < progress->slot[PY_DISTANCE] ||
      (distance == progress->slot[PY_DISTANCE] && python_thread_frame(at, progress))) {
    progress->slot[PY_DISTANCE] = distance;
    progress->slot[PY_BEST] = thread;
  }
}

STEP_INLINE int python_next_thread(const uint16_t *at, struct runtime_memo *memo,
                                   struct runtime_progress *progress, struct runtime_entry *entry) {
  uint64_t *slot = progress->slot, thread = slot[PY_AT];
  if (!slot[PY_OUTER]) {
    if (slot[PY_BEST] && step_load(progress, slot[PY_BEST], at[PY_THREAD_BYTES]))
      return python_enter_thread(at, progress);
    return step_write(entry, RUNTIME_ENTRY_END, 0);
  }
  if (!thread) {
    slot[PY_OUTER] = step_word(slot[PY_OUTER] + at[PY_INTERPRETER_NEXT]);
    slot[PY_AT] = slot[PY_OUTER] ? step_word(slot[PY_OUTER] + at[PY_INTERPRETER_THREADS]) : 0;
    return 0;
  }
  if (!step_load(progress, thread, at[PY_THREAD_BYTES]))
    return RUNTIME_CAPTURE_LAST;
  if (python_is_own_thread(at, progress)) {
    memo->threads[progress->tid % 1024] = thread;
    return python_enter_thread(at, progress);
  }
  if (!progress->thread_pointer)
    python_weigh_thread(at, progress, thread);
  slot[PY_AT] = step_u64(progress, at[PY_THREAD_NEXT]);
  return 0;
}

// 3.11 and 3.12 publish a new _PyCFrame before they set its frame. If the innermost one makes no
// sense, the thread is between those two writes, and is still in its caller.
STEP_INLINE int python_discard_run(const uint16_t *at, struct runtime_progress *progress,
                                   struct runtime_entry *entry) {
  uint64_t *slot = progress->slot;
  if (progress->phase == PY_PHASE_START)
    return 0; // it was only the argument
  if (slot[PY_HAS_RUN] || (at[PY_MINOR] != 11 && at[PY_MINOR] != 12))
    return RUNTIME_CAPTURE_LAST;
  uint64_t frame_offset = at[PY_MINOR] == 11 ? PY_CFRAME_311_FRAME : 0;
  slot[PY_HAS_RUN] = true;
  slot[PY_OUTER] = step_word(slot[PY_OUTER] + frame_offset + 8);
  slot[PY_AT] = step_word(slot[PY_OUTER] + frame_offset);
  progress->phase = PY_PHASE_FRAME;
  return step_write(entry, RUNTIME_ENTRY_DISCARD, 0);
}

// Only in 3.11, after a frame that is marked as called from C. throw() links each generator that
// it passes through without running it, and those keep the mark from when they last ran.
STEP_INLINE int python_leave_cframe(const uint16_t *at, struct runtime_progress *progress,
                                    struct runtime_entry *entry) {
  uint64_t *slot = progress->slot, cframe = slot[PY_OUTER];
  uint64_t previous = step_word(cframe + PY_CFRAME_311_PREVIOUS);
  progress->phase = PY_PHASE_FRAME;
  if ((slot[PY_MAY_DELEGATE] || !slot[PY_HAS_RUN]) &&
      step_word(previous + PY_CFRAME_311_FRAME) != slot[PY_AT])
    return slot[PY_MAY_DELEGATE] ? 0 : python_discard_run(at, progress, entry);
  slot[PY_HAS_RUN] = true;
  slot[PY_OUTER] = previous;
  return step_write(entry, RUNTIME_ENTRY_BOUNDARY, cframe);
}

// The offset, in bytes, of the instruction that the loaded frame is at.
STEP_INLINE uint32_t python_position(const uint16_t *at, const struct runtime_progress *progress,
                                     uint64_t code) {
  if (at[PY_MINOR] <= 10)
    return step_u32(progress, at[PY_FRAME_POSITION]) << (at[PY_MINOR] == 10);
  uint64_t bytecode = code + at[PY_CODE_BYTECODE];
  uint64_t copy = at[PY_CODE_BYTECODES] ? step_u32(progress, at[PY_FRAME_BYTECODE_INDEX]) : 0;
  if (copy)
    bytecode = step_word(step_word(code + at[PY_CODE_BYTECODES]) + 8 + 8 * copy);
  return (uint32_t)(step_u64(progress, at[PY_FRAME_POSITION]) - bytecode);
}

// Of the loaded frame. In 3.10, throw() links the generators that it passes through, unevaluated
// but marked as executing. One that is being resumed, or has yielded, is neither.
STEP_INLINE bool python_has_own_call(const uint16_t *at, const struct runtime_progress *progress) {
  if (at[PY_MINOR] != 10)
    return at[PY_MINOR] < 10;
  return !step_u64(progress, PY_FRAME_310_GENERATOR) || step_u64(progress, PY_FRAME_310_TRACE) ||
         step_u32(progress, PY_FRAME_310_DEPTH) == ~0U || step_u8(progress, at[PY_FRAME_OWNER]);
}

STEP_INLINE int python_next_frame(const struct runtime_plan *plan, struct runtime_memo *memo,
                                  struct runtime_progress *progress, struct runtime_entry *entry) {
  const uint16_t *at = plan->at;
  uint64_t *slot = progress->slot, frame = slot[PY_AT];
  bool is_argument = progress->phase == PY_PHASE_ARGUMENT;
  progress->phase = is_argument ? PY_PHASE_START : PY_PHASE_FRAME;
  if (!frame)
    return step_write(entry, RUNTIME_ENTRY_END, 0);
  if (!step_load_stacked(progress, frame, at[PY_FRAME_BYTES]))
    return python_discard_run(at, progress, entry);
  slot[PY_AT] = step_u64(progress, at[PY_FRAME_PREVIOUS]);
  uint8_t owner = step_u8(progress, at[PY_FRAME_OWNER]);
  if (at[PY_MINOR] >= 12 && owner >= PY_FIRST_SHIM_OWNER) {
    if (is_argument)
      return 0;
    // A _PyCFrame that is still being set up can lead to the shim of an earlier call.
    if (at[PY_MINOR] == 12 && !slot[PY_HAS_RUN] &&
        step_word(step_word(slot[PY_OUTER] + PY_CFRAME_312_PREVIOUS)) != slot[PY_AT])
      return python_discard_run(at, progress, entry);
    slot[PY_HAS_RUN] = true;
    return step_write(entry, RUNTIME_ENTRY_BOUNDARY, frame);
  }
  if (at[PY_MINOR] == 11 && owner && !is_argument) {
    progress->phase = PY_PHASE_BOUNDARY;
    slot[PY_MAY_DELEGATE] =
        slot[PY_AT] && step_u8(progress, at[PY_FRAME_OWNER] + 1U) == PY_GENERATOR_OWNER;
  }

  uint64_t code = step_u64(progress, at[PY_FRAME_CODE]) & ~3ULL; // 3.14 tags it
  step_write(entry, RUNTIME_ENTRY_FRAME, code);
  entry->flags = is_argument                         ? PY_FRAME_IS_ARGUMENT
                 : python_has_own_call(at, progress) ? RUNTIME_FRAME_ENDS_RUN
                                                     : 0;
  entry->position = python_position(at, progress, code);
  if (at[PY_MINOR] <= 10)
    entry->extra = step_u64(progress, PY_FRAME_310_GLOBALS) / PY_OBJECT_ALIGNMENT << PY_LINE_BITS;
  if (!python_identify(at, progress, entry))
    return python_discard_run(at, progress, entry);
  // In 3.9, throw() makes a delegating generator current with no link to its callers.
  if (!slot[PY_AT] && at[PY_MINOR] == 9 && !is_argument &&
      (step_word(code + PY_CODE_39_FLAGS) & PY_CODE_IS_RESUMABLE))
    progress->phase = PY_PHASE_UNLINKED;
  if (step_is_new(memo, progress, entry, plan->serial))
    python_offer_texts(at, progress, entry);
  return RUNTIME_CAPTURE_WROTE;
}

STEP_INLINE int python_step(const struct runtime_plan *plan, struct runtime_memo *memo,
                            struct runtime_progress *progress, struct runtime_entry *entry) {
  switch (progress->phase) {
  case PY_PHASE_PROLOGUE:
    return python_find_argument(plan, progress);
  case PY_PHASE_START:
    return python_start(plan, memo, progress);
  case PY_PHASE_THREAD:
    return python_next_thread(plan->at, memo, progress, entry);
  case PY_PHASE_BOUNDARY:
    return python_leave_cframe(plan->at, progress, entry);
  case PY_PHASE_UNLINKED:
    return RUNTIME_CAPTURE_LAST;
  default:
    return python_next_frame(plan, memo, progress, entry);
  }
}
