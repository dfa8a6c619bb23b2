#include "debug/variable_search.h"

#include "base/text.h"
#include "debug/scoped_name.h"
#include <dwarf.h>
#include <errno.h>

bool dwarf_type_of(Dwarf_Die *die, Dwarf_Die *type) {
  Dwarf_Attribute attribute;
  return dwarf_formref_die(dwarf_attr_integrate(die, DW_AT_type, &attribute), type) &&
         dwarf_peel_type(type, type) == 0;
}

static bool is_definition_of(Dwarf_Die *die, const char *name) {
  int tag = dwarf_tag(die);
  return (tag == DW_TAG_variable || tag == DW_TAG_formal_parameter) &&
         !dwarf_hasattr(die, DW_AT_declaration) && dwarf_is_named(die, name);
}

static bool scope_find(Dwarf_Die *scope, const char *name, Dwarf_Die *found) {
  Dwarf_Die child;
  for (DWARF_CHILDREN(child, scope))
    if (is_definition_of(&child, name)) {
      *found = child;
      return true;
    }
  return false;
}

// An inlined copy leaves out what was optimized away, which still hides an outer namesake.
static bool local_find(struct scopes *scopes, size_t first, size_t end, const char *name,
                       Dwarf_Die *found) {
  for (size_t i = end; i-- > first;) {
    Dwarf_Attribute attribute;
    Dwarf_Die origin;
    if (scope_find(&scopes->dies[i], name, found) ||
        (dwarf_formref_die(dwarf_attr(&scopes->dies[i], DW_AT_abstract_origin, &attribute),
                           &origin) &&
         scope_find(&origin, name, found)))
      return true;
  }
  return false;
}

static bool member_offset(Dwarf_Die *member, Dwarf_Word *offset) {
  Dwarf_Attribute attribute;
  *offset = 0;
  return !dwarf_attr(member, DW_AT_data_member_location, &attribute) ||
         dwarf_formudata(&attribute, offset) == 0;
}

// Leaves out virtual bases, which have no fixed offset. `budget` ends a cycle in the DWARF.
static bool member_find(Dwarf_Die *type, const char *name, unsigned *budget,
                        struct found_variable *found) {
  Dwarf_Die child, base;
  Dwarf_Word offset;
  for (DWARF_CHILDREN(child, type))
    if (dwarf_tag(&child) == DW_TAG_member && !dwarf_hasattr(&child, DW_AT_declaration) &&
        dwarf_is_named(&child, name) && member_offset(&child, &offset)) {
      found->die = child;
      found->offset = offset;
      return true;
    }
  for (DWARF_CHILDREN(child, type))
    if (dwarf_tag(&child) == DW_TAG_inheritance && member_offset(&child, &offset) &&
        dwarf_type_of(&child, &base) && *budget && --*budget &&
        member_find(&base, name, budget, found)) {
      found->offset += offset;
      return true;
    }
  return false;
}

// The best of the globals that have been seen.
struct contest {
  const char *name, *last_part;
  struct buffer scope; // of the frame's function
  struct buffer best_name;
  size_t best_rank; // 0 before the first
  bool is_ambiguous;
  struct debug_module *module; // that is being searched
  struct found_variable *found;
};

enum {
  RANK_OUT_OF_SCOPE = 1,
  RANK_IN_SCOPE, // and more, the closer its scope is to the frame's
};

static void contest_enter(struct contest *contest, Dwarf_Die *variable, bool is_own_unit) {
  AUTO_BUFFER struct buffer full = {0};
  buffer_append_text(&full, "::");
  scoped_name_write_scope(variable, &full);
  buffer_append_text(&full, contest->last_part);
  const char *text = buffer_text(&full);
  bool is_absolute = text_starts_with(contest->name, "::");
  if (is_absolute ? strcmp(text, contest->name) != 0 : !scoped_name_matches(text, contest->name))
    return;
  size_t left_out = text_ends_with(text, contest->name) ? full.size - strlen(contest->name) : 0;
  bool is_visible = is_own_unit || dwarf_hasattr_integrate(variable, DW_AT_external);
  size_t rank = is_visible && strncmp(text, buffer_text(&contest->scope), left_out) == 0
                    ? RANK_IN_SCOPE + left_out
                    : RANK_OUT_OF_SCOPE;
  if (rank == contest->best_rank)
    contest->is_ambiguous |= strcmp(text, buffer_text(&contest->best_name)) != 0;
  if (rank <= contest->best_rank)
    return;
  contest->best_rank = rank;
  contest->is_ambiguous = false;
  buffer_clear(&contest->best_name);
  buffer_append_text(&contest->best_name, text);
  *contest->found = (struct found_variable){*variable, contest->module};
}

static void scope_search(struct contest *contest, Dwarf_Die *scope, unsigned depth,
                         bool is_own_unit) {
  Dwarf_Die child;
  for (DWARF_CHILDREN(child, scope))
    if (is_definition_of(&child, contest->last_part))
      contest_enter(contest, &child, is_own_unit);
    else if (dwarf_tag(&child) == DW_TAG_namespace && depth < LIMIT_DEBUG_SCOPES)
      scope_search(contest, &child, depth + 1, is_own_unit);
}

static void module_search(struct contest *contest, struct debug_module *module) {
  Dwarf_Die root;
  Dwarf *dwarf = module && module->is_loaded ? debug_module_dwarf(module) : NULL;
  contest->module = module;
  for (Dwarf_CU *unit = NULL; dwarf_next_root(dwarf, &unit, &root);)
    scope_search(contest, &root, 0, false);
}

static void contest_free(struct contest *contest) {
  buffer_free(&contest->scope);
  buffer_free(&contest->best_name);
}

// Which of the scopes is the innermost function, inlined or not; or their count.
static size_t function_index(struct scopes *scopes) {
  for (size_t i = scopes->count; i-- > 0;) {
    int tag = dwarf_tag(&scopes->dies[i]);
    if (tag == DW_TAG_subprogram || tag == DW_TAG_inlined_subroutine)
      return i;
  }
  return scopes->count;
}

int variable_search(struct debugger *debugger, const struct debug_frame *frame,
                    struct scopes *scopes, const char *name, struct found_variable *found) {
  size_t function = function_index(scopes);
  *found = (struct found_variable){.module = frame->module};
  if (local_find(scopes, function, scopes->count, name, &found->die))
    return 0;
  Dwarf_Die type;
  found->is_member = local_find(scopes, function, scopes->count, "this", &found->object) &&
                     dwarf_type_of(&found->object, &type) && dwarf_type_of(&type, &type) &&
                     member_find(&type, name, &(unsigned){LIMIT_DEBUG_SCOPES}, found);
  if (found->is_member)
    return 0;

  CLEANUP(contest_free)
  struct contest contest = {name, scoped_name_last(name), .module = frame->module, .found = found};
  buffer_append_text(&contest.scope, "::");
  if (function < scopes->count)
    scoped_name_write_scope(&scopes->dies[function], &contest.scope);
  if (scopes->count)
    scope_search(&contest, &scopes->dies[0], 0, true);
  module_search(&contest, frame->module);
  // The functions that this one was inlined into have no frame of their own to choose.
  if (contest.best_rank < RANK_IN_SCOPE && local_find(scopes, 1, function, name, &found->die))
    return 0;
  if (contest.best_rank < RANK_IN_SCOPE && frame->module != debugger_program(debugger))
    module_search(&contest, debugger_program(debugger));
  for (int takes_loader = 0; takes_loader < 2; takes_loader++)
    for (size_t i = 0; !contest.best_rank && i < debugger->module_count; i++)
      if (debug_module_is_loader(debugger->modules[i]) == takes_loader)
        module_search(&contest, debugger->modules[i]);
  if (!contest.best_rank)
    return ERROR(&debugger->error, -ENOENT,
                 "there is no variable '%s' here, or no debug info for it", name);
  if (!contest.is_ambiguous)
    return 0;
  buffer_text(&contest.best_name);
  if (!contest.best_name.failed)
    text_make_printable((char *)contest.best_name.data);
  return ERROR(&debugger->error, -EINVAL, "several scopes have a '%s'; name one, as in %s", name,
               buffer_text(&contest.best_name));
}
