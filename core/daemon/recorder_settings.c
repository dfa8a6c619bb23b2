#include "daemon/recorder_settings.h"

#include "base/quantity.h"
#include "base/text.h"
#include "daemon/settings.h"
#include "process/procfs.h"
#include "proto/request_limits.h"
#include <ctype.h>
#include <errno.h>
#include <string.h>

static int text_set(char *out, size_t out_size, const char *text, struct error *error) {
  if (strlen(text) >= out_size)
    return ERROR(error, -ERANGE, "'%.40s...' is longer than %zu bytes", text, out_size - 1);
  text_copy(out, out_size, text);
  return 0;
}

int recorder_settings_set_id(sonde_RecorderStart *recorder, const char *id, struct error *error) {
  for (const char *at = id; *at; at++)
    if (!isalnum((unsigned char)*at) && (at == id || !strchr("._-", *at)))
      return ERROR(error, -EINVAL,
                   "'%.100s' is not a recorder's id; use letters, digits, '.', '_' and '-', and "
                   "begin with a letter or a digit",
                   id);
  return text_set(recorder->id, sizeof recorder->id, id[0] ? id : "default", error);
}

int recorder_settings_target_count(const sonde_RecorderStart *recorder) {
  const sonde_Target *target = &recorder->target;
  const bool forms[] = {target->pids_count, target->name[0], target->cgroup[0], target->unit[0],
                        target->all_processes};
  int count = 0;
  for (size_t i = 0; i < ARRAY_SIZE(forms); i++)
    count += forms[i];
  return count;
}

static int set_pids(sonde_RecorderStart *recorder, const char *text, struct error *error) {
  sonde_Target *target = &recorder->target;
  while (*(text += strspn(text, ", \t"))) {
    char word[32];
    size_t length = strcspn(text, ", \t");
    text_copy(word, MIN(length + 1, sizeof word), text);
    text += length;
    uint64_t pid;
    if (length >= sizeof word || text_to_u64(word, INT32_MAX, &pid) < 0 || !pid)
      return ERROR(error, -EINVAL, "'%s' is not a process id; to choose by name, use name", word);
    if (target->pids_count == LIMIT_TARGET_IDS)
      return ERROR(error, -E2BIG, "at most %u ids can be given; use cgroup or all",
                   LIMIT_TARGET_IDS);
    target->pids[target->pids_count++] = (uint32_t)pid;
  }
  return target->pids_count ? 0 : ERROR(error, -EINVAL, "the list of process ids is empty");
}

static int set_name(sonde_RecorderStart *recorder, const char *text, struct error *error) {
  return text_set(recorder->target.name, sizeof recorder->target.name, text, error);
}

static int set_cgroup(sonde_RecorderStart *recorder, const char *text, struct error *error) {
  return text_set(recorder->target.cgroup, sizeof recorder->target.cgroup, text, error);
}

static int set_unit(sonde_RecorderStart *recorder, const char *text, struct error *error) {
  return text_set(recorder->target.unit, sizeof recorder->target.unit, text, error);
}

static int set_all(sonde_RecorderStart *recorder, const char *text, struct error *error) {
  return setting_switch_parse(text, &recorder->target.all_processes, error);
}

static int set_cpus(sonde_RecorderStart *recorder, const char *text, struct error *error) {
  struct cpu_list list;
  if (cpu_list_parse(text, &list) < 0)
    return ERROR(error, -EINVAL, "'%.100s' is not a list of CPUs, such as 0,2-3", text);
  return text_set(recorder->target.cpus, sizeof recorder->target.cpus, text, error);
}

static int set_rate(sonde_RecorderStart *recorder, const char *text, struct error *error) {
  return rate_parse(text, &recorder->hz, error);
}

static int set_keep(sonde_RecorderStart *recorder, const char *text, struct error *error) {
  return duration_parse(text, &recorder->keep_ns, error);
}

static int set_cpu_budget(sonde_RecorderStart *recorder, const char *text, struct error *error) {
  return cpu_share_parse(text, &recorder->cpu_budget_ppm, error);
}

static int set_memory_budget(sonde_RecorderStart *recorder, const char *text, struct error *error) {
  return setting_memory_budget_parse(text, &recorder->memory_budget_bytes, error);
}

static int set_mode(sonde_RecorderStart *recorder, const char *text, struct error *error) {
  recorder->wall_clock = strcasecmp(text, "wall") == 0;
  return recorder->wall_clock || strcasecmp(text, "cpu") == 0
             ? 0
             : ERROR(error, -EINVAL, "'%.100s' is not a recorder's mode; use cpu or wall", text);
}

static int set_longer_than(sonde_RecorderStart *recorder, const char *text, struct error *error) {
  return duration_parse(text, &recorder->longer_than_ns, error);
}

const struct recorder_setting recorder_settings[RECORDER_SETTING_COUNT] = {
    {"pid", set_pids},
    {"name", set_name},
    {"cgroup", set_cgroup},
    {"unit", set_unit},
    {"all", set_all},
    {"cpu", set_cpus},
    {"hz", set_rate},
    {"keep", set_keep},
    {"cpu-budget", set_cpu_budget},
    {"memory-budget", set_memory_budget},
    {"mode", set_mode},
    {"longer-than", set_longer_than},
};
