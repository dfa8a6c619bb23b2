// One sample's way through a runtime: what its decoder is given, and how the functions that it
// finds are merged with the native frames.
#pragma once

#include "runtimes/facts.h"

enum {
  RUNTIME_LINE_BITS = 24, // of a frame's address, below the function's number
};

struct runtime_frame {
  struct runtime_place place; // with a function of RUNTIME_NO_FUNCTION, it only hides its host
  // The index of the native frame that runs it, or their count if that is beyond a cut.
  uint32_t host;
};

struct runtime_walk {
  struct runtime_facts *facts;
  const struct module *module; // the runtime's own code
  uint64_t *notes;             // RUNTIME_NOTE_WORDS, that the decoder keeps between samples
  uint64_t time_ns;
  bool shows_native;
  // What the capture step wrote, after its RUNTIME_ENTRY_START.
  const struct runtime_entry *entries;
  size_t entry_count;
  bool knows_thread; // it had the thread pointer, so these are surely this thread's

  // These are set once the native walk is over.
  const struct unwind_frame *native;
  size_t native_count;
  bool is_whole;
  const void *jit; // the module of generated code, or NULL

  struct runtime_frame *frames; // innermost first
  size_t count, capacity;
  bool is_waiting; // something has been asked for, so the result does not count
  bool is_cut;     // the runtime's outer frames are missing
  bool is_unnamed; // one of its functions is
  bool has_failed; // its frames do not fit the native ones, and are left out
};

enum {
  RUNTIME_NOTE_WORDS = 32
};

// NULL if there is no answer, or none yet.
const struct runtime_fact *runtime_ask_with(struct runtime_walk *walk,
                                            struct runtime_question question);

static inline const struct runtime_fact *runtime_ask(struct runtime_walk *walk, uint64_t type,
                                                     uint64_t object, uint64_t cookie) {
  return runtime_ask_with(walk, (struct runtime_question){type, object, cookie});
}

// For notes that are a set of addresses: the word that has `address`, or else one that is 0, for it
// to be put in. NULL if they are full.
uint64_t *runtime_note_for(struct runtime_walk *walk, uint64_t address);

// Whether the descriptor's `attach` has run, and knows the build.
bool runtime_is_attached(struct runtime_walk *walk);

void runtime_add(struct runtime_walk *walk, struct runtime_place place, size_t host);
// Leaves out a native frame that runs no function, unless all are to be shown.
void runtime_hide(struct runtime_walk *walk, size_t host);
// Stands for a function whose name could not be read.
struct runtime_place runtime_unnamed(struct runtime_walk *walk);

struct runtime_texts {
  char of[RUNTIME_TEXT_COUNT][RUNTIME_NAME_BYTES];
  size_t sizes[RUNTIME_TEXT_COUNT];
};

// Gives the runtime the names among the entries. They come only once, so this must not depend on
// whether the sample's stack can be walked.
void runtime_remember_texts(struct runtime_walk *walk);
// Keeps the name of an entry's function, for the samples that come without it.
void runtime_remember(struct runtime_walk *walk, const struct runtime_entry *entry,
                      const char *name, const char *file, uint32_t first_line);
void runtime_remember_function(struct runtime_walk *walk, const struct runtime_entry *entry,
                               uint32_t function);
// That function, or RUNTIME_NO_FUNCTION.
uint32_t runtime_recall(const struct runtime_walk *walk, const struct runtime_entry *entry);
// That function with no line, or else runtime_unnamed.
struct runtime_place runtime_recall_place(struct runtime_walk *walk,
                                          const struct runtime_entry *entry);

// The native frame, from `first` outward, whose variables include `address`. Their count if it is
// beyond a cut, and SIZE_MAX if it is nowhere.
size_t runtime_host_of(const struct runtime_walk *walk, size_t first, uint64_t address);
// Whether a native frame is inside one of the build's symbols.
bool runtime_is_in_symbol(const struct runtime_walk *walk, size_t host, size_t symbol);

// Writes the merged frames, and returns their count.
size_t runtime_merge(struct runtime_walk *walk, struct unwind_frame *out, size_t capacity);
