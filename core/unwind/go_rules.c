#include "unwind/go_rules.h"

#include "unwind/code.h"
#include <errno.h>

enum lookup go_rules_find(const struct go_table *table, struct block_cache *blocks,
                          uint64_t address, struct row *row, size_t *work) {
  struct go_function function;
  struct go_value size;
  char name[24] = ""; // long enough for the names that matter here
  int result = go_table_function(table, blocks, address, &function);
  if (result == -ENOENT) {
    row_exclude(row, address, function.start, function.end);
    return LOOKUP_NONE;
  }
  if (result < 0 ||
      block_cache_read_some(blocks, &table->part.bytes, function.name, name, sizeof name - 1)
          .failed ||
      !go_table_value(table, blocks, &function, function.frame_sizes, address, &size) ||
      size.value > INT32_MAX / 2)
    return LOOKUP_BAD;
  *work += size.bytes_read * 4;
  row->start = MAX(row->start, size.start);
  row->end = MIN(row->end, size.end);
  if (size.value < 0)
    return LOOKUP_NONE;
  row_clear(row);
  arch_go_frame(row, size.value,
                strcmp(name, "runtime.asyncPreempt") == 0 ? GO_FRAME_PREEMPTS
                : strcmp(name, "runtime.sigpanic") == 0   ? GO_FRAME_PANICS
                : function.flags & GO_FLAG_WRITES_SP      ? GO_FRAME_WRITES_SP
                                                          : GO_FRAME_PLAIN);
  // mcall abandons its goroutine to run the scheduler. sigtramp ends only Go's own tracebacks.
  if (strcmp(name, "runtime.mcall") == 0 ||
      ((function.flags & GO_FLAG_TOP_FRAME) && strcmp(name, "runtime.sigtramp") != 0))
    row_set_root(row);
  return LOOKUP_FOUND;
}
