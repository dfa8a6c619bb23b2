// Copies one recorder's settings and history to the state folder. It has no queue of its own: it
// follows the history, so what the disk refuses is written later, if memory still has it.
#pragma once

#include "backends/recorder/history.h"
#include "backends/recorder/store.h"

// Limit: for the disk. Past it: a dump or a shutdown goes on without it.
#define LIMIT_STORE_WAIT_MS 5000U

struct archive {
  const struct sonde_host *host;
  struct sonde_job *job;
  const struct history *history;
  const sonde_StoredRecorder *settings;
  bool has_new_settings, must_rewind, is_asking;
  uint64_t sequence, offset; // of the next byte to be written
  size_t asked_bytes;
  uint64_t next_write_ns;
  struct store_summary summary;
  struct error problem; // empty while writes succeed
  uint64_t failures;
  uint64_t helper_cpu_ns; // for the owner to take
};

// Borrows `history` and `settings`. With no state folder, the rest do nothing.
int archive_init(struct archive *archive, const struct sonde_host *host,
                 const struct history *history, const sonde_StoredRecorder *settings,
                 struct store_summary summary);
// Accepts a zeroed one.
void archive_free(struct archive *archive);

void archive_settings_changed(struct archive *archive);
// Offers the disk all the history that memory has, once more.
void archive_rewind(struct archive *archive);
// Does not wait out the pause after a failure.
void archive_retry(struct archive *archive);
// Writes what is due. Call it when the history has changed.
void archive_advance(struct archive *archive);
// Whether nothing more is going to be written soon.
bool archive_is_idle(const struct archive *archive);
// Why history is not reaching the disk, or "".
const char *archive_problem(const struct archive *archive);
