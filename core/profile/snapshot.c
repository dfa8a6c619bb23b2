#include "profile/snapshot.h"

#include "base/clock.h"
#include "helper/call.h"
#include "profile/pipeline.h"

TRACER_DEFINE(SNAPSHOT_TRACER_NAME, snapshot_tracer)

static struct snapshot *snapshot_of(struct list *link) {
  return CONTAINER_OF(link, struct snapshot, link);
}

void snapshots_init(struct snapshots *snapshots, struct sample_source *source) {
  *snapshots = (struct snapshots){source};
  list_init(&snapshots->answered);
  for (size_t i = 0; i < LIMIT_SNAPSHOT_TRACERS; i++) {
    snapshots->tracers[i].owner = snapshots;
    list_init(&snapshots->tracers[i].asked);
  }
}

void snapshot_free(struct snapshots *snapshots, struct snapshot *snapshot) {
  snapshots->count--;
  list_remove(&snapshot->link);
  free(snapshot->stack);
  free(snapshot);
}

static void snapshot_settle(struct snapshots *snapshots, struct snapshot *snapshot, int result) {
  snapshot->answer.result = result;
  list_remove(&snapshot->link);
  list_append(&snapshots->answered, &snapshot->link);
  source_wake(snapshots->source);
}

static void tracer_close(struct snapshot_tracer *tracer) {
  LIST_FOR_EACH (link, &tracer->asked)
    snapshot_settle(tracer->owner, snapshot_of(link), -EPIPE);
  tracer_link_close(tracer->link);
  tracer->link = NULL;
}

void snapshots_close(struct snapshots *snapshots) {
  for (size_t i = 0; i < LIMIT_SNAPSHOT_TRACERS; i++)
    tracer_close(&snapshots->tracers[i]);
  LIST_FOR_EACH (link, &snapshots->answered)
    snapshot_free(snapshots, snapshot_of(link));
}

static int snapshot_fill(struct snapshot *snapshot, const struct snapshot_answer *answer,
                         size_t stack_size) {
  snapshot->answer = *answer;
  if (!stack_size)
    return answer->result;
  if (!(snapshot->stack = malloc(stack_size)))
    return -ENOMEM;
  memcpy(snapshot->stack, answer + 1, stack_size);
  snapshot->stack_size = stack_size - answer->runtime_size;
  return answer->result;
}

static void tracer_receive(void *context, const struct tracer_message *message) {
  struct snapshot_tracer *tracer = context;
  struct snapshots *snapshots = tracer->owner;
  tracer->is_stuck = false;
  if (!message) {
    tracer_close(tracer);
    return;
  }
  const struct snapshot_answer *answer = message->body;
  snapshots->cost_ns += answer->cost_ns;
  source_charge_child(snapshots->source, answer->cost_ns);
  LIST_FOR_EACH (link, &tracer->asked) {
    struct snapshot *snapshot = snapshot_of(link);
    if (snapshot->id == message->id) {
      snapshot_settle(snapshots, snapshot,
                      snapshot_fill(snapshot, answer, message->size - sizeof *answer));
      break;
    }
  }
}

// A process keeps to one tracer, which may still be following one of its calls.
struct snapshot *snapshots_ask(struct snapshots *snapshots, struct snapshot_request request) {
  struct snapshot_tracer *tracer = &snapshots->tracers[request.pid % LIMIT_SNAPSHOT_TRACERS];
  struct tracker *tracker = snapshots->source->tracker;
  const struct thread *thread =
      tracker_find_thread(tracker, request.tid) ?: tracker_find_thread(tracker, request.pid);
  if (thread)
    tracker_find_runtime(tracker, thread, &request.plan);
  struct snapshot *snapshot = malloc(sizeof *snapshot);
  if (!snapshot)
    return NULL;
  *snapshot =
      (struct snapshot){.id = ++snapshots->last_id, .asked_ns = clock_now_ns(), .request = request};
  snapshots->count++;
  int result = tracer->is_stuck ? -ETIMEDOUT
               : tracer->link
                   ? 0
                   : tracer_link_spawn(SNAPSHOT_TRACER_NAME, tracer_receive, tracer, &tracer->link);
  if (result < 0) {
    snapshot_settle(snapshots, snapshot, result);
  } else {
    list_append(&tracer->asked, &snapshot->link);
    tracer_link_send(
        tracer->link,
        (struct tracer_message){.id = snapshot->id, .body = &request, .size = sizeof request});
  }
  return snapshot;
}

void snapshots_expire(struct snapshots *snapshots, uint64_t age_ns) {
  uint64_t now_ns = clock_now_ns();
  for (size_t i = 0; i < LIMIT_SNAPSHOT_TRACERS; i++) {
    struct snapshot_tracer *tracer = &snapshots->tracers[i];
    while (!list_is_empty(&tracer->asked) &&
           now_ns - snapshot_of(tracer->asked.next)->asked_ns >= age_ns) {
      tracer->is_stuck = true;
      snapshot_settle(snapshots, snapshot_of(tracer->asked.next), -ETIMEDOUT);
    }
  }
}

struct snapshot *snapshots_first(struct snapshots *snapshots) {
  if (list_is_empty(&snapshots->answered) && snapshots->count)
    snapshots_expire(snapshots, LIMIT_HELPER_DEADLINE_MS * NS_PER_MS);
  return list_is_empty(&snapshots->answered) ? NULL : snapshot_of(snapshots->answered.next);
}

struct raw_sample snapshot_raw(const struct snapshot *snapshot) {
  const struct snapshot_answer *answer = &snapshot->answer;
  struct raw_sample raw = {
      {answer->state == sonde_ThreadState_THREAD_RUNNING ? SAMPLE_RUNNING : SAMPLE_BLOCKED,
       .pid = snapshot->request.pid, .tid = snapshot->request.tid, .time_ns = answer->time_ns},
      answer->is_native ? USER_STATE_NATIVE : USER_STATE_32_BIT,
      {answer->registers, snapshot->stack, snapshot->stack_size},
      answer->stack_is_full};
  if (snapshot->stack) {
    raw.runtime = snapshot->stack + snapshot->stack_size;
    raw.runtime_size = (size_t)answer->runtime_size;
  }
  if (raw.header.kind == SAMPLE_BLOCKED)
    raw.header.blocked.state = answer->state;
  return raw;
}
