#include "debug/profiling.h"

#include "capture/quality.h"
#include "formats/output.h"
#include <errno.h>

struct debug_profiling {
  struct capture capture;
};

int debug_profiling_start(struct debugger *debugger, uint32_t hz,
                          struct debug_profiling **started) {
  struct debug_profiling *profiling = calloc(1, sizeof *profiling);
  if (!profiling)
    return ERROR(&debugger->error, -ENOMEM, "out of memory");
  struct capture *capture = &profiling->capture;
  capture->run.client = debugger->client;
  capture->symbols = debugger->symbols;
  capture->request =
      (sonde_ProfileRequest){.target = {.pids_count = 1, .pids = {debugger->pid}}, .hz = hz};
  int result = capture_begin(capture, &debugger->error);
  if (result < 0)
    debug_profiling_free(profiling);
  else
    *started = profiling;
  return result;
}

void debug_profiling_free(struct debug_profiling *profiling) {
  if (!profiling)
    return;
  capture_free(&profiling->capture);
  free(profiling);
}

static void output_free(struct output_file **file) {
  output_file_free(*file);
}

int debug_profiling_stop(struct debugger *debugger, struct debug_profiling **profiling,
                         const char *path) {
  struct capture *capture = &(*profiling)->capture;
  struct error *error = &debugger->error;
  const struct profile_format *format = path ? profile_format_for(path, error) : NULL;
  CLEANUP(output_free) struct output_file *file = NULL;
  if (path && (!format || output_file_open(path, &file, error) < 0))
    return -EINVAL;
  run_stop(&capture->run);
  run_wait(&capture->run);

  struct quality quality;
  AUTO_PROFILE struct profile *profile = capture_build_profile(capture, &quality);
  if (!profile)
    return ERROR(error, -ENOMEM, "out of memory");
  if (capture->recording.sample_count)
    profile_print_hottest(profile, 10, stdout);
  puts(profile_info(profile)->quality);
  int result = format ? profile_write(profile, format, file, error) : 0;
  if (result == 0) {
    debug_profiling_free(*profiling);
    *profiling = NULL;
  }
  return result;
}
