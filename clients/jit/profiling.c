#include "jit/profiling.h"

#include "base/log.h"
#include "capture/quality.h"
#include <errno.h>

enum {
  HOTTEST_ROWS = 10
};

int profiling_prepare(struct profiling *profiling, struct error *error) {
  if (!profiling->path)
    return 0;
  profiling->format = profile_format_for(profiling->path, error);
  if (!profiling->format)
    return -EINVAL;
  return output_file_open(profiling->path, &profiling->file, error) < 0 ? -EIO : 0;
}

int profiling_start(struct profiling *profiling, struct client *client, uint32_t pid,
                    struct error *error) {
  if (!profiling->path)
    return 0;
  static char *const no_command[] = {NULL};
  struct capture *capture = &profiling->capture;
  capture->request.target.pids[capture->request.target.pids_count++] = pid;
  capture->command = no_command;
  capture->symbols = (struct symbol_options){.source_lines = true, .inlined_frames_only = true};
  capture->client = client;
  capture->interrupts = interrupts_catch();
  int result = capture_begin(capture, error);
  if (result == 0 && capture->mode == CAPTURE_MODE_INTERRUPT)
    log_info("perf events are denied there, so the code is stopped briefly for each sample");
  profiling->is_running = result == 0;
  return result;
}

void profiling_step(struct profiling *profiling) {
  if (profiling->is_running)
    capture_step(&profiling->capture, NULL, 0);
}

void profiling_stop(struct profiling *profiling) {
  if (!profiling->is_running)
    return;
  capture_stop(&profiling->capture);
  while (capture_step(&profiling->capture, NULL, INT32_MAX))
    continue;
}

int profiling_write(struct profiling *profiling, const char *title) {
  if (!profiling->is_running)
    return EXIT_SUCCESS;
  struct capture *capture = &profiling->capture;
  if (capture->call.result < 0)
    log_error("%s; keeping what was captured", capture->call.error.message);
  struct quality quality;
  AUTO_PROFILE struct profile *profile = capture_build_profile(capture, &quality);
  struct error error = {"out of memory"};
  if (profile) {
    struct profile_info info = *profile_info(profile);
    info.title = title;
    profile_set_info(profile, &info);
  }
  if (!profile || profile_write(profile, profiling->format, profiling->file, &error) < 0) {
    log_error("%s", error.message);
    return EXIT_FAILURE;
  }
  if (capture->recording.sample_count)
    profile_print_hottest(profile, HOTTEST_ROWS, stderr);
  quality_advise(&quality);
  log_info("wrote %s", profiling->path);
  log_info("%s", profile_info(profile)->quality);
  return capture->call.result < 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}

void profiling_free(struct profiling *profiling) {
  struct capture *capture = &profiling->capture;
  if (capture->client)
    client_abandon(capture->client, &capture->call);
  capture->client = NULL;
  capture_free(capture);
  output_file_free(profiling->file);
}
