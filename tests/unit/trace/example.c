#include "example.h"

#include "proto/record.h"
#include "proto/trace.pb.h"

#define FIELD(declaration, offset, size, is_signed)                                                \
  "\tfield:" declaration ";\toffset:" #offset ";\tsize:" #size ";\tsigned:" #is_signed ";\n"

static void put_format(struct buffer *stream, const char *system, const char *name,
                       enum example_event id, const char *fields, const char *recipe) {
  AUTO_BUFFER struct buffer record = {0};
  buffer_printf(&record, "%c%s%cname: %s\nID: %d\nformat:\n%s%s\n%s\nprint fmt: %s\n",
                sonde_TraceFormatFlag_TRACE_FORMAT_REQUESTED, system, 0, name, id,
                FIELD("unsigned short common_type", 0, 2, 0), FIELD("int common_pid", 4, 4, 1),
                fields, recipe);
  record_append(stream, sonde_TraceRecord_TRACE_RECORD_FORMAT, record.data, record.size);
}

void example_preamble(struct buffer *stream) {
  static const char header[] = FIELD(" u64 timestamp", 0, 8, 0) FIELD(" local_t commit", 8, 8, 1)
      FIELD(" char data", 16, 4080, 0);
  record_append(stream, sonde_TraceRecord_TRACE_RECORD_HEADER_PAGE, header, strlen(header));
  put_format(stream, "test", "mixed", EXAMPLE_MIXED,
             FIELD("short small", 8, 2, 1) FIELD("u8 address[2]", 10, 2, 0)
                 FIELD("__data_loc char[] path", 12, 4, 0) FIELD("u64 big", 16, 8, 0)
                     FIELD("__rel_loc char[] near", 24, 4, 0),
             "\"big=%llx path=%s\", REC->big, __get_str(path)");
  put_format(stream, "sched", "sched_switch", EXAMPLE_SWITCH,
             FIELD("pid_t prev_pid", 8, 4, 1) FIELD("int prev_state", 12, 4, 1)
                 FIELD("pid_t next_pid", 16, 4, 1),
             "\"%d to %d\", REC->prev_pid, REC->next_pid");
  put_format(stream, "sched", "sched_waking", EXAMPLE_WAKING, FIELD("pid_t pid", 8, 4, 1),
             "\"%d\", unknown_helper(REC->pid)");
  put_format(stream, "task", "task_newtask", EXAMPLE_NEW_TASK,
             FIELD("pid_t pid", 8, 4, 1) FIELD("char comm[4]", 12, 4, 0)
                 FIELD("u32 clone_flags", 16, 4, 0),
             "\"%s\", REC->comm");
  put_format(stream, "task", "task_rename", EXAMPLE_RENAME,
             FIELD("char oldcomm[4]", 8, 4, 0) FIELD("char newcomm[4]", 12, 4, 0),
             "\"%s\", REC->newcomm");
}
