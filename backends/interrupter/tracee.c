#include "backends/interrupter/tracee.h"

#include "backends/interrupter/arch.h"
#include "process/line_reader.h"
#include "process/seize.h"
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>
#include <sys/wait.h>

// Limit: for an exec to let a tracer attach. Past it: the sample is counted as lost.
#define LIMIT_INTERRUPT_ATTACH_US 2000U

int tracee_check(uint32_t tid) {
  // Neither call can succeed, but only a refusal gives these errors.
  if (ptrace(PTRACE_INTERRUPT, getpid(), NULL, NULL) < 0 && errno != ESRCH)
    return -EPERM;
  char byte;
  struct iovec ours = {&byte, 1}, theirs = {NULL, 1};
  return process_vm_readv((pid_t)tid, &ours, 1, &theirs, 1, 0) < 0 && errno != EFAULT ? -errno : 0;
}

bool tracee_is_ours(uint32_t tid) {
  return ptrace(PTRACE_INTERRUPT, (pid_t)tid, NULL, NULL) == 0;
}

int tracee_interrupt(uint32_t tid) {
  int result = seize_in_time(tid, 0, LIMIT_INTERRUPT_ATTACH_US);
  if ((result == 0 || result == -EAGAIN) && tracee_is_ours(tid))
    return 0;
  return result == -EAGAIN ? -EBUSY : result;
}

static ssize_t read_registers(uint32_t tid, struct user_regs_struct *registers) {
  struct iovec vector = {registers, sizeof *registers};
  return ptrace(PTRACE_GETREGSET, (pid_t)tid, (void *)NT_PRSTATUS, &vector) < 0
             ? -errno
             : (ssize_t)vector.iov_len;
}

int tracee_read_registers(uint32_t tid, struct raw_sample *sample) {
  struct user_regs_struct registers;
  ssize_t size = read_registers(tid, &registers);
  if (size < 0)
    return (int)size;
  sample->user_state =
      arch_registers_from_user_regs(&sample->user.registers, &registers, (size_t)size)
          ? USER_STATE_NATIVE
          : USER_STATE_32_BIT;
  return 0;
}

// The calls that fail with EINTR at any stop, having done nothing. See signal(7).
static bool is_safe_to_repeat(long call) {
  static const long calls[] = {
#ifdef SYS_epoll_wait
      SYS_epoll_wait,
#endif
      SYS_epoll_pwait,  SYS_epoll_pwait2,   SYS_rt_sigtimedwait, SYS_semop,   SYS_semtimedop,
      SYS_io_getevents, SYS_io_uring_enter, SYS_accept,          SYS_accept4, SYS_connect,
      SYS_read,         SYS_readv,          SYS_recvfrom,        SYS_recvmsg, SYS_recvmmsg,
      SYS_write,        SYS_writev,         SYS_sendto,          SYS_sendmsg, SYS_sendmmsg,
      SYS_sendfile,     SYS_splice,
  };
  for (size_t i = 0; i < ARRAY_SIZE(calls); i++)
    if (calls[i] == call)
      return true;
  return false;
}

// A thread that was seen running may have begun to wait before our request reached it.
static void undo_interruption(uint32_t tid, int signal) {
  struct user_regs_struct registers;
  if (read_registers(tid, &registers) != sizeof registers ||
      !is_safe_to_repeat(arch_interrupted_call(&registers)) ||
      !arch_repeat_call(tid, signal, &registers))
    return;
  ptrace(PTRACE_SETREGSET, (pid_t)tid, (void *)NT_PRSTATUS,
         &(struct iovec){&registers, sizeof registers});
}

// A stop for job control needs nothing: the kernel puts a detached thread back into it.
int tracee_resume(uint32_t tid, int status) {
  uintptr_t signal = status >> 16 == 0 ? (uintptr_t)WSTOPSIG(status) : 0;
  if (signal || WSTOPSIG(status) == SIGTRAP)
    undo_interruption(tid, (int)signal);
  return ptrace(PTRACE_DETACH, (pid_t)tid, NULL, (void *)signal) < 0 ? -errno : 0;
}

void tracee_defer_own_stops(bool defer) {
  sigset_t stops;
  sigemptyset(&stops);
  sigaddset(&stops, SIGTSTP);
  sigaddset(&stops, SIGTTIN);
  sigaddset(&stops, SIGTTOU);
  sigprocmask(defer ? SIG_BLOCK : SIG_UNBLOCK, &stops, NULL);
}

// PROCMAP_QUERY of Linux 6.11, which older headers lack.
struct mapping_query {
  uint64_t size, flags, address;
  uint64_t start, end, mapping_flags, page_size, offset, inode;
  uint32_t major, minor, name_size, build_id_size;
  uint64_t name_address, build_id_address;
};

#define MAPPING_QUERY _IOWR('f', 17, struct mapping_query)

enum {
  QUERY_EXECUTABLE = 0x04,
  QUERY_OR_NEXT = 0x10,
  QUERY_FILE_BACKED = 0x20,
};

static int fingerprint_by_query(int fd, uint64_t *fingerprint) {
  for (uint64_t address = 0;;) {
    struct mapping_query query = {sizeof query,
                                  QUERY_EXECUTABLE | QUERY_OR_NEXT | QUERY_FILE_BACKED, address};
    if (ioctl(fd, MAPPING_QUERY, &query) < 0)
      return errno == ENOENT ? 0 : -errno;
    *fingerprint += proc_mapping_fingerprint(
        &(struct proc_mapping){query.start, query.end, query.offset,
                               makedev(query.major, query.minor), query.inode, .executable = true});
    address = query.end;
  }
}

int tracee_code_fingerprint(uint32_t tid, uint64_t *fingerprint) {
  CLEANUP(line_reader_close) struct line_reader lines;
  *fingerprint = 0;
  int result = line_reader_open(&lines, "/proc/%u/maps", tid);
  if (result < 0 || fingerprint_by_query(lines.fd, fingerprint) == 0)
    return result;
  *fingerprint = 0;
  struct proc_mapping mapping;
  for (char *line; (result = line_reader_next(&lines, &line)) > 0;)
    if (proc_mapping_parse(line, &mapping))
      *fingerprint += proc_mapping_fingerprint(&mapping);
  return result;
}

int tracee_open_usage(uint32_t pid, uint32_t tid) {
  char path[64];
  snprintf(path, sizeof path, "/proc/%u/task/%u/schedstat", pid, tid);
  return open(path, O_RDONLY | O_CLOEXEC);
}

struct tracee_usage tracee_reread_usage(int fd) {
  char text[96] = "", *at = text;
  if (fd < 0 || pread(fd, text, sizeof text - 1, 0) <= 0)
    return (struct tracee_usage){0};
  uint64_t fields[3];
  for (size_t i = 0; i < ARRAY_SIZE(fields); i++)
    fields[i] = strtoull(at, &at, 10);
  return (struct tracee_usage){fields[0], fields[2]};
}

struct tracee_usage tracee_read_usage(uint32_t pid, uint32_t tid) {
  AUTO_CLOSE int fd = tracee_open_usage(pid, tid);
  return tracee_reread_usage(fd);
}
