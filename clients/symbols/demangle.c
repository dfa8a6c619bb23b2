#include "symbols/demangle.h"
#include "base/text.h"
#include "symbols/limits.h"
#include <ctype.h>
#include <libiberty/demangle.h>
#include <setjmp.h>
#include <string.h>

typedef int demangler(const char *symbol, int options, demangle_callbackref write, void *context);

struct output {
  struct buffer *buffer;
  size_t room;
  jmp_buf full;
};

// Back references let a short symbol expand exponentially, and the demanglers cannot be told to
// stop. Their callback forms keep their state on the stack, so it is safe to jump out.
static void write_piece(const char *piece, size_t size, void *context) {
  struct output *output = context;
  buffer_append(output->buffer, piece, MIN(size, output->room));
  if (size > output->room)
    longjmp(output->full, 1);
  output->room -= size;
}

static bool try_demangler(struct buffer *out, demangler *demangle, int options,
                          const char *symbol) {
  size_t start = out->size;
  struct output output = {.buffer = out, .room = LIMIT_DEMANGLED_NAME_BYTES};
  if (setjmp(output.full)) {
    buffer_append_text(out, "...");
    return true;
  }
  if (demangle(symbol, options, write_piece, &output) && out->size > start)
    return true;
  out->size = start;
  return false;
}

// Where the last of the numbers that end name[0..length) starts, as in "f.part.0"; or `length`.
static size_t cut_number(const char *name, size_t length) {
  size_t at = length;
  while (at > 0 && isdigit((unsigned char)name[at - 1]))
    at--;
  return at > 1 && at < length && name[at - 1] == '.' ? at - 1 : length;
}

static size_t cut_clone_suffix(const char *name, size_t length, bool is_go) {
  static const struct {
    const char *text;
    bool needs_number;
  } suffixes[] = {
      {".cold", false},  {".localalias", false}, {".isra", true},     {".part", true},
      {".llvm", true},   {".constprop", true},   {".lto_priv", true}, {".__uniq", true},
      {".__part", true}, {".specialized", true}, {".clone", true},
  };
  if (is_go)
    return length > 5 && memcmp(name + length - 5, ".abi0", 5) == 0 ? length - 5 : length;
  size_t end = cut_number(name, length);
  for (size_t i = 0; i < ARRAY_SIZE(suffixes); i++) {
    size_t size = strlen(suffixes[i].text);
    if (end > size && memcmp(name + end - size, suffixes[i].text, size) == 0 &&
        (end < length || !suffixes[i].needs_number))
      return end - size;
  }
  return length;
}

void demangle_symbol(struct buffer *out, const char *symbol, bool is_go) {
  size_t length = strnlen(symbol, LIMIT_MANGLED_NAME_BYTES);
  bool is_whole = !symbol[length];
  const char *version = memchr(symbol, '@', length);
  if (version)
    length = (size_t)(version - symbol);
  for (size_t cut; (cut = cut_clone_suffix(symbol, length, is_go)) < length;)
    length = cut;

  if (is_whole && (text_starts_with(symbol, "_Z") || text_starts_with(symbol, "_R"))) {
    char mangled[LIMIT_MANGLED_NAME_BYTES + 1];
    memcpy(mangled, symbol, length);
    mangled[length] = 0;
    // Rust's legacy symbols are valid C++ too. The C++ demangler's own limit refuses real symbols
    // of over 1,024 bytes; ours bounds its stack well enough.
    if (try_demangler(out, rust_demangle_callback, 0, mangled) ||
        try_demangler(out, cplus_demangle_v3_callback, DMGL_NO_RECURSE_LIMIT, mangled))
      return;
  }
  buffer_append(out, symbol, length);
}
