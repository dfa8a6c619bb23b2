#include "symbols/demangle.h"
#include "base/text.h"
#include <ctype.h>
#include <libiberty/demangle.h>
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <time.h>

// Limit: CPU time to demangle a symbol. Past it: it is shown mangled.
#define LIMIT_DEMANGLE_CPU_NS 100000000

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
    // Rust's legacy symbols, which end in a hash, are valid C++ too. The C++ demangler's own limit
    // refuses real symbols of over 1,024 bytes; ours bounds its stack well enough.
    bool may_be_rust = mangled[1] == 'R' || strstr(mangled, "17h");
    if ((may_be_rust && try_demangler(out, rust_demangle_callback, 0, mangled)) ||
        try_demangler(out, cplus_demangle_v3_callback, DMGL_NO_RECURSE_LIMIT, mangled))
      return;
  }
  buffer_append(out, symbol, length);
}
