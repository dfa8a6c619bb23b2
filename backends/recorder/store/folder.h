// The state folder, in the store's process: what is in it, keeping it within its size, and noticing
// when someone else has taken from it.
#pragma once

#include "backends/recorder/store/names.h"
#include "backends/recorder/store/segments.h"
#include "proto/request_limits.h"

struct folder {
  const char *path;
  int fd, recorders_fd; // the first has the lock; the second is -1 while it cannot be used
  uid_t owner;
  uint64_t most_bytes;
  uint64_t generation; // as in struct store_reply
  uint64_t next_audit_ns;
  // Since the disk was found full: the most that was stored, and the largest refused write.
  uint64_t full_bytes, refused_bytes;
  struct stored_recorder recorders[LIMIT_RECORDERS];
  struct names names;
};

// Takes the folder for this agent, and reads what is there.
int folder_open(struct folder *folder, const struct store_settings *settings, struct error *error);

enum folder_check {
  FOLDER_CHECK_QUICK,    // a few system calls: the folders, the settings and what is being written
  FOLDER_CHECK_PERIODIC, // also the disk's room, and every file as often as that is cheap
  FOLDER_CHECK_THOROUGH,
};

// If something is missing, makes the folders again and begins a new generation. Nothing else may be
// called after it has failed.
int folder_check(struct folder *folder, enum folder_check check, struct error *error);

// NULL if there is none and, with `create`, if there can be none; errno then says why.
struct stored_recorder *folder_recorder(struct folder *folder, const char *id, bool create);
void folder_discard(struct folder *folder, struct stored_recorder *recorder);
// These delete the oldest of what is stored, to make room.
int folder_append(struct folder *folder, struct stored_recorder *recorder,
                  const struct store_request *request, struct cursor bytes);
int folder_keep(struct folder *folder, const struct store_request *request,
                const sonde_Module *description, int fd);
