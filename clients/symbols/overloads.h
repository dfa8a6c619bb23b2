// Tells apart the functions of one profile that would share a name, such as overloads, and leaves
// every other name short. Zeroed is empty. Note every frame first, then apply it to each.
#pragma once

#include "base/buffer.h"
#include "base/interner.h"
#include "symbols/module_names.h"

struct overloads {
  struct interner names, texts;
  struct overload *by_name;
  size_t capacity;
  struct buffer scratch;
};

void overloads_free(struct overloads *overloads);

// Returns whether the frame has a longer name at all. If not, it need not wait for the others.
bool overloads_note(struct overloads *overloads, const struct frame_name *frame);

// Gives the frame its longer name if it needs it. That lasts as long as `overloads`.
void overloads_apply(struct overloads *overloads, struct frame_name *frame);
