// The HTML flame graph: the viewer, around every table of the profile as JSON. docs/layouts.md
// describes that JSON.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "profile/profile.h"

// Limit: stacks or samples that a page lists as JSON numbers. Past it: those tables are packed.
#define LIMIT_PAGE_PLAIN_ROWS 250000U

// There is a new one only for a change that older readers would misread. New keys need none.
enum {
  PAGE_PLAIN_VERSION = 1,
  PAGE_PACKED_VERSION = 2,
};

int page_write(const struct profile *profile, const struct profile *old, struct buffer *out,
               struct error *error);
int page_read(struct profile *profile, const char *text, struct error *error);
