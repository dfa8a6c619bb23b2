// The table of commands, and the running of one line.
#include "debug/prompt.h"

#include "base/text.h"
#include <errno.h>
#include <stdio.h>

static prompt_command prompt_help, prompt_quit;

static const struct {
  const char *name, *short_name, *arguments, *summary;
  prompt_command *run;
  bool outlasts_process;
} commands[] = {
    {"threads", "", "", "list the threads", prompt_threads},
    {"thread", "t", "TID", "choose a thread", prompt_thread},
    {"backtrace", "bt", "[all]", "show its stack, or every thread's", prompt_backtrace},
    {"frame", "f", "[N]", "choose a frame", prompt_frame},
    {"modules", "", "", "list the loaded files", prompt_modules},
    {"break", "b", "PLACE", "stop at FUNCTION, FILE:LINE, LINE or *ADDRESS", prompt_break},
    {"watch", "", "WHAT", "stop after a write to VARIABLE, or to *ADDRESS [SIZE]", prompt_watch},
    {"awatch", "", "WHAT", "the same, after a read too", prompt_watch_access},
    {"breakpoints", "", "", "list them", prompt_breakpoints},
    {"delete", "d", "[ID]", "remove one, or all", prompt_delete},
    {"continue", "c", "[TIME]", "run until a stop, Ctrl-C or the end of TIME", prompt_continue},
    {"step", "s", "", "run to the next line", prompt_step},
    {"next", "n", "", "the same, over calls", prompt_next},
    {"stepi", "si", "", "run one instruction", prompt_step_instruction},
    {"nexti", "ni", "", "the same, over a call", prompt_next_instruction},
    {"finish", "", "", "run until the frame returns", prompt_finish},
    {"until", "u", "PLACE", "run until the thread gets there", prompt_until},
    {"signal", "", "NUMBER", "continue with this signal instead; 0 for none", prompt_signal},
    {"print", "p", "NAME", "show a scalar variable, or $REGISTER", prompt_print},
    {"set", "", "NAME = VALUE", "change one", prompt_set},
    {"registers", "", "", "show the frame's general registers", prompt_registers},
    {"x", "", "ADDRESS [SIZE]", "show memory at a number, a pointer or &VARIABLE", prompt_examine},
    {"profile", "", "start [HZ] | stop [FILE]", "sample while it runs", prompt_profile, true},
    {"detach", "", "", "let the process go on alone", prompt_detach},
    {"kill", "", "", "end it", prompt_kill},
    {"help", "h", "", "show this list", prompt_help, true},
    {"quit", "q", "", "detach, or kill a program that was launched", prompt_quit, true},
};

static int prompt_help(struct prompt *prompt UNUSED, char *arguments UNUSED) {
  for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
    printf("%-11s %-2s %-24s %s\n", commands[i].name, commands[i].short_name, commands[i].arguments,
           commands[i].summary);
  return 0;
}

static int prompt_quit(struct prompt *prompt, char *arguments UNUSED) {
  prompt->wants_quit = true;
  return 0;
}

int prompt_execute(struct prompt *prompt, char *line) {
  struct error *error = &prompt->debugger.error;
  char *rest = text_trim(line), *name = prompt_word(&rest);
  if (!name[0] || name[0] == '#')
    return 0;
  if (strcasecmp(name, "info") == 0)
    name = prompt_word(&rest);
  for (size_t i = 0; name[0] && i < ARRAY_SIZE(commands); i++) {
    const char *arguments = commands[i].arguments;
    if (strcasecmp(name, commands[i].name) != 0 && strcasecmp(name, commands[i].short_name) != 0)
      continue;
    if (rest[0] ? !arguments[0] : arguments[0] && arguments[0] != '[')
      return ERROR(error, -EINVAL, "usage: %s %s", commands[i].name, arguments);
    int result = prompt_catch_up(prompt);
    if (result < 0 || (result && commands[i].run == prompt_continue))
      return MIN(result, 0);
    if (prompt->debugger.is_over && !commands[i].outlasts_process)
      return ERROR(error, -ESRCH, "process %u is no longer being debugged", prompt->debugger.pid);
    return commands[i].run(prompt, rest);
  }
  return ERROR(error, -EINVAL, "'%s' is not a command; `help` lists them", name);
}
