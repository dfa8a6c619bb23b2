// The commands of `sonde debug`. Between two of them, every thread is suspended.
#pragma once

#include "debug/profiling.h"
#include "debug/variables.h"

// The caller zeroes it and starts the debugger.
struct prompt {
  struct debugger debugger;
  struct register_file registers;
  struct backtrace stack; // of the chosen thread
  uint32_t frame;
  sonde_DebugDelivery delivery; // for the next run, if its `tid` is set
  struct debug_profiling *profiling;
  int interrupt_fd;         // readable after Ctrl-C
  bool has_unmet_interrupt; // a launched program may have that SIGINT pending
  bool wants_quit;
};

// The signals that stop the process; the others go straight to it.
uint64_t prompt_stop_signals(void);

int prompt_begin(struct prompt *prompt);
void prompt_free(struct prompt *prompt);
// Runs one line. Failures are explained in the debugger's error.
int prompt_execute(struct prompt *prompt, char *line);
// Whether Ctrl-C was pressed since the last call.
bool prompt_take_interrupt(struct prompt *prompt);

// Takes in what happened while the prompt waited: the process may have been killed, or run by
// another session. Returns 1 after saying that it has ended.
int prompt_catch_up(struct prompt *prompt);

// For the commands.
int prompt_choose_thread(struct prompt *prompt, uint32_t tid);
struct viewer prompt_viewer(struct prompt *prompt);
void prompt_print_frame(const struct prompt *prompt);
void prompt_print_place(struct prompt *prompt, uint64_t address);
int prompt_number(struct prompt *prompt, const char *text, uint64_t most, uint64_t *number);
// A number, a register, a pointer or &VARIABLE.
int prompt_address(struct prompt *prompt, const char *text, uint64_t *address);
// Cuts the first word off `*rest`; "" if there is none.
char *prompt_word(char **rest);

typedef int prompt_command(struct prompt *prompt, char *arguments);

prompt_command prompt_break, prompt_watch, prompt_watch_access, prompt_breakpoints, prompt_delete;
prompt_command prompt_continue, prompt_step, prompt_next, prompt_step_instruction,
    prompt_next_instruction, prompt_finish, prompt_until, prompt_signal, prompt_detach, prompt_kill;
prompt_command prompt_threads, prompt_thread, prompt_backtrace, prompt_frame, prompt_registers,
    prompt_examine, prompt_print, prompt_set, prompt_modules, prompt_profile;

// Addresses in memory for FUNCTION, FILE:LINE or *ADDRESS. None for a function not yet loaded.
struct places;
int prompt_places(struct prompt *prompt, char *text, struct places *places);
