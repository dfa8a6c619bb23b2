// qXfer: the documents that gdb reads in pieces.
#include "bridges/gdb/state.h"

#include "base/text.h"
#include <errno.h>

static int make_features(struct bridge *bridge) {
  register_file_describe(&bridge->registers, &bridge->document);
  return 0;
}

static int make_local(struct bridge *bridge, sonde_DebugLocalKind kind) {
  uint8_t bytes[4 * KIB];
  ssize_t got =
      debugger_get(bridge->debugger, (struct local){kind, bridge->tid}, bytes, sizeof bytes);
  buffer_append(&bridge->document, bytes, (size_t)MAX(got, 0));
  return (int)MIN(got, 0);
}

static int make_auxiliary_vector(struct bridge *bridge) {
  return make_local(bridge, sonde_DebugLocalKind_DEBUG_AUXILIARY_VECTOR);
}

static int make_signal_info(struct bridge *bridge) {
  return make_local(bridge, sonde_DebugLocalKind_DEBUG_SIGNAL_INFO);
}

static int make_program_path(struct bridge *bridge) {
  const struct debug_module *program = debugger_program(bridge->debugger);
  if (program)
    buffer_append_text(&bridge->document, program->described.file.path);
  return program ? 0 : -ENOENT;
}

static int thread_put(void *context, uint64_t type, struct cursor payload) {
  struct bridge *bridge = context;
  struct buffer *xml = &bridge->document;
  sonde_DebugInvocation thread;
  if (type != sonde_DebugRecord_DEBUG_RECORD_INVOCATION)
    return 0;
  if (!record_decode(payload, sonde_DebugInvocation_fields, &thread))
    return -EPROTO;
  buffer_append_text(xml, "<thread id='");
  gdb_put_thread(bridge, xml, thread.tid);
  buffer_append_text(xml, "' name='");
  text_make_printable(thread.name);
  for (const char *at = thread.name; *at; at++)
    if (strchr("<>&'\"", *at))
      buffer_printf(xml, "&#%d;", *at);
    else if (strncmp(at, "\xef\xbf\xbe", 3) == 0 || strncmp(at, "\xef\xbf\xbf", 3) == 0)
      at += 2; // valid UTF-8, but no character of XML
    else
      buffer_append_byte(xml, (uint8_t)*at);
  buffer_append_text(xml, "'/>");
  return 0;
}

static int make_threads(struct bridge *bridge) {
  bridge->reads_thread_list = true;
  buffer_append_text(&bridge->document, "<threads>");
  int result = bridge->debugger->is_over
                   ? 0
                   : debugger_list(bridge->debugger, sonde_DebugMethod_DEBUG_LIST_INVOCATIONS,
                                   &(sonde_DebugInvocationQuery){0}, thread_put, bridge);
  buffer_append_text(&bridge->document, "</threads>");
  return result;
}

static int document_send(struct bridge *bridge, struct cursor *body,
                         int (*make)(struct bridge *bridge)) {
  while (cursor_left(body) && cursor_u8(body) != ':')
    continue;
  uint64_t offset = packet_number(body);
  packet_expect(body, ",");
  uint64_t size = packet_number(body);
  struct buffer *document = &bridge->document;
  // One that can change must be the same for all its pieces.
  if (!offset || make != make_threads) {
    buffer_clear(document);
    int result = make(bridge);
    if (result < 0 || document->failed)
      return result < 0 ? result : -ENOMEM;
  }
  size_t left = document->size - (size_t)MIN(offset, document->size);
  size_t part = (size_t)MIN(MIN(size, left), LIMIT_GDB_PACKET_BYTES / 2 - 1);
  buffer_append_byte(&bridge->reply, part < left ? 'm' : 'l');
  if (part)
    buffer_append(&bridge->reply, document->data + offset, part);
  return 0;
}

int gdb_transfer(struct bridge *bridge, struct cursor *body) {
  static const struct {
    const char *prefix;
    int (*make)(struct bridge *bridge);
  } documents[] = {
      {"threads:read:", make_threads},       {"features:read:", make_features},
      {"auxv:read:", make_auxiliary_vector}, {"exec-file:read:", make_program_path},
      {"siginfo:read:", make_signal_info},
  };
  for (size_t i = 0; i < ARRAY_SIZE(documents); i++)
    if (packet_accept(body, documents[i].prefix))
      return document_send(bridge, body, documents[i].make);
  return GDB_UNSUPPORTED;
}
