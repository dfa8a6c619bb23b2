// The client's side of the debug service: one attached process, with its modules, threads and
// events. A function that fails leaves its sentence in `error`.
#pragma once

#include "debug/modules.h"
#include "debug/registers.h"
#include "proto/record.h"
#include "proto/target.pb.h"
#include "run/launch.h"

// The caller zeroes it and fills in the first part.
struct debugger {
  struct client *client; // borrowed
  sonde_DebugAttach options;
  struct symbol_options symbols;

  uint32_t pid;
  const struct target_cpu *cpu; // once debugger_start has succeeded
  struct error error;
  sonde_DebugContext context; // as it was at the attach
  sonde_DebugEnd end;
  bool is_launched, is_over;
  struct debug_module **modules; // also those that were unloaded, as stacks may still name them
  size_t module_count, module_capacity;
  uint32_t *tids;
  size_t tid_count, tid_capacity;

  struct launch *launch;
  struct client_call call;
  struct buffer events;
};

struct debug_event {
  sonde_DebugRecord type;
  union {
    sonde_DebugModule module;
    sonde_DebugInvocation invocation;
    sonde_DebugBreakpoint breakpoint;
    sonde_DebugStop stop;
    sonde_DebugMissed missed;
  };
};

// Each returns once every thread is suspended, and the modules and threads are known.
int debugger_attach(struct debugger *debugger, uint32_t pid);
// Attaches to the one process of `target`, or launches `command` if it is not empty.
int debugger_start(struct debugger *debugger, sonde_Target *target, char *const *command);
// Detaches from the process, or kills it if it was launched and is still attached.
void debugger_free(struct debugger *debugger);

// Takes an event that has already arrived, after noting what it says of modules and threads.
bool debugger_next_event(struct debugger *debugger, struct debug_event *event);
// Waits for more events, or for `other`, which may be NULL.
void debugger_poll(struct debugger *debugger, struct pollfd *other, int timeout_ms);

// `request` is the method's own message, whose pid is filled in here.
int debugger_call(struct debugger *debugger, sonde_DebugMethod method, void *request, void *reply);
// The same, for a method that answers with records. The handler may make calls.
int debugger_list(struct debugger *debugger, sonde_DebugMethod method, void *request,
                  record_handler *handler, void *context);

int debugger_suspend(struct debugger *debugger);
// These two return once the attachment is over.
int debugger_detach(struct debugger *debugger);
int debugger_kill(struct debugger *debugger);

// Which local is meant; see DebugLocal.
struct local {
  sonde_DebugLocalKind kind;
  uint32_t tid, frame, number;
  uint64_t address;
};

// Returns how many bytes there were, or a negative errno.
ssize_t debugger_get(struct debugger *debugger, struct local local, void *out, size_t size);
int debugger_set(struct debugger *debugger, struct local local, const void *data, size_t size);
// All of it, or a failure.
int debugger_read(struct debugger *debugger, uint64_t address, void *out, size_t size);
int debugger_register(struct debugger *debugger, uint32_t tid, uint32_t frame, uint32_t number,
                      uint64_t *value);
int debugger_frame_address(struct debugger *debugger, uint32_t tid, uint32_t frame, uint64_t *cfa);

bool debugger_has_thread(const struct debugger *debugger, uint32_t tid);
// Each may return NULL.
struct debug_module *debugger_module(struct debugger *debugger, uint64_t id);
struct debug_module *debugger_module_at(const struct debugger *debugger, uint64_t address);
struct debug_module *debugger_program(const struct debugger *debugger);
