#include "daemon/config.h"

#include "base/file.h"
#include "base/text.h"
#include "daemon/config_line.h"
#include "daemon/recorder_settings.h"
#include "daemon/settings.h"
#include "proto/request_limits.h"
#include <errno.h>
#include <fcntl.h>
#include <string.h>

// Limit: the file. Past it: it is refused.
#define LIMIT_CONFIG_BYTES (256 * KIB)

struct section {
  enum {
    SECTION_TOP,
    SECTION_RECORDER,
    SECTION_UNKNOWN, // already reported, so its keys are passed over
  } kind;
  unsigned line;
  unsigned problems_before;
  unsigned key_lines[MAX((int)SETTING_COUNT, (int)RECORDER_SETTING_COUNT)];
  sonde_RecorderStart recorder;
};

struct reader {
  struct agent_options *options;
  struct agent_options left_out;
  uint32_t overridden;
  struct problems *problems;
  unsigned line;
  struct section section;
};

// NULL past the last.
static const char *key_name(bool of_recorder, size_t index) {
  if (of_recorder)
    return index < RECORDER_SETTING_COUNT ? recorder_settings[index].name : NULL;
  return index < SETTING_COUNT ? settings[index].name : NULL;
}

static int key_find(bool of_recorder, const char *name) {
  for (size_t i = 0; key_name(of_recorder, i); i++)
    if (strcmp(name, key_name(of_recorder, i)) == 0)
      return (int)i;
  return -ENOENT;
}

static int key_unknown(bool of_recorder, const char *name, struct error *error) {
  if (key_find(!of_recorder, name) >= 0)
    return ERROR(error, -EINVAL, "'%s' belongs %s", name,
                 of_recorder ? "above the first section" : "in a [recorder] section");
  AUTO_BUFFER struct buffer all = {0};
  for (size_t i = 0; key_name(of_recorder, i); i++)
    buffer_printf(&all, "%s%s", i ? ", " : "", key_name(of_recorder, i));
  return ERROR(error, -EINVAL, "'%.100s' is not a key; %s keys are %s", name,
               of_recorder ? "a recorder's" : "the", buffer_text(&all));
}

static int recorder_apply(sonde_RecorderStart *recorder, int key, const char *value,
                          struct error *error) {
  int before = recorder_settings_target_count(recorder);
  int result = recorder_settings[key].apply(recorder, value, error);
  if (result == 0 && before && recorder_settings_target_count(recorder) > before)
    return ERROR(error, -EINVAL, "a recorder takes only one of pid, name, cgroup, unit and all");
  return result;
}

static int setting_read(struct reader *reader, const struct config_line *line,
                        struct error *error) {
  struct section *section = &reader->section;
  if (section->kind == SECTION_UNKNOWN)
    return 0;
  bool of_recorder = section->kind == SECTION_RECORDER;
  int key = key_find(of_recorder, line->name);
  if (key < 0)
    return key_unknown(of_recorder, line->name, error);
  if (section->key_lines[key] && (of_recorder || !settings[key].is_list))
    return ERROR(error, -EEXIST, "'%s' is already set on line %u", line->name,
                 section->key_lines[key]);
  section->key_lines[key] = reader->line;
  if (!line->value[0])
    return ERROR(error, -EINVAL, "'%s' has no value; give one, or remove the line", line->name);
  int result =
      of_recorder
          ? recorder_apply(&section->recorder, key, line->value, error)
          : settings[key].apply(
                reader->overridden & 1U << key ? &reader->left_out : reader->options,
                &(struct setting_value){line->value, reader->problems->path, reader->line}, error);
  return result < 0 ? ERROR(error, result, "%s: %s", line->name, error->message) : 0;
}

static void section_end(struct reader *reader) {
  const struct section *section = &reader->section;
  struct agent_options *options = reader->options;
  if (section->kind != SECTION_RECORDER)
    return;
  // A faulty line may have been meant as the target.
  if (reader->problems->count == section->problems_before &&
      !recorder_settings_target_count(&section->recorder))
    problems_add(reader->problems, section->line,
                 "the recorder '%s' needs a target: pid, name, cgroup, unit or all = yes",
                 section->recorder.id);
  if (!section->recorder.id[0] || options->recorder_count == LIMIT_RECORDERS)
    return;
  sonde_RecorderStart *all =
      reallocarray(options->recorders, options->recorder_count + 1, sizeof *all);
  if (!all) {
    problems_add(reader->problems, section->line, "out of memory");
    return;
  }
  options->recorders = all;
  options->lines.recorders[options->recorder_count] = section->line;
  all[options->recorder_count++] = section->recorder;
}

static int section_begin(struct reader *reader, const struct config_line *line,
                         struct error *error) {
  const struct agent_options *options = reader->options;
  sonde_RecorderStart *recorder = &reader->section.recorder;
  if (strcmp(line->name, "recorder") != 0)
    return ERROR(error, -EINVAL,
                 "'%.100s' is not a section; the only kind is [recorder ID], and the agent's own "
                 "keys go above the first one",
                 line->name);
  reader->section.kind = SECTION_RECORDER;
  recorder->has_target = true;
  int result = recorder_settings_set_id(recorder, line->value, error);
  if (result < 0)
    return result;
  for (size_t i = 0; i < options->recorder_count; i++)
    if (strcmp(options->recorders[i].id, recorder->id) == 0)
      return ERROR(error, -EEXIST, "the recorder '%s' is already on line %u", recorder->id,
                   options->lines.recorders[i]);
  if (options->recorder_count == LIMIT_RECORDERS)
    return ERROR(error, -E2BIG, "an agent can have at most %u recorders", LIMIT_RECORDERS);
  return 0;
}

static void line_read(struct reader *reader, char *text) {
  struct config_line line;
  struct error error;
  int result = config_line_parse(text, &line, &error);
  if (line.kind == CONFIG_LINE_SECTION) {
    section_end(reader);
    reader->section = (struct section){SECTION_UNKNOWN, reader->line, reader->problems->count};
  }
  if (result == 0 && line.kind != CONFIG_LINE_BLANK)
    result =
        (line.kind == CONFIG_LINE_SECTION ? section_begin : setting_read)(reader, &line, &error);
  if (result < 0)
    problems_add(reader->problems, reader->line, "%s", error.message);
}

void config_parse(char *text, size_t size, uint32_t overridden, struct agent_options *options,
                  struct problems *problems) {
  if (strlen(text) != size) {
    problems_add(problems, 0, "%s is not plain text, and may be UTF-16; save it as UTF-8",
                 problems->path);
    return;
  }
  struct reader reader = {options, .overridden = overridden, .problems = problems};
  for (reader.line = 1; text; reader.line++)
    line_read(&reader, config_line_take(&text));
  section_end(&reader);
  options_free(&reader.left_out);
}

void config_read(uint32_t overridden, struct agent_options *options, struct problems *problems) {
  AUTO_BUFFER struct buffer text = {0};
  AUTO_CLOSE int fd = open(problems->path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
  int result = fd < 0 ? -errno : file_read_all(fd, &text, LIMIT_CONFIG_BYTES);
  buffer_append_byte(&text, 0);
  if (result == -EFBIG)
    problems_add(problems, 0, "%s is larger than %u KiB, the most that a configuration file can be",
                 problems->path, LIMIT_CONFIG_BYTES / KIB);
  else if (result < 0 || text.failed)
    problems_add(problems, 0, "cannot read the configuration file %s: %s", problems->path,
                 strerror(result < 0 ? -result : ENOMEM));
  else
    config_parse((char *)text.data, text.size - 1, overridden, options, problems);
}
