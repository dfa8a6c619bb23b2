// One recorder in the state folder: a folder with its settings and its segments.
#pragma once

#include "backends/recorder/blocks.h"
#include "backends/recorder/store/message.h"

struct stored_segment {
  uint64_t sequence, first_unix_ms, last_unix_ms;
  uint64_t bytes; // of its file
  bool is_open;   // by its name
};

struct stored_recorder {
  char id[pb_membersize(sonde_RecorderStart, id)]; // empty for a free place
  int fd;
  uint64_t keep_ms;
  uint64_t settings_changed_ns;    // of that file; 0 if there is none
  struct stored_segment *segments; // oldest first
  size_t segment_count, segment_capacity;
  uint64_t bytes;
  struct error finding; // at the start, for the log

  int open_fd;       // of the segment that is being written, or -1
  size_t open_index; // the last, unless an earlier one is being stored again
  uint64_t open_offset, synced_ns;
};

// Makes its folder if there is none, and reads what is there.
int segments_open(struct stored_recorder *recorder, int parent_fd, const char *id);
void segments_close(struct stored_recorder *recorder);
// Deletes its files, and closes it.
void segments_discard(struct stored_recorder *recorder, int parent_fd);
// Whether its folder, its settings and the segment being written are as they were left, and with
// `is_thorough` every other segment too.
bool segments_are_intact(const struct stored_recorder *recorder, int parent_fd, bool is_thorough);

// Accepts NULL.
struct store_summary segments_summarize(const struct stored_recorder *recorder);
void segments_read_settings(struct stored_recorder *recorder, sonde_StoredRecorder *settings);
int segments_save_settings(struct stored_recorder *recorder, struct cursor encoded);

// Makes the request's segment the one being written. Fails as STORE_APPEND does.
int segments_seek(struct stored_recorder *recorder, const struct store_request *request);
// By how much the next append of `size` bytes will make the folder grow.
uint64_t segments_growth(const struct stored_recorder *recorder, size_t size);
// No bytes end the segment. One that fails can be tried again.
int segments_append(struct stored_recorder *recorder, uint64_t last_unix_ns, struct cursor bytes);
// Returns a descriptor.
int segments_read(const struct stored_recorder *recorder, const struct store_request *request,
                  struct store_reply *reply);
// False if there is none, or only one that is being written.
bool segments_drop_oldest(struct stored_recorder *recorder);
