// The commands that set, list and remove breakpoints and watchpoints.
#include "debug/prompt.h"

#include "base/text.h"
#include "debug/places.h"
#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>

struct search {
  const char *name; // of a function, or of the line's file
  uint64_t line;
  struct places *places;
  bool is_indirect;
};

static void module_search(struct search *search, struct debug_module *module) {
  struct places own = {0}, *all = search->places;
  if (!module || !module->is_loaded)
    return;
  if (search->line) {
    places_of_line(module, search->name, (int)search->line, &own);
  } else {
    search->is_indirect |= !places_of_symbol(module, search->name, &own);
    places_of_function(module, search->name, &own);
  }
  for (size_t i = 0; i < own.count; i++, all->count++)
    if (all->count < LIMIT_DEBUG_PLACES)
      all->addresses[all->count] = own.addresses[i] + module->described.bias;
}

// Any library may be the one whose function is called, so they all count.
static void modules_search(struct search *search, const struct debugger *debugger) {
  module_search(search, debugger_program(debugger));
  if (search->places->count)
    return;
  for (size_t i = 0; i < debugger->module_count; i++)
    if (!debugger->modules[i]->described.is_program &&
        !debug_module_is_loader(debugger->modules[i]))
      module_search(search, debugger->modules[i]);
  // Before the libraries are loaded, only the loader's own names can be told from theirs.
  bool is_meant = search->line || text_starts_with(search->name, "_dl_");
  for (size_t i = 0; is_meant && !search->places->count && i < debugger->module_count; i++)
    if (debug_module_is_loader(debugger->modules[i]))
      module_search(search, debugger->modules[i]);
}

// Takes FILE:LINE or LINE apart, and leaves the name of a function alone.
static int line_parse(struct prompt *prompt, char *text, struct search *search) {
  struct error *error = &prompt->debugger.error;
  char *colon = strrchr(text, ':');
  if (colon ? colon > text && colon[-1] == ':' : !isdigit((unsigned char)text[0]))
    return 0;
  char *number = colon ? text_trim(colon + 1) : text;
  if (text_to_u64(number, INT_MAX, &search->line) < 0 || !search->line)
    return ERROR(error, -EINVAL, "'%s' is not a line number; give FUNCTION, FILE:LINE or *ADDRESS",
                 number);
  if (colon) {
    *colon = 0;
    search->name = text_trim(text);
    return 0;
  }
  struct debug_frame frame = prompt_viewer(prompt).frame;
  struct line_span here;
  if (!line_span_at(frame.module, frame.address, &here))
    return ERROR(error, -ENOENT, "there is no source file here; give FILE:%s", number);
  search->name = here.file;
  return 0;
}

int prompt_places(struct prompt *prompt, char *text, struct places *places) {
  struct debugger *debugger = &prompt->debugger;
  places->count = text[0] == '*';
  if (places->count)
    return prompt_address(prompt, text + 1, &places->addresses[0]);
  struct search search = {text, .places = places};
  int result = line_parse(prompt, text, &search);
  if (result < 0)
    return result;
  modules_search(&search, debugger);
  if (search.is_indirect)
    return ERROR(&debugger->error, -ENOTSUP,
                 "'%s' is an indirect function; name the variant that this CPU runs", text);
  if (places->count > LIMIT_DEBUG_PLACES)
    return ERROR(&debugger->error, -E2BIG, "'%s' has code in more than %u places", search.name,
                 LIMIT_DEBUG_PLACES);
  if (search.line && !places->count)
    return ERROR(&debugger->error, -ENOENT,
                 "no loaded module has debug info with code at or after %s:%" PRIu64, search.name,
                 search.line);
  return 0;
}

static void breakpoint_print(struct prompt *prompt, sonde_DebugBreakpoint *breakpoint) {
  text_make_printable(breakpoint->function);
  text_make_printable(breakpoint->module);
  printf("%s %u", breakpoint->size ? "watchpoint" : "breakpoint", breakpoint->id);
  if (breakpoint->hits)
    printf(", hit %" PRIu64 " time%s", breakpoint->hits, breakpoint->hits == 1 ? "" : "s");
  printf(": ");
  if (breakpoint->size)
    printf("%u bytes at 0x%" PRIx64 "\n", breakpoint->size, breakpoint->address);
  else if (breakpoint->address)
    prompt_print_place(prompt, breakpoint->address);
  else if (breakpoint->function[0])
    printf("%s is pending until a module has it\n", breakpoint->function);
  else
    printf("pending until the same build of %s is loaded again\n", breakpoint->module);
}

static int breakpoint_add(struct prompt *prompt, sonde_DebugBreakpoint *request) {
  sonde_DebugBreakpoint added;
  int result =
      debugger_call(&prompt->debugger, sonde_DebugMethod_DEBUG_ADD_BREAKPOINT, request, &added);
  if (result == 0)
    breakpoint_print(prompt, &added);
  return result;
}

// Given by its module, a breakpoint comes back when that is loaded again. But the agent takes the
// first module of that path, which may be another.
static int breakpoint_add_at(struct prompt *prompt, uint64_t address) {
  struct debugger *debugger = &prompt->debugger;
  const struct debug_module *module = debugger_module_at(debugger, address);
  sonde_DebugBreakpoint request = {0}, added;
  if (module) {
    TEXT_COPY(request.module, module->described.file.path);
    request.module_address = address - module->described.bias;
  }
  if (module &&
      debugger_call(debugger, sonde_DebugMethod_DEBUG_ADD_BREAKPOINT, &request, &added) == 0) {
    if (added.address == address) {
      breakpoint_print(prompt, &added);
      return 0;
    }
    debugger_call(debugger, sonde_DebugMethod_DEBUG_REMOVE_BREAKPOINT, &added, NULL);
  }
  return breakpoint_add(prompt, &(sonde_DebugBreakpoint){.address = address});
}

static bool is_symbol(const char *text) {
  while (isalnum((unsigned char)*text) || (unsigned char)*text > SCHAR_MAX ||
         (*text && strchr("_.$", *text)))
    text++;
  return !*text;
}

int prompt_break(struct prompt *prompt, char *arguments) {
  struct places places;
  sonde_DebugBreakpoint request = {0};
  if (strlen(arguments) >= sizeof request.function)
    return ERROR(&prompt->debugger.error, -E2BIG, "a name can have at most %zu bytes",
                 sizeof request.function - 1);
  int result = prompt_places(prompt, arguments, &places);
  if (result == 0 && !places.count && !is_symbol(arguments))
    return ERROR(&prompt->debugger.error, -ENOENT,
                 "no loaded module has a function '%s'; give no parameters or condition, and for "
                 "one that is yet to load, its name in the symbol table",
                 arguments);
  if (result == 0 && !places.count) {
    TEXT_COPY(request.function, arguments);
    return breakpoint_add(prompt, &request);
  }
  for (size_t i = 0; result == 0 && i < places.count; i++)
    result = breakpoint_add_at(prompt, places.addresses[i]);
  return result;
}

static int watchpoint_add(struct prompt *prompt, char *arguments, sonde_DebugBreakpointKind kind) {
  uint64_t address = 0, size = sizeof(uint64_t);
  int result;
  if (arguments[0] == '*') {
    result = prompt_address(prompt, prompt_word(&arguments) + 1, &address);
    if (result == 0 && arguments[0])
      result = prompt_number(prompt, arguments, sizeof(uint64_t), &size);
  } else {
    struct viewer viewer = prompt_viewer(prompt);
    struct variable variable;
    if ((result = variable_find(&viewer, arguments, &variable)) != 0)
      return result;
    if (variable.location.kind != LOCATION_MEMORY)
      return ERROR(&prompt->debugger.error, -EINVAL, "'%s' is not in memory", arguments);
    address = variable.location.number;
    size = variable.type.size;
  }
  sonde_DebugBreakpoint request = {.kind = kind, .address = address, .size = (uint32_t)size};
  return result < 0 ? result : breakpoint_add(prompt, &request);
}

int prompt_watch(struct prompt *prompt, char *arguments) {
  return watchpoint_add(prompt, arguments, sonde_DebugBreakpointKind_DEBUG_WATCH_WRITE);
}

int prompt_watch_access(struct prompt *prompt, char *arguments) {
  return watchpoint_add(prompt, arguments, sonde_DebugBreakpointKind_DEBUG_WATCH_ACCESS);
}

static int listed_print(void *context, uint64_t type, struct cursor payload) {
  sonde_DebugBreakpoint breakpoint;
  if (type == sonde_DebugRecord_DEBUG_RECORD_BREAKPOINT &&
      record_decode(payload, sonde_DebugBreakpoint_fields, &breakpoint))
    breakpoint_print(context, &breakpoint);
  return 0;
}

int prompt_breakpoints(struct prompt *prompt, char *arguments UNUSED) {
  return debugger_list(&prompt->debugger, sonde_DebugMethod_DEBUG_LIST_BREAKPOINTS,
                       &(sonde_DebugProcess){0}, listed_print, prompt);
}

// Those of other sessions are listed too, and are refused.
static int listed_remove(void *context, uint64_t type, struct cursor payload) {
  sonde_DebugBreakpoint breakpoint;
  if (type == sonde_DebugRecord_DEBUG_RECORD_BREAKPOINT &&
      record_decode(payload, sonde_DebugBreakpoint_fields, &breakpoint))
    debugger_call(context, sonde_DebugMethod_DEBUG_REMOVE_BREAKPOINT, &breakpoint, NULL);
  return 0;
}

int prompt_delete(struct prompt *prompt, char *arguments) {
  struct debugger *debugger = &prompt->debugger;
  if (!arguments[0])
    return debugger_list(debugger, sonde_DebugMethod_DEBUG_LIST_BREAKPOINTS,
                         &(sonde_DebugProcess){0}, listed_remove, debugger);
  uint64_t id;
  int result = prompt_number(prompt, arguments, UINT32_MAX, &id);
  return result < 0 ? result
                    : debugger_call(debugger, sonde_DebugMethod_DEBUG_REMOVE_BREAKPOINT,
                                    &(sonde_DebugBreakpoint){.id = (uint32_t)id}, NULL);
}
