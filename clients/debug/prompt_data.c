// The commands that look at a stopped process, and change its data.
#include "debug/prompt.h"

#include "base/text.h"
#include "run/arguments.h"
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>

// Limit: memory shown by one `x`. Past it: refused.
#define LIMIT_DEBUG_DUMP_BYTES (1 * MIB)

enum {
  DUMP_ROW_BYTES = 16,
  DEFAULT_DUMP_BYTES = 64,
};

int prompt_threads(struct prompt *prompt, char *arguments UNUSED) {
  CLEANUP(backtraces_free) struct backtraces traces = {0};
  int result = backtraces_fetch(&traces, &prompt->debugger, 0);
  for (size_t i = 0; i < traces.count; i++) {
    const struct backtrace *trace = &traces.all[i];
    AUTO_BUFFER struct buffer place = {0};
    if (trace->count)
      frame_write(trace->frames, &place);
    printf("%c %-7u %-16s %s%s\n", trace->tid == prompt->stack.tid ? '*' : ' ', trace->tid,
           trace->name, buffer_text(&place), backtrace_remark(trace));
  }
  return result;
}

int prompt_thread(struct prompt *prompt, char *arguments) {
  if (strncasecmp(arguments, "apply", strlen("apply")) == 0)
    return ERROR(&prompt->debugger.error, -EINVAL,
                 "usage: thread TID; `bt all` shows every thread's stack");
  uint64_t tid;
  int result = prompt_number(prompt, arguments, INT32_MAX, &tid);
  if (result == 0 && !debugger_has_thread(&prompt->debugger, (uint32_t)tid))
    return ERROR(&prompt->debugger.error, -ESRCH, "there is no thread %s; `threads` lists them",
                 arguments);
  if (result == 0 && (result = prompt_choose_thread(prompt, (uint32_t)tid)) == 0)
    prompt_print_frame(prompt);
  return result;
}

int prompt_backtrace(struct prompt *prompt, char *arguments) {
  if (arguments[0] && strcasecmp(arguments, "all") != 0)
    return ERROR(&prompt->debugger.error, -EINVAL, "usage: backtrace [all]");
  CLEANUP(backtraces_free) struct backtraces traces = {0};
  AUTO_BUFFER struct buffer text = {0};
  int result = backtraces_fetch(&traces, &prompt->debugger, arguments[0] ? 0 : prompt->stack.tid);
  for (size_t i = 0; i < traces.count; i++) {
    const struct backtrace *trace = &traces.all[i];
    buffer_printf(&text, "thread %u (%s)%s\n", trace->tid, trace->name, backtrace_remark(trace));
    backtrace_write(trace, &text);
  }
  fputs(buffer_text(&text), stdout);
  return result;
}

int prompt_frame(struct prompt *prompt, char *arguments) {
  uint64_t number = prompt->frame;
  int result =
      arguments[0] ? prompt_number(prompt, arguments, MAX(prompt->stack.count, 1) - 1, &number) : 0;
  if (result < 0)
    return result;
  prompt->frame = (uint32_t)number;
  printf("#%u ", prompt->frame);
  prompt_print_frame(prompt);
  return 0;
}

int prompt_modules(struct prompt *prompt, char *arguments UNUSED) {
  for (size_t i = 0; i < prompt->debugger.module_count; i++) {
    const struct debug_module *module = prompt->debugger.modules[i];
    if (module->is_loaded)
      printf("0x%012" PRIx64 "-0x%012" PRIx64 " %-40s %s\n", module->described.code_start,
             module->described.code_end, module->build_id, module->described.file.path);
  }
  return 0;
}

int prompt_registers(struct prompt *prompt, char *arguments UNUSED) {
  struct viewer viewer = prompt_viewer(prompt);
  for (size_t i = 0; i < prompt->registers.count; i++) {
    const struct cpu_register *shown = &prompt->registers.all[i];
    if (shown->set != REGISTER_SET_GENERAL)
      continue;
    uint64_t bits;
    int result = variable_read(
        &viewer, &(struct variable){{SCALAR_POINTER, shown->size}, {LOCATION_REGISTER}, shown},
        &bits);
    if (result == 0)
      printf("%-8s 0x%016" PRIx64 " %" PRId64 "\n", shown->name, bits, (int64_t)bits);
    else if (result != -ENOENT)
      return result;
  }
  return 0;
}

static void row_print(uint64_t address, const uint8_t *bytes, size_t count) {
  printf("0x%012" PRIx64 " ", address);
  for (size_t i = 0; i < count; i++)
    printf(" %02x", bytes[i]);
  printf("%*s", (int)(DUMP_ROW_BYTES - count) * 3 + 2, "");
  for (size_t i = 0; i < count; i++)
    putchar(bytes[i] >= ' ' && bytes[i] <= '~' ? bytes[i] : '.');
  putchar('\n');
}

int prompt_examine(struct prompt *prompt, char *arguments) {
  uint64_t address, size = DEFAULT_DUMP_BYTES;
  int result = prompt_address(prompt, prompt_word(&arguments), &address);
  if (result == 0 && arguments[0])
    result = prompt_number(prompt, arguments, LIMIT_DEBUG_DUMP_BYTES, &size);
  for (uint64_t done = 0; result == 0 && done < size;) {
    uint8_t bytes[4 * KIB];
    ssize_t got = debugger_get(&prompt->debugger, (struct local){.address = address + done}, bytes,
                               (size_t)MIN(sizeof bytes, size - done));
    if (got <= 0)
      return (int)got;
    for (size_t at = 0; at < (size_t)got; at += DUMP_ROW_BYTES)
      row_print(address + done + at, bytes + at, MIN((size_t)got - at, DUMP_ROW_BYTES));
    done += (uint64_t)got;
  }
  return result;
}

int prompt_print(struct prompt *prompt, char *arguments) {
  struct viewer viewer = prompt_viewer(prompt);
  struct variable variable;
  uint64_t bits;
  int result = variable_find(&viewer, arguments, &variable);
  if (result != 0 || (result = variable_read(&viewer, &variable, &bits)) != 0)
    return result;
  AUTO_BUFFER struct buffer value = {0};
  scalar_write(variable.type, bits, &value);
  printf("%s = %s\n", arguments, buffer_text(&value));
  return 0;
}

int prompt_set(struct prompt *prompt, char *arguments) {
  struct error *error = &prompt->debugger.error;
  char *name = text_trim(strsep(&arguments, "="));
  if (!arguments)
    return ERROR(error, -EINVAL, "usage: set NAME = VALUE");
  if (text_starts_with(name, "var "))
    prompt_word(&name);
  struct viewer viewer = prompt_viewer(prompt);
  struct variable variable;
  uint64_t bits;
  int result = variable_find(&viewer, name, &variable);
  if (result != 0 ||
      (result = scalar_parse(variable.type, text_trim(arguments), &bits, error)) != 0 ||
      (result = variable_write(&viewer, &variable, bits)) != 0)
    return result;
  // A register can change the stack itself.
  uint32_t frame = prompt->frame;
  result = prompt_choose_thread(prompt, prompt->stack.tid);
  prompt->frame = frame < prompt->stack.count ? frame : 0;
  return result;
}

int prompt_profile(struct prompt *prompt, char *arguments) {
  struct debugger *debugger = &prompt->debugger;
  const char *verb = prompt_word(&arguments);
  if (strcasecmp(verb, "stop") == 0)
    return prompt->profiling
               ? debug_profiling_stop(debugger, &prompt->profiling, arguments[0] ? arguments : NULL)
               : ERROR(&debugger->error, -EINVAL, "no profile is running; use `profile start`");
  if (strcasecmp(verb, "start") != 0)
    return ERROR(&debugger->error, -EINVAL, "usage: profile start [HZ] | stop [FILE]");
  if (prompt->profiling || debugger->is_over)
    return ERROR(&debugger->error, -EBUSY, "%s",
                 prompt->profiling ? "a profile is already running" : "there is no process");
  uint32_t hz = 0;
  int result = arguments[0] ? rate_parse(arguments, &hz, &debugger->error) : 0;
  return result < 0 ? result : debug_profiling_start(debugger, hz, &prompt->profiling);
}
