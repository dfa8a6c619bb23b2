// Follows the target's processes, and gives the mode each file that they map.
#pragma once

#include "backends/probe/session.h"

// Limit: processes that have probes. Past it: the others have none, counted as `probes_refused`.
#define LIMIT_PROBE_PROCESSES 4096U
// Limit: probes in one file. Past it: refused.
#define LIMIT_PROBE_FILE_SITES (64 * KIB)

// For a mode.

// Runs a procedure in a helper. Its request has the descriptors of the file and, if there is one,
// of the separate debug file, for locate_reopen. The handler's call is `file->call`.
int probe_file_call(struct probe_file *file, helper_procedure *procedure, const void *data,
                    size_t size, helper_handler *handler);
// The same with a call of the mode's, which it must cancel by its `close`.
int probe_file_call_with(struct probe_file *file, struct helper_call *call,
                         helper_procedure *procedure, const void *data, size_t size,
                         helper_handler *handler);
// Sites are attached in the order of their adding. Returns 0, -ENOMEM or -E2BIG.
int probe_file_add_site(struct probe_file *file, struct probe_site site);
// Has the sites attached. More may be added later, with another call of this.
void probe_file_done(struct probe_file *file);
// Until the next of those, the capture is not settled and held threads wait.
void probe_file_reopen(struct probe_file *file);

// For this folder.

void probe_files_add_sideband(struct prober *prober, const struct sideband *sideband);
// Gives a process a file. Returns 0, or -EAGAIN or -EINPROGRESS to be repeated.
int probe_files_add(struct prober *prober, uint32_t pid, struct module **reference,
                    const struct fs_view *view, uint64_t address);
// Looks at the processes whose mappings have changed. Returns 0, -EAGAIN or -EINPROGRESS.
int probe_files_scan(struct prober *prober);
void probe_files_drop_processes(struct prober *prober);
// Once the links are gone.
void probe_files_free(struct prober *prober);
