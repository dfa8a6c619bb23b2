// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Joins the arguments of an allocator's call to its result, and sends each with its stack.
#include "backends/probe/heap/notes.h"
#include "backends/probe/programs/probe.h"

// Words of the saved registers.
#ifdef __TARGET_ARCH_x86_64
#define ARGUMENTS(registers)                                                                       \
  { (registers)[14], (registers)[13], (registers)[12], (registers)[11] }
#define RESULT(registers) (registers)[10]
#define POPPED_BYTES 8
#else
#define ARGUMENTS(registers)                                                                       \
  { (registers)[0], (registers)[1], (registers)[2], (registers)[3] }
#define RESULT(registers) (registers)[0]
#define POPPED_BYTES 0
#endif

enum {
  PROT_WRITE = 0x2,
  MAP_ANONYMOUS = 0x20,
  MREMAP_DONTUNMAP = 0x4,
  GLIBC_IS_MMAPPED = 0x2, // in the word before a block
  PAGE_BYTES = 4096,      // or a multiple
  LONGEST_CALL_NS = 1000000000,
};

// A call that has yet to return.
struct call {
  uint64_t sp, epoch, entered_ns;
  uint64_t size, old_address;
  union {
    uint64_t result_address; // of posix_memalign
    uint64_t old_size;       // of mremap
    uint64_t is_counted;     // of mmap
  };
  uint32_t cost_ns;
  uint16_t signature, end;
};

// By thread and group.
struct {
  __uint(type, BPF_MAP_TYPE_HASH);
  __uint(map_flags, BPF_F_NO_PREALLOC);
  __uint(max_entries, LIMIT_HEAP_CALLING_THREADS);
  __uint(key_size, sizeof(uint64_t));
  __uint(value_size, sizeof(struct call));
} calls SEC(".maps");

// One value: on average, a block is sampled in so many bytes.
struct {
  __uint(type, BPF_MAP_TYPE_ARRAY);
  __uint(max_entries, 1);
  __uint(key_size, sizeof(uint32_t));
  __uint(value_size, sizeof(uint64_t));
} interval SEC(".maps");

INLINE uint64_t key_of(enum heap_group group) {
  return (uint64_t)(uint32_t)bpf_get_current_pid_tgid() << 1 | group;
}

INLINE uint32_t cost_of(void *context) {
  return (uint32_t)probe_control.hit_ns[bpf_get_attach_cookie(context) >> PROBE_STEPPED_BIT];
}

// Allocators call one another, and the outermost call is the one that counts. A call that may throw
// can end without returning, so it hides nothing: what it calls takes its place.
INLINE bool is_inside(enum heap_group group, uint64_t sp) {
  uint64_t key = key_of(group);
  const struct call *outer = bpf_map_lookup_elem(&calls, &key);
  return outer && outer->signature != HEAP_NEW && sp < outer->sp &&
         outer->epoch == probe_control.groups[group].epoch &&
         bpf_ktime_get_ns() - outer->entered_ns < LONGEST_CALL_NS;
}

// A whole multiple of 1 / chance keeps the weights exact.
INLINE uint32_t sample(uint64_t size) {
  uint32_t zero = 0;
  const uint64_t *bytes = bpf_map_lookup_elem(&interval, &zero);
  uint64_t multiple = bytes ? MIN(*bytes / MAX(size, 1), 1 << 24) : 0;
  return multiple <= 1 ? 1 : bpf_get_prandom_u32() % multiple ? 0 : (uint32_t)multiple;
}

INLINE void send(void *context, uint64_t size, const struct heap_note *heap) {
  struct probe_note note = {size, .flags = heap->multiple ? PROBE_WITH_STACK : 0};
  __builtin_memcpy(note.words, heap, sizeof note.words);
  probe_emit(context, &note);
}

INLINE void enter(uint64_t *registers, enum heap_group group, union heap_cookie cookie,
                  const uint64_t *arguments) {
  struct call call = {
      registers[REGISTER_SP],        probe_control.groups[group].epoch, bpf_ktime_get_ns(),
      .cost_ns = cost_of(registers), .signature = cookie.signature,     .end = cookie.end};
  // Until all probes are in place, and once any may be gone, its return might be missed.
  if (call.epoch % 2 == 0 || is_inside(group, call.sp))
    return;
  switch (cookie.signature) {
  case HEAP_MALLOC:
  case HEAP_NEW:
    call.size = arguments[0];
    break;
  case HEAP_MEMALIGN:
    call.size = arguments[1];
    break;
  case HEAP_CALLOC:
    call.size = arguments[0] * arguments[1];
    break;
  case HEAP_ARENA_CALLOC:
    call.size = arguments[1] * arguments[2];
    break;
  case HEAP_POSIX_MEMALIGN:
    call.result_address = arguments[0];
    call.size = arguments[2];
    break;
  case HEAP_REALLOC:
    call.old_address = arguments[0];
    call.size = arguments[1];
    break;
  case HEAP_ARENA_REALLOC:
    call.old_address = arguments[1];
    call.size = arguments[2];
    break;
  case HEAP_REALLOCARRAY:
    call.old_address = arguments[0];
    call.size = arguments[1] * arguments[2];
    break;
  case HEAP_MMAP:
    call.size = arguments[1];
    call.is_counted = arguments[3] & MAP_ANONYMOUS && arguments[2] & PROT_WRITE;
    break;
  default:
    call.old_address = arguments[0];
    call.old_size = arguments[3] & MREMAP_DONTUNMAP ? 0 : arguments[1];
    call.size = arguments[2];
  }
  uint64_t key = key_of(group);
  if (bpf_map_update_elem(&calls, &key, &call, BPF_ANY) != 0)
    __sync_fetch_and_add(&probe_control.lost_notes, 1);
}

// Inside a probed malloc, a mapping is either the allocator's own or the block that it returns.
INLINE bool describe_mapping(struct call *call, struct heap_note *note) {
  if (note->address > -(uint64_t)PAGE_BYTES)
    return false;
  bool is_counted = !is_inside(HEAP_GROUP_MALLOC, call->sp);
  if (call->signature == HEAP_MMAP) {
    note->event = is_counted && call->is_counted ? HEAP_MAPPED : HEAP_UNMAPPED;
  } else if (is_counted) {
    note->event = HEAP_REMAPPED;
    note->old_size = call->old_size;
  } else {
    note->event = HEAP_UNMAPPED;
    note->address = call->old_address;
    call->size = call->old_size;
  }
  return true;
}

INLINE bool describe_block(const struct call *call, struct heap_note *note) {
  if (call->signature == HEAP_POSIX_MEMALIGN &&
      ((uint32_t)note->address ||
       bpf_probe_read_user(&note->address, sizeof note->address, (void *)call->result_address)))
    return false;
  if (!note->address) {
    note->event = HEAP_FREED;
    note->address = call->old_address;
    return call->old_address && !call->size;
  }
  uint64_t header = 0;
  if (note->allocator == HEAP_GLIBC)
    bpf_probe_read_user(&header, sizeof header, (void *)(note->address - sizeof header));
  note->event = header & GLIBC_IS_MMAPPED ? HEAP_ALLOCATED_MAPPING : HEAP_ALLOCATED;
  return true;
}

INLINE bool leave(uint64_t *registers, enum heap_group group, uint64_t *size,
                  struct heap_note *note) {
  uint64_t key = key_of(group);
  const struct call *found = bpf_map_lookup_elem(&calls, &key);
  // A function with a return probe can share its last instructions with one that has none.
  if (!found || found->end != note->place)
    return false;
  struct call call = *found;
  if (registers[REGISTER_SP] != call.sp + (note->place == HEAP_AFTER_RETURN ? POPPED_BYTES : 0))
    return false;
  bpf_map_delete_elem(&calls, &key);
  // One from an earlier window is not this call's.
  if (probe_control.groups[group].epoch - call.epoch > 1)
    return false;
  note->address = RESULT(registers);
  note->old_address = call.old_address;
  note->entered_ns = call.entered_ns;
  note->cost_ns = (uint16_t)MIN(call.cost_ns + cost_of(registers), UINT16_MAX);
  if (!(group == HEAP_GROUP_MMAP ? describe_mapping(&call, note) : describe_block(&call, note)))
    return false;
  *size = call.size;
  if (note->event != HEAP_FREED && note->event != HEAP_UNMAPPED)
    note->multiple = sample(call.size);
  return true;
}

SEC("uprobe")
int sonde_probe(uint64_t *registers) {
  union heap_cookie cookie = {probe_hit(registers)};
  enum heap_group group = cookie.signature >= HEAP_MMAP ? HEAP_GROUP_MMAP : HEAP_GROUP_MALLOC;
  struct heap_note note = {.allocator = cookie.allocator, .place = cookie.place};
  uint64_t arguments[] = ARGUMENTS(registers), size = 0;
  if (cookie.place != HEAP_AT_ENTRY) {
    if (!leave(registers, group, &size, &note))
      return 0;
  } else if (cookie.signature == HEAP_FREE || cookie.signature == HEAP_MUNMAP) {
    // Sent before the call, since after it another thread may have the address.
    note.event = cookie.signature == HEAP_FREE ? HEAP_FREED : HEAP_UNMAPPED;
    note.address = arguments[0];
    note.entered_ns = UINT64_MAX;
    note.cost_ns = (uint16_t)MIN(cost_of(registers), UINT16_MAX);
    size = cookie.signature == HEAP_FREE ? 0 : arguments[1];
  } else {
    enter(registers, group, cookie, arguments);
    return 0;
  }
  send(registers, size, &note);
  return 0;
}
