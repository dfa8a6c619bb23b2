#include "base/clock.h"
#include "check/requests.h"
#include "check/rules.h"

static void check_services(struct trial *trial, const sonde_HelloReply *hello) {
  for (size_t i = 0; i < hello->services_count; i++) {
    const sonde_Service *service = &hello->services[i];
    if (!service->name[0] || !service->id || service->id > UINT16_MAX || !service->version)
      trial_fail(trial, "the service '%s' has number %u and version %u", service->name, service->id,
                 service->version);
    for (const sonde_Service *other = hello->services; other < service; other++)
      if (other->id == service->id || strcmp(other->name, service->name) == 0)
        trial_fail(trial, "the services '%s' and '%s' share a name or a number", other->name,
                   service->name);
  }
}

static void hello_reply(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  if (!peer_open(&peer, trial))
    return;
  const sonde_HelloReply *hello = &peer.hello;
  if (hello->version != PROTOCOL_VERSION || !hello->rights || !hello->max_calls ||
      hello->max_body_bytes < LIMIT_FRAME_BODY_BYTES)
    trial_fail(trial, "it has version %u, rights %#x, %u calls and bodies of %u bytes",
               hello->version, hello->rights, hello->max_calls, hello->max_body_bytes);
  check_services(trial, hello);
}

static void hello_version(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  if (!peer_connect(&peer, trial))
    return;
  sonde_HelloRequest hello = peer_usual_hello(&peer);
  hello.max_version = trial_pick(trial, 1000, 1000000);
  if (!peer_await_hello(&peer, peer_ask_hello(&peer, hello, 0)))
    return;
  if (peer.hello.version < hello.min_version || peer.hello.version > hello.max_version) {
    trial_fail(trial, "a client of versions %u to %u got version %u", hello.min_version,
               hello.max_version, peer.hello.version);
  } else if (peer_connect(&peer, trial)) {
    hello.min_version = hello.max_version;
    peer_ask_hello(&peer, hello, 0);
    peer_expect_close(&peer, sonde_Status_UNAVAILABLE);
  }
}

static void hello_first(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  if (peer_connect(&peer, trial))
    peer_expect_close(&peer, sonde_Status_PROTOCOL);
}

static void hello_size(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  if (!peer_connect(&peer, trial))
    return;
  sonde_HelloRequest hello = peer_usual_hello(&peer);
  if (!peer_await_hello(&peer, peer_ask_hello(&peer, hello, LIMIT_HELLO_BODY_BYTES)) ||
      !peer_connect(&peer, trial))
    return;
  peer_ask_hello(&peer, hello, LIMIT_HELLO_BODY_BYTES + 1);
  peer_expect_close(&peer, sonde_Status_PROTOCOL);
}

static void hello_token(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  if (!trial->subject->token[0]) {
    trial_skip(trial, "only TCP has a token");
  } else if (peer_connect(&peer, trial)) {
    sonde_HelloRequest hello = peer_usual_hello(&peer);
    hello.token.bytes[trial_pick(trial, 0, hello.token.size - 1U)] ^= 1;
    peer_ask_hello(&peer, hello, 0);
    peer_expect_close(&peer, sonde_Status_UNAUTHENTICATED);
  }
}

static void hello_once(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  struct frame reply;
  if (peer_open(&peer, trial) &&
      peer_await(&peer, peer_ask_hello(&peer, peer_usual_hello(&peer), 0), sonde_Status_INVALID,
                 &reply))
    peer_settle(&peer);
}

static void hello_deadline(struct trial *trial) {
  if (trial->subject->is_quick) {
    trial_skip(trial, "it takes %u s, and --quick was given", LIMIT_HELLO_MS / 1000);
    return;
  }
  AUTO_PEER struct peer peer = {0};
  uint64_t start_ns = clock_now_ns();
  if (!peer_connect(&peer, trial))
    return;
  peer.deadline_ns += LIMIT_HELLO_MS * NS_PER_MS;
  struct frame last;
  if (!peer_next(&peer, &last) || !peer_judge_last(&peer, &last, sonde_Status_DEADLINE))
    return;
  // The agent has its own clock, and may have read it a little before it accepted.
  uint64_t waited_ms = (clock_now_ns() - start_ns) / NS_PER_MS;
  if (waited_ms < LIMIT_HELLO_MS / 10 * 9)
    trial_fail(trial, "the session was closed after %u ms", (unsigned)waited_ms);
}

const struct rule hello_rules[] = {
    {"hello.reply", "hello gives the version, rights, limits and distinct services", hello_reply},
    {"hello.version", "a common version is chosen, or the session is closed", hello_version},
    {"hello.first", "any other first frame closes the session", hello_first},
    {"hello.size", "a hello may have 512 bytes, and no more", hello_size},
    {"hello.token", "a wrong token closes the session", hello_token},
    {"hello.once", "a second hello is refused, and the session goes on", hello_once},
    {"hello.deadline", "a silent peer is closed after 10 s", hello_deadline},
    {0},
};
