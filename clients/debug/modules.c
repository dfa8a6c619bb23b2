#include "debug/modules.h"

#include "base/bounds.h"
#include "base/text.h"
#include "proto/symbols.pb.h"
#include "symbols/debug_section.h"
#include <dwarf.h>
#include <errno.h>

struct debug_module *debug_module_new(struct client *client, const sonde_DebugModule *described) {
  struct debug_module *module = calloc(1, sizeof *module);
  if (!module)
    return NULL;
  module->client = client;
  module->described = *described;
  sonde_Module *file = &module->described.file;
  text_make_printable(file->path);
  text_make_printable(file->problem);
  text_from_bytes_hex(module->build_id, file->build_id.bytes, file->build_id.size);
  return module;
}

static void dwarf_copy_free(struct dwarf_copy *copy) {
  dwarf_end(copy->dwarf);
  elf_end(copy->elf);
  blob_free(&copy->bytes);
}

void debug_module_free(struct debug_module *module) {
  source_free(module->source);
  dwarf_copy_free(&module->own);
  dwarf_copy_free(&module->shared);
  free(module);
}

struct room {
  uint8_t *at;
  size_t left;
};

static int room_fill(void *context, const uint8_t *data, size_t size) {
  struct room *room = context;
  if (size > room->left)
    return -EPROTO;
  room->at = mempcpy(room->at, data, size);
  room->left -= size;
  return 0;
}

ssize_t debug_module_read(const struct debug_module *module, bool debug_file, uint64_t offset,
                          void *out, size_t size) {
  struct room room = {out, size};
  sonde_ReadModuleRequest request = {.module = module->described.file.id,
                                     .debug_file = debug_file,
                                     .offset = offset,
                                     .size = size};
  int result = client_call(module->client,
                           &(struct client_call){.service = "symbols",
                                                 .method = sonde_SymbolsMethod_SYMBOLS_READ_MODULE,
                                                 .request_type = sonde_ReadModuleRequest_fields,
                                                 .request = &request,
                                                 .received = room_fill,
                                                 .context = &room});
  return result < 0 ? result : (ssize_t)(size - room.left);
}

static struct source *module_source(struct debug_module *module) {
  static const struct naming_options options = {.source_lines = true};
  const sonde_Module *file = &module->described.file;
  struct recorded_module recorded = {
      file->id,   file->kind,       file->path,   module->build_id, file->problem,    file->boot_id,
      file->size, file->debug_size, file->device, file->inode,      file->modified_ns};
  if (!module->source)
    module->source = source_open(module->client, &recorded, &options);
  else
    source_refresh(module->source, &recorded);
  return module->source;
}

size_t debug_module_name(struct debug_module *module, uint64_t address, struct frame_name *names,
                         size_t capacity) {
  const struct source *source = module ? module_source(module) : NULL;
  if (source && source->names)
    return module_names_lookup(source->names, address, names, capacity);
  const char *name = source && source->perf_map ? perf_map_lookup(source->perf_map, address) : NULL;
  names[0] = (struct frame_name){name ? name : "[unknown]", "", "", .is_unnamed = !name};
  return 1;
}

static int read_exactly(void *context, bool debug_file, uint64_t offset, void *out, size_t size) {
  ssize_t got = debug_module_read(context, debug_file, offset, out, size);
  return got < 0 ? (int)got : (size_t)got == size ? 0 : -ENODATA;
}

static int read_file(void *context, uint64_t offset, void *out, size_t size) {
  return read_exactly(context, false, offset, out, size);
}

static int read_debug_file(void *context, uint64_t offset, void *out, size_t size) {
  return read_exactly(context, true, offset, out, size);
}

// Variables lead all over the DWARF, so unlike naming, this takes the whole file.
static void dwarf_copy_open(struct dwarf_copy *copy, struct elf_image *image) {
  uint64_t size = image ? file_bytes_size(image->file) : 0;
  if (!size || size > LIMIT_DEBUG_FILE_BYTES || size != (size_t)size ||
      !(copy->bytes.data = malloc((size_t)size)) ||
      file_bytes_read(image->file, 0, copy->bytes.data, (size_t)size) < 0)
    return;
  elf_version(EV_CURRENT);
  copy->elf = elf_memory((char *)copy->bytes.data, (size_t)size);
  copy->dwarf = copy->elf ? dwarf_begin_elf(copy->elf, DWARF_C_READ, NULL) : NULL;
}

Dwarf *debug_module_dwarf(struct debug_module *module) {
  const sonde_Module *file = &module->described.file;
  if (module->has_sought_dwarf || file->kind != sonde_ModuleKind_MODULE_FILE)
    return module->own.dwarf;
  module->has_sought_dwarf = true;
  CLEANUP(module_files_free) struct module_files files = {0};
  struct module_source source = {file->path,
                                 module->build_id,
                                 -1,
                                 {file->size, read_file, module},
                                 {file->debug_size, read_debug_file, module}};
  if (module_files_open(&files, &source, NULL) < 0)
    return NULL;
  struct elf_image *image = files.binary;
  if (!debug_section_exists(image, "info")) {
    module_files_find_debug(&files);
    image = files.debug;
  }
  if (!debug_section_exists(image, "info"))
    return NULL;
  module_files_find_shared(&files, image);
  dwarf_copy_open(&module->own, image);
  dwarf_copy_open(&module->shared, files.shared);
  if (module->own.dwarf && module->shared.dwarf)
    dwarf_setalt(module->own.dwarf, module->shared.dwarf);
  return module->own.dwarf;
}

bool dwarf_next_root(Dwarf *dwarf, Dwarf_CU **unit, Dwarf_Die *root) {
  while (dwarf && dwarf_get_units(dwarf, *unit, unit, NULL, NULL, root, NULL) == 0)
    if (root->addr && dwarf_tag(root) == DW_TAG_compile_unit)
      return true;
  return false;
}

bool debug_module_unit(struct debug_module *module, uint64_t address, Dwarf_Die *root) {
  Dwarf *dwarf = module ? debug_module_dwarf(module) : NULL;
  for (Dwarf_CU *unit = NULL; dwarf_next_root(dwarf, &unit, root);)
    if (dwarf_haspc(root, address) > 0)
      return true;
  return false;
}
