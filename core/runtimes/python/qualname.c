// The qualified name of a code object before 3.11, which has none of its own. It is searched for
// from its module's globals, in a helper. Nothing here is trusted but the code object's address.
#include "base/hash.h"
#include "base/text.h"
#include "runtimes/python/python.h"
#include <stdio.h>

// Limit: objects searched for a function's class, before Python 3.11. Past it: the function has its
// plain name.
#define LIMIT_PYTHON_SEARCHED_OBJECTS 20000U
// Limit: classes, decorators and functions around a function, before Python 3.11. Past it: the
// same.
#define LIMIT_PYTHON_NESTING_LEVELS 16U

// The same from 3.8 to 3.10.
enum {
  OBJECT_TYPE = 8,
  TUPLE_SIZE = 16,
  TUPLE_ITEMS = 24,
  WRAPPED = 16, // what a cell, a staticmethod or a classmethod holds; a property's three functions
  TYPE_NAME = 24,
  TYPE_CALL = 128,
  TYPE_FLAGS = 168,
  TYPE_BASE = 256,
  TYPE_DICT = 264,
  TYPE_DESCRIPTOR_GET = 272,
  TYPE_DICT_OFFSET = 288,
  TYPE_IS_HEAP = 1 << 9,
  DICT_KEYS = 32,
  DICT_VALUES = 40, // only where instances share their keys
  KEYS_SLOTS = 8,
  KEYS_COUNT = 32,
  KEYS_INDEX = 40, // the entries follow it
  CODE_BYTECODE = 48,
  CODE_CONSTANTS = 56,
  CODE_IS_FUNCTION = 1,
  CODE_IS_NESTED = 0x10,
  OPCODE_LOAD_CONST = 100,
  OPCODE_MAKE_FUNCTION = 132,
  OPCODE_EXTENDED_ARG = 144,
};

static const struct function_layout {
  uint16_t code, globals, closure, qualname;
} function_3_8 = {16, 24, 48, 104}, function_3_10 = {48, 16, 72, 40};

// Each object costs a system call, so the likely places come first.
enum scope {
  SCOPE_MODULE,  // what the module has under the function's name
  SCOPE_CLASSES, // what its classes have under that name
  SCOPE_ALL,
};

struct search {
  const uint16_t *at;
  const struct function_layout *function;
  uint64_t code, globals;
  const char *name;
  uint32_t first_line, objects_left;
  bool is_nested;
  char *path; // the classes that have been entered, as in `Cart.Item.`; in the end, the answer
  enum scope scope;
  uint64_t name_hash;
  uint64_t seen[256];
};

struct dict {
  uint64_t entries, values, count;
};

static bool take_object(struct search *search) {
  if (!search->objects_left)
    return false;
  search->objects_left--;
  return true;
}

static struct dict dict_at(uint64_t address) {
  uint64_t keys = runtime_read_word(address + DICT_KEYS);
  uint64_t slots = runtime_read_word(keys + KEYS_SLOTS);
  uint64_t index_bytes = slots * (slots <= UINT8_MAX ? 1 : slots <= UINT16_MAX ? 2 : 4);
  return (struct dict){keys + KEYS_INDEX + index_bytes, runtime_read_word(address + DICT_VALUES),
                       runtime_read_word(keys + KEYS_COUNT)};
}

// An entry is a hash, a key and a value.
static uint64_t dict_hash(const struct dict *dict, uint64_t index) {
  return runtime_read_word(dict->entries + 24 * index);
}

static uint64_t dict_key(const struct dict *dict, uint64_t index) {
  return runtime_read_word(dict->entries + 24 * index + 8);
}

static uint64_t dict_value(const struct dict *dict, uint64_t index) {
  return runtime_read_word(dict->values ? dict->values + 8 * index
                                        : dict->entries + 24 * index + 16);
}

static uint64_t tuple_item(uint64_t tuple, uint64_t index) {
  return runtime_read_word(tuple + TUPLE_ITEMS + 8 * index);
}

static bool string_is(const struct search *search, uint64_t string, const char *wanted) {
  char text[RUNTIME_NAME_BYTES];
  return python_read_string(search->at, string, text) && strcmp(text, wanted) == 0;
}

// The compiler loads the code, then its qualified name, and then makes a function of them.
static bool take_name_from_bytecode(struct search *search, uint64_t parent, uint64_t index) {
  uint64_t bytecode = runtime_read_word(parent + CODE_BYTECODE);
  uint64_t size = runtime_read_word(bytecode + search->at[PY_BYTES_SIZE]);
  uint64_t argument = 0, before_last = UINT64_MAX, last = UINT64_MAX;
  for (uint64_t i = 0; i < size && take_object(search); i += 2) {
    uint64_t instruction = runtime_read_uint(bytecode + search->at[PY_BYTES_DATA] + i, 2);
    uint8_t opcode = (uint8_t)instruction;
    argument = (uint32_t)(argument << 8) | instruction >> 8;
    if (opcode == OPCODE_EXTENDED_ARG)
      continue;
    if (opcode == OPCODE_MAKE_FUNCTION && before_last == index) {
      char text[RUNTIME_NAME_BYTES];
      uint64_t string = tuple_item(runtime_read_word(parent + CODE_CONSTANTS), last);
      const char *dot = python_read_string(search->at, string, text) ? strrchr(text, '.') : NULL;
      if (!dot || strcmp(dot + 1, search->name) != 0)
        return false;
      text_copy(search->path, RUNTIME_NAME_BYTES, text);
      return true;
    }
    before_last = last;
    last = opcode == OPCODE_LOAD_CONST ? argument : UINT64_MAX;
    argument = 0;
  }
  return false;
}

static bool search_constants(struct search *search, uint64_t parent, unsigned depth) {
  if (depth > LIMIT_PYTHON_NESTING_LEVELS ||
      runtime_read_word(parent + OBJECT_TYPE) != runtime_read_word(search->code + OBJECT_TYPE) ||
      runtime_read_uint(parent + search->at[PY_CODE_FIRST_LINE], 4) > search->first_line)
    return false;
  uint64_t constants = runtime_read_word(parent + CODE_CONSTANTS);
  for (uint64_t i = runtime_read_word(constants + TUPLE_SIZE); i-- && take_object(search);) {
    uint64_t constant = tuple_item(constants, i);
    if (constant == search->code ? take_name_from_bytecode(search, parent, i)
                                 : search_constants(search, constant, depth + 1))
      return true;
  }
  return false;
}

// A program can set a function's __qualname__, as functools.wraps does. So that counts only if it
// agrees with where the function was found, and never for a nested one.
static bool search_function(struct search *search, uint64_t function, unsigned depth) {
  uint64_t code = runtime_read_word(function + search->function->code);
  if (search->is_nested)
    return runtime_read_word(function + search->function->globals) == search->globals &&
           search_constants(search, code, depth);
  char qualname[RUNTIME_NAME_BYTES];
  if (code != search->code ||
      snprintf(qualname, sizeof qualname, "%s%s", search->path, search->name) >=
          (int)sizeof qualname ||
      !string_is(search, runtime_read_word(function + search->function->qualname), qualname))
    return false;
  text_copy(search->path, RUNTIME_NAME_BYTES, qualname);
  return true;
}

// Of the built-in type that `type` is, or derives from.
static void read_builtin_name(uint64_t type, char *out, size_t out_size) {
  for (unsigned i = 0;
       i < LIMIT_PYTHON_NESTING_LEVELS && (runtime_read_word(type + TYPE_FLAGS) & TYPE_IS_HEAP);
       i++)
    type = runtime_read_word(type + TYPE_BASE);
  runtime_read_string(out, out_size, runtime_read_word(type + TYPE_NAME));
}

static bool is_class(uint64_t object) {
  return runtime_read_word(runtime_read_word(object + OBJECT_TYPE) + TYPE_FLAGS) >> 31 & 1;
}

// A function, or whatever a decorator has made of one.
static bool search_callable(struct search *search, uint64_t object, unsigned depth) {
  uint64_t type = runtime_read_word(object + OBJECT_TYPE);
  if (depth > LIMIT_PYTHON_NESTING_LEVELS || is_class(object) ||
      !(runtime_read_word(type + TYPE_CALL) || runtime_read_word(type + TYPE_DESCRIPTOR_GET)))
    return false;
  uint64_t key = hash_bytes_from(hash_u64(object), search->path, strlen(search->path));
  uint64_t *seen = &search->seen[key % ARRAY_SIZE(search->seen)];
  if (*seen == key)
    return false;
  *seen = key;

  char kind[16];
  read_builtin_name(type, kind, sizeof kind);
  if (strcmp(kind, "function") == 0) {
    if (search_function(search, object, depth))
      return true;
    uint64_t cells = runtime_read_word(object + search->function->closure);
    for (uint64_t i = runtime_read_word(cells + TUPLE_SIZE); i-- && take_object(search);)
      if (search_callable(search, runtime_read_word(tuple_item(cells, i) + WRAPPED), depth + 1))
        return true;
  }
  size_t wrapped_count = strcmp(kind, "property") == 0 ? 3
                                                       : strcmp(kind, "staticmethod") == 0 ||
                                                             strcmp(kind, "classmethod") == 0;
  for (size_t i = 0; i < wrapped_count && take_object(search); i++)
    if (search_callable(search, runtime_read_word(object + WRAPPED + 8 * i), depth + 1))
      return true;
  int64_t dict_offset = (int64_t)runtime_read_word(type + TYPE_DICT_OFFSET);
  struct dict dict =
      dict_at(dict_offset > 0 ? runtime_read_word(object + (uint64_t)dict_offset) : 0);
  for (uint64_t i = dict.count; i-- && take_object(search);)
    if (search_callable(search, dict_value(&dict, i), depth + 1))
      return true;
  return false;
}

static bool search_namespace(struct search *search, uint64_t address, unsigned depth);

// Only under its own name: a class is also an attribute of many that merely use it.
static bool search_class(struct search *search, uint64_t class, uint64_t key, unsigned depth) {
  size_t size = strlen(search->path);
  char *name = search->path + size;
  if (depth <= LIMIT_PYTHON_NESTING_LEVELS && size + 2 < RUNTIME_NAME_BYTES &&
      (runtime_read_word(class + TYPE_FLAGS) & TYPE_IS_HEAP) &&
      runtime_read_string(name, RUNTIME_NAME_BYTES - size - 1,
                          runtime_read_word(class + TYPE_NAME)) &&
      string_is(search, key, name)) {
    memcpy(strchr(name, 0), ".", 2);
    if (search_namespace(search, runtime_read_word(class + TYPE_DICT), depth))
      return true;
  }
  *name = 0;
  return false;
}

// From the end, as a module starts with what it imports.
static bool search_namespace(struct search *search, uint64_t address, unsigned depth) {
  struct dict dict = dict_at(address);
  for (uint64_t i = dict.count; i-- && take_object(search);) {
    bool is_likely = search->scope == SCOPE_ALL || dict_hash(&dict, i) == search->name_hash;
    if (!is_likely && (depth || search->scope == SCOPE_MODULE))
      continue;
    uint64_t value = dict_value(&dict, i);
    if (is_class(value) ? search_class(search, value, dict_key(&dict, i), depth + 1)
                        : is_likely && search_callable(search, value, depth + 1))
      return true;
  }
  return false;
}

// A cookie tells functions apart by file, line and plain name. In generated code, methods of
// different classes share all three, and often an address too.
static bool is_module_source(struct search *search, const char *file) {
  struct dict dict = dict_at(search->globals);
  for (uint64_t i = 0; i < dict.count && take_object(search); i++)
    if (string_is(search, dict_key(&dict, i), "__file__"))
      return string_is(search, dict_value(&dict, i), file);
  return false;
}

bool python_find_qualname(const uint16_t *at, uint64_t code, uint64_t globals, const char *name,
                          const char *file, char out[RUNTIME_NAME_BYTES]) {
  uint64_t flags = runtime_read_uint(code + PY_CODE_39_FLAGS, 4);
  struct search search = {at,
                          at[PY_MINOR] == 10 ? &function_3_10 : &function_3_8,
                          code,
                          globals,
                          name,
                          (uint32_t)runtime_read_uint(code + at[PY_CODE_FIRST_LINE], 4),
                          LIMIT_PYTHON_SEARCHED_OBJECTS,
                          flags & CODE_IS_NESTED,
                          out};
  out[0] = 0;
  if (!(flags & CODE_IS_FUNCTION) || !is_module_source(&search, file))
    return false;
  // A string's hash follows its length.
  search.name_hash =
      runtime_read_word(runtime_read_word(code + at[PY_CODE_NAME]) + at[PY_STRING_LENGTH] + 8);
  for (search.scope = search.is_nested ? SCOPE_ALL : SCOPE_MODULE; search.scope <= SCOPE_ALL;
       search.scope++)
    if (search_namespace(&search, globals, 0))
      return true;
  return false;
}
