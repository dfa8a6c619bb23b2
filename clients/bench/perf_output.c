#include "bench/perf_output.h"

#include "base/text.h"
#include "profile/ranking.h"
#include <linux/perf_event.h>
#include <string.h>

enum {
  DATA_SECTION_OFFSET = 40, // in the file's header
  RECORD_COMPRESSED = 81,
  RECORD_COMPRESSED2 = 83,
};

struct stack {
  bool has_root;
  unsigned frames, unnamed_libc_run; // the latter at its outer end
};

// "ADDRESS NAME+OFFSET (FILE)"
static void stack_add(struct stack *stack, const char *frame) {
  const char *name = frame + strcspn(frame, " ");
  name += strspn(name, " ");
  bool is_unnamed_libc = text_starts_with(name, "[unknown]") && strstr(name, "/libc.so");
  stack->has_root |= name_starts_threads(name);
  stack->frames++;
  stack->unnamed_libc_run = is_unnamed_libc ? stack->unnamed_libc_run + 1 : 0;
}

static void stack_end(struct stack *stack, struct cost *cost) {
  // Without its debug file, glibc has no names for the two frames that start a thread.
  cost->whole_samples += stack->has_root || (stack->unnamed_libc_run == 2 && stack->frames > 2);
  *stack = (struct stack){0};
}

void perf_count_script(FILE *text, struct cost *cost) {
  static const char loss[] = "PERF_RECORD_LOST lost ";
  AUTO_FREE char *line = NULL;
  struct stack stack = {0};
  for (size_t capacity = 0; getline(&line, &capacity, text) > 0;) {
    if (line[0] == '\t') {
      stack_add(&stack, text_trim(line));
      continue;
    }
    stack_end(&stack, cost);
    const char *lost = strstr(line, loss);
    if (lost)
      cost->lost_samples += strtoull(lost + strlen(loss), NULL, 10);
    else if (line[0] != '\n')
      cost->samples++;
  }
  stack_end(&stack, cost);
}

void perf_count_data(FILE *data, struct cost *cost) {
  struct {
    uint64_t offset, size;
  } section;
  if (fseeko(data, DATA_SECTION_OFFSET, SEEK_SET) < 0 ||
      fread(&section, sizeof section, 1, data) != 1)
    return;
  uint64_t lost = 0, count;
  struct perf_event_header header;
  for (uint64_t at = 0; at < section.size; at += header.size) {
    if (fseeko(data, (off_t)(section.offset + at), SEEK_SET) < 0 ||
        fread(&header, sizeof header, 1, data) != 1 || header.size < sizeof header)
      break;
    if (header.type == PERF_RECORD_SAMPLE || header.type == RECORD_COMPRESSED ||
        header.type == RECORD_COMPRESSED2)
      cost->sample_bytes += header.size;
    else if (header.type == PERF_RECORD_LOST_SAMPLES && fread(&count, sizeof count, 1, data) == 1)
      lost += count;
  }
  cost->lost_samples = MAX(cost->lost_samples, lost);
}
