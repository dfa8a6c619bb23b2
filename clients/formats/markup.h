// Text inside HTML and SVG.
#pragma once

#include "base/buffer.h"

// Appends `size` bytes of printable text so that it stays text, in an element or an attribute.
void markup_append(struct buffer *out, const char *text, size_t size);
void markup_append_text(struct buffer *out, const char *text);
