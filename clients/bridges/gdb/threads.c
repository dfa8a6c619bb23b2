// The packets that list, name and choose threads, for a debugger that does not read the XML list.
#include "bridges/gdb/state.h"

#include "base/text.h"
#include <errno.h>

void gdb_put_thread(struct bridge *bridge, struct buffer *out, uint32_t tid) {
  if (bridge->has_processes)
    buffer_printf(out, "p%x.", bridge->debugger->pid);
  buffer_printf(out, "%x", tid);
}

int gdb_choose_thread(struct bridge *bridge, struct cursor *body) {
  uint8_t purpose = cursor_u8(body);
  uint32_t tid = packet_thread(body);
  if (tid && !debugger_has_thread(bridge->debugger, tid))
    return -ESRCH;
  if (tid && purpose == 'g')
    bridge->tid = tid;
  return 0;
}

int gdb_check_thread(struct bridge *bridge, struct cursor *body) {
  return debugger_has_thread(bridge->debugger, packet_thread(body)) ? 0 : -ESRCH;
}

int gdb_current_thread(struct bridge *bridge, struct cursor *body) {
  if (cursor_left(body))
    return GDB_UNSUPPORTED;
  buffer_append_text(&bridge->reply, "QC");
  gdb_put_thread(bridge, &bridge->reply, bridge->tid);
  return 0;
}

int gdb_first_threads(struct bridge *bridge, struct cursor *body) {
  bridge->listed_threads = 0;
  return gdb_more_threads(bridge, body);
}

int gdb_more_threads(struct bridge *bridge, struct cursor *body UNUSED) {
  const struct debugger *debugger = bridge->debugger;
  struct buffer *reply = &bridge->reply;
  while (!debugger->is_over && bridge->listed_threads < debugger->tid_count &&
         reply->size < LIMIT_GDB_PACKET_BYTES / 4) {
    buffer_append_byte(reply, reply->size ? ',' : 'm');
    gdb_put_thread(bridge, reply, debugger->tids[bridge->listed_threads++]);
  }
  if (!reply->size)
    buffer_append_byte(reply, 'l');
  return 0;
}

static int name_put(void *context, uint64_t type, struct cursor payload) {
  sonde_DebugInvocation thread;
  if (type != sonde_DebugRecord_DEBUG_RECORD_INVOCATION)
    return 0;
  if (!record_decode(payload, sonde_DebugInvocation_fields, &thread))
    return -EPROTO;
  text_make_printable(thread.name);
  packet_put_hex(context, thread.name, strlen(thread.name));
  return 0;
}

int gdb_put_thread_name(struct bridge *bridge, uint32_t tid) {
  return debugger_list(bridge->debugger, sonde_DebugMethod_DEBUG_LIST_INVOCATIONS,
                       &(sonde_DebugInvocationQuery){.tid = tid}, name_put, &bridge->reply);
}

int gdb_thread_name(struct bridge *bridge, struct cursor *body) {
  uint32_t tid = packet_thread(body);
  // gdb would show the name twice.
  if (bridge->reads_thread_list)
    return GDB_UNSUPPORTED;
  int result = tid ? gdb_put_thread_name(bridge, tid) : -ESRCH;
  return result == 0 && !bridge->reply.size ? GDB_UNSUPPORTED : result;
}
