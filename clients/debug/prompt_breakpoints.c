// The commands that set, list and remove breakpoints and watchpoints.
#include "debug/prompt.h"

#include "base/text.h"
#include "debug/places.h"
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>

static void places_search(struct debug_module *module, const char *name, uint64_t line,
                          struct places *places) {
  if (places->count || !module || !module->is_loaded)
    return;
  if (line)
    places_of_line(module, name, (int)line, places);
  else
    places_of_function(module, name, places);
  for (size_t i = 0; i < MIN(places->count, LIMIT_DEBUG_PLACES); i++)
    places->addresses[i] += module->described.bias;
}

int prompt_places(struct prompt *prompt, char *text, struct places *places) {
  struct debugger *debugger = &prompt->debugger;
  places->count = text[0] == '*';
  if (places->count)
    return prompt_address(prompt, text + 1, &places->addresses[0]);
  char *colon = strrchr(text, ':');
  uint64_t line = 0;
  if (colon && text_to_u64(colon + 1, INT_MAX, &line) == 0 && line)
    *colon = 0;
  places_search(debugger_program(debugger), text, line, places);
  for (size_t i = 0; i < debugger->module_count; i++)
    if (!debugger->modules[i]->described.is_program)
      places_search(debugger->modules[i], text, line, places);
  if (places->count > LIMIT_DEBUG_PLACES)
    return ERROR(&debugger->error, -E2BIG, "'%s' has code in more than %u places", text,
                 LIMIT_DEBUG_PLACES);
  if (line && !places->count)
    return ERROR(&debugger->error, -ENOENT,
                 "no loaded module has debug info with code at or after %s:%" PRIu64, text, line);
  return 0;
}

static void breakpoint_print(struct prompt *prompt, sonde_DebugBreakpoint *breakpoint) {
  text_make_printable(breakpoint->function);
  printf("%s %u", breakpoint->size ? "watchpoint" : "breakpoint", breakpoint->id);
  if (breakpoint->hits)
    printf(", hit %" PRIu64 " time%s", breakpoint->hits, breakpoint->hits == 1 ? "" : "s");
  printf(": ");
  if (breakpoint->size)
    printf("%u bytes at 0x%" PRIx64 "\n", breakpoint->size, breakpoint->address);
  else if (breakpoint->address)
    prompt_print_place(prompt, breakpoint->address);
  else
    printf("%s is pending until a module has it\n",
           breakpoint->function[0] ? breakpoint->function : "its address");
}

static int breakpoint_add(struct prompt *prompt, sonde_DebugBreakpoint *request) {
  sonde_DebugBreakpoint added;
  int result =
      debugger_call(&prompt->debugger, sonde_DebugMethod_DEBUG_ADD_BREAKPOINT, request, &added);
  if (result == 0)
    breakpoint_print(prompt, &added);
  return result;
}

int prompt_break(struct prompt *prompt, char *arguments) {
  struct places places;
  sonde_DebugBreakpoint request = {0};
  if (strlen(arguments) >= sizeof request.function)
    return ERROR(&prompt->debugger.error, -E2BIG, "a name can have at most %zu bytes",
                 sizeof request.function - 1);
  int result = prompt_places(prompt, arguments, &places);
  if (result == 0 && !places.count) {
    TEXT_COPY(request.function, arguments);
    return breakpoint_add(prompt, &request);
  }
  for (size_t i = 0; result == 0 && i < places.count; i++) {
    request.address = places.addresses[i];
    result = breakpoint_add(prompt, &request);
  }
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
