// The off-CPU half of a wall-clock profile.
//
// Switch records say exactly when each thread leaves and regains a CPU. Each period holds one tick,
// at a random place, and a wait is worth one sample for each tick that falls in it. After each tick
// the agent reads the stack of every thread that has blocked since the last, so a wait is read once
// however long it lasts, and most of those that hold no tick are never read. A reading counts only
// for a wait whose two switch records enclose it.
//
// A source may instead measure the waits itself: see measured_wait.h. Only old waits are then read.
#pragma once

#include "profile/profile_stream.h"
#include "profile/source.h"

struct wall;

// Borrows its arguments. NULL when out of memory.
struct wall *wall_new(struct sample_source *source, struct walker *walker,
                      struct profile_stream *stream);
void wall_free(struct wall *wall);

// Finds the threads of a cgroup or the machine. -EAGAIN until it has them all.
int wall_list_threads(struct wall *wall);

// Only the time between these two counts.
void wall_start(struct wall *wall);
void wall_stop(struct wall *wall);

// What a source yields, in time order.
void wall_add_sideband(struct wall *wall, const struct sideband *sideband);
// Completes the header of a wait. Once for each sample.
void wall_add_header(struct wall *wall, struct sample_header *header);
// Whether a sample must wait for an earlier one that is parked.
bool wall_must_wait(const struct wall *wall, const struct sample_header *header);
// A sample's stack, which may come later than its header.
void wall_add_stack(struct wall *wall, const struct sample *sample);

// Takes in the stacks that have been read. Comes before the source's records, which may end their
// waits. Returns as blocked_reader_take, but never 0.
int wall_take_readings(struct wall *wall);
// Does a slice of what is due, given every record up to `known_ns`. Returns when to call again.
uint64_t wall_look(struct wall *wall, uint64_t known_ns);

// Has the long waits that are still going on sent, soon.
void wall_hurry(struct wall *wall);
// Until then, an earlier time. Otherwise UINT64_MAX.
uint64_t wall_complete_ns(const struct wall *wall);

// After the stop: reads the last waits. Returns 0, -EAGAIN or -EINPROGRESS.
int wall_read_rest(struct wall *wall);
// After the last record. False when nothing is left.
bool wall_settle_next(struct wall *wall);
