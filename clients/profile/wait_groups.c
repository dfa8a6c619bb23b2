// A condition variable, a poll or a sleep may be a pool's wait for work or a request's wait for an
// answer. It is taken for idle only where a thread lives: see site_is_idle.
#include "profile/wait_groups.h"

#include "base/array.h"
#include <errno.h>

enum {
  MANY_ALIKE = 20,
  OUTLIER_FACTOR = 4, // of the mean
};

struct site {
  struct stack_verdict verdict;
  uint32_t count, thread_count, timed_count;
  uint32_t last_task; // plus one
  double total_ns, life_ns, longest_ns;
  bool is_nested; // a thread comes here again from a wait that is nearer to its root
  bool has_outlier, is_idle;
};

// A wait by the keys of an order.
struct place {
  uint64_t major, minor;
  uint32_t wait;
};

struct builder {
  struct wait_groups *groups;
  uint32_t count;
  struct place *by_task; // and then by start
  uint32_t *site_of;     // by wait
  struct site *sites;
  size_t site_capacity;
  struct interner site_keys;
  struct table sites_by_stack; // each plus one
  struct table sites_by_names; // where a sample, which has no kernel frames, may be idle
  struct time_range *lives;    // by task
  struct stack_frames frames;
};

static void builder_free(struct builder *builder) {
  free(builder->by_task);
  free(builder->site_of);
  free(builder->sites);
  interner_free(&builder->site_keys);
  table_free(&builder->sites_by_stack);
  table_free(&builder->sites_by_names);
  free(builder->lives);
  stack_frames_free(&builder->frames);
}

void wait_groups_free(struct wait_groups *groups) {
  free(groups->all);
  free(groups->members);
  free(groups->notes);
  free(groups->tasks);
  free(groups->sites);
  table_free(&groups->idle_sites);
  stack_judge_free(groups->judge);
}

static int compare_places(const void *left, const void *right) {
  const struct place *a = left, *b = right;
  return (a->major > b->major) - (a->major < b->major)
             ?: (a->minor > b->minor) - (a->minor < b->minor) ?: (a->wait > b->wait) - (a->wait < b->wait);
}

static int find_tasks(struct wait_groups *groups) {
  CLEANUP(table_free) struct table first = {0};
  for (uint32_t i = 0; i < profile_sizes(groups->profile).threads; i++) {
    uint32_t tid = profile_thread(groups->profile, i)->tid;
    uintptr_t known = tid ? (uintptr_t)table_get(&first, tid) : 0;
    groups->tasks[i] = known ? (uint32_t)known - 1 : i;
    if (!known && table_put(&first, tid, (void *)((uintptr_t)i + 1)) < 0)
      return -ENOMEM;
  }
  return 0;
}

// A wait made of timed retries is sent again, from its first start, each time that it has grown.
static void order_by_task(struct builder *builder) {
  struct wait_groups *groups = builder->groups;
  struct place *places = builder->by_task;
  size_t count = profile_waits(groups->profile)->count;
  for (uint32_t i = 0; i < count; i++) {
    places[i] =
        (struct place){groups->tasks[groups->waits[i].thread], groups->waits[i].start_unix_ns, i};
    groups->notes[i] = (struct wait_note){PROFILE_NONE, i};
  }
  qsort(places, count, sizeof *places, compare_places);
  for (size_t i = 0; i < count; i++) {
    const struct place *last = builder->count ? &places[builder->count - 1] : NULL;
    bool follows = last && last->major == places[i].major;
    if (follows && profile_wait_end(&groups->waits[places[i].wait]) <=
                       profile_wait_end(&groups->waits[last->wait]))
      continue;
    builder->count -= follows && last->minor == places[i].minor;
    places[builder->count++] = places[i];
  }
}

struct time_range profile_wait_range(const struct profile_info *info,
                                     const struct profile_wait *wait) {
  uint64_t from_ns = MAX(wait->start_unix_ns, info->start_unix_ns) - info->start_unix_ns;
  uint64_t to_ns = MAX(profile_wait_end(wait), info->start_unix_ns) - info->start_unix_ns;
  return (struct time_range){from_ns, to_ns};
}

static void extend(struct time_range *life, struct time_range more) {
  *life = life->to_ns
              ? (struct time_range){MIN(life->from_ns, more.from_ns), MAX(life->to_ns, more.to_ns)}
              : more;
}

static void measure_lives(struct builder *builder) {
  const struct wait_groups *groups = builder->groups;
  for (uint32_t i = 0, count = profile_sizes(groups->profile).samples; i < count; i++) {
    struct timed_sample timed = profile_timed_sample(groups->profile, i);
    extend(&builder->lives[groups->tasks[timed.sample.thread]],
           (struct time_range){timed.at_ns, timed.at_ns + timed.sample.time_ns});
  }
  for (uint32_t i = 0; i < builder->count; i++)
    extend(&builder->lives[builder->by_task[i].major],
           profile_wait_range(profile_info(groups->profile),
                              &groups->waits[builder->by_task[i].wait]));
}

static enum wait_kind kind_in_state(enum wait_kind kind, sonde_ThreadState state) {
  return state == sonde_ThreadState_THREAD_RUNNABLE  ? WAIT_FOR_CPU
         : state == sonde_ThreadState_THREAD_STOPPED ? WAIT_FOR_CONTINUE
         : state == sonde_ThreadState_THREAD_DISK_WAIT && kind != WAIT_FOR_DISK &&
                 kind != WAIT_FOR_LOCK
             ? WAIT_FOR_KERNEL
             : kind;
}

static int find_site(struct builder *builder, uint32_t index) {
  const struct profile_wait *wait = &builder->groups->waits[index];
  bool is_woken = wait->cause == sonde_WaitCause_WAIT_CAUSE_THREAD;
  uint32_t stack = wait->state == sonde_ThreadState_THREAD_RUNNABLE ? PROFILE_NONE : wait->stack;
  uint64_t stack_key = (uint64_t)stack << 32 | (uint32_t)wait->state << 1 | is_woken;
  uint32_t *site = &builder->site_of[index];
  uintptr_t known = (uintptr_t)table_get(&builder->sites_by_stack, stack_key);
  if (known) {
    *site = (uint32_t)known - 1;
    return 0;
  }
  stack_frames_read(&builder->frames, builder->groups->profile, stack);
  struct stack_verdict verdict =
      stack_judge_verdict(builder->groups->judge, &builder->frames, is_woken);
  verdict.kind = kind_in_state(verdict.kind, wait->state);
  uint64_t key[] = {verdict.place, verdict.kind};
  int added = ARRAY_RESERVE(builder->sites, builder->site_capacity, builder->site_keys.count + 1)
                  ?: interner_add(&builder->site_keys, key, sizeof key, site);
  if (added < 0 || builder->frames.failed)
    return -ENOMEM;
  if (added)
    builder->sites[*site] = (struct site){verdict};
  void *number = (void *)((uintptr_t)*site + 1);
  return table_put(&builder->sites_by_stack, stack_key, number)
             ?: verdict.kind < WAIT_FOR_READER
                ? 0
                : table_put(&builder->sites_by_names, stack_site(builder->groups->sites, stack),
                            number);
}

static bool is_nearer_to_root(const struct site *site, const struct site *other) {
  return wait_kind_is_idle(site->verdict.kind) ||
         (wait_kind_is_undecided(site->verdict.kind) && other->verdict.depth != UINT32_MAX &&
          site->verdict.depth < other->verdict.depth);
}

static int gather_sites(struct builder *builder) {
  const struct wait_groups *groups = builder->groups;
  for (uint32_t i = 0, previous = PROFILE_NONE; i < builder->count; i++) {
    uint32_t index = builder->by_task[i].wait, task = (uint32_t)builder->by_task[i].major;
    const struct profile_wait *wait = &groups->waits[index];
    if (find_site(builder, index) < 0)
      return -ENOMEM;
    struct site *site = &builder->sites[builder->site_of[index]];
    if (site->last_task == task + 1) {
      site->is_nested |= is_nearer_to_root(&builder->sites[previous], site);
    } else {
      site->last_task = task + 1;
      site->thread_count++;
      site->life_ns += (double)builder->lives[task].to_ns - (double)builder->lives[task].from_ns;
    }
    struct time_range extent = profile_wait_range(profile_info(groups->profile), wait);
    double length_ns = (double)(extent.to_ns - extent.from_ns);
    site->count++;
    site->timed_count += wait->cause == sonde_WaitCause_WAIT_CAUSE_TIMER;
    site->total_ns += length_ns;
    site->longest_ns = MAX(site->longest_ns, length_ns);
    if (site->verdict.kind != WAIT_FOR_CPU || previous == PROFILE_NONE)
      previous = builder->site_of[index];
  }
  return 0;
}

// All such waits are one site, whatever they were for.
static bool lacks_stack(const struct site *site) {
  return site->verdict.kind == WAIT_FOR_UNKNOWN && site->verdict.depth == UINT32_MAX;
}

// A thread lives where it spends most of its time. A busy one does not, but then the wait is in its
// own loop, with no call of the program's in between, and is for the clock or is shared by a pool.
static bool site_is_idle(const struct site *site) {
  const struct stack_verdict *verdict = &site->verdict;
  if (lacks_stack(site))
    return false;
  if (!wait_kind_is_undecided(verdict->kind))
    return wait_kind_is_idle(verdict->kind);
  bool is_paced = verdict->kind == WAIT_FOR_SLEEP || 2 * site->timed_count > site->count;
  return verdict->depth == 0 || (!verdict->is_in_task && !site->is_nested &&
                                 (2 * site->total_ns >= site->life_ns ||
                                  (verdict->depth == 1 && (is_paced || site->thread_count > 1))));
}

static bool is_asleep(const struct profile_sample *sample) {
  return strcmp(sample->state, thread_state_name(sonde_ThreadState_THREAD_SLEEPING)) == 0 ||
         strcmp(sample->state, thread_state_name(sonde_ThreadState_THREAD_WAITING)) == 0;
}

static enum wait_class class_of(const struct site *site) {
  enum wait_kind kind = site->verdict.kind;
  bool is_pause =
      kind == WAIT_FOR_SLEEP && !site->verdict.is_in_task && 4 * site->total_ns >= site->life_ns;
  bool is_steady = (kind == WAIT_FOR_WRITER || wait_kind_is_undecided(kind)) &&
                   4 * site->total_ns >= 3 * site->life_ns && !site->has_outlier;
  return site->is_idle                                ? WAIT_IS_IDLE
         : is_pause || is_steady || lacks_stack(site) ? WAIT_IS_ROUTINE
                                                      : WAIT_IS_PROBLEM;
}

static bool is_for_lock(const struct builder *builder, uint32_t wait) {
  enum wait_kind kind = builder->sites[builder->site_of[wait]].verdict.kind;
  return kind == WAIT_FOR_LOCK || kind == WAIT_FOR_INTERPRETER;
}

// The waker's own wait for a lock, if that took up most of this one; or else this one.
static uint32_t handoff_before(const struct builder *builder, uint32_t index) {
  const struct profile_wait *waits = builder->groups->waits, *wait = &waits[index];
  if (wait->waker_thread == PROFILE_NONE || !is_for_lock(builder, index))
    return index;
  struct place middle = {builder->groups->tasks[wait->waker_thread],
                         wait->start_unix_ns + wait->duration_ns / 2, UINT32_MAX};
  size_t low = 0;
  for (size_t high = builder->count; low < high;)
    if (compare_places(&builder->by_task[(low + high) / 2], &middle) < 0)
      low = (low + high) / 2 + 1;
    else
      high = (low + high) / 2;
  if (!low || builder->by_task[low - 1].major != middle.major)
    return index;
  uint32_t before = builder->by_task[low - 1].wait;
  uint64_t from_ns = MAX(waits[before].start_unix_ns, wait->start_unix_ns),
           to_ns = profile_wait_end(&waits[before]);
  return is_for_lock(builder, before) && waits[before].waker_thread != PROFILE_NONE &&
                 to_ns < profile_wait_end(wait) && to_ns > from_ns &&
                 to_ns - from_ns > wait->duration_ns / 2
             ? before
             : index;
}

static void find_origins(struct builder *builder) {
  struct wait_note *notes = builder->groups->notes;
  for (uint32_t i = 0; i < builder->count; i++)
    notes[builder->by_task[i].wait].origin = handoff_before(builder, builder->by_task[i].wait);
  // Each step leads to a wait that ended earlier, so there is no circle.
  for (uint32_t i = 0; i < builder->count; i++) {
    uint32_t at = builder->by_task[i].wait, root = at;
    while (notes[root].origin != root)
      root = notes[root].origin;
    for (uint32_t next; at != root; at = next) {
      next = notes[at].origin;
      notes[at].origin = root;
    }
  }
}

uint64_t wait_groups_length(const struct wait_groups *groups, uint32_t index) {
  const struct profile_wait *wait = &groups->waits[index];
  return wait_kind_is_for_cpu(groups->all[groups->notes[index].group].kind) &&
                 wait->state != sonde_ThreadState_THREAD_RUNNABLE
             ? wait->runnable_ns
             : wait->duration_ns;
}

// Until they are ranked, groups are numbered as the two kinds of wait for a CPU, and then the
// sites.
static uint32_t first_group_of(const struct builder *builder, uint32_t index) {
  const struct profile_wait *wait = &builder->groups->waits[index];
  const struct site *site = &builder->sites[builder->site_of[index]];
  bool is_starved = wait->runnable_ns >= profile_info(builder->groups->profile)->longer_than_ns &&
                    (site->is_idle || wait->runnable_ns > wait->duration_ns);
  if (site->verdict.kind != WAIT_FOR_CPU && !is_starved)
    return WAIT_FOR_QUOTA + 1 + builder->site_of[index];
  return wait->cause == sonde_WaitCause_WAIT_CAUSE_THROTTLING || (wait->flags & WAIT_WAS_THROTTLED)
             ? WAIT_FOR_QUOTA
             : WAIT_FOR_CPU;
}

// Where many alike were left out, those that are listed say too little. The samples have them all,
// though with the short ones too.
static int sum_up_sites(struct builder *builder) {
  const struct wait_groups *groups = builder->groups;
  const struct profile *profile = groups->profile;
  bool is_thinned = profile_info(profile)->thinned_waits || profile_waits(profile)->dropped;
  AUTO_FREE double *sums = calloc(builder->site_keys.count + 1, sizeof *sums);
  for (uint32_t i = 0, count = profile_sizes(profile).samples; sums && is_thinned && i < count;
       i++) {
    const struct profile_sample *sample = profile_sample(profile, i);
    uintptr_t site =
        (uintptr_t)table_get(&builder->sites_by_names, stack_site(groups->sites, sample->stack));
    if (site && is_asleep(sample))
      sums[site - 1] += (double)sample->time_ns;
  }
  for (size_t i = 0; sums && i < builder->site_keys.count; i++) {
    struct site *site = &builder->sites[i];
    site->has_outlier = site->longest_ns * site->count > OUTLIER_FACTOR * site->total_ns;
    if (site->count >= MANY_ALIKE)
      site->total_ns = MAX(site->total_ns, sums[i]);
  }
  return sums ? 0 : -ENOMEM;
}

static int gather_groups(struct builder *builder, const bool *chosen) {
  struct wait_groups *groups = builder->groups;
  groups->count = WAIT_FOR_QUOTA + 1 + (uint32_t)builder->site_keys.count;
  if (!(groups->all = calloc(groups->count, sizeof *groups->all)))
    return -ENOMEM;
  groups->all[WAIT_FOR_CPU].kind = WAIT_FOR_CPU;
  groups->all[WAIT_FOR_QUOTA].kind = WAIT_FOR_QUOTA;
  for (size_t i = 0; i < builder->site_keys.count; i++) {
    struct site *site = &builder->sites[i];
    site->is_idle = site_is_idle(site);
    groups->all[WAIT_FOR_QUOTA + 1 + i] = (struct wait_group){site->verdict.kind, class_of(site)};
  }
  TABLE_FOR_EACH (entry, &builder->sites_by_names)
    if (builder->sites[(uintptr_t)entry->value - 1].is_idle &&
        table_put(&groups->idle_sites, entry->key, groups) < 0)
      return -ENOMEM;
  for (uint32_t i = 0; i < builder->count; i++) {
    uint32_t index = builder->by_task[i].wait, task = (uint32_t)builder->by_task[i].major;
    struct wait_note *note = &groups->notes[index];
    note->kind = builder->sites[builder->site_of[index]].verdict.kind;
    note->was_idle = builder->sites[builder->site_of[index]].is_idle;
    note->group = chosen && !chosen[index] ? PROFILE_NONE : first_group_of(builder, index);
    if (note->group == PROFILE_NONE)
      continue;
    struct wait_group *group = &groups->all[note->group];
    uint64_t length_ns = wait_groups_length(groups, index);
    // For now `first` is the last task that it has met.
    group->thread_count += !group->count++ || group->first != task;
    group->first = task;
    group->total_ns += MIN(length_ns, UINT64_MAX - group->total_ns);
    group->longest_ns = MAX(group->longest_ns, length_ns);
  }
  return 0;
}

static int rank_groups(struct builder *builder) {
  struct wait_groups *groups = builder->groups;
  AUTO_FREE struct place *order = calloc(groups->count, sizeof *order);
  AUTO_FREE uint32_t *ranks = calloc(groups->count, sizeof *ranks);
  AUTO_FREE struct wait_group *unranked = groups->all;
  if (!(groups->all = calloc(groups->count, sizeof *groups->all)) || !order || !ranks)
    return -ENOMEM;
  uint32_t count = 0, members = 0;
  for (uint32_t i = 0; i < groups->count; i++)
    if (unranked[i].count)
      order[count++] = (struct place){unranked[i].class, ~unranked[i].longest_ns, i};
  qsort(order, groups->count = count, sizeof *order, compare_places);
  for (uint32_t i = 0, first = 0; i < count; first += groups->all[i++].count) {
    ranks[order[i].wait] = i;
    groups->all[i] = unranked[order[i].wait];
    groups->all[i].first = first;
  }
  struct place *places = builder->by_task;
  for (uint32_t i = 0; i < profile_waits(groups->profile)->count; i++) {
    uint32_t *group = &groups->notes[i].group;
    if (*group == PROFILE_NONE)
      continue;
    *group = ranks[*group];
    places[members++] = (struct place){*group, ~wait_groups_length(groups, i), i};
  }
  qsort(places, members, sizeof *places, compare_places);
  for (uint32_t i = 0; i < members; i++)
    groups->members[i] = places[i].wait;
  return 0;
}

int wait_groups_build(struct wait_groups *groups, const struct profile *profile,
                      const bool *chosen) {
  const struct wait_table *table = profile_waits(profile);
  size_t room = table->count + 1, threads = profile_sizes(profile).threads + (size_t)1;
  *groups = (struct wait_groups){profile,
                                 table->rows,
                                 .members = calloc(room, sizeof *groups->members),
                                 .notes = calloc(room, sizeof *groups->notes),
                                 .tasks = calloc(threads, sizeof *groups->tasks),
                                 .sites = stack_sites(profile),
                                 .judge = stack_judge_new(profile)};
  CLEANUP(builder_free)
  struct builder builder = {groups, .by_task = calloc(room, sizeof *builder.by_task),
                            .site_of = calloc(room, sizeof *builder.site_of),
                            .lives = calloc(threads, sizeof *builder.lives)};
  if (!groups->members || !groups->notes || !groups->tasks || !groups->sites || !groups->judge ||
      !builder.by_task || !builder.site_of || !builder.lives || find_tasks(groups) < 0)
    return -ENOMEM;
  order_by_task(&builder);
  measure_lives(&builder);
  if (gather_sites(&builder) < 0)
    return -ENOMEM;
  find_origins(&builder);
  return sum_up_sites(&builder) ?: gather_groups(&builder, chosen) ?: rank_groups(&builder);
}

bool wait_groups_sample_is_idle(const struct wait_groups *groups,
                                const struct profile_sample *sample) {
  return is_asleep(sample) &&
         table_get(&groups->idle_sites, stack_site(groups->sites, sample->stack));
}
