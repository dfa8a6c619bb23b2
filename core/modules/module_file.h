// A target's file that the agent holds, and reads without ever waiting for it. What is in the page
// cache of a local file is read in the loop. All else is fetched by a helper, in pieces that are
// kept for a moment.
#pragma once

#include "elf/elf_file.h"
#include "helper/call.h"
#include "modules/identity.h"

struct module_file {
  int fd; // from locate_for_loop, or -1: never read it in the loop
  struct file_identity identity;
  struct elf_source source;
  struct elf_file *elf;
  bool is_local;   // in memory, or on a disk of this machine
  bool is_growing; // a perf map, whose changes are no rewrite

  enum {
    FILE_READ_BY_HELPER,
    FILE_READ_NOWAIT,
    FILE_READ_IF_RESIDENT, // for a file system that lacks RWF_NOWAIT
  } access;
  void *pages; // mapped only to ask which are resident
  struct helper_call fetch, digest_call;
  uint64_t fetch_offset, fetch_size;
  int fetch_error;
};

// Takes over `fd`. The file must not move while it is open.
void module_file_adopt(struct module_file *file, int fd, const struct file_identity *identity);
// Accepts one whose descriptor is -1.
void module_file_close(struct module_file *file);
// As far as the kernel knows without asking the file system.
bool module_file_is_untouched(const struct module_file *file);

// Why a source last gave -EAGAIN: -EINPROGRESS, or -ETIMEDOUT if its file is stuck.
int module_file_last_wait(void);

// Starts a call about the file, adding to `request` a descriptor for it and what it can get stuck
// on. The procedure opens that with locate_reopen.
int module_file_call(const struct module_file *file, struct helper_call *call,
                     struct helper_request *request, helper_handler *handler);

// For one that was adopted without a digest, so that a touch is not taken for a rewrite.
void module_file_learn_digest(struct module_file *file);

// Reads exactly `size` bytes if that needs no wait.
bool module_file_read_now(struct module_file *file, void *out, size_t size, uint64_t offset);
// Reads in a helper. The handler gets -ESTALE if the file has been rewritten, and otherwise passes
// the answer to module_file_read_finish, which leaves the bytes in it: fewer only at the end.
int module_file_read_start(const struct module_file *file, struct helper_call *call, size_t size,
                           uint64_t offset, helper_handler *handler);
void module_file_read_finish(struct module_file *file, struct helper_data *answer);
