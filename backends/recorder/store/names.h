// The symbol snapshots in the state folder, which all recorders share. A file's time of
// modification is when a recorder last used it.
#pragma once

#include "backends/recorder/store/message.h"
#include "backends/recorder/symbol_snapshot.h"
#include "base/table.h"
#include <sys/stat.h>

struct stored_snapshot {
  uint64_t key, size, used_unix_ms;
  bool is_debug_file;
};

struct names {
  int fd;
  struct table snapshots; // struct stored_snapshot
  uint64_t bytes;
};

int names_open(struct names *names, int parent_fd);
void names_close(struct names *names);
// Whether the folder is in its place, and with `is_thorough` every snapshot too. Deletes those that
// have been cut short.
bool names_are_intact(const struct names *names, int parent_fd, bool is_thorough);

// Marks a snapshot as used now. False if there is none.
bool names_touch(struct names *names, uint64_t key, bool is_debug_file);

// A snapshot whose size is known, so that room can be made before it is written.
struct names_draft {
  uint64_t key, offset, bytes;
  bool is_debug_file;
  struct buffer out;
  int blocks_fd; // what follows `out`, or -1
};

// Borrows `fd`, which is -1 for the kernel. Both fail as STORE_KEEP does.
int names_draft(struct names_draft *draft, const struct store_request *request,
                const sonde_Module *description, int fd);
int names_write(struct names *names, struct names_draft *draft);
void names_draft_free(struct names_draft *draft);

// Returns a descriptor.
int names_recall(const struct names *names, const struct store_request *request,
                 sonde_Module *description);
// False if none was last used before this.
bool names_drop_oldest(struct names *names, uint64_t before_unix_ms);
