// Pyroscope's POST /ingest: one attempt to deliver one profile.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "run/interrupts.h"

// Limit: labels. Past it: refused.
#define LIMIT_PUSH_LABELS 16U

struct ingest_options {
  const char *url, *service, *tenant, *user, *ca_file;
  const char *bearer_file, *password_file; // or else $SONDE_PUSH_BEARER and $SONDE_PUSH_PASSWORD
  const char *labels[LIMIT_PUSH_LABELS];   // each NAME=VALUE
  size_t label_count;
};

struct ingest_window {
  uint64_t from_s, until_s;
  const char *host, *recorder; // labels, unless the options have their own
  struct buffer pprof;
  // Called once connected, just before the request leaves. It may forbid that.
  bool (*may_send)(void *context);
  void *context;
};

enum ingest_outcome {
  INGEST_ACCEPTED,
  INGEST_REJECTED,    // for what it holds, so trying again is of no use
  INGEST_FAILED,      // for a reason that may pass
  INGEST_MISDIRECTED, // the URL, the credentials or the certificate are wrong
  INGEST_ABANDONED,   // at a signal, after it was sent and before any answer
};

struct ingest_result {
  enum ingest_outcome outcome;
  uint64_t retry_after_s; // 0 if the server did not say
  struct error error;     // never with a secret in it
};

struct ingest;

// Borrows the options. Returns -EINVAL for wrong usage.
int ingest_open(const struct ingest_options *options, struct ingest **opened, struct error *error);
// Accepts NULL.
void ingest_close(struct ingest *ingest);
// The endpoint, which has no secret in it.
const char *ingest_url(const struct ingest *ingest);

struct ingest_result ingest_send(struct ingest *ingest, const struct ingest_window *window,
                                 const struct interrupts *interrupts);
