// The JSON formats of speedscope and of the Firefox Profiler, with times and threads.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "profile/profile.h"

// The version of the Firefox Profiler's "processed" format. It upgrades any earlier one.
#define FIREFOX_FORMAT_VERSION 60U
// The category of a frame is its enum call_frame_kind, plus this.
#define FIREFOX_FIRST_CATEGORY 1U

// Ends the name of a profile that repeats a thread's time as its long waits.
#define SPEEDSCOPE_WAITS_SUFFIX ": long waits"

// `old` is unused.
int speedscope_write(const struct profile *profile, const struct profile *old, struct buffer *out,
                     struct error *error);
int firefox_write(const struct profile *profile, const struct profile *old, struct buffer *out,
                  struct error *error);

// Reads either, as sonde writes them, but for the waits.
int viewer_json_read(struct profile *profile, const char *text, struct error *error);
