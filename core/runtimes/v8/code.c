// From a pc or from bytecode to the functions that V8 is running there.
#include "base/cursor.h"
#include "runtimes/memory.h"
#include "runtimes/v8/v8.h"

// Limit: the machine code of one JavaScript function. Past it: frames further in have no name.
#define LIMIT_V8_CODE_BYTES (1 * MIB)

enum {
  INFO_DATA = 8,
  STREAM_CODE = 8, // instructions that are apart from their Code, and it, point to one another
  INLINING_BYTES = 16,
  HINT_BYTES = 56, // a closure and a feedback vector each name their function within this
  OBJECT_ALIGNMENT = 16,
  CHUNK_BYTES = 4 * KIB,
};

static struct v8_position position_from(uint64_t bits) {
  return (struct v8_position){bits & 1 ? -1 : (int64_t)(bits >> 1 & 0x3fffffff) - 1,
                              (int64_t)(bits >> 31 & 0xffff) - 1};
}

// Its rows are steps in the code's offset and in the position.
struct position_table {
  uint8_t *bytes;
  struct cursor rest;
  uint64_t offset, bits;
};

static void position_table_free(struct position_table *table) {
  free(table->bytes);
}

static struct position_table position_table_read(uint64_t array) {
  size_t size;
  uint8_t *bytes = v8_read_bytes(array, &size);
  return (struct position_table){bytes, cursor_make(bytes, size)};
}

static bool position_table_next(struct position_table *table) {
  // The first step's sign says whether a statement starts there.
  table->offset += cursor_varint(&table->rest) >> 1;
  uint64_t step = cursor_varint(&table->rest);
  table->bits += step >> 1 ^ -(step & 1);
  return !table->rest.failed;
}

// Baseline code and a profiler's data each stand in for the bytecode, and point to it.
static uint64_t bytecode_in(const struct v8_layout *layout, uint64_t data) {
  const uint32_t *constants = layout->constants;
  if (v8_type_of(data) == constants[V8_TYPE_CODE] + 1 && layout->at.instructions)
    data = v8_field(data, 16); // a CodeDataContainer
  if (v8_type_of(data) == constants[V8_TYPE_CODE])
    data = v8_field(data, layout->at.code_deoptimization);
  if (v8_type_of(data) == constants[V8_TYPE_INTERPRETER_DATA])
    data = v8_field(data, 8);
  return v8_type_of(data) == constants[V8_TYPE_BYTECODE] ? data : 0;
}

// The hint may have moved or died since the sample. What it leads to counts only if that has the
// frame's own bytecode.
static uint64_t info_by_hint(const struct v8_layout *layout, uint64_t hint, uint64_t bytecode) {
  for (uint64_t offset = 0; offset < HINT_BYTES; offset += 8) {
    uint64_t info = offset ? v8_field(hint, offset) : hint;
    if (v8_type_of(info) == layout->constants[V8_TYPE_FUNCTION_INFO] &&
        bytecode_in(layout, v8_field(info, INFO_DATA)) == bytecode)
      return info;
  }
  return 0;
}

static bool answer_bytecode(const struct v8_layout *layout, const struct runtime_question *question,
                            struct runtime_answer *answer) {
  uint64_t bytecode = question->object, info = 0;
  for (size_t i = 0; i < ARRAY_SIZE(question->hints) && !info; i++)
    info = info_by_hint(layout, question->hints[i], bytecode);
  if (!v8_add_function(layout, info, -1, answer))
    return false;
  for (uint64_t offset = 8; offset <= 32; offset += 8)
    runtime_answer_guard(answer, bytecode - 1 + offset);
  CLEANUP(position_table_free)
  struct position_table table =
      position_table_read(v8_field(bytecode, layout->at.bytecode_positions));
  while (position_table_next(&table))
    runtime_answer_line(answer, 0, (uint32_t)table.offset,
                        v8_line_of(layout, info, position_from(table.bits).offset));
  return true;
}

struct code_object {
  uint64_t header, code, start;
};

static bool is_code_at(const struct v8_layout *layout, uint64_t header, const uint64_t *words,
                       struct code_object *found) {
  if (!v8_is_object(words[0]) || !v8_is_object(words[1]))
    return false;
  uint64_t code = layout->at.instructions ? header + 1 : words[STREAM_CODE / 8];
  if (v8_type_of(code) != layout->constants[V8_TYPE_CODE] ||
      (!layout->at.instructions && v8_field(code, layout->at.code_stream) != header + 1))
    return false;
  *found =
      (struct code_object){header, code,
                           layout->at.instructions ? header + layout->at.instructions
                                                   : v8_field(code, layout->at.code_stream + 8U)};
  return true;
}

// The heap has no index that can be read from outside, but the object's header is just before its
// instructions.
static bool find_code(const struct v8_layout *layout, uint64_t pc, struct code_object *found) {
  uint64_t words[CHUNK_BYTES / 8];
  for (uint64_t chunk = pc & -(uint64_t)CHUNK_BYTES; pc - chunk < LIMIT_V8_CODE_BYTES;
       chunk -= CHUNK_BYTES) {
    if (runtime_read(words, sizeof words, chunk) != 0)
      return false;
    for (uint64_t offset = MIN(pc - chunk, CHUNK_BYTES) & -(uint64_t)OBJECT_ALIGNMENT; offset;) {
      offset -= OBJECT_ALIGNMENT;
      if (is_code_at(layout, chunk + offset, words + offset / 8, found))
        return pc - found->start <= (uint32_t)v8_field(found->code, layout->at.code_size);
    }
  }
  return false;
}

static uint64_t element(uint64_t array, uint64_t index) {
  return index < v8_field(array, V8_ARRAY_LENGTH) >> 32 ? v8_field(array, V8_ARRAY_DATA + 8 * index)
                                                        : 0;
}

static bool add_inlined(const struct v8_layout *layout, uint64_t data, struct v8_position position,
                        struct runtime_answer *answer) {
  uint64_t own = element(data, layout->at.function_info);
  if (v8_type_of(own) != layout->constants[V8_TYPE_FUNCTION_INFO])
    own = v8_field(own, 8); // a wrapper
  uint64_t inlinings = element(data, layout->at.inlinings);
  for (size_t depth = 0; position.inlining >= 0; depth++) {
    uint64_t row = V8_ARRAY_DATA + (uint64_t)position.inlining * INLINING_BYTES;
    int32_t literal = (int32_t)v8_field(inlinings, row + 8);
    // The literals are weak, which sets their second bit.
    uint64_t info =
        literal < 0 ? own
                    : element(element(data, layout->at.literals), (uint64_t)literal) & ~UINT64_C(2);
    if (depth == LIMIT_RUNTIME_INLINED_FUNCTIONS ||
        row >= V8_ARRAY_DATA + (v8_field(inlinings, V8_ARRAY_LENGTH) >> 32) ||
        !v8_add_function(layout, info, position.offset, answer))
      return false;
    position = position_from(v8_field(inlinings, row));
  }
  return v8_add_function(layout, own, position.offset, answer);
}

// Baseline code has the size of its prologue, and then of the code for each bytecode in turn. The
// first two bytecodes are prefixes, which choose among three tables of sizes.
static int32_t baseline_offset(const struct runtime_build *build, const struct code_object *object,
                               uint64_t bytecode, uint64_t pc) {
  const struct v8_layout *layout = v8_layout_of(build);
  const struct runtime_symbol *sizes = &build->symbols[V8_SYMBOL_BYTECODE_SIZES];
  CLEANUP(position_table_free)
  struct position_table table =
      position_table_read(v8_field(object->code, layout->at.code_positions));
  uint64_t end = object->start + cursor_varint(&table.rest);
  uint64_t data = bytecode - 1 + layout->constants[V8_BYTECODE_DATA];
  for (uint32_t offset = 0; sizes->address && end <= pc && !table.rest.failed;) {
    if ((end += cursor_varint(&table.rest)) > pc)
      return (int32_t)offset;
    uint64_t first = runtime_read_uint(data + offset, 1), scale = first < 2 ? first + 1 : 0;
    offset += scale != 0;
    offset += (uint32_t)runtime_read_uint(
        sizes->address + scale * (sizes->size / 3) + runtime_read_uint(data + offset, 1), 1);
  }
  return -1;
}

static bool describe_object(const struct runtime_build *build, const struct code_object *object,
                            uint64_t exact_pc, bool is_return, struct v8_code *code,
                            struct runtime_answer *answer) {
  const struct v8_layout *layout = v8_layout_of(build);
  uint64_t pc = exact_pc - is_return;
  runtime_answer_guard(answer, object->header);
  runtime_answer_guard(answer, object->header + 8);
  uint64_t data = runtime_answer_guard(answer, object->code - 1 + layout->at.code_deoptimization);
  code->bytecode = bytecode_in(layout, data);
  if (code->bytecode)
    code->bytecode_offset = baseline_offset(build, object, code->bytecode, pc);
  if (code->bytecode || !v8_is_object(element(data, layout->at.function_info)))
    return true;
  // The number of the optimization comes before its function.
  runtime_answer_guard(answer,
                       data - 1 + V8_ARRAY_DATA + UINT64_C(8) * (layout->at.function_info - 1U));
  struct v8_position position = {-1, -1};
  CLEANUP(position_table_free)
  struct position_table table = position_table_read(
      code->rule.is_known ? 0 : v8_field(object->code, layout->at.code_positions));
  if (table.bytes && !cursor_left(&table.rest))
    position = v8_maglev_position(layout, object->header, object->start,
                                  (uint32_t)v8_field(object->code, layout->at.code_size), exact_pc);
  while (position_table_next(&table) && object->start + table.offset <= pc)
    position = position_from(table.bits);
  return add_inlined(layout, data, position, answer);
}

static bool answer_code(const struct runtime_build *build, uint64_t pc, uint64_t flags,
                        struct runtime_answer *answer) {
  bool is_return = flags & V8_IS_RETURN;
  struct v8_code code;
  memset(&code, 0, sizeof code);
  uint64_t target;
  if (is_return)
    code.is_return_site = machine_follows_call(pc, &target);
  else
    code.rule = machine_rule_ahead(pc);
  struct code_object object;
  if (pc < build->code_start || pc >= build->code_end) {
    if (!(flags & V8_IS_IN_HEAP) || !find_code(v8_layout_of(build), pc, &object))
      runtime_answer_guard(answer, pc);
    else if (!describe_object(build, &object, pc, is_return, &code, answer))
      return false;
  }
  buffer_append(&answer->payload, &code, sizeof code);
  return true;
}

bool v8_answer(const struct runtime_build *build, const struct runtime_question *question,
               struct runtime_answer *answer) {
  const struct v8_layout *layout = v8_layout_of(build);
  if (question->type == V8_QUESTION_CODE)
    return answer_code(build, question->object, question->cookie, answer);
  if (question->type == V8_QUESTION_BYTECODE)
    return answer_bytecode(layout, question, answer);
  return info_by_hint(layout, question->hints[0], question->object);
}
