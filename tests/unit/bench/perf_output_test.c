#include "bench/perf_output.h"

#include "base/buffer.h"
#include <criterion/criterion.h>
#include <linux/perf_event.h>
#include <string.h>

#define SAMPLE "db 7  1.5:    1001001 cpu-clock:ppp: \n"
#define FRAME(name, file) "\t           27249 " name " (/usr/lib/" file ")\n"

static struct cost count(void (*counter)(FILE *, struct cost *), const void *bytes, size_t size) {
  struct cost cost = {0};
  FILE *file = fmemopen((void *)bytes, size, "r");
  cr_assert_not_null(file);
  counter(file, &cost);
  fclose(file);
  return cost;
}

static struct cost count_script(const char *text) {
  return count(perf_count_script, text, strlen(text));
}

Test(perf_output, a_stack_is_whole_only_with_a_root) {
  static const struct {
    const char *text;
    uint64_t whole;
  } cases[] = {
      {SAMPLE FRAME("f+0x1", "a") FRAME("__libc_start_main@@GLIBC_2.34+0x84", "libc.so.6") "\n", 1},
      {SAMPLE FRAME("f+0x1", "a") FRAME("runtime.goexit.abi0+0x1", "a"), 1},
      {SAMPLE FRAME("f", "a") FRAME("[unknown]", "libc.so.6") FRAME("[unknown]", "libc.so.6"), 1},
      {SAMPLE FRAME("[unknown]", "libc.so.6") FRAME("[unknown]", "libc.so.6"), 0},
      {SAMPLE FRAME("_start_engine+0x1", "_start") FRAME("clone_page+0x2", "a") "\n", 0},
      {SAMPLE "\n", 0},
  };
  for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
    struct cost cost = count_script(cases[i].text);
    cr_expect_eq(cost.samples, 1, "case %zu", i);
    cr_expect_eq(cost.whole_samples, cases[i].whole, "case %zu", i);
  }
}

Test(perf_output, losses_are_not_samples) {
  struct cost cost = count_script(SAMPLE "\ndb 7  1.6: PERF_RECORD_LOST lost 12\n" SAMPLE "\n"
                                         "db 7  1.7: PERF_RECORD_LOST lost 30\n");
  cr_expect_eq(cost.samples, 2);
  cr_expect_eq(cost.lost_samples, 42);
}

Test(perf_output, only_samples_count_as_bytes) {
  struct record {
    struct perf_event_header header;
    uint64_t value;
  };
  struct {
    uint64_t head[5], data_offset, data_size;
    struct record records[5];
  } file = {.data_offset = 56,
            .data_size = 4 * sizeof(struct record),
            .records = {{{PERF_RECORD_MMAP2, 0, 16}},
                        {{PERF_RECORD_SAMPLE, 0, 16}},
                        {{81, 0, 16}},
                        {{PERF_RECORD_LOST_SAMPLES, 0, 16}, 9},
                        {{PERF_RECORD_SAMPLE, 0, 16}}}}; // past the data section
  struct cost cost = count(perf_count_data, &file, sizeof file);
  cr_expect_eq(cost.sample_bytes, 32);
  cr_expect_eq(cost.lost_samples, 9);
  file.records[0].header.size = 0;
  cr_expect_eq(count(perf_count_data, &file, sizeof file).sample_bytes, 0);
}
