// Threads that were traced from birth, and that there was no memory to follow. One can be detached
// only once it has stopped, and nothing here allocates while it waits for that.
#pragma once

#include "sonde/backend.h"

int untracked_init(const struct sonde_host *given);

// Detaches the thread, now or at its first stop.
void untracked_release(uint32_t tid);
// The thread is followed after all.
void untracked_forget(uint32_t tid);
bool untracked_are_waiting(void);
