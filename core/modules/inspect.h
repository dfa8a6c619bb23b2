// What a helper finds out about a target's files. Each procedure answers with struct inspection,
// and with a descriptor from locate_for_loop for each file that it has opened.
#pragma once

#include "helper/call.h"
#include "modules/identity.h"
#include "modules/locate.h"

struct inspection {
  struct file_identity file, debug_file;
  bool has_file, has_debug_file; // their descriptors come in this order
  bool is_unique;                // no other file has the numbers that its mappings show
  bool is_rewritten;             // since it was mapped, or there is no telling
  uint64_t process_start_unix_ns;
};

// A request is this, then the mapping's path.
struct inspect_request {
  struct fs_view view;
  struct proc_mapping mapping;
  uint64_t since_unix_ns; // the mapping's time, or the earliest that it can have
  struct file_identity known;
  uint32_t owner_uid;
};

// Whether the file may have been rewritten after it was mapped. For the loop too.
bool inspect_is_in_doubt(const struct inspect_request *request, const struct file_identity *file);

// Opens a mapped file, unless it turns out to be the known one. May be given a pin.
helper_procedure inspect_mapping;
// For a module's first frame. Is given the known file and verifies it, or else rescues the one at
// the mapping's start. Then it looks for a separate debug file.
helper_procedure inspect_for_frame;
// Is given an archive, and finds the ELF file in it that the mapping is of.
helper_procedure inspect_member;
// Opens a perf map if it can be trusted. Is given its folder, or else adds that to the answer,
// last.
helper_procedure inspect_perf_map;

// Opens the separate debug file of the ELF file at `path`, which is open as `fd`. For a helper.
int inspect_open_debug_file(const struct fs_view *view, const char *path, int fd,
                            const struct file_identity *identity);
