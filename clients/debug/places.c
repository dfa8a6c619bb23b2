#include "debug/places.h"

#include "base/text.h"
#include "debug/scoped_name.h"
#include "symbols/demangle.h"
#include <dwarf.h>
#include <limits.h>

bool dwarf_is_named(Dwarf_Die *die, const char *name) {
  const char *own = dwarf_diename(die);
  return own && strcmp(own, name) == 0;
}

static bool scopes_descend(Dwarf_Die *parent, uint64_t address, unsigned depth,
                           struct scopes *scopes) {
  Dwarf_Die child;
  for (DWARF_CHILDREN(child, parent)) {
    int tag = dwarf_tag(&child);
    if (depth == LIMIT_DEBUG_SCOPES)
      break;
    if (dwarf_haspc(&child, address) > 0) {
      scopes->dies[scopes->count++] = child;
      scopes_descend(&child, address, depth + 1, scopes);
      return true;
    }
    if ((tag == DW_TAG_namespace || tag == DW_TAG_structure_type || tag == DW_TAG_class_type) &&
        scopes_descend(&child, address, depth + 1, scopes))
      return true;
  }
  return false;
}

void scopes_at(struct debug_module *module, uint64_t address, struct scopes *scopes) {
  scopes->count = debug_module_unit(module, address, &scopes->dies[0]);
  if (scopes->count)
    scopes_descend(&scopes->dies[0], address, 1, scopes);
}

Dwarf_Die *scopes_function(struct scopes *scopes) {
  for (size_t i = scopes->count; i-- > 0;)
    if (dwarf_tag(&scopes->dies[i]) == DW_TAG_subprogram)
      return &scopes->dies[i];
  return NULL;
}

// A function that the linker dropped keeps its DWARF, at address 0.
static bool function_entry(Dwarf_Die *function, Dwarf_Addr *entry) {
  Dwarf_Addr base, end;
  return (dwarf_entrypc(function, entry) == 0 ||
          dwarf_ranges(function, 0, &base, entry, &end) > 0) &&
         *entry;
}

// Optimized code says where its variables are at every address, and has no prologue to speak of.
static bool function_needs_prologue(Dwarf_Die *function) {
  bool uses_frame = false;
  Dwarf_Die child;
  for (DWARF_CHILDREN(child, function)) {
    Dwarf_Attribute attribute;
    Dwarf_Op *operations;
    size_t count;
    if (!dwarf_attr(&child, DW_AT_location, &attribute))
      continue;
    if (dwarf_getlocation(&attribute, &operations, &count) != 0)
      return false;
    uses_frame |= count && operations[0].atom == DW_OP_fbreg;
  }
  return uses_frame;
}

static uint64_t function_body(Dwarf_Die *function, uint64_t entry) {
  AUTO_FREE Dwarf_Addr *addresses = NULL;
  return function_needs_prologue(function) && dwarf_entry_breakpoints(function, &addresses) > 0
             ? addresses[0]
             : entry;
}

uint64_t place_after_prologue(struct debug_module *module, uint64_t address) {
  struct scopes scopes;
  scopes_at(module, address, &scopes);
  Dwarf_Die *function = scopes_function(&scopes);
  Dwarf_Addr entry;
  return function && function_entry(function, &entry) && entry == address
             ? function_body(function, entry)
             : address;
}

bool place_is_in_prologue(Dwarf_Die *function, uint64_t address) {
  Dwarf_Addr entry;
  return function_entry(function, &entry) && address >= entry &&
         address < function_body(function, entry);
}

static void places_add(struct places *places, uint64_t address) {
  for (size_t i = 0; i < MIN(places->count, LIMIT_DEBUG_PLACES); i++)
    if (places->addresses[i] == address)
      return;
  if (places->count < LIMIT_DEBUG_PLACES)
    places->addresses[places->count] = address;
  places->count++;
}

static bool function_matches(Dwarf_Die *function, const char *name) {
  Dwarf_Attribute attribute;
  const char *linkage =
      dwarf_formstring(dwarf_attr_integrate(function, DW_AT_linkage_name, &attribute));
  const char *own = dwarf_diename(function), *last = scoped_name_last(name);
  if (linkage && strcmp(linkage, name) == 0)
    return true;
  if (!own || !scoped_name_matches(own, last))
    return false;
  if (last == name)
    return true;
  AUTO_BUFFER struct buffer full = {0};
  scoped_name_write_scope(function, &full);
  buffer_append_text(&full, own);
  return scoped_name_matches(buffer_text(&full), name);
}

static void functions_search(Dwarf_Die *parent, const char *name, unsigned depth,
                             struct places *places) {
  Dwarf_Die child;
  for (DWARF_CHILDREN(child, parent)) {
    int tag = dwarf_tag(&child);
    Dwarf_Addr entry;
    if ((tag == DW_TAG_subprogram || tag == DW_TAG_inlined_subroutine) &&
        function_entry(&child, &entry) && function_matches(&child, name))
      places_add(places, tag == DW_TAG_subprogram ? function_body(&child, entry) : entry);
    if (depth < LIMIT_DEBUG_SCOPES)
      functions_search(&child, name, depth + 1, places);
  }
}

void places_of_function(struct debug_module *module, const char *name, struct places *places) {
  Dwarf_Die root;
  for (Dwarf_CU *unit = NULL; dwarf_next_root(debug_module_dwarf(module), &unit, &root);)
    functions_search(&root, name, 0, places);
}

static bool symbol_matches(const char *symbol, const char *name) {
  size_t length = strcspn(symbol, "@");
  if (length == strlen(name) && memcmp(symbol, name, length) == 0)
    return true;
  // Thunks and cold parts are not the function's entry. Demangling is slow, and the last part of a
  // name is in its symbol as it is.
  const char *last = scoped_name_last(name);
  last += *last == '~';
  if ((!text_starts_with(symbol, "_Z") && !text_starts_with(symbol, "_R")) ||
      text_starts_with(symbol, "_ZT") || text_ends_with(symbol, ".cold") ||
      (!text_starts_with(last, "operator") && !memmem(symbol, length, last, strcspn(last, "<"))))
    return false;
  AUTO_BUFFER struct buffer full = {0};
  demangle_symbol(&full, symbol, false);
  return scoped_name_matches(buffer_text(&full), name);
}

bool places_of_symbol(struct debug_module *module, const char *name, struct places *places) {
  const struct symbol_table *table = debug_module_symbols(module);
  bool is_indirect = false;
  for (size_t i = 0; i < symbol_table_count(table); i++) {
    struct symbol symbol = symbol_table_get(table, i);
    if ((symbol.type != STT_FUNC && symbol.type != STT_GNU_IFUNC) || symbol.section == SHN_UNDEF ||
        !symbol_matches(symbol.name, name))
      continue;
    is_indirect |= symbol.type == STT_GNU_IFUNC;
    if (symbol.type == STT_FUNC)
      places_add(places, place_after_prologue(module, symbol.start));
  }
  return !is_indirect;
}

// False for the row that only marks where a run of code ends.
static bool row_read(Dwarf_Lines *rows, size_t index, struct line_span *span) {
  Dwarf_Line *row = dwarf_onesrcline(rows, index);
  Dwarf_Addr address = 0;
  bool is_end = true;
  *span = (struct line_span){.file = dwarf_linesrc(row, NULL, NULL)};
  dwarf_lineaddr(row, &address);
  dwarf_lineno(row, &span->line);
  dwarf_linebeginstatement(row, &span->is_statement);
  dwarf_lineendsequence(row, &is_end);
  span->start = address;
  return !is_end && span->file;
}

static bool path_ends_with(const char *path, const char *end) {
  return text_ends_with(path, end) &&
         (strlen(path) == strlen(end) || path[strlen(path) - strlen(end) - 1] == '/');
}

struct line_search {
  struct debug_module *module;
  const char *file;
  int wanted, best;
  struct places *places;
  const void *scopes[LIMIT_DEBUG_PLACES]; // the function or inlined call of each place
};

static void line_search_add(struct line_search *search, const struct line_span *row) {
  struct places *places = search->places;
  if (row->line < search->best)
    places->count = 0;
  search->best = row->line;
  struct scopes scopes;
  scopes_at(search->module, row->start, &scopes);
  while (scopes.count && dwarf_tag(&scopes.dies[scopes.count - 1]) == DW_TAG_lexical_block)
    scopes.count--;
  const void *scope = scopes.count ? scopes.dies[scopes.count - 1].addr : NULL;
  for (size_t i = 0; i < MIN(places->count, LIMIT_DEBUG_PLACES); i++)
    if (search->scopes[i] == scope)
      return;
  if (places->count < LIMIT_DEBUG_PLACES)
    search->scopes[places->count] = scope;
  places_add(places, place_after_prologue(search->module, row->start));
}

void places_of_line(struct debug_module *module, const char *file, int line,
                    struct places *places) {
  struct line_search search = {module, file, line, INT_MAX, places};
  Dwarf_Die root;
  for (Dwarf_CU *unit = NULL; dwarf_next_root(debug_module_dwarf(module), &unit, &root);) {
    Dwarf_Lines *rows;
    size_t count;
    if (dwarf_getsrclines(&root, &rows, &count) != 0)
      continue;
    struct line_span row;
    for (size_t i = 0; i < count; i++)
      if (row_read(rows, i, &row) && row.is_statement && row.line >= line &&
          row.line <= search.best && path_ends_with(row.file, file) &&
          dwarf_haspc(&root, row.start) > 0)
        line_search_add(&search, &row);
  }
}

bool line_span_at(struct debug_module *module, uint64_t address, struct line_span *span) {
  Dwarf_Die root;
  Dwarf_Lines *rows;
  size_t count, next = 0;
  if (!debug_module_unit(module, address, &root) || dwarf_getsrclines(&root, &rows, &count) != 0)
    return false;
  bool is_found = false;
  struct line_span row = {0};
  for (; next < count; next++) {
    bool is_code = row_read(rows, next, &row);
    if (row.start > address)
      break;
    // Of several rows for one address, the last that begins a statement speaks for it.
    if (!is_found || !is_code || row.start != span->start || row.is_statement ||
        !span->is_statement) {
      *span = row;
      is_found = is_code;
    }
  }
  span->end = row.start;
  return is_found && next < count;
}
