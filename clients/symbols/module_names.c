#include "symbols/module_names.h"
#include "base/buffer.h"
#include "base/interner.h"
#include "base/text.h"
#include "symbols/debug_info.h"
#include "symbols/debug_section.h"
#include "symbols/demangle.h"
#include "symbols/function_ranges.h"
#include "symbols/go_names.h"
#include "symbols/module_files.h"
#include "symbols/stubs.h"
#include <errno.h>
#include <inttypes.h>

// Limit: functions folded into one, among which a caller chooses. Past it: the rest are not chosen.
#define LIMIT_FOLDED_FUNCTIONS 64U
// Limit: the names shown for such a function. Past it: the list ends in `...`.
#define LIMIT_FOLDED_NAMES 3U

enum {
  // With a full symbol table, the other tables name only the gaps in it. Above this size they
  // wait for an address in a gap.
  EAGER_GAP_TABLES_BYTES = 1 * MIB
};

struct module_names {
  struct module_files files;
  bool with_inlined, with_lines, is_go, is_vdso;
  bool has_sought_ada, is_ada;
  bool has_own_dwarf; // in the binary
  bool has_gap_tables, has_sought_debug_file, has_opened_dwarf;

  struct symbol_table full;     // the binary's .symtab
  struct symbol_table separate; // that of its debug file
  struct symbol_table mini;     // that of .gnu_debugdata, which leaves out the dynamic symbols
  struct symbol_table dynamic;
  struct go_names go;
  struct stubs stubs;
  struct function_ranges ranges;
  struct debug_info *dwarf;

  struct buffer text; // the name of the latest lookup
};

static bool has_full_table(const struct module_names *names) {
  return names->full.symbols.size || names->separate.symbols.size;
}

static void seek_debug_file(struct module_names *names) {
  if (names->has_sought_debug_file)
    return;
  names->has_sought_debug_file = true;
  module_files_find_debug(&names->files);
  struct elf_image *debug = names->files.debug;
  if (!debug)
    return;
  symbol_table_load(&names->separate, debug, SHT_SYMTAB);
  names->separate.prefers_global = names->is_vdso;
  file_bytes_settle(debug->file, names->with_inlined);
}

static uint64_t gap_tables_bytes(const struct elf_image *binary) {
  const Elf64_Shdr *strings = elf_image_section(binary, ".dynstr");
  const Elf64_Shdr *frames = elf_image_section(binary, ".eh_frame");
  return (strings ? strings->sh_size : 0) + (frames ? frames->sh_size : 0);
}

static void load_gap_tables(struct module_names *names) {
  if (names->has_gap_tables)
    return;
  names->has_gap_tables = true;
  struct elf_image *binary = names->files.binary;
  symbol_table_load(&names->dynamic, binary, SHT_DYNSYM);
  // The vDSO's weak names are those of its callers in libc.
  names->dynamic.prefers_global = names->is_vdso;
  if (names->is_vdso)
    stubs_load_jumps(&names->stubs, binary, &names->dynamic);
  stubs_load_plt(&names->stubs, binary);
  function_ranges_load(&names->ranges, binary, names->files.debug);
}

static void load_mini_debug_info(struct module_names *names) {
  struct elf_image *mini = module_files_unpack_mini_debug(&names->files);
  if (!mini)
    return;
  symbol_table_load(&names->mini, mini, SHT_SYMTAB);
  elf_image_note(names->files.binary, mini->damage);
  elf_image_free(mini);
}

struct module_names *module_names_open(const struct module_source *source,
                                       const struct symbol_options *options) {
  struct module_names *names = calloc(1, sizeof *names);
  if (!names || module_files_open(&names->files, source, options->debug_dirs) < 0) {
    module_names_free(names);
    return NULL;
  }
  struct elf_image *binary = names->files.binary;
  names->with_inlined = options->source_lines;
  names->with_lines = options->source_lines && !options->inlined_frames_only;
  names->is_go = elf_file_is_go(elf_image_headers(binary));
  names->has_own_dwarf = debug_section_exists(binary, "info");
  names->is_vdso = strcmp(source->path, "[vdso]") == 0;

  symbol_table_load(&names->full, binary, SHT_SYMTAB);
  if (!has_full_table(names))
    seek_debug_file(names);
  if (!has_full_table(names))
    load_mini_debug_info(names);
  // Go's own table says as much as its DWARF, which is compressed.
  if (names->is_go && (!has_full_table(names) || names->with_inlined))
    go_names_load(&names->go, binary, names->with_inlined);
  if (!has_full_table(names) || gap_tables_bytes(binary) <= (uint64_t)EAGER_GAP_TABLES_BYTES)
    load_gap_tables(names);
  if (binary)
    file_bytes_settle(binary->file,
                      !names->has_gap_tables || names->go.function_data || names->has_own_dwarf);
  return names;
}

void module_names_free(struct module_names *names) {
  if (!names)
    return;
  debug_info_free(names->dwarf);
  symbol_table_free(&names->full);
  symbol_table_free(&names->separate);
  symbol_table_free(&names->mini);
  symbol_table_free(&names->dynamic);
  go_names_free(&names->go);
  stubs_free(&names->stubs);
  function_ranges_free(&names->ranges);
  module_files_free(&names->files);
  buffer_free(&names->text);
  free(names);
}

static struct debug_info *get_dwarf(struct module_names *names) {
  struct module_files *files = &names->files;
  if (names->has_opened_dwarf)
    return names->dwarf;
  names->has_opened_dwarf = true;
  struct elf_image *image = files->binary;
  if (!names->has_own_dwarf) {
    seek_debug_file(names);
    image = files->debug;
  }
  if (!debug_section_exists(image, "info"))
    return NULL;
  module_files_find_shared(files, image);
  if (files->shared)
    file_bytes_settle(files->shared->file, true);
  names->dwarf = debug_info_open(image, files, names->with_lines);
  return names->dwarf;
}

static bool find_sized(struct module_names *names, uint64_t address, struct symbol *symbol) {
  if (symbol_table_find(&names->full, address, symbol))
    return true;
  if (!names->has_own_dwarf)
    seek_debug_file(names);
  if (symbol_table_find(&names->separate, address, symbol))
    return true;
  load_gap_tables(names);
  return symbol_table_find(&names->dynamic, address, symbol) ||
         symbol_table_find(&names->mini, address, symbol);
}

// A label names the code after it until another function starts or its own ends. Where neither
// unwind rules nor local symbols would show that, it names only its own address.
static bool find_label(struct module_names *names, uint64_t address, const struct range *function,
                       struct symbol *label) {
  struct symbol_table *tables[] = {&names->separate, &names->full, &names->dynamic, &names->mini};
  for (size_t i = 0; i < ARRAY_SIZE(tables); i++) {
    if (!symbol_table_find_label(tables[i], address, label) ||
        (function && function->start > label->start))
      continue;
    if (function && range_holds(function, label->start)
            ? range_holds(function, address)
            : label->start == address || (tables[i] != &names->mini && tables[i]->has_local_code))
      return true;
  }
  return false;
}

static const char *find_plt_target(struct module_names *names, uint64_t address) {
  load_gap_tables(names);
  struct stub_target target;
  if (!stubs_find_plt(&names->stubs, address, &target))
    return NULL;
  struct symbol symbol = symbol_table_get(&names->dynamic, target.symbol);
  if (!target.symbol &&
      !(find_sized(names, target.resolver, &symbol) && symbol.start == target.resolver))
    return NULL;
  return symbol.name[0] ? symbol.name : NULL;
}

// The symbol for `address`, or NULL. `*start` is where its function starts, as far as is known.
static const char *find_symbol(struct module_names *names, uint64_t address, uint64_t *start) {
  struct symbol symbol;
  if (find_sized(names, address, &symbol))
    return symbol.name;
  const struct range *function = function_ranges_nearest(&names->ranges, address);
  if (find_label(names, address, function, &symbol))
    return symbol.name;
  if (function && range_holds(function, address))
    *start = function->start;
  uint32_t jump = stubs_find_jump(&names->stubs, *start);
  const char *name = jump ? symbol_table_get(&names->dynamic, jump).name : "";
  return name[0] ? name : NULL;
}

static unsigned demangling_of(struct module_names *names, const char *symbol) {
  bool may_be_ada = text_starts_with(symbol, "_ada_") || (symbol[0] != '_' && strstr(symbol, "__"));
  const struct symbol_table *tables[] = {&names->full, &names->separate, &names->dynamic};
  for (size_t i = 0; may_be_ada && !names->has_sought_ada && i < ARRAY_SIZE(tables); i++)
    names->is_ada |= tables[i]->strings.size &&
                     memmem(tables[i]->strings.data, tables[i]->strings.size, "\0__gnat_", 8);
  names->has_sought_ada |= may_be_ada;
  return (names->is_go ? DEMANGLE_GO : 0U) | (may_be_ada && names->is_ada ? DEMANGLE_ADA : 0U);
}

static void name_frame(struct module_names *names, struct frame_name *frame, const char *symbol,
                       const char *suffix, uint64_t start) {
  buffer_clear(&names->text);
  if (symbol) {
    frame->demangling = (uint8_t)demangling_of(names, symbol);
    frame->is_demangled = demangle_symbol(&names->text, symbol, frame->demangling) && !suffix[0];
    buffer_append_text(&names->text, suffix);
  } else {
    buffer_printf(&names->text, "%s+0x%" PRIx64, basename(names->files.path), start);
  }
  frame->name = buffer_text(&names->text);
  frame->system_name = symbol && !suffix[0] ? symbol : frame->name;
  frame->is_unnamed = !symbol;
}

// The symbols of the functions at `address`. Only a full table is asked: those that a library
// exports at one address are nearly always aliases.
static size_t find_folded(struct module_names *names, uint64_t address,
                          const char *symbols[static LIMIT_FOLDED_FUNCTIONS]) {
  struct symbol_table *table = names->full.symbols.size ? &names->full : &names->separate;
  struct symbol symbol;
  if (!symbol_table_find(table, address, &symbol))
    return 0;
  symbols[0] = symbol.name;
  return 1 + symbol_table_find_folded(table, &symbol, symbols + 1, LIMIT_FOLDED_FUNCTIONS - 1);
}

// Returns how many different names the symbols have, up to one more than it lists.
static size_t list_names(struct buffer *out, const char *const *symbols, size_t count,
                         unsigned demangling) {
  CLEANUP(interner_free) struct interner shown = {0};
  AUTO_BUFFER struct buffer name = {0};
  buffer_clear(out);
  for (size_t i = 0; i < count && shown.count <= LIMIT_FOLDED_NAMES; i++) {
    uint32_t id;
    buffer_clear(&name);
    demangle_symbol(&name, symbols[i], demangling);
    if (interner_add(&shown, buffer_text(&name), name.size, &id) > 0)
      buffer_printf(out, "%s%s", id ? " | " : "",
                    id < LIMIT_FOLDED_NAMES ? buffer_text(&name) : "...");
  }
  return shown.count;
}

static void list_folded(struct module_names *names, uint64_t address, struct frame_name *frame) {
  const char *symbols[LIMIT_FOLDED_FUNCTIONS];
  size_t count = find_folded(names, address, symbols);
  if (count < 2)
    return;
  unsigned full = frame->demangling | DEMANGLE_FULL;
  frame->is_folded = list_names(&names->text, symbols, count, full) > 1;
  // Only their parameters tell overloads apart.
  if (list_names(&names->text, symbols, count, frame->demangling) == 1 && frame->is_folded)
    list_names(&names->text, symbols, count, full);
  frame->name = buffer_text(&names->text);
}

size_t module_names_lookup(struct module_names *names, uint64_t address, struct frame_name *frames,
                           size_t capacity) {
  frames[0] = (struct frame_name){.file = ""};
  if (stubs_is_plt(names->files.binary, address)) {
    const char *target = find_plt_target(names, address);
    if (target) {
      name_frame(names, frames, target, "@plt", address);
      return 1;
    }
  }
  uint64_t start = address;
  size_t count = go_names_lookup(&names->go, address, names->with_lines, frames, capacity);
  bool is_go = count;
  const char *symbol = count ? frames[count - 1].system_name : find_symbol(names, address, &start);
  bool is_nameless = !symbol && !names->separate.has_local_code && !names->full.has_local_code;
  if (!count && (names->with_inlined || is_nameless) && get_dwarf(names))
    count = debug_info_lookup(names->dwarf, address, is_nameless, frames,
                              names->with_inlined ? capacity : 1);
  count = MAX(count, 1);
  struct frame_name *function = &frames[count - 1];
  if (function->name)
    return count;
  name_frame(names, function, symbol, "", start);
  if (symbol && !is_go)
    list_folded(names, address, function);
  return count;
}

// DWARF has a symbol, or else a name as it is shown.
static bool is_same_function(const char *symbol, const struct frame_name *described) {
  AUTO_BUFFER struct buffer ours = {0}, theirs = {0};
  unsigned options = described->is_demangled ? DEMANGLE_FULL : 0;
  demangle_symbol(&ours, symbol, options);
  demangle_symbol(&theirs, described->is_demangled ? described->system_name : described->name,
                  options);
  return strcmp(buffer_text(&ours), buffer_text(&theirs)) == 0;
}

size_t module_names_lookup_from(struct module_names *names, uint64_t address, uint64_t caller,
                                struct frame_name *frames, size_t capacity) {
  const char *symbols[LIMIT_FOLDED_FUNCTIONS];
  struct frame_name callee;
  size_t count = 0, chosen = 0;
  if (names->with_inlined && get_dwarf(names) &&
      debug_info_callee(names->dwarf, caller + 1, &callee))
    count = find_folded(names, address, symbols);
  while (chosen < count && !is_same_function(symbols[chosen], &callee))
    chosen++;
  if (chosen == count)
    return module_names_lookup(names, address, frames, capacity);
  // Debug info describes the code as only one of them.
  count = debug_info_lookup(names->dwarf, address, true, frames, capacity);
  if (!count || !frames[count - 1].name || !is_same_function(symbols[chosen], &frames[count - 1])) {
    frames[0] = (struct frame_name){.file = ""};
    count = 1;
  }
  frames[count - 1].parameters = NULL;
  name_frame(names, &frames[count - 1], symbols[chosen], "", address);
  return count;
}

void module_names_visit_stubs(struct module_names *names, module_function_visitor *visit,
                              void *context) {
  load_gap_tables(names);
  for (size_t i = 0; i < names->stubs.plt.count; i++) {
    uint64_t address = names->stubs.plt.ranges[i].start;
    const char *symbol = find_plt_target(names, address);
    if (symbol)
      visit(context, &(struct module_function){symbol, address, demangling_of(names, symbol)});
  }
}

void module_names_visit_functions(struct module_names *names, module_function_visitor *visit,
                                  void *context) {
  const struct symbol_table *tables[] = {&names->full, &names->separate, &names->mini,
                                         &names->dynamic};
  for (size_t i = 0; i < ARRAY_SIZE(tables); i++)
    for (size_t number = 0; number < symbol_table_count(tables[i]); number++) {
      struct symbol symbol = symbol_table_get(tables[i], number);
      if ((symbol.type == STT_FUNC || symbol.type == STT_GNU_IFUNC) && symbol.section != SHN_UNDEF)
        visit(context, &(struct module_function){symbol.name, symbol.start,
                                                 demangling_of(names, symbol.name), names->is_go,
                                                 symbol.type == STT_GNU_IFUNC});
    }
  struct go_function function;
  for (uint64_t number = 0; !has_full_table(names) && number < names->go.table.function_count;
       number++)
    if (go_table_function(&names->go.table, NULL, go_table_start(&names->go.table, number),
                          &function) == 0)
      visit(context, &(struct module_function){blob_string(&names->go.bytes, function.name),
                                               function.start, DEMANGLE_GO, true});
}

uint64_t module_names_main(struct module_names *names) {
  const struct symbol_table *table = names->full.symbols.size ? &names->full : &names->separate;
  for (size_t i = 0; i < symbol_table_count(table); i++) {
    struct symbol symbol = symbol_table_get(table, i);
    if (symbol.type == STT_FUNC && symbol.binding == STB_GLOBAL && strcmp(symbol.name, "main") == 0)
      return symbol.start;
  }
  return 0;
}

const char *module_names_problem(const struct module_names *names) {
  const struct module_files *files = &names->files;
  int failure = files->binary ? files->binary->damage : files->debug ? 0 : files->failure;
  if (!failure && files->debug)
    failure = files->debug->damage;
  switch (-failure) {
  case 0:
    return NULL;
  case ENOENT:
    return "the file was not found";
  case ENOEXEC:
    return "the file is not little-endian ELF";
  case EBADMSG:
  case ENODATA:
    return "the file is malformed or cut short";
  case ESTALE:
    return "the file has changed since it was loaded";
  case EFBIG:
    return "a table in the file is too large";
  case EPROTONOSUPPORT:
    return "its table of Go functions has an unknown form";
  case ENOMEM:
    return "out of memory";
  default:
    return "the file could not be read";
  }
}
