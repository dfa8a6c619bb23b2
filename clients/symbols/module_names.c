#include "symbols/module_names.h"
#include "base/buffer.h"
#include "symbols/demangle.h"
#include "symbols/function_ranges.h"
#include "symbols/symbol_table.h"
#include <inttypes.h>

struct module_names {
  char *base_name;
  struct elf_image *image;
  struct symbol_table full, dynamic;
  struct function_ranges ranges;
  struct buffer text;
};

struct module_names *module_names_open(const struct module_source *source,
                                       UNUSED const struct naming_options *options) {
  struct module_names *names = calloc(1, sizeof *names);
  if (!names)
    return NULL;
  names->base_name = strdup(basename(source->path));
  if (elf_image_open(file_bytes_from_fd(source->local_fd), &names->image) < 0 &&
      elf_image_open(file_bytes_from_remote(&source->file), &names->image) < 0)
    return names;
  symbol_table_load(&names->full, names->image, SHT_SYMTAB);
  symbol_table_load(&names->dynamic, names->image, SHT_DYNSYM);
  function_ranges_load(&names->ranges, names->image, NULL);
  file_bytes_settle(names->image->file, false);
  return names;
}

void module_names_free(struct module_names *names) {
  if (!names)
    return;
  free(names->base_name);
  elf_image_free(names->image);
  symbol_table_free(&names->full);
  symbol_table_free(&names->dynamic);
  function_ranges_free(&names->ranges);
  buffer_free(&names->text);
  free(names);
}

size_t module_names_lookup(struct module_names *names, uint64_t address, struct frame_name *frames,
                           UNUSED size_t capacity) {
  struct symbol symbol;
  buffer_clear(&names->text);
  if (symbol_table_find(&names->full, address, &symbol) ||
      symbol_table_find(&names->dynamic, address, &symbol)) {
    demangle_symbol(&names->text, symbol.name, false);
    *frames = (struct frame_name){buffer_text(&names->text), symbol.name, ""};
    return 1;
  }
  const struct range *range = function_ranges_nearest(&names->ranges, address);
  buffer_printf(&names->text, "%s+0x%" PRIx64, names->base_name,
                range && range_holds(range, address) ? range->start : address);
  const char *name = buffer_text(&names->text);
  *frames = (struct frame_name){name, name, "", 0, true};
  return 1;
}

const char *module_names_problem(const struct module_names *names) {
  return names->image && !names->image->damage ? NULL : "the file cannot be read";
}
