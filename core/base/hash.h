// Hashes for in-memory tables. A later release may give others, so nothing stored may need one to
// be computed again.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

static inline uint64_t hash_u64(uint64_t value) {
  value = (value ^ (value >> 32)) * UINT64_C(0x9e3779b97f4a7c15);
  value = (value ^ (value >> 29)) * UINT64_C(0xd6e8feb86659fd93);
  return value ^ (value >> 32);
}

static inline uint64_t hash_bytes_from(uint64_t seed, const void *data, size_t size) {
  uint64_t hash = seed ^ size;
  for (size_t offset = 0; offset < size; offset += 8) {
    uint64_t word = 0;
    if (size - offset >= 8)
      memcpy(&word, (const char *)data + offset, 8);
    else
      memcpy(&word, (const char *)data + offset, size - offset);
    hash = hash_u64(hash ^ word);
  }
  return hash;
}

static inline uint64_t hash_bytes(const void *data, size_t size) {
  return hash_bytes_from(0, data, size);
}

// Goes into the hashes of every table that probes, so that no one can choose keys that collide. A
// program chooses it before it fills any table. Tests and fuzzers leave it zero, and are
// repeatable.
extern uint64_t hash_secret;
void hash_secret_choose(void);
