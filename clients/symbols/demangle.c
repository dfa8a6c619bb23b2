#include "symbols/demangle.h"
#include "base/text.h"
#include <ctype.h>
#include LIBIBERTY_HEADER
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <time.h>

// Limit: CPU time to demangle a symbol. Past it: it is shown mangled.
#define LIMIT_DEMANGLE_CPU_NS 100000000

// Limit: the length that a D symbol's back references could give its name. Past it: it is shown
// mangled.
#define LIMIT_DEMANGLE_D_BYTES (64 * MIB)

typedef int demangler(const char *symbol, int options, demangle_callbackref write, void *context);

// The demanglers cannot be told to stop, and a short symbol can keep them busy for ever. Their
// callback forms keep their state on the stack, so the way out is to jump.
enum attempt_end {
  ATTEMPT_TOO_LONG = 1,
  ATTEMPT_TOO_SLOW,
};

struct attempt {
  demangler *demangle;
  int options;
  const char *symbol;
  char text[LIMIT_DEMANGLED_NAME_BYTES];
  size_t size;
};

static _Thread_local sigjmp_buf way_out;

static void write_piece(const char *piece, size_t size, void *context) {
  struct attempt *attempt = context;
  size_t kept = MIN(size, sizeof attempt->text - attempt->size);
  // An empty Rust identifier comes as a null pointer.
  if (kept)
    memcpy(attempt->text + attempt->size, piece, kept);
  attempt->size += kept;
  if (kept < size)
    siglongjmp(way_out, ATTEMPT_TOO_LONG);
}

static void give_up(UNUSED int signal) {
  siglongjmp(way_out, ATTEMPT_TOO_SLOW);
}

// Only C++'s parameter packs and Rust's binders can loop without writing. The watch costs system
// calls, so other symbols go without.
static bool may_spin(const char *symbol) {
  if (symbol[1] == 'R')
    return strstr(symbol, "FG") || strstr(symbol, "DG");
  return strstr(symbol, "Dp") || strstr(symbol, "sp") || strstr(symbol, "sZ") ||
         strstr(symbol, "sP");
}

// Returns the text that ends the name, or NULL on failure. `watch` may be NULL.
static const char *run_attempt(struct attempt *attempt, timer_t *watch) {
  int end = sigsetjmp(way_out, 0);
  if (end == ATTEMPT_TOO_SLOW)
    return NULL;
  if (!end && watch)
    timer_settime(*watch, 0, &(struct itimerspec){.it_value.tv_nsec = LIMIT_DEMANGLE_CPU_NS}, NULL);
  bool is_done = end || attempt->demangle(attempt->symbol, attempt->options, write_piece, attempt);
  if (watch) // while `way_out` is still valid
    timer_settime(*watch, 0, &(struct itimerspec){0}, NULL);
  if (!is_done || !attempt->size)
    return NULL;
  return end ? "..." : "";
}

static const char *run_watched_attempt(struct attempt *attempt) {
  struct sigevent event = {
      .sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGVTALRM, ._sigev_un._tid = gettid()};
  timer_t watch;
  if (timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &watch) < 0)
    return NULL;
  struct sigaction before;
  sigaction(SIGVTALRM, &(struct sigaction){.sa_handler = give_up, .sa_flags = SA_NODEFER}, &before);
  const char *ending = run_attempt(attempt, &watch);
  timer_delete(watch);
  sigaction(SIGVTALRM, &before, NULL);
  return ending;
}

static bool try_demangler(struct buffer *out, demangler *demangle, int options,
                          const char *symbol) {
  struct attempt attempt = {demangle, options, symbol};
  const char *ending =
      may_spin(symbol) ? run_watched_attempt(&attempt) : run_attempt(&attempt, NULL);
  if (ending) {
    buffer_append(out, attempt.text, attempt.size);
    buffer_append_text(out, ending);
  }
  return ending != NULL;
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

static bool demangle_cxx_or_rust(struct buffer *out, const char *mangled, bool is_full) {
  // Rust's legacy symbols, which end in a hash, are valid C++ too. The C++ demangler's own limit
  // refuses real symbols of over 1,024 bytes; ours bounds its stack well enough.
  if ((mangled[1] == 'R' || strstr(mangled, "17h")) &&
      try_demangler(out, rust_demangle_callback, 0, mangled)) {
    // Only the hash tells a function's closures apart.
    if (is_full && mangled[1] == 'Z' && text_ends_with(buffer_text(out), "{{closure}}"))
      buffer_printf(out, "#%.6s", mangled + strlen(mangled) - strlen("0123456789abcdefE"));
    return true;
  }
  return try_demangler(
      out, cplus_demangle_v3_callback,
      DMGL_NO_RECURSE_LIMIT | (is_full ? DMGL_PARAMS | DMGL_ANSI | DMGL_RET_DROP : 0), mangled);
}

static bool append_cut(struct buffer *out, const char *name, size_t length) {
  buffer_append(out, name, MIN(length, LIMIT_DEMANGLED_NAME_BYTES));
  buffer_append_text(out, length > LIMIT_DEMANGLED_NAME_BYTES ? "..." : "");
  return true;
}

// Where the parameters that end `name` start, or NULL. Qualifiers, such as const, may follow them.
static const char *find_parameters(const char *name) {
  const char *at = strrchr(name, ')');
  if (!at || at[1 + strspn(at + 1, " &abcdefghijklmnopqrstuvwxyz")])
    return NULL;
  for (size_t depth = 1; depth && at > name;) {
    at--;
    depth += (*at == ')') - (size_t)(*at == '(');
  }
  return at > name ? at : NULL;
}

// Where the number that OCaml gives a function starts, as in map_123, or NULL.
static const char *find_stamp(const char *name) {
  const char *stamp = strrchr(name, '_');
  return stamp && stamp > name && stamp[-1] != '_' && stamp[1] &&
                 !stamp[1 + strspn(stamp + 1, "0123456789")]
             ? stamp
             : NULL;
}

// This demangler allocates, so it cannot be interrupted. Three back references can triple a name.
static bool demangle_d(struct buffer *out, const char *mangled, bool is_full) {
  size_t bound = strlen(mangled), references = 0;
  for (const char *at = mangled; bound <= LIMIT_DEMANGLE_D_BYTES && (at = strchr(at + 1, 'Q'));)
    bound *= ++references % 3 ? 1 : 3;
  AUTO_FREE char *name =
      bound <= LIMIT_DEMANGLE_D_BYTES ? dlang_demangle(mangled, DMGL_DLANG) : NULL;
  if (!name)
    return false;
  const char *end = is_full ? NULL : find_parameters(name);
  return append_cut(out, name, end ? (size_t)(end - name) : strlen(name));
}

// camlStdlib__List__map_123; from OCaml 5.1, with a dot or a dollar before the last part. The
// number tells apart functions of one name. Signs are written as $2b.
static bool demangle_ocaml(struct buffer *out, const char *mangled, bool is_full) {
  const char *at = mangled + strlen("caml");
  const char *end = (is_full ? NULL : find_stamp(at)) ?: at + strlen(at);
  for (; at < end; at++) {
    at += text_starts_with(at, "$$") && at + 1 < end;
    bool is_sign = *at == '$' && at[1] >= '2' && at[1] <= '7' && isxdigit((unsigned char)at[2]);
    bool is_pair = text_starts_with(at, "__");
    buffer_append_byte(out, is_sign ? (uint8_t)strtol((char[]){at[1], at[2], 0}, NULL, 16)
                            : is_pair || *at == '$' ? '.'
                                                    : (uint8_t)*at);
    at += is_sign ? 2 : is_pair;
  }
  return true;
}

// shop__fill__2, where the number tells overloads apart.
static bool demangle_ada(struct buffer *out, const char *mangled, bool is_full) {
  // On a stream attribute that does not end the name, libiberty's demangler can write past the room
  // that it reserves.
  for (const char *at = mangled; (at = strchr(at, 'S')); at++)
    if (at[1] && strchr("RWIO", at[1]) && at[2])
      return false;
  AUTO_FREE char *name = ada_demangle(mangled, DMGL_GNAT);
  if (!name || name[0] == '<')
    return false;
  const char *number = strrchr(mangled, '_');
  append_cut(out, name, strlen(name));
  if (is_full && number && isdigit((unsigned char)number[1]) && number > mangled &&
      number[-1] == '_')
    buffer_printf(out, "#%.8s", number + 1);
  return true;
}

static const char *append_java_type(struct buffer *out, const char *at) {
  static const char letters[] = "BCDFIJSZ";
  static const char *const types[] = {"byte", "char", "double", "float",
                                      "int",  "long", "short",  "boolean"};
  size_t dimensions = strspn(at, "[");
  at += dimensions;
  if (*at == 'L')
    for (at++; *at && *at != ';'; at++)
      buffer_append_byte(out, *at == '/' ? '.' : (uint8_t)*at);
  else if (*at && strchr(letters, *at))
    buffer_append_text(out, types[strchr(letters, *at) - letters]);
  while (dimensions--)
    buffer_append_text(out, "[]");
  return at + (*at != 0);
}

// As JVMTI agents write a method: Ljava/lang/String;charAt(I)C, perhaps with :: before its name.
static bool is_java(const char *name) {
  return name[0] == 'L' && name[strcspn(name, "; :(")] == ';';
}

static bool demangle_java(struct buffer *out, const char *mangled, bool is_full) {
  const char *at = append_java_type(out, mangled);
  at += strspn(at, ":.");
  size_t length = strcspn(at, "(");
  buffer_printf(out, ".%.*s", (int)length, at);
  if (!is_full || !at[length])
    return true;
  buffer_append_text(out, "(");
  for (at += length + 1; *at && *at != ')';) {
    at = append_java_type(out, at);
    buffer_append_text(out, *at == ')' ? "" : ", ");
  }
  buffer_append_text(out, ")");
  return true;
}

static bool demangle(struct buffer *out, const char *mangled, unsigned options) {
  bool is_full = options & DEMANGLE_FULL;
  if (text_starts_with(mangled, "_Z") || text_starts_with(mangled, "_R"))
    return demangle_cxx_or_rust(out, mangled, is_full);
  if (text_starts_with(mangled, "_D"))
    return demangle_d(out, mangled, is_full);
  if (text_starts_with(mangled, "caml") && isupper((unsigned char)mangled[4]) &&
      strpbrk(mangled, "_.$"))
    return demangle_ocaml(out, mangled, is_full);
  if (is_java(mangled))
    return demangle_java(out, mangled, is_full);
  return options & DEMANGLE_ADA && demangle_ada(out, mangled, is_full);
}

bool demangle_symbol(struct buffer *out, const char *symbol, unsigned options) {
  size_t length = strnlen(symbol, LIMIT_MANGLED_NAME_BYTES);
  bool is_whole = !symbol[length];
  const char *version = memchr(symbol, '@', length);
  if (version)
    length = (size_t)(version - symbol);
  for (size_t cut; (cut = cut_clone_suffix(symbol, length, options & DEMANGLE_GO)) < length;)
    length = cut;
  char mangled[LIMIT_MANGLED_NAME_BYTES + 1];
  memcpy(mangled, symbol, length);
  mangled[length] = 0;
  if (is_whole && demangle(out, mangled, options))
    return true;
  buffer_append(out, symbol, length);
  return false;
}

bool demangle_jit_name(struct buffer *out, const char *name) {
  return (name[0] == '_' || is_java(name)) && demangle(out, name, 0);
}

size_t demangle_short_length(const char *name, const char *symbol) {
  const char *end = find_parameters(name), *number = strrchr(name, '#');
  // Those of the call operator's own name, or a note, as in "run (shop.py:3)".
  if (end && (end[-1] == ' ' || (end - name >= 8 && memcmp(end - 8, "operator", 8) == 0)))
    end = NULL;
  // Ruby's methods are written Cart#add.
  if (number && number[1] && !number[1 + strspn(number + 1, "0123456789abcdef")] &&
      (isdigit((unsigned char)number[1]) || (number > name && number[-1] == '}')))
    end = number;
  if (text_starts_with(symbol, "caml") && !text_starts_with(name, "caml") && find_stamp(name) &&
      text_ends_with(symbol, find_stamp(name)))
    end = find_stamp(name);
  return end ? (size_t)(end - name) : strlen(name);
}
