// The packets for breakpoints and watchpoints.
#include "bridges/gdb/state.h"

#include "base/array.h"
#include <errno.h>

enum {
  POINT_BREAK = 0,
  POINT_WRITE = 2,
  POINT_ACCESS = 4,
  WIDEST_WATCH_BYTES = 8,
};

static int point_parse(struct cursor *body, struct point *point) {
  *point = (struct point){.type = packet_number(body), .is_wanted = true};
  packet_expect(body, ",");
  point->address = packet_number(body);
  packet_expect(body, ",");
  point->size = packet_number(body);
  if (body->failed || !point->size)
    return -EINVAL;
  return point->type == POINT_BREAK || point->type == POINT_WRITE || point->type == POINT_ACCESS
             ? 0
             : GDB_UNSUPPORTED;
}

static struct point *point_find(const struct bridge *bridge, const struct point *like) {
  for (size_t i = 0; i < bridge->point_count; i++) {
    struct point *point = &bridge->points[i];
    if (point->type == like->type && point->address == like->address && point->size == like->size)
      return point;
  }
  return NULL;
}

static void point_withdraw(struct bridge *bridge, const struct point *point) {
  for (size_t i = 0; i < point->id_count; i++)
    debugger_call(bridge->debugger, sonde_DebugMethod_DEBUG_REMOVE_BREAKPOINT,
                  &(sonde_DebugBreakpoint){.id = point->ids[i]}, NULL);
}

void gdb_flush_points(struct bridge *bridge) {
  for (size_t i = bridge->point_count; i-- > 0;)
    if (!bridge->points[i].is_wanted) {
      point_withdraw(bridge, &bridge->points[i]);
      bridge->points[i] = bridge->points[--bridge->point_count];
    }
}

// A watched range is cut into the aligned pieces that the CPU can take. gdb's call of a function
// returns to a breakpoint on the stack. It expects a watchpoint to stop where the CPU traps.
static int point_place(struct bridge *bridge, struct point *point) {
  sonde_DebugBreakpoint request = {.address = point->address,
                                   .anywhere = true,
                                   .stops_early = true},
                        added;
  if (point->type != POINT_BREAK)
    request.kind = point->type == POINT_WRITE ? sonde_DebugBreakpointKind_DEBUG_WATCH_WRITE
                                              : sonde_DebugBreakpointKind_DEBUG_WATCH_ACCESS;
  point->id_count = 0;
  for (uint64_t left = point->type == POINT_BREAK ? 1 : point->size; left; left -= request.size) {
    request.address += request.size;
    for (request.size = WIDEST_WATCH_BYTES; request.size > left || request.address % request.size;)
      request.size /= 2;
    int result = point->id_count == POINT_PARTS
                     ? -ENOSPC
                     : debugger_call(bridge->debugger, sonde_DebugMethod_DEBUG_ADD_BREAKPOINT,
                                     &request, &added);
    if (result != 0) {
      point_withdraw(bridge, point);
      return result;
    }
    point->ids[point->id_count++] = added.id;
  }
  return 0;
}

int gdb_insert_point(struct bridge *bridge, struct cursor *body) {
  struct point point;
  int result = point_parse(body, &point);
  if (result < 0)
    return result;
  struct point *known = point_find(bridge, &point);
  if (known) {
    known->is_wanted = true;
    return 0;
  }
  result = ARRAY_RESERVE(bridge->points, bridge->point_capacity, bridge->point_count + 1);
  if (result == 0 && (result = point_place(bridge, &point)) == -ENOSPC) {
    gdb_flush_points(bridge);
    result = point_place(bridge, &point);
  }
  if (result == 0)
    bridge->points[bridge->point_count++] = point;
  return result;
}

int gdb_remove_point(struct bridge *bridge, struct cursor *body) {
  struct point point;
  int result = point_parse(body, &point);
  struct point *known = result == 0 ? point_find(bridge, &point) : NULL;
  if (known)
    known->is_wanted = false;
  return result;
}

const struct point *gdb_point_of(const struct bridge *bridge, const struct stop *stop) {
  for (size_t i = 0; i < bridge->point_count; i++) {
    const struct point *point = &bridge->points[i];
    for (size_t part = 0; point->is_wanted && part < point->id_count; part++)
      for (size_t hit = 0; hit < ARRAY_SIZE(stop->breakpoints); hit++)
        if (stop->breakpoints[hit] == point->ids[part])
          return point;
  }
  return NULL;
}
