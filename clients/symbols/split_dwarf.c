#include "symbols/split_dwarf.h"
#include "symbols/debug_section.h"
#include <dwarf.h>

// Limit: files or units tried for one unit of split DWARF. Past it: it has no inlined frames.
#define LIMIT_SPLIT_DWARF_TRIES 4096U

void split_unit_free(struct split_unit *unit) {
  dwarf_file_free(unit->file);
  elf_image_free(unit->image);
  *unit = (struct split_unit){0};
}

void split_dwarf_free(struct split_dwarf *split) {
  elf_image_free(split->package);
  blob_free(&split->index);
}

// 0 unless it is the root of such a unit.
static uint64_t unit_id(Dwarf_Die *root, uint8_t wanted_type) {
  uint8_t type = 0;
  uint64_t id = 0;
  dwarf_cu_info(root->cu, NULL, &type, NULL, NULL, &id, NULL, NULL);
  return type == wanted_type ? id : 0;
}

static void seek_package(struct split_dwarf *split, const struct module_files *files) {
  split->has_sought_package = true;
  for (size_t place = 0;
       !split->package && module_files_open_package(files, place, &split->package); place++)
    if (split->package && debug_section_load(split->package, "cu_index", &split->index) == 0)
      file_bytes_settle(split->package->file, true);
}

// The index is a hash table of ids, then the row of each, the section of each column, and two
// tables of rows: where each unit's part of each section starts, and its size.
static bool index_find(const struct blob *index, uint64_t id,
                       struct dwarf_slice slices[DWARF_SLICE_COUNT]) {
  struct cursor header = blob_cursor(index, 4);
  uint64_t columns = cursor_u32(&header), rows = cursor_u32(&header), slots = cursor_u32(&header),
           row = 0;
  for (uint64_t tries = 0; tries < MIN(slots, LIMIT_SPLIT_DWARF_TRIES); tries++) {
    uint64_t slot = (id + tries * (id >> 32 | 1)) & (slots - 1);
    struct cursor ids = blob_cursor(index, 16 + slot * 8),
                  numbers = blob_cursor(index, 16 + slots * 8 + slot * 4);
    row = cursor_u32(&numbers);
    if (!row || cursor_u64(&ids) == id)
      break;
  }
  if (!row || row > rows || columns > DWARF_SLICE_COUNT)
    return false;
  struct cursor kinds = blob_cursor(index, 16 + slots * 12), offsets = kinds, sizes = kinds;
  cursor_take(&offsets, row * columns * 4);
  cursor_take(&sizes, (rows + row) * columns * 4);
  for (size_t i = 0; i < columns; i++) {
    struct dwarf_slice *slice = &slices[cursor_u32(&kinds) % DWARF_SLICE_COUNT];
    slice->offset = cursor_u32(&offsets);
    slice->size = cursor_u32(&sizes);
  }
  return !sizes.failed;
}

// A file that a later build has replaced has another id.
static bool open_unit(struct elf_image *image, const struct dwarf_slice *slices,
                      struct dwarf_file *file, Dwarf_Die *root, struct split_unit *unit,
                      Dwarf_Die *found) {
  unit->file = dwarf_file_open_split(image, slices, file, root);
  uint64_t offset;
  for (size_t i = 0; unit->file && i < LIMIT_SPLIT_DWARF_TRIES &&
                     dwarf_file_peek_unit(unit->file, i, &offset, found);
       i++)
    if (unit_id(found, DW_UT_split_compile) == unit_id(root, DW_UT_skeleton))
      return dwarf_file_load_unit(unit->file, offset, found);
  split_unit_free(unit);
  return false;
}

bool split_dwarf_find(struct split_dwarf *split, const struct module_files *files,
                      struct dwarf_file *file, Dwarf_Die *root, struct split_unit *unit,
                      Dwarf_Die *found) {
  uint64_t id = unit_id(root, DW_UT_skeleton);
  if (!id)
    return false;
  if (!split->has_sought_package)
    seek_package(split, files);
  struct dwarf_slice slices[DWARF_SLICE_COUNT] = {0};
  if (index_find(&split->index, id, slices) &&
      open_unit(split->package, slices, file, root, unit, found))
    return true;
  const char *folder = dwarf_file_string(file, root, DW_AT_comp_dir);
  const char *name = dwarf_file_string(file, root, DW_AT_dwo_name)
                         ?: dwarf_file_string(file, root, DW_AT_GNU_dwo_name);
  for (size_t place = 0; name && module_files_open_split(files, folder, name, place, &unit->image);
       place++)
    if (unit->image && open_unit(unit->image, NULL, file, root, unit, found)) {
      file_bytes_settle(unit->image->file, false);
      return true;
    }
  return false;
}
