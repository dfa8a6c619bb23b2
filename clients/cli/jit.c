#include "base/clock.h"
#include "bridges/llvm/program.h"
#include "cli/query.h"
#include "jit/profiling.h"
#include "jit/report.h"
#include "run/arguments.h"
#include <errno.h>
#include <inttypes.h>

enum {
  OPTION_DEADLINE = OPTION_AFTER_DESTINATIONS,
  OPTION_MODE,

  FAILED = -2, // in place of an exit status: the program's error, or the session's end, says why
};

struct jit_run {
  struct program program;
  const char **arguments;
  struct jit_options options;
  struct run link; // only its connection and its signals
  struct sonde_jit *jit;
  struct profiling profiling;
  bool is_cancelled;
};

static void jit_run_free(struct jit_run *run) {
  program_free(&run->program);
  profiling_free(&run->profiling);
  sonde_jit_close(run->jit);
  run_free(&run->link);
  free(run->program.paths);
  free(run->program.libraries);
  free(run->arguments);
}

static int parse_options(struct jit_run *run, int argc, char **argv) {
  static const struct option known[] = {
      {"profile", required_argument, NULL, 'o'},
      {"output", required_argument, NULL, 'o'},
      {"deadline", required_argument, NULL, OPTION_DEADLINE},
      {"freq", required_argument, NULL, 'F'},
      {"mode", required_argument, NULL, OPTION_MODE},
      {"quiet", no_argument, NULL, 'q'},
      {"library", required_argument, NULL, 'l'},
      {"help", no_argument, NULL, 'h'},
      {0},
  };
  uint32_t *hz = &run->profiling.capture.request.hz;
  struct program *program = &run->program;
  struct destinations *outputs = &run->profiling.outputs;
  struct error error;
  uint64_t deadline_ns = 0;
  for (int option; (option = getopt_long(argc, argv, "-:hF:l:o:q", known, NULL)) != -1;) {
    int result = 0;
    if (option == 1)
      program->paths[program->path_count++] = optarg;
    else if (option == 'l')
      program->libraries[program->library_count++] = optarg;
    else if (option == 'F')
      result = rate_parse(optarg, hz, &error);
    else if (option == OPTION_DEADLINE)
      result = duration_parse(optarg, &deadline_ns, &error);
    else if (option == OPTION_MODE)
      result = capture_mode_parse(optarg, &run->profiling.capture.mode, &error);
    else if (option == 'o' || option == 'q')
      result = destinations_parse(outputs, option, optarg, &error);
    else
      return command_other_option(option, argv);
    if (result < 0)
      return command_usage_error("%s", error.message);
  }
  if (!program->path_count)
    return command_usage_error("name at least one object, such as main.o");
  if ((*hz || run->profiling.capture.mode) && !outputs->profile_count)
    return command_usage_error("%s needs --profile", *hz ? "-F" : "--mode");
  run->options.deadline_ms =
      (uint32_t)MIN(deadline_ns / NS_PER_MS + (deadline_ns % NS_PER_MS != 0), UINT32_MAX);
  run->arguments[0] = program->paths[0];
  memcpy(run->arguments + 1, argv + optind, (size_t)(argc - optind) * sizeof(char *));
  if (outputs->profile_count && destinations_check(outputs, &error) < 0)
    return command_usage_error("%s", error.message);
  return destinations_open(outputs, &error) < 0 ? command_fail("%s", error.message) : KEEP_GOING;
}

// Ctrl-C stops the capture first, and then the code.
static void turn(void *context) {
  struct jit_run *run = context;
  profiling_step(&run->profiling);
  if (run->link.interrupts && run->link.interrupts->signal && !run->is_cancelled) {
    run->is_cancelled = true;
    jit_cancel(run->jit);
  }
}

static int link_and_run(struct jit_run *run) {
  struct program *program = &run->program;
  if (program_link(program, run->jit) < 0)
    return FAILED;
  run_catch_signals(&run->link);
  int32_t value = 0;
  int result =
      profiling_start(&run->profiling, run->link.client, jit_info(run->jit)->pid, &program->error)
          ?: program_run(program, run->arguments, &value);
  profiling_stop(&run->profiling);
  return result < 0 ? FAILED : value & 0xff;
}

static int run_objects(const struct global_options *global, int argc, char **argv) {
  size_t most = (size_t)argc + 1;
  CLEANUP(jit_run_free)
  struct jit_run run = {.program = {calloc(most, sizeof(char *)), calloc(most, sizeof(char *))},
                        .arguments = calloc(most, sizeof(char *)),
                        .options = {.relays_input = true, .turn = turn, .context = &run}};
  struct program *program = &run.program;
  if (!program->paths || !program->libraries || !run.arguments ||
      destinations_init(&run.profiling.outputs, argc) < 0)
    return command_fail("out of memory");
  int status = parse_options(&run, argc, argv);
  if (status != KEEP_GOING)
    return status;
  signal(SIGPIPE, SIG_IGN);
  if (program_read(program) < 0 ||
      run_connect(&run.link, global->address, global->token_file, NULL, &program->error) < 0 ||
      jit_open(run.link.client, &run.options, &run.jit, &program->error) < 0)
    return command_fail("%s", program->error.message);

  status = link_and_run(&run);
  status = run.is_cancelled ? 128 + run.link.interrupts->signal : jit_finish(run.jit, status);
  if (status == FAILED)
    status = command_fail("%s", program->error.message);
  int profile_status = profiling_write(&run.profiling, program->paths[0]);
  return status ?: profile_status;
}

static void print_info(const sonde_JitInfo *info) {
  const sonde_JitLimits *limits = &info->limits;
  printf("target      %s\n"
         "sizes       pointer %u, page %u, trampoline %u, stub %u bytes\n"
         "user        %u\n"
         "memory      %" PRIu64 " MiB\n"
         "CPU time    %u s\n"
         "deadline    %g s for each call\n"
         "processes   1, with up to %u threads\n"
         "network     %s\n"
         "io_uring    %s\n"
         "Landlock    %s\n",
         info->triple, info->pointer_size, info->page_size, info->trampoline_size, info->stub_size,
         info->uid, limits->memory_bytes / MIB, limits->cpu_seconds, limits->deadline_ms / 1e3,
         limits->threads, limits->network ? "allowed" : "refused",
         limits->io_uring ? "allowed" : "refused", info->landlock ? "in use" : "not available");
}

static void describe_info(const sonde_JitInfo *info, struct json_builder *json) {
  const struct {
    const char *key;
    uint64_t value;
  } numbers[] = {
      {"pointer_size", info->pointer_size},
      {"page_size", info->page_size},
      {"trampoline_size", info->trampoline_size},
      {"stub_size", info->stub_size},
      {"uid", info->uid},
      {"memory_bytes", info->limits.memory_bytes},
      {"cpu_seconds", info->limits.cpu_seconds},
      {"deadline_ms", info->limits.deadline_ms},
      {"threads", info->limits.threads},
  };
  json->root = json_object_new_object();
  json_add_text(json, json->root, "triple", info->triple);
  for (size_t i = 0; i < ARRAY_SIZE(numbers); i++)
    json_add_number(json, json->root, numbers[i].key, numbers[i].value);
  json_add(json, json->root, "network", json_object_new_boolean(info->limits.network));
  json_add(json, json->root, "io_uring", json_object_new_boolean(info->limits.io_uring));
  json_add(json, json->root, "landlock", json_object_new_boolean(info->landlock));
}

static int show_info(struct client *client, struct json_builder *json) {
  struct sonde_jit *jit;
  struct error error;
  if (jit_open(client, &(struct jit_options){0}, &jit, &error) < 0)
    return command_fail("%s", error.message);
  if (json)
    describe_info(jit_info(jit), json);
  else
    print_info(jit_info(jit));
  int status = jit_finish(jit, EXIT_SUCCESS);
  sonde_jit_close(jit);
  return status;
}

static int run_info(const struct global_options *global, int argc, char **argv) {
  return query_run(global, argc, argv, show_info, NULL);
}

static int dispatch(const struct global_options *global, int argc, char **argv) {
  static const struct command actions[] = {{"run", .run = run_objects}, {"info", .run = run_info}};
  return command_run_action(actions, ARRAY_SIZE(actions), global, argc, argv);
}

const struct command jit_command = {
    .name = "jit",
    .not_deployable = "a deployed agent has no executor to run objects in; install sonde-agent on "
                      "that host, and drop --deploy",
    .summary = "run objects on the agent's machine, confined, and profile them",
    .help = "Usage: sonde [-H ADDRESS] jit run [OPTIONS] OBJECT.o... [-- ARGUMENT...]\n"
            "       sonde [-H ADDRESS] jit info [--json]\n"
            "\n"
            "run links the objects here, with llvm-jitlink, and calls their main in a\n"
            "confined process on the agent's machine. It exits with main's status. Compile with\n"
            "`cc -O2 -fPIC -c`. info shows the target to compile for, and the limits there.\n"
            "\n"
            "  -o, --output FILE    also write a profile, as `sonde record` does; may be repeated\n"
            "  -F, --freq HZ        samples for each second of CPU time (default: 999)\n"
            "      --mode MODE      cpu (default), wall, or interrupt, which needs no perf events\n"
            "  -q, --quiet          print only the program's output, and errors\n"
            "      --deadline TIME  end main after this long, such as 10, 500ms or 5m\n"
            "  -l, --library NAME   first load a library of the agent's machine, such as\n"
            "                       libz.so.1; may be repeated\n"
            "\n"
            "SONDE_LLVM=" LINKER_VERSIONS " picks the linker. The agent needs --allow execute.\n",
    .run = dispatch,
};
