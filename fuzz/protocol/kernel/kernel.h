// A small Linux that lives in memory. The agent's calls to libc and liburing are bound to the
// stand-ins in this folder, and the script plays everything that happens around the agent.
#pragma once

#include "base/macros.h"
#include <errno.h>
#include <signal.h>
#include <sys/user.h>

// Takes the agent's calls to `name`, and is checked against the real declaration.
#define STAND_IN(type, name, ...)                                                                  \
  __typeof__(name) fake_##name;                                                                    \
  type fake_##name(__VA_ARGS__)

// Takes the calls to one of the agent's own functions, which stays available as __real_NAME.
#define SPY(type, name, ...)                                                                       \
  __typeof__(name) __wrap_##name, __real_##name;                                                   \
  type __wrap_##name(__VA_ARGS__)

#define REQUIRE(condition, ...) ((condition) ? (void)0 : finding(__VA_ARGS__))

_Noreturn void finding(const char *format, ...) PRINTF_LIKE(1);
// Prints a line if SONDE_FUZZ_TRACE is set.
void trace(const char *format, ...) PRINTF_LIKE(1);

enum {
  AGENT_PID = 2,
  BUSY_PID = 10, // has three threads
  IDLE_PID = 20,
  FIRST_CHILD_PID = 30,
  MAX_TASKS = 96,
  MAX_FDS = 160,
  MAX_PASSED = 32, // descriptors with one message
  CPU_COUNT = 2,
  PAGE_BYTES = 4096,
  // Every process runs target.S, with this layout.
  IMAGE_START = 0x400000,
  IMAGE_BYTES = 3 * PAGE_BYTES,
  CODE_START = 0x401000,
  CODE_BYTES = 48,
  STACK_START = IMAGE_START + IMAGE_BYTES,
  MEMORY_BYTES = IMAGE_BYTES + PAGE_BYTES,
  KERNEL_DEVICE = 8,
  PROGRAM_INODE = 77,
};

#define PROGRAM_PATH "/bin/target"
#define TRACEFS_PATH "/sys/kernel/tracing"
#define GATOR_PATH "/dev/gator"

// The kernel's own storage, which the script cannot make fail.
struct bytes {
  uint8_t *data;
  size_t size, capacity;
};

struct node {
  struct node *next; // in the file system, while it has a name
  unsigned references;
  bool is_folder, is_stored, is_named;
  uint64_t inode, modified_ns;
  struct bytes content; // of a generated folder, one name a line
  char *path;
};

struct packet {
  struct packet *next;
  struct file *passed[MAX_PASSED]; // NULL after the last
  size_t start, size;
  uint8_t data[];
};

struct queue {
  struct packet *first, *last;
  size_t size, capacity;
  bool keeps_boundaries, has_reader, has_writer;
  uint64_t writes, reads;
  unsigned references;
};

enum file_kind {
  FILE_NODE,
  FILE_PIPE,
  FILE_SOCKET,
  FILE_SIGNALS,
  FILE_PROCESS,
  FILE_MEMORY,
  FILE_EVENT,
  FILE_TRACE_PAGES,
};

struct file {
  unsigned references;
  enum file_kind kind;
  int flags;
  uint64_t offset;
  struct node *node;
  struct queue *in, *out;
  struct task *task;
  unsigned execs; // of `task`, when its memory was opened
  struct perf_event *event;
  uint64_t pages_read, signals_read;
};

enum program {
  PROGRAM_TARGET,
  PROGRAM_AGENT,
  PROGRAM_PERF,
  PROGRAM_EXECUTOR,
  PROGRAM_HELPER,
  PROGRAM_WATCHDOG,
  PROGRAM_RELAY,
  PROGRAM_MISSING,
};

struct task {
  int tid;
  struct task *leader, *parent;
  enum {
    TASK_ALIVE,
    TASK_ZOMBIE,
    TASK_GONE,
  } life;
  char comm[16], name[32]; // `name` is what it will run
  bool is_sleeping, is_stalled, is_killed;
  uint64_t signals;
  bool has_status;
  int status;

  struct task *tracer;
  bool is_stopped, wants_interrupt, is_stepping, wants_call_stop;
  unsigned long options, message;
  siginfo_t info;
  struct user_regs_struct registers;
  uint64_t debug_registers[8], mask;

  // Of a leader.
  enum program program;
  bool awaits_exec, is_held, has_answered;
  unsigned execs;
  struct file *gate, *fds[MAX_FDS];
  uint8_t *memory;
  struct fiber *fiber;
  struct ring_state *ring;
  uint64_t wake_ns; // while a helper waits on its ring with a timeout; otherwise 0
};

struct fault {
  unsigned after, count; // so many calls succeed, and then so many fail
  int error;
};

extern struct kernel {
  uint64_t now_ns, tick_ns; // each reading of the clock takes a tick
  uint64_t random, activity, last_event_id;
  uint64_t child_signals, trace_pages;
  struct task tasks[MAX_TASKS], *agent, *current;
  size_t task_count;
  int next_pid, last_pipe[2];
  bool is_privileged, has_counters, is_booting;
  bool is_in_agent; // faults strike only then
  struct fault allocation_fault, call_fault;
  size_t transfer_limit; // of one read or write on a stream
  uint8_t shuffle;       // decides which completions come first, and which cancels lose
  uint32_t rights;       // of every session whose request has reached a handler
  // A failed call, a killed helper or a client's own write can leave things changed.
  bool may_leave_traces;
  uint64_t sample_count;  // taken or lost
  unsigned capture_count; // requests that could have started one
  bool has_inherited_samples;
} kernel;

static inline int refuse(int error) {
  errno = error;
  return -1;
}

// For a result that is a negative errno on failure.
static inline ssize_t libc_result(ssize_t result) {
  return result < 0 ? refuse((int)-result) : result;
}

// kernel.c
void kernel_boot(bool is_privileged, bool has_counters);
// Checks that the agent has left nothing behind, and frees everything.
void kernel_halt(void);
bool fault_strikes(struct fault *fault);
// Sets errno if the script makes this system call fail.
bool call_fails(void);
void require_right(uint32_t rights, const char *action);

// memory.c
void *zeroed(size_t size);
void bytes_resize(struct bytes *bytes, size_t size);
void bytes_append(struct bytes *bytes, const void *data, size_t size);
void bytes_printf(struct bytes *bytes, const char *format, ...) PRINTF_LIKE(2);
void bytes_free(struct bytes *bytes);
void memory_release(const struct task *owner);
void memory_require_none(void);

// descriptors.c
struct file *file_new(enum file_kind kind, int flags);
struct file *file_ref(struct file *file);
void file_unref(struct file *file);
// Takes over the reference. Like libc, these two set errno on failure.
int fd_install(struct file *file);
struct file *fd_file(int fd);
size_t fd_count(const struct task *task);
uint32_t file_poll(const struct file *file);
// Changes whenever the kernel would wake a poll for these events.
uint64_t file_wakes(const struct file *file, uint32_t events);
// These never wait, and return a negative errno on failure.
ssize_t file_read(struct file *file, void *out, size_t size);
ssize_t file_write(struct file *file, const void *data, size_t size);

// queues.c
struct msghdr;
void pipe_new(struct file *ends[2]);
void sockets_new(struct file *ends[2], bool keeps_boundaries);
void queues_close(struct file *file);
ssize_t queue_write(struct queue *queue, const void *data, size_t size, struct file *passed);
// `passed` is NULL, or has room for MAX_PASSED.
ssize_t queue_read(struct queue *queue, void *out, size_t size, struct file **passed);
ssize_t socket_receive(struct file *file, struct msghdr *message);

// files.c
struct node *node_store(const char *path, const char *text); // a folder for NULL
struct node *node_find(const char *path);
void node_unref(struct node *node);
size_t nodes_below(const char *path);
void nodes_free(void);
int path_open(int folder, const char *path, int flags);
struct iovec;
struct statx;
int file_describe(int fd, struct statx *status);
ssize_t file_read_cached(int fd, const struct iovec *out, int64_t offset);

// machine.c
extern const uint8_t target_image[], target_image_end[];
void machine_populate(void);
// Fills in a file or folder that is made when it is opened. False if there is none.
bool machine_generate(struct node *node);

// tasks.c
struct task *task_new(int tid, struct task *leader, enum program program, const char *comm);
struct task *task_find(int tid);
size_t task_threads(const struct task *leader);
void task_end(struct task *task, int status);
void process_end(struct task *process, int status);
void process_load(struct task *process);
ssize_t process_copy(struct task *process, uint64_t address, void *out, const void *in,
                     size_t size);
void task_deliver(struct task *task, int signal);
void task_report(struct task *task, int status);
// Lets every task do what it would do next.
void tasks_run(void);
// Where the running process would block. That is a finding if it is the serving agent.
void task_wait(bool (*is_ready)(const void *context), const void *context);

// ring.c
// That the agent has yet to take, and so would not wait for.
bool ring_has_completions(void);
void ring_release(struct task *process);

// tracing.c
void tracee_stop(struct task *task, int event, int signal, int code);
void tracee_step(struct task *task);
long tracee_request(long request, int tid, uintptr_t address, uintptr_t data);

// programs.c
void program_run(struct task *process);
// What the script makes a task do.
void task_act(struct task *task, uint8_t choice, uint8_t detail);

// executor.c
void executor_run(struct task *process);
void executor_act(struct task *process, uint8_t detail);

// helpers.c
void agent_state_reset(void);
void helper_run(struct task *process);
void helper_wait(bool (*is_ready)(const void *context), const void *context);
void helper_release(struct task *process);

// perf.c
struct perf_event_attr;
int event_open(const struct perf_event_attr *attributes, int pid, int cpu, unsigned long flags);
void event_close(struct perf_event *event);
int event_control(struct file *file, unsigned long request, uintptr_t argument);
ssize_t event_read(const struct perf_event *event, void *out, size_t size);
void event_map(struct perf_event *event, void *memory, size_t size);
void events_unmap(const void *memory);
uint64_t event_wakes(const struct perf_event *event);
bool event_is_readable(const struct perf_event *event);
void events_sample(const struct task *task, uint8_t detail);
// `type` is a PERF_RECORD_ value. For a fork, `task` is the parent.
void events_note(const struct task *task, uint32_t type, const struct task *child);
void events_exec(const struct task *task);

// libFuzzer learns from each strcmp, which is slow, and the kernel's own teach it nothing.
__attribute__((no_sanitize("coverage"))) static inline bool is_same_path(const char *a,
                                                                         const char *b) {
  while (*a && *a == *b)
    a++, b++;
  return *a == *b;
}
