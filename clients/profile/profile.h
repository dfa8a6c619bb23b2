// A named profile in memory: what a capture becomes, and what every format reads or writes.
// Each table interns its rows, so equal rows have one index. All text is made printable UTF-8 on
// the way in. A failed allocation sets `failed` and yields index 0, so a builder checks once.
#pragma once

#include "base/interner.h"

// Limit: a name or a path. Past it: it is cut, and ends in `...`.
#define LIMIT_PROFILE_TEXT_BYTES (16 * KIB)
// Limit: a file that is read or written, uncompressed. Past it: refused.
#define LIMIT_PROFILE_FILE_BYTES (512 * MIB)

#define PROFILE_NONE UINT32_MAX
// The outermost frame of a stack that did not reach its thread's root.
#define PROFILE_TRUNCATED_NAME "[truncated]"

enum profile_code {
  PROFILE_CODE_NATIVE,
  PROFILE_CODE_KERNEL,
  PROFILE_CODE_JIT,
};

struct profile_mapping {
  const char *path, *build_id;
  uint64_t start, limit, offset; // in the module's own addresses
  enum profile_code code;
};

struct profile_function {
  const char *name, *system_name, *file;
};

struct profile_line {
  uint32_t function, line;
};

struct profile_location {
  uint32_t mapping; // or PROFILE_NONE
  uint64_t address;
  const struct profile_line *lines; // inlined frames first, the real function last; never empty
  size_t line_count;
};

// A stack is its innermost location and the stack of that location's caller.
struct profile_stack {
  uint32_t caller; // PROFILE_NONE at the root; always lower than this stack's own index
  uint32_t location;
};

struct profile_thread {
  const char *comm;
  uint32_t pid, tid;
  const char *cgroup, *container_id, *unit; // of its process; each "" where there is none
};

struct profile_sample {
  uint32_t thread, stack; // the stack may be PROFILE_NONE
  const char *state; // what the thread was doing in a wall-clock profile, such as "sleeping"; or ""
  uint64_t count;    // samples
  uint64_t time_ns;
  uint64_t events; // of `event_name`
  uint32_t slot;   // when: so many `slot_ns` after the profile's start
};

struct profile_info {
  const char *title;      // what was profiled
  const char *quality;    // the capture's quality line, or ""
  const char *time_name;  // "cpu" or "wall"; "" if samples do not stand for time
  const char *event_name; // such as "cycles" or "page-faults"; "" for a clock
  uint64_t period_ns;
  uint64_t start_unix_ns, duration_ns;
  // What `count` measures in another producer's profile, such as "inuse_space" in "bytes".
  // Left empty, they become "samples" and "count".
  const char *count_name, *count_unit;
  const char *host; // the target's machine, or ""
  uint64_t slot_ns; // 0 if samples have no times
};

struct profile;

struct profile *profile_new(void);
void profile_free(struct profile *profile);
bool profile_failed(const struct profile *profile);

// These copy their arguments, and take NULL text as "".
void profile_set_info(struct profile *profile, const struct profile_info *info);
uint32_t profile_add_mapping(struct profile *profile, const struct profile_mapping *mapping);
uint32_t profile_add_function(struct profile *profile, const struct profile_function *function);
uint32_t profile_add_location(struct profile *profile, const struct profile_location *location);
uint32_t profile_add_stack(struct profile *profile, uint32_t caller, uint32_t location);
uint32_t profile_add_thread(struct profile *profile, const struct profile_thread *thread);
// Adds the values to the row with the same thread, stack, state and slot.
void profile_add_sample(struct profile *profile, const struct profile_sample *sample);

// Adds the count, time and events of `sample` to those of `sum`.
void profile_sample_add_values(struct profile_sample *sum, const struct profile_sample *sample);

// For a builder whose own allocation failed.
void profile_fail(struct profile *profile);

static inline void profile_free_indirect(struct profile **profile) {
  profile_free(*profile);
}

#define AUTO_PROFILE CLEANUP(profile_free_indirect)

struct profile_sizes {
  uint32_t mappings, functions, locations, stacks, threads, samples;
};

// Reading a profile that has not failed. Text is never NULL, and lives as long as the profile.
struct profile_sizes profile_sizes(const struct profile *profile);
const struct profile_info *profile_info(const struct profile *profile);
const struct profile_mapping *profile_mapping(const struct profile *profile, uint32_t index);
const struct profile_function *profile_function(const struct profile *profile, uint32_t index);
struct profile_location profile_location(const struct profile *profile, uint32_t index);
struct profile_stack profile_stack(const struct profile *profile, uint32_t index);
const struct profile_thread *profile_thread(const struct profile *profile, uint32_t index);
const struct profile_sample *profile_sample(const struct profile *profile, uint32_t index);
// The sum of all counts. Like every sum in a profile, it stops at UINT64_MAX.
uint64_t profile_total(const struct profile *profile);
// Whether `count` is a number of samples.
bool profile_counts_samples(const struct profile *profile);
