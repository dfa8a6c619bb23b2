// The real session layer with a backend that uses all of it, and no I/O. Shared by the unit tests
// and the fuzzer. A broken rule of the backend interface aborts.
#pragma once

#include "proto/frame.h"
#include "session/session.h"

enum rig_method {
  RIG_ECHO = 1, // Failure -> the same
  RIG_LATER,    // completes at rig_complete, or when cancelled
  RIG_SOURCE,   // streams until cancelled, whenever there is room
  RIG_SINK,     // takes an upload, and grants it back at rig_complete
  RIG_ASK,      // calls the client, and passes its answer on
  RIG_NOTIFY,   // sends an event, then replies
  RIG_SECRET,   // needs the debug right
  RIG_TAKE_FD,  // fails unless a descriptor came with it
};

enum {
  RIG_SERVICE = 1
};

struct rig_counters {
  unsigned wakes, closed_sessions, secrets, deinits;
  int open_fds;
  size_t uploaded_bytes;
};

extern struct rig_counters rig;
extern struct registry rig_registry;

void rig_init(void);
// Every session must have been freed.
void rig_deinit(void);
struct sonde_session *rig_session(uint32_t rights, const char *token);

// Gives the session bytes, or a frame, and lets it handle all that it can.
void rig_feed(struct sonde_session *session, const void *bytes, size_t size);
void rig_send(struct sonde_session *session, struct frame frame);
void rig_hello(struct sonde_session *session, const char *token);
void rig_pass_fd(struct sonde_session *session);
// Appends the session's output to `out`, and lets it go on.
void rig_take(struct sonde_session *session, struct buffer *out);

// Moves the oldest waiting call on. False if there is none.
bool rig_complete(void);
