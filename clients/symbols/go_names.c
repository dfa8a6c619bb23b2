#include "symbols/go_names.h"
#include <errno.h>

// Limit: Go calls inlined into one another. Past it: only the real function is shown.
#define LIMIT_GO_INLINED_LEVELS 64U

void go_names_load(struct go_names *names, struct elf_image *image, bool with_inlined) {
  struct file_range *range = &names->table.part.bytes;
  int result;
  while ((result = go_table_open(&names->table, image->elf)) == -EINPROGRESS)
    continue;
  if (result == 0)
    result = elf_image_load(image, range->offset, range->size, &names->bytes);
  if (elf_image_note(image, result) < 0)
    return go_names_free(names);
  names->image = image;
  names->memory = memory_source_make(names->bytes.data, names->bytes.size);
  *range = (struct file_range){&names->memory.source, 0, names->bytes.size};
  if (with_inlined &&
      go_table_find_function_data(&names->table, image->elf, &names->function_data) < 0)
    names->function_data = 0;
}

void go_names_free(struct go_names *names) {
  blob_free(&names->bytes);
  *names = (struct go_names){0};
}

static int32_t value_at(const struct go_names *names, const struct go_function *function,
                        uint32_t values, uint64_t address) {
  struct go_value found;
  return go_table_value(&names->table, NULL, function, values, address, &found) ? found.value : -1;
}

// Since Go 1.26 the trees are in the table's own section.
static struct file_range find_tree(const struct go_names *names,
                                   const struct go_function *function) {
  uint64_t address = names->function_data + function->inline_tree;
  uint64_t offset = address - names->table.part.address;
  struct elf_part part = {0};
  if (!names->function_data || function->inline_tree == UINT32_MAX)
    return part.bytes;
  if (offset < names->bytes.size)
    return (struct file_range){names->table.part.bytes.source, offset, names->bytes.size - offset};
  elf_file_part_at(names->image->elf, address, &part);
  return part.bytes;
}

static struct frame_name frame_at(const struct go_names *names, const struct go_function *function,
                                  uint64_t name, uint64_t address, bool with_lines) {
  struct frame_name frame = {.system_name = blob_string(&names->bytes, name), .file = ""};
  int32_t line = with_lines ? value_at(names, function, function->lines, address) : -1;
  if (line >= 0) {
    int32_t file = value_at(names, function, function->files, address);
    frame.file = blob_string(&names->bytes, go_table_path(&names->table, function, file));
    frame.line = (uint32_t)line;
  }
  return frame;
}

size_t go_names_lookup(const struct go_names *names, uint64_t address, bool with_lines,
                       struct frame_name *frames, size_t capacity) {
  struct go_function function;
  if (go_table_function(&names->table, NULL, address, &function) < 0 ||
      !blob_string(&names->bytes, function.name)[0])
    return 0;
  struct file_range tree = find_tree(names, &function);
  struct frame_name found[LIMIT_GO_INLINED_LEVELS + 1];
  size_t count = 0;
  for (int32_t index; (index = value_at(names, &function, function.inlined_calls, address)) >= 0;) {
    struct go_inlined_call call;
    if (count == LIMIT_GO_INLINED_LEVELS ||
        !go_table_inlined_call(&names->table, &function, &tree, index, &call) ||
        !blob_string(&names->bytes, call.name)[0]) {
      count = 0;
      with_lines = false; // the line is that of some other function
      break;
    }
    found[count] = frame_at(names, &function, call.name, address, with_lines);
    found[count].name = found[count].system_name;
    count++;
    address = call.address;
  }
  found[count++] = frame_at(names, &function, function.name, address, with_lines);
  size_t kept = MIN(count, capacity);
  memcpy(frames, found + count - kept, kept * sizeof *frames);
  return kept;
}
