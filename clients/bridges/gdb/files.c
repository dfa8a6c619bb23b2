// vFile: gdb reads the target's program, libraries and debug files by path. The agent serves
// modules and never paths, so each path is matched to a module of the process.
#include "bridges/gdb/state.h"

#include "base/array.h"
#include "base/log.h"
#include "base/text.h"
#include "elf/elf_file.h"
#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>

// Limit: entries of the loader's list. Past it: later ones are not listed.
#define LIMIT_GDB_LIBRARIES 4096U
// Limit: dynamic entries searched for the loader's list. Past it: no library is listed.
#define LIMIT_GDB_DYNAMIC_ENTRIES 1024U

enum {
  // The protocol's own numbers.
  FILE_NOT_FOUND = 2,
  FILE_BAD_DESCRIPTOR = 9,
  FILE_READ_ONLY = 30,
  FILE_FAILED = 9999,
  FILE_REGULAR_READABLE = 0100444,
};

// The start of the loader's `struct link_map`.
struct library {
  uint64_t bias, name, dynamic, next;
};

static bool target_text_is(struct bridge *bridge, uint64_t address, const char *text) {
  char found[PATH_MAX];
  size_t size = strlen(text) + 1;
  return size <= sizeof found && gdb_read(bridge, address, found, size) == 0 &&
         memcmp(found, text, size) == 0;
}

static uint64_t loader_bias(struct bridge *bridge) {
  Elf64_auxv_t entries[128];
  ssize_t size =
      debugger_get(bridge->debugger, (struct local){sonde_DebugLocalKind_DEBUG_AUXILIARY_VECTOR},
                   entries, sizeof entries);
  for (ssize_t i = 0; i < size / (ssize_t)sizeof *entries; i++)
    if (entries[i].a_type == AT_BASE)
      return entries[i].a_un.a_val;
  return 0;
}

static bool library_bias(struct bridge *bridge, uint64_t dynamic, const char *path,
                         uint64_t *bias) {
  Elf64_Dyn entry = {DT_NEEDED};
  for (size_t i = 0; entry.d_tag != DT_DEBUG; i++)
    if (entry.d_tag == DT_NULL || i == LIMIT_GDB_DYNAMIC_ENTRIES ||
        gdb_read(bridge, dynamic + i * sizeof entry, &entry, sizeof entry) < 0)
      return false;
  struct library library = {0};
  gdb_read(bridge, entry.d_un.d_ptr + sizeof(uint64_t), &library.next, sizeof library.next);
  for (size_t i = 0; library.next && i < LIMIT_GDB_LIBRARIES; i++) {
    if (gdb_read(bridge, library.next, &library, sizeof library) < 0)
      return false;
    *bias = library.bias;
    if (target_text_is(bridge, library.name, path))
      return true;
  }
  return false;
}

struct served_source {
  struct elf_source source;
  const struct debug_module *module;
};

static ssize_t served_read(struct elf_source *source, void *out, size_t size, uint64_t offset) {
  return debug_module_read(((struct served_source *)source)->module, false, offset, out, size);
}

size_t gdb_module_segments(const struct debug_module *module, Elf64_Phdr out[GDB_SEGMENTS]) {
  struct served_source served = {{served_read, file_serial_next()}, module};
  AUTO_ELF_FILE struct elf_file *file = NULL;
  if (!module || elf_file_open_source(&served.source, &file) < 0)
    return 0;
  size_t count = MIN(file->segment_count, GDB_SEGMENTS);
  memcpy(out, file->segments, count * sizeof *out);
  return count;
}

// gdb has its paths from the loader, which knows a file by the link that it opened.
static bool loaded_bias(struct bridge *bridge, const char *path, uint64_t *bias) {
  const struct debug_module *program = debugger_program(bridge->debugger);
  Elf64_Phdr headers[GDB_SEGMENTS];
  size_t count = gdb_module_segments(program, headers);
  for (size_t i = 0; i < count; i++) {
    uint64_t address = headers[i].p_vaddr + program->described.bias;
    if (headers[i].p_type == PT_INTERP && target_text_is(bridge, address, path)) {
      *bias = loader_bias(bridge);
      return true;
    }
    if (headers[i].p_type == PT_DYNAMIC && library_bias(bridge, address, path, bias))
      return true;
  }
  return false;
}

static struct open_file file_find(struct bridge *bridge, const char *path) {
  const struct debugger *debugger = bridge->debugger;
  bool is_maps = text_starts_with(path, "/proc/") && text_ends_with(path, "/maps");
  for (size_t i = 0; i < debugger->module_count; i++) {
    const struct debug_module *module = debugger->modules[i];
    char debug_name[sizeof module->build_id + 48];
    snprintf(debug_name, sizeof debug_name, "/usr/lib/debug/.build-id/%.2s/%s.debug",
             module->build_id, module->build_id + 2);
    if (module->is_loaded && (is_maps || strcmp(module->described.file.path, path) == 0))
      return (struct open_file){module, is_maps ? FILE_MAPS : FILE_MODULE};
    if (module->is_loaded && module->described.file.debug_size && strcmp(path, debug_name) == 0)
      return (struct open_file){module, FILE_DEBUG};
  }
  uint64_t bias;
  if (loaded_bias(bridge, path, &bias))
    for (size_t i = 0; i < debugger->module_count; i++)
      if (debugger->modules[i]->is_loaded && debugger->modules[i]->described.bias == bias)
        return (struct open_file){debugger->modules[i], FILE_MODULE};
  return (struct open_file){0};
}

static int file_fail(struct bridge *bridge, int error) {
  buffer_printf(&bridge->reply, "F-1,%x", error);
  return 0;
}

static int file_succeed(struct bridge *bridge, size_t result, const void *data) {
  buffer_printf(&bridge->reply, "F%zx%s", result, data ? ";" : "");
  if (data)
    buffer_append(&bridge->reply, data, result);
  return 0;
}

static int file_open(struct bridge *bridge, struct cursor *body) {
  AUTO_BUFFER struct buffer path = {0};
  packet_hex(body, &path);
  packet_expect(body, ",");
  if (packet_number(body))
    return file_fail(bridge, FILE_READ_ONLY);
  // Only gcore looks here. It then goes by the list of code below, and reports success.
  if (text_starts_with(buffer_text(&path), "/proc/") &&
      text_ends_with(buffer_text(&path), "/smaps"))
    log_error("gcore does not work through sonde: the file will lack the stacks and data");
  struct open_file file = file_find(bridge, buffer_text(&path));
  if (!file.module)
    return file_fail(bridge, FILE_NOT_FOUND);
  size_t number = 0;
  while (number < bridge->file_count && bridge->files[number].module)
    number++;
  if (ARRAY_RESERVE(bridge->files, bridge->file_capacity, number + 1) < 0)
    return file_fail(bridge, FILE_FAILED);
  bridge->file_count = MAX(bridge->file_count, number + 1);
  bridge->files[number] = file;
  return file_succeed(bridge, number, NULL);
}

// gdb looks here for the extent of the vDSO. Only the modules' code is listed.
static size_t maps_read(const struct debugger *debugger, uint64_t offset, void *out, size_t size) {
  AUTO_BUFFER struct buffer text = {0};
  for (size_t i = 0; i < debugger->module_count; i++) {
    const sonde_DebugModule *module = &debugger->modules[i]->described;
    if (debugger->modules[i]->is_loaded)
      buffer_printf(&text, "%" PRIx64 "-%" PRIx64 " r-xp %08" PRIx64 " 00:00 0 %s\n",
                    module->code_start, module->code_end, module->code_start - module->bias,
                    module->file.path);
  }
  size = offset < text.size ? MIN(size, text.size - (size_t)offset) : 0;
  if (size)
    memcpy(out, text.data + offset, size);
  return size;
}

// gdb reads a file a few KiB at a time, and mostly onwards.
static ssize_t module_read(struct bridge *bridge, const struct open_file *file, uint64_t offset,
                           void *out, size_t size) {
  struct read_ahead *ahead = &bridge->read_ahead;
  if (ahead->file.module != file->module || ahead->file.kind != file->kind ||
      offset - ahead->offset >= ahead->size || size > ahead->size - (offset - ahead->offset)) {
    bool is_onwards = offset - ahead->offset <= ahead->size;
    ssize_t got = debug_module_read(file->module, file->kind == FILE_DEBUG, offset, ahead->bytes,
                                    is_onwards ? sizeof ahead->bytes : size);
    ahead->file = *file;
    ahead->offset = offset;
    ahead->size = (size_t)MAX(got, 0);
    if (got < 0)
      return got;
  }
  size = MIN(size, ahead->size - (size_t)(offset - ahead->offset));
  memcpy(out, ahead->bytes + (offset - ahead->offset), size);
  return (ssize_t)size;
}

static int file_read(struct bridge *bridge, const struct open_file *file, struct cursor *body) {
  uint8_t bytes[LIMIT_GDB_PACKET_BYTES / 2 - 16];
  packet_expect(body, ",");
  uint64_t wanted = packet_number(body);
  packet_expect(body, ",");
  uint64_t offset = packet_number(body);
  size_t size = (size_t)MIN(wanted, sizeof bytes);
  ssize_t got = file->kind == FILE_MAPS ? (ssize_t)maps_read(bridge->debugger, offset, bytes, size)
                                        : module_read(bridge, file, offset, bytes, size);
  return got < 0 ? file_fail(bridge, FILE_FAILED) : file_succeed(bridge, (size_t)got, bytes);
}

static int file_status(struct bridge *bridge, const struct open_file *file) {
  const sonde_Module *described = &file->module->described.file;
  struct __attribute__((packed)) {
    uint32_t device, inode, mode, links, uid, gid, special;
    uint64_t size, block_size, blocks;
    uint32_t accessed, modified, changed;
  } status = {
      .inode = htobe32(described->id * 2 + (file->kind == FILE_DEBUG)),
      .mode = htobe32(FILE_REGULAR_READABLE),
      .size = htobe64(file->kind == FILE_DEBUG ? described->debug_size : described->size),
      .modified = htobe32((uint32_t)(described->modified_ns / 1000000000)),
  };
  return file_succeed(bridge, sizeof status, &status);
}

int gdb_file(struct bridge *bridge, struct cursor *body) {
  if (packet_accept(body, "setfs:"))
    return file_succeed(bridge, 0, NULL);
  if (packet_accept(body, "open:"))
    return file_open(bridge, body);
  bool is_read = packet_accept(body, "pread:"), is_status = packet_accept(body, "fstat:");
  if (!is_read && !is_status && !packet_accept(body, "close:"))
    return GDB_UNSUPPORTED;
  uint64_t number = packet_number(body);
  if (number >= bridge->file_count || !bridge->files[number].module)
    return file_fail(bridge, FILE_BAD_DESCRIPTOR);
  struct open_file *file = &bridge->files[number];
  if (is_read || is_status)
    return is_read ? file_read(bridge, file, body) : file_status(bridge, file);
  file->module = NULL;
  return file_succeed(bridge, 0, NULL);
}
