#include "symbols/dwarf_names.h"
#include "base/text.h"
#include "symbols/demangle.h"
#include <dwarf.h>

// Limit: links followed for a name. Past it: later ones are not followed.
#define LIMIT_DWARF_LINKS 8
// Limit: functions within functions, in a name. Past it: outer ones are left out.
#define LIMIT_DWARF_NESTED_FUNCTIONS 4
// Limit: scopes around a function, in its name. Past it: inner ones are left out.
#define LIMIT_DWARF_SCOPES 32U

// Limit: entries followed for a parameter's type. Past it: it is shown as `?`.
#define LIMIT_DWARF_TYPE_LINKS 12

struct declaration {
  Dwarf_Die die; // the end of the chain, which sits in the function's scope
  const char *name, *mangled;
};

static struct declaration find_declaration(struct dwarf_file *file, const Dwarf_Die *start) {
  struct declaration found = {*start};
  Dwarf_Die *die = &found.die;
  for (int links = 0; links < LIMIT_DWARF_LINKS; links++) {
    const char *linkage = dwarf_file_string(file, die, DW_AT_linkage_name);
    if (!linkage)
      linkage = dwarf_file_string(file, die, DW_AT_MIPS_linkage_name);
    // In C this is an assembler alias, such as __GI_malloc.
    if (linkage && (text_starts_with(linkage, "_Z") || text_starts_with(linkage, "_R") ||
                    text_starts_with(linkage, "_D"))) {
      found.mangled = linkage;
      break;
    }
    if (!found.name)
      found.name = dwarf_file_string(file, die, DW_AT_name);
    Dwarf_Die next;
    if (!dwarf_file_follow(file, die, DW_AT_abstract_origin, &next) &&
        !dwarf_file_follow(file, die, DW_AT_specification, &next))
      break;
    *die = next;
  }
  return found;
}

// Entries have no link to their parents, but each lies between its parent and that one's sibling.
static bool step_toward(Dwarf_Die *scope, const Dwarf_Die *wanted) {
  Dwarf_Die child, next;
  if (dwarf_child(scope, &child) != 0)
    return false;
  while (child.addr < wanted->addr && dwarf_siblingof(&child, &next) == 0 &&
         next.addr <= wanted->addr)
    child = next;
  *scope = child;
  return child.addr < wanted->addr;
}

static void append_enclosing(struct buffer *out, struct dwarf_file *file, Dwarf_Die *function,
                             int nesting);

static void append_plain(struct buffer *out, const char *name) {
  buffer_append(out, name, MIN(strlen(name), LIMIT_DEMANGLED_NAME_BYTES));
}

// Of the type that `die` has.
static void append_type(struct buffer *out, struct dwarf_file *file, Dwarf_Die *die, int links) {
  static const char *const suffixes[] = {[DW_TAG_pointer_type] = "*",
                                         [DW_TAG_reference_type] = "&",
                                         [DW_TAG_typedef] = "",
                                         [DW_TAG_const_type] = " const",
                                         [DW_TAG_volatile_type] = " volatile",
                                         [DW_TAG_restrict_type] = "",
                                         [DW_TAG_rvalue_reference_type] = "&&"};
  Dwarf_Die type;
  if (!links || !dwarf_file_follow(file, die, DW_AT_type, &type))
    return append_plain(out, dwarf_hasattr(die, DW_AT_type) ? "?" : "void");
  unsigned tag = (unsigned)dwarf_tag(&type);
  if (tag >= ARRAY_SIZE(suffixes) || !suffixes[tag])
    return append_plain(out, dwarf_file_string(file, &type, DW_AT_name) ?: dwarf_file_string(file, die, DW_AT_name) ?: "?");
  append_type(out, file, &type, links - 1);
  append_plain(out, suffixes[tag]);
}

static void append_parameters(struct buffer *out, struct dwarf_file *file, Dwarf_Die *declaration) {
  Dwarf_Die die;
  size_t start = out->size;
  buffer_append_text(out, "(");
  for (int end = dwarf_child(declaration, &die);
       end == 0 && out->size - start < LIMIT_DEMANGLED_NAME_BYTES;
       end = dwarf_siblingof(&die, &die))
    if (dwarf_tag(&die) == DW_TAG_formal_parameter && !dwarf_hasattr(&die, DW_AT_artificial)) {
      buffer_append_text(out, out->size > start + 1 ? ", " : "");
      append_type(out, file, &die, LIMIT_DWARF_TYPE_LINKS);
    }
  buffer_append_text(out, ")");
}

// A lambda's type has no name, and a call operator. A generic one has one for each use.
static bool is_lambda(struct dwarf_file *file, Dwarf_Die *type, Dwarf_Die *call) {
  int tag = dwarf_tag(type);
  if ((tag != DW_TAG_structure_type && tag != DW_TAG_class_type) || dwarf_hasattr(type, DW_AT_name))
    return false;
  for (int end = dwarf_child(type, call); end == 0; end = dwarf_siblingof(call, call))
    if (text_starts_with(dwarf_file_string(file, call, DW_AT_name) ?: "", "operator()"))
      return true;
  return false;
}

static uint64_t source_position(Dwarf_Die *die) {
  int line = 0, column = 0;
  dwarf_decl_line(die, &line);
  dwarf_decl_column(die, &column);
  return (uint64_t)line << 32 | (uint32_t)column;
}

static unsigned count_earlier_lambdas(struct dwarf_file *file, Dwarf_Die *scope, Dwarf_Die *lambda,
                                      size_t depth) {
  Dwarf_Die die, call;
  unsigned count = 0;
  for (int end = dwarf_child(scope, &die); end == 0; end = dwarf_siblingof(&die, &die))
    if (dwarf_tag(&die) == DW_TAG_lexical_block && depth < LIMIT_DWARF_SCOPES)
      count += count_earlier_lambdas(file, &die, lambda, depth + 1);
    else if (is_lambda(file, &die, &call))
      count += source_position(&die) < source_position(lambda) + (die.addr < lambda->addr);
  return count;
}

// `outer` is the nearest scope around it that is not a block.
static bool append_scope(struct buffer *out, struct dwarf_file *file, Dwarf_Die *outer,
                         Dwarf_Die *scope, int nesting) {
  const char *name = find_declaration(file, scope).name;
  Dwarf_Die call;
  if (is_lambda(file, scope, &call)) {
    buffer_append_text(out, "{lambda");
    append_parameters(out, file, &call);
    buffer_printf(out, "#%u}", count_earlier_lambdas(file, outer, scope, 0) + 1);
    return true;
  }
  switch (dwarf_tag(scope)) {
  case DW_TAG_subprogram:
    append_enclosing(out, file, scope, nesting - 1);
    return true;
  case DW_TAG_namespace:
    append_plain(out, name ? name : "(anonymous namespace)");
    return true;
  case DW_TAG_class_type:
  case DW_TAG_structure_type:
  case DW_TAG_union_type:
  case DW_TAG_enumeration_type:
    append_plain(out, name ? name : "{unnamed type}");
    return true;
  default:
    return false;
  }
}

static void append_scopes(struct buffer *out, struct dwarf_file *file, Dwarf_Die *die,
                          int nesting) {
  Dwarf_Die scope, outer, path[LIMIT_DWARF_SCOPES];
  size_t count = 0;
  if (!dwarf_diecu(die, &scope, NULL, NULL))
    return;
  outer = scope;
  for (size_t depth = 0; depth < LIMIT_DWARF_SCOPES && step_toward(&scope, die); depth++) {
    if (dwarf_tag(&scope) == DW_TAG_subprogram)
      count = 0; // a function's name has the outer scopes in it
    path[count++] = scope;
  }
  for (size_t i = 0; i < count; i++)
    if (append_scope(out, file, &outer, &path[i], nesting)) {
      buffer_append_text(out, "::");
      outer = path[i];
    }
}

// Compilers give no mangled name to some functions that only one unit can see.
static bool append_name(struct buffer *out, struct dwarf_file *file,
                        struct declaration *declaration, int nesting, unsigned options) {
  if (declaration->mangled)
    return demangle_symbol(out, declaration->mangled, options);
  if (declaration->name && options & DEMANGLE_ADA)
    return demangle_symbol(out, declaration->name, options);
  if (declaration->name && nesting > 0)
    append_scopes(out, file, &declaration->die, nesting);
  append_plain(out, declaration->name ?: "");
  return false;
}

// As in a symbol, a function that is part of another's name has its parameters.
static void append_enclosing(struct buffer *out, struct dwarf_file *file, Dwarf_Die *function,
                             int nesting) {
  struct declaration declaration = find_declaration(file, function);
  if (!append_name(out, file, &declaration, nesting, DEMANGLE_FULL) &&
      !dwarf_hasattr(&declaration.die, DW_AT_external))
    append_parameters(out, file, &declaration.die);
}

uint8_t dwarf_names_demangling(int language) {
  return language == DW_LANG_Ada83 || language == DW_LANG_Ada95 ? DEMANGLE_ADA : 0;
}

const char *dwarf_names_append(struct buffer *out, struct dwarf_file *file, Dwarf_Die *function,
                               int language, bool *is_demangled) {
  bool is_flat = language == DW_LANG_C || language == DW_LANG_C89 || language == DW_LANG_C99 ||
                 language == DW_LANG_C11 || language == DW_LANG_Go;
  struct declaration declaration = find_declaration(file, function);
  *is_demangled = append_name(out, file, &declaration, is_flat ? 0 : LIMIT_DWARF_NESTED_FUNCTIONS,
                              dwarf_names_demangling(language));
  return declaration.mangled ? declaration.mangled : declaration.name;
}

bool dwarf_names_append_parameters(struct buffer *out, struct dwarf_file *file, Dwarf_Die *function,
                                   int language) {
  if (language != DW_LANG_C_plus_plus && language != DW_LANG_C_plus_plus_03 &&
      language != DW_LANG_C_plus_plus_11 && language != DW_LANG_C_plus_plus_14)
    return false;
  struct declaration declaration = find_declaration(file, function);
  append_parameters(out, file, &declaration.die);
  return true;
}
