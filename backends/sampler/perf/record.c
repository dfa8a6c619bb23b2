#include "backends/sampler/perf/record.h"

#include <sys/mman.h>
#include <sys/sysmacros.h>

// Each part is a marker and then addresses. A guest's parts are passed over.
static void parse_chains(struct cursor *bytes, struct raw_sample *raw) {
  uint64_t depth = cursor_u64(bytes);
  struct cursor words = cursor_slice(bytes, MIN(depth, UINT16_MAX) * 8);
  size_t *part_depth = NULL;
  while (cursor_left(&words)) {
    uint64_t word = cursor_u64(&words);
    if (word == (uint64_t)PERF_CONTEXT_KERNEL && !raw->kernel_depth) {
      raw->kernel_chain = words.at;
      part_depth = &raw->kernel_depth;
    } else if (word == (uint64_t)PERF_CONTEXT_USER && !raw->user.chain_depth) {
      raw->user.chain = words.at;
      part_depth = &raw->user.chain_depth;
    } else if (word >= (uint64_t)PERF_CONTEXT_MAX) {
      part_depth = NULL;
    } else if (part_depth) {
      ++*part_depth;
    }
  }
}

static void parse_sample(struct cursor *bytes, uint64_t fixed_period, struct perf_record *record) {
  struct raw_sample *raw = &record->sample.raw;
  *raw = (struct raw_sample){0};
  cursor_u64(bytes); // the time, which the rings have read
  record->sample.event_id = cursor_u64(bytes);
  record->sample.is_inherited = cursor_u64(bytes) != record->sample.event_id;
  record->sample.period = fixed_period ? fixed_period : cursor_u64(bytes);
  parse_chains(bytes, raw);

  uint64_t abi = cursor_u64(bytes);
  record->sample.copy_size = 0;
  if (abi == PERF_SAMPLE_REGS_ABI_NONE)
    return;
  const uint8_t *values =
      cursor_take(bytes, 8 * (uint64_t)__builtin_popcountll(arch_perf_register_mask));
  uint64_t reserved = record->sample.copy_size = cursor_u64(bytes);
  raw->user.stack = cursor_take(bytes, reserved);
  uint64_t copied = reserved ? cursor_u64(bytes) : 0;
  if (bytes->failed || copied > reserved) {
    cursor_fail(bytes);
    return;
  }
  arch_registers_from_perf(&raw->user.registers, values);
  raw->user_state = abi == PERF_SAMPLE_REGS_ABI_64 ? USER_STATE_NATIVE : USER_STATE_32_BIT;
  raw->user.stack_size = (size_t)copied;
  raw->stack_is_full = copied && copied == reserved;
}

static void parse_mapping(struct cursor *bytes, struct proc_mapping *mapping) {
  mapping->start = cursor_u64(bytes);
  mapping->end = mapping->start + cursor_u64(bytes);
  mapping->offset = cursor_u64(bytes);
  uint32_t major = cursor_u32(bytes);
  mapping->device = makedev(major, cursor_u32(bytes));
  mapping->inode = cursor_u64(bytes);
  mapping->generation = cursor_u64(bytes);
  mapping->executable = cursor_u32(bytes) & PROT_EXEC;
  cursor_u32(bytes); // the flags given to mmap
  mapping->path = cursor_string(bytes);
  if (mapping->end <= mapping->start)
    cursor_fail(bytes);
}

bool perf_record_parse(struct cursor bytes, uint64_t fixed_period, struct perf_record *record) {
  record->type = cursor_u32(&bytes);
  uint16_t flags = cursor_u16(&bytes);
  cursor_u16(&bytes); // the size
  record->pid = cursor_u32(&bytes);
  record->tid = cursor_u32(&bytes);
  switch (record->type) {
  case PERF_RECORD_SAMPLE:
    parse_sample(&bytes, fixed_period, record);
    break;
  case PERF_RECORD_MMAP2:
    parse_mapping(&bytes, &record->mapping);
    break;
  case PERF_RECORD_COMM:
    record->comm.name = cursor_string(&bytes);
    record->comm.is_exec = flags & PERF_RECORD_MISC_COMM_EXEC;
    break;
  case PERF_RECORD_FORK:
  case PERF_RECORD_EXIT:
    // Here the order is pid, parent's pid, tid, parent's tid.
    record->parent.pid = record->tid;
    record->tid = cursor_u32(&bytes);
    record->parent.tid = cursor_u32(&bytes);
    break;
  case PERF_RECORD_SWITCH_CPU_WIDE:
    // The first ids were those of the other thread in the switch.
    record->pid = cursor_u32(&bytes);
    record->tid = cursor_u32(&bytes);
    __attribute__((fallthrough));
  case PERF_RECORD_SWITCH:
    record->context_switch.is_out = flags & PERF_RECORD_MISC_SWITCH_OUT;
    record->context_switch.is_preempted = flags & PERF_RECORD_MISC_SWITCH_OUT_PREEMPT;
    break;
  case PERF_RECORD_LOST:
    // The first word was an event's id.
    record->lost = cursor_u64(&bytes);
    break;
  default:
    break;
  }
  return !bytes.failed;
}
