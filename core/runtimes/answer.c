#include "runtimes/answer.h"

#include "base/cursor.h"
#include "runtimes/machine.h"
#include "runtimes/memory.h"
#include <errno.h>

uint64_t runtime_answer_guard(struct runtime_answer *answer, uint64_t address) {
  uint64_t value = runtime_read_word(address);
  if (answer->guard_count < RUNTIME_MOST_GUARDS)
    answer->guards[answer->guard_count++] = (struct runtime_guard){address, value};
  return value;
}

void runtime_answer_function(struct runtime_answer *answer, const char *name, const char *file,
                             uint32_t first_line, uint32_t line) {
  buffer_append_varint(&answer->functions, first_line);
  buffer_append_varint(&answer->functions, line);
  buffer_append(&answer->functions, name, strlen(name) + 1);
  buffer_append(&answer->functions, file, strlen(file) + 1);
  answer->function_count++;
}

void runtime_answer_line(struct runtime_answer *answer, size_t table_offset, uint32_t position,
                         uint32_t line) {
  struct buffer *table = &answer->payload;
  struct runtime_line row;
  if (table->size >= table_offset + sizeof row) {
    memcpy(&row, table->data + table->size - sizeof row, sizeof row);
    if (row.line == line)
      return;
  }
  // A full table ends with a row that says "unknown".
  bool is_full = table->size + 2 * sizeof row > LIMIT_RUNTIME_ANSWER_BYTES;
  row = (struct runtime_line){position, is_full ? 0 : line};
  if (table->size + sizeof row <= LIMIT_RUNTIME_ANSWER_BYTES)
    buffer_append(table, &row, sizeof row);
}

uint32_t runtime_line_at(const void *table, size_t size, uint32_t position) {
  const struct runtime_line *rows = table;
  size_t low = 0, high = size / sizeof *rows;
  while (low < high) {
    size_t middle = low + (high - low) / 2;
    if (rows[middle].position <= position)
      low = middle + 1;
    else
      high = middle;
  }
  return low ? rows[low - 1].line : 0;
}

bool runtime_attach(const struct runtime *runtime, struct runtime_build *build) {
  struct runtime_build attached = *build;
  attached.is_attached = !runtime->attach || runtime->attach(&attached);
  if (attached.is_attached)
    *build = attached;
  return attached.is_attached;
}

static bool answer_attach(const struct runtime *runtime, const struct runtime_build *build,
                          struct runtime_answer *answer) {
  struct runtime_build attached = *build;
  if (!runtime_attach(runtime, &attached))
    return false;
  buffer_append(&answer->payload, &attached, sizeof attached);
  return true;
}

static bool answer_epilogue(uint64_t pc, struct runtime_answer *answer) {
  struct machine_rule rule = machine_epilogue_rule(pc);
  runtime_answer_guard(answer, pc);
  buffer_append(&answer->payload, &rule, sizeof rule);
  return true;
}

static bool answer_one(const struct runtime *runtime, const struct runtime_build *build,
                       const struct runtime_question *question, struct runtime_answer *answer) {
  uint64_t target;
  switch (question->type) {
  case RUNTIME_QUESTION_ATTACH:
    return answer_attach(runtime, build, answer);
  case RUNTIME_QUESTION_INDIRECT_CALL:
    return machine_follows_call(question->object, &target) && !target;
  case RUNTIME_QUESTION_EPILOGUE:
    return answer_epilogue(question->object, answer);
  default:
    return runtime->answer(build, question, answer);
  }
}

static bool is_fit_to_send(const struct runtime_answer *answer) {
  return !answer->functions.failed && !answer->payload.failed &&
         answer->payload.size <= LIMIT_RUNTIME_ANSWER_BYTES &&
         answer->function_count <= LIMIT_RUNTIME_INLINED_FUNCTIONS;
}

static void reply_anew(const struct runtime *runtime, const struct runtime_build *build,
                       const struct runtime_question *question, struct buffer *replies) {
  struct runtime_answer answer = {0};
  struct runtime_reply reply = {RUNTIME_REPLY_NONE};
  runtime_memory_renew();
  if (answer_one(runtime, build, question, &answer) && is_fit_to_send(&answer) &&
      !runtime_memory_is_gone())
    reply = (struct runtime_reply){RUNTIME_REPLY_NEW, answer.guard_count, answer.function_count,
                                   (uint32_t)answer.payload.size};
  else if (runtime_memory_is_gone())
    reply.status = RUNTIME_REPLY_GONE;
  buffer_append(replies, &reply, sizeof reply);
  if (reply.status == RUNTIME_REPLY_NEW) {
    buffer_append(replies, answer.guards, answer.guard_count * sizeof *answer.guards);
    buffer_append(replies, answer.functions.data, answer.functions.size);
    buffer_append(replies, answer.payload.data, answer.payload.size);
  }
  buffer_free(&answer.functions);
  buffer_free(&answer.payload);
}

static const struct runtime_asked *take_asked(struct cursor *cursor,
                                              const struct runtime_guard **guards) {
  const struct runtime_asked *asked = (const void *)cursor_take(cursor, sizeof *asked);
  if (!asked || asked->guard_count > RUNTIME_MOST_GUARDS)
    return NULL;
  *guards = (const void *)cursor_take(cursor, asked->guard_count * sizeof **guards);
  return *guards ? asked : NULL;
}

// The present values of all guards, in order. NULL when out of memory.
static uint64_t *read_guards(struct cursor cursor) {
  size_t most = cursor_left(&cursor) / sizeof(struct runtime_guard) + 1, count = 0;
  uint64_t *values = calloc(2 * most, sizeof *values);
  const struct runtime_guard *guards;
  for (const struct runtime_asked *asked; values && (asked = take_asked(&cursor, &guards));)
    for (size_t i = 0; i < asked->guard_count; i++)
      values[most + count++] = guards[i].address;
  if (values)
    runtime_read_words(values + most, values, count);
  return values;
}

int runtime_answer_all(const struct runtime *runtime, const struct buffer *request,
                       struct buffer *replies) {
  struct cursor cursor = cursor_make(request->data, request->size);
  const struct runtime_request *header = (const void *)cursor_take(&cursor, sizeof *header);
  if (!header)
    return -EPROTO;
  // Either may have ended: a short-lived thread, or a first thread that others outlive.
  runtime_memory_open(header->tid);
  runtime_read_word(header->build.symbols[0].address);
  if (runtime_memory_is_gone())
    runtime_memory_open(header->pid);
  AUTO_FREE uint64_t *values = read_guards(cursor);
  if (!values)
    return -ENOMEM;
  const uint64_t *value = values;
  uint64_t frees = header->build.frees.value;
  buffer_append(replies, &frees, sizeof frees);
  const struct runtime_guard *guards;
  for (const struct runtime_asked *asked; (asked = take_asked(&cursor, &guards));) {
    bool is_same = asked->guard_count && !runtime_memory_is_gone();
    for (size_t i = 0; i < asked->guard_count; i++)
      is_same &= guards[i].value == *value++;
    if (is_same)
      buffer_append(replies, &(struct runtime_reply){RUNTIME_REPLY_SAME},
                    sizeof(struct runtime_reply));
    else
      reply_anew(runtime, &header->build, &asked->question, replies);
  }
  runtime_memory_forget();
  runtime_memory_renew();
  if (!replies->failed && header->build.frees.address &&
      runtime_read(&frees, sizeof frees, header->build.frees.address) == 0)
    memcpy(replies->data, &frees, sizeof frees);
  return replies->failed ? -ENOMEM : 0;
}
