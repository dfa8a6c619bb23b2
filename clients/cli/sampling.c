#include "cli/sampling.h"

#include "base/text.h"
#include "cli/target.h"
#include <errno.h>

int sampling_option_parse(struct capture *capture, int option, struct error *error) {
  sonde_ProfileRequest *request = &capture->request;
  switch (option) {
  case 'F':
    return rate_parse(optarg, &request->hz, error);
  case 'c':
    return period_parse(optarg, &request->period, error);
  case 'e':
    if (request->event[0] || strchr(optarg, ',') || strlen(optarg) >= sizeof request->event)
      return ERROR(error, -EINVAL, "a capture samples one event, such as -e page-faults");
    TEXT_COPY(request->event, optarg);
    return 0;
  case OPTION_DURATION:
    return duration_parse(optarg, &request->duration_ns, error);
  case OPTION_CPU_BUDGET:
    return cpu_share_parse(optarg, &request->cpu_budget_ppm, error);
  case OPTION_MODE:
    return capture_mode_parse(optarg, &capture->mode, error);
  case OPTION_SOURCE:
    if (!optarg[0] || strlen(optarg) >= sizeof request->source)
      return ERROR(error, -EINVAL, "'%s' is not the name of a source, such as bpf or perf", optarg);
    TEXT_COPY(request->source, optarg);
    return 0;
  case OPTION_NATIVE:
    request->runtime_frames = sonde_RuntimeFrames_RUNTIME_FRAMES_WITH_NATIVE;
    return 0;
  case 'g': // perf's flag for what is always done
    return 0;
  default:
    return target_option_parse(option, optarg, &request->target, error);
  }
}

int sampling_check(struct capture *capture, char **argv) {
  capture->command = argv + optind;
  int status = command_check_target(&capture->request.target, argv);
  if (status != KEEP_GOING)
    return status;
  if (capture->request.hz && capture->request.period)
    return command_usage_error("give either -F or -c");
  if (capture->mode > CAPTURE_MODE_CPU && capture->request.event[0])
    return command_usage_error("-e goes only with --mode cpu");
  if (capture->mode == CAPTURE_MODE_INTERRUPT && capture->request.source[0])
    return command_usage_error("--source does not go with --mode interrupt");
  if (capture->mode == CAPTURE_MODE_WALL && capture->request.target.cpus[0])
    return command_usage_error("-C does not go with --mode wall: a waiting thread is on no CPU");
  return KEEP_GOING;
}
