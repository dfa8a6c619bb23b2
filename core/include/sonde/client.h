// libsonde: a connection to a sonde agent, and calls to any of its services.
//
// A function that can fail returns 0 or a negative errno, and then leaves a sentence that names the
// cause. Each waits for its answer, and gives up on an agent that stays silent even when pinged.
// Use a connection from one thread at a time. The library installs no signal handler.
#ifndef SONDE_CLIENT_H
#define SONDE_CLIENT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct sonde_client;

struct sonde_error {
  char message[512];
};

// Of the library, such as "0.1.0".
const char *sonde_version(void);

// `address` is as for `sonde -H`. NULL or "" starts a private agent: the sonded that lies next to
// this program, or else in PATH. `token_file` may be NULL. Only unix: and tcp: addresses need no
// child process; a child is ended when the thread that connected exits.
int sonde_client_connect(const char *address, const char *token_file,
                         struct sonde_client **connected, struct sonde_error *error);
// Waits for the child process, if there is one. Accepts NULL.
void sonde_client_close(struct sonde_client *client);

// A service's version rises when it gains a method or a field. -ENOENT if the agent lacks it.
int sonde_client_service_version(const struct sonde_client *client, const char *service);

// Later versions may add parts, which a receiver must ignore.
enum sonde_part {
  SONDE_PART_REPLY = 1, // the encoded reply: first, and once
  SONDE_PART_DATA = 2,  // the next bytes of a stream, cut anywhere
  SONDE_PART_END = 3,   // the encoded end message of a stream: last, and once
  SONDE_PART_TICK = 4,  // no bytes: after traffic or a signal, and at least once a second
};

enum {
  SONDE_STOP = 1
};

// The bytes are valid until it returns. It may not use the client. It returns 0 to go on,
// SONDE_STOP to have the agent finish soon and send what it has, or a negative errno to fail the
// call with.
typedef int sonde_receiver(void *context, enum sonde_part part, const uint8_t *bytes, size_t size);

// Sends an encoded protobuf message of up to 64 KiB, and hands the answer to `receive`. The
// service's .proto file has the method's number and its messages.
int sonde_client_call(struct sonde_client *client, const char *service, uint16_t method,
                      const void *request, size_t request_size, sonde_receiver *receive,
                      void *context, struct sonde_error *error);

#ifdef __cplusplus
}
#endif

#endif
