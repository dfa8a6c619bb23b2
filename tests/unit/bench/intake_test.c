// The limits of `sonde top` take days to reach, so these tests lower them.
#include "top/intake.h"

#include "tests/unit/emulated.h"
#include <criterion/criterion.h>
#include <sys/prctl.h>
#include <sys/wait.h>

static struct capture capture;
static pid_t target;

static void tear_down(void) {
  capture_free(&capture);
  if (target > 0 && kill(target, SIGKILL) == 0)
    waitpid(target, NULL, 0);
}

TestSuite(intake, .fini = tear_down, .timeout = 120);

static void feed(uint8_t type, const uint8_t *payload, uint8_t size) {
  cr_assert_eq(recording_feed(&capture.recording, (uint8_t[]){type, size}, 2), 0);
  cr_assert_eq(size ? recording_feed(&capture.recording, payload, size) : 0, 0);
}

#define FEED(type, ...)                                                                            \
  feed(sonde_ProfileRecord_PROFILE_RECORD_##type, (uint8_t[]){__VA_ARGS__},                        \
       sizeof((uint8_t[]){__VA_ARGS__}))

Test(intake, stacks_and_threads_keep_their_meaning_after_the_samples_are_taken) {
  static char *const no_command[] = {NULL};
  capture.command = no_command;
  capture.symbolizer = (struct symbolizer){NULL, &capture.recording.decoder, &capture.symbols};
  struct intake intake = {.limits = {SIZE_MAX, SIZE_MAX, SIZE_MAX}};
  for (uint8_t epoch = 1; epoch < 40; epoch++) {
    feed(sonde_ProfileRecord_PROFILE_RECORD_RESET, NULL, 0);
    FEED(THREAD, 1 << 3, epoch);
    FEED(FRAMES, 0, 0, epoch, 0, 100, 0, 101);
    FEED(SAMPLE, 0, 3, 0);
    profile_free(intake_take(&intake, &capture));
    cr_assert_eq(capture.recording.samples.table.stack_count, 0);
    cr_assert_eq(capture.recording.decoder.stack_count, 3);

    FEED(SAMPLE, 0, 4, 0);
    AUTO_PROFILE struct profile *profile = intake_take(&intake, &capture);
    cr_assert_eq(profile_total(profile), 1);
    const struct profile_sample *sample = profile_sample(profile, 0);
    cr_assert_eq(profile_thread(profile, sample->thread)->pid, epoch);
    uint32_t at = sample->stack;
    const uint64_t addresses[] = {101, 100, epoch};
    for (size_t i = 0; i < ARRAY_SIZE(addresses); i++, at = profile_stack(profile, at).caller)
      cr_assert_eq(profile_location(profile, profile_stack(profile, at).location).address,
                   addresses[i]);
    cr_assert_eq(at, PROFILE_NONE);
  }
}

static __attribute__((noinline)) void spin(void) {
  for (volatile unsigned turns = 0;; turns++)
    continue;
}

static void start_capture(void) {
  static char *const no_command[] = {NULL};
  require_agent();
  target = fork();
  cr_assert_geq(target, 0);
  if (target == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    spin();
  }
  capture.command = no_command;
  capture.request = (sonde_ProfileRequest){.event = "cpu-clock:u",
                                           .target = {.pids_count = 1, .pids = {(uint32_t)target}}};
  struct error error;
  cr_assert_eq(capture_start(&capture, "exec:exec '" SONDED "' --stdio", NULL, &error), 0, "%s",
               error.message);
}

static void expect_named_samples(struct intake *intake) {
  bool is_named = false;
  while (!is_named) {
    while (!capture.recording.samples.table.row_count)
      cr_assert(capture_step(&capture, NULL, 100), "%s", capture.call.error.message);
    AUTO_PROFILE struct profile *profile = intake_take(intake, &capture);
    for (uint32_t i = 0; i < profile_sizes(profile).functions; i++)
      is_named |= strstr(profile_function(profile, i)->name, "spin") != NULL;
  }
}

Test(intake, names_are_unloaded_when_unused_and_come_back) {
  start_capture();
  struct intake intake = {.limits = {0, SIZE_MAX, SIZE_MAX}};
  expect_named_samples(&intake);
  profile_free(intake_take(&intake, &capture));
  cr_assert_gt(capture.symbolizer.source_count, 0);
  for (size_t i = 0; i < capture.symbolizer.source_count; i++)
    cr_expect_null(capture.symbolizer.sources[i]);
  expect_named_samples(&intake);
  cr_expect_eq(intake.restarts, 0);
}

Test(intake, too_many_modules_start_the_capture_afresh) {
  start_capture();
  struct intake intake = {.limits = {SIZE_MAX, 0, SIZE_MAX}};
  for (unsigned round = 1; round <= 3; round++) {
    expect_named_samples(&intake);
    cr_expect_geq(intake.restarts, round);
  }
}
