// Each line of the input is one of gdb's packets, given to the real bridge. The debugger behind it
// is a stand-in, in which each resumption stops at once. The target's memory, registers, files and
// thread names are what follows a form feed in the input, or else the whole input. The target is
// x86-64, unless the input begins with an empty line.
#include "base/text.h"
#include "bridges/gdb/bridge.h"
#include "bridges/gdb/packet.h"
#include "fuzz/harness.h"
#include "fuzz/input.h"
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>

static struct cursor contents;
static bool owes_stop;

static ssize_t contents_read(uint64_t offset, void *out, size_t size) {
  if (offset >= cursor_left(&contents))
    return -EFAULT;
  memset(out, 0, size);
  memcpy(out, contents.at + offset, MIN(size, cursor_left(&contents) - offset));
  return (ssize_t)size;
}

ssize_t debug_module_read(const struct debug_module *module UNUSED, bool debug_file UNUSED,
                          uint64_t offset, void *out, size_t size) {
  return contents_read(offset, out, size);
}

uint64_t debug_module_export(struct debug_module *module UNUSED, const char *name UNUSED) {
  return 1;
}

ssize_t debugger_get(struct debugger *debugger UNUSED, struct local local, void *out, size_t size) {
  return contents_read(local.address, out, size);
}

int debugger_read(struct debugger *debugger UNUSED, uint64_t address, void *out, size_t size) {
  return contents_read(address, out, size) < 0 ? -EFAULT : 0;
}

int debugger_set(struct debugger *debugger UNUSED, struct local local UNUSED,
                 const void *data UNUSED, size_t size UNUSED) {
  return 0;
}

int debugger_call(struct debugger *debugger UNUSED, sonde_DebugMethod method, void *request UNUSED,
                  void *reply) {
  owes_stop |= method == sonde_DebugMethod_DEBUG_RESUME || method == sonde_DebugMethod_DEBUG_STEP;
  if (method == sonde_DebugMethod_DEBUG_ADD_BREAKPOINT)
    ((sonde_DebugBreakpoint *)reply)->id = 1;
  return 0;
}

int debugger_list(struct debugger *debugger UNUSED, sonde_DebugMethod method UNUSED,
                  void *request UNUSED, record_handler *handler, void *context) {
  sonde_DebugInvocation thread = {.tid = 1};
  AUTO_FREE char *name = input_text(contents.at, cursor_left(&contents));
  TEXT_COPY(thread.name, name);
  AUTO_BUFFER struct buffer record = {0};
  message_append(&record, sonde_DebugInvocation_fields, &thread);
  return handler(context, sonde_DebugRecord_DEBUG_RECORD_INVOCATION,
                 cursor_make(record.data, record.size));
}

bool debugger_next_event(struct debugger *debugger UNUSED, struct debug_event *event) {
  if (!owes_stop)
    return false;
  owes_stop = false;
  event->type = sonde_DebugRecord_DEBUG_RECORD_STOPPED;
  event->stop = (sonde_DebugStop){.reason = sonde_DebugStopReason_DEBUG_STOP_BREAKPOINT,
                                  .invocation.tid = 1,
                                  .breakpoints_count = 1,
                                  .breakpoints = {1}};
  return true;
}

void debugger_poll(struct debugger *debugger UNUSED, struct pollfd *other, int timeout_ms UNUSED) {
  other->revents = POLLIN;
}

int debugger_suspend(struct debugger *debugger UNUSED) {
  return 0;
}

int debugger_detach(struct debugger *debugger) {
  debugger->is_over = true;
  return 0;
}

int debugger_kill(struct debugger *debugger) {
  return debugger_detach(debugger);
}

bool debugger_has_thread(const struct debugger *debugger UNUSED, uint32_t tid) {
  return tid == 1 || tid == 2;
}

struct debug_module *debugger_program(const struct debugger *debugger) {
  return debugger->modules[0];
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  bool is_aarch64 = size && data[0] == '\n';
  const uint8_t *form_feed = memchr(data, '\f', size);
  contents = cursor_make(data, size);
  if (form_feed) {
    size = (size_t)(form_feed - data);
    cursor_take(&contents, size + 1);
  }
  owes_stop = false;
  AUTO_BUFFER struct buffer packets = {0};
  AUTO_BUFFER struct buffer line = {0};
  for (size_t i = 0; i < size; i++) {
    if (data[i] != '\n') {
      buffer_append_byte(&line, data[i]);
      continue;
    }
    packet_append(&packets, &line);
    buffer_clear(&line);
  }
  buffer_append(&packets, line.data, line.size); // what is left tests the framing
  AUTO_CLOSE int input_fd = memfd_create("packets", 0);
  AUTO_CLOSE int output_fd = open("/dev/null", O_WRONLY);
  if (pwrite(input_fd, packets.data, packets.size, 0) < 0)
    abort();
  static struct debug_module program = {.described.file.path = "/a", .is_loaded = true};
  static struct debug_module library = {.described = {.file.path = "/libc.so.6", .bias = 0x1000},
                                        .is_loaded = true};
  struct debugger debugger = {.pid = 1,
                              .cpu = is_aarch64 ? &target_aarch64 : &target_x86_64,
                              .modules = (struct debug_module *[]){&program, &library},
                              .module_count = 2,
                              .tids = (uint32_t[]){1, 2},
                              .tid_count = 2};
  gdb_serve(&debugger, input_fd, output_fd);
  return 0;
}
