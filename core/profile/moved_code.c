#include "profile/moved_code.h"

#include "base/clock.h"
#include "process/procfs.h"
#include "profile/address_space_internal.h"
#include "profile/maps_reader.h"
#include <errno.h>

// Limit: lasting CPU use in looking for one process's moved code, in the perf source. Past it: a
// move is noticed at the next look.
#define LIMIT_MOVED_CODE_CPU_PERCENT 1U

// Limit: new processes a second whose moved code is looked for at once. Past it: only after 0.2 s
// of samples.
#define LIMIT_MOVED_CODE_NEW_PROCESSES 1U

enum {
  BURST_S = 60, // whose share may be spent at once
  BRIEF_PROCESS_MS = 200,
};

static void copies_answered(struct helper_call *call, int result, struct helper_data *answer) {
  struct address_space *space = CONTAINER_OF(call, struct address_space, copies_call);
  if (is_worth_repeating(result))
    return;
  struct cursor rest = cursor_make(answer->bytes.data, answer->bytes.size);
  struct fs_view view = {0};
  maps_reader_view(&rest, &view);
  struct proc_mapping mapping;
  for (bool is_moved; maps_reader_next(&rest, &mapping, &is_moved);) {
    const struct region *copy = is_moved ? address_space_find(space, mapping.start) : NULL;
    if (copy && copy->doubts_left)
      address_space_place(space, region_of(&view, &mapping));
  }
  for (struct region *region = space->regions; region < space->regions + space->count; region++)
    if (region->is_in_doubt) {
      region->is_in_doubt = false;
      region->doubts_left--;
    }
}

int moved_code_find_copies(struct address_space *space, const struct fs_view *view) {
  struct helper_call *call = &space->copies_call;
  int result = helper_call_is_pending(call) ? 0 : maps_reader_start(call, view, copies_answered);
  return result < 0 ? -ETIMEDOUT : helper_call_is_pending(call) ? -EINPROGRESS : 0;
}

// A copy of a file's code stands for that file.
static bool next_mapping(struct cursor *answer, struct proc_mapping *mapping) {
  bool is_copied;
  if (!maps_reader_next(answer, mapping, &is_copied))
    return false;
  struct cursor rest = *answer;
  struct proc_mapping original;
  if (maps_reader_next(&rest, &original, &is_copied) && is_copied) {
    *mapping = original;
    *answer = rest;
  }
  return true;
}

// Anonymous code is kept, as a JIT compiler's is data while it is being written.
static void note_departures(struct address_space *space, struct cursor answer, uint64_t now_ns) {
  REGION_FOR_EACH (region, space, 0, UINT64_MAX)
    region->is_confirmed = false;
  for (struct proc_mapping mapping; next_mapping(&answer, &mapping);)
    REGION_FOR_EACH (region, space, mapping.start, mapping.end)
      region->is_confirmed |= region_matches(region, &mapping);
  bool has_anonymous = false;
  REGION_FOR_EACH (region, space, 0, UINT64_MAX) {
    if (region->is_confirmed) {
      region->gone_ns = 0;
    } else if (region->is_anonymous ? !has_anonymous : !region->gone_ns) {
      departures_add(&space->watch.departures, region);
      has_anonymous |= region->is_anonymous;
      region->gone_ns = region->is_anonymous ? 0 : now_ns;
    }
  }
}

// Whether its code has left another place. If `known` has it here already, that takes a later twin,
// as other code may have come and gone in between. V8's copy of a part of its code is none.
static bool may_have_arrived(const struct departures *departures,
                             const struct proc_mapping *mapping, const struct region *known) {
  uint64_t inode = mapping_is_anonymous(mapping) ? 0 : mapping->inode;
  for (size_t i = 0; i < MIN(departures->count, ARRAY_SIZE(departures->latest)); i++) {
    const struct departure *gone = &departures->latest[i];
    if (gone->inode == inode && (!inode || gone->file_start != mapping->start - mapping->offset) &&
        (!known || (gone->serial > known->serial && gone->size == mapping->end - mapping->start)))
      return true;
  }
  return false;
}

// The answer is ahead of the records. So code that differs from what is known has been moved only
// if it has left another place, and otherwise its record is yet to be read.
static void moves_answered(struct helper_call *call, int result, struct helper_data *answer) {
  struct address_space *space = CONTAINER_OF(call, struct address_space, moves_call);
  uint64_t now_ns = clock_now_ns();
  // Where code has been moved once, it can have come and gone again.
  REGION_FOR_EACH (region, space, 0, UINT64_MAX)
    region->from_ns = region->was_moved ? now_ns : region->from_ns;
  if (result < 0)
    return;
  space->watch.paid_ns =
      MAX(space->watch.paid_ns, now_ns) + answer->cpu_ns * 100 / LIMIT_MOVED_CODE_CPU_PERCENT;
  struct cursor rest = cursor_make(answer->bytes.data, answer->bytes.size);
  struct fs_view view = {0};
  maps_reader_view(&rest, &view);
  note_departures(space, rest, now_ns);
  struct departures departures = space->watch.departures;
  for (struct proc_mapping mapping; next_mapping(&rest, &mapping);) {
    bool is_opposed = false;
    REGION_FOR_EACH (region, space, mapping.start, mapping.end) {
      is_opposed |= !region_matches(region, &mapping);
      if (region->inode && may_have_arrived(&departures, &mapping, region))
        region->from_ns = now_ns;
    }
    if (is_opposed && may_have_arrived(&departures, &mapping, NULL)) {
      struct region region = region_of(&view, &mapping);
      region.from_ns = now_ns;
      region.was_moved = !region.is_anonymous;
      address_space_place(space, region);
    }
  }
  space->watch.departures.count = 0;
}

// A look at each brief process of a build would double the agent's work.
static bool puts_off_first_look(struct code_watch *watch, uint32_t pid, uint64_t time_ns) {
  static uint64_t paid_ns;
  if (watch->new_pid == pid)
    return time_ns < watch->new_ns + BRIEF_PROCESS_MS * NS_PER_MS;
  bool is_affordable = paid_ns < time_ns + NS_PER_S;
  if (is_affordable)
    paid_ns = MAX(paid_ns, time_ns) + NS_PER_S / LIMIT_MOVED_CODE_NEW_PROCESSES;
  watch->new_pid = pid;
  watch->new_ns = is_affordable ? 0 : time_ns;
  return !is_affordable;
}

// Code that is moved onto code lowers the kernel's count of it, which can be read with no lock. A
// new mapping could make up for that.
void moved_code_watch(struct address_space **space, const struct fs_view *view, uint64_t time_ns) {
  uint32_t pid = fs_view_pid(view);
  if (!*space || (*space)->reload)
    return;
  struct code_watch *watch = &(*space)->watch;
  if (LIKELY(watch->pid == pid && time_ns <= watch->seen_ns) ||
      time_ns + BURST_S * NS_PER_S < watch->paid_ns ||
      (watch->pid != pid && puts_off_first_look(watch, pid, time_ns)))
    return;
  uint64_t now_ns = clock_now_ns(), kib = 0;
  bool is_gone = proc_status_number(view->ids[0], "VmLib", false, &kib) < 0;
  if (watch->pid == pid && (is_gone || kib == watch->kib)) {
    // Another thread may be alive.
    watch->seen_ns = is_gone ? time_ns : now_ns;
    return;
  }
  if (address_space_make_writable(space) < 0)
    return;
  watch = &(*space)->watch;
  *watch = (struct code_watch){pid, kib, now_ns, watch->paid_ns, watch->departures, pid};
  struct helper_call *call = &(*space)->moves_call;
  helper_call_cancel(call);
  if ((is_gone && proc_status_number(pid, "VmLib", false, &kib) < 0) ||
      maps_reader_start(call, view, moves_answered) < 0)
    moves_answered(call, -ESRCH, NULL);
}

bool moved_code_is_being_sought(const struct address_space *space) {
  return space && helper_call_is_pending(&space->moves_call);
}
