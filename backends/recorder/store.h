// The agent's side of the store: a bounded queue of requests, which never waits for the disk.
#pragma once

#include "backends/recorder/store/message.h"
#include "base/cursor.h"
#include "sonde/backend.h"

struct store_answer {
  struct store_reply reply;
  struct cursor payload;
  int fd; // or -1; closed afterwards, unless the handler takes it
};

typedef void store_handler(void *context, struct store_answer *answer);

// Starts the helper, and waits until it has the folder. For the agent's start only. `on_loss` runs
// when the folder may lack something that it was given.
int store_open(const struct sonde_host *host, const char *path, uint64_t most_bytes,
               void (*on_loss)(void), struct error *error);
// Also waits. The answer lasts until the next request.
void store_ask_now(const struct store_request *request, struct store_answer *answer);
void store_close(void);

bool store_is_open(void);
uint64_t store_most_bytes(void);
bool store_is_idle(void);
// For how long the oldest request has been waiting.
uint64_t store_wait_ms(void);

// Copies the payload and the descriptor, which may be -1. After a result of 0, `handler`, which may
// be NULL, runs once in a later turn unless `context` is forgotten first.
int store_ask(const struct store_request *request, const void *payload, size_t size, int fd,
              store_handler *handler, void *context);
// Its requests are still carried out.
void store_forget(const void *context);
