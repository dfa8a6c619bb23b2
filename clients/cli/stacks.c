#include "base/text.h"
#include "cli/command.h"
#include "debug/choice.h"
#include "debug/snapshot.h"
#include "formats/json_builder.h"
#include <stdio.h>

enum {
  OPTION_JSON = OPTION_FIRST_OWN,
  OPTION_FORCE_STOP,
};

struct options {
  struct symbol_options symbols;
  bool as_json, force_stop;
};

// Threads with one and the same stack.
struct group {
  const struct backtrace *first;
  size_t count;
};

static int stack_compare(const struct backtrace *a, const struct backtrace *b) {
  if (a->count != b->count)
    return a->count < b->count ? -1 : 1;
  int order = memcmp(a->frames, b->frames, a->count * sizeof *a->frames);
  order = order ? order : strcmp(a->truncation, b->truncation);
  return order ? order : strcmp(backtrace_remark(a), backtrace_remark(b));
}

static int thread_compare(const void *left, const void *right) {
  const struct backtrace *a = left, *b = right;
  int order = stack_compare(a, b);
  return order ? order : (a->tid > b->tid) - (a->tid < b->tid);
}

// The odd one out is usually the one that matters, so small groups come first.
static int group_compare(const void *left, const void *right) {
  const struct group *a = left, *b = right;
  if (a->count != b->count)
    return a->count < b->count ? -1 : 1;
  return (a->first->tid > b->first->tid) - (a->first->tid < b->first->tid);
}

static size_t groups_make(struct backtraces *traces, struct group *groups) {
  size_t count = 0;
  if (traces->count)
    qsort(traces->all, traces->count, sizeof *traces->all, thread_compare);
  for (size_t i = 0; i < traces->count; i++) {
    if (!i || stack_compare(&traces->all[i - 1], &traces->all[i]) != 0)
      groups[count++] = (struct group){&traces->all[i]};
    groups[count - 1].count++;
  }
  qsort(groups, count, sizeof *groups, group_compare);
  return count;
}

static void group_print(const struct group *group) {
  AUTO_BUFFER struct buffer text = {0};
  buffer_printf(&text, "\n%zu thread%s:", group->count, group->count == 1 ? "" : "s");
  for (size_t i = 0; i < group->count; i++)
    buffer_printf(&text, "%s %u (%s)", i ? "," : "", group->first[i].tid, group->first[i].name);
  buffer_printf(&text, "%s\n", backtrace_remark(group->first));
  backtrace_write(group->first, &text);
  fputs(buffer_text(&text), stdout);
}

static void json_add_printable(struct json_builder *json, json_object *object, const char *key,
                               const char *text) {
  AUTO_FREE char *copy = strdup(text);
  if (copy)
    text_make_printable(copy);
  json_add(json, object, key, copy ? json_object_new_string(copy) : NULL);
}

static void frame_add_json(struct json_builder *json, json_object *frames,
                           const struct debug_frame *frame) {
  struct frame_name names[LIMIT_DEBUG_INLINED_CALLS];
  size_t count = frame_names(frame, names, ARRAY_SIZE(names));
  for (size_t i = 0; i < count; i++) {
    json_object *added = json_add(json, frames, NULL, json_object_new_object());
    json_add_printable(json, added, "function", names[i].name);
    json_add_printable(json, added, "file", names[i].file);
    json_add_number(json, added, "line", names[i].line);
    json_add_text(json, added, "module", frame->module ? frame->module->described.file.path : "");
    json_add_number(json, added, "address", frame->function.name ? 0 : frame->address);
    json_add(json, added, "inlined", json_object_new_boolean(i + 1 < count));
  }
}

static void group_add_json(struct json_builder *json, json_object *stacks,
                           const struct group *group) {
  const struct backtrace *trace = group->first;
  json_object *stack = json_add(json, stacks, NULL, json_object_new_object());
  json_object *threads = json_add(json, stack, "threads", json_object_new_array());
  for (size_t i = 0; i < group->count; i++) {
    json_object *thread = json_add(json, threads, NULL, json_object_new_object());
    json_add_number(json, thread, "tid", trace[i].tid);
    json_add_text(json, thread, "comm", trace[i].name);
  }
  json_add(json, stack, "blocked",
           json_object_new_boolean(trace->state == sonde_DebugState_DEBUG_BLOCKED));
  json_add_text(json, stack, "truncated", trace->truncation);
  json_object *frames = json_add(json, stack, "frames", json_object_new_array());
  for (size_t i = 0; i < trace->count; i++)
    frame_add_json(json, frames, &trace->frames[i]);
}

static int process_show(struct client *client, uint32_t pid, const struct options *options,
                        struct json_builder *json) {
  CLEANUP(process_snapshot_free)
  struct process_snapshot snapshot = {{client, .symbols = options->symbols}, options->force_stop};
  struct backtraces *traces = &snapshot.traces;
  sonde_DebugContext *context = &snapshot.debugger.context;
  if (process_snapshot_take(&snapshot, pid) < 0)
    return command_fail("%s", snapshot.debugger.error.message);
  for (uint32_t i = 0; i < snapshot.decoder.notices.count; i++)
    fprintf(stderr, "sonde: %s\n", (const char *)interner_key(&snapshot.decoder.notices, i));
  AUTO_FREE struct group *groups = calloc(traces->count + 1, sizeof *groups);
  if (!groups)
    return command_fail("out of memory");
  size_t count = groups_make(traces, groups);
  text_make_printable(context->name);
  if (json) {
    json_object *process = json_add(json, json->root, NULL, json_object_new_object());
    json_add_number(json, process, "pid", context->pid);
    json_add_text(json, process, "comm", context->name);
    json_object *stacks = json_add(json, process, "stacks", json_object_new_array());
    for (size_t i = 0; i < count; i++)
      group_add_json(json, stacks, &groups[i]);
    return EXIT_SUCCESS;
  }
  printf("process %u (%s): %zu thread%s\n", context->pid, context->name, traces->count,
         traces->count == 1 ? "" : "s");
  for (size_t i = 0; i < count; i++)
    group_print(&groups[i]);
  return EXIT_SUCCESS;
}

static int show(struct client *client, const sonde_Target *target, const struct options *options) {
  bool as_json = options->as_json;
  AUTO_JSON_BUILDER struct json_builder json = {as_json ? json_object_new_array() : NULL};
  int status = EXIT_SUCCESS;
  for (size_t i = 0; i < target->pids_count && !client_is_lost(client); i++) {
    if (i && !as_json)
      putchar('\n');
    status |= process_show(client, target->pids[i], options, as_json ? &json : NULL);
  }
  if (!as_json)
    return status;
  const char *text = json_builder_text(&json, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED);
  if (!text)
    return command_fail("out of memory");
  puts(text);
  return status;
}

static int run(const struct global_options *global, int argc, char **argv) {
  static const struct option known[] = {
      TARGET_LONG_OPTIONS,
      SYMBOL_LONG_OPTIONS,
      {"json", no_argument, NULL, OPTION_JSON},
      {"force-stop", no_argument, NULL, OPTION_FORCE_STOP},
      {"help", no_argument, NULL, 'h'},
      {0},
  };
  sonde_Target target = {0};
  struct options options = {{.source_lines = true}};
  struct error error;
  for (int option;
       (option = getopt_long(argc, argv, "+:h" TARGET_SHORT_OPTIONS, known, NULL)) != -1;) {
    int result = target_option_parse(option, optarg, &target, &error);
    if (result == OPTION_NOT_TAKEN)
      result = symbol_option_parse(option, optarg, &options.symbols, &error);
    if (result < 0)
      return command_usage_error("%s", error.message);
    if (result && option != OPTION_JSON && option != OPTION_FORCE_STOP)
      return command_other_option(option, argv);
    options.as_json |= option == OPTION_JSON;
    options.force_stop |= option == OPTION_FORCE_STOP;
  }
  if (choice_check(&target, argv + optind, &error) < 0)
    return command_usage_error("%s", error.message);
  if (argv[optind])
    return command_usage_error("stacks looks at running processes; choose with -p, -t or --name");
  struct client *client;
  if (client_connect(global->address, global->token_file, &client, &error) < 0)
    return command_fail("%s", error.message);
  int status = choice_resolve(client, &target, &error) < 0 ? command_fail("%s", error.message)
                                                           : show(client, &target, &options);
  client_close(client);
  return status;
}

const struct command stacks_command = {
    .name = "stacks",
    .summary = "show every thread's stack now, with identical ones grouped",
    .help = "Usage: sonde [-H ADDRESS] stacks [OPTIONS] TARGET\n"
            "\n"
            "Reads each thread as it waits or runs. One is stopped, for a moment, only if that\n"
            "does not give its whole stack, and not where a stop could change its system call.\n"
            "-p and --name may give several processes.\n"
            "\n"
            "      --force-stop     stop such threads too, though a call may then return early\n"
            "      --json           write JSON\n" SYMBOL_HELP "\n" CHOICE_HELP,
    .run = run,
};
