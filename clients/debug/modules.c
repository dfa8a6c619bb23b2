#include "debug/modules.h"

#include "base/text.h"
#include "lib/room.h"
#include "proto/symbols.pb.h"
#include "symbols/debug_section.h"
#include <dwarf.h>
#include <errno.h>

// Limit: a file that is read for its DWARF. Past it: it has no variables or lines to break on.
#define LIMIT_DEBUG_FILE_BYTES (UINT64_C(4) << 30)

struct debug_module *debug_module_new(struct client *client, const sonde_DebugModule *described,
                                      struct symbol_options symbols) {
  struct debug_module *module = calloc(1, sizeof *module);
  if (!module)
    return NULL;
  module->client = client;
  module->described = *described;
  module->options = symbols;
  sonde_Module *file = &module->described.file;
  text_make_printable(file->path);
  text_make_printable(file->problem);
  text_from_bytes_hex(module->build_id, file->build_id.bytes, file->build_id.size);
  return module;
}

struct debug_module *debug_module_from_recorded(struct client *client,
                                                const struct recorded_module *recorded,
                                                struct symbol_options symbols) {
  sonde_DebugModule described = {.file = {.id = recorded->id,
                                          .kind = recorded->kind,
                                          .size = recorded->size,
                                          .debug_size = recorded->debug_size,
                                          .device = recorded->device,
                                          .inode = recorded->inode,
                                          .modified_ns = recorded->modified_ns}};
  TEXT_COPY(described.file.path, recorded->path);
  TEXT_COPY(described.file.problem, recorded->problem);
  TEXT_COPY(described.file.boot_id, recorded->boot_id);
  struct debug_module *module = debug_module_new(client, &described, symbols);
  if (module)
    TEXT_COPY(module->build_id, recorded->build_id);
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
  symbol_table_free(&module->symbols);
  symbol_table_free(&module->exports);
  free(module);
}

bool debug_module_is_loader(const struct debug_module *module) {
  return text_starts_with(basename(module->described.file.path), "ld-linux");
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
  const sonde_Module *file = &module->described.file;
  struct recorded_module recorded = {
      file->id,   file->kind,       file->path,   module->build_id, file->problem,    file->boot_id,
      file->size, file->debug_size, file->device, file->inode,      file->modified_ns};
  if (!module->source)
    module->source = source_open(module->client, &recorded, &module->options);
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

// Variables lead all over the DWARF, so unlike symbolization, this takes the whole file.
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

static bool files_open(struct debug_module *module, struct module_files *files) {
  const sonde_Module *file = &module->described.file;
  struct module_source source = {file->path,
                                 module->build_id,
                                 -1,
                                 {file->size, read_file, module},
                                 {file->debug_size, read_debug_file, module}};
  source.path_may_hang = !file->device;
  return file->kind == sonde_ModuleKind_MODULE_FILE && module_files_open(files, &source, NULL) == 0;
}

const struct symbol_table *debug_module_symbols(struct debug_module *module) {
  CLEANUP(module_files_free) struct module_files files = {0};
  if (!module->has_sought_symbols && files_open(module, &files)) {
    bool is_stripped = !elf_image_section_of_type(files.binary, SHT_SYMTAB);
    if (is_stripped)
      module_files_find_debug(&files);
    symbol_table_load(&module->symbols, is_stripped ? files.debug : files.binary, SHT_SYMTAB);
    symbol_table_load(&module->exports, files.binary, SHT_DYNSYM);
  }
  module->has_sought_symbols = true;
  return symbol_table_count(&module->symbols) ? &module->symbols : &module->exports;
}

uint64_t debug_module_export(struct debug_module *module, const char *name) {
  if (!module || !module->is_loaded)
    return 0;
  debug_module_symbols(module);
  for (size_t i = 0; i < symbol_table_count(&module->exports); i++) {
    struct symbol symbol = symbol_table_get(&module->exports, i);
    if (symbol.type == STT_OBJECT && symbol.section != SHN_UNDEF && strcmp(symbol.name, name) == 0)
      return symbol.start + module->described.bias;
  }
  return 0;
}

Dwarf *debug_module_dwarf(struct debug_module *module) {
  if (module->has_sought_dwarf)
    return module->own.dwarf;
  module->has_sought_dwarf = true;
  CLEANUP(module_files_free) struct module_files files = {0};
  if (!files_open(module, &files))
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
