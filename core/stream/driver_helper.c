#include "stream/driver_helper.h"

#include "base/clock.h"
#include "process/procfs.h"
#include "proto/record.h"
#include <sys/resource.h>

static struct buffer records;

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
  struct helper_packet packet;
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

int driver_helper_run(driver_helper_main *run, const void *request, int fd) {
  helper_outlive_agent();
  sonde_DriverTotals totals = {0};
  struct helper_failure failure = {0};
  failure.code = run(request, fd, &totals, &failure.error);
  totals.agent_cpu_ns = clock_cpu_ns() + children_cpu_ns();
  if (failure.code < 0)
    helper_send(HELPER_SOCKET_FD, HELPER_FAILED, &failure, sizeof failure, -1);
  else
    helper_tell(HELPER_TOTALS, &totals, sizeof totals, -1);
  return failure.code;
}
