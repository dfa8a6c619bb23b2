// Profiles for the tests, and shorthands that assert success.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "formats/output.h"

// Has every feature: mappings of each kind, inlining, states, awkward names, a stackless sample.
struct profile *example_profile(void);
extern const char example_folded[];

struct profile *example_parse(const char *text);
// Asserts that the bytes are refused with a message that contains `cause`.
void example_expect_refusal(const void *bytes, size_t size, const char *cause);
struct buffer example_write(profile_writer *write, const struct profile *profile,
                            const struct profile *old);
void example_expect_folded(const struct profile *profile, const char *expected);
