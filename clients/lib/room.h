// Receives a call's stream into memory: `room_fill` is its `received`, and this its `context`.
#pragma once

#include "base/macros.h"
#include <errno.h>
#include <string.h>

struct room {
  uint8_t *at;
  size_t left;
};

static inline int room_fill(void *context, const uint8_t *data, size_t size) {
  struct room *room = context;
  if (size > room->left)
    return -EPROTO;
  room->at = mempcpy(room->at, data, size);
  room->left -= size;
  return 0;
}
