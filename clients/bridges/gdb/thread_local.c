// qGetTLSAddr: where one thread has a thread-local variable, such as errno.
//
// The blocks of the modules that were loaded at the start lie at fixed distances from the thread
// pointer. Those of later modules are allocated lazily, and are not found here.
#include "bridges/gdb/state.h"

#include <errno.h>
#include <inttypes.h>

// The ABI puts the program's own block first.
static int program_distance(struct bridge *bridge, uint64_t *distance) {
  const struct debug_module *program = debugger_program(bridge->debugger);
  Elf64_Phdr headers[GDB_SEGMENTS];
  size_t count = gdb_module_segments(program, headers);
  for (size_t i = 0; i < count; i++)
    if (headers[i].p_type == PT_TLS) {
      uint64_t header = bridge->registers.cpu->thread_header_bytes, bytes = headers[i].p_memsz;
      uint64_t start = headers[i].p_vaddr, mask = MAX(headers[i].p_align, 1) - 1;
      *distance = header ? header + ((start - header) & mask) : bytes + (-(start + bytes) & mask);
      return 0;
    }
  return -ENOENT;
}

// glibc tells debuggers where its `struct link_map` keeps the distance.
static int library_distance(struct bridge *bridge, uint64_t link_map, uint64_t *distance) {
  const struct debugger *debugger = bridge->debugger;
  uint64_t address = 0;
  for (size_t i = 0; !address && i < debugger->module_count; i++)
    if (strstr(debugger->modules[i]->described.file.path, "/libc.so"))
      address = debug_module_export(debugger->modules[i], "_thread_db_link_map_l_tls_offset");
  struct {
    uint32_t bits, count, offset;
  } field;
  if (!address || gdb_read(bridge, address, &field, sizeof field) < 0 ||
      gdb_read(bridge, link_map + field.offset, distance, sizeof *distance) < 0)
    return -ENOENT;
  return (int64_t)*distance > 0 ? 0 : -ENOENT;
}

int gdb_thread_local_address(struct bridge *bridge, struct cursor *body) {
  uint32_t tid = packet_thread(body);
  packet_expect(body, ",");
  uint64_t offset = packet_number(body);
  packet_expect(body, ",");
  uint64_t link_map = packet_number(body), distance = 0, pointer = 0;
  uint8_t set[REGISTER_SET_BYTES] = {0};
  const struct target_cpu *cpu = bridge->registers.cpu;
  const struct cpu_register *holder = register_by_name(&bridge->registers, cpu->thread_pointer);
  struct local local = {sonde_DebugLocalKind_DEBUG_REGISTER_SET, tid, .number = holder->set};
  if (body->failed || debugger_get(bridge->debugger, local, set, sizeof set) < 0)
    return -EINVAL;
  register_load(holder, set, (uint8_t *)&pointer);
  int result = !pointer   ? -ENOENT
               : link_map ? library_distance(bridge, link_map, &distance)
                          : program_distance(bridge, &distance);
  if (result == 0)
    buffer_printf(&bridge->reply, "%" PRIx64,
                  pointer + (cpu->thread_header_bytes ? distance : -distance) + offset);
  return result;
}
