// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Times calls. A return is matched to its entry by the place of the call's frame, and not by
// thread, so recursion, coroutines and frames that an exception skips need no care.
#include "backends/probe/latency/shared.h"
#include "backends/probe/programs/probe.h"

enum {
  BPF_MAP_TYPE_LRU_HASH = 9,
  BPF_F_MMAPABLE = 1 << 10,
  GOROUTINE_STACK_TOP = 8,
  MAX_ATTEMPTS = 4,
#ifdef __TARGET_ARCH_x86_64
  PUSHED_BYTES = 8, // by a call
#else
  PUSHED_BYTES = 0,
  REGISTER_LINK = 30,
#endif
};

#define ADDRESS_MASK ((1ULL << 48) - 1) // leaves out pointer authentication

const volatile struct latency_settings settings;

struct call_key {
  uint64_t goroutine;
  uint64_t place; // the stack pointer at its entry, or in Go the depth
  uint32_t process, number;
};

struct open_call {
  uint64_t start_ns, epoch, entry_pc, return_address;
};

// A call that never returns stays until its place is used again, or its room is needed.
struct {
  __uint(type, BPF_MAP_TYPE_LRU_HASH);
  __uint(max_entries, LIMIT_LATENCY_OPEN_CALLS);
  __uint(key_size, sizeof(struct call_key));
  __uint(value_size, sizeof(struct open_call));
} calls SEC(".maps");

// The return addresses that the agent has been told of, with one as each key's place.
struct {
  __uint(type, BPF_MAP_TYPE_HASH);
  __uint(map_flags, BPF_F_NO_PREALLOC);
  __uint(max_entries, LIMIT_LATENCY_OPEN_CALLS);
  __uint(key_size, sizeof(struct call_key));
  __uint(value_size, sizeof(uint32_t));
} callers SEC(".maps");

struct {
  __uint(type, BPF_MAP_TYPE_ARRAY);
  __uint(map_flags, BPF_F_MMAPABLE);
  __uint(max_entries, 1);
  __uint(key_size, sizeof(uint32_t));
  __uint(value_size, sizeof(struct latency_counts));
} counts SEC(".maps");

struct hit {
  uint64_t site, pc, sp, return_address;
  struct call_key key;
  struct latency_counts *counts;
  struct probe_group_control *group;
};

INLINE void hit_locate(struct hit *hit, const uint64_t *registers) {
  hit->pc = registers[REGISTER_PC] - (uint8_t)(hit->site >> SITE_SKIPPED_SHIFT);
  hit->sp = registers[REGISTER_SP] + (uint16_t)(hit->site >> SITE_FRAME_SHIFT);
  if (hit->site & SITE_IN_CALLER) {
    hit->sp -= PUSHED_BYTES;
  }
#ifdef __TARGET_ARCH_x86_64
  hit->return_address = user_word(hit->sp);
#else
  hit->return_address = registers[REGISTER_LINK] & ADDRESS_MASK;
#endif
  // A caller also gets there from a `catch`, whose own calls have replaced the return address.
  if (hit->site & SITE_IN_CALLER)
    hit->return_address = hit->site & SITE_IS_GO || hit->return_address == hit->pc ? hit->pc : 0;
  hit->key =
      (struct call_key){0, hit->sp, bpf_get_current_pid_tgid() >> 32, hit->site & SITE_NUMBER_MASK};
  if (hit->site & SITE_IS_GO) {
    hit->key.goroutine = registers[REGISTER_GOROUTINE];
    hit->key.place = user_word(hit->key.goroutine + GOROUTINE_STACK_TOP) - hit->sp;
  }
}

// Returns whether the agent must be told of the caller.
INLINE bool call_begin(const struct hit *hit) {
  struct open_call call = {0, hit->group->epoch, hit->pc, hit->return_address};
  struct open_call *known = bpf_map_lookup_elem(&calls, &hit->key);
  bool is_open = known && known->epoch == call.epoch;
  // A part that meets its own entry was left by an exception or a jump, and this call is new.
  if (is_open && known->return_address == call.return_address &&
      (hit->site & SITE_MAY_LOOP || (hit->site & SITE_IS_PART && known->entry_pc != hit->pc)))
    return false;
  if (is_open)
    __sync_fetch_and_add(&hit->group->open_count, -1);
  if (!(call.epoch & 1) || hit->group->is_closing) {
    if (known)
      bpf_map_delete_elem(&calls, &hit->key);
    return false;
  }
  __sync_fetch_and_add(&hit->counts->begun, 1);
  __sync_fetch_and_add(&hit->group->open_count, 1);
  struct call_key caller = {0, hit->return_address, hit->key.process, hit->key.number};
  bool is_new = (hit->site & SITE_LEARNS_CALLERS || hit->counts->learns_callers) &&
                !bpf_map_lookup_elem(&callers, &caller) &&
                bpf_map_update_elem(&callers, &caller, &caller.number, BPF_NOEXIST) == 0;
  call.start_ns = bpf_ktime_get_ns();
  bpf_map_update_elem(&calls, &hit->key, &call, BPF_ANY);
  return is_new;
}

// Sets the note's weight if the call was timed.
INLINE void call_end(const struct hit *hit, uint64_t now_ns, struct probe_note *note) {
  const struct open_call *known = bpf_map_lookup_elem(&calls, &hit->key);
  // Several callers can share the instruction that has their probes.
  if (!known || (hit->site & SITE_IN_CALLER && known->return_address != hit->return_address))
    return;
  struct open_call call = *known;
  bpf_map_delete_elem(&calls, &hit->key);
  if (call.epoch != hit->group->epoch)
    return;
  __sync_fetch_and_add(&hit->group->open_count, -1);
  if (call.return_address != hit->return_address)
    return;
  uint64_t ns = now_ns > call.start_ns ? now_ns - call.start_ns : 1, bucket = latency_bucket(ns);
  PIN(bucket);
  if (bucket < LATENCY_BUCKETS)
    __sync_fetch_and_add(&hit->counts->buckets[bucket], 1);
  __sync_fetch_and_add(&hit->counts->total_ns, ns);
  uint64_t max_ns = hit->counts->max_ns;
  for (int i = 0; i < MAX_ATTEMPTS && ns > max_ns; i++)
    max_ns = __sync_val_compare_and_swap(&hit->counts->max_ns, max_ns, ns);
  note->weight = ns;
  note->words[NOTE_ENTRY_PC] = call.entry_pc;
}

SEC("uprobe")
int sonde_probe(uint64_t *registers) {
  uint64_t now_ns =
      bpf_get_attach_cookie(registers) & (SITE_RETURN | SITE_IN_CALLER) ? bpf_ktime_get_ns() : 0;
  struct hit hit = {probe_hit(registers)};
  hit_locate(&hit, registers);
  uint64_t group = latency_group(hit.key.number);
  PIN(group);
  hit.group = &probe_control.groups[group % PROBE_GROUPS];
  if (!(hit.counts = bpf_map_lookup_elem(&counts, &hit.key.number)))
    return 0;
  struct probe_note note = {
      0,
      {hit.key.number, hit.site & SITE_LEARNS_CALLERS, hit.sp, hit.return_address},
      PROBE_IS_URGENT};
  bool is_due = hit.site & SITE_ENTRY && call_begin(&hit);
  if (now_ns) {
    call_end(&hit, now_ns, &note);
    is_due = settings.slower_than_ns && note.weight >= settings.slower_than_ns;
    note.flags = PROBE_WITH_STACK;
  }
  if (is_due)
    probe_emit(registers, &note);
  return 0;
}
