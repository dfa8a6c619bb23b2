// The interface between the agent and its backends.
//
// A backend is one constant descriptor. The agent checks a request's right, decodes it and calls
// its handler, all on the agent's one thread. Nothing here may block, and work of more than about
// a millisecond belongs in a job. Errors are negative errno values.
//
// Within one ABI version these structures only grow at their ends, and `size` says how far.
#ifndef SONDE_BACKEND_H
#define SONDE_BACKEND_H

#include <pb.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SONDE_BACKEND_ABI_VERSION 1

enum sonde_right {
  SONDE_RIGHT_STATUS = 1 << 0,
  SONDE_RIGHT_PROFILE = 1 << 1,
  SONDE_RIGHT_TRACE = 1 << 2,
  SONDE_RIGHT_DEBUG = 1 << 3,
  SONDE_RIGHT_EXECUTE = 1 << 4,
  SONDE_RIGHT_PROBE = 1 << 5, // a session with SONDE_RIGHT_DEBUG may do without it
};

// Valid until the backend completes it, even if its session closes first.
struct sonde_call;
// Valid until the backend's session_closed returns, or while one of its calls is unfinished.
struct sonde_session;
// A callback that the reactor runs when asked to.
struct sonde_job;
// Collects the findings of a probe.
struct sonde_probe;

enum sonde_method_flag {
  // The reply opens a stream, and stream_end or fail completes the call.
  SONDE_METHOD_STREAM = 1 << 0,
  // Still served while the agent shuts down, because clients need it to finish a capture.
  SONDE_METHOD_DURING_SHUTDOWN = 1 << 1,
};

struct sonde_method {
  const char *name;
  uint16_t id;
  uint16_t flags;
  uint32_t rights; // all of these are needed
  // A NULL type is an empty message. `request_size` is the size of the request's C structure.
  const pb_msgdesc_t *request_type, *reply_type, *end_type;
  size_t request_size;
  // Must complete the call exactly once, now or later. `request` is valid only until it returns.
  void (*handle)(struct sonde_call *call, const void *request);
};

// For a method's initializer.
#define SONDE_REQUEST(type) .request_type = &type##_msg, .request_size = sizeof(type)

// Any of these may be NULL, and any may complete the call.
struct sonde_call_observer {
  // At most once: the client cancelled, the session closed or the agent is shutting down. The
  // backend still has to complete the call, and should do so soon.
  void (*cancelled)(void *context);
  // stream_room may have grown.
  void (*writable)(void *context);
  // Data from the client; NULL marks its end. More than one window comes only after stream_grant.
  void (*received)(void *context, const uint8_t *data, size_t size);
};

// Gets 0 and the encoded reply, or an error and its sentence as a C string.
typedef void sonde_reply_handler(void *context, int error, const uint8_t *body, size_t size);

struct sonde_backend;
struct sonde_source_host;

// Runs in a helper, where it may block. It sees none of what the plug-in's variables hold in the
// agent. Once `socket` ends, the agent has closed it or died: put the driver back, and return.
typedef int sonde_helper_function(int socket, const void *request, size_t size);
#define SONDE_HELPER_REQUEST_BYTES 8192

// The agent's services. None of them calls back into the backend before it returns.
struct sonde_host {
  uint32_t abi_version, size;

  void (*reply)(struct sonde_call *call, const void *message);
  // Completes the call, before or after its reply. The sentence should name the cause.
  void (*fail)(struct sonde_call *call, int error, const char *format, ...)
      __attribute__((format(printf, 3, 4)));
  void (*observe)(struct sonde_call *call, const struct sonde_call_observer *observer,
                  void *context);
  struct sonde_session *(*call_session)(struct sonde_call *call);
  // Only inside the method's handler: takes over the descriptor that the client passed with the
  // request. -EBADF if there is none, as on every transport but a Unix socket.
  int (*take_fd)(struct sonde_call *call);

  // How many bytes may be written now. Once the session has closed there is always room, and the
  // bytes go nowhere, so that a drain needs no second path.
  size_t (*stream_room)(const struct sonde_call *call);
  void (*stream_write)(struct sonde_call *call, const void *data, size_t size);
  void (*stream_end)(struct sonde_call *call, const void *message);
  // Lets the client send `size` more bytes.
  void (*stream_grant)(struct sonde_call *call, size_t size);

  uint32_t (*session_rights)(const struct sonde_session *session);
  // One pointer for the backend's own use, NULL at first.
  void **(*session_slot)(struct sonde_session *session, const struct sonde_backend *backend);
  // -ENOBUFS if the client has too much unread; the event is then counted as dropped.
  int (*send_event)(struct sonde_session *session, const struct sonde_backend *backend,
                    uint16_t event, const pb_msgdesc_t *type, const void *message);
  // After a result of 0, `handler` runs exactly once: with -ECONNRESET if the session closes.
  int (*call_client)(struct sonde_session *session, const struct sonde_backend *backend,
                     uint16_t method, const pb_msgdesc_t *type, const void *message,
                     sonde_reply_handler *handler, void *context);

  // A job can wait for a time and for a descriptor at once. NULL when out of memory.
  struct sonde_job *(*job_new)(void (*run)(void *context), void *context);
  // Accepts NULL, and may be called from the job itself.
  void (*job_free)(struct sonde_job *job);
  // Runs the job once, at this CLOCK_MONOTONIC time, or in the next turn for 0. Replaces the time
  // set before.
  void (*job_at)(struct sonde_job *job, uint64_t time_ns);
  // Runs the job when `fd` has one of the poll `events`: once, or each time they arise anew.
  // Replaces the descriptor set before. Stop or free the job before closing `fd`.
  int (*job_watch)(struct sonde_job *job, int fd, uint32_t events, bool repeat);
  // Forgets the time and the descriptor.
  void (*job_stop)(struct sonde_job *job);
  // True once the running callback has had its share of the loop.
  bool (*should_yield)(void);

  // Adds a line to `sonde doctor`. If the thing does not work, `detail` says how to enable it.
  void (*report)(struct sonde_probe *probe, const char *subject, bool works, const char *detail);

  // An older agent lacks the rest: ask SONDE_HOST_HAS.

  // For sources of samples; see sonde/source.h.
  const struct sonde_source_host *sources;
  // Counts a driver's buffers against the agent's memory budget. -ENOSPC if they do not fit.
  int (*memory_reserve)(uint64_t bytes);
  void (*memory_release)(uint64_t bytes);
  // Runs a function of the plug-in's own file in a child process, for a driver that blocks. Returns
  // a non-blocking SOCK_SEQPACKET socket to it, which ends when it does, or a negative errno.
  int (*helper_start)(const struct sonde_backend *backend, sonde_helper_function *run,
                      const void *request, size_t size);
};

#define SONDE_HOST_HAS(host, member)                                                               \
  ((host)->size > offsetof(struct sonde_host, member) && (host)->member)

struct sonde_backend {
  uint32_t abi_version, size;
  const char *name; // of its service
  uint32_t version; // of its service
  uint32_t method_count;
  const struct sonde_method *methods;
  // Any hook may be NULL. `host` stays valid for good.
  int (*init)(const struct sonde_host *host);
  void (*probe)(struct sonde_probe *probe);
  // Runs after the session's calls were told of their cancellation.
  void (*session_closed)(struct sonde_session *session);
  // Runs after every session has closed and every call is complete.
  void (*deinit)(void);
};

// For a backend's initializer.
#define SONDE_BACKEND_HEADER                                                                       \
  .abi_version = SONDE_BACKEND_ABI_VERSION, .size = sizeof(struct sonde_backend)
#define SONDE_METHODS(table) .methods = (table), .method_count = sizeof(table) / sizeof((table)[0])

#endif
