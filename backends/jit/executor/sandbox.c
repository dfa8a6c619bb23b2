#include "backends/jit/executor/sandbox.h"

#include "base/file.h"
#include "process/confine.h"
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/landlock.h>
#include <linux/seccomp.h>
#include <linux/sockios.h>
#include <malloc.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

// Limit: an executor's descriptors. Past it: `EMFILE`.
#define LIMIT_JIT_FDS 256U

enum {
  THREAD_STACK_BYTES = 8 * MIB,
  SPARE_ADDRESS_BYTES = 256 * MIB,
  SPARE_TASKS = 1024,
  // From Linux 6.1. What later calls can reach has not been weighed, so they are refused.
  LAST_KNOWN_CALL = 450,

  ALLOW = SECCOMP_RET_ALLOW,
  REFUSE = SECCOMP_RET_ERRNO | EPERM,
  ABSENT = SECCOMP_RET_ERRNO | ENOSYS,
  TRAP = SECCOMP_RET_TRAP,
};

// These reach other processes, outlast this one, or open large parts of the kernel.
static const int refused_numbers[] = {
    SYS_ptrace,
    SYS_process_vm_readv,
    SYS_process_vm_writev,
    SYS_process_madvise,
    SYS_process_mrelease,
    SYS_pidfd_open,
    SYS_pidfd_getfd,
    SYS_pidfd_send_signal,
    SYS_tkill,
    SYS_kcmp,
    SYS_setpriority,
    SYS_ioprio_set,
    SYS_execve,
    SYS_execveat,
    SYS_unshare,
    SYS_setns,
    SYS_personality,
    SYS_shmget,
    SYS_shmat,
    SYS_shmctl,
    SYS_msgget,
    SYS_msgsnd,
    SYS_msgrcv,
    SYS_msgctl,
    SYS_semget,
    SYS_semop,
    SYS_semtimedop,
    SYS_semctl,
    SYS_mq_open,
    SYS_mq_unlink,
    SYS_keyctl,
    SYS_add_key,
    SYS_request_key,
    SYS_bpf,
    SYS_perf_event_open,
    SYS_userfaultfd,
    SYS_syslog,
};

// These take a process first, which must be this one.
static const int own_process_numbers[] = {
    SYS_kill,
    SYS_tgkill,
    SYS_rt_sigqueueinfo,
    SYS_rt_tgsigqueueinfo,
    SYS_prlimit64,
    SYS_sched_setaffinity,
    SYS_sched_setscheduler,
    SYS_sched_setparam,
    SYS_sched_setattr,
    SYS_migrate_pages,
    SYS_move_pages,
};

// The first rule that fits a call decides it.
struct filter {
  struct sock_filter program[512];
  unsigned short size;
};

#define LOAD(offset) (struct sock_filter) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, (uint32_t)(offset))
#define UNLESS(test, value, skip)                                                                  \
  (struct sock_filter) BPF_JUMP(BPF_JMP | (test) | BPF_K, (uint32_t)(value), 0, skip)
#define ANSWER(action) (struct sock_filter) BPF_STMT(BPF_RET | BPF_K, action)

// Only an argument's low half is looked at, which is all that the kernel does with these.
static void rule_if_bits(struct filter *filter, int number, unsigned argument, uint32_t mask,
                         uint32_t value, uint32_t action) {
  struct sock_filter rule[] = {
      LOAD(offsetof(struct seccomp_data, nr)),
      UNLESS(BPF_JEQ, number, 4),
      LOAD(offsetof(struct seccomp_data, args) + argument * sizeof(uint64_t)),
      BPF_STMT(BPF_ALU | BPF_AND | BPF_K, mask),
      UNLESS(BPF_JEQ, value, 1),
      ANSWER(action),
  };
  memcpy(&filter->program[filter->size], rule, sizeof rule);
  filter->size += ARRAY_SIZE(rule);
}

static void rule_if(struct filter *filter, int number, unsigned argument, uint32_t value,
                    uint32_t action) {
  rule_if_bits(filter, number, argument, UINT32_MAX, value, action);
}

static void rule(struct filter *filter, int number, uint32_t action) {
  rule_if_bits(filter, number, 0, 0, 0, action);
}

static void filter_processes(struct filter *filter) {
  for (size_t i = 0; i < ARRAY_SIZE(own_process_numbers); i++) {
    // To kill, 0 is the process group, in which the executor is alone.
    rule_if(filter, own_process_numbers[i], 0, 0, ALLOW);
    rule_if(filter, own_process_numbers[i], 0, (uint32_t)getpid(), ALLOW);
    rule(filter, own_process_numbers[i], REFUSE);
  }
  // A descriptor's owner is sent signals.
  rule_if(filter, SYS_fcntl, 1, F_SETOWN, REFUSE);
  rule_if(filter, SYS_fcntl, 1, F_SETOWN_EX, REFUSE);
  rule_if(filter, SYS_ioctl, 1, FIOSETOWN, REFUSE);
  rule_if(filter, SYS_ioctl, 1, SIOCSPGRP, REFUSE);
  rule_if(filter, SYS_ioctl, 1, TIOCSTI, REFUSE);
  rule_if(filter, SYS_prctl, 0, PR_SET_PDEATHSIG, REFUSE);

  // A filter cannot read clone3's flags. The C library falls back to clone.
  rule(filter, SYS_clone3, ABSENT);
  rule_if_bits(filter, SYS_clone, 0, CLONE_THREAD, 0, TRAP);
#ifdef SYS_fork
  rule(filter, SYS_fork, TRAP);
  rule(filter, SYS_vfork, TRAP);
#endif
}

// Unix sockets stay shut even with the network open: the agent's own admits its user.
static void filter_sockets(struct filter *filter, bool has_network) {
  if (has_network) {
    rule_if(filter, SYS_socket, 0, AF_INET, ALLOW);
    rule_if(filter, SYS_socket, 0, AF_INET6, ALLOW);
  }
  rule(filter, SYS_socket, REFUSE);
  rule(filter, SYS_socketpair, REFUSE);
}

static int filter_install(const sonde_JitLimits *limits) {
  struct filter filter = {.program = {LOAD(offsetof(struct seccomp_data, nr)),
                                      UNLESS(BPF_JGT, LAST_KNOWN_CALL, 1), ANSWER(ABSENT)},
                          .size = 3};
  filter_processes(&filter);
  filter_sockets(&filter, limits->network);
  static const int mapping_numbers[] = {SYS_mmap, SYS_mprotect, SYS_pkey_mprotect};
  for (size_t i = 0; i < ARRAY_SIZE(mapping_numbers); i++)
    rule_if_bits(&filter, mapping_numbers[i], 2, PROT_WRITE | PROT_EXEC, PROT_WRITE | PROT_EXEC,
                 REFUSE);
  filter.program[filter.size++] = ANSWER(ALLOW);

  int result = confine_refuse(&(struct confine_calls)CONFINE_CALLS(refused_numbers));
  if (result == 0 && !limits->network)
    result = confine_refuse(&confine_network_calls);
  if (result == 0 && !limits->io_uring)
    result = confine_refuse(&confine_io_uring_calls);
  if (result == 0 && prctl(PR_SET_SECCOMP, (unsigned long)SECCOMP_MODE_FILTER,
                           &(struct sock_fprog){filter.size, filter.program}) < 0)
    result = -errno;
  return result;
}

// Any Landlock domain shuts /proc/PID/mem, fd and environ of the processes outside it. It also
// refuses to move or link a file into another folder, unless a rule allows that.
static bool landlock_enter(void) {
  struct landlock_ruleset_attr rules = {LANDLOCK_ACCESS_FS_MAKE_BLOCK |
                                        LANDLOCK_ACCESS_FS_MAKE_CHAR | LANDLOCK_ACCESS_FS_REFER};
  AUTO_CLOSE int fd = (int)syscall(SYS_landlock_create_ruleset, &rules, sizeof rules, 0);
  // Before Linux 5.19 there is no such rule, and those moves fail with EXDEV.
  if (fd < 0 && errno == EINVAL) {
    rules.handled_access_fs &= ~LANDLOCK_ACCESS_FS_REFER;
    fd = (int)syscall(SYS_landlock_create_ruleset, &rules, sizeof rules, 0);
  }
  if (fd < 0)
    return false;
  AUTO_CLOSE int root = open("/", O_PATH | O_CLOEXEC);
  syscall(SYS_landlock_add_rule, fd, LANDLOCK_RULE_PATH_BENEATH,
          &(struct landlock_path_beneath_attr){LANDLOCK_ACCESS_FS_REFER, root}, 0);
  return syscall(SYS_landlock_restrict_self, fd, 0) == 0;
}

// The kernel counts all of a user's tasks against RLIMIT_NPROC, so it is set above all there are.
static rlim_t task_backstop(const sonde_JitLimits *limits) {
  char text[128];
  const char *slash =
      file_read_text(text, sizeof text, "/proc/loadavg") > 0 ? strchr(text, '/') : NULL;
  return slash ? strtoul(slash + 1, NULL, 10) + limits->threads + SPARE_TASKS : RLIM_INFINITY;
}

// The agent ends a session that goes past its memory or threads. These bound what can happen
// between two of its looks.
static int limits_set(const sonde_JitLimits *limits) {
  const struct {
    int resource;
    rlim_t most;
  } all[] = {
      {RLIMIT_AS, 2 * limits->memory_bytes + (limits->threads + 1UL) * THREAD_STACK_BYTES +
                      SPARE_ADDRESS_BYTES},
      {RLIMIT_NPROC, task_backstop(limits)},
      {RLIMIT_CPU, limits->cpu_seconds + 1UL},
      {RLIMIT_NOFILE, LIMIT_JIT_FDS},
      {RLIMIT_CORE, 0},
      {RLIMIT_RTPRIO, 0},
  };
  int result = 0;
  for (size_t i = 0; result == 0 && i < ARRAY_SIZE(all); i++)
    result = confine_limit(all[i].resource, all[i].most);
  // SIGXCPU comes a second before SIGKILL, and gives the stack.
  struct rlimit cpu;
  if (result == 0 && getrlimit(RLIMIT_CPU, &cpu) == 0 && cpu.rlim_cur > limits->cpu_seconds)
    setrlimit(RLIMIT_CPU, &(struct rlimit){limits->cpu_seconds, cpu.rlim_max});
  // Each further arena would take 64 MiB of the address space.
  mallopt(M_ARENA_MAX, 2);
  return result;
}

static int privileges_drop(uint32_t uid) {
  pid_t agent = getppid();
  int result = geteuid() == 0 ? confine_user(uid, uid, 0) : confine_capabilities(0);
  // A change of user clears the death signal.
  if (result == 0 && (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || getppid() != agent))
    return -ESRCH;
  return result;
}

// If memory runs out all the same, the executor is the first to go.
static void volunteer_for_oom(void) {
  AUTO_CLOSE int fd = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC);
  file_write_all(fd, "1000", 4);
}

int sandbox_enter(const struct executor_settings *settings, bool *has_landlock,
                  struct error *error) {
  volunteer_for_oom();
  int result = limits_set(&settings->limits);
  if (result < 0)
    return ERROR(error, result, "the executor cannot set its limits: %s", strerror(-result));
  result = privileges_drop(settings->uid);
  if (result < 0)
    return ERROR(error, result,
                 "the executor cannot drop its privileges: %s; an agent that is root must be able "
                 "to become user and group %u (SONDE_JIT_UID)",
                 strerror(-result), settings->uid);
  *has_landlock = landlock_enter();
  result = filter_install(&settings->limits);
  if (result < 0)
    return ERROR(error, result, "the executor cannot install its seccomp filter: %s",
                 strerror(-result));
  return 0;
}
