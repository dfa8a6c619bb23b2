// What the parts of the bridge share.
//
// Each of gdb's packets that reaches the agent costs a second round trip, so most do not: registers
// come with each stop, memory is cached while stopped, and a breakpoint that gdb removes stays in
// the agent in case gdb puts it back before the process runs.
#pragma once

#include "bridges/gdb/packet.h"
#include "debug/debugger.h"
#include "debug/registers.h"

enum {
  CACHE_PAGE_BYTES = 4 * KIB,
  CACHE_PAGES = 16,
  CACHED_SETS = 10,
  POINT_PARTS = 4,
};

// A breakpoint or watchpoint of gdb's, as one or more of the agent's.
struct point {
  uint64_t type, address, size;
  uint32_t ids[POINT_PARTS];
  size_t id_count;
  bool is_wanted;
};

struct stop {
  sonde_DebugStopReason reason; // none, for the first and after Ctrl-C
  uint32_t tid, signal;
  uint32_t breakpoints[pb_arraysize(sonde_DebugStop, breakpoints)];
  sonde_DebugStop_registers_t registers;
};

struct open_file {
  const struct debug_module *module; // NULL if closed
  enum {
    FILE_MODULE,
    FILE_DEBUG,
    FILE_MAPS,
  } kind;
};

struct read_ahead {
  struct open_file file;
  uint64_t offset;
  size_t size;
  uint8_t bytes[256 * KIB];
};

struct bridge {
  struct debugger *debugger;
  struct buffer reply;
  bool sends_no_reply, skips_acks, has_detached;
  bool has_processes, has_swbreak, has_exec_events, has_no_resumed; // what gdb understands
  uint32_t tid;                                                     // whose registers are meant
  bool reads_thread_list;
  size_t listed_threads;

  struct register_file registers;
  struct {
    uint32_t tid;
    size_t size;
    uint8_t bytes[REGISTER_SET_BYTES];
  } sets[CACHED_SETS];
  struct {
    uint64_t address;
    bool is_valid;
    uint8_t bytes[CACHE_PAGE_BYTES];
  } pages[CACHE_PAGES];

  struct point *points;
  size_t point_count, point_capacity;

  bool is_running, has_missed_stop;
  sonde_DebugThreads resumed; // with the deliveries that the next resumption owes
  uint32_t stepping_tid;
  uint64_t stop_signals, agent_stop_signals;
  uint64_t withheld_signals;     // that gdb does not let the program have
  struct stop last_stop, *stops; // and those that gdb has yet to hear of
  size_t stop_count, stop_capacity;

  struct buffer document; // that a qXfer is in the middle of
  struct open_file *files;
  size_t file_count, file_capacity;
  struct read_ahead read_ahead;
};

// Gets a packet's body after its name, and writes the reply. Returns 0, or a negative errno for an
// error reply. With neither a reply nor an error, the reply is "OK".
typedef int gdb_handler(struct bridge *bridge, struct cursor *body);

// Returned for a packet that the bridge does not have.
#define GDB_UNSUPPORTED (-ENOSYS)

void gdb_put_thread(struct bridge *bridge, struct buffer *out, uint32_t tid);
// In hex.
int gdb_put_thread_name(struct bridge *bridge, uint32_t tid);
gdb_handler gdb_choose_thread, gdb_check_thread, gdb_current_thread, gdb_first_threads,
    gdb_more_threads, gdb_thread_name;

gdb_handler gdb_read_registers, gdb_write_registers, gdb_read_register, gdb_write_register,
    gdb_read_memory, gdb_write_memory, gdb_write_binary;
void gdb_forget_data(struct bridge *bridge);
// As debugger_read, through the cache.
int gdb_read(struct bridge *bridge, uint64_t address, void *out, size_t size);
int gdb_put_register(struct bridge *bridge, size_t number);

gdb_handler gdb_insert_point, gdb_remove_point;
// Takes those that gdb no longer wants out of the agent.
void gdb_flush_points(struct bridge *bridge);
// The one that gdb wants, among those that a stop names; or NULL.
const struct point *gdb_point_of(const struct bridge *bridge, const struct stop *stop);

gdb_handler gdb_last_stop, gdb_thread_stop, gdb_resume, gdb_pass_signals, gdb_program_signals,
    gdb_detach, gdb_kill;
// Takes the events that have come. Returns true after writing a stop reply.
bool gdb_check_stop(struct bridge *bridge, bool is_interrupted);

gdb_handler gdb_thread_local_address;
gdb_handler gdb_transfer;
gdb_handler gdb_file;

enum {
  GDB_SEGMENTS = 64
};

// Reads a module's first program headers, and returns how many. Accepts NULL.
size_t gdb_module_segments(const struct debug_module *module, Elf64_Phdr out[GDB_SEGMENTS]);
