// The state folder, in the store's process: what is in it, and keeping it within its size.
#pragma once

#include "backends/recorder/blocks.h"
#include "backends/recorder/store/message.h"
#include "base/table.h"
#include "proto/profile.pb.h"
#include "proto/request_limits.h"

// Limit: a segment's length. Past it: the next begins.
#define LIMIT_SEGMENT_S 60U

struct stored_segment {
  uint64_t sequence, first_unix_ms, last_unix_ms;
  uint64_t bytes; // of its file
  bool is_open;   // by its name
};

struct stored_recorder {
  char id[pb_membersize(sonde_RecorderStart, id)]; // empty for a free place
  int fd;
  uint64_t keep_ms;
  struct stored_segment *segments; // oldest first
  size_t segment_count, segment_capacity;
  uint64_t bytes;
  struct error finding; // at the start, for the log

  int open_fd; // of the last segment while it is being written, or -1
  uint64_t open_offset, synced_ns;
};

struct stored_names {
  uint64_t key, bytes, used_unix_ms;
  bool is_debug_file;
};

struct folder {
  const char *path;
  int recorders_fd, names_fd;
  uint64_t most_bytes;
  uint64_t full_bytes; // what was stored when the disk was found full; 0 if it was not
  struct stored_recorder recorders[LIMIT_RECORDERS];
  struct table names; // struct stored_names
  uint64_t names_bytes;
};

// Takes the folder for this agent, and reads what is there.
int folder_open(struct folder *folder, const struct store_settings *settings, struct error *error);
// Deletes the oldest of what is stored until `bytes` more fit. False if they cannot.
bool folder_make_room(struct folder *folder, uint64_t bytes);
// When the stored history begins; UINT64_MAX with no recorder.
uint64_t folder_oldest_unix_ms(const struct folder *folder);
// After a write that the disk had no space for. True if some was made.
bool folder_yield_to_disk(struct folder *folder);

// What a file takes up on a disk.
static inline uint64_t disk_bytes(uint64_t size) {
  return (size + 4 * KIB - 1) / (4 * KIB) * (4 * KIB);
}

// Calls `visit` with the name of each entry.
void folder_list(int fd, void (*visit)(void *context, const char *name), void *context);
// Returns a descriptor, or a negative errno. Only the agent's user may enter a new folder.
int folder_enter(int parent_fd, const char *name);
// A file is written under a temporary name, and appears whole or not at all.
int folder_begin_file(int fd);
// `result` is that of the writing. Closes `file_fd`.
int folder_end_file(int fd, int file_fd, const char *name, int result);

// segments.c

void segments_load(struct folder *folder);
// NULL if there is none and, with `create`, if there can be none; errno then says why.
struct stored_recorder *segments_recorder(struct folder *folder, const char *id, bool create);
struct store_summary segments_summarize(const struct stored_recorder *recorder);
void segments_read_settings(struct stored_recorder *recorder, sonde_StoredRecorder *settings);
int segments_save_settings(struct stored_recorder *recorder, struct cursor encoded);
void segments_discard(struct folder *folder, struct stored_recorder *recorder);
int segments_append(struct folder *folder, struct stored_recorder *recorder,
                    const struct store_request *request, struct cursor bytes);
// Returns a descriptor.
int segments_read(const struct stored_recorder *recorder, const struct store_request *request,
                  struct store_reply *reply);
// False if there is none, or only one that is being written.
bool segments_drop_oldest(struct stored_recorder *recorder);

// names.c

void names_load(struct folder *folder);
int names_keep(struct folder *folder, const struct store_request *request,
               const sonde_Module *description, int fd);
// Returns a descriptor.
int names_recall(const struct folder *folder, const struct store_request *request,
                 sonde_Module *description);
// False if none was last used before this.
bool names_drop_oldest(struct folder *folder, uint64_t before_unix_ms);
// Those that no stored segment can refer to.
void names_drop_unused(struct folder *folder);
