#include "symbols/overloads.h"
#include "base/array.h"
#include "symbols/demangle.h"
#include <string.h>

// The demangler and DWARF spell types differently, so each is compared only with itself.
struct overload {
  const char *symbol, *parameters; // the first of each that was seen
  bool is_shared;
};

void overloads_free(struct overloads *overloads) {
  interner_free(&overloads->names);
  interner_free(&overloads->texts);
  free(overloads->by_name);
  buffer_free(&overloads->scratch);
}

static bool has_longer_name(const struct frame_name *frame) {
  return frame->parameters || (frame->is_demangled && !frame->is_folded);
}

static const char *longer_name(struct overloads *overloads, struct frame_name frame) {
  buffer_clear(&overloads->scratch);
  if (frame.parameters)
    buffer_printf(&overloads->scratch, "%s%s", frame.name, frame.parameters);
  else
    demangle_symbol(&overloads->scratch, frame.system_name, frame.demangling | DEMANGLE_FULL);
  return interner_text(&overloads->texts, buffer_text(&overloads->scratch));
}

bool overloads_note(struct overloads *overloads, const struct frame_name *frame) {
  uint32_t id;
  if (!has_longer_name(frame) ||
      ARRAY_RESERVE(overloads->by_name, overloads->capacity, overloads->names.count + 1) < 0)
    return false;
  int result = interner_add(&overloads->names, frame->name, strlen(frame->name), &id);
  if (result < 0)
    return false;
  struct overload *known = &overloads->by_name[id];
  if (result > 0)
    *known = (struct overload){0};
  const char **first = frame->parameters ? &known->parameters : &known->symbol;
  const char *ours = frame->parameters ? frame->parameters : frame->system_name;
  if (!*first) {
    *first = interner_text(&overloads->texts, ours);
  } else if (!known->is_shared && strcmp(*first, ours) != 0) {
    // Clones, and a constructor's variants, are one function under several symbols.
    struct frame_name other = *frame;
    other.system_name = *first;
    known->is_shared =
        frame->parameters || longer_name(overloads, other) != longer_name(overloads, *frame);
  }
  return true;
}

void overloads_apply(struct overloads *overloads, struct frame_name *frame) {
  uint32_t id;
  if (has_longer_name(frame) &&
      interner_find(&overloads->names, frame->name, strlen(frame->name), &id) &&
      overloads->by_name[id].is_shared)
    frame->name = longer_name(overloads, *frame) ?: frame->name;
}
