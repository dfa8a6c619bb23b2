// The requests on a debugged process, each as the `run` of a task.
#pragma once

#include "backends/debug/debuggee.h"

int control_detach(struct task *task, struct error *error);
int control_make_ready(struct task *task, struct error *error);
int control_suspend(struct task *task, struct error *error);
int control_resume(struct task *task, struct error *error);
int control_step(struct task *task, struct error *error);
int control_send_signal(struct task *task, struct error *error);
int control_set_stop_signals(struct task *task, struct error *error);

int inspect_module(struct task *task, struct error *error);
int inspect_function(struct task *task, struct error *error);
int inspect_invocations(struct task *task, struct error *error);

int locals_get(struct task *task, struct error *error);
int locals_set(struct task *task, struct error *error);
