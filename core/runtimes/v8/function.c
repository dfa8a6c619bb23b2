// A JavaScript function's name, script and lines, from its SharedFunctionInfo.
#include "base/array.h"
#include "base/hash.h"
#include "base/text.h"
#include "runtimes/memory.h"
#include "runtimes/v8/v8.h"

// Limit: characters of a script that are searched for its lines. Past it: its frames have no line.
#define LIMIT_V8_SCRIPT_CHARACTERS (48 * MIB)
// Limit: starts of lines that a helper remembers, over all scripts. Past it: they are found again.
#define LIMIT_V8_CACHED_LINES (512 * KIB)
// Limit: a JavaScript function's table of positions. Past it: its frames have no line, and those of
// the functions inlined into it are left out.
#define LIMIT_V8_POSITIONS_BYTES (1 * MIB)

enum {
  MAP_TYPE = 12,
  FIRST_OTHER_TYPE = 128, // those below it are strings, and say how they are stored
  STRING_FORM_MASK = 7,
  STRING_IS_NARROW = 8,
  STRING_IS_UNCACHED = 16,
  STRING_LENGTH = 12,
  STRING_CONTENT = 16,
  MOST_STRING_PARTS = 64,
  // In a function's information, counted back from its number of parameters.
  INFO_NAME_BELOW = 24,
  INFO_SCRIPT_BELOW = 8,
  SCRIPT_SOURCE = 8,
  SCRIPT_NAME = 16,
  SCRIPT_FIRST_LINE = 24,
  SCOPE_VARIABLE_COUNT = 24,
  SCOPE_FIRST_POSITION = 32,
  SCOPE_MOST_LISTED_NAMES = 74, // more are kept in a table
  CACHED_SCRIPTS = 64,
  CHUNK_CHARACTERS = 8 * KIB,
};

enum string_form {
  STRING_FLAT,
  STRING_PAIR,
  STRING_EXTERNAL,
  STRING_SLICE,
  STRING_FORWARDED = 5,
};

uint64_t v8_field(uint64_t object, uint64_t offset) {
  return v8_is_object(object) ? runtime_read_word(object - 1 + offset) : 0;
}

uint8_t *v8_read_bytes(uint64_t array, size_t *size) {
  uint64_t length = v8_field(array, V8_ARRAY_LENGTH);
  *size = length >> 32;
  uint8_t *bytes = v8_is_object(array) && v8_is_integer(length) && *size <= LIMIT_V8_POSITIONS_BYTES
                       ? malloc(*size + 1)
                       : NULL;
  if (bytes && runtime_read(bytes, (uint32_t)*size, array - 1 + V8_ARRAY_DATA) == 0)
    return bytes;
  free(bytes);
  *size = 0;
  return NULL;
}

uint32_t v8_type_of(uint64_t object) {
  uint64_t map = v8_field(object, 0), meta_map = v8_field(map, 0);
  // The map of all maps is its own.
  return v8_is_object(meta_map) && v8_field(v8_field(meta_map, 0), 0) == v8_field(meta_map, 0)
             ? (uint16_t)v8_field(map, MAP_TYPE)
             : UINT32_MAX;
}

uint32_t v8_string_length(uint64_t string) {
  return v8_type_of(string) < FIRST_OTHER_TYPE
             ? (uint32_t)runtime_read_uint(string - 1 + STRING_LENGTH, 4)
             : 0;
}

static bool read_flat(uint64_t address, bool is_narrow, uint32_t first, uint32_t count,
                      uint16_t *out) {
  if (!is_narrow)
    return runtime_read(out, 2 * count, address + UINT64_C(2) * first) == 0;
  bool is_read = runtime_read(out, count, address + first) == 0;
  while (count--)
    out[count] = ((const uint8_t *)out)[count];
  return is_read;
}

// Reads as much as one flat part of the string has. Returns how much that is, or 0.
static uint32_t read_part(uint64_t string, uint32_t first, uint32_t count, uint16_t *out) {
  for (size_t depth = 0; depth < MOST_STRING_PARTS; depth++) {
    uint32_t type = v8_type_of(string), length = v8_string_length(string);
    if (first >= length)
      return 0;
    count = MIN(count, length - first);
    uint64_t content = v8_field(string, STRING_CONTENT),
             second = v8_field(string, STRING_CONTENT + 8);
    enum string_form form = type & STRING_FORM_MASK;
    if (form == STRING_FLAT || form == STRING_EXTERNAL) {
      uint64_t address = form == STRING_FLAT ? string - 1 + STRING_CONTENT : second;
      bool is_readable = form == STRING_FLAT || !(type & STRING_IS_UNCACHED);
      return is_readable && read_flat(address, type & STRING_IS_NARROW, first, count, out) ? count
                                                                                           : 0;
    }
    string = content;
    if (form == STRING_SLICE) {
      first += (uint32_t)(second >> 32);
    } else if (form == STRING_PAIR && first >= v8_string_length(content)) {
      first -= v8_string_length(content);
      string = second;
    }
  }
  return 0;
}

bool v8_read_characters(uint64_t string, uint32_t first, uint32_t count, uint16_t *out) {
  for (uint32_t done = 0, part; done < count; done += part)
    if (!(part = read_part(string, first + done, count - done, out + done)))
      return false;
  return true;
}

// "" for what is no string.
static void read_string(uint64_t string, char out[RUNTIME_NAME_BYTES]) {
  uint16_t characters[RUNTIME_NAME_BYTES];
  uint32_t count = MIN(v8_string_length(string), (uint32_t)ARRAY_SIZE(characters));
  runtime_text_from_wide(out, RUNTIME_NAME_BYTES, characters,
                         v8_read_characters(string, 0, count, characters) ? count : 0,
                         sizeof *characters);
}

// V8 has a table of lines only for scripts that have been in a stack trace, so this makes its own.
static struct script_lines {
  uint64_t key;
  struct runtime_line *rows;
  size_t count, capacity;
} scripts[CACHED_SCRIPTS];

static void find_lines(struct script_lines *lines, uint64_t source, uint32_t length) {
  uint16_t chunk[CHUNK_CHARACTERS];
  for (uint32_t at = 0; at < length; at += CHUNK_CHARACTERS) {
    uint32_t count = MIN(length - at, CHUNK_CHARACTERS);
    if (!v8_read_characters(source, at, count, chunk) || lines->count > LIMIT_V8_CACHED_LINES ||
        ARRAY_RESERVE(lines->rows, lines->capacity, lines->count + count + 1) < 0) {
      lines->count = 0;
      return;
    }
    if (!at)
      lines->rows[lines->count++] = (struct runtime_line){0, 1};
    for (uint32_t i = 0; i < count; i++) {
      lines->rows[lines->count] = (struct runtime_line){at + i + 1, (uint32_t)lines->count + 1};
      lines->count += chunk[i] == '\n';
    }
  }
}

static const struct script_lines *lines_of(uint64_t script) {
  uint64_t source = v8_field(script, SCRIPT_SOURCE);
  uint32_t length = v8_string_length(source);
  struct {
    uint64_t script, source, name, length;
    uint16_t middle[64];
  } identity = {script, source, v8_field(script, SCRIPT_NAME), length};
  v8_read_characters(source, length / 2, MIN(length / 2, (uint32_t)ARRAY_SIZE(identity.middle)),
                     identity.middle);
  uint64_t key = hash_bytes(&identity, sizeof identity);
  struct script_lines *lines = &scripts[key % CACHED_SCRIPTS];
  if (lines->key == key)
    return lines;
  size_t total = 0;
  for (size_t i = 0; i < CACHED_SCRIPTS; i++) {
    total += scripts[i].count;
    if (total > LIMIT_V8_CACHED_LINES || &scripts[i] == lines) {
      free(scripts[i].rows);
      scripts[i] = (struct script_lines){0};
    }
  }
  lines->key = key;
  find_lines(lines, source, length <= LIMIT_V8_SCRIPT_CHARACTERS ? length : 0);
  return lines;
}

static uint64_t script_of(const struct v8_layout *layout, uint64_t info) {
  uint64_t script = v8_field(info, layout->constants[V8_INFO_LENGTH] - INFO_SCRIPT_BELOW);
  return v8_type_of(script) == layout->constants[V8_TYPE_SCRIPT] ? script : 0;
}

uint32_t v8_line_of(const struct v8_layout *layout, uint64_t info, int64_t position) {
  uint64_t script = position < 0 ? 0 : script_of(layout, info);
  const struct script_lines *lines = script ? lines_of(script) : NULL;
  uint32_t line =
      lines ? runtime_line_at(lines->rows, lines->count * sizeof *lines->rows, (uint32_t)position)
            : 0;
  return line ? line + (uint32_t)(v8_field(script, SCRIPT_FIRST_LINE) >> 32) : 0;
}

// A compiled function's scope has, after its variables, its name, an index, the name that was
// inferred for it and, in older versions, its position. Returns that, or -1.
static int64_t read_scope(const struct v8_layout *layout, uint64_t scope,
                          char name[RUNTIME_NAME_BYTES]) {
  uint64_t variables = v8_field(scope, SCOPE_VARIABLE_COUNT) >> 32;
  uint64_t first = layout->at.has_position_first ? SCOPE_FIRST_POSITION + 16 : SCOPE_FIRST_POSITION;
  uint64_t at = first + 8 * (variables + (variables > SCOPE_MOST_LISTED_NAMES ? 1 : variables));
  uint64_t inferred = v8_field(scope, at + 16);
  read_string(v8_field(scope, at), name);
  if (!name[0])
    read_string(inferred, name);
  uint64_t position = v8_field(scope, layout->at.has_position_first ? SCOPE_FIRST_POSITION
                                      : v8_is_object(inferred)      ? at + 24
                                                                    : at + 16);
  return v8_is_integer(position) ? (int32_t)(position >> 32) : -1;
}

bool v8_add_function(const struct v8_layout *layout, uint64_t info, int64_t position,
                     struct runtime_answer *answer) {
  if (v8_type_of(info) != layout->constants[V8_TYPE_FUNCTION_INFO])
    return false;
  char name[RUNTIME_NAME_BYTES], file[RUNTIME_NAME_BYTES];
  uint64_t named = v8_field(info, layout->constants[V8_INFO_LENGTH] - INFO_NAME_BELOW);
  int64_t start = -1;
  if (v8_type_of(named) == layout->constants[V8_TYPE_SCOPE])
    start = read_scope(layout, named, name);
  else
    read_string(named, name);
  read_string(v8_field(script_of(layout, info), SCRIPT_NAME), file);
  uint32_t first_line = v8_line_of(layout, info, start);
  runtime_answer_function(answer, name[0] ? name : "(anonymous)",
                          file + (text_starts_with(file, "file://") ? strlen("file://") : 0),
                          first_line,
                          position < 0 ? first_line : v8_line_of(layout, info, position));
  return true;
}
