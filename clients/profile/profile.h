// A named profile in memory: what a capture becomes, and what every format reads or writes.
// Each table interns its rows, so equal rows have one index. All text is made printable UTF-8 on
// the way in. A failed allocation sets `failed` and yields index 0, so a builder checks once.
#pragma once

#include "base/interner.h"
#include "profile/fold.h"
#include "profile/memory_limit.h"
#include "profile/sample_table.h"

// Limit: a name or a path. Past it: it is cut, and ends in `...`.
#define LIMIT_PROFILE_TEXT_BYTES (16 * KIB)

// The outermost frame of a stack that did not reach its thread's root.
#define PROFILE_TRUNCATED_NAME "[truncated]"
// The root of a stack that touched memory, where the one that allocated it is not known.
#define PROFILE_FIRST_TOUCH_NAME "[first touch]"
// Generated code that has no name.
#define PROFILE_JIT_NAME "[jit]"
// The unit of counts that had fractions, and were multiplied by PROFILE_FRACTION_SCALE.
#define PROFILE_FRACTION_UNIT "millionths"
#define PROFILE_FRACTION_SCALE 1000000U

enum profile_code {
  PROFILE_CODE_NATIVE,
  PROFILE_CODE_KERNEL,
  PROFILE_CODE_JIT,
  PROFILE_CODE_RUNTIME, // a program's own functions; the mapping's path is the language's name
};

struct profile_mapping {
  const char *path, *build_id;
  uint64_t start, limit, offset; // all 0 where addresses are the module's own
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
  const char *host;                   // the target's machine, or ""
  uint64_t slot_ns;                   // 0 if samples have no times
  uint64_t longer_than_ns;            // waits this long were kept one by one; 0 if none were
  uint64_t lost_waits, thinned_waits; // by the agent; the latter as too many were alike
  bool has_wakers;
  bool lacks_threads;   // as in most tools' folded stacks; it has one, with no name
  bool is_partial;      // cut short or damaged, as its quality line says
  bool was_folded;      // in this process; once set, it stays
  bool compares_shares; // against an old profile, and not amounts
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

bool profile_name_is_marker(const char *name);
// The location of a frame that is only a name, such as PROFILE_TRUNCATED_NAME.
uint32_t profile_add_marker(struct profile *profile, const char *name);

// Before the first sample, and after profile_set_info: chooses the slots for profile_add_timed.
void profile_keep_times(struct profile *profile, enum profile_times times);
enum profile_times profile_kept_times(const struct profile *profile);
void profile_add_timed(struct profile *profile, struct timed_sample timed);
// A row at the start of its slot.
struct timed_sample profile_timed_sample(const struct profile *profile, uint32_t index);

// Is ignored if samples have no times.
void profile_add_wait(struct profile *profile, const struct profile_wait *wait);
void profile_count_dropped_waits(struct profile *profile, uint64_t count);
const struct wait_table *profile_waits(const struct profile *profile);

// Halves the profile as fold.h says, which renumbers its stacks.
void profile_fold(struct profile *profile);
// Does that if it has passed the bound on memory, and returns whether it did.
bool profile_fold_if_full(struct profile *profile);
void profile_drop_times(struct profile *profile);
// Gives every row another count.
void profile_set_counts(struct profile *profile,
                        uint64_t (*count_of)(const struct profile_sample *sample));
// Its count times PROFILE_FRACTION_SCALE.
uint64_t profile_count_in_millionths(const struct profile_sample *sample);
// After the last sample: keeps the counts in proportion to the time that they stand for.
void profile_weigh_by_time(struct profile *profile);

// For heap_profile.h: rows at this profile's threads, stacks and slots, beside its own. They are
// dropped when it is folded.
struct heap_rows {
  struct profile_sample *rows;
  size_t count, capacity;
};

void profile_keep_heap_rows(struct profile *profile);
void profile_add_heap_row(struct profile *profile, const struct profile_sample *row);
// NULL if it keeps none.
const struct heap_rows *profile_heap_rows(const struct profile *profile);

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
// What every share is of: the events, where they were counted, and otherwise the count.
uint64_t profile_weight(const struct profile *profile, const struct profile_sample *sample);
// The sums of all counts, times and events.
const struct profile_sample *profile_sums(const struct profile *profile);
// How much weight makes one of its unit: 1, or PROFILE_FRACTION_SCALE.
uint32_t profile_weight_scale(const struct profile *profile);
