// Undoes what a ptrace stop does to the thread's system call. Every tracer goes through this.
//
// A wait that failed with EINTR is repeated, and ended when its first timeout would have. A
// transfer that was cut short is continued, and the program sees one call with the whole result.
// For that the tracer follows the thread through further calls, and needs PTRACE_O_TRACESYSGOOD.
// At every other stop, the thread has its own registers.
#pragma once

#include "loop/timer.h"
#include "process/transfers.h"
#include "process/waits.h"

// The owner zeroes it and fills in the first part.
struct restart {
  uint32_t pid, tid;
  // Asks the owner to interrupt the thread: its time is up, or it may no longer be ours.
  void (*interrupt)(struct restart *restart);

  enum {
    RESTART_IDLE,
    RESTART_ENTERING, // on its way into the next part of a transfer
    RESTART_IN_PART,
  } phase;
  struct wait_start start;
  struct user_regs_struct registers; // its own, as restart_resume found them
  struct transfer transfer;
  uint64_t deadline_ns;
  uint64_t repeated_pc; // where call_repeat left it, if a handler has to be watched for
  struct loop_timer timer;
};

// False if the thread is blocked in a call that could not be put right after a stop, or is running
// and could be in a driver's.
bool restart_would_be_exact(uint32_t pid, uint32_t tid);

// Call this just before interrupting a thread that may have been waiting for some time.
void restart_prepare(struct restart *restart);

enum restart_step {
  RESTART_NOT_TAKEN, // an ordinary stop or exit
  RESTART_GOES_ON,   // resume with PTRACE_SYSCALL
  RESTART_DONE,      // resume or detach
};

// Give it each wait status first. A stop that it takes has used up any pending PTRACE_INTERRUPT.
enum restart_step restart_take_status(struct restart *restart, int status);

// At an ordinary stop that is not for job control, with the signal that it is for or 0. This and
// the next write back whatever they change in `registers`.
void restart_at_stop(struct restart *restart, int signal, struct user_regs_struct *registers);
// Before the thread runs again in any way, with the signal that it will get.
void restart_before_signal(struct restart *restart, int signal, struct user_regs_struct *registers);
// After that, if it is to run freely. If true, resume it with PTRACE_SYSCALL, and do not detach
// before RESTART_DONE or the next ordinary stop.
bool restart_resume(struct restart *restart, int signal, const struct user_regs_struct *registers);

// After that has returned false: the deadline of a repeated wait that would end noticeably late if
// left alone, or 0. Any stop at that time ends it.
uint64_t restart_pending_deadline(const struct restart *restart);
// Before freeing it.
void restart_forget(struct restart *restart);

// The tracer has been told to exit. From now on, calls are left short, and waits are only repeated.
void restarts_give_up(void);
bool restarts_have_given_up(void);
