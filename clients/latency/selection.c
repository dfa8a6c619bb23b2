#include "latency/selection.h"

#include "base/array.h"
#include "base/log.h"
#include "base/text.h"
#include <errno.h>

struct selected_file {
  uint32_t module;
  struct module_names *names; // may be NULL
  size_t searched_count;      // of the wanted functions
  bool is_open;               // the agent expects more
};

struct match {
  uint64_t address;
  uint32_t wanted, name; // the latter in `names`
  size_t oddness;        // among aliases, the lowest gives the name
  bool is_part, is_indirect;
  int number; // negative if it is not to be probed
};

struct search {
  const struct selection *selection;
  size_t first;
  struct match *matches;
  size_t count, capacity;
  struct interner names;
  struct buffer name;
  bool is_in_stubs, has_failed;
};

void selection_free(struct selection *selection) {
  for (size_t i = 0; i < selection->wanted_count; i++)
    pattern_free(&selection->wanted[i].pattern);
  free(selection->wanted);
  free(selection->files);
}

static int want(struct selection *selection, const char *text, int caller, bool is_import) {
  for (size_t i = 0; i < selection->wanted_count; i++)
    if (selection->wanted[i].caller == caller && selection->wanted[i].is_import == is_import &&
        strcmp(selection->wanted[i].pattern.text, text) == 0)
      return 0;
  if (ARRAY_RESERVE(selection->wanted, selection->wanted_capacity, selection->wanted_count + 1) < 0)
    return -ENOMEM;
  struct wanted_function *wanted = &selection->wanted[selection->wanted_count++];
  *wanted = (struct wanted_function){.caller = caller, is_import};
  return pattern_init(&wanted->pattern, text, caller >= 0);
}

int selection_add_pattern(struct selection *selection, const char *text) {
  int result = want(selection, text, -1, false);
  selection->pattern_count = selection->wanted_count;
  uint32_t more = result == 0 && selection->wanted[selection->wanted_count - 1].pattern.glob
                      ? LIMIT_LATENCY_FUNCTIONS
                      : 1;
  selection->function_count = MIN(selection->function_count + more, LIMIT_LATENCY_FUNCTIONS);
  return result;
}

static void take_function(void *context, const struct module_function *function) {
  struct search *search = context;
  const char *symbol = function->symbol;
  for (size_t i = search->first; i < search->selection->wanted_count; i++) {
    const struct pattern *pattern = &search->selection->wanted[i].pattern;
    if (search->selection->wanted[i].is_import != search->is_in_stubs ||
        !pattern_matches(pattern, symbol, function->demangling, &search->name) ||
        (!function->is_go && strstr(symbol, ".cold")) ||
        // Go's wrappers for assembly have the name of the function that they call.
        (function->is_go && text_ends_with(symbol, ".abi0") && pattern->glob))
      continue;
    struct match match = {function->address, (uint32_t)i,
                          .oddness = strspn(symbol, "_") * KIB + search->name.size,
                          .is_part = !function->is_go && strstr(symbol, ".part."),
                          .is_indirect = function->is_indirect};
    text_make_printable((char *)buffer_text(&search->name));
    if (interner_add(&search->names, buffer_text(&search->name), search->name.size, &match.name) <
            0 ||
        ARRAY_RESERVE(search->matches, search->capacity, search->count + 1) < 0)
      search->has_failed = true;
    else
      search->matches[search->count++] = match;
  }
}

static int compare_matches(const void *left, const void *right) {
  const struct match *a = left, *b = right;
  if (a->address != b->address)
    return a->address < b->address ? -1 : 1;
  if (a->wanted != b->wanted)
    return a->wanted < b->wanted ? -1 : 1;
  return (a->oddness > b->oddness) - (a->oddness < b->oddness);
}

static bool may_want_for(const struct selection *selection, uint32_t number) {
  return number < selection->timings->names.count &&
         selection->wanted_count < selection->pattern_count + LIMIT_LATENCY_TAIL_CALLEES;
}

static int want_tail_callee(struct selection *selection, struct module_names *names,
                            const sonde_LatencyFunction *stub) {
  struct frame_name frame;
  module_names_lookup(names, stub->address, &frame, 1);
  if (!text_ends_with(frame.name, "@plt") || !may_want_for(selection, stub->number))
    return 0;
  AUTO_FREE char *name = strndup(frame.name, strlen(frame.name) - strlen("@plt"));
  return name ? want(selection, name, (int)stub->number, false) : -ENOMEM;
}

static sonde_LatencyAwaited find_awaited(const struct selection *selection) {
  sonde_LatencyAwaited awaited = sonde_LatencyAwaited_LATENCY_AWAITS_NOTHING;
  for (size_t i = 0; i < selection->pattern_count; i++)
    if (!selection->wanted[i].has_matched)
      return sonde_LatencyAwaited_LATENCY_AWAITS_FUNCTION;
    else if (selection->wanted[i].pattern.glob)
      awaited = sonde_LatencyAwaited_LATENCY_AWAITS_MORE;
  return awaited;
}

// Empties the request.
static int send_functions(struct selection *selection, struct selected_file *file,
                          sonde_LatencyFunctions *request) {
  AUTO_FREE sonde_LatencyAdded *added = calloc(1, sizeof *added);
  if (!added)
    return -ENOMEM;
  request->capture_id = selection->capture->started.capture_id;
  request->module = file->module;
  request->awaited = find_awaited(selection);
  file->is_open = request->has_more;
  struct client_call call = {.service = "probe",
                             .method = sonde_ProbeMethod_PROBE_METHOD_ADD_FUNCTIONS,
                             .request_type = sonde_LatencyFunctions_fields,
                             .request = request,
                             .reply_type = sonde_LatencyAdded_fields,
                             .reply = added};
  int result = client_call(selection->capture->run.client, &call);
  request->functions_count = 0;
  if (result < 0 && result != -ECANCELED && !selection->capture->call.is_done)
    log_error("%s", call.error.message);
  if (result < 0)
    return 0;
  for (sonde_LatencyRefusal *refusal = added->refusals;
       refusal < added->refusals + added->refusals_count; refusal++)
    if (refusal->number < selection->timings->names.count) {
      text_make_printable(refusal->reason);
      TEXT_COPY(selection->timings->all[refusal->number].refusal, refusal->reason);
    }
  for (size_t i = 0; result == 0 && file->names && i < added->stubs_count; i++)
    result = want_tail_callee(selection, file->names, &added->stubs[i]);
  for (size_t i = 0; result == 0 && i < added->unfollowed_count; i++) {
    uint32_t number = added->unfollowed[i];
    if (may_want_for(selection, number))
      result = want(selection, selection->timings->all[number].name, (int)number, true);
  }
  return result;
}

// Returns its number, or a negative errno if it is not to be probed.
static int number_match(struct selection *selection, const struct search *search,
                        const struct match *match) {
  struct wanted_function *wanted = &selection->wanted[match->wanted];
  if (match->is_indirect && (wanted->caller >= 0 || wanted->pattern.glob))
    return -ENOENT;
  wanted->has_matched = true;
  if (wanted->caller >= 0)
    return wanted->caller;
  int number = timings_number(selection->timings, interner_key(&search->names, match->name),
                              selection->function_count);
  selection->is_full |= number == -E2BIG;
  if (number < 0 || !match->is_indirect)
    return number;
  TEXT_COPY(selection->timings->all[number].refusal,
            "it only chooses among variants for each CPU; name those, as in '__NAME_*'");
  return -ENOENT;
}

static int search_file(struct selection *selection, struct selected_file *file) {
  struct search search = {selection, file->searched_count};
  CLEANUP(interner_free) struct interner sent = {0};
  file->searched_count = selection->wanted_count;
  if (file->names)
    module_names_visit_functions(file->names, take_function, &search);
  for (size_t i = search.first; i < selection->wanted_count; i++)
    search.is_in_stubs |= selection->wanted[i].is_import;
  if (file->names && search.is_in_stubs)
    module_names_visit_stubs(file->names, take_function, &search);
  if (search.count)
    qsort(search.matches, search.count, sizeof *search.matches, compare_matches);
  for (size_t i = 0; i < search.count; i++) {
    struct match *match = &search.matches[i];
    bool is_alias = i && match[-1].address == match->address && match[-1].wanted == match->wanted;
    match->number = is_alias ? -ENOENT : number_match(selection, &search, match);
  }
  sonde_LatencyFunctions request = {.has_more = true};
  int result = search.has_failed ? -ENOMEM : 0;
  for (size_t i = 0; result == 0 && !selection->is_full && i < search.count; i++) {
    const struct match *match = &search.matches[i];
    int number = match->number;
    uint64_t key[] = {match->address, (uint64_t)number};
    if (number < 0 || interner_add(&sent, key, sizeof key, &(uint32_t){0}) <= 0)
      continue;
    request.functions[request.functions_count++] = (sonde_LatencyFunction){
        (uint32_t)number, match->address,
        selection->wanted[match->wanted].is_import     ? sonde_LatencyRole_LATENCY_IMPORT
        : selection->wanted[match->wanted].caller >= 0 ? sonde_LatencyRole_LATENCY_TAIL_CALLEE
        : match->is_part                               ? sonde_LatencyRole_LATENCY_PART
                                                       : sonde_LatencyRole_LATENCY_FUNCTION};
    if (request.functions_count == ARRAY_SIZE(request.functions))
      result = send_functions(selection, file, &request);
  }
  if (result == 0 && request.functions_count)
    result = send_functions(selection, file, &request);
  free(search.matches);
  interner_free(&search.names);
  buffer_free(&search.name);
  return result;
}

static int take_files(struct selection *selection) {
  struct symbolizer *symbolizer = &selection->capture->symbolizer;
  for (; selection->file_count < selection->timings->file_count; selection->file_count++) {
    symbolizer_open_sources(symbolizer);
    if (ARRAY_RESERVE(selection->files, selection->file_capacity, selection->file_count + 1) < 0)
      return -ENOMEM;
    struct selected_file *file = &selection->files[selection->file_count];
    *file =
        (struct selected_file){selection->timings->files[selection->file_count], .is_open = true};
    for (size_t i = 0; i < symbolizer->source_count; i++)
      if (symbolizer->sources[i] && symbolizer->sources[i]->module.id == file->module)
        file->names = symbolizer->sources[i]->names;
  }
  return 0;
}

// A file's probes wait until the functions that its own jump to have been sought in all the others.
int selection_update(struct selection *selection) {
  int result = 0;
  for (bool has_searched = true; result == 0 && has_searched;) {
    result = take_files(selection);
    has_searched = false;
    for (size_t i = 0; result == 0 && i < selection->file_count; i++)
      if (selection->files[i].searched_count < selection->wanted_count) {
        result = search_file(selection, &selection->files[i]);
        has_searched = true;
      }
    for (size_t i = selection->file_count; result == 0 && !has_searched && i--;)
      if (selection->files[i].is_open)
        result = send_functions(selection, &selection->files[i], &(sonde_LatencyFunctions){0});
    has_searched |= selection->file_count < selection->timings->file_count;
  }
  return result;
}
