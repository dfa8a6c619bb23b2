#include "profile/long_wait.h"

#include "base/clock.h"
#include "base/hash.h"
#include <stdio.h>

// Limit: wakers' stacks that await their waits. Past it: the oldest is counted as `wakers_lost`.
#define LIMIT_WALL_WAKERS 8192U
// Limit: the time for which a waker's stack awaits its wait. Past it: the same.
#define LIMIT_WALL_WAKER_S 60U

// A copy of the frames outlasts the start of a new segment, which a held stack would not.
struct waker {
  struct list link;
  uint64_t key, time_ns;
  uint32_t pid, tid;
  bool has_come;
  struct stack stack;
};

void long_waits_init(struct long_waits *waits, struct sample_source *source,
                     struct profile_stream *stream) {
  sonde_ProfileStarted *description = &source->description;
  uint64_t wanted_ns = source->request->longer_than_ns ?: DEFAULT_LONGER_THAN_MS * NS_PER_MS;
  description->longer_than_ns = MIN(wanted_ns, (uint64_t)INT64_MAX);
  description->has_wakers = source->measures_waits;
  size_t size = strlen(description->notice);
  if (!description->has_wakers)
    snprintf(description->notice + size, sizeof description->notice - size,
             "%swaits have no wakers or kernel frames without the BPF source", size ? "; " : "");
  *waits = (struct long_waits){source->tracker, stream, description->longer_than_ns, UINT64_MAX,
                               UINT64_MAX};
  list_init(&waits->order);
}

static uint64_t key_of(uint32_t tid, uint64_t since_ns) {
  return hash_u64(since_ns) + tid;
}

static void waker_free(struct long_waits *waits, struct waker *waker) {
  if (!waker)
    return;
  table_remove(&waits->wakers, waker->key);
  list_remove(&waker->link);
  for (size_t i = 0; i < waker->stack.count; i++)
    module_unref(waker->stack.frames[i].module);
  free(waker->stack.frames);
  free(waker);
}

void long_waits_free(struct long_waits *waits) {
  LIST_FOR_EACH (link, &waits->order)
    waker_free(waits, CONTAINER_OF(link, struct waker, link));
  table_free(&waits->wakers);
}

void long_waits_expect_waker(struct long_waits *waits, const struct sample_header *header) {
  uint64_t key = key_of(header->waker.wakee_tid, header->waker.since_ns);
  if (table_get(&waits->wakers, key))
    return;
  LIST_FOR_EACH (link, &waits->order) {
    struct waker *oldest = CONTAINER_OF(link, struct waker, link);
    if (waits->wakers.count < LIMIT_WALL_WAKERS &&
        oldest->time_ns + LIMIT_WALL_WAKER_S * NS_PER_S > header->time_ns)
      break;
    waker_free(waits, oldest);
  }
  struct waker *waker = calloc(1, sizeof *waker);
  if (!waker || table_put(&waits->wakers, key, waker) < 0) {
    free(waker);
    return;
  }
  *waker = (struct waker){.key = key, header->time_ns, header->pid, header->tid};
  list_append(&waits->order, &waker->link);
}

void long_waits_add_waker(struct long_waits *waits, const struct sample *sample) {
  const struct stack *stack = &sample->stack;
  struct waker *waker = table_get(
      &waits->wakers, key_of(sample->header.waker.wakee_tid, sample->header.waker.since_ns));
  if (!waker || waker->has_come)
    return;
  waker->has_come = true;
  struct unwind_frame *frames = stack->count ? malloc(stack->count * sizeof *frames) : NULL;
  waker->stack = (struct stack){frames, frames ? stack->count : 0,
                                frames ? stack->truncation : TRUNCATION_NOT_SEEN};
  for (size_t i = 0; i < waker->stack.count; i++) {
    frames[i] = stack->frames[i];
    module_ref(frames[i].module);
  }
  if (stack->warning)
    profile_stream_warn(waits->stream, stack->warning, 1);
}

bool long_waits_lack_waker(const struct long_waits *waits, const struct sample_header *header) {
  const struct waker *waker = table_get(&waits->wakers, key_of(header->tid, header->wait.since_ns));
  return waker && !waker->has_come;
}

// Cuts the wait to the capture, and to its long part. False if it has none.
static bool describe(const struct long_waits *waits, struct long_wait *wait,
                     sonde_ProfileWait *message) {
  if (wait->end_ns <= waits->start_ns || wait->start_ns >= waits->stop_ns)
    return false;
  uint64_t key = wait->start_ns | 1;
  wait->began_earlier |= wait->start_ns < waits->start_ns;
  wait->start_ns = MAX(wait->start_ns, waits->start_ns);
  wait->woken_ns = MIN(MAX(wait->woken_ns, wait->start_ns), wait->end_ns);
  if (wait->woken_ns < wait->start_ns + waits->longer_than_ns) {
    wait->began_earlier &= wait->woken_ns == wait->start_ns;
    wait->start_ns = wait->woken_ns;
    wait->woken_ns = wait->end_ns;
    wait->state = sonde_ThreadState_THREAD_RUNNABLE;
    wait->cause = wait->was_throttled ? sonde_WaitCause_WAIT_CAUSE_THROTTLING : wait->cause;
  }
  *message = (sonde_ProfileWait){.state = wait->state,
                                 .duration_ns = wait->woken_ns - wait->start_ns,
                                 .runnable_ns = wait->end_ns - wait->woken_ns,
                                 .cause = wait->cause,
                                 .began_earlier = wait->began_earlier,
                                 .is_unfinished = wait->is_unfinished,
                                 .key = wait->may_repeat ? key : 0,
                                 .was_throttled = wait->was_throttled};
  return wait->woken_ns >= wait->start_ns + waits->longer_than_ns;
}

void long_waits_send(struct long_waits *waits, uint32_t pid, uint32_t tid, struct long_wait wait,
                     struct held_stack stack) {
  sonde_ProfileWait message;
  if (!describe(waits, &wait, &message))
    return;
  struct wait_side waiter = {tracker_thread(waits->tracker, pid, tid), stack};
  profile_stream_add_long_wait(waits->stream, &message, wait.start_ns, waiter,
                               (struct wait_side){0});
}

static struct wait_side side_of_waker(struct long_waits *waits, const struct waker *waker) {
  struct thread *thread = waker->tid ? tracker_find_thread(waits->tracker, waker->tid) : NULL;
  return (struct wait_side){thread && thread->process->pid == waker->pid ? thread : NULL,
                            waker->has_come ? profile_stream_hold(waits->stream, &waker->stack)
                                            : (struct held_stack){0}};
}

void long_waits_send_sample(struct long_waits *waits, const struct sample *sample,
                            struct held_stack stack) {
  const struct measured_wait *measured = &sample->header.wait;
  if (!measured->is_long)
    return;
  struct waker *waker = table_get(&waits->wakers, key_of(sample->header.tid, measured->since_ns));
  struct long_wait wait = {measured->first_ns,
                           measured->woken_ns,
                           sample->header.time_ns,
                           measured->state,
                           measured->cause,
                           measured->began_earlier,
                           .was_throttled = measured->was_throttled,
                           .may_repeat = measured->may_repeat};
  sonde_ProfileWait message;
  if (describe(waits, &wait, &message)) {
    struct wait_side waiter = {
        sample->thread, stack.epoch ? stack : profile_stream_hold(waits->stream, &sample->stack)};
    struct wait_side other = {0};
    if (message.state == sonde_ThreadState_THREAD_RUNNABLE)
      message.cause = wait.was_throttled ? sonde_WaitCause_WAIT_CAUSE_THROTTLING
                                         : sonde_WaitCause_WAIT_CAUSE_BUSY_CPU;
    else if (waker)
      other = side_of_waker(waits, waker);
    else
      profile_stream_warn(waits->stream, "wakers_lost", measured->has_waker);
    // The second stack may have filled the table, and so have made the stream start over.
    if (other.stack.epoch > waiter.stack.epoch)
      waiter.stack = profile_stream_hold(waits->stream, &sample->stack);
    profile_stream_add_long_wait(waits->stream, &message, wait.start_ns, waiter, other);
  }
  waker_free(waits, waker);
}
