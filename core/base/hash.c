#include "base/hash.h"

#include "base/clock.h"
#include <sys/random.h>

uint64_t hash_secret;

void hash_secret_choose(void) {
  if (getrandom(&hash_secret, sizeof hash_secret, GRND_INSECURE) != sizeof hash_secret)
    hash_secret = hash_u64(clock_now_ns() ^ (uintptr_t)&hash_secret);
}
