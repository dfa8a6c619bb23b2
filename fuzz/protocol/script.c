// An input is one byte of setup and then steps. A step's first byte has the step in its low five
// bits and the client in the next two.
#include "fuzz/protocol/script.h"

#include "base/clock.h"
#include "fuzz/harness.h"
#include "fuzz/protocol/agent.h"
#include "fuzz/protocol/messages.h"
#include "fuzz/protocol/peer.h"
#include "fuzz/protocol/specimen.h"
#include "proto/rights.h"
#include "proto/session.pb.h"
#include <fcntl.h>
#include <inttypes.h>

enum {
  PEERS = 4,
  SCRIPT_TURNS = 2000,
  STEP_TURNS = 64,
  LAST_ROUNDS = 2000,
  LAST_WAIT_S = 120,
  // For a step that does nothing to a closed client, and so can be taken to learn its size.
  CLIENT_ONLY = -1,
};

typedef void step_function(struct peer *peer, struct cursor *script);

static struct peer peers[PEERS];
static unsigned turn_count;
static size_t backend_count;

static bool turn(void) {
  bool has_moved = false;
  turn_count++;
  for (struct peer *peer = peers; peer < peers + PEERS; peer++)
    has_moved |= !peer->is_holding && peer_send(peer, SIZE_MAX);
  has_moved |= agent_turn();
  for (struct peer *peer = peers; peer < peers + PEERS; peer++)
    has_moved |= !peer->is_stalled && peer_receive(peer, SIZE_MAX);
  return has_moved;
}

static void settle(void) {
  for (int i = 0; i < STEP_TURNS && turn(); i++)
    continue;
}

// Mostly one of the client's unfinished calls, counted from the newest.
static uint32_t choose_id(const struct peer *peer, struct cursor *script) {
  uint8_t choice = cursor_u8(script);
  size_t count = peer->oracle.call_count;
  if (choice >= 0xf0 || !count)
    return peer->next_id - choice % 16U;
  return peer->oracle.calls[count - 1 - choice % count].request.id;
}

// The modules are counted from the end, so that a new built-in backend changes few inputs.
static size_t choose_backend(struct cursor *script) {
  uint8_t choice = cursor_u8(script);
  return choice >= 0xe0 ? backend_count - 1 - choice % 2 : choice % 16U % backend_count;
}

static void queue_request(struct peer *peer, struct cursor *script, uint8_t flags, unsigned times) {
  size_t index = choose_backend(script);
  const struct sonde_backend *backend = agent_registry.backends[index];
  uint8_t choice = cursor_u8(script);
  if (!backend->method_count)
    return;
  const struct sonde_method *method = backend_method(backend, (uint16_t)(choice + 1));
  if (!method)
    method = &backend->methods[choice % backend->method_count];
  struct bytes body = {0};
  message_build(&body, method->request_type, script);
  for (; times--; peer->next_id += 2)
    peer_queue(peer, (struct frame){(uint32_t)body.size, FRAME_REQUEST, flags, 0,
                                    (uint16_t)(index + 1), method->id, peer->next_id, body.data});
  bytes_free(&body);
}

static void step_request(struct peer *peer, struct cursor *script) {
  queue_request(peer, script, 0, 1);
}

static void step_request_many(struct peer *peer, struct cursor *script) {
  uint8_t choice = cursor_u8(script);
  queue_request(peer, script, 0, choice < 0xf0 ? choice % 4U + 2 : LIMIT_SESSION_CALLS + 1);
}

static void step_pass_fd(struct peer *peer, struct cursor *script) {
  uint8_t choice = cursor_u8(script);
  if (peer->transport == TRANSPORT_UNIX && peer->out && !peer->passing) {
    struct file *ends[2];
    pipe_new(ends);
    peer->passing = ends[!(choice & 1)];
    peer->passing->flags |= choice & 2 ? O_NONBLOCK : 0;
    file_unref(ends[choice & 1]);
  }
  queue_request(peer, script, choice & 4 ? 0 : FRAME_FLAG_FD, 1);
}

static void step_cancel(struct peer *peer, struct cursor *script) {
  peer_queue(peer, (struct frame){.kind = FRAME_CANCEL, .id = choose_id(peer, script)});
}

static void step_credit(struct peer *peer, struct cursor *script) {
  uint32_t id = choose_id(peer, script);
  peer_queue_credit(peer, id, (uint32_t)script_number(script));
}

static void step_upload(struct peer *peer, struct cursor *script) {
  static const uint8_t zeros[LIMIT_FRAME_BODY_BYTES];
  uint32_t id = choose_id(peer, script);
  uint64_t size = script_number(script);
  peer_queue(peer, (struct frame){(uint32_t)MIN(size, sizeof zeros), size ? FRAME_DATA : FRAME_END,
                                  .id = id, .body = zeros});
}

static void step_answer(struct peer *peer, struct cursor *script) {
  uint8_t choice = cursor_u8(script);
  size_t count = peer->oracle.question_count;
  uint16_t status = choice & 0x80 ? cursor_u8(script) : 0;
  struct bytes body = {0};
  // This type starts with a number, as the answer to a compile does.
  message_build(&body, status ? sonde_Failure_fields : sonde_HelloRequest_fields, script);
  peer_queue(peer, (struct frame){(uint32_t)body.size, FRAME_REPLY, 0, status,
                                  .id = count ? peer->oracle.questions[choice % count] : choice,
                                  .body = body.data});
  bytes_free(&body);
}

static void step_any_frame(struct peer *peer, struct cursor *script) {
  struct frame frame = {.kind = cursor_u8(script) % 8};
  frame.service = cursor_u8(script) % 16;
  frame.method = cursor_u8(script) % 32;
  frame.id = choose_id(peer, script);
  peer->next_id += 2;
  frame.size = cursor_u8(script) % 64U;
  frame.body = cursor_take(script, frame.size);
  if (frame.body)
    peer_queue(peer, frame);
}

// Changes a byte of the newest frame that has not been sent.
static void step_mutate(struct peer *peer, struct cursor *script) {
  size_t size = peer->outbox.size - MIN(peer->last_frame, peer->outbox.size);
  uint8_t place = cursor_u8(script), bits = cursor_u8(script);
  if (size)
    peer->outbox.data[peer->last_frame + place % size] ^= bits;
}

static void step_send_some(struct peer *peer, struct cursor *script) {
  uint8_t size = cursor_u8(script);
  peer->is_holding = size;
  peer_send(peer, size);
}

static void step_read_some(struct peer *peer, struct cursor *script) {
  uint64_t size = script_number(script);
  peer->is_stalled = size;
  if (size)
    peer_receive(peer, size);
}

static void step_connect(struct peer *peer, struct cursor *script) {
  uint8_t choice = cursor_u8(script);
  peer_connect(peer, (choice >> 5 & 3) % TRANSPORT_COUNT, choice & RIGHTS_ALL);
  if (!(choice & 0x80))
    peer_queue_hello(peer);
}

static void step_disconnect(struct peer *peer, struct cursor *script) {
  if (cursor_u8(script) & 1)
    peer_close_output(peer);
  else
    peer_close(peer);
}

// Up to a minute. Only so many timers run on time; the rest find that the clock has jumped.
static void step_wait(struct peer *peer UNUSED, struct cursor *script) {
  uint8_t choice = cursor_u8(script);
  uint64_t end_ns = kernel.now_ns + (NS_PER_MS << choice % 17);
  for (unsigned wakes = choice / 17; wakes-- && kernel.now_ns < end_ns; settle())
    agent_sleep(end_ns);
  kernel.now_ns = MAX(kernel.now_ns, end_ns);
}

static void step_turn(struct peer *peer UNUSED, struct cursor *script UNUSED) {
  turn();
}

// Tasks are counted from the oldest, or with the top bit from the newest.
static void step_task(struct peer *peer UNUSED, struct cursor *script) {
  uint8_t choice = cursor_u8(script), action = cursor_u8(script);
  size_t place = choice % 128U % kernel.task_count;
  task_act(&kernel.tasks[choice & 0x80 ? kernel.task_count - 1 - place : place], action,
           cursor_u8(script));
}

static void step_trace_pages(struct peer *peer UNUSED, struct cursor *script) {
  kernel.trace_pages += cursor_u8(script) % 96U;
}

static struct fault choose_fault(struct cursor *script, int error) {
  uint8_t choice = cursor_u8(script);
  return (struct fault){choice % 128U, choice & 0x80 ? 8 : 1, error};
}

static void step_fail_allocation(struct peer *peer UNUSED, struct cursor *script) {
  kernel.allocation_fault = choose_fault(script, ENOMEM);
}

static void step_fail_call(struct peer *peer UNUSED, struct cursor *script) {
  static const int errors[] = {EMFILE, ENOMEM, EACCES, ENOENT, EIO, ENOSPC, EPERM, ENODEV};
  int error = errors[cursor_u8(script) % ARRAY_SIZE(errors)];
  kernel.call_fault = choose_fault(script, error);
}

static void step_shorten_transfers(struct peer *peer UNUSED, struct cursor *script) {
  uint8_t size = cursor_u8(script);
  kernel.transfer_limit = size ? size : SIZE_MAX;
}

static void step_shuffle(struct peer *peer UNUSED, struct cursor *script) {
  kernel.shuffle = cursor_u8(script);
}

// With a slow clock, every job runs out of its slice.
static void step_set_speed(struct peer *peer UNUSED, struct cursor *script) {
  kernel.tick_ns = NS_PER_US << cursor_u8(script) % 10;
}

static void step_shut_down(struct peer *peer UNUSED, struct cursor *script UNUSED) {
  trace("the agent is told to shut down");
  agent_shut_down();
}

static void step_register(struct peer *peer UNUSED, struct cursor *script) {
  specimen_register_flawed(cursor_u8(script));
}

// The corpus depends on these places. A new step takes one of the repeats at the end.
static const struct {
  step_function *take;
  int argument_bytes;
} steps[SCRIPT_STEP_KINDS] = {
    {step_request, CLIENT_ONLY},
    {step_request_many, CLIENT_ONLY},
    {step_pass_fd, CLIENT_ONLY},
    {step_cancel, CLIENT_ONLY},
    {step_credit, CLIENT_ONLY},
    {step_upload, CLIENT_ONLY},
    {step_answer, CLIENT_ONLY},
    {step_any_frame, CLIENT_ONLY},
    {step_mutate, CLIENT_ONLY},
    {step_send_some, CLIENT_ONLY},
    {step_read_some, CLIENT_ONLY},
    {step_connect, 1},
    {step_disconnect, 1},
    {step_wait, 1},
    {step_turn, 0},
    {step_task, 3},
    {step_trace_pages, 1},
    [SCRIPT_FAIL_ALLOCATION] = {step_fail_allocation, 1},
    [SCRIPT_FAIL_CALL] = {step_fail_call, 2},
    {step_shorten_transfers, 1},
    {step_shuffle, 1},
    {step_set_speed, 1},
    {step_shut_down, 0},
    {step_register, 1},
    {step_request, CLIENT_ONLY},
    {step_request, CLIENT_ONLY},
    {step_request, CLIENT_ONLY},
    {step_request, CLIENT_ONLY},
    {step_task, 3},
    {step_task, 3},
    {step_task, 3},
    {step_wait, 1},
};

void script_skip_step(struct cursor *script) {
  static struct peer nobody;
  size_t kind = cursor_u8(script) % SCRIPT_STEP_KINDS;
  if (steps[kind].argument_bytes == CLIENT_ONLY)
    steps[kind].take(&nobody, script);
  else
    cursor_take(script, (size_t)steps[kind].argument_bytes);
}

static void faults_end(void) {
  kernel.allocation_fault = kernel.call_fault = (struct fault){0};
  kernel.transfer_limit = SIZE_MAX;
  kernel.tick_ns = NS_PER_US;
  for (size_t i = 0; i < kernel.task_count; i++)
    kernel.tasks[i].is_stalled = false;
  for (struct peer *peer = peers; peer < peers + PEERS; peer++)
    peer->is_holding = peer->is_stalled = false;
}

static const struct peer *ask_for_answers(void) {
  const struct peer *owed = NULL;
  for (struct peer *peer = peers; peer < peers + PEERS; peer++) {
    const struct oracle *oracle = &peer->oracle;
    if (!peer_is_owed_answers(peer))
      continue;
    owed = peer;
    if (peer->outbox.size)
      continue;
    for (size_t i = 0; i < oracle->call_count; i++) {
      peer_queue(peer, (struct frame){.kind = FRAME_CANCEL, .id = oracle->calls[i].request.id});
      peer_queue_credit(peer, oracle->calls[i].request.id, MIB);
    }
    for (size_t i = 0; i < oracle->question_count; i++)
      peer_queue(peer, (struct frame){.kind = FRAME_REPLY,
                                      .status = sonde_Status_FAILED,
                                      .id = oracle->questions[i]});
  }
  return owed;
}

// A client that cancels its calls, and keeps reading, sees each of them end.
static void collect_answers(void) {
  uint64_t limit_ns = kernel.now_ns + LAST_WAIT_S * NS_PER_S;
  const struct peer *owed;
  for (int round = 0; (owed = ask_for_answers()); round++) {
    REQUIRE(kernel.now_ns < limit_ns && round < LAST_ROUNDS, "call %u never ends",
            owed->oracle.calls[0].request.id);
    size_t count = owed->oracle.call_count, bytes = owed->received_bytes;
    settle();
    // A stream that has used up its credit needs more, and not time.
    if (peer_is_owed_answers(owed) && owed->oracle.call_count == count &&
        owed->received_bytes - bytes < MIB) {
      agent_sleep(limit_ns);
      kernel.now_ns += (uint64_t)round * NS_PER_MS;
      settle();
    }
  }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  struct cursor script = cursor_make(data, size);
  messages_forget();
  agent_start(cursor_u8(&script));
  backend_count = agent_registry.count;
  turn_count = 0;
  for (struct peer *peer = peers; peer < peers + PEERS; peer++)
    *peer = (struct peer){0};
  // The first client starts with every right, and the second with those of a default agent.
  peer_connect(&peers[0], TRANSPORT_UNIX, RIGHTS_ALL);
  peer_connect(&peers[1], TRANSPORT_TCP,
               SONDE_RIGHT_STATUS | SONDE_RIGHT_PROFILE | SONDE_RIGHT_TRACE);
  peer_queue_hello(&peers[0]);
  peer_queue_hello(&peers[1]);
  for (int step = 0; step < SCRIPT_STEPS && turn_count < SCRIPT_TURNS && cursor_left(&script);
       step++) {
    uint8_t choice = cursor_u8(&script);
    steps[choice % SCRIPT_STEP_KINDS].take(&peers[choice >> 5 & 3], &script);
    if (!(choice & SCRIPT_HURRY))
      settle();
  }
  trace("the script is over");
  faults_end();
  settle();
  collect_answers();
  for (struct peer *peer = peers; peer < peers + PEERS; peer++)
    peer_close(peer);
  agent_stop();
  trace("digest %016" PRIx64, oracles_take_digest());
  return 0;
}
