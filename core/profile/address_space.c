#include "profile/address_space.h"

#include "base/array.h"
#include "loop/loop.h"
#include "profile/maps_reader.h"
#include <errno.h>

// Limit: executable mappings of a process. Past it: counted as `mappings_dropped`.
#define LIMIT_PROCESS_MAPPINGS (16 * KIB)

enum {
  // A JIT compiler that has taken a library's place changes its pages' protection all the time.
  DOUBTS_PER_REGION = 3
};

// One reading of /proc, which all the spaces that descend from it share.
struct reload {
  unsigned references;
  struct fs_view view;
  struct helper_call call;
  enum {
    RELOAD_ASKING,
    RELOAD_BUILDING,
    RELOAD_DONE,
    RELOAD_FAILED,
  } state;
  struct buffer answer;
  struct cursor rest;
  struct sonde_job *job;
  struct address_space *space;  // until it is answered, what was known before
  struct address_space *before; // that, afterwards, so that its files stay open for the new one
  uint64_t fingerprint, dropped;
};

struct address_space {
  unsigned references;
  struct region *regions; // sorted, and disjoint
  size_t count, capacity;
  struct reload *reload; // what lies beneath the regions, until the space is settled
  uint64_t fingerprint;
  uint32_t unread_pid;
  struct helper_call moved_call;
};

struct address_space *address_space_ref(struct address_space *space) {
  if (space)
    space->references++;
  return space;
}

static void reload_unref(struct reload *reload) {
  if (!reload || --reload->references)
    return;
  helper_call_cancel(&reload->call);
  job_free(reload->job);
  buffer_free(&reload->answer);
  address_space_unref(reload->space);
  address_space_unref(reload->before);
  free(reload);
}

static void regions_free(struct region *regions, size_t count) {
  for (size_t i = 0; i < count; i++)
    module_unref(regions[i].module);
  free(regions);
}

void address_space_unref(struct address_space *space) {
  if (!space || --space->references)
    return;
  helper_call_cancel(&space->moved_call);
  reload_unref(space->reload);
  regions_free(space->regions, space->count);
  free(space);
}

// The first region that ends after `address`.
static size_t first_after(const struct address_space *space, uint64_t address) {
  size_t low = 0, high = space->count;
  while (low < high) {
    size_t middle = low + (high - low) / 2;
    if (space->regions[middle].unwind.end <= address)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

struct region *address_space_next(struct address_space *space, uint64_t address) {
  size_t index = space ? first_after(space, address) : 0;
  return space && index < space->count ? &space->regions[index] : NULL;
}

struct region *address_space_find(struct address_space *space, uint64_t address) {
  if (!space)
    return NULL;
  size_t index = first_after(space, address);
  return index < space->count && space->regions[index].unwind.start <= address
             ? &space->regions[index]
             : NULL;
}

const struct region *address_space_find_module(const struct address_space *space,
                                               const struct module *module) {
  for (size_t i = 0; space && i < space->count; i++)
    if (space->regions[i].module == module && space->regions[i].is_prepared)
      return &space->regions[i];
  return NULL;
}

// Makes the space this process's alone.
static int make_writable(struct address_space **space) {
  struct address_space *old = *space;
  if (old && old->references == 1)
    return 0;
  size_t count = old ? old->count : 0;
  struct address_space *copy = calloc(1, sizeof *copy);
  if (!copy || ARRAY_RESERVE(copy->regions, copy->capacity, count + 2) < 0) {
    free(copy);
    return -ENOMEM;
  }
  copy->references = 1;
  for (; copy->count < count; copy->count++) {
    copy->regions[copy->count] = old->regions[copy->count];
    module_ref(copy->regions[copy->count].module);
  }
  if (old) {
    copy->fingerprint = old->fingerprint;
    copy->unread_pid = old->unread_pid;
    if ((copy->reload = old->reload))
      copy->reload->references++;
  }
  address_space_unref(old);
  *space = copy;
  return 0;
}

static void insert_at(struct address_space *space, size_t index, struct region region) {
  memmove(&space->regions[index + 1], &space->regions[index],
          (space->count++ - index) * sizeof region);
  space->regions[index] = region;
}

static void region_cut_start(struct region *region, uint64_t start) {
  region->offset += start - region->unwind.start;
  region->unwind.start = start;
}

// Returns the index at which the range now belongs.
static size_t unmap(struct address_space *space, uint64_t start, uint64_t end) {
  size_t first = first_after(space, start);
  if (first < space->count && space->regions[first].unwind.start < start) {
    struct region rest = space->regions[first];
    space->regions[first++].unwind.end = start;
    if (rest.unwind.end > end && space->count < LIMIT_PROCESS_MAPPINGS) {
      region_cut_start(&rest, end);
      module_ref(rest.module);
      insert_at(space, first, rest);
    }
  }
  size_t last = first;
  for (; last < space->count && space->regions[last].unwind.end <= end; last++)
    module_unref(space->regions[last].module);
  if (last < space->count && space->regions[last].unwind.start < end)
    region_cut_start(&space->regions[last], end);
  memmove(&space->regions[first], &space->regions[last],
          (space->count - last) * sizeof *space->regions);
  space->count -= last - first;
  return first;
}

static bool covers_other_file(const struct address_space *space, const struct region *region) {
  for (size_t i = first_after(space, region->unwind.start);
       i < space->count && space->regions[i].unwind.start < region->unwind.end; i++)
    if (space->regions[i].module && space->regions[i].module != region->module)
      return true;
  return false;
}

// Takes the region's reference, which is NULL for a file that could not be kept.
static int place(struct address_space *space, struct region region) {
  if (ARRAY_RESERVE(space->regions, space->capacity, space->count + 2) < 0) {
    module_unref(region.module);
    regions_free(space->regions, space->count);
    space->regions = NULL;
    space->count = space->capacity = 0;
    return -ENOMEM;
  }
  region.is_in_doubt = region.doubts_left && covers_other_file(space, &region);
  // Beneath a space that is not settled there may be more.
  if (!region.is_in_doubt && !space->reload)
    region.doubts_left = 0;
  size_t index = unmap(space, region.unwind.start, region.unwind.end);
  if (space->count >= LIMIT_PROCESS_MAPPINGS || (!region.is_anonymous && !region.module)) {
    module_unref(region.module);
    return -ENOSPC;
  }
  insert_at(space, index, region);
  return 0;
}

static struct region region_of(const struct fs_view *view, const struct proc_mapping *mapping) {
  struct region region = {.unwind = {.start = mapping->start, .end = mapping->end},
                          .offset = mapping->offset,
                          .is_anonymous = mapping_is_anonymous(mapping)};
  if (!region.is_anonymous)
    region.module = module_for_mapping(view, mapping);
  return region;
}

int address_space_map(struct address_space **space, const struct fs_view *view,
                      const struct proc_mapping *mapping) {
  // Only the protection has changed, which is also the last step in moving code.
  struct region *around = address_space_find(*space, mapping->start);
  if (around && around->is_anonymous && around->unwind.end >= mapping->end &&
      mapping_is_anonymous(mapping)) {
    around->is_in_doubt = around->doubts_left && !(*space)->reload;
    return 0;
  }
  if (make_writable(space) < 0) {
    address_space_unref(*space);
    *space = NULL;
    return -ENOMEM;
  }
  // Before the unmapping, which may drop the last reference to a file that has no name any more.
  struct region region = region_of(view, mapping);
  region.doubts_left = mapping_may_hold_moved_code(mapping) ? DOUBTS_PER_REGION : 0;
  return place(*space, region);
}

// Its files are opened at once, while they are sure to be there.
static void reload_build(void *context) {
  struct reload *reload = context;
  struct proc_mapping mapping;
  for (bool is_moved; maps_reader_next(&reload->rest, &mapping, &is_moved);) {
    reload->fingerprint += is_moved ? 0 : proc_mapping_fingerprint(&mapping);
    reload->dropped += make_writable(&reload->space) < 0 ||
                       place(reload->space, region_of(&reload->view, &mapping)) < 0;
    if (loop_should_yield()) {
      job_at(reload->job, 0);
      return;
    }
  }
  reload->state = RELOAD_DONE;
  job_stop(reload->job);
  buffer_free(&reload->answer);
}

static bool is_worth_repeating(int result) {
  return result == -ETIMEDOUT || result == -ENOBUFS;
}

static void reload_answered(struct helper_call *call, int result, struct helper_data *answer) {
  struct reload *reload = CONTAINER_OF(call, struct reload, call);
  if (result < 0) {
    reload->state = is_worth_repeating(result) ? RELOAD_ASKING : RELOAD_FAILED;
    return;
  }
  reload->state = RELOAD_BUILDING;
  reload->answer = answer->bytes;
  answer->bytes = (struct buffer){0};
  reload->rest = cursor_make(reload->answer.data, reload->answer.size);
  maps_reader_view(&reload->rest, &reload->view);
  reload->before = reload->space;
  reload->space = NULL;
  reload_build(reload);
}

static void reload_ask(struct reload *reload) {
  int result = maps_reader_start(&reload->call, &reload->view, reload_answered);
  if (result < 0 && !is_worth_repeating(result))
    reload->state = RELOAD_FAILED;
}

void address_space_reload(struct address_space **space, const struct fs_view *view) {
  struct address_space *old = *space, *fresh = calloc(1, sizeof *fresh);
  struct reload *reload = calloc(1, sizeof *reload);
  struct sonde_job *job = reload && fresh ? job_new(reload_build, reload) : NULL;
  *space = job ? fresh : NULL;
  if (!job) {
    free(fresh);
    free(reload);
    address_space_unref(old);
    return;
  }
  // Readings must not pile up behind a process that is stuck.
  if (old && old->reload) {
    address_space_unref(old);
    old = NULL;
  }
  *reload = (struct reload){1, *view, .job = job, .space = old};
  *fresh = (struct address_space){1, .reload = reload, .unread_pid = fs_view_pid(view)};
  reload_ask(reload);
}

void address_space_end_reload(struct address_space *space, uint32_t pid) {
  struct reload *reload = space ? space->reload : NULL;
  if (reload && reload->state == RELOAD_ASKING && fs_view_pid(&reload->view) == pid) {
    helper_call_cancel(&reload->call);
    reload->state = RELOAD_FAILED;
  }
}

int address_space_settle(struct address_space *space, uint64_t *dropped) {
  struct reload *reload = space ? space->reload : NULL;
  if (LIKELY(!reload))
    return 0;
  if (reload->state == RELOAD_ASKING && !helper_call_is_pending(&reload->call))
    reload_ask(reload);
  if (reload->state == RELOAD_ASKING) {
    helper_call_hurry(&reload->call);
    return helper_call_is_pending(&reload->call) ? -EINPROGRESS : -ETIMEDOUT;
  }
  if (reload->state == RELOAD_BUILDING)
    return -EAGAIN;

  // For a process that is gone, what was known of it is still the best there is.
  struct address_space changes = *space;
  const struct address_space *base = reload->space;
  space->regions = NULL;
  space->count = space->capacity = 0;
  space->reload = NULL;
  if (base && ARRAY_RESERVE(space->regions, space->capacity, base->count + 2) == 0)
    for (; space->count < base->count; space->count++) {
      space->regions[space->count] = base->regions[space->count];
      module_ref(base->regions[space->count].module);
    }
  *dropped += reload->dropped + (base ? base->count - space->count : 0);
  reload->dropped = 0;
  for (size_t i = 0; i < changes.count; i++)
    *dropped += place(space, changes.regions[i]) < 0;
  free(changes.regions);
  space->fingerprint = reload->state == RELOAD_DONE ? reload->fingerprint
                       : base                       ? base->fingerprint
                                                    : 0;
  if (reload->state == RELOAD_DONE)
    space->unread_pid = 0;
  reload_unref(reload);
  return 0;
}

uint32_t address_space_unread_pid(const struct address_space *space) {
  return space ? space->unread_pid : 0;
}

uint64_t address_space_fingerprint(const struct address_space *space) {
  return space ? space->fingerprint : 0;
}

static void moved_code_answered(struct helper_call *call, int result, struct helper_data *answer) {
  struct address_space *space = CONTAINER_OF(call, struct address_space, moved_call);
  if (is_worth_repeating(result))
    return;
  struct cursor rest = cursor_make(answer->bytes.data, answer->bytes.size);
  struct fs_view view = {0};
  maps_reader_view(&rest, &view);
  struct proc_mapping mapping;
  for (bool is_moved; maps_reader_next(&rest, &mapping, &is_moved);) {
    const struct region *copy = is_moved ? address_space_find(space, mapping.start) : NULL;
    if (copy && copy->doubts_left)
      place(space, region_of(&view, &mapping));
  }
  for (struct region *region = space->regions; region < space->regions + space->count; region++)
    if (region->is_in_doubt) {
      region->is_in_doubt = false;
      region->doubts_left--;
    }
}

int address_space_find_moved_code(struct address_space *space, const struct fs_view *view) {
  struct helper_call *call = &space->moved_call;
  int result =
      helper_call_is_pending(call) ? 0 : maps_reader_start(call, view, moved_code_answered);
  return result < 0 ? -ETIMEDOUT : helper_call_is_pending(call) ? -EINPROGRESS : 0;
}
