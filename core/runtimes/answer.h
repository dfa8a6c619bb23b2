// The helper's side of the questions that the loop asks about a runtime, and how both are encoded.
#pragma once

#include "base/buffer.h"
#include "runtimes/names.h"

// Limit: what is kept of one function, such as its table of lines. Past it: its frames have no name
// or no line.
#define LIMIT_RUNTIME_ANSWER_BYTES (256 * KIB)
// Limit: functions inlined into one another at one instruction. Past it: the stack is marked
// `[truncated]`.
#define LIMIT_RUNTIME_INLINED_FUNCTIONS 128U

enum {
  RUNTIME_MOST_GUARDS = 8
};

// A request is this, then for each question a runtime_asked and the guards of its old answer.
struct runtime_request {
  struct runtime_build build;
  uint32_t tid, pid;
};

struct runtime_asked {
  struct runtime_question question;
  uint64_t guard_count;
};

// The answer starts with the value that the word `frees` had at its end. Then the reply to each
// question is this, the guards, the functions and the payload. A function is its first
// line and its current one as varints, then its name and its file as C strings.
struct runtime_reply {
  enum {
    RUNTIME_REPLY_NONE,
    RUNTIME_REPLY_NEW,
    RUNTIME_REPLY_SAME,
    RUNTIME_REPLY_GONE, // the process is
  } status;
  uint32_t guard_count, function_count, payload_size;
};

struct runtime_answer {
  struct runtime_guard guards[RUNTIME_MOST_GUARDS];
  uint32_t guard_count, function_count;
  struct buffer functions;
  struct buffer payload; // the runtime's own; it reaches the loop aligned to 8 bytes
};

// Reads a word, and makes it a guard.
uint64_t runtime_answer_guard(struct runtime_answer *answer, uint64_t address);
// Innermost first. A line is 0 if it is unknown.
void runtime_answer_function(struct runtime_answer *answer, const char *name, const char *file,
                             uint32_t first_line, uint32_t line);

// A payload may end with a table of lines, in order of position.
struct runtime_line {
  uint32_t position; // the first that it applies to
  uint32_t line;
};

// Adds a row to a table that starts at `table_offset` in the payload, unless the line is unchanged.
void runtime_answer_line(struct runtime_answer *answer, size_t table_offset, uint32_t position,
                         uint32_t line);
// 0 if the position is before the first row.
uint32_t runtime_line_at(const void *table, size_t size, uint32_t position);

// Changes nothing if the runtime has yet to start.
bool runtime_attach(const struct runtime *runtime, struct runtime_build *build);
// `request` is aligned. Returns 0, -EPROTO or -ENOMEM.
int runtime_answer_all(const struct runtime *runtime, const struct buffer *request,
                       struct buffer *replies);
