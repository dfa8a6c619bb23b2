// The commands that let the process run.
#include "debug/prompt.h"

#include "base/clock.h"
#include "debug/places.h"
#include "run/arguments.h"
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>

enum {
  POLL_MS = 1000,
  // What a run returns, besides a failure.
  RUN_STEPPED = 0, // the step is done, and nothing has been printed
  RUN_STOPPED = 1, // something else ended it, and has been printed
  RUN_AGAIN = 2,   // it met only a Ctrl-C that was dealt with before
};

static int end_print(struct prompt *prompt) {
  const struct debugger *debugger = &prompt->debugger;
  if (debugger->call.result < 0)
    return debugger->call.result;
  if (!debugger->end.has_exited)
    printf("detached from process %u\n", debugger->pid);
  else if (debugger->end.signal)
    printf("process %u was ended by signal %u (%s)\n", debugger->pid, debugger->end.signal,
           strsignal((int)debugger->end.signal));
  else
    printf("process %u exited with status %u\n", debugger->pid, debugger->end.code);
  return RUN_STOPPED;
}

static void stop_print(struct prompt *prompt, const sonde_DebugStop *stop) {
  printf("thread %u ", stop->invocation.tid);
  if (stop->reason == sonde_DebugStopReason_DEBUG_STOP_SIGNAL)
    printf("got signal %u (%s) in ", stop->signal, strsignal((int)stop->signal));
  else if (stop->breakpoints_count)
    printf("hit %s %u in ",
           stop->reason == sonde_DebugStopReason_DEBUG_STOP_WATCHPOINT ? "watchpoint"
                                                                       : "breakpoint",
           stop->breakpoints[0]);
  else
    printf("began a new program in ");
  prompt_print_frame(prompt);
}

struct run {
  uint32_t stepping_tid;
  bool has_stop, has_printed, needs_suspend, is_interrupted, met_old_interrupt;
};

static void run_take_stop(struct prompt *prompt, struct run *run, const sonde_DebugStop *stop) {
  bool is_step = stop->reason == sonde_DebugStopReason_DEBUG_STOP_STEP;
  // A stop of another session's making lasts only as long as that session wants.
  run->needs_suspend |= stop->is_followed || !is_step || stop->invocation.tid != run->stepping_tid;
  // Ctrl-C also goes to a program on our terminal, but was meant for us. If the program was
  // suspended before it got there, it turns up in a later run.
  if (stop->signal == SIGINT && stop->signal_code == SI_KERNEL && prompt->debugger.launch) {
    prompt->delivery = (sonde_DebugDelivery){stop->invocation.tid};
    run->is_interrupted |= prompt_take_interrupt(prompt);
    run->met_old_interrupt = prompt->has_unmet_interrupt && !run->is_interrupted;
    prompt->has_unmet_interrupt = false;
    run->needs_suspend |= run->met_old_interrupt;
    if (run->met_old_interrupt)
      return;
  }
  run->has_stop = true;
  if (is_step && run->has_printed)
    return;
  backtrace_free(&prompt->stack);
  backtrace_decode(&prompt->stack, &prompt->debugger, &stop->invocation);
  prompt->frame = 0;
  if (is_step)
    return;
  run->has_printed = true;
  stop_print(prompt, stop);
}

static void run_take_events(struct prompt *prompt, struct run *run) {
  struct debug_event event;
  while (debugger_next_event(&prompt->debugger, &event)) {
    if (event.type == sonde_DebugRecord_DEBUG_RECORD_STOPPED) {
      run_take_stop(prompt, run, &event.stop);
    } else if (event.type == sonde_DebugRecord_DEBUG_RECORD_MISSED) {
      printf("missed %" PRIu64 " events\n", event.missed.events);
      run->needs_suspend |= event.missed.stops != 0;
    } else if (event.type == sonde_DebugRecord_DEBUG_RECORD_INVOCATION_UNREGISTERED &&
               event.invocation.tid == run->stepping_tid) {
      run->needs_suspend = true;
    }
  }
}

static int run_wait(struct prompt *prompt, uint32_t stepping_tid, uint64_t duration_ns) {
  struct debugger *debugger = &prompt->debugger;
  struct run run = {stepping_tid};
  uint64_t end_ns = duration_ns ? clock_now_ns() + duration_ns : UINT64_MAX;
  fflush(stdout);
  for (run_take_events(prompt, &run); !run.has_stop && !run.needs_suspend && !debugger->is_over;) {
    struct pollfd interrupt = {prompt->interrupt_fd, POLLIN};
    uint64_t left_ns = end_ns - MIN(end_ns, clock_now_ns());
    debugger_poll(debugger, &interrupt, (int)MIN(left_ns / NS_PER_MS + 1, POLL_MS));
    run_take_events(prompt, &run);
    run.is_interrupted |= interrupt.revents && prompt_take_interrupt(prompt);
    run.needs_suspend |= run.is_interrupted || !left_ns;
  }
  if (run.needs_suspend && !debugger->is_over) {
    if (debugger_suspend(debugger) < 0)
      client_wait(debugger->client, &debugger->call);
    run_take_events(prompt, &run);
  }
  if (debugger->is_over)
    return end_print(prompt);
  if (run.has_stop)
    return run.has_printed ? RUN_STOPPED : RUN_STEPPED;
  if (run.met_old_interrupt)
    return RUN_AGAIN;
  int result = prompt_choose_thread(prompt, prompt->stack.tid);
  if (result < 0)
    return result;
  printf("thread %u is suspended in ", prompt->stack.tid);
  prompt_print_frame(prompt);
  return RUN_STOPPED;
}

int prompt_catch_up(struct prompt *prompt) {
  struct debugger *debugger = &prompt->debugger;
  if (debugger->is_over)
    return 0;
  debugger_poll(debugger, NULL, 0);
  bool has_run = false;
  for (struct debug_event event; debugger_next_event(debugger, &event);)
    has_run |= event.type == sonde_DebugRecord_DEBUG_RECORD_STOPPED ||
               event.type == sonde_DebugRecord_DEBUG_RECORD_MISSED;
  if (debugger->is_over)
    return end_print(prompt);
  int result = has_run ? debugger_suspend(debugger) : 0;
  return has_run && result == 0 ? prompt_choose_thread(prompt, prompt->stack.tid) : result;
}

static pb_size_t delivery_take(struct prompt *prompt, sonde_DebugDelivery *delivery) {
  *delivery = prompt->delivery;
  prompt->delivery = (sonde_DebugDelivery){0};
  return debugger_has_thread(&prompt->debugger, delivery->tid);
}

static int run_step(struct prompt *prompt, sonde_DebugStep step) {
  step.tid = prompt->stack.tid;
  step.resume_others = true;
  step.deliveries_count = delivery_take(prompt, step.deliveries);
  int result = debugger_call(&prompt->debugger, sonde_DebugMethod_DEBUG_STEP, &step, NULL);
  if (result == 0)
    result = run_wait(prompt, step.tid, 0);
  return result == RUN_AGAIN ? run_step(prompt, step) : result;
}

static int run_finish(struct prompt *prompt, int result) {
  if (result == RUN_STEPPED)
    prompt_print_frame(prompt);
  return MIN(result, 0);
}

int prompt_continue(struct prompt *prompt, char *arguments) {
  struct debugger *debugger = &prompt->debugger;
  uint64_t duration_ns = 0;
  int result = arguments[0] ? duration_parse(arguments, &duration_ns, &debugger->error) : 0;
  if (result < 0)
    return result;
  sonde_DebugThreads all = {0};
  all.deliveries_count = delivery_take(prompt, all.deliveries);
  result = debugger_call(debugger, sonde_DebugMethod_DEBUG_RESUME, &all, NULL);
  // The process may have been killed meanwhile, which the events will say.
  if (result == 0 || result == -ENOENT)
    result = run_wait(prompt, 0, duration_ns);
  return result == RUN_AGAIN ? prompt_continue(prompt, arguments) : run_finish(prompt, result);
}

int prompt_signal(struct prompt *prompt, char *arguments) {
  uint64_t signal;
  int result = prompt_number(prompt, arguments, NSIG - 1, &signal);
  if (result < 0)
    return result;
  prompt->delivery = (sonde_DebugDelivery){prompt->stack.tid, (uint32_t)signal};
  return prompt_continue(prompt, (char[]){""});
}

static int run_to(struct prompt *prompt, uint64_t address) {
  return run_step(prompt,
                  (sonde_DebugStep){.kind = sonde_DebugStepKind_DEBUG_STEP_TO, .address = address});
}

static int run_out(struct prompt *prompt, uint32_t frame) {
  return run_step(prompt,
                  (sonde_DebugStep){.kind = sonde_DebugStepKind_DEBUG_STEP_OUT, .frame = frame});
}

static struct debug_frame innermost(const struct prompt *prompt) {
  return prompt->stack.count ? prompt->stack.frames[0] : (struct debug_frame){0};
}

static size_t inline_depth(struct debug_frame frame) {
  struct frame_name names[LIMIT_DEBUG_INLINED_CALLS];
  return debug_module_name(frame.module, frame.address, names, ARRAY_SIZE(names));
}

// Steps through runs of code until one begins a statement of another line. A call into code with
// no lines is run to its end.
static int run_line(struct prompt *prompt, sonde_DebugStepKind kind) {
  struct debug_frame frame = innermost(prompt);
  struct line_span first, span;
  if (!frame.module || !line_span_at(frame.module, frame.address, &first))
    return ERROR(&prompt->debugger.error, -ENOENT,
                 "there are no source lines here; use `finish`, `stepi` or `nexti`");
  bool is_over = kind == sonde_DebugStepKind_DEBUG_STEP_OVER;
  size_t first_depth = prompt->stack.count, first_inlining = inline_depth(frame);
  for (span = first;;) {
    uint64_t bias = frame.module->described.bias;
    size_t depth = prompt->stack.count;
    int result = run_step(prompt, (sonde_DebugStep){.kind = kind,
                                                    .address = span.start + bias,
                                                    .end_address = span.end + bias});
    frame = innermost(prompt);
    bool has_line = result == RUN_STEPPED && line_span_at(frame.module, frame.address, &span);
    if (result == RUN_STEPPED && prompt->stack.count > depth && has_line) {
      uint64_t body = place_after_prologue(frame.module, frame.address);
      return body == frame.address ? result : run_to(prompt, body + frame.module->described.bias);
    }
    if (result == RUN_STEPPED && prompt->stack.count > depth) {
      result = run_out(prompt, 0);
      frame = innermost(prompt);
      has_line = result == RUN_STEPPED && line_span_at(frame.module, frame.address, &span);
    }
    if (!has_line)
      return result;
    bool has_returned = prompt->stack.count < first_depth;
    if (frame.address == span.start && span.is_statement && span.line &&
        (has_returned || span.line != first.line || strcmp(span.file, first.file) != 0) &&
        (has_returned || !is_over || inline_depth(frame) <= first_inlining))
      return result;
  }
}

int prompt_step(struct prompt *prompt, char *arguments UNUSED) {
  return run_finish(prompt, run_line(prompt, sonde_DebugStepKind_DEBUG_STEP_INSTRUCTION));
}

int prompt_next(struct prompt *prompt, char *arguments UNUSED) {
  return run_finish(prompt, run_line(prompt, sonde_DebugStepKind_DEBUG_STEP_OVER));
}

static int run_instruction(struct prompt *prompt, sonde_DebugStepKind kind) {
  int result = run_step(prompt, (sonde_DebugStep){.kind = kind});
  struct debug_frame frame = innermost(prompt);
  if (result == RUN_STEPPED)
    prompt_print_place(prompt, frame.address + (frame.module ? frame.module->described.bias : 0));
  return MIN(result, 0);
}

int prompt_step_instruction(struct prompt *prompt, char *arguments UNUSED) {
  return run_instruction(prompt, sonde_DebugStepKind_DEBUG_STEP_INSTRUCTION);
}

int prompt_next_instruction(struct prompt *prompt, char *arguments UNUSED) {
  return run_instruction(prompt, sonde_DebugStepKind_DEBUG_STEP_OVER);
}

int prompt_finish(struct prompt *prompt, char *arguments UNUSED) {
  return run_finish(prompt, run_out(prompt, prompt->frame));
}

int prompt_until(struct prompt *prompt, char *arguments) {
  struct places places;
  int result = prompt_places(prompt, arguments, &places);
  if (result == 0 && places.count != 1)
    return ERROR(&prompt->debugger.error, -EINVAL,
                 "that has %zu places in the loaded code, and not one; use `break`", places.count);
  return result < 0 ? result : run_finish(prompt, run_to(prompt, places.addresses[0]));
}

int prompt_detach(struct prompt *prompt, char *arguments UNUSED) {
  int result = debugger_detach(&prompt->debugger);
  return result < 0 ? result : run_finish(prompt, end_print(prompt));
}

int prompt_kill(struct prompt *prompt, char *arguments UNUSED) {
  int result = debugger_kill(&prompt->debugger);
  return result < 0 ? result : run_finish(prompt, end_print(prompt));
}
