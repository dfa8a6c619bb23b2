// What the agent and the tracer of one debugged process say to each other. The agent checks and
// relays calls, and the tracer carries them out. A message's `id` is that of a call.
#pragma once

#include "base/macros.h"
#include "proto/debug.pb.h"

#define TRACER_NAME "sonde-debugger"

enum {
  // To the tracer:
  MESSAGE_MODULE_IDS, // `value` is added to each module's id, which keeps it apart from others'
  MESSAGE_CALL,       // `value` is the session; the body is the method in a byte, and the request
  MESSAGE_CANCEL,     // with a `value` of 1, the call's stream also leads nowhere from now on
  MESSAGE_CREDIT,     // for `value` more bytes
  // To the agent:
  MESSAGE_REPLY,
  MESSAGE_DATA,
  MESSAGE_END,
  MESSAGE_FAILURE, // `value` is the errno, and the body its sentence
  MESSAGE_MODULE,  // a Module that the call's session may read, with `value` descriptors
  MESSAGE_SUMMARY, // a struct tracer_summary, whenever it has changed
};

enum {
  RELAY_WINDOW_BYTES = 128 * KIB, // what a stream may send before it needs credit
  MODULE_IDS_PER_TRACER = 1 << 20,
};

struct tracer_summary {
  sonde_DebugContext context; // without its name; the pid is 0 if there is no process
  uint32_t breakpoints;
  bool is_attached;
  bool is_busy; // with more than calls
  uint64_t stops, missed_events;
};

// The methods that wait their turn on one process: name, id, request, reply, flags and task.
#define QUEUED_METHODS(METHOD)                                                                     \
  METHOD(Detach, DETACH, Process, NULL, 0, control_detach)                                         \
  METHOD(MakeReady, MAKE_READY, Process, NULL, 0, control_make_ready)                              \
  METHOD(GetModule, GET_MODULE, ModuleQuery, sonde_DebugModulePage_fields, 0, inspect_module)      \
  METHOD(GetFunction, GET_FUNCTION, FunctionQuery, sonde_DebugFunctionCode_fields, 0,              \
         inspect_function)                                                                         \
  METHOD(ListInvocations, LIST_INVOCATIONS, InvocationQuery, NULL, SONDE_METHOD_STREAM,            \
         inspect_invocations)                                                                      \
  METHOD(Suspend, SUSPEND, Threads, NULL, 0, control_suspend)                                      \
  METHOD(Resume, RESUME, Threads, NULL, 0, control_resume)                                         \
  METHOD(Step, STEP, Step, NULL, 0, control_step)                                                  \
  METHOD(GetLocal, GET_LOCAL, Local, sonde_DebugValue_fields, 0, locals_get)                       \
  METHOD(SetLocal, SET_LOCAL, Local, NULL, 0, locals_set)                                          \
  METHOD(ListBreakpoints, LIST_BREAKPOINTS, Process, NULL, SONDE_METHOD_STREAM,                    \
         breakpoints_list_task)                                                                    \
  METHOD(AddBreakpoint, ADD_BREAKPOINT, Breakpoint, sonde_DebugBreakpoint_fields, 0,               \
         breakpoints_add_task)                                                                     \
  METHOD(RemoveBreakpoint, REMOVE_BREAKPOINT, Breakpoint, NULL, 0, breakpoints_remove_task)        \
  METHOD(SendSignal, SEND_SIGNAL, Signal, NULL, 0, control_send_signal)                            \
  METHOD(SetStopSignals, SET_STOP_SIGNALS, StopSignals, NULL, 0, control_set_stop_signals)
