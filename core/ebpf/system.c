#include "ebpf/system.h"

#include "process/procfs.h"
#include <errno.h>
#include <linux/bpf.h>
#include <linux/capability.h>
#include <linux/perf_event.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/utsname.h>

#define VERSION(major, minor, patch) ((major)*1000000UL + (minor)*1000UL + (patch))

static int command(enum bpf_cmd number, union bpf_attr *attributes) {
  long result = syscall(SYS_bpf, number, attributes, sizeof *attributes);
  return result < 0 ? -errno : (int)result;
}

static unsigned long version_parse(const char *text) {
  unsigned long parts[3] = {0};
  char *end = NULL;
  for (size_t i = 0; i < ARRAY_SIZE(parts) && (!end || *end == '.'); i++)
    parts[i] = strtoul(end ? end + 1 : text, &end, 10);
  return VERSION(parts[0], parts[1], parts[2]);
}

// No test for the deadlock is safe, so this goes by the number. Debian keeps that in the version.
int bpf_system_check_version(const char *release, const char *version, struct error *error) {
  const char *debian = strstr(version, "Debian ");
  unsigned long number = MAX(version_parse(release), debian ? version_parse(debian + 7) : 0);
  if (number < VERSION(6, 1, 0))
    return ERROR(error, -EOPNOTSUPP, "it needs Linux 6.1 or later");
  if (number < VERSION(6, 1, 36) || (number >= VERSION(6, 2, 0) && number < VERSION(6, 5, 0)))
    return ERROR(error, -EOPNOTSUPP,
                 "this kernel can deadlock when BPF reads a process's memory; update to 6.1.36, or "
                 "to 6.5 or later");
  return 0;
}

int bpf_system_check(struct error *error) {
  if (!proc_has_capability(CAP_SYS_ADMIN) &&
      !(proc_has_capability(CAP_BPF) && proc_has_capability(CAP_PERFMON)))
    return ERROR(error, -EPERM, "it needs root, or CAP_BPF and CAP_PERFMON");
  struct utsname system = {0};
  uname(&system);
  int result = bpf_system_check_version(system.release, system.version, error);
  if (result < 0)
    return result;
  if (access("/sys/kernel/btf/vmlinux", F_OK) < 0)
    return ERROR(error, -EOPNOTSUPP, "it needs a kernel with BTF, in /sys/kernel/btf/vmlinux");
  union bpf_attr queue;
  memset(&queue, 0, sizeof queue);
  queue.map_type = BPF_MAP_TYPE_QUEUE; // which only the privileged may make
  queue.value_size = queue.max_entries = 1;
  AUTO_CLOSE int fd = command(BPF_MAP_CREATE, &queue);
  return fd >= 0 ? 0
                 : ERROR(error, fd, "the kernel refuses bpf(), as in most containers: %s",
                         strerror(-fd));
}

static int element_command(enum bpf_cmd number, int map_fd, uint32_t key, const void *value,
                           uint64_t flags) {
  union bpf_attr attributes;
  memset(&attributes, 0, sizeof attributes);
  attributes.map_fd = (uint32_t)map_fd;
  attributes.key = (uintptr_t)&key;
  attributes.value = (uintptr_t)value;
  attributes.flags = flags;
  return command(number, &attributes);
}

int bpf_system_update(int map_fd, uint32_t key, const void *value, uint64_t flags) {
  return element_command(BPF_MAP_UPDATE_ELEM, map_fd, key, value, flags);
}

void bpf_system_delete(int map_fd, uint32_t key) {
  element_command(BPF_MAP_DELETE_ELEM, map_fd, key, NULL, 0);
}

int bpf_system_read_batch(int map_fd, uint64_t *position, void *keys, void *values,
                          uint32_t *count) {
  union bpf_attr attributes;
  memset(&attributes, 0, sizeof attributes);
  attributes.batch.map_fd = (uint32_t)map_fd;
  attributes.batch.in_batch = attributes.batch.out_batch = (uintptr_t)position;
  attributes.batch.keys = (uintptr_t)keys;
  attributes.batch.values = (uintptr_t)values;
  attributes.batch.count = *count;
  int result = command(BPF_MAP_LOOKUP_BATCH, &attributes);
  *count = result == 0 || result == -ENOENT ? attributes.batch.count : 0;
  return result;
}

int bpf_system_attach_raw(const char *tracepoint, int program_fd) {
  union bpf_attr attributes;
  memset(&attributes, 0, sizeof attributes);
  attributes.raw_tracepoint.name = (uintptr_t)tracepoint;
  attributes.raw_tracepoint.prog_fd = (uint32_t)program_fd;
  return command(BPF_RAW_TRACEPOINT_OPEN, &attributes);
}

bool bpf_system_has_tracepoint(const char *name) {
  static const struct bpf_insn nothing[] = {{BPF_ALU64 | BPF_MOV}, {BPF_JMP | BPF_EXIT}};
  union bpf_attr attributes;
  memset(&attributes, 0, sizeof attributes);
  attributes.prog_type = BPF_PROG_TYPE_RAW_TRACEPOINT;
  attributes.insn_cnt = ARRAY_SIZE(nothing);
  attributes.insns = (uintptr_t)nothing;
  attributes.license = (uintptr_t) "GPL";
  AUTO_CLOSE int program_fd = command(BPF_PROG_LOAD, &attributes);
  AUTO_CLOSE int fd = bpf_system_attach_raw(name, program_fd);
  return fd >= 0;
}

static struct bpf_prog_info program_info(int program_fd) {
  struct bpf_prog_info info = {0};
  union bpf_attr attributes;
  memset(&attributes, 0, sizeof attributes);
  attributes.info.bpf_fd = (uint32_t)program_fd;
  attributes.info.info_len = sizeof info;
  attributes.info.info = (uintptr_t)&info;
  command(BPF_OBJ_GET_INFO_BY_FD, &attributes);
  return info;
}

uint64_t bpf_system_skipped_runs(int program_fd) {
  return program_info(program_fd).recursion_misses;
}

uint32_t bpf_system_program_type(int program_fd) {
  return program_info(program_fd).type;
}

void *bpf_system_map(int map_fd, size_t offset, size_t size, bool is_writable) {
  void *memory = mmap(NULL, size, PROT_READ | (is_writable ? PROT_WRITE : 0), MAP_SHARED, map_fd,
                      (off_t)offset);
  return memory == MAP_FAILED ? NULL : memory;
}

void bpf_system_unmap(const void *memory, size_t size) {
  if (memory)
    munmap((void *)memory, size);
}

int bpf_system_attach(int event_fd, int program_fd) {
  return ioctl(event_fd, PERF_EVENT_IOC_SET_BPF, program_fd) < 0 ? -errno : 0;
}
