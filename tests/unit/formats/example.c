#include "example.h"

#include "formats/folded.h"
#include "formats/input.h"
#include <criterion/criterion.h>
#include <string.h>

const char example_folded[] = "[unnamed] 1\n"
                              "app;main;outer;inner<a:b> 7\n"
                              "app;main;sys_read_[k];[sleeping] 5\n"
                              "w\"1\\;[truncated];</script><b> 2\n";

static uint32_t call(struct profile *profile, uint32_t caller, uint32_t mapping, uint64_t address,
                     const char *name, const char *inlined) {
  struct profile_line lines[2];
  size_t count = 0;
  if (inlined)
    lines[count++] = (struct profile_line){
        profile_add_function(profile, &(struct profile_function){inlined, "_Z5inner", "in.h"}), 3};
  lines[count++] = (struct profile_line){
      profile_add_function(profile, &(struct profile_function){.name = name, .file = "a.c"}), 40};
  struct profile_location location = {mapping, address, lines, count};
  return profile_add_stack(profile, caller, profile_add_location(profile, &location));
}

struct profile *example_profile(void) {
  struct profile *profile = profile_new();
  profile_set_info(profile,
                   &(struct profile_info){"app <1> é", "15 samples, 0 lost", "wall", "cycles", 1000,
                                          1700000000123456789, 2000000, .host = "db<1>"});
  const struct profile_mapping mappings[] = {
      {"/bin/app", "0123abcd", 0x1000, 0x9000, 0x200, PROFILE_CODE_NATIVE},
      {"ext4", "", 0xffffffff81000000, UINT64_MAX, 0, PROFILE_CODE_KERNEL},
      {"/tmp/perf-7.map", "", 0x7f00, 0x7f01, 0, PROFILE_CODE_JIT},
  };
  for (size_t i = 0; i < ARRAY_SIZE(mappings); i++)
    profile_add_mapping(profile, &mappings[i]);
  uint32_t first = profile_add_thread(profile, &(struct profile_thread){"app", 7, 7});
  uint32_t second = profile_add_thread(profile, &(struct profile_thread){"app", 7, 8});
  uint32_t worker = profile_add_thread(
      profile, &(struct profile_thread){"w\"1\\", 7, 9, "/a/<b>.service", "0f3c", "<b>.service"});
  uint32_t nameless = profile_add_thread(profile, &(struct profile_thread){NULL, 7, 10});
  uint32_t root = call(profile, PROFILE_NONE, 0, 0x1100, "main", NULL);
  uint32_t loop = call(profile, root, 0, 0x1200, "outer", "inner<a;b>");
  uint32_t loop_end = call(profile, root, 0, 0x1208, "outer", "inner<a;b>");
  uint32_t kernel = call(profile, root, 1, 0xffffffff81000123, "sys_read", NULL);
  uint32_t gap = call(profile, PROFILE_NONE, PROFILE_NONE, 0, PROFILE_TRUNCATED_NAME, NULL);
  uint32_t jit = call(profile, gap, 2, 0x7f00, "</script><b>", NULL);
  const struct profile_sample samples[] = {
      {first, loop, "running", 3, 3000, 4},     {second, loop_end, "", 4, 4000, 3},
      {first, kernel, "sleeping", 5, 5000, 5},  {worker, jit, NULL, 2, 2000, 2},
      {nameless, PROFILE_NONE, "", 1, 1000, 1},
  };
  for (size_t i = 0; i < ARRAY_SIZE(samples); i++)
    profile_add_sample(profile, &samples[i]);
  return profile;
}

struct profile *example_parse(const char *text) {
  AUTO_BUFFER struct buffer data = {0};
  buffer_append_text(&data, text);
  struct profile *profile;
  struct error error = {0};
  cr_assert_eq(profile_parse(&data, NULL, &profile, &error), 0, "%s", error.message);
  return profile;
}

void example_expect_refusal(const void *bytes, size_t size, const char *cause) {
  AUTO_BUFFER struct buffer data = {0};
  buffer_append(&data, bytes, size);
  AUTO_PROFILE struct profile *profile = NULL;
  struct error error = {0};
  cr_expect_lt(profile_parse(&data, NULL, &profile, &error), 0, "accepted despite %s", cause);
  cr_expect(strstr(error.message, cause), "\"%s\" lacks \"%s\"", error.message, cause);
}

struct buffer example_write(profile_writer *write, const struct profile *profile,
                            const struct profile *old) {
  struct buffer out = {0};
  struct error error = {0};
  cr_assert_eq(write(profile, old, &out, &error), 0, "%s", error.message);
  return out;
}

void example_expect_folded(const struct profile *profile, const char *expected) {
  AUTO_BUFFER struct buffer out = example_write(folded_write, profile, NULL);
  const char *text = buffer_text(&out);
  cr_expect_str_eq(text, expected, "got:\n%s", text);
}
