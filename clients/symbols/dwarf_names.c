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
    if (linkage && (text_starts_with(linkage, "_Z") || text_starts_with(linkage, "_R"))) {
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

static const char *append_name(struct buffer *out, struct dwarf_file *file, Dwarf_Die *function,
                               int nesting);

static void append_plain(struct buffer *out, const char *name) {
  buffer_append(out, name, strnlen(name, LIMIT_DEMANGLED_NAME_BYTES));
}

static bool append_scope(struct buffer *out, struct dwarf_file *file, Dwarf_Die *scope,
                         int nesting) {
  const char *name = find_declaration(file, scope).name;
  switch (dwarf_tag(scope)) {
  case DW_TAG_subprogram:
    return append_name(out, file, scope, nesting - 1) != NULL;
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
  Dwarf_Die scope, path[LIMIT_DWARF_SCOPES];
  size_t count = 0;
  if (!dwarf_diecu(die, &scope, NULL, NULL))
    return;
  for (size_t depth = 0; depth < LIMIT_DWARF_SCOPES && step_toward(&scope, die); depth++) {
    if (dwarf_tag(&scope) == DW_TAG_subprogram)
      count = 0; // a function's name has the outer scopes in it
    path[count++] = scope;
  }
  for (size_t i = 0; i < count; i++)
    if (append_scope(out, file, &path[i], nesting))
      buffer_append_text(out, "::");
}

static const char *append_name(struct buffer *out, struct dwarf_file *file, Dwarf_Die *function,
                               int nesting) {
  struct declaration declaration = find_declaration(file, function);
  // Compilers give no mangled name to some functions that only one unit can see.
  if (!declaration.mangled && declaration.name && nesting > 0)
    append_scopes(out, file, &declaration.die, nesting);
  if (declaration.mangled)
    demangle_symbol(out, declaration.mangled, false);
  else if (declaration.name)
    append_plain(out, declaration.name);
  return declaration.mangled ? declaration.mangled : declaration.name;
}

const char *dwarf_names_append(struct buffer *out, struct dwarf_file *file, Dwarf_Die *function,
                               int language) {
  bool is_flat = language == DW_LANG_C || language == DW_LANG_C89 || language == DW_LANG_C99 ||
                 language == DW_LANG_C11 || language == DW_LANG_Go;
  return append_name(out, file, function, is_flat ? 0 : LIMIT_DWARF_NESTED_FUNCTIONS);
}
