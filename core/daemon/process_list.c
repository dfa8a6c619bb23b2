#include "daemon/process_list.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/text.h"
#include "helper/call.h"
#include "process/cgroup.h"
#include "process/procfs.h"
#include "proto/agent.pb.h"
#include "proto/record.h"
#include "stream/pump.h"

// Limit: for a process to let its command line be read. Past it: it is listed without one.
#define LIMIT_COMMAND_LINE_MS 1000U

enum {
  BATCH_PROCESSES = 64
};

// Each is tried if the one before gets no answer in time.
enum way {
  WAY_BATCH,
  WAY_ALONE,
  WAY_NO_COMMAND,
  WAY_NAME_ONLY, // for a process that is stuck in an exec
};

struct batch {
  bool with_command;
  uint32_t count, pids[BATCH_PROCESSES];
};

struct process_list {
  struct proc_ids ids;
  struct batch batch;
  size_t next; // in the batch
  enum way way;
  struct helper_call call;
  struct buffer records;
  int failure;
};

static int process_describe(uint32_t pid, bool with_command, struct buffer *out) {
  struct proc_stat stat;
  uint64_t uid;
  int result = proc_stat_read(pid, &stat);
  if (result < 0 || (result = proc_status_number(pid, "Uid", false, &uid)) < 0)
    return result;
  sonde_Process process = {.pid = pid,
                           .parent_pid = stat.parent_pid,
                           .uid = (uint32_t)uid,
                           .state = {stat.state},
                           .threads = stat.threads,
                           .cpu_ns = stat.cpu_ns,
                           .rss_bytes = stat.rss_bytes,
                           .children_cpu_ns = stat.children_cpu_ns,
                           .age_ns = MAX(clock_read_ns(CLOCK_BOOTTIME), stat.start_boot_ns + 1) -
                                     stat.start_boot_ns};
  struct cgroup_name *cgroup = NULL;
  cgroup_name_read(pid, &cgroup);
  TEXT_COPY(process.cgroup, cgroup_name_text(cgroup));
  cgroup_name_unref(cgroup);
  text_make_printable(process.cgroup);
  TEXT_COPY(process.comm, stat.comm);
  // Reading a command line waits for the process's memory lock, which one in this state often
  // holds.
  ssize_t length =
      !with_command || stat.state == 'D'
          ? 0
          : file_read_text(process.command, sizeof process.command, "/proc/%u/cmdline", pid);
  if (error_is_shortage((int)length))
    return (int)length;
  for (ssize_t i = 0; i < length; i++)
    if (!process.command[i])
      process.command[i] = ' ';
  TEXT_COPY(process.command, text_trim(process.command));
  text_make_printable(process.comm);
  text_make_printable(process.command);
  record_append_message(out, sonde_ProcessRecord_PROCESS_RECORD_PROCESS, sonde_Process_fields,
                        &process);
  return 0;
}

static int batch_serve(struct helper_data *request, struct helper_data *answer) {
  const struct batch *batch = (const void *)request->bytes.data;
  for (size_t i = 0; i < batch->count; i++) {
    // Any other failure is of a process that has gone, or is hidden from the agent.
    int result = process_describe(batch->pids[i], batch->with_command, &answer->bytes);
    if (error_is_shortage(result))
      return result;
  }
  return 0;
}

static void list_advance(struct process_list *list) {
  list->next = list->way == WAY_BATCH ? list->batch.count : list->next + 1;
  list->way = WAY_ALONE;
}

static void batch_answered(struct helper_call *call, int result, struct helper_data *answer) {
  struct process_list *list = CONTAINER_OF(call, struct process_list, call);
  if (result == -ETIMEDOUT && helper_pool_error()) {
    list->failure = helper_pool_error();
  } else if (result == -ETIMEDOUT || result == -EPIPE) {
    list->way++;
  } else if (result < 0) {
    list->failure = result;
  } else {
    buffer_append(&list->records, answer->bytes.data, answer->bytes.size);
    list_advance(list);
  }
}

static void list_name_only(struct process_list *list, uint32_t pid) {
  sonde_Process process = {.pid = pid, .state = "D"};
  uint64_t uid = 0, parent_pid = 0;
  if (proc_comm_read(pid, process.comm, sizeof process.comm) == 0 &&
      proc_status_number(pid, "Uid", false, &uid) == 0 &&
      proc_status_number(pid, "PPid", false, &parent_pid) == 0) {
    process.uid = (uint32_t)uid;
    process.parent_pid = (uint32_t)parent_pid;
    text_make_printable(process.comm);
    record_append_message(&list->records, sonde_ProcessRecord_PROCESS_RECORD_PROCESS,
                          sonde_Process_fields, &process);
  }
  list_advance(list);
}

static void list_ask(struct process_list *list) {
  uint32_t pid = list->batch.pids[list->next];
  if (list->way == WAY_NAME_ONLY) {
    list_name_only(list, pid);
    return;
  }
  struct batch one = {list->way == WAY_ALONE, 1, {pid}};
  // A batch or a process that was stuck last time, and still is, fails at once.
  struct helper_request request = {
      batch_serve, list->way == WAY_BATCH ? &list->batch : &one, sizeof one,
      helper_key(HELPER_KEY_PROCESS, list->way == WAY_ALONE ? pid : (list->way + 1ULL) << 32 | pid),
      .deadline_ms = LIMIT_COMMAND_LINE_MS};
  int result = helper_call_start(&list->call, &request, batch_answered);
  if (result < 0)
    batch_answered(&list->call, result, NULL);
}

static void list_take_batch(struct process_list *list) {
  struct batch *batch = &list->batch;
  *batch = (struct batch){.with_command = true};
  list->next = 0;
  list->way = WAY_BATCH;
  for (uint32_t pid; batch->count < BATCH_PROCESSES && (pid = proc_ids_next(&list->ids));) {
    batch->pids[batch->count++] = pid;
    if (helper_key_is_stuck(helper_key(HELPER_KEY_PROCESS, pid)))
      list->way = WAY_ALONE;
  }
}

static int list_produce(void *context, struct buffer *out, struct error *error) {
  struct process_list *list = context;
  buffer_append(out, list->records.data, list->records.size);
  if (list->records.failed || list->failure)
    return ERROR(error, list->failure ? list->failure : -ENOMEM, "cannot list processes: %s",
                 strerror(list->failure ? -list->failure : ENOMEM));
  buffer_clear(&list->records);
  if (helper_call_is_pending(&list->call))
    return PUMP_WAITING;
  if (list->next == list->batch.count)
    list_take_batch(list);
  if (!list->batch.count)
    return PUMP_DONE;
  list_ask(list);
  return PUMP_MORE;
}

static void list_free(void *context) {
  struct process_list *list = context;
  helper_call_cancel(&list->call);
  buffer_free(&list->records);
  proc_ids_close(&list->ids);
  free(list);
}

void process_list_start(const struct sonde_host *host, struct sonde_call *call) {
  struct process_list *list = calloc(1, sizeof *list);
  int result = list ? proc_ids_open(&list->ids, 0) : -ENOMEM;
  if (result < 0) {
    free(list);
    host->fail(call, result, "cannot list processes: %s", strerror(-result));
    return;
  }
  pump_start(host, call, list_produce, list_free, list);
}
