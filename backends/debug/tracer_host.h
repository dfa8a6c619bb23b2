// The backend interface as the debugger sees it in its tracer: what it does with a call goes to the
// agent as messages.
#pragma once

#include "helper/tracer_link.h"
#include "modules/module.h"
#include "sonde/backend.h"

const struct sonde_host *tracer_host_init(struct tracer_link *link,
                                          const struct sonde_method *methods, size_t count);
// A tracer_receiver. Once the agent has gone, every call is cancelled, as if its client had.
void tracer_host_receive(void *context, const struct tracer_message *message);
bool tracer_host_has_calls(void);
// The call's reply, which must be empty, goes with the next message if that comes soon.
void tracer_host_let_reply_wait(struct sonde_call *call);

// The id by which clients know a module, and the description that has it.
uint32_t tracer_module_id(const struct module *module);
void tracer_describe_module(const struct module *module, sonde_Module *description);
// Gives the module's files to the agent, for the session of this call to read.
void tracer_grant_module(struct sonde_call *call, struct module *module);
