// One traced thread, and the ways to set it going.
#pragma once

#include "backends/debug/debuggee.h"
#include "process/restart.h"
#include "process/tracee.h"

enum invocation_role {
  ROLE_THREAD,
  // A child that shares the memory, as after vfork. It meets the breakpoints, so it is traced and
  // taken past them until it execs, but no session hears of it.
  ROLE_VFORK_CHILD,
  ROLE_DETACHING, // to be detached at its next stop
};

// Zeroed is no step.
struct step_plan {
  uint32_t owner; // a watcher's bit
  bool over_calls;
  bool takes_signals;  // or else they wait, as the thread is to run one instruction and no more
  bool awaits_handler; // the goal is where a signal broke into the step
  uint64_t range_start, range_end;
  uint64_t goal, goal_sp; // run freely until this address, with at least this stack pointer
};

struct invocation {
  struct list link;
  struct debuggee *debuggee;
  uint32_t tid;
  enum invocation_role role;
  enum {
    INVOCATION_RUNNING,
    INVOCATION_STOPPING, // it will stop before it runs any more user code
    INVOCATION_BLOCKED,  // the same, but that may be long in coming, and nothing waits for it
    INVOCATION_STOPPED,
  } state;
  enum {
    STOP_PLAIN,    // interrupted
    STOP_DELIVERY, // about to receive a signal, which can be changed
    STOP_IN_CALL,  // in the middle of a system call
  } stop;
  uint64_t stopping_since_ns;
  bool is_job_stopped, is_in_vfork;
  uint32_t holders; // the bits of the watchers that have it suspended

  int signal;           // to deliver when it resumes
  bool signal_is_quiet; // no session stopped for it
  int passing_signal;   // has been seen once, and will come again
  bool has_saved_mask;  // signals are blocked for the length of one step
  uint64_t saved_mask;
  uint64_t last_mask; // at its last stop

  struct step_plan step;
  bool has_step_flag; // it was last resumed for one instruction
  bool step_may_repeat;
  uint64_t passed_pc;       // a breakpoint here has had its hit
  struct sequence sequence; // that it is running through, in place of one instruction
  uint64_t sequence_since_ns;

  struct restart restart;
  uint64_t resumed_ns;
  bool is_released; // it would be detached, but for a call that is being restarted

  struct cpu_registers registers;
  bool has_registers;
  struct cpu_watch watches[CPU_WATCH_SLOTS]; // as the thread has them
  bool has_had_watches;
  // The ids of those that have trapped before an access. They are off until it has been made.
  uint32_t touched[CPU_WATCH_SLOTS];
  bool is_before_access; // this stop is such a trap

  struct {
    sonde_DebugStopReason reason; // of a stop that sessions have yet to hear of
    uint32_t breakpoints[pb_arraysize(sonde_DebugStop, breakpoints)];
    pb_size_t breakpoint_count;
    int signal_code;
  } report;
};

// For a thread that is traced and will stop.
int invocation_new(struct debuggee *debuggee, uint32_t tid, enum invocation_role role,
                   struct invocation **made);
void invocation_free(struct invocation *thread);
// Tells the sessions that the thread has come or gone.
void invocation_announce(const struct invocation *thread, sonde_DebugRecord record);

// One of the process's own threads. The second also wants it stopped for a session.
int invocation_find(struct debuggee *debuggee, uint32_t tid, struct invocation **thread,
                    struct error *error);
int invocation_find_stopped(struct debuggee *debuggee, uint32_t tid, struct invocation **thread,
                            struct error *error);

static inline bool invocation_is_suspended(const struct invocation *thread) {
  return thread->role == ROLE_THREAD && (thread->holders || thread->debuggee->is_held);
}

// Of a stopped thread; zeros if it has been killed.
struct cpu_registers *invocation_registers(struct invocation *thread);
struct cpu_instruction invocation_next_instruction(struct invocation *thread);
bool invocation_has_current_watches(const struct invocation *thread);
void invocation_update_watches(struct invocation *thread);
bool invocation_has_touched(const struct invocation *thread);
// The thread will trap again if it comes back to the access.
void invocation_forget_touches(struct invocation *thread);
// Deals with a wait status that is only a step in restarting the thread's call, which may free the
// thread. False for any other.
bool invocation_take_restart_status(struct invocation *thread, int status);

void invocation_interrupt(struct invocation *thread);
// `request` is PTRACE_CONT, PTRACE_SINGLESTEP or PTRACE_SYSCALL.
void invocation_run(struct invocation *thread, int request);
// Lets the thread take its signal, finish its system call or lose its step flag, and stops it again
// before any user code.
void invocation_stop_again(struct invocation *thread);
// Keeps signals from other sources waiting until the next stop.
void invocation_defer_signals(struct invocation *thread);
void invocation_restore_mask(struct invocation *thread);
// The kernel unblocks SIGTRAP to report a trap. After one of ours, this blocks it again.
void invocation_check_mask(struct invocation *thread, bool has_trapped);
// Frees the thread, unless its call has first to be restarted, or it is being killed.
void invocation_detach(struct invocation *thread);

// Puts traps at the exits of the sequence at the thread's pc. False if there is none to be had.
bool invocation_begin_sequence(struct invocation *thread);
void invocation_end_sequence(struct invocation *thread);

// Plans the next part of a step, from where the thread is now.
void invocation_plan_step(struct invocation *thread);
void invocation_drop_goal(struct invocation *thread);
void invocation_cancel_step(struct invocation *thread);
