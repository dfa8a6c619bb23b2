#include "backends/probe/prober.h"

#include "backends/probe/earning.h"
#include "backends/probe/groups.h"
#include "backends/probe/holds.h"
#include "backends/probe/program.h"
#include "base/clock.h"
#include "base/text.h"
#include "ebpf/system.h"
#include "process/thread_list.h"
#include "profile/capture.h"
#include "profile/pipeline.h"
#include <errno.h>
#include <fcntl.h>
#include <poll.h>

// Limit: loading the programs of probes. Past it: the capture fails.
#define LIMIT_PROBE_LOAD_MS 20000U
// Limit: the wait at a capture's start for its first probes. Past it: it starts without them.
#define LIMIT_PROBE_START_MS 10000U

enum {
  PROGRAM_NS = 400, // what a mode's program adds to a hit
  STACK_NS = 4000,  // and a stack, besides its bytes
  STACK_BYTES_A_NS = 2,
  START_CHECK_MS = 50,
  CALIBRATION_COST_US = 500,
};

// In order.
enum phase {
  PHASE_DETECTING,
  PHASE_OPENING_SAMPLER,
  PHASE_LOADING,
  PHASE_FINDING_PROGRAM,
  PHASE_ADDING_PROGRAM,
  PHASE_LISTING,
  PHASE_SETTLING,
  PHASE_OPEN,
};

// Lies between the sampler's structure and the mode's.
struct course {
  enum phase phase;
  struct helper_call call, calibration;
  struct helper_fds calibration_fds;
  bool has_asked, has_answer, has_calibrated;
  int result;
  struct program_request program;
  struct module *program_files[PROGRAM_FILES];
  struct thread_list *threads;
  struct sonde_job *doorbell_job;
  uint64_t *doorbell_consumed, *doorbell_produced;
  _Alignas(16) struct prober prober;
};

struct start {
  const char *program;
  const void *options;
};

static const struct source_type *sampler;
// Those of a slow machine, until they have been measured.
static uint64_t hit_ns[2] = {2000, 10000};
static bool is_calibrated;

void prober_set_sampler(const struct source_type *given) {
  sampler = given;
}

static size_t course_offset(void) {
  return (sampler->size + 15) / 16 * 16;
}

static struct course *course_of(struct sample_source *source) {
  return (struct course *)((char *)source + course_offset());
}

int prober_check(struct error *error) {
  int result = bpf_system_check(error);
  if (result == 0 && access("/sys/bus/event_source/devices/uprobe/type", F_OK) < 0)
    return ERROR(error, -EOPNOTSUPP, "it needs a kernel with CONFIG_UPROBE_EVENTS");
  return result;
}

uint64_t prober_charge_stack(struct prober *prober, size_t group, const struct raw_sample *raw) {
  uint64_t bytes = raw->user.stack_size;
  for (size_t i = 0; i < raw->user.piece_count; i++)
    bytes += raw->user.pieces[i].size;
  uint64_t cost_ns = STACK_NS + bytes / STACK_BYTES_A_NS;
  __atomic_fetch_add(&prober->control->groups[group].cost_ns, cost_ns, __ATOMIC_RELAXED);
  return cost_ns;
}

static int note_received(struct sample_source *source, const struct probe_note *note,
                         struct raw_sample *raw) {
  struct prober *prober = &course_of(source)->prober;
  return prober->mode->record(prober, note, raw);
}

static void sideband_received(struct sample_source *source, const struct sideband *sideband) {
  struct prober *prober = &course_of(source)->prober;
  probe_files_add_sideband(prober, sideband);
  if (prober->mode->sideband)
    prober->mode->sideband(prober, sideband);
}

static int check_target(const struct sample_source *source, struct error *error) {
  const struct target *target = source->target;
  if (target->kind == TARGET_SYSTEM)
    return ERROR(error, -EINVAL,
                 "probes would slow every process; give processes, a cgroup or a unit");
  if (target->tid_count || target->has_chosen_cpus)
    return ERROR(error, -EINVAL,
                 "a probe slows every thread of a process, on any CPU; give whole processes");
  if (!target->inherit)
    return ERROR(error, -EINVAL,
                 "a child inherits probes with its memory, so it cannot be left out");
  if (source->request->wall_clock)
    return ERROR(error, -EINVAL, "probes do not sample by wall clock");
  int result = prober_check(error);
  return result < 0 ? ERROR(error, result, "probing cannot work here: %s", error->message) : 0;
}

static int source_init(struct sample_source *source, struct error *error) {
  const struct start *start = source->options;
  struct course *course = course_of(source);
  struct prober *prober = &course->prober;
  prober->mode = CONTAINER_OF(source->type, struct probe_mode, type);
  prober->source = source;
  prober->hooks = (struct probe_hooks){
      .has_stacks = true, .note = note_received, .sideband = sideband_received};
  list_init(&prober->all_links);
  source->probe = &prober->hooks;
  if (source->target->at_exec) {
    course->program.pid = source->target->processes[0].pid;
    TEXT_COPY(course->program.name, start->program);
  }
  int result = check_target(source, error);
  if (result < 0 || (result = sampler->init(source, error)) < 0)
    return result;
  source->keeps_every_sample = true;
  return prober->mode->init ? prober->mode->init(prober, start->options, error) : 0;
}

static void keep_program_files(struct course *course, const struct buffer *answer) {
  const struct program_file *files = (const void *)answer->data;
  for (size_t i = 0; i < answer->size / sizeof *files; i++)
    course->program_files[i] = module_for_mapping(&(struct fs_view){{course->program.pid}},
                                                  &(struct proc_mapping){.device = files[i].device,
                                                                         .inode = files[i].inode,
                                                                         .time_ns = clock_now_ns(),
                                                                         .executable = true,
                                                                         .path = files[i].path});
}

static void answered(struct helper_call *call, int result, struct helper_data *answer) {
  struct course *course = CONTAINER_OF(call, struct course, call);
  course->has_answer = true;
  course->result = result;
  if (course->phase == PHASE_LOADING) {
    course->prober.fds = answer->fds;
    answer->fds.count = 0;
  } else if (course->phase == PHASE_FINDING_PROGRAM) {
    keep_program_files(course, &answer->bytes);
  }
  source_wake(course->prober.source);
}

// Returns -EINPROGRESS, and when it is repeated after the answer, the procedure's result.
static int ask(struct course *course, struct helper_request request, const int *fds, size_t count) {
  if (course->has_answer) {
    course->has_asked = course->has_answer = false;
    return course->result;
  }
  if (course->has_asked)
    return -EINPROGRESS;
  for (size_t i = 0; i < count; i++)
    helper_fds_add(&request.fds, fcntl(fds[i], F_DUPFD_CLOEXEC, 0));
  request.key = helper_key(HELPER_KEY_KERNEL, (uintptr_t)course);
  request.deadline_ms = LIMIT_PROBE_LOAD_MS;
  int result = helper_call_start(&course->call, &request, answered);
  course->has_asked = result == 0;
  return result < 0 ? result : -EINPROGRESS;
}

static void doorbell_rang(void *context) {
  struct course *course = context;
  __atomic_store_n(course->doorbell_consumed,
                   __atomic_load_n(course->doorbell_produced, __ATOMIC_ACQUIRE), __ATOMIC_RELEASE);
  source_wake(course->prober.source);
}

static int map_memory(struct course *course) {
  struct prober *prober = &course->prober;
  int doorbell_fd = prober->fds.all[PROBE_FD_DOORBELL];
  size_t page = (size_t)getpagesize();
  prober->control =
      bpf_system_map(prober->fds.all[PROBE_FD_CONTROL], 0, sizeof *prober->control, true);
  if (!prober->control ||
      !(course->doorbell_consumed = bpf_system_map(doorbell_fd, 0, page, true)) ||
      !(course->doorbell_produced = bpf_system_map(doorbell_fd, page, page, false)) ||
      !(course->doorbell_job = job_new(doorbell_rang, course)))
    return -ENOMEM;
  prober->start_ns = prober->ticked_ns = clock_now_ns();
  probe_governor_init(&prober->governor, prober->slowdown_ppm);
  return job_watch(course->doorbell_job, doorbell_fd, POLLIN, true);
}

static int load(struct course *course, struct error *error) {
  struct prober *prober = &course->prober;
  int result =
      ask(course, (struct helper_request){prober->mode->load, &prober->load, sizeof prober->load},
          (int[]){prober->hooks.program_fd, prober->hooks.notes_fd}, 2);
  if (result == -EINPROGRESS)
    return result;
  if (result < 0 || (result = map_memory(course)) < 0)
    return ERROR(error, -EOPNOTSUPP, "the kernel refused the programs of probes: %s",
                 strerror(-result));
  return prober->mode->open ? prober->mode->open(prober, error) : 0;
}

static int add_program(struct course *course) {
  for (size_t i = 0; i < PROGRAM_FILES; i++) {
    struct module **module = &course->program_files[i];
    int result = *module ? probe_files_add(&course->prober, course->program.pid, module,
                                           &(struct fs_view){{course->program.pid}}, 0)
                         : 0;
    if (result < 0) {
      helper_waiter_start(&course->prober.waiter, course->prober.source->job);
      return result;
    }
  }
  return 0;
}

// The sampler meets a cgroup's processes only as they are sampled.
static int list_next_process(struct course *course) {
  struct sample_source *source = course->prober.source;
  if (source->target->kind != TARGET_CGROUP ||
      (!course->threads && !(course->threads = thread_list_new(source->target))))
    return 0;
  uint32_t pid, tid;
  uint64_t group = 0;
  enum listing_step step = thread_list_next(course->threads, &pid, &tid);
  if (step == LISTING_FOUND && proc_status_number(tid, "Tgid", false, &group) == 0 &&
      !table_get(&course->prober.processes, group) &&
      tracker_thread(source->tracker, (uint32_t)group, tid))
    sideband_received(source,
                      &(struct sideband){SIDEBAND_PROCESS, (uint32_t)group, tid, clock_now_ns()});
  return step == LISTING_END ? 0 : -EAGAIN;
}

static void calibrated(struct helper_call *call, int result, struct helper_data *answer) {
  if (result == 0 && answer->bytes.size == sizeof hit_ns) {
    memcpy(hit_ns, answer->bytes.data, sizeof hit_ns);
    is_calibrated = true;
  }
  CONTAINER_OF(call, struct course, calibration)->calibration_fds = answer->fds;
  answer->fds.count = 0;
}

static void close_all(struct helper_fds *fds) {
  while (fds->count)
    helper_close(&fds->all[--fds->count]);
}

// Not at the start, which it would delay, and only once there are hits enough to matter.
static void follow_calibration(struct course *course) {
  struct prober *prober = &course->prober;
  uint64_t cost_ns = 0;
  for (size_t i = 0; i < PROBE_GROUPS; i++) {
    cost_ns += prober->control->groups[i].cost_ns;
    // No sooner, since closing them occupies the helper that is to end the first burst.
    if (prober->groups[i].is_suspended && prober->groups[i].state == PROBE_DISARMED)
      close_all(&course->calibration_fds);
  }
  if (!is_calibrated && !course->has_calibrated && !prober->is_stopping &&
      prober->governor.slowdown_ppm != PROBE_NO_LIMIT_PPM &&
      cost_ns > CALIBRATION_COST_US * NS_PER_US) {
    course->has_calibrated = true;
    struct uprobe_request wanted = {prober->load.attach_type};
    struct helper_request request = {uprobe_calibrate, &wanted, sizeof wanted,
                                     helper_key(HELPER_KEY_KERNEL, (uintptr_t)hit_ns),
                                     .deadline_ms = LIMIT_PROBE_LOAD_MS};
    helper_fds_add(&request.fds, fcntl(prober->fds.all[PROBE_FD_HOLD], F_DUPFD_CLOEXEC, 0));
    helper_call_start(&course->calibration, &request, calibrated);
  }
  for (size_t i = 0; i < ARRAY_SIZE(hit_ns); i++)
    prober->control->hit_ns[i] = hit_ns[i] + PROGRAM_NS;
}

static int source_read(struct sample_source *source) {
  struct course *course = course_of(source);
  struct prober *prober = &course->prober;
  struct probe_control *control = prober->control;
  struct probe_holds_seen seen = probe_holds_look(prober);
  uint64_t begun_ns = clock_now_ns();
  int result = sampler->read(source);
  int scanned = probe_files_scan(prober);
  if (scanned == -EINPROGRESS)
    helper_waiter_start(&prober->waiter, source->job);
  follow_calibration(course);
  probe_groups_tick(prober, clock_now_ns());
  prober->is_settled = scanned == 0 && !prober->busy_files && probe_groups_are_settled(prober);
  if (prober->is_settled && !prober->has_settled)
    probe_governor_advance(&prober->governor, probe_target_age_ns(prober),
                           source->request->duration_ns);
  prober->has_settled |= prober->is_settled;
  prober->settled_count += prober->is_settled;
  if (prober->is_settled && memcmp(&seen, &prober->released, sizeof seen) != 0) {
    if (source->complete_ns >= begun_ns)
      probe_holds_release(prober, seen);
    else
      result = -EAGAIN;
  }
  uint64_t lost = __atomic_load_n(&control->lost_notes, __ATOMIC_RELAXED);
  source_lose(source, "ring_full", lost - prober->lost_notes);
  prober->lost_notes = lost;
  if (result == 0 && prober->mode->read)
    result = prober->mode->read(prober);
  return scanned == -EAGAIN ? scanned : result;
}

static int settle(struct course *course) {
  struct prober *prober = &course->prober;
  uint64_t now_ns = clock_now_ns();
  if (prober->mode->asks_client || now_ns - prober->start_ns > LIMIT_PROBE_START_MS * NS_PER_MS)
    return 0;
  int result = source_read(prober->source);
  job_at(prober->source->job, now_ns + START_CHECK_MS * NS_PER_MS);
  return result < 0 || prober->is_settled ? result : -EINPROGRESS;
}

static int open_step(struct course *course, struct error *error) {
  struct prober *prober = &course->prober;
  struct sample_source *source = prober->source;
  int result;
  switch (course->phase) {
  case PHASE_DETECTING:
    result = strcmp(source->request->source, "perf") == 0
                 ? UPROBE_BY_PERF_EVENT
                 : ask(course, (struct helper_request){uprobe_detect}, NULL, 0);
    prober->hooks.attach_type = prober->load.attach_type = (uint32_t)MAX(result, 0);
    return result == -EINPROGRESS ? result : 0;
  case PHASE_OPENING_SAMPLER:
    return sampler->open(source, error);
  case PHASE_LOADING:
    return load(course, error);
  case PHASE_FINDING_PROGRAM:
    return course->program.name[0] &&
                   ask(course,
                       (struct helper_request){program_find_files, &course->program,
                                               sizeof course->program},
                       NULL, 0) == -EINPROGRESS
               ? -EINPROGRESS
               : 0;
  case PHASE_ADDING_PROGRAM:
    return add_program(course);
  case PHASE_LISTING:
    return list_next_process(course);
  default:
    return settle(course);
  }
}

static int source_open(struct sample_source *source, struct error *error) {
  struct course *course = course_of(source);
  int result = open_step(course, error);
  if (result < 0)
    return result;
  if (++course->phase < PHASE_OPEN)
    return -EAGAIN;
  source_wake(source);
  return 0;
}

static int source_stop(struct sample_source *source) {
  struct prober *prober = &course_of(source)->prober;
  prober->is_stopping = true;
  probe_files_drop_processes(prober);
  probe_groups_tick(prober, clock_now_ns());
  return sampler->stop(source);
}

// The capture ends only once its probes are out of the target.
static int source_close(struct sample_source *source) {
  struct course *course = course_of(source);
  struct prober *prober = &course->prober;
  prober->is_stopping = true;
  helper_call_cancel(&course->call);
  helper_call_cancel(&course->calibration);
  close_all(&course->calibration_fds);
  helper_waiter_stop(&prober->waiter);
  probe_files_drop_processes(prober);
  if (prober->control)
    probe_groups_tick(prober, clock_now_ns());
  if (prober->links.count)
    return -EINPROGRESS;
  int result = sampler->close(source);
  if (result < 0)
    return result;
  if (prober->mode->close)
    prober->mode->close(prober);
  probe_files_free(prober);
  for (size_t i = 0; i < PROGRAM_FILES; i++)
    module_unref(course->program_files[i]);
  thread_list_free(course->threads);
  job_free(course->doorbell_job);
  bpf_system_unmap(course->doorbell_consumed, (size_t)getpagesize());
  bpf_system_unmap(course->doorbell_produced, (size_t)getpagesize());
  bpf_system_unmap(prober->control, sizeof *prober->control);
  close_all(&prober->fds);
  return 0;
}

void prober_start(const struct sonde_host *host, struct sonde_call *call,
                  const sonde_ProfileRequest *request, const char *program, struct probe_mode *mode,
                  const void *options) {
  mode->type = (struct source_type){
      .name = mode->name,
      .size = course_offset() + offsetof(struct course, prober) + mode->size,
      .init = source_init,
      .open = source_open,
      .read = source_read,
      .stop = source_stop,
      .close = source_close,
      .set_runtime_plan = sampler->set_runtime_plan,
  };
  capture_start(host, call,
                &(struct capture_plan){request, {&mode->type}, &(struct start){program, options}});
}
