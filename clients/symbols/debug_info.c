#include "symbols/debug_info.h"
#include "base/array.h"
#include "base/interner.h"
#include "base/table.h"
#include "symbols/debug_section.h"
#include "symbols/dwarf_names.h"
#include "symbols/range_index.h"
#include "symbols/split_dwarf.h"
#include <dwarf.h>

// Limit: nested DWARF entries. Past it: deeper inlined calls are left out.
#define LIMIT_DWARF_DEPTH_LEVELS 256U
// Limit: address ranges of all units, of a unit or of a function. Past it: the rest are left out.
#define LIMIT_DWARF_RANGES (4 << 20)

// A function, or a call inlined into one.
struct scope {
  Dwarf_Die die;
  const char *name, *system_name, *parameters; // once asked for
  bool is_demangled;
  struct inlined_calls *calls; // of a function, once asked for
};

struct call_range {
  uint64_t start, end;
  size_t call, caller; // numbered from 1; 0 is the function itself
};

struct inlined_calls {
  Dwarf_Addr unit_base;
  struct scope *calls;
  size_t call_count, call_capacity;
  struct call_range *ranges; // callers come before their callees
  size_t range_count, range_capacity;
};

enum unit_search {
  UNIT_UNSEARCHED,
  UNIT_SEARCHED_SHALLOW, // namespaces only, which is where nearly all functions are
  UNIT_SEARCHED_DEEP,    // types and other functions too
};

struct unit {
  bool is_usable, has_lines;
  Dwarf_Die root, lines_root; // these differ if the unit is split, when the second is its skeleton
  struct dwarf_file *file;    // of `root`
  struct split_unit split;
  Dwarf_Addr base; // what libdw cannot know of a split unit
  int language;
  const char *directory;
  enum unit_search search;
  struct scope *functions;
  size_t function_count, function_capacity;
  struct range_index function_ranges;
};

struct debug_info {
  struct elf_image *image;
  const struct module_files *files;
  struct dwarf_file *file;
  struct split_dwarf split;
  // Values are offsets of units. Clang and Go write no .debug_aranges, and a program can mix
  // their units with others, so an address that is not listed causes one scan of all units.
  struct range_index listed_ranges, scanned_ranges;
  bool has_scanned;
  bool with_lines;
  struct table units; // by offset
  struct interner texts;
  struct buffer scratch;
};

// Linkers leave the entries of discarded code in place, with an address of 0, 1 or all ones.
static bool is_live(uint64_t start, uint64_t end) {
  return start > 1 && end > start;
}

// As dwarf_ranges. `unit_base` stands in for a base address of 0 in a list of ranges.
struct die_ranges {
  Dwarf_Die *die;
  Dwarf_Addr unit_base, base, start, end;
  ptrdiff_t at;
};

static bool next_range(struct die_ranges *ranges) {
  ranges->at = dwarf_ranges(ranges->die, ranges->at, &ranges->base, &ranges->start, &ranges->end);
  if (ranges->unit_base && !ranges->base && dwarf_hasattr(ranges->die, DW_AT_ranges)) {
    ranges->start += ranges->unit_base;
    ranges->end += ranges->unit_base;
  }
  return ranges->at > 0;
}

static void add_die_ranges(struct range_index *index, struct die_ranges ranges, uint32_t value) {
  while (index->count < LIMIT_DWARF_RANGES && next_range(&ranges))
    if (is_live(ranges.start, ranges.end))
      range_index_add(index, ranges.start, ranges.end - ranges.start, value);
}

static void read_listed_ranges(struct debug_info *info) {
  AUTO_BLOB struct blob bytes = {0};
  debug_section_load(info->image, "aranges", &bytes);
  for (struct cursor all = blob_cursor(&bytes, 0); cursor_left(&all);) {
    const uint8_t *header = all.at;
    uint64_t length = cursor_u32(&all);
    size_t offset_bytes = length == UINT32_MAX ? 8 : 4;
    struct cursor set = cursor_slice(&all, offset_bytes == 8 ? cursor_u64(&all) : length);
    uint16_t version = cursor_u16(&set);
    uint64_t unit = cursor_uint(&set, offset_bytes);
    size_t word = cursor_u16(&set); // with the segment size, which must be 0
    if (set.failed || version != 2 || (word != 4 && word != 8) || unit > UINT32_MAX)
      continue;
    cursor_take(&set, -(size_t)(set.at - header) % (2 * word));
    while (cursor_left(&set)) {
      uint64_t start = cursor_uint(&set, word);
      uint64_t size = cursor_uint(&set, word);
      if (is_live(start, start + size))
        range_index_add(&info->listed_ranges, start, size, (uint32_t)unit);
    }
  }
}

struct debug_info *debug_info_open(struct elf_image *image, const struct module_files *files,
                                   bool with_lines) {
  struct debug_info *info = calloc(1, sizeof *info);
  if (!info)
    return NULL;
  info->image = image;
  info->files = files;
  info->with_lines = with_lines;
  info->file = dwarf_file_open(image, dwarf_file_open(files->shared, NULL));
  if (!info->file) {
    free(info);
    return NULL;
  }
  read_listed_ranges(info);
  return info;
}

static void forget_functions(struct unit *unit) {
  for (size_t i = 0; i < unit->function_count; i++) {
    struct inlined_calls *calls = unit->functions[i].calls;
    if (calls) {
      free(calls->calls);
      free(calls->ranges);
      free(calls);
    }
  }
  unit->function_count = 0;
  range_index_free(&unit->function_ranges);
}

void debug_info_free(struct debug_info *info) {
  if (!info)
    return;
  TABLE_FOR_EACH (entry, &info->units) {
    struct unit *unit = entry->value;
    forget_functions(unit);
    free(unit->functions);
    split_unit_free(&unit->split);
    free(unit);
  }
  table_free(&info->units);
  split_dwarf_free(&info->split);
  range_index_free(&info->listed_ranges);
  range_index_free(&info->scanned_ranges);
  interner_free(&info->texts);
  buffer_free(&info->scratch);
  dwarf_file_free(info->file);
  free(info);
}

static const struct range *find_unit_range(struct debug_info *info, uint64_t address) {
  const struct range *range = range_index_find(&info->listed_ranges, address);
  if (range)
    return range;
  Dwarf_Die root;
  uint64_t offset;
  for (size_t i = 0; !info->has_scanned && dwarf_file_peek_unit(info->file, i, &offset, &root); i++)
    add_die_ranges(&info->scanned_ranges, (struct die_ranges){&root}, (uint32_t)offset);
  info->has_scanned = true;
  return range_index_find(&info->scanned_ranges, address);
}

static void load_unit(struct debug_info *info, struct unit *unit, uint64_t offset) {
  unit->is_usable = dwarf_file_load_unit(info->file, offset, &unit->lines_root);
  if (!unit->is_usable)
    return;
  unit->has_lines = info->with_lines && dwarf_file_load_lines(info->file, &unit->lines_root);
  unit->directory = dwarf_file_string(info->file, &unit->lines_root, DW_AT_comp_dir);
  Dwarf_Attribute attribute;
  if (split_dwarf_find(&info->split, info->files, info->file, &unit->lines_root, &unit->split,
                       &unit->root)) {
    unit->file = unit->split.file;
    dwarf_formaddr(dwarf_attr(&unit->lines_root, DW_AT_low_pc, &attribute), &unit->base);
  } else {
    unit->file = info->file;
    unit->root = unit->lines_root;
  }
  // Not dwarf_srclang, which would have libdw look for a split unit by itself.
  Dwarf_Word language = 0;
  dwarf_formudata(dwarf_attr(&unit->root, DW_AT_language, &attribute), &language);
  unit->language = (int)(language & UINT16_MAX);
}

static struct unit *find_unit(struct debug_info *info, uint64_t address) {
  const struct range *range = find_unit_range(info, address);
  if (!range)
    return NULL;
  struct unit *unit = table_get(&info->units, range->value);
  if (!unit) {
    unit = calloc(1, sizeof *unit);
    if (!unit || table_put(&info->units, range->value, unit) < 0) {
      free(unit);
      return NULL;
    }
    load_unit(info, unit, range->value);
  }
  return unit->is_usable ? unit : NULL;
}

static void add_function(struct unit *unit, Dwarf_Die *die) {
  if (ARRAY_RESERVE(unit->functions, unit->function_capacity, unit->function_count + 1) < 0)
    return;
  size_t range_count = unit->function_ranges.count;
  add_die_ranges(&unit->function_ranges, (struct die_ranges){die, unit->base},
                 (uint32_t)unit->function_count);
  if (unit->function_ranges.count > range_count)
    unit->functions[unit->function_count++] = (struct scope){*die};
}

// Moves past an entry and its children. Going back up to ask the parent for its sibling would make
// libdw skip the same entries again at every level, as Clang and rustc write no DW_AT_sibling.
static bool step_over(Dwarf_Die *die, const uint8_t *unit_end) {
  Dwarf_Die next = {0};
  int result = dwarf_siblingof(die, &next);
  if (result > 0 && next.addr) {
    uint8_t *at = next.addr;
    while (at < unit_end && !*at) // each zero ends a list of children
      at++;
    if (at < unit_end && dwarf_die_addr_die(dwarf_cu_getdwarf(die->cu), at, &next))
      result = 0;
  }
  if (result != 0 || next.addr <= die->addr)
    return false;
  *die = next;
  return true;
}

static void add_functions(struct unit *unit) {
  Dwarf_Die die = unit->root, child;
  Dwarf_Off offset = dwarf_dieoffset(&die), end_offset;
  if (dwarf_nextcu(dwarf_cu_getdwarf(die.cu), offset - dwarf_cuoffset(&die), &end_offset, NULL,
                   NULL, NULL, NULL) != 0)
    return;
  const uint8_t *end = (const uint8_t *)die.addr + (end_offset - offset);
  for (;;) {
    int tag = dwarf_tag(&die);
    if (tag == DW_TAG_subprogram)
      add_function(unit, &die);
    bool enters = die.addr == unit->root.addr || tag == DW_TAG_namespace || tag == DW_TAG_module ||
                  unit->search == UNIT_SEARCHED_DEEP;
    if (enters && dwarf_child(&die, &child) == 0)
      die = child;
    else if (!step_over(&die, end))
      return;
  }
}

static struct scope *find_function(struct unit *unit, uint64_t address) {
  const struct range *range;
  while (!(range = range_index_find(&unit->function_ranges, address))) {
    if (unit->search == UNIT_SEARCHED_DEEP)
      return NULL;
    unit->search++;
    forget_functions(unit);
    add_functions(unit);
  }
  return &unit->functions[range->value];
}

// Returns the call's number, or 0.
static size_t add_call(struct inlined_calls *calls, Dwarf_Die *die, size_t caller) {
  if (ARRAY_RESERVE(calls->calls, calls->call_capacity, calls->call_count + 1) < 0)
    return 0;
  calls->calls[calls->call_count++] = (struct scope){*die};
  for (struct die_ranges ranges = {die, calls->unit_base};
       calls->range_count < LIMIT_DWARF_RANGES && next_range(&ranges);)
    if (ARRAY_RESERVE(calls->ranges, calls->range_capacity, calls->range_count + 1) == 0)
      calls->ranges[calls->range_count++] =
          (struct call_range){ranges.start, ranges.end, calls->call_count, caller};
  return calls->call_count;
}

static void add_calls(struct inlined_calls *calls, Dwarf_Die *parent, size_t caller, size_t depth) {
  Dwarf_Die die;
  if (depth > LIMIT_DWARF_DEPTH_LEVELS || dwarf_child(parent, &die) != 0)
    return;
  do {
    int tag = dwarf_tag(&die);
    size_t call = tag == DW_TAG_inlined_subroutine ? add_call(calls, &die, caller) : 0;
    if (call || tag == DW_TAG_lexical_block || tag == DW_TAG_try_block || tag == DW_TAG_catch_block)
      add_calls(calls, &die, call ? call : caller, depth + 1);
  } while (dwarf_siblingof(&die, &die) == 0);
}

// Lists the calls that hold `address`, outermost first.
static size_t find_calls(const struct unit *unit, struct scope *function, uint64_t address,
                         struct scope *chain[static LIMIT_DWARF_DEPTH_LEVELS]) {
  if (!function->calls) {
    function->calls = calloc(1, sizeof *function->calls);
    if (!function->calls)
      return 0;
    function->calls->unit_base = unit->base;
    add_calls(function->calls, &function->die, 0, 1);
  }
  size_t count = 0, caller = 0;
  for (size_t i = 0; i < function->calls->range_count; i++) {
    const struct call_range *range = &function->calls->ranges[i];
    if (range->caller == caller && address >= range->start && address < range->end) {
      caller = range->call;
      chain[count++] = &function->calls->calls[caller - 1];
    }
  }
  return count;
}

static const char *keep_scratch(struct debug_info *info) {
  const char *kept = interner_text(&info->texts, buffer_text(&info->scratch));
  buffer_clear(&info->scratch);
  return kept ? kept : "";
}

static void name_frame(struct debug_info *info, struct unit *unit, struct scope *scope,
                       struct frame_name *frame) {
  if (!scope->name) {
    scope->system_name = dwarf_names_append(&info->scratch, unit->file, &scope->die, unit->language,
                                            &scope->is_demangled);
    scope->name = keep_scratch(info);
    if (!scope->is_demangled &&
        dwarf_names_append_parameters(&info->scratch, unit->file, &scope->die, unit->language))
      scope->parameters = keep_scratch(info);
  }
  frame->is_demangled = scope->is_demangled;
  frame->demangling = dwarf_names_demangling(unit->language);
  frame->parameters = scope->parameters;
  frame->name = scope->name[0] ? scope->name : NULL;
  frame->system_name = scope->system_name;
}

// libdw puts the unit's directory before some relative paths and not others.
static const char *full_path(struct debug_info *info, const struct unit *unit, const char *path) {
  if (!path || !path[0])
    return "";
  size_t length = unit->directory ? strlen(unit->directory) : 0;
  if (path[0] == '/' || !length || strcmp(unit->directory, ".") == 0 ||
      (strncmp(path, unit->directory, length) == 0 && path[length] == '/'))
    return path;
  buffer_printf(&info->scratch, "%s/%s", unit->directory, path);
  return keep_scratch(info);
}

static void locate_address(struct debug_info *info, struct unit *unit, uint64_t address,
                           struct frame_name *frame) {
  Dwarf_Line *row = dwarf_getsrc_die(&unit->lines_root, address);
  int line = 0;
  dwarf_lineno(row, &line);
  frame->file = full_path(info, unit, dwarf_linesrc(row, NULL, NULL));
  frame->line = (uint32_t)MAX(line, 0);
}

static void locate_call(struct debug_info *info, struct unit *unit, struct scope *call,
                        struct frame_name *frame) {
  Dwarf_Attribute attribute;
  Dwarf_Word line = 0, file = 0;
  Dwarf_Files *files;
  bool has_file =
      dwarf_formudata(dwarf_attr(&call->die, DW_AT_call_file, &attribute), &file) == 0 &&
      dwarf_getsrcfiles(&unit->lines_root, &files, NULL) == 0;
  dwarf_formudata(dwarf_attr(&call->die, DW_AT_call_line, &attribute), &line);
  frame->file = full_path(info, unit, has_file ? dwarf_filesrc(files, file, NULL, NULL) : NULL);
  frame->line = (uint32_t)line;
}

size_t debug_info_lookup(struct debug_info *info, uint64_t address, bool name_function,
                         struct frame_name *frames, size_t capacity) {
  struct unit *unit = find_unit(info, address);
  if (!unit)
    return 0;
  struct scope *function = find_function(unit, address), *chain[LIMIT_DWARF_DEPTH_LEVELS];
  size_t depth = function ? find_calls(unit, function, address, chain) : 0;
  size_t count = 0;
  for (size_t level = MIN(depth, capacity - 1) + 1; level-- > 0;) {
    struct frame_name *frame = &frames[count];
    *frame = (struct frame_name){.file = ""};
    if (unit->has_lines && level == depth)
      locate_address(info, unit, address, frame);
    else if (unit->has_lines)
      locate_call(info, unit, chain[level], frame);
    if (level > 0)
      name_frame(info, unit, chain[level - 1], frame);
    else if (function && name_function)
      name_frame(info, unit, function, frame);
    // An inlined function has no name when that is in a shared file that was not found.
    count += level == 0 || frame->name;
  }
  return count;
}

// Before DWARF 5, GCC had a tag of its own.
static bool find_call_site(Dwarf_Die *parent, uint64_t address, size_t depth, Dwarf_Die *site) {
  Dwarf_Die die;
  if (depth > LIMIT_DWARF_DEPTH_LEVELS || dwarf_child(parent, &die) != 0)
    return false;
  do {
    int tag = dwarf_tag(&die);
    Dwarf_Attribute attribute;
    Dwarf_Addr found = 0;
    if (tag == DW_TAG_call_site || tag == DW_TAG_GNU_call_site)
      dwarf_formaddr(dwarf_attr(&die, tag == DW_TAG_call_site ? DW_AT_call_return_pc : DW_AT_low_pc,
                                &attribute),
                     &found);
    *site = die;
    if (found == address || ((tag == DW_TAG_inlined_subroutine || tag == DW_TAG_lexical_block) &&
                             find_call_site(&die, address, depth + 1, site)))
      return true;
  } while (dwarf_siblingof(&die, &die) == 0);
  return false;
}

bool debug_info_callee(struct debug_info *info, uint64_t address, struct frame_name *callee) {
  struct unit *unit = find_unit(info, address - 1);
  struct scope *function = unit ? find_function(unit, address - 1) : NULL, origin = {0};
  Dwarf_Die site;
  *callee = (struct frame_name){0};
  if (function && address && find_call_site(&function->die, address, 1, &site) &&
      (dwarf_file_follow(unit->file, &site, DW_AT_call_origin, &origin.die) ||
       dwarf_file_follow(unit->file, &site, DW_AT_abstract_origin, &origin.die)))
    name_frame(info, unit, &origin, callee);
  return callee->name;
}
