// The packets that resume the process, and the replies that say why it stopped.
#include "bridges/gdb/state.h"

#include "base/array.h"
#include "bridges/gdb/signals.h"
#include <errno.h>
#include <inttypes.h>

static void points_forget_code(struct bridge *bridge, const sonde_DebugModule *module) {
  for (size_t i = bridge->point_count; i-- > 0;)
    if (bridge->points[i].address >= module->code_start &&
        bridge->points[i].address < module->code_end)
      bridge->points[i] = bridge->points[--bridge->point_count];
}

static void stop_queue(struct bridge *bridge, const sonde_DebugStop *event) {
  if (ARRAY_RESERVE(bridge->stops, bridge->stop_capacity, bridge->stop_count + 1) < 0) {
    bridge->has_missed_stop = true;
    return;
  }
  struct stop *stop = &bridge->stops[bridge->stop_count++];
  *stop = (struct stop){event->reason, event->invocation.tid, event->signal,
                        .registers = event->registers};
  memcpy(stop->breakpoints, event->breakpoints, event->breakpoints_count * sizeof(uint32_t));
  if (event->reason == sonde_DebugStopReason_DEBUG_STOP_EXEC)
    bridge->point_count = 0;
}

// Returns whether more stops are on their way.
static bool events_take(struct bridge *bridge) {
  bool is_followed = false;
  struct debug_event event;
  while (debugger_next_event(bridge->debugger, &event)) {
    if (event.type == sonde_DebugRecord_DEBUG_RECORD_STOPPED) {
      stop_queue(bridge, &event.stop);
      is_followed = event.stop.is_followed;
    } else if (event.type == sonde_DebugRecord_DEBUG_RECORD_MODULE_UNLOADED) {
      points_forget_code(bridge, &event.module);
    } else if (event.type == sonde_DebugRecord_DEBUG_RECORD_MISSED) {
      bridge->has_missed_stop |= event.missed.stops != 0;
    }
  }
  return is_followed;
}

static void delivery_owe(struct bridge *bridge, uint32_t tid, uint32_t signal) {
  sonde_DebugThreads *resumed = &bridge->resumed;
  size_t i = 0;
  while (i < resumed->deliveries_count && resumed->deliveries[i].tid != tid)
    i++;
  if (i < ARRAY_SIZE(resumed->deliveries)) {
    resumed->deliveries[i] = (sonde_DebugDelivery){tid, signal};
    resumed->deliveries_count = (pb_size_t)MAX(i + 1, resumed->deliveries_count);
  }
}

static void put_end(struct bridge *bridge) {
  const struct debugger *debugger = bridge->debugger;
  if (debugger->end.signal)
    buffer_printf(&bridge->reply, "X%02x", signal_to_gdb(debugger->end.signal));
  else
    buffer_printf(&bridge->reply, "W%02x", debugger->end.code & 0xff);
  if (bridge->has_processes)
    buffer_printf(&bridge->reply, ";process:%x", debugger->pid);
}

static void put_cause(struct bridge *bridge, const struct stop *stop) {
  const struct point *point = gdb_point_of(bridge, stop);
  const struct debug_module *program = debugger_program(bridge->debugger);
  if (point && point->type) {
    buffer_printf(&bridge->reply, "watch:%" PRIx64 ";", point->address);
  } else if (point && bridge->has_swbreak && stop->tid != bridge->stepping_tid) {
    buffer_append_text(&bridge->reply, "swbreak:;");
  } else if (stop->reason == sonde_DebugStopReason_DEBUG_STOP_EXEC && program &&
             bridge->has_exec_events) {
    const char *path = program->described.file.path;
    buffer_append_text(&bridge->reply, "exec:");
    packet_put_hex(&bridge->reply, path, strlen(path));
    buffer_append_text(&bridge->reply, ";");
  }
}

int gdb_last_stop(struct bridge *bridge, struct cursor *body UNUSED) {
  const struct stop *stop = &bridge->last_stop;
  const struct target_cpu *cpu = bridge->registers.cpu;
  if (bridge->debugger->is_over) {
    put_end(bridge);
    return 0;
  }
  bridge->tid = stop->tid;
  buffer_printf(&bridge->reply, "T%02x", signal_to_gdb(stop->signal ? stop->signal : SIGTRAP));
  put_cause(bridge, stop);
  // After an exec, gdb does not know yet what the registers are.
  bool has_registers = bridge->sets[REGISTER_SET_GENERAL].tid == stop->tid &&
                       stop->reason != sonde_DebugStopReason_DEBUG_STOP_EXEC;
  bool is_past_breakpoint =
      stop->reason == sonde_DebugStopReason_DEBUG_STOP_STEP && bridge->resumed.tids_count == 1;
  for (size_t i = 0; has_registers && i < bridge->registers.leading_count; i++) {
    // On a pipe gdb makes a system call for each byte, so it gets only what it always needs.
    uint8_t number = bridge->registers.all[i].dwarf;
    if (number != cpu->pc && (is_past_breakpoint || (number != cpu->sp && number != cpu->fp)))
      continue;
    buffer_printf(&bridge->reply, "%02zx:", i);
    gdb_put_register(bridge, i);
    buffer_append_byte(&bridge->reply, ';');
  }
  buffer_append_text(&bridge->reply, "thread:");
  gdb_put_thread(bridge, &bridge->reply, stop->tid);
  buffer_append_byte(&bridge->reply, ';');
  return 0;
}

int gdb_thread_stop(struct bridge *bridge, struct cursor *body) {
  uint32_t tid = packet_thread(body), chosen = bridge->tid;
  if (!debugger_has_thread(bridge->debugger, tid))
    return -ESRCH;
  if (tid == bridge->last_stop.tid) {
    gdb_last_stop(bridge, body);
    bridge->tid = chosen;
  } else {
    buffer_printf(&bridge->reply, "T00thread:%x;", tid);
  }
  buffer_append_text(&bridge->reply, "hexname:");
  int result = gdb_put_thread_name(bridge, tid);
  buffer_append_byte(&bridge->reply, ';');
  return result;
}

static bool is_resumed(const struct bridge *bridge, uint32_t tid) {
  for (size_t i = 0; i < bridge->resumed.tids_count; i++)
    if (bridge->resumed.tids[i] == tid)
      return true;
  return !bridge->resumed.tids_count;
}

static bool is_any_resumed_alive(const struct bridge *bridge) {
  for (size_t i = 0; i < bridge->resumed.tids_count; i++)
    if (debugger_has_thread(bridge->debugger, bridge->resumed.tids[i]))
      return true;
  return !bridge->resumed.tids_count;
}

// Moves the next stop of a thread that gdb has resumed to `last_stop`. Of those that have waited,
// a step or a breakpoint is dropped: gdb sees where the thread is, and a breakpoint traps again.
static bool stop_choose(struct bridge *bridge, bool is_fresh) {
  for (size_t i = 0; i < bridge->stop_count;) {
    struct stop stop = bridge->stops[i];
    bool is_alive = debugger_has_thread(bridge->debugger, stop.tid);
    bool is_exec = stop.reason == sonde_DebugStopReason_DEBUG_STOP_EXEC;
    if (is_alive && !is_fresh && !is_exec && !is_resumed(bridge, stop.tid)) {
      i++;
      continue;
    }
    memmove(&bridge->stops[i], &bridge->stops[i + 1], (--bridge->stop_count - i) * sizeof stop);
    bool lasts =
        stop.signal || is_exec ||
        (stop.reason == sonde_DebugStopReason_DEBUG_STOP_WATCHPOINT && gdb_point_of(bridge, &stop));
    if (!is_alive || !(is_fresh || lasts))
      continue;
    bridge->last_stop = stop;
    if (stop.signal)
      delivery_owe(bridge, stop.tid, 0);
    if (is_fresh) {
      bridge->sets[REGISTER_SET_GENERAL].tid = stop.tid;
      bridge->sets[REGISTER_SET_GENERAL].size = stop.registers.size;
      memcpy(bridge->sets[REGISTER_SET_GENERAL].bytes, stop.registers.bytes, stop.registers.size);
    }
    return true;
  }
  return false;
}

// A thread that ends the whole process is seen to end first. The others have been killed by then,
// and although the agent still has their general registers, it cannot read any others.
static bool is_dying(struct debugger *debugger) {
  uint8_t byte;
  for (size_t i = 0; i < debugger->tid_count; i++)
    if (debugger_get(debugger,
                     (struct local){sonde_DebugLocalKind_DEBUG_REGISTER_SET, debugger->tids[i],
                                    .number = REGISTER_SET_FLOATING},
                     &byte, 1) >= 0)
      return false;
  return !debugger->is_over;
}

bool gdb_check_stop(struct bridge *bridge, bool is_interrupted) {
  struct debugger *debugger = bridge->debugger;
  size_t waiting = bridge->stop_count;
  bool is_followed = events_take(bridge);
  bool must_stop = is_interrupted || bridge->has_missed_stop || !is_any_resumed_alive(bridge);
  if ((must_stop || is_followed) && !debugger->is_over) {
    if (debugger_suspend(debugger) < 0)
      client_wait(debugger->client, &debugger->call);
    events_take(bridge);
  }
  if (!is_interrupted && !is_any_resumed_alive(bridge) && is_dying(debugger))
    return false;
  if (!must_stop && bridge->stop_count == waiting && !debugger->is_over)
    return false;
  // The new stops go before those of threads that gdb left stopped.
  if (waiting && bridge->stop_count > waiting) {
    struct stop first = bridge->stops[waiting];
    memmove(bridge->stops + 1, bridge->stops, waiting * sizeof first);
    bridge->stops[0] = first;
  }
  bridge->is_running = bridge->has_missed_stop = false;
  if (debugger->is_over || (bridge->stop_count > waiting && stop_choose(bridge, true)))
    return gdb_last_stop(bridge, NULL) == 0;
  if (!is_any_resumed_alive(bridge) && bridge->has_no_resumed) {
    buffer_append_text(&bridge->reply, "N");
    return true;
  }
  uint32_t tid = bridge->resumed.tids_count ? bridge->resumed.tids[0] : debugger->pid;
  if (!debugger_has_thread(debugger, tid) && debugger->tid_count)
    tid = debugger->tids[0];
  bridge->last_stop = (struct stop){.tid = tid, .signal = SIGINT};
  return gdb_last_stop(bridge, NULL) == 0;
}

// Fills in `resumed`, and `step` if a thread is to step.
static int actions_parse(struct bridge *bridge, struct cursor *body, sonde_DebugStep *step) {
  sonde_DebugThreads *resumed = &bridge->resumed;
  bool resumes_all = false;
  resumed->tids_count = 0;
  do {
    uint8_t action = cursor_u8(body);
    uint32_t signal = action == 'C' || action == 'S' ? signal_from_gdb(packet_number(body)) : 0;
    if (action == 'r') {
      step->address = packet_number(body);
      packet_expect(body, ",");
      step->end_address = packet_number(body);
    }
    uint32_t tid = packet_accept(body, ":") ? packet_thread(body) : 0;
    bool is_step = action == 's' || action == 'S' || action == 'r';
    if (body->failed || (!is_step && action != 'c' && action != 'C') || (is_step && step->tid) ||
        resumed->tids_count == ARRAY_SIZE(resumed->tids))
      return -EINVAL;
    resumes_all |= !tid;
    tid = tid ? tid : bridge->last_stop.tid;
    resumed->tids[resumed->tids_count++] = tid;
    if (is_step)
      step->tid = tid;
    if (signal)
      delivery_owe(bridge, tid, signal);
  } while (packet_accept(body, ";"));
  // lldb names each thread.
  resumes_all |= resumed->tids_count > 1 && resumed->tids_count >= bridge->debugger->tid_count;
  if (resumes_all)
    resumed->tids_count = 0;
  step->resume_others = resumes_all;
  return 0;
}

static int resume_in_agent(struct bridge *bridge, sonde_DebugStep *step) {
  struct debugger *debugger = bridge->debugger;
  sonde_DebugThreads *resumed = &bridge->resumed;
  // A lone step of one instruction, as past a breakpoint, meets no breakpoint and no signal. But it
  // may be how gdb gets past a watchpoint that trapped before the access.
  if (!step->tid || step->resume_others || step->end_address ||
      bridge->last_stop.reason == sonde_DebugStopReason_DEBUG_STOP_WATCHPOINT) {
    gdb_flush_points(bridge);
    if (bridge->agent_stop_signals != bridge->stop_signals)
      debugger_call(debugger, sonde_DebugMethod_DEBUG_SET_STOP_SIGNALS,
                    &(sonde_DebugStopSignals){.stop_signals = bridge->stop_signals}, NULL);
    bridge->agent_stop_signals = bridge->stop_signals;
  }
  for (size_t i = 0; i < resumed->deliveries_count; i++)
    if (debugger_has_thread(debugger, resumed->deliveries[i].tid))
      step->deliveries[step->deliveries_count++] = resumed->deliveries[i];
  memcpy(resumed->deliveries, step->deliveries, sizeof resumed->deliveries);
  resumed->deliveries_count = step->deliveries_count;
  resumed->repeat_hits = step->repeat_hits = true;
  resumed->reply_may_wait = step->reply_may_wait = true;
  if (step->tid && !step->resume_others) {
    resumed->tids[0] = step->tid;
    resumed->tids_count = 1;
  }
  int result = step->tid ? debugger_call(debugger, sonde_DebugMethod_DEBUG_STEP, step, NULL)
                         : debugger_call(debugger, sonde_DebugMethod_DEBUG_RESUME, resumed, NULL);
  resumed->deliveries_count = 0;
  return result;
}

int gdb_resume(struct bridge *bridge, struct cursor *body) {
  sonde_DebugStep step = {0};
  int result = actions_parse(bridge, body, &step);
  if (result < 0)
    return result;
  events_take(bridge);
  bridge->stepping_tid = step.tid;
  if (bridge->debugger->is_over || stop_choose(bridge, false))
    return gdb_last_stop(bridge, NULL);
  gdb_forget_data(bridge);
  result = resume_in_agent(bridge, &step);
  // If the process was killed while it was stopped, that is the next stop.
  bridge->is_running = result == 0 || bridge->debugger->call.is_done;
  return result;
}

static uint64_t signal_bit(uint32_t signal) {
  return signal - 1 < 64 ? UINT64_C(1) << (signal - 1) : 0;
}

static uint64_t signals_parse(struct cursor *body) {
  uint64_t signals = 0;
  while (cursor_left(body)) {
    signals |= signal_bit(signal_from_gdb(packet_number(body)));
    packet_accept(body, ";");
  }
  return signals;
}

int gdb_pass_signals(struct bridge *bridge, struct cursor *body) {
  bridge->stop_signals = ~signals_parse(body);
  return 0;
}

int gdb_program_signals(struct bridge *bridge, struct cursor *body) {
  bridge->withheld_signals = ~signals_parse(body);
  return 0;
}

// A detach would deliver every signal that a thread is stopped for, even the SIGINT with which the
// user broke in. So the threads whose signal is to be dropped or replaced are resumed first.
static void signals_settle(struct bridge *bridge) {
  const struct stop *last = &bridge->last_stop;
  if (last->reason == sonde_DebugStopReason_DEBUG_STOP_SIGNAL &&
      !(bridge->withheld_signals & signal_bit(last->signal)))
    delivery_owe(bridge, last->tid, last->signal);
  for (size_t i = 0; i < bridge->stop_count; i++)
    if (bridge->withheld_signals & signal_bit(bridge->stops[i].signal))
      delivery_owe(bridge, bridge->stops[i].tid, 0);
  gdb_flush_points(bridge);
  for (size_t i = 0; i < bridge->resumed.deliveries_count; i++) {
    sonde_DebugDelivery delivery = bridge->resumed.deliveries[i];
    debugger_call(bridge->debugger, sonde_DebugMethod_DEBUG_RESUME,
                  &(sonde_DebugThreads){.tids_count = 1,
                                        .tids = {delivery.tid},
                                        .deliveries_count = 1,
                                        .deliveries = {delivery}},
                  NULL);
  }
  bridge->resumed.deliveries_count = 0;
}

int gdb_detach(struct bridge *bridge, struct cursor *body UNUSED) {
  bridge->has_detached = true;
  signals_settle(bridge);
  return debugger_detach(bridge->debugger);
}

int gdb_kill(struct bridge *bridge, struct cursor *body UNUSED) {
  return debugger_kill(bridge->debugger);
}
