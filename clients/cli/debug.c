#include "base/log.h"
#include "cli/command.h"
#include "debug/choice.h"
#include "debug/line_editor.h"
#include "debug/prompt.h"
#include <stdio.h>

enum {
  OPTION_EXECUTE = OPTION_FIRST_OWN,
  OPTION_BATCH,
};

struct script {
  char **lines; // ends with NULL
  bool is_batch;
};

// A person can go on after a mistake, but a script must not.
static int prompt_run(struct prompt *prompt, const struct script *script) {
  bool is_interactive = !script->is_batch && isatty(STDIN_FILENO);
  for (char **given = script->lines; !prompt->wants_quit;) {
    fflush(stdout);
    AUTO_FREE char *typed = *given || script->is_batch ? NULL : line_editor_read("(sonde) ");
    char *line = *given ? *given++ : typed;
    if (prompt_take_interrupt(prompt) && is_interactive && !line) {
      putchar('\n');
      continue;
    }
    if (!line)
      break;
    int result = prompt_execute(prompt, line);
    fflush(stdout);
    if (result < 0)
      log_error("%s", prompt->debugger.error.message);
    if (result < 0 && (!is_interactive || client_is_lost(prompt->debugger.client)))
      return EXIT_FAILURE;
  }
  return EXIT_SUCCESS;
}

static int debug(struct client *client, sonde_Target *target, char *const *command,
                 struct symbol_options symbols, const struct script *script) {
  CLEANUP(prompt_free)
  struct prompt prompt = {.debugger = {client, {.stop_signals = prompt_stop_signals()}, symbols}};
  const struct debugger *debugger = &prompt.debugger;
  int status = debugger_start(&prompt.debugger, target, command) < 0 || prompt_begin(&prompt) < 0
                   ? command_fail("%s", debugger->error.message)
                   : prompt_run(&prompt, script);
  const sonde_DebugEnd *end = &debugger->end;
  int own_status = (int)(end->signal ? 128 + end->signal : end->code) & 0xff;
  return debugger->is_launched && own_status ? own_status : status;
}

static int run(const struct global_options *global, int argc, char **argv) {
  static const struct option known[] = {
      TARGET_LONG_OPTIONS,
      {"ex", required_argument, NULL, OPTION_EXECUTE},
      {"batch", no_argument, NULL, OPTION_BATCH},
      DEBUG_DIR_OPTION,
      {"help", no_argument, NULL, 'h'},
      {0},
  };
  AUTO_FREE char **lines = calloc((size_t)argc + 1, sizeof(char *));
  if (!lines)
    return command_fail("out of memory");
  struct script script = {lines};
  sonde_Target target = {0};
  struct symbol_options symbols = {.source_lines = true};
  struct error error;
  size_t count = 0;
  for (int option;
       (option = getopt_long_only(argc, argv, "+:h" TARGET_SHORT_OPTIONS, known, NULL)) != -1;) {
    int result = target_option_parse(option, optarg, &target, &error);
    if (result == OPTION_NOT_TAKEN)
      result = symbol_option_parse(option, optarg, &symbols, &error);
    if (result < 0)
      return command_usage_error("%s", error.message);
    if (option == OPTION_EXECUTE)
      lines[count++] = optarg;
    else if (option == OPTION_BATCH)
      script.is_batch = true;
    else if (result)
      return command_other_option(option, argv);
  }
  if (choice_check(&target, argv + optind, &error) < 0)
    return command_usage_error("%s", error.message);
  struct client *client;
  if (client_connect(global->address, global->token_file, &client, &error) < 0)
    return command_fail("%s", error.message);
  int status = debug(client, &target, argv + optind, symbols, &script);
  client_close(client);
  return status;
}

const struct command debug_command = {
    .name = "debug",
    .summary = "stop a process and look at it, from a prompt or a script",
    .help = "Usage: sonde [-H ADDRESS] debug [OPTIONS] TARGET\n"
            "\n"
            "Suspends a process, and takes commands: threads, backtrace, break, continue, step,\n"
            "next, print, set, profile and more, which `help` lists. Quitting detaches.\n"
            "\n"
            "  -ex COMMAND          run this first; may be repeated\n"
            "      --batch          then quit, without reading standard input\n" DEBUG_DIR_HELP
            "\n" CHOICE_HELP
            "  -- COMMAND...        a program to launch, suspended before its first instruction\n",
    .run = run,
};
