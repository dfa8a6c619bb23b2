// One attempt to deliver one profile to Pyroscope.
#pragma once

#include "base/error.h"
#include "bridges/http/pyroscope.h"
#include "run/interrupts.h"

struct ingest_options {
  const char *url, *tenant, *user, *ca_file;
  const char *bearer_file, *password_file; // or else $SONDE_PUSH_BEARER and $SONDE_PUSH_PASSWORD
  struct pyroscope_series series;
};

struct ingest_result {
  enum push_outcome outcome;
  uint64_t retry_after_s; // 0 if the server did not say
  struct error error;     // never with a secret in it
};

struct ingest;

// Borrows the options. Returns -EINVAL for wrong usage.
int ingest_open(const struct ingest_options *options, struct ingest **opened, struct error *error);
// Accepts NULL.
void ingest_close(struct ingest *ingest);
// The server's, with no route and no secret in it.
const char *ingest_url(const struct ingest *ingest);

struct ingest_result ingest_send(struct ingest *ingest, const struct pyroscope_profile *profile,
                                 const struct interrupts *interrupts);
