#include "backends/probe/uprobe.h"

#include "backends/probe/programs/control.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/maps.h"
#include "ebpf/system.h"
#include "modules/locate.h"
#include "unwind/instruction.h"
#include <errno.h>
#include <fcntl.h>
#include <linux/bpf.h>
#include <linux/perf_event.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/syscall.h>

enum {
  CALIBRATION_ROUNDS = 5,
  CALIBRATION_HITS = 20,
  LINK_RETURN_FLAG = 1,
};

// The arguments of BPF_LINK_CREATE, which older headers lack.
struct link_attributes {
  uint32_t program_fd, target_fd, attach_type, flags;
  uint64_t path, offsets, counter_offsets, cookies;
  uint32_t count, probe_flags, pid;
};

static int link_create(struct link_attributes *attributes) {
  attributes->attach_type = UPROBE_BY_LINK;
  long fd = syscall(SYS_bpf, BPF_LINK_CREATE, attributes,
                    offsetof(struct link_attributes, pid) + sizeof attributes->pid);
  return fd < 0 ? -errno : (int)fd;
}

// Links at first chose a thread and not a process. The fix also refuses a negative pid.
int uprobe_detect(struct helper_data *request UNUSED, struct helper_data *answer UNUSED) {
  const struct bpf_insn nothing[] = {{BPF_ALU64 | BPF_MOV | BPF_K}, {BPF_JMP | BPF_EXIT}};
  union bpf_attr load;
  memset(&load, 0, sizeof load);
  load.prog_type = BPF_PROG_TYPE_KPROBE;
  load.expected_attach_type = UPROBE_BY_LINK;
  load.insns = (uintptr_t)nothing;
  load.insn_cnt = ARRAY_SIZE(nothing);
  load.license = (uintptr_t) "GPL";
  AUTO_CLOSE int program_fd = (int)syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof load);
  uint64_t offset = 0;
  struct link_attributes link = {(uint32_t)program_fd, .path = (uintptr_t) "/",
                                 .offsets = (uintptr_t)&offset, .count = 1};
  if (program_fd < 0 || link_create(&link) != -EBADF)
    return UPROBE_BY_PERF_EVENT;
  link.pid = UINT32_MAX;
  return link_create(&link) == -EINVAL ? UPROBE_BY_LINK : UPROBE_BY_PERF_EVENT;
}

// Stepping takes a second trap.
static bool is_stepped(int fd, const struct probe_site *site) {
  uint8_t bytes[CODE_PEEK_BYTES] = {0};
  if (pread(fd, bytes, sizeof bytes, (off_t)site->offset) <= 0)
    return true;
  struct instruction instruction = arch_decode(cursor_make(bytes, sizeof bytes));
#ifdef __x86_64__
  return !(instruction.operation == OPERATION_PUSH && instruction.source != NO_REGISTER) &&
         (instruction.operation < OPERATION_CALL || instruction.operation > OPERATION_JUMP ||
          instruction.operation == OPERATION_CALL_INDIRECT);
#else
  return instruction.operation < OPERATION_CALL;
#endif
}

static uint64_t cookie_of(int fd, const struct probe_site *site) {
  if (site->group == PROBE_GROUPS)
    return site->cookie;
  return site->cookie | (uint64_t)site->group << PROBE_COOKIE_BITS |
         (uint64_t)is_stepped(fd, site) << PROBE_STEPPED_BIT;
}

static int attach_link(const struct uprobe_request *wanted, int program_fd, int fd,
                       const char *path) {
  uint64_t offsets[UPROBE_LINK_SITES], cookies[UPROBE_LINK_SITES];
  for (size_t i = 0; i < wanted->count; i++) {
    offsets[i] = wanted->sites[i].offset;
    cookies[i] = cookie_of(fd, &wanted->sites[i]);
  }
  return link_create(&(struct link_attributes){
      (uint32_t)program_fd, .path = (uintptr_t)path, .offsets = (uintptr_t)offsets,
      .cookies = (uintptr_t)cookies, .count = wanted->count,
      .probe_flags = wanted->sites->is_return ? LINK_RETURN_FLAG : 0, .pid = wanted->pid});
}

// The event is one thread's, but its program runs for all that share that thread's memory.
static int attach_event(const struct probe_site *site, uint32_t pid, int program_fd, int fd,
                        const char *path) {
  char type[16];
  if (file_read_text(type, sizeof type, "/sys/bus/event_source/devices/uprobe/type") < 0)
    return -EOPNOTSUPP;
  struct perf_event_attr attributes = {.type = (uint32_t)strtoul(type, NULL, 10),
                                       .size = sizeof attributes,
                                       .config = site->is_return,
                                       .config1 = (uintptr_t)path,
                                       .config2 = site->offset};
  AUTO_CLOSE int event_fd =
      (int)syscall(SYS_perf_event_open, &attributes, pid, -1, -1, PERF_FLAG_FD_CLOEXEC);
  if (event_fd < 0)
    return -errno;
  union bpf_attr link;
  memset(&link, 0, sizeof link);
  link.link_create.prog_fd = (uint32_t)program_fd;
  link.link_create.target_fd = (uint32_t)event_fd;
  link.link_create.attach_type = BPF_PERF_EVENT;
  link.link_create.perf_event.bpf_cookie = cookie_of(fd, site);
  long link_fd = syscall(SYS_bpf, BPF_LINK_CREATE, &link, sizeof link);
  return link_fd < 0 ? -errno : (int)link_fd;
}

static int attach(const struct uprobe_request *wanted, int program_fd, int fd,
                  struct helper_fds *fds) {
  char path[32];
  snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
  bool is_link = wanted->attach_type == UPROBE_BY_LINK;
  for (size_t i = 0; i < (is_link ? 1 : wanted->count); i++) {
    int result = is_link ? attach_link(wanted, program_fd, fd, path)
                         : attach_event(&wanted->sites[i], wanted->pid, program_fd, fd, path);
    if (result < 0) {
      helper_fds_close(fds);
      return result;
    }
    helper_fds_add(fds, result);
  }
  return 0;
}

int uprobe_attach(struct helper_data *request, struct helper_data *answer) {
  AUTO_CLOSE int fd = locate_reopen(request->fds.all[1]);
  return fd < 0 ? fd
                : attach((const void *)request->bytes.data, request->fds.all[0], fd, &answer->fds);
}

static void *close_one(void *fd) {
  fd_close(fd);
  return NULL;
}

// A close takes its probes out at once, and then waits. The next must not wait for that.
int uprobe_detach(struct helper_data *request, struct helper_data *answer UNUSED) {
  pthread_t threads[HELPER_MAX_FDS];
  size_t count = 0;
  for (size_t i = 0; i < request->fds.count; i++)
    if (i + 1 < request->fds.count &&
        pthread_create(&threads[count], NULL, close_one, &request->fds.all[i]) == 0)
      count++;
    else
      fd_close(&request->fds.all[i]);
  while (count)
    pthread_join(threads[--count], NULL);
  return 0;
}

// The kernel emulates the first instruction of one, and steps that of the other.
__attribute__((visibility("hidden"))) void uprobe_emulated_site(void), uprobe_stepped_site(void);
__asm__(".pushsection .text\n.balign 4\n"
#ifdef __x86_64__
        "uprobe_emulated_site: push %rbp\npop %rbp\nret\n"
        "uprobe_stepped_site: mov %rdi, %rax\nret\n"
#else
        "uprobe_emulated_site: ret\n"
        "uprobe_stepped_site: mov x0, x1\nret\n"
#endif
        ".popsection");

static void site_run(bool is_stepped_site) {
  if (is_stepped_site)
    uprobe_stepped_site();
  else
    uprobe_emulated_site();
}

static uint64_t own_offset(uintptr_t address) {
  AUTO_MAPS struct maps maps = {0};
  struct proc_mapping mapping;
  if (maps_open(&maps, (uint32_t)getpid()) == 0)
    while (maps_next(&maps, &mapping))
      if (address >= mapping.start && address < mapping.end)
        return address - mapping.start + mapping.offset;
  return 0;
}

int uprobe_calibrate(struct helper_data *request, struct helper_data *answer) {
  const uintptr_t addresses[] = {(uintptr_t)uprobe_emulated_site, (uintptr_t)uprobe_stepped_site};
  AUTO_FREE struct uprobe_request *wanted =
      calloc(1, sizeof *wanted + ARRAY_SIZE(addresses) * sizeof *wanted->sites);
  uint64_t offset = own_offset(addresses[0]);
  AUTO_CLOSE int fd = open("/proc/self/exe", O_RDONLY | O_CLOEXEC);
  if (!wanted || !offset || fd < 0)
    return -ENOENT;
  wanted->attach_type = ((const struct uprobe_request *)request->bytes.data)->attach_type;
  wanted->pid = (uint32_t)getpid();
  for (; wanted->count < ARRAY_SIZE(addresses); wanted->count++)
    wanted->sites[wanted->count] = (struct probe_site){
        offset + addresses[wanted->count] - addresses[0], PROBE_CALIBRATION_COOKIE, PROBE_GROUPS};
  // They go back with the answer, which then need not wait for their closing.
  int result = attach(wanted, request->fds.all[0], fd, &answer->fds);
  for (size_t site = 0; result == 0 && site < ARRAY_SIZE(addresses); site++) {
    uint64_t least_ns = UINT64_MAX;
    for (size_t round = 0; round < CALIBRATION_ROUNDS; round++) {
      uint64_t start_ns = clock_now_ns();
      for (size_t i = 0; i < CALIBRATION_HITS; i++)
        site_run(site);
      uint64_t hit_ns = (clock_now_ns() - start_ns) / CALIBRATION_HITS;
      least_ns = MIN(least_ns, hit_ns);
    }
    buffer_append(&answer->bytes, &least_ns, sizeof least_ns);
  }
  return result;
}
