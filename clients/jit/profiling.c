#include "jit/profiling.h"

#include "base/log.h"
#include "capture/quality.h"

int profiling_start(struct profiling *profiling, struct client *client, uint32_t pid,
                    struct error *error) {
  if (!profiling->outputs.profile_count)
    return 0;
  static char *const no_command[] = {NULL};
  struct capture *capture = &profiling->capture;
  capture->request.target.pids[capture->request.target.pids_count++] = pid;
  capture->command = no_command;
  capture->symbols = profiling->outputs.symbols;
  capture->times = profiling->outputs.times;
  capture->run.client = client;
  run_catch_signals(&capture->run);
  int result = capture_begin(capture, error);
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
  run_stop(&profiling->capture.run);
  while (capture_step(&profiling->capture, NULL, INT32_MAX))
    continue;
}

int profiling_write(struct profiling *profiling, const char *title) {
  if (!profiling->is_running)
    return EXIT_SUCCESS;
  struct capture *capture = &profiling->capture;
  run_explain_end(&capture->run);
  struct quality quality;
  AUTO_PROFILE struct profile *profile = capture_build_profile(capture, &quality);
  if (!profile) {
    log_error("out of memory");
    return EXIT_FAILURE;
  }
  struct profile_info info = *profile_info(profile);
  info.title = title;
  profile_set_info(profile, &info);
  bool is_written = destinations_write(&profiling->outputs, profile, NULL);
  destinations_list(&profiling->outputs, profile);
  if (!profiling->outputs.is_quiet)
    quality_advise(&quality);
  destinations_sum_up(&profiling->outputs, profile);
  return run_finish(&capture->run, "", is_written ? EXIT_SUCCESS : EXIT_FAILURE);
}

void profiling_free(struct profiling *profiling) {
  capture_free(&profiling->capture);
  destinations_free(&profiling->outputs);
}
