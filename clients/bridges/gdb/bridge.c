#include "bridges/gdb/bridge.h"

#include "base/file.h"
#include "bridges/gdb/state.h"
#include <errno.h>
#include <stdio.h>

static bool mentions(const struct cursor *body, const char *feature) {
  return memmem(body->at, cursor_left(body), feature, strlen(feature));
}

static int supported(struct bridge *bridge, struct cursor *body) {
  bridge->has_processes = mentions(body, "multiprocess+");
  bridge->has_swbreak = mentions(body, "swbreak+");
  bridge->has_exec_events = mentions(body, "exec-events+");
  bridge->has_no_resumed = mentions(body, "no-resumed+");
  buffer_printf(&bridge->reply,
                "PacketSize=%x;QStartNoAckMode+;QPassSignals+;vContSupported+;swbreak+;"
                "qXfer:features:read+;qXfer:auxv:read+;qXfer:exec-file:read+;qXfer:threads:read+;"
                "qXfer:siginfo:read+;QProgramSignals+%s%s",
                LIMIT_GDB_PACKET_BYTES, bridge->has_processes ? ";multiprocess+" : "",
                bridge->has_exec_events ? ";exec-events+" : "");
  return 0;
}

static int skip_acks(struct bridge *bridge, struct cursor *body UNUSED) {
  bridge->skips_acks = true;
  return 0;
}

static int was_attached(struct bridge *bridge, struct cursor *body UNUSED) {
  buffer_append_text(&bridge->reply, bridge->debugger->is_launched ? "0" : "1");
  return 0;
}

// Only lldb asks these two.
static int describe_host(struct bridge *bridge, struct cursor *body UNUSED) {
  char triple[64];
  int length = snprintf(triple, sizeof triple, "%s-unknown-linux-gnu", bridge->debugger->cpu->name);
  buffer_append_text(&bridge->reply, "triple:");
  packet_put_hex(&bridge->reply, triple, (size_t)length);
  buffer_append_text(&bridge->reply, ";ostype:linux;ptrsize:8;endian:little;");
  return 0;
}

static int describe_process(struct bridge *bridge, struct cursor *body) {
  if (cursor_left(body))
    return GDB_UNSUPPORTED;
  buffer_printf(&bridge->reply, "pid:%x;", bridge->debugger->pid);
  return describe_host(bridge, body);
}

static int list_actions(struct bridge *bridge, struct cursor *body UNUSED) {
  buffer_append_text(&bridge->reply, "vCont;c;C;s;S;r");
  return 0;
}

static int kill_silently(struct bridge *bridge, struct cursor *body) {
  bridge->sends_no_reply = true;
  return gdb_kill(bridge, body);
}

static const struct {
  const char *prefix;
  gdb_handler *handle;
} packets[] = {
    {"m", gdb_read_memory},
    {"Z", gdb_insert_point},
    {"z", gdb_remove_point},
    {"vCont;", gdb_resume},
    {"vCont?", list_actions},
    {"g", gdb_read_registers},
    {"G", gdb_write_registers},
    {"p", gdb_read_register},
    {"P", gdb_write_register},
    {"M", gdb_write_memory},
    {"X", gdb_write_binary},
    {"H", gdb_choose_thread},
    {"T", gdb_check_thread},
    {"?", gdb_last_stop},
    {"D", gdb_detach},
    {"k", kill_silently},
    {"vKill", gdb_kill},
    {"vFile:", gdb_file},
    {"qXfer:", gdb_transfer},
    {"qSupported", supported},
    {"qAttached", was_attached},
    {"qC", gdb_current_thread},
    {"qfThreadInfo", gdb_first_threads},
    {"qsThreadInfo", gdb_more_threads},
    {"qThreadExtraInfo,", gdb_thread_name},
    {"qThreadStopInfo", gdb_thread_stop},
    {"qHostInfo", describe_host},
    {"qProcessInfo", describe_process},
    {"QPassSignals:", gdb_pass_signals},
    {"QProgramSignals:", gdb_program_signals},
    {"qGetTLSAddr:", gdb_thread_local_address},
    {"QStartNoAckMode", skip_acks},
};

static void packet_handle(struct bridge *bridge, struct cursor body) {
  int result = GDB_UNSUPPORTED;
  for (size_t i = 0; i < ARRAY_SIZE(packets); i++)
    if (packet_accept(&body, packets[i].prefix)) {
      result = packets[i].handle(bridge, &body);
      break;
    }
  if (result == 0 && (body.failed || bridge->reply.failed))
    result = -EINVAL;
  if (result < 0)
    buffer_clear(&bridge->reply);
  if (result < 0 && result != GDB_UNSUPPORTED)
    buffer_printf(&bridge->reply, "E%02x", -result & 0xff);
  else if (result == 0 && !bridge->reply.size)
    buffer_append_text(&bridge->reply, "OK");
}

struct link {
  int input_fd, output_fd;
  struct buffer input, body, last_body, output, last_sent;
  bool is_closed;
};

static void link_free(struct link *link) {
  buffer_free(&link->input);
  buffer_free(&link->body);
  buffer_free(&link->last_body);
  buffer_free(&link->output);
  buffer_free(&link->last_sent);
}

static void link_reply(struct link *link, struct bridge *bridge) {
  buffer_clear(&link->last_sent);
  packet_append_reply(&link->last_sent, &bridge->reply);
  buffer_append(&link->output, link->last_sent.data, link->last_sent.size);
  buffer_clear(&bridge->reply);
}

// While the process is stopped, only gdb can have anything to say.
static void link_exchange(struct link *link, struct bridge *bridge) {
  link->is_closed |= file_write_all(link->output_fd, link->output.data, link->output.size) < 0;
  buffer_clear(&link->output);
  struct pollfd input = {link->input_fd, POLLIN};
  if (link->is_closed)
    return;
  // gdb's pipe is a socket, on which a blocked read also wakes whenever gdb takes a reply.
  if (bridge->is_running)
    debugger_poll(bridge->debugger, &input, -1);
  else
    poll(&input, 1, -1);
  if (!input.revents)
    return;
  uint8_t *room = buffer_reserve(&link->input, LIMIT_GDB_PACKET_BYTES);
  ssize_t got = room ? read(link->input_fd, room, LIMIT_GDB_PACKET_BYTES) : 0;
  link->input.size += (size_t)MAX(got, 0);
  link->is_closed = got == 0 || (got < 0 && errno != EINTR && errno != EAGAIN);
}

// While the agent is being reached, gdb loses patience: it sends its packet again, and asks again
// for the reply. It would take a second reply for that to its next packet.
static enum packet_kind link_take(struct link *link, const struct bridge *bridge) {
  struct buffer *body = &link->body, *last = &link->last_body;
  for (;;) {
    enum packet_kind kind = packet_take(&link->input, body);
    if (bridge->skips_acks)
      return kind;
    bool is_repeat = kind == PACKET_WHOLE && body->size && body->size == last->size &&
                     memcmp(body->data, last->data, body->size) == 0;
    if (link->output.size && (is_repeat || kind == PACKET_RESEND))
      continue;
    if (kind == PACKET_WHOLE) {
      buffer_clear(last);
      buffer_append(last, body->data, body->size);
    }
    return kind;
  }
}

static int link_serve(struct link *link, struct bridge *bridge) {
  struct debugger *debugger = bridge->debugger;
  while (!link->is_closed) {
    enum packet_kind kind = link_take(link, bridge);
    if (kind == PACKET_TOO_LONG)
      return ERROR(&debugger->error, -EMSGSIZE, "gdb sent a packet of more than %u bytes",
                   LIMIT_GDB_PACKET_BYTES);
    if (!bridge->skips_acks && (kind == PACKET_WHOLE || kind == PACKET_CORRUPT))
      buffer_append_byte(&link->output, kind == PACKET_WHOLE ? '+' : '-');
    if (kind == PACKET_RESEND && !bridge->skips_acks)
      buffer_append(&link->output, link->last_sent.data, link->last_sent.size);
    if (kind == PACKET_WHOLE && !bridge->is_running) {
      bridge->sends_no_reply = false;
      packet_handle(bridge, cursor_make(link->body.data, link->body.size));
      if (!bridge->is_running && !bridge->sends_no_reply)
        link_reply(link, bridge);
      buffer_clear(&bridge->reply);
    }
    if (bridge->is_running && gdb_check_stop(bridge, kind == PACKET_INTERRUPT))
      link_reply(link, bridge);
    if (debugger->call.is_done && !debugger->end.has_exited && !bridge->has_detached)
      return ERROR(&debugger->error, -ECONNRESET, "%s",
                   debugger->call.result < 0 ? debugger->call.error.message
                                             : "the agent has detached, as it is shutting down");
    if (kind == PACKET_INCOMPLETE)
      link_exchange(link, bridge);
  }
  return 0;
}

static void bridge_free(struct bridge **bridge) {
  if (!*bridge)
    return;
  buffer_free(&(*bridge)->reply);
  buffer_free(&(*bridge)->document);
  free((*bridge)->points);
  free((*bridge)->stops);
  free((*bridge)->files);
  free(*bridge);
}

int gdb_serve(struct debugger *debugger, int input_fd, int output_fd) {
  CLEANUP(bridge_free) struct bridge *bridge = calloc(1, sizeof *bridge);
  CLEANUP(link_free) struct link link = {input_fd, output_fd};
  if (!bridge || !debugger->tid_count)
    return ERROR(&debugger->error, -ENOMEM, "out of memory");
  signal(SIGPIPE, SIG_IGN);
  bridge->debugger = debugger;
  bridge->stop_signals = bridge->agent_stop_signals = debugger->options.stop_signals;
  bridge->tid = debugger_has_thread(debugger, debugger->pid) ? debugger->pid : debugger->tids[0];
  bridge->last_stop.tid = bridge->tid;
  uint8_t telling[REGISTER_SET_BYTES] = {0};
  struct local set = {sonde_DebugLocalKind_DEBUG_REGISTER_SET,
                      .number = debugger->cpu->telling_set};
  for (size_t i = 0; i < debugger->tid_count; i++) {
    set.tid = debugger->tids[i];
    if (debugger_get(debugger, set, telling, sizeof telling) > 0)
      break;
  }
  register_file_init(&bridge->registers, debugger->cpu, telling);
  return link_serve(&link, bridge);
}
