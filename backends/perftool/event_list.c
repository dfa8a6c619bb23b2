#include "backends/perftool/event_list.h"

#include "base/text.h"
#include <errno.h>
#include <fnmatch.h>
#include <string.h>

#define DIGITS "0123456789"
#define WORD_START "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_*" DIGITS
// Not 'b', which counts with a BPF program, nor 'R', which starts another perf.
#define MODIFIERS "ukhpPGHSDIWe"

struct parser {
  const char *at;
  bool (*pmu_exists)(const char *name);
  int flags;
  const char *refusal; // NULL for plain bad syntax
  char word[128];
};

static bool refuse(struct parser *parser, const char *why) {
  parser->refusal = why;
  return false;
}

static bool take(struct parser *parser, char wanted) {
  if (*parser->at != wanted)
    return false;
  parser->at++;
  return true;
}

static bool is_one_of(const char *word, const char *const *words) {
  while (*words && strcasecmp(word, *words) != 0)
    words++;
  return *words != NULL;
}

// perf before 6.6 loads or compiles whatever has one of these extensions.
static bool looks_like_a_file(const char *word) {
  for (const char *dot = word; (dot = strchr(dot, '.')); dot++) {
    char extension[8] = "";
    memcpy(extension, dot + 1, MIN(strcspn(dot + 1, "."), sizeof extension - 1));
    if (is_one_of(extension, (const char *const[]){"", "c", "o", "obj", "bpf", NULL}))
      return true;
  }
  return false;
}

static bool take_word(struct parser *parser) {
  size_t length = strspn(parser->at, WORD_START ".-");
  if (!strspn(parser->at, WORD_START) || length >= sizeof parser->word)
    return false;
  text_copy(parser->word, length + 1, parser->at);
  parser->at += length;
  return !looks_like_a_file(parser->word) || refuse(parser, "an event cannot name a file");
}

static bool take_modifiers(struct parser *parser) {
  size_t length = strspn(parser->at, MODIFIERS);
  if (!length || length != strcspn(parser->at, ",}"))
    return false;
  parser->at += length;
  return true;
}

static bool take_term(struct parser *parser) {
  if (!take_word(parser))
    return false;
  if (is_one_of(parser->word, (const char *const[]){"call-graph", "stack-size", NULL}))
    return refuse(parser, "call graphs are chosen with --call-graph");
  if (!take(parser, '='))
    return true;
  bool is_hex = text_starts_with(parser->at, "0x");
  parser->at += is_hex ? 2 : 0;
  size_t length = strspn(parser->at, is_hex ? DIGITS "abcdefABCDEF" : DIGITS);
  parser->at += length;
  return length || refuse(parser, "a term's value must be a number");
}

static bool take_pmu_terms(struct parser *parser) {
  static const char *const probes[] = {"uprobe", "kprobe", "breakpoint", "tracepoint", NULL};
  if (is_one_of(parser->word, probes))
    return refuse(parser, "probes and breakpoints are not offered; a tracepoint is SYSTEM:NAME");
  // perf would take any other name as a pattern, which might match one of those.
  if (!parser->pmu_exists(parser->word))
    return refuse(parser, "the agent's machine has no such PMU in /sys/bus/event_source/devices");
  if (!take(parser, '/')) {
    do {
      if (!take_term(parser))
        return false;
    } while (take(parser, ','));
    if (!take(parser, '/'))
      return false;
  }
  take_modifiers(parser);
  return true;
}

// Recent kernels copy what an argument of these points to, and it is no name. perf cannot turn that
// off.
static bool matches_a_copying_call(const char *pattern) {
  static const char *const events[] = {
      "sys_enter_write",      "sys_enter_pwrite64",   "sys_enter_mq_timedsend",
      "sys_enter_shmdt",      "sys_enter_syslog",     "sys_enter_listxattr",
      "sys_enter_llistxattr", "sys_enter_flistxattr", "sys_enter_listxattrat",
  };
  for (size_t i = 0; i < ARRAY_SIZE(events); i++)
    if (fnmatch(pattern, events[i], FNM_CASEFOLD) == 0)
      return true;
  return false;
}

static bool take_tracepoint_name(struct parser *parser) {
  bool is_system_call = fnmatch(parser->word, "syscalls", FNM_CASEFOLD) == 0;
  if (!take_word(parser))
    return false;
  parser->flags |= EVENTS_HAVE_TRACEPOINT;
  if (is_system_call && matches_a_copying_call(parser->word))
    parser->flags |= EVENTS_COPY_MEMORY;
  return true;
}

static bool take_event(struct parser *parser) {
  if (!take_word(parser))
    return false;
  if (take(parser, '/'))
    return take_pmu_terms(parser);
  if (!take(parser, ':'))
    return true;
  if (strcmp(parser->word, "mem") == 0)
    return refuse(parser, "probes and breakpoints are not offered");
  if (take_modifiers(parser))
    return true;
  if (strspn(parser->at, MODIFIERS "bR") >= strcspn(parser->at, ":,}"))
    return refuse(parser, "the modifiers are " MODIFIERS);
  return take_tracepoint_name(parser) && (!take(parser, ':') || take_modifiers(parser));
}

static bool take_item(struct parser *parser) {
  if (!take(parser, '{'))
    return take_event(parser);
  do {
    if (!take_event(parser))
      return false;
  } while (take(parser, ','));
  return take(parser, '}') && (!take(parser, ':') || take_modifiers(parser));
}

int event_list_check(const char *list, bool (*pmu_exists)(const char *name), struct error *error) {
  struct parser parser = {list, pmu_exists};
  bool is_valid;
  do
    is_valid = take_item(&parser);
  while (is_valid && take(&parser, ','));
  if (is_valid && !*parser.at)
    return parser.flags;
  return ERROR(error, -EINVAL, "the events '%.200s' are refused: %s", list,
               parser.refusal ? parser.refusal
                              : "use the forms cycles, cycles:u, SYSTEM:NAME, PMU/term=NUMBER/ and "
                                "{a,b}, separated by commas");
}
