#include "bridges/http/scope.h"

#include "base/array.h"
#include "base/clock.h"
#include "base/text.h"
#include "lib/processes.h"
#include "profile/copier.h"
#include "run/arguments.h"
#include <errno.h>

enum {
  COMM_LENGTH = 15 // the kernel keeps only the start of a long name
};

typedef char cgroup_path[pb_membersize(sonde_Process, cgroup)];

// A process in the root has the path "", and as a folder that is none: the root is "/".
static bool path_is_within(const char *path, const char *folder) {
  size_t length = strlen(folder);
  if (strcmp(folder, "/") == 0)
    return true;
  return length && strncmp(path, folder, length) == 0 && (!path[length] || path[length] == '/');
}

// As /proc/PID/cgroup would give it; "" for one that could lead anywhere.
static void cgroup_normalize(const char *given, cgroup_path path) {
  static const char *const mounts[] = {"/sys/fs/cgroup/unified", "/sys/fs/cgroup/perf_event",
                                       "/sys/fs/cgroup"};
  for (size_t i = 0; i < ARRAY_SIZE(mounts); i++)
    if (path_is_within(given, mounts[i])) {
      given += strlen(mounts[i]);
      break;
    }
  AUTO_BUFFER struct buffer out = {0};
  bool is_plain = true;
  for (size_t length; *(given += strspn(given, "/")); given += length) {
    length = strcspn(given, "/");
    is_plain &= strspn(given, ".") < length;
    buffer_printf(&out, "/%.*s", (int)length, given);
  }
  if (!out.size)
    buffer_append_byte(&out, '/');
  text_copy(path, sizeof(cgroup_path),
            is_plain && out.size < sizeof(cgroup_path) - 1 ? buffer_text(&out) : "");
}

// The length of the start of `path` that is the unit's own cgroup, or 0. Units lie only in slices
// and in a user's service manager.
static size_t unit_length(const char *path, const char *unit) {
  for (size_t at = 0, length; path[at]; at += length + 1) {
    char name[NAME_MAX + 1];
    length = strcspn(path + at + 1, "/");
    text_copy(name, MIN(length + 1, sizeof name), path + at + 1);
    if (text_starts_with(name, unit) &&
        (!name[strlen(unit)] || strcmp(name + strlen(unit), ".service") == 0))
      return at + length + 1;
    if (!text_ends_with(name, ".slice") && !text_starts_with(name, "user@"))
      break;
  }
  return 0;
}

// The system's unit comes before a user's. Of those of several users, none is taken.
static void unit_locate(const struct scope *scope, const char *unit, cgroup_path path) {
  bool is_ambiguous = false;
  path[0] = 0;
  for (size_t i = 0; i < scope->count; i++) {
    const char *cgroup = scope->processes[i].cgroup;
    size_t length = unit_length(cgroup, unit);
    if (!length)
      continue;
    is_ambiguous |= path[0] && !path_is_within(cgroup, path);
    text_copy(path, length + 1, cgroup);
    if (path_is_within(cgroup, "/system.slice"))
      return;
  }
  if (is_ambiguous)
    path[0] = 0;
}

static void target_locate(const struct scope *scope, const sonde_Target *target, cgroup_path path) {
  if (target->unit[0])
    unit_locate(scope, target->unit, path);
  else if (target->cgroup[0])
    cgroup_normalize(target->cgroup, path);
  else
    path[0] = 0;
}

static bool has_name(const sonde_Process *process, const char *name) {
  return name[0] &&
         (strcmp(process->comm, name) == 0 ||
          (strlen(process->comm) == COMM_LENGTH && strncmp(process->comm, name, COMM_LENGTH) == 0));
}

static bool has_id(const uint32_t *ids, size_t count, uint32_t id) {
  for (size_t i = 0; i < count; i++)
    if (ids[i] == id)
      return true;
  return false;
}

static int compare_pids(const void *left, const void *right) {
  const sonde_Process *a = left, *b = right;
  return (a->pid > b->pid) - (a->pid < b->pid);
}

const sonde_Process *scope_find(const struct scope *scope, uint32_t pid) {
  return scope->count ? bsearch(&(sonde_Process){pid}, scope->processes, scope->count,
                                sizeof *scope->processes, compare_pids)
                      : NULL;
}

static int add_process(void *context, const sonde_Process *process) {
  struct scope *scope = context;
  if (ARRAY_RESERVE(scope->processes, scope->capacity, scope->count + 1) < 0)
    return -ENOMEM;
  scope->processes[scope->count++] = *process;
  return 0;
}

static uint64_t bound_uptime_ns(const struct scope_bound *bound) {
  return clock_read_ns(CLOCK_BOOTTIME) - bound->started_ns;
}

// An agent that gives no ages leaves them 0.
static bool is_named_by_bound(const struct scope *scope, const sonde_Process *process,
                              uint64_t uptime_ns) {
  const sonde_Target *target = &scope->bound->target;
  return has_name(process, target->name) || path_is_within(process->cgroup, scope->cgroup) ||
         (has_id(target->pids, target->pids_count, process->pid) &&
          (!process->age_ns || process->age_ns >= uptime_ns));
}

// While `scope` still has all processes.
static bool is_inside(const struct scope *scope, const sonde_Process *process, uint64_t uptime_ns) {
  const sonde_Target *target = &scope->bound->target;
  bool takes_children = !target->no_inherit && (target->pids_count || target->name[0]);
  for (size_t steps = 0; process && steps <= scope->count; steps++) {
    if (is_named_by_bound(scope, process, uptime_ns))
      return true;
    process = takes_children ? scope_find(scope, process->parent_pid) : NULL;
  }
  return false;
}

int scope_load(struct scope *scope, const struct scope_bound *bound, struct client *client,
               struct error *error) {
  uint64_t uptime_ns = bound_uptime_ns(bound);
  scope->bound = bound;
  int result = processes_list(client, add_process, scope, error);
  if (result < 0 || !scope->count)
    return result;
  qsort(scope->processes, scope->count, sizeof *scope->processes, compare_pids);
  if (bound->target.all_processes)
    return 0;
  target_locate(scope, &bound->target, scope->cgroup);
  AUTO_FREE bool *inside = calloc(scope->count, sizeof *inside);
  if (!inside)
    return ERROR(error, -ENOMEM, "out of memory");
  for (size_t i = 0; i < scope->count; i++)
    inside[i] = is_inside(scope, &scope->processes[i], uptime_ns);
  size_t kept = 0;
  for (size_t i = 0; i < scope->count; i++)
    if (inside[i])
      scope->processes[kept++] = scope->processes[i];
  scope->count = kept;
  return 0;
}

void scope_free(struct scope *scope) {
  free(scope->processes);
}

// Whether it is the bound's own name, cgroup or unit, or a cgroup inside.
static bool covers_group(const struct scope *scope, const sonde_Target *target, cgroup_path path) {
  const sonde_Target *bound = &scope->bound->target;
  path[0] = 0;
  if (target->name[0])
    return strcmp(target->name, bound->name) == 0;
  if ((target->unit[0] && strcmp(target->unit, bound->unit) == 0) ||
      (target->cgroup[0] && strcmp(target->cgroup, bound->cgroup) == 0))
    return true;
  target_locate(scope, target, path);
  return path[0] && path_is_within(path, scope->cgroup);
}

static int take_bound(const struct scope *scope, sonde_Target *target, struct error *error) {
  const sonde_Target *bound = &scope->bound->target;
  *target = *bound;
  target->pids_count = 0;
  for (size_t i = 0; i < bound->pids_count; i++)
    if (scope_find(scope, bound->pids[i]))
      target->pids[target->pids_count++] = bound->pids[i];
  return target_is_set(target) ? 0 : ERROR(error, -ESRCH, "this server's target has exited");
}

static bool narrow_to_inside(const struct scope *scope, sonde_Target *target) {
  for (size_t i = 0; i < target->pids_count; i++)
    if (!scope_find(scope, target->pids[i]))
      return false;
  cgroup_path path;
  if (target->pids_count)
    return true;
  if (covers_group(scope, target, path)) {
    // The agent might find another unit of that name.
    if (path[0]) {
      target->unit[0] = 0;
      TEXT_COPY(target->cgroup, path);
    }
    return true;
  }
  for (size_t i = 0; i < scope->count && target->pids_count < ARRAY_SIZE(target->pids); i++)
    if (has_name(&scope->processes[i], target->name))
      target->pids[target->pids_count++] = scope->processes[i].pid;
  target->name[0] = 0;
  return target->pids_count;
}

int scope_narrow(const struct scope *scope, sonde_Target *target, struct error *error) {
  const sonde_Target *bound = &scope->bound->target;
  if (!target_is_set(target))
    return take_bound(scope, target, error);
  target->no_inherit = bound->no_inherit;
  TEXT_COPY(target->cpus, bound->cpus);
  if (bound->all_processes || narrow_to_inside(scope, target))
    return 0;
  AUTO_BUFFER struct buffer words = {0};
  target_describe(bound, (char *const[]){NULL}, &words);
  return ERROR(error, -EACCES, "this server has only %s, and nothing running there matches",
               buffer_text(&words));
}

static bool has_thread(const struct scope *scope, const struct profile *profile, uint32_t thread) {
  return path_is_within(profile_thread(profile, thread)->cgroup, scope->cgroup);
}

static void copy_waits(const struct scope *scope, struct profile_copier *copier) {
  const struct wait_table *waits = profile_waits(copier->from);
  for (size_t i = 0; i < waits->count; i++) {
    struct profile_wait wait = waits->rows[i];
    if (wait.waker_thread != PROFILE_NONE && !has_thread(scope, copier->from, wait.waker_thread)) {
      wait.waker_thread = wait.waker_stack = PROFILE_NONE;
      wait.cause = sonde_WaitCause_WAIT_CAUSE_OUTSIDE;
    }
    if (has_thread(scope, copier->from, wait.thread))
      profile_copier_add_wait(copier, wait);
  }
  profile_count_dropped_waits(copier->to, waits->dropped);
}

void scope_trim(const struct scope *scope, struct profile **profile) {
  if (!scope->cgroup[0] || !*profile || profile_failed(*profile))
    return;
  AUTO_PROFILE struct profile *whole = *profile;
  if (!(*profile = profile_new()))
    return;
  profile_keep_times(*profile, profile_kept_times(whole));
  profile_set_info(*profile, profile_info(whole));
  AUTO_PROFILE_COPIER struct profile_copier copier;
  profile_copier_init(&copier, whole, *profile);
  for (uint32_t i = 0, count = profile_sizes(whole).samples; i < count; i++) {
    const struct profile_sample *sample = profile_sample(whole, i);
    if (has_thread(scope, whole, sample->thread))
      profile_copy_sample(&copier, sample, profile_thread(whole, sample->thread));
  }
  copy_waits(scope, &copier);
}

// Moves the start of its history past what may be of other processes.
static bool admit_recorder(const struct scope *scope, sonde_Recorder *recorder) {
  const sonde_Target *target = &recorder->settings.target, *bound = &scope->bound->target;
  cgroup_path path;
  // Samples do not keep their CPU, so only a recorder of the same ones will do.
  if ((bound->cpus[0] && strcmp(target->cpus, bound->cpus) != 0) ||
      (!bound->all_processes &&
       (target->all_processes || (bound->no_inherit && !target->no_inherit) ||
        (!target->pids_count && !covers_group(scope, target, path)))))
    return false;
  uint64_t since_ns = recorder->target_since_unix_ns, now_ns = clock_read_ns(CLOCK_REALTIME);
  uint64_t started_ns = now_ns - MIN(now_ns, bound_uptime_ns(scope->bound));
  bool is_stopped = recorder->state == sonde_RecorderState_RECORDER_STOPPED;
  // Of a process that is gone, only this tells that it was not another one with the same pid.
  bool spans_start = MAX(since_ns, recorder->oldest_unix_ns) <= started_ns &&
                     started_ns <= recorder->newest_unix_ns;
  for (size_t i = 0; !bound->all_processes && i < target->pids_count; i++) {
    const sonde_Process *process = scope_find(scope, target->pids[i]);
    if (process && process->age_ns)
      since_ns = MAX(since_ns, now_ns - MIN(now_ns, process->age_ns + NS_PER_S));
    else if (!process && !(is_stopped && spans_start &&
                           has_id(bound->pids, bound->pids_count, target->pids[i])))
      return false;
  }
  if (is_stopped && recorder->newest_unix_ns < since_ns)
    return false;
  if (recorder->oldest_unix_ns)
    recorder->oldest_unix_ns =
        MIN(MAX(recorder->oldest_unix_ns, since_ns), recorder->newest_unix_ns);
  recorder->target_since_unix_ns = since_ns;
  return true;
}

int scope_list_recorders(const struct scope_bound *bound, struct client *client,
                         struct recorders *recorders, struct error *error) {
  AUTO_SCOPE struct scope scope = {0};
  int result = recorders_list(client, recorders, error);
  if (scope_bound_is_all(bound))
    return result;
  if (result == 0 && recorders->count)
    result = scope_load(&scope, bound, client, error);
  size_t kept = 0;
  for (size_t i = 0; result == 0 && i < recorders->count; i++)
    if (admit_recorder(&scope, &recorders->all[i]))
      recorders->all[kept++] = recorders->all[i];
  recorders->count = kept;
  return result;
}
