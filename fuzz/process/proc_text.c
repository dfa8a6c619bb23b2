// The text of /proc and /sys, in which a target chooses its name, its paths and its cgroup.
// A name must move no other field, and no line may be cut.
#include "base/text.h"
#include "fuzz/harness.h"
#include "fuzz/input.h"
#include "process/cgroup.h"
#include "process/line_reader.h"
#include "process/procfs.h"
#include "profile/labels.h"
#include <assert.h>

// First as a whole line, then as the name in one, where it must not move any other field.
static void run_stat(const uint8_t *data, size_t size) {
  AUTO_FREE char *text = input_text(data, size);
  struct proc_stat stat;
  if (proc_stat_parse(text, &stat) == 0)
    assert(strstr(text, stat.comm) && stat.state);
  AUTO_BUFFER struct buffer line = {0};
  buffer_printf(&line, "1 (%.63s) S", text);
  for (unsigned field = 4; field <= 52; field++)
    buffer_printf(&line, " %u", field);
  int result = proc_stat_parse(buffer_text(&line), &stat);
  assert(result == 0 && strncmp(stat.comm, text, 63) == 0 && stat.state == 'S');
  assert(stat.parent_pid == 4 && stat.threads == 20 && stat.last_cpu == 39);
}

static void check_mapping(const char *line) {
  AUTO_FREE char *copy = strdup(line);
  struct proc_mapping mapping;
  if (copy && proc_mapping_parse(copy, &mapping)) {
    assert(mapping.start < mapping.end && text_ends_with(line, mapping.path));
    assert(mapping.executable || !proc_mapping_fingerprint(&mapping));
  }
}

// The reader must give every finished line that fits its buffer, and no piece of another.
static void run_maps(const uint8_t *data, size_t size) {
  AUTO_FREE char *text = input_text(data, size);
  AUTO_CLOSE int fd = input_file(text, strlen(text));
  struct line_reader reader;
  int result = line_reader_open(&reader, "%s", input_path(fd).text);
  assert(result == 0);
  char *line;
  for (char *rest = text, *expected; (expected = strsep(&rest, "\n")) && rest;) {
    if (strlen(expected) >= sizeof reader.bytes)
      continue;
    result = line_reader_next(&reader, &line);
    assert(result == 1 && strcmp(line, expected) == 0);
    check_mapping(line);
  }
  result = line_reader_next(&reader, &line);
  assert(result == 0);
  line_reader_close(&reader);
}

// A list means what its ranges mean one by one.
static void run_cpu_list(const uint8_t *data, size_t size) {
  AUTO_FREE char *text = input_text(data, size);
  struct cpu_list list, range, sum = {0};
  if (cpu_list_parse(text, &list) < 0)
    return;
  for (char *rest = text, *word; (word = strsep(&rest, ","));) {
    int result = cpu_list_parse(word, &range);
    assert(result == 0);
    for (size_t i = 0; i < ARRAY_SIZE(sum.words); i++)
      sum.words[i] |= range.words[i];
  }
  assert(memcmp(&list, &sum, sizeof sum) == 0);
}

static void run_cgroup(const uint8_t *data, size_t size) {
  AUTO_FREE char *text = input_text(data, size);
  const char *path = cgroup_path_parse(text);
  assert(!path[0] || (path[0] == '/' && !strchr(path, '\n')));
  struct cgroup_labels labels = cgroup_labels(path);
  assert(strstr(path, labels.unit) && !strchr(labels.unit, '/'));
  assert(strstr(path, labels.container_id) && strlen(labels.container_id) % 64 == 0);
}

HARNESS_OF_PARTS({'s', run_stat}, {'m', run_maps}, {'c', run_cpu_list}, {'g', run_cgroup})
