#include "daemon/settings.h"

#include "base/array.h"
#include "base/buffer.h"
#include "base/quantity.h"
#include "base/text.h"
#include "budget/memory_budget.h"
#include "proto/rights.h"
#include "session/registry.h"
#include <errno.h>
#include <grp.h>
#include <stdio.h>
#include <string.h>

static const char *const backend_names[BACKEND_COUNT] = {
    [BACKEND_LAUNCHER] = "launcher",
    [BACKEND_SAMPLER] = "sampler",
    [BACKEND_INTERRUPTER] = "interrupter",
    [BACKEND_PERFTOOL] = "perftool",
    [BACKEND_TRACE] = "trace",
    [BACKEND_GATOR] = "gator",
    [BACKEND_DEBUG] = "debug",
    [BACKEND_JIT] = "jit",
    [BACKEND_RECORDER] = "recorder",
    [BACKEND_PROBE] = "probe",
};

// BACKEND_COUNT if there is none.
static unsigned backend_find(const char *name) {
  unsigned id = 0;
  while (id < BACKEND_COUNT && strcasecmp(name, backend_names[id]) != 0)
    id++;
  return id;
}

bool options_backend_enabled(const struct agent_options *options, const char *name) {
  return !(options->disabled_backends & 1U << backend_find(name));
}

void options_free(struct agent_options *options) {
  for (size_t i = 0; i < options->text_count; i++)
    free(options->texts[i]);
  free(options->texts);
  free(options->recorders);
  *options = (struct agent_options){0};
}

// Leaves in `*kept` the scheme and the path, which starts at the folder of `file` if there is one.
static int text_keep(struct agent_options *options, const char *scheme, const char *file,
                     const char *path, const char **kept, struct error *error) {
  const char *slash = file && path[0] != '/' ? strrchr(file, '/') : NULL;
  char *text;
  if (ARRAY_RESERVE(options->texts, options->text_capacity, options->text_count + 1) < 0 ||
      asprintf(&text, "%s%.*s%s", scheme, slash ? (int)(slash + 1 - file) : 0, slash ? file : "",
               path) < 0)
    return ERROR(error, -ENOMEM, "out of memory");
  *kept = options->texts[options->text_count++] = text;
  return 0;
}

static int path_keep(struct agent_options *options, const struct setting_value *value,
                     const char **kept, struct error *error) {
  if (!value->text[0])
    return ERROR(error, -EINVAL, "the path is empty");
  return text_keep(options, "", value->file, value->text, kept, error);
}

int setting_switch_parse(const char *text, bool *is_on, struct error *error) {
  static const char *const words[] = {"no", "yes", "false", "true", "off", "on", "0", "1"};
  for (size_t i = 0; i < ARRAY_SIZE(words); i++)
    if (strcasecmp(text, words[i]) == 0) {
      *is_on = i % 2;
      return 0;
    }
  return ERROR(error, -EINVAL, "'%s' is neither yes nor no", text);
}

static int size_parse(const char *text, unsigned least, uint64_t *bytes, struct error *error) {
  uint64_t parsed;
  int result = bytes_parse(text, &parsed, error);
  if (result < 0)
    return result;
  if (parsed < least)
    return ERROR(error, -ERANGE, "'%s' is too little; give at least %uM", text, least / MIB);
  *bytes = parsed;
  return 0;
}

int setting_memory_budget_parse(const char *text, uint64_t *bytes, struct error *error) {
  return size_parse(text, LIMIT_MEMORY_BUDGET_MIN_BYTES, bytes, error);
}

static int add_address(struct agent_options *options, const struct setting_value *value,
                       struct error *error) {
  if (options->address_count == LIMIT_LISTENERS)
    return ERROR(error, -E2BIG, "at most %u addresses can be listened on", LIMIT_LISTENERS);
  struct address address;
  int result = address_parse(value->text, &address, error);
  if (result < 0)
    return result;
  if (address.kind != ADDRESS_UNIX && address.kind != ADDRESS_TCP)
    return ERROR(error, -EINVAL, "the agent listens on unix:PATH or tcp:HOST:PORT, not on '%s'",
                 value->text);
  bool is_unix = address.kind == ADDRESS_UNIX;
  const char *text;
  if ((result = text_keep(options, is_unix ? "unix:" : "tcp:", is_unix ? value->file : NULL,
                          address.rest, &text, error)) < 0 ||
      (result = address_parse(text, &address, error)) < 0)
    return result;
  bool picks_port = !is_unix && !address.port[strspn(address.port, "0")];
  for (size_t i = 0; !picks_port && i < options->address_count; i++)
    if (strcmp(options->addresses[i].text, text) == 0)
      return ERROR(error, -EEXIST, "%s is given twice", text);
  options->lines.addresses[options->address_count] = value->line;
  options->addresses[options->address_count++] = address;
  return 0;
}

static int add_module(struct agent_options *options, const struct setting_value *value,
                      struct error *error) {
  if (options->module_count == ARRAY_SIZE(options->modules))
    return ERROR(error, -E2BIG, "an agent can have at most %u backends", LIMIT_SERVICES);
  const char *path;
  int result = path_keep(options, value, &path, error);
  if (result < 0)
    return result;
  for (size_t i = 0; value->file && i < options->module_count; i++)
    if (strcmp(options->modules[i], path) == 0)
      return ERROR(error, -EEXIST, "%s is given twice", path);
  options->lines.modules[options->module_count] = value->line;
  options->modules[options->module_count++] = path;
  return 0;
}

static int set_token_file(struct agent_options *options, const struct setting_value *value,
                          struct error *error) {
  options->lines.token_file = value->line;
  return path_keep(options, value, &options->token_file, error);
}

static int set_rights(struct agent_options *options, const struct setting_value *value,
                      struct error *error) {
  return rights_parse(value->text, &options->rights, error);
}

static int set_group(struct agent_options *options, const struct setting_value *value,
                     struct error *error) {
  uint64_t id;
  if (text_to_u64(value->text, UINT32_MAX - 1, &id) < 0) {
    const struct group *group = getgrnam(value->text);
    if (!group)
      return ERROR(error, -ENOENT, "there is no group '%s'; its number also works", value->text);
    id = group->gr_gid;
  }
  options->has_group = true;
  options->group = (gid_t)id;
  return 0;
}

static int set_plaintext(struct agent_options *options, const struct setting_value *value,
                         struct error *error) {
  return setting_switch_parse(value->text, &options->allow_plaintext, error);
}

static int set_verbose(struct agent_options *options, const struct setting_value *value,
                       struct error *error) {
  return setting_switch_parse(value->text, &options->verbose, error);
}

static int backend_unknown(const char *name, struct error *error) {
  AUTO_BUFFER struct buffer all = {0};
  for (size_t id = 0; id < BACKEND_COUNT; id++)
    buffer_printf(&all, "%s%s", id ? ", " : "", backend_names[id]);
  return ERROR(error, -EINVAL, "'%.100s' is not a backend; choose from %s", name,
               buffer_text(&all));
}

static int set_backends(struct agent_options *options, const struct setting_value *value,
                        struct error *error) {
  AUTO_FREE char *copy = strdup(value->text);
  if (!copy)
    return ERROR(error, -ENOMEM, "out of memory");
  const uint32_t all = (1U << BACKEND_COUNT) - 1;
  uint32_t enabled = 0;
  for (char *rest = copy, *word; (word = strsep(&rest, ", \t"));) {
    unsigned id = backend_find(word);
    if (id < BACKEND_COUNT)
      enabled |= 1U << id;
    else if (strcasecmp(word, "all") == 0)
      enabled = all;
    else if (word[0])
      return backend_unknown(word, error);
  }
  if (!enabled)
    return backend_unknown(value->text, error);
  options->disabled_backends = all & ~enabled;
  return 0;
}

static int set_cpu_budget(struct agent_options *options, const struct setting_value *value,
                          struct error *error) {
  return cpu_share_parse(value->text, &options->cpu_budget_ppm, error);
}

static int set_memory_budget(struct agent_options *options, const struct setting_value *value,
                             struct error *error) {
  return setting_memory_budget_parse(value->text, &options->memory_budget_bytes, error);
}

static int set_state_folder(struct agent_options *options, const struct setting_value *value,
                            struct error *error) {
  options->lines.state_folder = value->line;
  return path_keep(options, value, &options->state_folder, error);
}

static int set_state_size(struct agent_options *options, const struct setting_value *value,
                          struct error *error) {
  options->lines.state_bytes = value->line;
  return size_parse(value->text, LIMIT_STATE_MIN_BYTES, &options->state_bytes, error);
}

const struct setting settings[SETTING_COUNT] = {
    [SETTING_LISTEN] = {"listen", add_address, .is_list = true},
    [SETTING_VERBOSE] = {"verbose", set_verbose, .is_switch = true},
    {"token-file", set_token_file},
    {"allow", set_rights},
    {"group", set_group},
    {"allow-plaintext", set_plaintext, .is_switch = true},
    {"backends", set_backends},
    {"module", add_module, .is_list = true},
    {"cpu-budget", set_cpu_budget},
    {"memory-budget", set_memory_budget},
    {"state-dir", set_state_folder},
    {"state-size", set_state_size},
};
