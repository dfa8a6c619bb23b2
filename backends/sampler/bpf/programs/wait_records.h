// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What the programs for waits and the agent share.
#pragma once

#include "records.h"

// Limit: threads whose waits the BPF source follows. Past it: the others' switches are counted as
// `switches_dropped`.
#define LIMIT_BPF_WAITING_THREADS 32768U
// Limit: kernel frames of a wait or a waker. Past it: the outermost are left out.
#define LIMIT_BPF_WAIT_KERNEL_FRAMES 112U
// Limit: long waits of one place and length that a recorder keeps at once. Past it: they are kept
// at a set rate, or counted as `waits_thinned`.
#define LIMIT_BPF_ALIKE_WAITS_BURST 256U
// Limit: other long waits that a recorder keeps at once. Past it: the same.
#define LIMIT_BPF_ANY_WAITS_BURST 1024U
// Limit: a flood of long waits of one place and length, in a recorder. Past it: they count toward
// the totals, and as `waits_thinned`.
#define LIMIT_BPF_ALIKE_WAITS_HZ 4U
// Limit: long waits that a recorder keeps beyond those, of all kinds together. Past it: the same.
#define LIMIT_BPF_ANY_WAITS_HZ 32U

// The numbers are those of ThreadState and WaitCause.
enum {
  STATE_RUNNABLE = 1,
  STATE_SLEEPING,
  STATE_DISK_WAIT,
  STATE_STOPPED,
};

enum {
  CAUSE_UNKNOWN,
  CAUSE_THREAD,
  CAUSE_OUTSIDE,
  CAUSE_INTERRUPT,
  CAUSE_TIMER,
};

enum {
  WAIT_IS_EXACT = 1,
  WAIT_IS_LONG = 2,
  WAIT_HAS_WAKER = 4,
  WAIT_BEGAN_EARLIER = 8,
  WAIT_WAS_THROTTLED = 16,
  WAIT_IS_FOR_TOTALS = 32, // it is reported only because it is old or was drawn
  WAIT_IS_THINNED = 64,
};

// One tick falls at a random place in each stretch of `draw_ns`. Both are in parts of a stretch.
struct draw {
  int64_t until_tick, after_tick;
};

enum {
  DRAW_BITS = 56, // of a stretch's parts
  // Tells a wait's workspace from that of a CPU sample which has interrupted it.
  WAIT_OWNER_MARK = 1 << 30,
};

struct scheduled_thread {
  uint64_t since_ns; // 0 while it is on a CPU
  uint64_t woken_ns, resumed_ns;
  uint64_t site; // a hash of where it blocked
  uint8_t state, cause, flags;
  bool has_timeout, has_timed_out; // in a futex
  uint32_t kernel_tid;
  struct draw blocked, runnable;
  // Of the first in a run of such timeouts at one site, and how much of the run has been reported.
  uint64_t first_ns, reported_ns;
  uint64_t start_ns; // of the wait as it is to be reported
  uint64_t queue, throttled_ns;
  uint64_t run_delay_ns; // the kernel's count of its time in run queues, as it left its CPU
  uint32_t pid, tid;
};

// A wait, or if it has a wakee, a waker. It comes alone, or in place of a sample's kernel frames.
struct record_wait {
  struct record_header header;
  char comm[COMM_BYTES];
  uint64_t first_ns, since_ns, woken_ns;
  uint32_t blocked_count, runnable_count;
  uint32_t wakee_tid;
  uint8_t state, cause, flags;
  uint8_t own_frames; // the innermost, which are of the tracing itself
  uint64_t frames[LIMIT_BPF_WAIT_KERNEL_FRAMES];
};

// What the name of a kernel function says of a stack that has it.
enum {
  FRAME_TRACING = 1,
  FRAME_TIMER = 2,
  FRAME_INTERRUPT = 4,
  FRAME_SOFT_INTERRUPT = 8,
  FRAME_LOCAL_PACKET = 16,
  FRAME_RULES = 22,
};

struct frame_rules {
  char format[8];
  struct {
    uint64_t prefix[2], mask[2], kind;
  } all[FRAME_RULES];
};
