// The off-CPU half of a wall-clock profile.
//
// The kernel's switch records say exactly when each thread leaves and regains a CPU. Time is cut
// into ticks of one period, and a wait is worth one sample for each tick that falls in it. After
// each tick the agent reads the stack of every thread that has blocked since the last, so a wait
// is read once however long it lasts, and most of those that hold no tick are never read. A
// reading counts only for a wait whose two switch records enclose it.
#pragma once

#include "process/target.h"
#include "profile/profile_stream.h"

struct wall;

// Borrows its arguments. NULL when out of memory.
struct wall *wall_new(const struct target *target, struct tracker *tracker, struct walker *walker,
                      struct profile_stream *stream, const sonde_ProfileStarted *description);
void wall_free(struct wall *wall);

// For a thread that was there before the capture, once its events are open.
void wall_add_thread(struct wall *wall, uint32_t pid, uint32_t tid);
// Adds those of a cgroup or the machine. -EAGAIN until it has them all.
int wall_list_threads(struct wall *wall);

// Only the time between these two counts.
void wall_start(struct wall *wall);
void wall_stop(struct wall *wall);

// The kernel's records, in time order. `stack` is NULL for a sample that was dropped.
void wall_switched_in(struct wall *wall, uint32_t pid, uint32_t tid, uint64_t time_ns);
void wall_switched_out(struct wall *wall, uint32_t pid, uint32_t tid, uint64_t time_ns,
                       bool is_preempted);
void wall_sampled(struct wall *wall, uint32_t pid, uint32_t tid, uint64_t time_ns,
                  const struct stack *stack);
// Comes just before the record of the switch.
void wall_switch_sampled(struct wall *wall, uint32_t tid, const struct stack *stack);
void wall_forked(struct wall *wall, uint32_t parent_tid, uint32_t pid, uint32_t tid,
                 uint64_t time_ns);
void wall_exited(struct wall *wall, uint32_t tid, uint64_t time_ns);
void wall_lost_records(struct wall *wall, uint64_t from_ns, uint64_t to_ns);

// Does a slice of what is due, given every record up to `known_ns`. Returns when to call again.
uint64_t wall_look(struct wall *wall, uint64_t known_ns);

// After the stop: each is false when nothing is left. Settling comes after the last record.
bool wall_read_next(struct wall *wall);
bool wall_settle_next(struct wall *wall);
