#include "runtimes/walk.h"

#include "base/hash.h"
#include <stdio.h>

const struct runtime_fact *runtime_ask_with(struct runtime_walk *walk,
                                            struct runtime_question question) {
  const struct runtime_fact *fact = NULL;
  enum runtime_lookup lookup = runtime_facts_find(walk->facts, &question, walk->time_ns, &fact);
  if (LIKELY(lookup == RUNTIME_FOUND || lookup == RUNTIME_UNKNOWN))
    return fact;
  // The walk goes on with an unchecked answer, to gather all of its questions in one request.
  runtime_facts_ask(walk->facts, &question);
  walk->is_waiting = true;
  return fact;
}

uint64_t *runtime_note_for(struct runtime_walk *walk, uint64_t address) {
  for (uint64_t *note = walk->notes; note < walk->notes + RUNTIME_NOTE_WORDS; note++)
    if (!*note || *note == address)
      return note;
  return NULL;
}

bool runtime_is_attached(struct runtime_walk *walk) {
  const struct runtime_build *build = &walk->facts->build;
  if (UNLIKELY(!build->is_attached))
    runtime_ask(walk, RUNTIME_QUESTION_ATTACH, 0, 0);
  return build->is_attached && build->is_known;
}

void runtime_add(struct runtime_walk *walk, struct runtime_place place, size_t host) {
  if (LIKELY(walk->count < walk->capacity))
    walk->frames[walk->count++] = (struct runtime_frame){place, (uint32_t)host};
  else
    walk->is_cut = true;
}

void runtime_hide(struct runtime_walk *walk, size_t host) {
  runtime_add(walk, (struct runtime_place){RUNTIME_NO_FUNCTION}, host);
}

struct runtime_place runtime_unnamed(struct runtime_walk *walk) {
  char name[64];
  snprintf(name, sizeof name, "[unknown %s function]", walk->facts->runtime->name);
  walk->is_unnamed = true;
  return (struct runtime_place){runtime_names_add(walk->facts->names, name, "", 0)};
}

// The names that follow the frame at `index`. False unless they are all there.
static bool entry_texts(const struct runtime_walk *walk, size_t index,
                        struct runtime_texts *texts) {
  size_t *sizes = memset(texts->sizes, 0, sizeof texts->sizes);
  while (++index < walk->entry_count && walk->entries[index].type == RUNTIME_ENTRY_TEXT) {
    const struct runtime_entry *piece = &walk->entries[index];
    if (piece->text_index >= RUNTIME_TEXT_COUNT || piece->text_size > sizeof piece->text ||
        sizes[piece->text_index] + piece->text_size >= RUNTIME_NAME_BYTES)
      return false;
    memcpy(texts->of[piece->text_index] + sizes[piece->text_index], piece->text, piece->text_size);
    sizes[piece->text_index] += piece->text_size;
    if (!piece->flags)
      continue;
    for (size_t i = 0; i < RUNTIME_TEXT_COUNT; i++)
      texts->of[i][sizes[i]] = 0;
    return true;
  }
  return false;
}

void runtime_remember_texts(struct runtime_walk *walk) {
  const struct runtime *runtime = walk->facts->runtime;
  struct runtime_texts texts;
  for (size_t i = 0; runtime->remember && i + 1 < walk->entry_count; i++)
    if (UNLIKELY(walk->entries[i + 1].type == RUNTIME_ENTRY_TEXT) &&
        walk->entries[i].type == RUNTIME_ENTRY_FRAME && entry_texts(walk, i, &texts))
      runtime->remember(walk, &walk->entries[i], &texts);
}

static uint64_t key_of(const struct runtime_facts *facts, const struct runtime_entry *entry) {
  uint64_t owner = facts->runtime->shares_cookies ? facts->build.plan.serial : facts->pid;
  return hash_u64(hash_u64(entry->object + hash_secret) + entry->cookie) + owner;
}

void runtime_remember_function(struct runtime_walk *walk, const struct runtime_entry *entry,
                               uint32_t function) {
  runtime_names_remember(walk->facts->names, key_of(walk->facts, entry), function);
}

void runtime_remember(struct runtime_walk *walk, const struct runtime_entry *entry,
                      const char *name, const char *file, uint32_t first_line) {
  runtime_remember_function(walk, entry,
                            runtime_names_add(walk->facts->names, name, file, first_line));
}

uint32_t runtime_recall(const struct runtime_walk *walk, const struct runtime_entry *entry) {
  return runtime_names_recall(walk->facts->names, key_of(walk->facts, entry));
}

struct runtime_place runtime_recall_place(struct runtime_walk *walk,
                                          const struct runtime_entry *entry) {
  uint32_t function = runtime_recall(walk, entry);
  return function == RUNTIME_NO_FUNCTION ? runtime_unnamed(walk) : (struct runtime_place){function};
}

size_t runtime_host_of(const struct runtime_walk *walk, size_t first, uint64_t address) {
  const struct unwind_frame *native = walk->native;
  for (size_t i = first; i + 1 < walk->native_count; i++)
    if (native[i].sp && native[i].sp <= address && address < native[i + 1].sp)
      return native[i].module == walk->module ? i : SIZE_MAX;
  bool is_beyond =
      !walk->is_whole && walk->native_count && native[walk->native_count - 1].sp <= address;
  return is_beyond ? walk->native_count : SIZE_MAX;
}

bool runtime_is_in_symbol(const struct runtime_walk *walk, size_t host, size_t symbol) {
  const struct runtime_build *build = &walk->facts->build;
  const struct unwind_frame *frame = &walk->native[host];
  return frame->module == walk->module &&
         frame->address + build->bias - build->symbols[symbol].address <
             build->symbols[symbol].size;
}

// Whether a native frame between two of the program's functions only takes one to the other.
static bool is_plumbing(const struct runtime_walk *walk, const struct unwind_frame *frame) {
  return (frame->module == walk->module && !walk->facts->build.is_embedded) ||
         (walk->jit && frame->module == walk->jit && walk->facts->runtime->frames);
}

size_t runtime_merge(struct runtime_walk *walk, struct unwind_frame *out, size_t capacity) {
  const struct runtime_frame *next = walk->frames, *end = next + walk->count;
  size_t count = 0, last_function = 0;
  for (const struct runtime_frame *frame = next; frame < end; frame++)
    last_function = frame->place.function != RUNTIME_NO_FUNCTION ? frame->host : last_function;
  bool is_between = false;
  for (size_t i = 0; i <= walk->native_count && count < capacity; i++) {
    const struct unwind_frame *native = i < walk->native_count ? &walk->native[i] : NULL;
    bool is_host = false, has_function = false;
    for (; next < end && next->host <= i && count < capacity; next++) {
      is_host = true;
      if (next->place.function == RUNTIME_NO_FUNCTION)
        continue;
      uint32_t line = next->place.line >> RUNTIME_LINE_BITS ? 0 : next->place.line;
      out[count++] = (struct unwind_frame){
          walk->facts->names->module, (uint64_t)next->place.function << RUNTIME_LINE_BITS | line,
          native ? native->sp : 0};
      has_function = true;
    }
    // Past the last function of a list that was cut, native frames would stand in for the rest.
    if (!native || count == capacity || (walk->is_cut && next == end))
      break;
    // An interpreter's loop is entered by a helper of its own, which goes with it.
    is_between =
        (is_between || is_host) && i < last_function + (walk->facts->runtime->frames ? 2 : 0);
    bool is_shown = walk->shows_native ? !has_function || native->module != walk->jit
                                       : !is_host && !(is_between && is_plumbing(walk, native));
    if (is_shown)
      out[count++] = *native;
  }
  walk->is_cut |= count == capacity;
  return count;
}
