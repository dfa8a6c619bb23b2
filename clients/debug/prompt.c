#include "debug/prompt.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>

static int interrupt_pipe[2] = {-1, -1};

uint64_t prompt_stop_signals(void) {
  static const int signals[] = {SIGINT, SIGQUIT, SIGILL,  SIGTRAP, SIGABRT,
                                SIGBUS, SIGFPE,  SIGSEGV, SIGSYS};
  uint64_t mask = 0;
  for (size_t i = 0; i < ARRAY_SIZE(signals); i++)
    mask |= UINT64_C(1) << (signals[i] - 1);
  return mask;
}

static void interrupt_arrived(int signal UNUSED) {
  int saved = errno;
  UNUSED ssize_t put = write(interrupt_pipe[1], "", 1);
  errno = saved;
}

bool prompt_take_interrupt(struct prompt *prompt) {
  char bytes[256];
  bool is_pressed = read(prompt->interrupt_fd, bytes, sizeof bytes) > 0;
  prompt->has_unmet_interrupt |= is_pressed;
  return is_pressed;
}

int prompt_begin(struct prompt *prompt) {
  struct debugger *debugger = &prompt->debugger;
  if (pipe2(interrupt_pipe, O_CLOEXEC | O_NONBLOCK) < 0)
    return ERROR(&debugger->error, -errno, "cannot make a pipe: %m");
  prompt->interrupt_fd = interrupt_pipe[0];
  sigaction(SIGINT, &(struct sigaction){.sa_handler = interrupt_arrived}, NULL);
  register_file_init(&prompt->registers, debugger->cpu, NULL);
  int result = prompt_choose_thread(prompt, debugger->is_launched ? 0 : debugger->options.pid);
  if (result < 0)
    return result;
  printf("%s process %u, with %zu thread%s\n", debugger->is_launched ? "launched" : "attached to",
         debugger->pid, debugger->tid_count, debugger->tid_count == 1 ? "" : "s");
  return 0;
}

void prompt_free(struct prompt *prompt) {
  debug_profiling_free(prompt->profiling);
  backtrace_free(&prompt->stack);
  debugger_free(&prompt->debugger);
}

char *prompt_word(char **rest) {
  char *word = *rest;
  *rest += strcspn(word, " \t");
  if (**rest)
    *(*rest)++ = 0;
  *rest += strspn(*rest, " \t");
  return word;
}

int prompt_choose_thread(struct prompt *prompt, uint32_t tid) {
  struct debugger *debugger = &prompt->debugger;
  if (!debugger_has_thread(debugger, tid))
    tid = debugger_has_thread(debugger, debugger->pid) || !debugger->tid_count ? debugger->pid
                                                                               : debugger->tids[0];
  CLEANUP(backtraces_free) struct backtraces traces = {0};
  int result = backtraces_fetch(&traces, debugger, tid);
  if (result < 0 || !traces.count)
    return result < 0 ? result : ERROR(&debugger->error, -ESRCH, "thread %u has exited", tid);
  backtrace_free(&prompt->stack);
  prompt->stack = traces.all[--traces.count];
  prompt->frame = 0;
  return 0;
}

struct viewer prompt_viewer(struct prompt *prompt) {
  const struct backtrace *stack = &prompt->stack;
  return (struct viewer){&prompt->debugger, &prompt->registers, stack->tid, prompt->frame,
                         stack->count ? stack->frames[prompt->frame] : (struct debug_frame){0}};
}

static void print_frame(const struct debug_frame *frame) {
  AUTO_BUFFER struct buffer text = {0};
  frame_write(frame, &text);
  puts(buffer_text(&text));
}

void prompt_print_frame(const struct prompt *prompt) {
  print_frame(prompt->stack.count ? &prompt->stack.frames[prompt->frame]
                                  : &(struct debug_frame){0});
}

void prompt_print_place(struct prompt *prompt, uint64_t address) {
  struct debug_module *module = debugger_module_at(&prompt->debugger, address);
  printf("0x%" PRIx64 " ", address);
  print_frame(&(struct debug_frame){module, address - (module ? module->described.bias : 0)});
}

int prompt_number(struct prompt *prompt, const char *text, uint64_t most, uint64_t *number) {
  struct error *error = &prompt->debugger.error;
  int result = scalar_parse((struct scalar_type){SCALAR_UNSIGNED, 8}, text, number, error);
  if (result == 0 && *number > most)
    return ERROR(error, -ERANGE, "%s is too large; the most is %" PRIu64, text, most);
  return result;
}

int prompt_address(struct prompt *prompt, const char *text, uint64_t *address) {
  if (text[0] >= '0' && text[0] <= '9')
    return prompt_number(prompt, text, UINT64_MAX, address);
  struct viewer viewer = prompt_viewer(prompt);
  struct variable variable;
  int result = variable_find(&viewer, text, &variable);
  return result != 0 ? result : variable_read(&viewer, &variable, address);
}
