// The limits of wall-clock profiles.
#pragma once

#define LIMIT_WALL_LOOKS_HZ 1000U  // how often newly blocked threads are looked for
#define LIMIT_WALL_READS_HZ 16000U // stacks of blocked threads read in a second, after the first
#define LIMIT_WALL_OWED_MS 250U    // of one thread's time of one kind that may await a stack
