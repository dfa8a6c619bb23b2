// How a capture keeps to its CPU budget and the agent's, with its totals still right.
//
// At a slowdown of N, one sample in N is kept and stands for N. Where it can, the kernel is also
// told to take fewer. That reaches only the events that the agent opened, and not the copies that
// threads have already inherited, so each sample is weighed by the period of its own event. Samples
// that the kernel drops while the capture rests are made up for by the next ones.
//
// A thread takes the unfinished part of its period with it when it exits. So while many do, the
// kernel's period is kept short, for a recorder even shorter than its own, and more are left out.
#pragma once

#include "backends/sampler/event.h"
#include "budget/cpu_budget.h"

enum {
  PACE_PARTS = 1024 // of a sample at the full rate
};

// Of one CPU, in parts.
struct pace_lane {
  int64_t credit;     // that have been taken, and that no kept sample stands for yet
  uint32_t threshold; // at which the next sample is kept
  uint32_t parts;     // that the last one stood for
};

// Zeroed has no budget.
struct pace {
  struct pace_lane *lanes; // NULL unless there is a budget
  struct cpu_budget own;
  uint32_t hz;
  uint64_t period_ns; // at the full rate; 0 if the kernel's period cannot be changed
  uint32_t slowdown, most_slowdown;
  // The kernel's period, as a power of two.
  uint32_t kernel_parts, earlier_kernel_parts, least_kernel_parts, most_kernel_parts;
  uint32_t parts_for_exits; // the most at which exits lose little
  uint64_t kernel_changed_ns;
  bool is_inherited;
  uint64_t exits, taken_parts, exits_since_ns; // the reader adds to `exits`
  uint64_t kept;                               // in this turn
  uint64_t rest_until_ns, settled_ns, settled_cpu_ns, pending_cost_ns;
  uint32_t pause_ms; // between wake-ups for new mappings
  uint64_t pause_chosen_ns;
  uint64_t random;
};

// Changes the event to report what is needed. `own_ppm` may be 0. Returns 0 or -ENOMEM.
int pace_init(struct pace *pace, uint32_t own_ppm, struct event *event, size_t cpu_count,
              bool is_inherited);
void pace_free(struct pace *pace);
// Lets the kernel's period be shorter than the capture's. True if it could come to that.
bool pace_allow_short_periods(struct pace *pace);
// Once this many events have been opened.
void pace_attached(struct pace *pace, size_t event_count);

struct pace_turn {
  uint64_t held_ns; // for how long since the last the capture was held back
  uint64_t cost_ns; // as charged to its own budget
};

// Around each turn of the capture.
void pace_begin_turn(struct pace *pace);
struct pace_turn pace_end_turn(struct pace *pace, uint64_t now_ns);
// For how long it has been held back since its last turn.
uint64_t pace_held_ns(const struct pace *pace, uint64_t now_ns);
// The period that the kernel should be given now, or 0 if it has it.
uint64_t pace_take_kernel_period(struct pace *pace, uint64_t now_ns);

static inline uint32_t pace_hz(const struct pace *pace) {
  return MAX(pace->hz / MAX(pace->slowdown, 1U), 1U);
}

// How many samples this one should stand for; 0 to leave it out. `inherited_period` is 0 for an
// event that the agent opened.
uint32_t pace_choose(struct pace *pace, size_t cpu_index, uint64_t time_ns,
                     uint64_t inherited_period);
// Whether samples that the kernel dropped are due to a rest or a short period, and will be made up
// for.
bool pace_make_up(struct pace *pace, size_t cpu_index, uint64_t count, uint64_t now_ns);
