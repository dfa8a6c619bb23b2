// What the agent and the store say to one another. The store is a helper process, which does all
// of the state folder's reading and writing, so that a slow disk holds up nothing else. It answers
// each request in turn. The first is struct store_settings.
#pragma once

#include "base/error.h"
#include "helper/helper.h"
#include "proto/recorder.pb.h"
#include <ctype.h>
#include <limits.h>

// Limit: a segment's length. Past it: the next begins.
#define LIMIT_SEGMENT_S 60U

#define STORE_HELPER_NAME "sonde-store"

struct store_settings {
  char path[PATH_MAX];
  uint64_t most_bytes;
};

// Limit: one file's names, or a quarter of the folder if less. Past it: they are not stored.
#define LIMIT_STORED_NAMES_BYTES (256 * MIB)

// No snapshot may push out most of the others.
static inline uint64_t store_most_names_bytes(uint64_t folder_bytes) {
  return MIN(folder_bytes / 4, LIMIT_STORED_NAMES_BYTES);
}

enum store_packet {
  STORE_PACKET_REQUEST,
  STORE_PACKET_REPLY,
  STORE_PACKET_FAILURE, // struct error, and the helper exits
};

enum store_verb {
  // The recorder at index `sequence`: a sonde_StoredRecorder. -ENOENT past the last.
  STORE_LIST,
  STORE_SAVE_SETTINGS, // a sonde_StoredRecorder
  STORE_DISCARD,
  // Bytes for segment `sequence`, at `offset`; none end it. -ESPIPE asks for it from its start.
  // -EEXIST if all of it is there already.
  STORE_APPEND,
  // The first segment from `sequence` on that has part of the two times, as a descriptor for its
  // sound bytes. -ENOENT if there is none.
  STORE_READ,
  // A sonde_Module, and a descriptor for its snapshot's blocks. An `offset` adds to a perf map;
  // -ESPIPE if there is none to add to. -EFBIG if it is too large to keep. With no descriptor it is
  // only marked as used, or else -ENODATA; the kernel's needs none.
  STORE_KEEP,
  // For `key`, a sonde_Module and, if the snapshot is whole, a descriptor.
  STORE_RECALL,
  // Only look at the folder, for the sake of the reply's generation. The last leaves out no file.
  STORE_CHECK,
  STORE_LAST_CHECK,
};

struct store_request {
  enum store_verb verb;
  bool is_debug_file;
  char id[pb_membersize(sonde_RecorderStart, id)];
  uint64_t sequence, offset, key;
  uint64_t first_unix_ns, last_unix_ns;
};

// Of one recorder.
struct store_summary {
  uint64_t bytes, next_sequence;
  uint64_t oldest_unix_ns, newest_unix_ns;
};

struct store_reply {
  int result;
  struct error error;           // also on success, for something that the log should have
  uint64_t cpu_ns;              // spent since the last reply
  struct store_summary summary; // of the request's recorder
  uint64_t generation; // changes when what was stored may be gone, or can be stored after all
  uint64_t sequence, size, damaged_bytes;
  bool is_damaged;
};

enum {
  // A structure is followed by its message or bytes.
  STORE_PAYLOAD_BYTES = HELPER_MESSAGE_BYTES - KIB,
  // A module that stays in use is given to STORE_KEEP again this often.
  STORE_USE_INTERVAL_MS = 300000,
};
_Static_assert(sizeof(struct store_reply) <= KIB && sizeof(struct store_request) <= KIB, "room");
_Static_assert(sizeof(sonde_StoredRecorder) <= STORE_PAYLOAD_BYTES, "settings must fit");

// Whether it can name a recorder, and so a folder.
static inline bool store_id_is_valid(const char *id) {
  size_t length = 0;
  while (isalnum((unsigned char)id[length]) || (length && id[length] && strchr("._-", id[length])))
    length++;
  return length && !id[length] && length < pb_membersize(sonde_RecorderStart, id);
}
