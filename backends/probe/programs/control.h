// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The memory that a probe's programs and the agent share. Needs no C library.
#pragma once

#include <stdint.h>

enum {
  PROBE_GROUPS = 16,
  // A cookie has the mode's own bits, then its group, then whether the kernel steps there.
  PROBE_COOKIE_BITS = 48,
  PROBE_STEPPED_BIT = 63,
  // For the program that holds.
  PROBE_CALIBRATION_COOKIE = 1,
  PROBE_COMMAND_COOKIE = 2,
  PROBE_LOADER_CALLS = 2, // for each dlopen, and for the libraries that a program is linked with
};

struct probe_group_control {
  // The agent's.
  uint64_t epoch;      // odd while the group's probes are in place
  uint64_t is_closing; // they are about to go: begin nothing that needs a later hit
  uint64_t alarm_ns;   // the agent is woken once, when `cost_ns` passes this
  // The programs'.
  uint64_t hits, cost_ns;
  int64_t open_count; // the mode's: what a later hit will finish. A closing group waits for it.
  uint64_t padding[2];
};

struct probe_control {
  struct probe_group_control groups[PROBE_GROUPS];
  uint64_t hit_ns[2]; // emulated, and stepped
  // A thread that has loaded a library takes a number, and waits until that has been granted.
  uint64_t hold_asked, hold_granted, hold_limit_ns;
  uint64_t held_limit_ns; // of `held_ns`, so that waits end even if the agent is stopped
  uint64_t held_ns, missed_holds;
  // A command starts with so many of its loader's calls since an exec. It then waits for free, and
  // if its user is this one, stopped.
  uint64_t starting_calls, stoppable_user;
  uint64_t exec_id, loader_calls, stop_number;
  uint64_t lost_notes;
};
