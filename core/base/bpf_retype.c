#include "base/bpf_retype.h"

#include "base/macros.h"
#include <linux/bpf.h>
#include <string.h>

static struct {
  const char *name;
  uint32_t type, attach_type;
} wanted;

void bpf_retype_programs(const char *name, uint32_t attach_type) {
  wanted.name = name;
  wanted.type = BPF_PROG_TYPE_KPROBE;
  wanted.attach_type = attach_type;
}

void bpf_retype_programs_as(const char *name, uint32_t type) {
  bpf_retype_programs(name, 0);
  wanted.type = type;
}

// The data holds each program's arguments for BPF_PROG_LOAD. The name is in the type information
// too, but not at this place after a program type and a count of instructions.
void bpf_retype_apply(uint8_t *data, size_t size) {
  if (!wanted.name)
    return;
  for (size_t offset = 0; offset + offsetof(union bpf_attr, prog_btf_fd) <= size; offset += 8) {
    uint8_t *at = data + offset;
    uint32_t *type = (void *)at;
    if ((*type == BPF_PROG_TYPE_PERF_EVENT || *type == BPF_PROG_TYPE_KPROBE ||
         *type == BPF_PROG_TYPE_RAW_TRACEPOINT) &&
        !memcmp(at + offsetof(union bpf_attr, prog_name), wanted.name, strlen(wanted.name))) {
      *type = wanted.type;
      memcpy(at + offsetof(union bpf_attr, expected_attach_type), &wanted.attach_type,
             sizeof wanted.attach_type);
    }
  }
}
