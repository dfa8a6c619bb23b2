#include "debug/scoped_name.h"

#include "base/text.h"
#include "debug/places.h"
#include <dwarf.h>
#include <string.h>

// A definition may be anywhere in its unit; it is the declaration that is inside the scope.
static Dwarf_Die declaration_of(Dwarf_Die die) {
  for (unsigned i = 0; i < LIMIT_DEBUG_SCOPES; i++) {
    Dwarf_Attribute attribute;
    if (!dwarf_formref_die(dwarf_attr(&die, DW_AT_abstract_origin, &attribute), &die) &&
        !dwarf_formref_die(dwarf_attr(&die, DW_AT_specification, &attribute), &die))
      break;
  }
  return die;
}

void scoped_name_write_scope(Dwarf_Die *die, struct buffer *out) {
  Dwarf_Die declaration = declaration_of(*die);
  AUTO_FREE Dwarf_Die *scopes = NULL;
  for (int i = dwarf_getscopes_die(&declaration, &scopes) - 1; i > 0; i--) {
    int tag = dwarf_tag(&scopes[i]);
    const char *name = dwarf_diename(&scopes[i]);
    if (name && (tag == DW_TAG_namespace || tag == DW_TAG_class_type ||
                 tag == DW_TAG_structure_type || tag == DW_TAG_union_type))
      buffer_printf(out, "%s::", name);
  }
}

const char *scoped_name_last(const char *name) {
  const char *last = name;
  int depth = 0;
  for (const char *at = name; *at; at++) {
    depth += (*at == '<') - (*at == '>');
    if (!depth && at[0] == ':' && at[1] == ':')
      last = at + 2;
  }
  return last;
}

static bool ends_with_parts(const char *full, const char *wanted) {
  return text_ends_with(full, wanted) &&
         (strlen(full) == strlen(wanted) || full[strlen(full) - strlen(wanted) - 1] == ':');
}

bool scoped_name_matches(const char *full, const char *wanted) {
  if (ends_with_parts(full, wanted))
    return true;
  if (!strpbrk(full, "<["))
    return false;
  // An ABI tag, as in name[abi:cxx11], goes too.
  AUTO_BUFFER struct buffer bare = {0};
  int depth = 0;
  for (const char *at = full; *at; at++) {
    depth += *at == '<' || *at == '[';
    if (!depth)
      buffer_append_byte(&bare, (uint8_t)*at);
    depth -= depth && (*at == '>' || *at == ']');
  }
  return ends_with_parts(buffer_text(&bare), wanted);
}
