// Where a step would lead, before it is trusted.
#pragma once

#include "unwind/walk.h"

// Limit: a frame that is searched for skipped callers. Past it: its frame pointer is not trusted.
#define LIMIT_UNWIND_FRAME_CHECK_BYTES (4 * KIB)

struct attempt {
  enum step step;
  bool is_signal_frame, is_compact, has_loose_sp;
  struct unwind_registers registers;
};

void attempt_row(const struct walk *walk, const struct row *row, uint64_t bias,
                 struct attempt *attempt);

// `rule` is simple, or COMPACT_LEAF.
void attempt_compact(const struct walk *walk, struct compact_rule rule, struct attempt *attempt);

// `rule` is the cached answer to the question, and is neither missing nor COMPACT_NO_RULE.
void attempt_rule(struct walk *walk, const struct unwind_region *region, enum question question,
                  uint64_t address, struct compact_rule rule, struct attempt *attempt);

// Whether it leads to an address that can be returned to.
bool attempt_is_plausible(struct walk *walk, const struct attempt *attempt);

// Takes the step, or ends the walk for the reason that it failed.
bool walk_commit(struct walk *walk, const struct attempt *attempt);

// Code that cannot be read, as JIT code cannot, is taken to have made an indirect call.
enum return_site walk_return_site(struct walk *walk, uint64_t pc);

// Where the call that returns to `pc` leads, if it is direct.
bool walk_callee(struct walk *walk, uint64_t pc, uint64_t *callee);

// Works out the frame pointer of a function at `pc`, if its frame has one size on every path.
bool walk_deduce_fp(struct walk *walk, uint64_t pc, uint64_t sp, uint64_t *fp);

// The answer for an address in memory. If there is none yet, the walk will be repeated.
struct compact_rule walk_rule(struct walk *walk, enum question question, uint64_t address);

static inline enum compact_kind walk_rule_kind(struct walk *walk, uint64_t address) {
  struct compact_rule rule = walk_rule(walk, QUESTION_RULE, address);
  return (enum compact_kind)rule.kind;
}
