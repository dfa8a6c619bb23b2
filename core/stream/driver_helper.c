#include "stream/driver_helper.h"

#include "base/clock.h"
#include "process/procfs.h"
#include "process/spawn.h"
#include "proto/record.h"
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>

union descriptor_space {
  struct cmsghdr header;
  char bytes[CMSG_SPACE(sizeof(int))];
};

static const char own_program[] = "/proc/self/exe";
static struct buffer records;

int helper_send(int socket, enum helper_message type, const void *data, size_t size, int fd) {
  struct iovec parts[] = {{&type, sizeof type}, {(void *)data, size}};
  union descriptor_space space = {
      {.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
  memcpy(CMSG_DATA(&space.header), &fd, sizeof fd);
  struct msghdr message = {.msg_iov = parts,
                           .msg_iovlen = ARRAY_SIZE(parts),
                           .msg_control = fd < 0 ? NULL : &space,
                           .msg_controllen = fd < 0 ? 0 : sizeof space};
  return TEMP_FAILURE_RETRY(sendmsg(socket, &message, MSG_NOSIGNAL)) < 0 ? -errno : 0;
}

int helper_receive(int socket, struct helper_packet *packet) {
  struct iovec parts[] = {{&packet->type, sizeof packet->type},
                          {packet->bytes, sizeof packet->bytes}};
  union descriptor_space space = {0};
  struct msghdr message = {.msg_iov = parts,
                           .msg_iovlen = ARRAY_SIZE(parts),
                           .msg_control = &space,
                           .msg_controllen = sizeof space};
  packet->fd = -1;
  ssize_t got;
  // A peer that left with a message unread is reported once, ahead of what it had sent.
  do
    got = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
  while (got < 0 && (errno == EINTR || errno == ECONNRESET));
  if (got < (ssize_t)sizeof packet->type)
    return got < 0 ? -errno : 0;
  if (CMSG_FIRSTHDR(&message))
    memcpy(&packet->fd, CMSG_DATA(&space.header), sizeof packet->fd);
  packet->size = (size_t)got - sizeof packet->type;
  return message.msg_flags & MSG_CTRUNC ? -EMFILE : 1;
}

int helper_spawn(const struct helper_launch *launch, uint32_t *pid) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
    return -errno;
  AUTO_CLOSE int ours = ends[0];
  AUTO_CLOSE int theirs = ends[1];
  if (fcntl(ours, F_SETFL, O_NONBLOCK) < 0)
    return -errno;
  const char *arguments[] = {own_program, launch->name, NULL};
  const int fds[] = {-1, -1, -1, [HELPER_SOCKET_FD] = theirs};
  struct spawn_options options = {(char *const *)arguments, fds, ARRAY_SIZE(fds),
                                  .status_changed = launch->exited, .context = launch->context};
  struct child child = {0, -1};
  int result = helper_send(ours, HELPER_REQUEST, launch->request, launch->request_size, launch->fd);
  if (result < 0 || (result = spawn_child(&options, &child)) < 0)
    return result;
  fd_close(&child.gate_fd);
  if (pid)
    *pid = child.pid;
  return fd_take(&ours);
}

static int records_flush(void) {
  int result = records.failed ? -ENOMEM : 0;
  while (result == 0 && records.size) {
    size_t size = MIN(records.size, (size_t)HELPER_MESSAGE_BYTES);
    result = helper_send(HELPER_SOCKET_FD, HELPER_RECORDS, records.data, size, -1);
    buffer_consume(&records, size);
  }
  return result;
}

int helper_tell(enum helper_message type, const void *data, size_t size, int fd) {
  int result = records_flush();
  return result < 0 ? result : helper_send(HELPER_SOCKET_FD, type, data, size, fd);
}

void helper_record(unsigned type, const void *payload, size_t size) {
  record_append(&records, type, payload, size);
}

bool helper_wait_for_stop(void) {
  static struct helper_packet packet;
  return helper_receive(HELPER_SOCKET_FD, &packet) > 0 && packet.type == HELPER_STOP;
}

static void name_thread(uint32_t pid, uint32_t tid) {
  sonde_DriverThread thread = {pid, tid};
  char comm[sizeof thread.comm.bytes];
  if (proc_comm_read(tid, comm, sizeof comm) < 0)
    return;
  thread.comm.size = (pb_size_t)strlen(comm);
  memcpy(thread.comm.bytes, comm, thread.comm.size);
  record_append_message(&records, sonde_DriverRecord_DRIVER_RECORD_THREAD,
                        sonde_DriverThread_fields, &thread);
}

void helper_name_thread(uint32_t tid) {
  uint64_t pid;
  if (proc_status_number(tid, "Tgid", false, &pid) == 0)
    name_thread((uint32_t)pid, tid);
}

void helper_name_all_threads(void) {
  struct proc_ids processes, threads;
  if (proc_ids_open(&processes, 0) < 0)
    return;
  for (uint32_t pid; (pid = proc_ids_next(&processes));) {
    if (proc_ids_open(&threads, pid) < 0)
      continue;
    for (uint32_t tid; (tid = proc_ids_next(&threads));)
      name_thread(pid, tid);
    proc_ids_close(&threads);
  }
  proc_ids_close(&processes);
}

static uint64_t children_cpu_ns(void) {
  struct rusage usage = {0};
  getrusage(RUSAGE_CHILDREN, &usage);
  return timeval_ns(usage.ru_utime) + timeval_ns(usage.ru_stime);
}

// It has to outlive the agent to clean up, also when a service manager signals them both.
static void outlive_agent(void) {
  prctl(PR_SET_PDEATHSIG, 0);
  signal(SIGTERM, SIG_IGN);
  signal(SIGINT, SIG_IGN);
  signal(SIGPIPE, SIG_IGN);
}

void helper_enter(const char *name, helper_main *run, size_t request_size, char **argv) {
  static struct helper_packet request;
  if (!argv || !argv[0] || strcmp(argv[0], own_program) != 0 || !argv[1] ||
      strcmp(argv[1], name) != 0)
    return;
  prctl(PR_SET_NAME, name);
  outlive_agent();
  struct rlimit limit;
  if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
  if (helper_receive(HELPER_SOCKET_FD, &request) <= 0 || request.size != request_size)
    _exit(EXIT_FAILURE);

  sonde_DriverTotals totals = {0};
  struct helper_failure failure = {0};
  failure.code = run(request.bytes, request.fd, &totals, &failure.error);
  totals.agent_cpu_ns = clock_cpu_ns() + children_cpu_ns();
  if (failure.code < 0)
    helper_send(HELPER_SOCKET_FD, HELPER_FAILED, &failure, sizeof failure, -1);
  else
    helper_tell(HELPER_TOTALS, &totals, sizeof totals, -1);
  _exit(failure.code < 0 ? EXIT_FAILURE : EXIT_SUCCESS);
}
