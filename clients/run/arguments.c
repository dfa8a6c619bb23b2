#include "run/arguments.h"

#include "base/text.h"
#include "proto/request_limits.h"
#include <errno.h>

static int ids_parse(const char *text, const char *what, uint32_t *ids, pb_size_t *count,
                     struct error *error) {
  AUTO_FREE char *copy = strdup(text);
  pb_size_t before = *count;
  // pgrep and pidof separate with line breaks and spaces.
  for (char *rest = copy, *word; (word = strsep(&rest, ", \t\r\n"));) {
    uint64_t id;
    if (!word[0])
      continue;
    if (text_to_u64(word, INT32_MAX, &id) < 0 || !id)
      return ERROR(error, -EINVAL, "'%s' is not a %s id; to choose by name, use --name", word,
                   what);
    if (*count == LIMIT_TARGET_IDS)
      return ERROR(error, -EINVAL, "at most %u ids can be given; use --cgroup or -a",
                   LIMIT_TARGET_IDS);
    ids[(*count)++] = (uint32_t)id;
  }
  return *count > before ? 0 : ERROR(error, -EINVAL, "the list of %s ids is empty", what);
}

static int text_parse(const char *text, const char *option, char *out, size_t out_size,
                      struct error *error) {
  if (!text[0] || strlen(text) >= out_size || out[0])
    return ERROR(error, -EINVAL, "%s takes one value, of 1 to %zu bytes", option, out_size - 1);
  text_copy(out, out_size, text);
  return 0;
}

int target_option_parse(int option, const char *value, sonde_Target *target, struct error *error) {
  switch (option) {
  case 'p':
    return ids_parse(value, "process", target->pids, &target->pids_count, error);
  case 't':
    return ids_parse(value, "thread", target->tids, &target->tids_count, error);
  case OPTION_NAME:
    return text_parse(value, "--name", target->name, sizeof target->name, error);
  case 'G':
    return text_parse(value, "--cgroup", target->cgroup, sizeof target->cgroup, error);
  case OPTION_UNIT:
    return text_parse(value, "--unit", target->unit, sizeof target->unit, error);
  case 'C':
    return text_parse(value, "-C", target->cpus, sizeof target->cpus, error);
  case 'a':
    target->all_processes = true;
    return 0;
  case 'i':
    target->no_inherit = true;
    return 0;
  default:
    return OPTION_NOT_TAKEN;
  }
}

int sort_order_parse(const char *text, bool *is_by_total, struct error *error) {
  *is_by_total = strcasecmp(text, "total") == 0;
  return *is_by_total || strcasecmp(text, "self") == 0
             ? 0
             : ERROR(error, -EINVAL, "--sort takes self or total, not '%s'", text);
}

int period_parse(const char *text, uint64_t *period, struct error *error) {
  if (text_to_u64(text, INT64_MAX, period) < 0 || !*period)
    return ERROR(error, -EINVAL, "'%s' is not a period; give a whole number of events above 0",
                 text);
  return 0;
}

static int target_forms(const sonde_Target *target) {
  return !!target->pids_count + !!target->tids_count + !!target->name[0] + !!target->cgroup[0] +
         !!target->unit[0] + target->all_processes;
}

bool target_is_set(const sonde_Target *target) {
  return target_forms(target) != 0;
}

int target_check(const sonde_Target *target, char *const *command, struct error *error) {
  if (target_forms(target) > 1)
    return ERROR(error, -EINVAL, "give only one of -p, -t, --name, --cgroup, --unit and -a");
  if (!target_is_set(target) && !command[0])
    return ERROR(
        error, -EINVAL,
        "name a target: -p PID, -t TID, --name COMM, --cgroup PATH, --unit NAME, -a or -- COMMAND");
  return 0;
}

void target_describe(const sonde_Target *target, char *const *command, struct buffer *out) {
  for (size_t i = 0; i < target->pids_count; i++)
    buffer_printf(out, "%s%u", i ? "," : "pid ", target->pids[i]);
  for (size_t i = 0; i < target->tids_count; i++)
    buffer_printf(out, "%s%u", i ? "," : "thread ", target->tids[i]);
  buffer_append_text(out, target->name);
  if (target->cgroup[0])
    buffer_printf(out, "cgroup %s", target->cgroup);
  if (target->unit[0])
    buffer_printf(out, "unit %s", target->unit);
  if (target->all_processes)
    buffer_append_text(out, "all processes");
  for (size_t i = 0; !target_is_set(target) && command[i]; i++)
    buffer_printf(out, "%s%s", i ? " " : "", command[i]);
  if (out->size > 120) {
    out->size = 117;
    buffer_append_text(out, "...");
  }
}

int symbol_option_parse(int option, const char *value, struct symbol_options *symbols,
                        struct error *error) {
  // Like the arguments, these last as long as the program.
  static const char **folders;
  static size_t count;
  if (option == OPTION_NO_INLINE) {
    symbols->source_lines = false;
    return 0;
  }
  if (option != OPTION_DEBUG_DIR)
    return OPTION_NOT_TAKEN;
  if (access(value, X_OK) < 0)
    return ERROR(error, -EINVAL, "--debug-dir %s: %m", value);
  const char **more = reallocarray(folders, count + 2, sizeof *folders);
  if (!more)
    return ERROR(error, -ENOMEM, "out of memory");
  symbols->debug_dirs = folders = more;
  folders[count++] = value;
  folders[count] = NULL;
  return 0;
}
