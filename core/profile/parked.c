#include "profile/parked.h"

#include "base/clock.h"
#include <errno.h>

void parked_init(struct parked_samples *parked) {
  *parked = (struct parked_samples){0};
  list_init(&parked->all);
}

void parked_free(struct parked_samples *parked) {
  helper_waiter_stop(&parked->waiter);
  LIST_FOR_EACH (link, &parked->all)
    parked_remove(parked, CONTAINER_OF(link, struct parked_sample, link));
}

static size_t word_count(size_t size) {
  return (size + 7) / 8;
}

static void *keep(uint64_t **at, const void *bytes, size_t size) {
  void *copy = *at;
  if (size)
    memcpy(copy, bytes, size);
  *at += word_count(size);
  return copy;
}

int parked_add(struct parked_samples *parked, const struct raw_sample *raw,
               const struct thread *thread) {
  const struct unwind_input *user = &raw->user;
  size_t pieces_size = user->piece_count * sizeof *user->pieces;
  size_t words = word_count(user->stack_size) + word_count(pieces_size) + user->chain_depth +
                 raw->kernel_depth + word_count(raw->runtime_size);
  for (size_t i = 0; i < user->piece_count; i++)
    words += word_count(user->pieces[i].size);
  size_t size = sizeof(struct parked_sample) + 8 * words;
  if (parked->bytes + size > LIMIT_PARKED_BYTES)
    return -ENOBUFS;
  struct parked_sample *sample = malloc(size);
  struct thread *snapshot = sample ? thread_snapshot(thread) : NULL;
  if (!snapshot) {
    free(sample);
    return -ENOMEM;
  }
  *sample = (struct parked_sample){.parked_ns = clock_now_ns(), size, snapshot, *raw};

  struct raw_sample *copy = &sample->raw;
  uint64_t *at = sample->bytes;
  struct unwind_piece *pieces = keep(&at, user->pieces, pieces_size);
  for (size_t i = 0; i < user->piece_count; i++)
    pieces[i].bytes = keep(&at, pieces[i].bytes, pieces[i].size);
  copy->user.pieces = pieces;
  copy->user.stack = keep(&at, user->stack, user->stack_size);
  copy->user.chain = keep(&at, user->chain, 8 * user->chain_depth);
  copy->kernel_chain = keep(&at, raw->kernel_chain, 8 * raw->kernel_depth);
  copy->runtime = raw->runtime ? keep(&at, raw->runtime, raw->runtime_size) : NULL;
  list_append(&parked->all, &sample->link);
  parked->bytes += size;
  return 0;
}

void parked_remove(struct parked_samples *parked, struct parked_sample *sample) {
  list_remove(&sample->link);
  parked->bytes -= sample->size;
  thread_snapshot_free(sample->thread);
  free(sample);
}

bool parked_are_recent(const struct parked_samples *parked) {
  return !list_is_empty(&parked->all) &&
         clock_now_ns() - CONTAINER_OF(parked->all.next, struct parked_sample, link)->parked_ns <
             LIMIT_PARKED_FULL_MS * NS_PER_MS;
}

uint64_t parked_oldest_ns(const struct parked_samples *parked) {
  return list_is_empty(&parked->all)
             ? UINT64_MAX
             : CONTAINER_OF(parked->all.next, struct parked_sample, link)->raw.header.time_ns;
}
