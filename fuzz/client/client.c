// The input is all that a broken agent says, to the real client library and the real capture. It is
// queued on a socket that keeps packets apart, so that each read gets one piece, and an answer can
// follow its request. Then the agent hangs up, so no wait may last.
#include "base/clock.h"
#include "base/log.h"
#include "capture/quality.h"
#include "fuzz/harness.h"
#include "fuzz/input.h"
#include "lib/transport.h"
#include "recorder/history.h"
#include "recorder/listing.h"
#include "recorder/recorders.h"
#include <assert.h>
#include <errno.h>

#define ADDRESS "unix:stand-in"

// The linker puts these in place of the real ones.
int open_agent(const struct address *address, struct transport *transport,
               struct error *error) __asm__("__wrap_transport_open");
const struct interrupts *catch_nothing(void) __asm__("__wrap_interrupts_catch");
const char *unknown_boot_id(void) __asm__("__wrap_boot_id");

static struct cursor script;
static int agent_fd = -1;

const struct interrupts *catch_nothing(void) {
  static const struct interrupts none = {.fd = -1};
  return &none;
}

// So no module is taken for a file of this machine.
const char *unknown_boot_id(void) {
  return "";
}

// A step is a kind and a piece. Kind 0 is raw bytes; any other is a frame with a true size.
static void take_step(struct buffer *bytes) {
  struct frame frame = {.kind = cursor_u8(&script) % (FRAME_END + 1)};
  if (frame.kind) {
    frame.flags = cursor_u8(&script);
    frame.status = cursor_u8(&script);
    frame.service = cursor_u8(&script);
    frame.method = cursor_u8(&script);
    frame.id = cursor_u8(&script);
  }
  struct cursor body = input_piece(&script);
  frame.body = body.at;
  frame.size = (uint32_t)cursor_left(&body);
  if (frame.kind)
    frame_append(bytes, frame);
  else
    buffer_append(bytes, frame.body, frame.size);
}

int open_agent(const struct address *address UNUSED, struct transport *transport,
               struct error *error UNUSED) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
    abort();
  *transport = (struct transport){.fd = ends[0]};
  agent_fd = ends[1];
  AUTO_BUFFER struct buffer bytes = {0};
  while (cursor_left(&script)) {
    bool joins_next = *script.at & 0x80;
    take_step(&bytes);
    if (!bytes.size || (joins_next && cursor_left(&script)))
      continue;
    if (send(agent_fd, bytes.data, bytes.size, MSG_DONTWAIT) < 0)
      break;
    buffer_clear(&bytes);
  }
  shutdown(agent_fd, SHUT_WR);
  return 0;
}

static void begin(const uint8_t *data, size_t size) {
  script = cursor_make(data, size);
  // Without these there is no cache of kernel symbols to write, and no server to ask.
  unsetenv("HOME");
  unsetenv("XDG_CACHE_HOME");
  unsetenv("DEBUGINFOD_URLS");
  log_set_level(LOG_LEVEL_ERROR);
}

static void check_ended(const struct client_call *call) {
  assert(call->is_done && (call->result == 0 ? call->has_replied : call->result < 0));
  assert(call->result == 0 || (call->error.message[0] && text_is_printable(call->error.message)));
}

static int take_data(void *context, const uint8_t *data, size_t size) {
  const struct client_call *call = context;
  assert(call->has_replied && !call->is_done);
  return memchr(data, '!', size) ? -EIO : 0;
}

struct listener {
  struct client *client;
  unsigned depth;
};

// May make a call of its own, through which its frame must stay as it was.
static void handle(void *context, const char *service, const struct frame *frame) {
  struct listener *listener = context;
  assert(text_is_printable(service));
  AUTO_BUFFER struct buffer body = {0};
  buffer_append(&body, frame->body, frame->size);
  if (frame->method % 2 && listener->depth < 3) {
    struct client_call ping = {.method = sonde_SessionMethod_SESSION_PING};
    listener->depth++;
    client_call(listener->client, &ping);
    listener->depth--;
    check_ended(&ping);
  }
  assert(bytes_equal(&body, frame->body, frame->size));
  if (frame->kind == FRAME_REQUEST)
    client_reply(listener->client, frame, NULL, NULL);
}

// A plain call, a download, an upload and one that is given up, all at once.
static void make_calls(struct client *client) {
  sonde_ProfileStarted started;
  sonde_ProfileTotals totals;
  struct client_call calls[] = {
      {.service = "sampler", .reply_type = sonde_ProfileStarted_fields, .reply = &started},
      {.end_type = sonde_ProfileTotals_fields,
       .end = &totals,
       .received = take_data,
       .context = &calls[1]},
      {.received = take_data, .context = &calls[2], .passed_fd = &agent_fd},
      {.received = take_data, .context = &calls[3]},
  };
  for (size_t i = 0; i < ARRAY_SIZE(calls); i++)
    client_start(client, &calls[i]);
  if (client_wait_for_reply(client, &calls[2]) == 0)
    client_upload(client, &calls[2], "data", 4);
  client_abandon(client, &calls[3]);
  for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
    client_wait(client, &calls[i]);
    check_ended(&calls[i]);
  }
}

static void run_calls(const uint8_t *data, size_t size) {
  begin(data, size);
  struct listener listener = {0};
  struct error error;
  if (client_connect(ADDRESS, NULL, &listener.client, &error) == 0) {
    client_on_request(listener.client, handle, &listener);
    make_calls(listener.client);
  } else {
    assert(error.message[0] && text_is_printable(error.message));
  }
  client_close(listener.client);
  fd_close(&agent_fd);
}

// As `sonde record` does it, up to the named profile and its statistics.
static void run_capture(const uint8_t *data, size_t size) {
  begin(data, size);
  struct capture capture = {.request.target = {.pids_count = 1, .pids = {1}},
                            .command = (char *const[]){NULL},
                            .times = size % 3};
  if (capture_start(&capture, ADDRESS, NULL, &(struct error){0}) == 0) {
    while (capture_step(&capture, NULL, 1000))
      continue;
    check_ended(&capture.call);
    struct quality quality;
    AUTO_PROFILE struct profile *profile = capture_build_profile(&capture, &quality);
    if (profile) {
      assert(profile_total(profile) == capture.recording.weighted_count);
      AUTO_BUFFER struct buffer text = {0};
      quality_write_json(&quality, &text);
      quality_advise(&quality);
    }
  }
  capture_free(&capture);
  fd_close(&agent_fd);
}

static void check_lines(char *text) {
  for (char *line; (line = strsep(&text, "\n"));)
    assert(text_is_printable(line));
}

static void list_recorders(struct client *client) {
  CLEANUP(recorders_free) struct recorders recorders = {0};
  struct error error;
  int result = recorders_list(client, &recorders, &error);
  assert(result == 0 || (error.message[0] && text_is_printable(error.message)));
  AUTO_JSON_BUILDER struct json_builder json = {json_object_new_array()};
  AUTO_FREE char *text = NULL;
  size_t size;
  FILE *out = open_memstream(&text, &size);
  if (!out)
    abort();
  for (size_t i = 0; i < recorders.count; i++) {
    recorder_print(&recorders.all[i], out);
    recorder_add_json(&recorders.all[i], &json);
  }
  fclose(out);
  check_lines(text);
}

static void dump_history(struct client *client, struct history_request request) {
  CLEANUP(history_free) struct history history = {0};
  struct error error;
  if (history_fetch(client, &request, &history, &error) < 0) {
    assert(error.message[0] && text_is_printable(error.message));
    return;
  }
  json_object *statistics = json_tokener_parse(buffer_text(&history.statistics));
  assert(json_object_get_uint64(json_object_object_get(statistics, "weighted_samples")) ==
         profile_total(history.profile));
  json_object_put(statistics);
  AUTO_FREE char *warnings = strdup(buffer_text(&history.warnings));
  check_lines(warnings);
}

// As `sonde recorder list` and then `dump`.
static void run_recorder(const uint8_t *data, size_t size) {
  begin(data, size);
  struct client *client;
  if (client_connect(ADDRESS, NULL, &client, &(struct error){0}) == 0) {
    list_recorders(client);
    dump_history(client, (struct history_request){.window.last_ns = size % 3 * 60 * NS_PER_S,
                                                  .times = size % 3});
    client_close(client);
  }
  fd_close(&agent_fd);
}

HARNESS_OF_PARTS({'c', run_calls}, {'p', run_capture}, {'r', run_recorder})
