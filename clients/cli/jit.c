#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/text.h"
#include "bridges/llvm/bridge.h"
#include "bridges/llvm/linker.h"
#include "capture/arguments.h"
#include "cli/query.h"
#include "jit/placement.h"
#include "jit/profiling.h"
#include "jit/report.h"
#include "symbols/demangle.h"
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>

enum {
  OPTION_PROFILE = OPTION_FIRST_OWN,
  OPTION_DEADLINE,

  KEEP_GOING = -1, // in place of an exit status
  FAILED = -2,     // likewise: `error` says why, unless the session's end does
};

struct run {
  char **paths;
  const char **libraries, **arguments;
  size_t path_count, library_count;
  struct jit_options options;
  struct objects objects;
  uint16_t *machines;      // of each path
  struct buffer functions; // struct placed_function
  struct linker linker;
  struct client *client;
  struct bridge bridge;
  struct profiling profiling;
  const struct interrupts *interrupts; // once main is called
  bool is_cancelled;
  struct error error;
};

static void run_free(struct run *run) {
  linker_stop(&run->linker, true);
  profiling_free(&run->profiling);
  jit_free(run->bridge.jit);
  bridge_free(&run->bridge);
  client_close(run->client);
  buffer_free(&run->functions);
  objects_free(&run->objects);
  free(run->machines);
  free(run->paths);
  free(run->libraries);
  free(run->arguments);
}

static int parse_options(struct run *run, int argc, char **argv) {
  static const struct option known[] = {
      {"profile", required_argument, NULL, OPTION_PROFILE},
      {"deadline", required_argument, NULL, OPTION_DEADLINE},
      {"freq", required_argument, NULL, 'F'},
      {"library", required_argument, NULL, 'l'},
      {"help", no_argument, NULL, 'h'},
      {0},
  };
  uint32_t *hz = &run->profiling.capture.request.hz;
  uint64_t deadline_ns = 0;
  for (int option; (option = getopt_long(argc, argv, "-:hF:l:", known, NULL)) != -1;) {
    int result = 0;
    if (option == 1)
      run->paths[run->path_count++] = optarg;
    else if (option == 'l')
      run->libraries[run->library_count++] = optarg;
    else if (option == 'F')
      result = rate_parse(optarg, hz, &run->error);
    else if (option == OPTION_DEADLINE)
      result = duration_parse(optarg, &deadline_ns, &run->error);
    else if (option == OPTION_PROFILE && run->profiling.path)
      result =
          ERROR(&run->error, -EINVAL, "give --profile once; `sonde report` converts a profile");
    else if (option == OPTION_PROFILE)
      run->profiling.path = optarg;
    else
      return command_other_option(option, argv);
    if (result < 0)
      return command_usage_error("%s", run->error.message);
  }
  if (!run->path_count)
    return command_usage_error("name at least one object, such as main.o");
  if (*hz && !run->profiling.path)
    return command_usage_error("-F needs --profile");
  run->options.deadline_ms =
      (uint32_t)MIN(deadline_ns / NS_PER_MS + (deadline_ns % NS_PER_MS != 0), UINT32_MAX);
  run->arguments[0] = run->paths[0];
  memcpy(run->arguments + 1, argv + optind, (size_t)(argc - optind) * sizeof(char *));
  int result = profiling_prepare(&run->profiling, &run->error);
  if (result == -EINVAL)
    return command_usage_error("%s", run->error.message);
  return result < 0 ? command_fail("%s", run->error.message) : KEEP_GOING;
}

static int read_objects(struct run *run) {
  for (size_t i = 0; i < run->path_count; i++) {
    AUTO_CLOSE int fd = open(run->paths[i], O_RDONLY | O_CLOEXEC);
    AUTO_BUFFER struct buffer bytes = {0};
    int result = fd < 0 ? -errno : file_read_all(fd, &bytes, LIMIT_EPC_MESSAGE_BYTES);
    if (result < 0)
      return ERROR(&run->error, result, "cannot read %s: %s", run->paths[i], strerror(-result));
    result = objects_add(&run->objects, bytes.data, bytes.size, &run->error);
    if (result < 0)
      return ERROR(&run->error, result, "cannot link %s: %s", run->paths[i], run->error.message);
    run->machines[i] = run->objects.machine;
  }
  if (run->objects.has_constructors)
    log_info("llvm-jitlink does not run static constructors, which these objects have");
  return 0;
}

static int check_machines(struct run *run) {
  const char *triple = jit_info(run->bridge.jit)->triple;
  uint16_t wanted = text_starts_with(triple, "x86_64")    ? EM_X86_64
                    : text_starts_with(triple, "aarch64") ? EM_AARCH64
                                                          : EM_NONE;
  for (size_t i = 0; i < run->path_count; i++)
    if (wanted && run->machines[i] && run->machines[i] != wanted)
      return ERROR(&run->error, -ENOEXEC, "%s is for another CPU; compile it for %s", run->paths[i],
                   triple);
  return 0;
}

static int code_written(void *context, uint64_t address, const uint8_t *code, size_t size) {
  struct run *run = context;
  placement_find(&run->objects, address, code, size, &run->functions);
  return run->functions.failed ? -ENOMEM : 0;
}

// A mangled name that is cut short could not be read any more.
static const char *name_that_fits(struct objects *objects, const char *name) {
  if (strlen(name) < pb_membersize(sonde_JitNamedRange, name))
    return name;
  AUTO_BUFFER struct buffer plain = {0};
  demangle_symbol(&plain, name, false);
  return (plain.size ? interner_text(&objects->names, buffer_text(&plain)) : NULL) ?: name;
}

static int from_jit(struct run *run, int result) {
  return result < 0 ? ERROR(&run->error, result, "%s", jit_error(run->bridge.jit)) : 0;
}

static int name_functions(struct run *run) {
  const struct placed_function *functions = (const void *)run->functions.data;
  size_t count = run->functions.size / sizeof *functions;
  AUTO_FREE struct jit_name *names = calloc(count + 1, sizeof *names);
  if (!names)
    return ERROR(&run->error, -ENOMEM, "out of memory");
  for (size_t i = 0; i < count; i++)
    names[i] = (struct jit_name){functions[i].address, functions[i].size,
                                 name_that_fits(&run->objects, functions[i].name)};
  // Any call makes the executor publish the names. A capture that starts after that holds them
  // even if main exits at once.
  struct jit *jit = run->bridge.jit;
  uint64_t harmless;
  return from_jit(run, jit_name_code(jit, names, count)
                           ?: jit_get_symbol_address(jit, "getpid", &harmless)
                           ?: jit_call_void_void(jit, harmless));
}

static int link_objects(struct run *run) {
  struct bridge *bridge = &run->bridge;
  int result = check_machines(run);
  for (size_t i = 0; result == 0 && i < run->library_count; i++)
    result = from_jit(run, jit_load_library(bridge->jit, run->libraries[i]));
  if (result < 0 ||
      (result = linker_start(&run->linker, run->paths, run->path_count, &run->error)) < 0)
    return result;
  bridge->version = run->linker.version;
  bridge->in_fd = run->linker.in_fd;
  bridge->out_fd = run->linker.out_fd;
  bridge->stops_at_main = true;
  bridge->code_written = code_written;
  bridge->context = run;
  result = bridge_serve(bridge);
  linker_stop(&run->linker, bridge->main_address || result < 0);
  if (result < 0)
    return ERROR(&run->error, result, "%s", bridge->error.message);
  if (!bridge->main_address)
    return ERROR(&run->error, -ENOEXEC, "%s could not link the objects", run->linker.path);
  return name_functions(run);
}

// Ctrl-C stops the capture first, and then the code.
static void turn(void *context) {
  struct run *run = context;
  profiling_step(&run->profiling);
  if (run->interrupts && run->interrupts->signal && !run->is_cancelled) {
    run->is_cancelled = true;
    jit_cancel(run->bridge.jit);
  }
}

static int call_main(struct run *run) {
  struct jit *jit = run->bridge.jit;
  run->interrupts = interrupts_catch();
  client_give_up_on(run->client, &run->interrupts->insisted);
  int32_t value;
  int result =
      profiling_start(&run->profiling, run->client, jit_info(jit)->pid, &run->error)
          ?: from_jit(run, jit_call_main(jit, run->bridge.main_address, run->arguments, &value));
  profiling_stop(&run->profiling);
  return result < 0 ? FAILED : value & 0xff;
}

static int run_objects(const struct global_options *global, int argc, char **argv) {
  size_t most = (size_t)argc + 1;
  CLEANUP(run_free)
  struct run run = {.paths = calloc(most, sizeof(char *)),
                    .libraries = calloc(most, sizeof(char *)),
                    .arguments = calloc(most, sizeof(char *)),
                    .machines = calloc(most, sizeof(uint16_t)),
                    .options = {.relays_input = true, .turn = turn, .context = &run}};
  if (!run.paths || !run.libraries || !run.arguments || !run.machines)
    return command_fail("out of memory");
  int status = parse_options(&run, argc, argv);
  if (status != KEEP_GOING)
    return status;
  signal(SIGPIPE, SIG_IGN);
  if (read_objects(&run) < 0 || linker_find(&run.linker, &run.error) < 0 ||
      client_connect(global->address, global->token_file, &run.client, &run.error) < 0 ||
      jit_open(run.client, &run.options, &run.bridge.jit, &run.error) < 0)
    return command_fail("%s", run.error.message);

  status = link_objects(&run) < 0 ? FAILED : call_main(&run);
  status = run.is_cancelled ? 128 + run.interrupts->signal : jit_finish(run.bridge.jit, status);
  if (status == FAILED)
    status = command_fail("%s", run.error.message);
  int profile_status = profiling_write(&run.profiling, run.paths[0]);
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
  struct jit *jit;
  struct error error;
  if (jit_open(client, &(struct jit_options){0}, &jit, &error) < 0)
    return command_fail("%s", error.message);
  if (json)
    describe_info(jit_info(jit), json);
  else
    print_info(jit_info(jit));
  int status = jit_finish(jit, EXIT_SUCCESS);
  jit_free(jit);
  return status;
}

static int dispatch(const struct global_options *global, int argc, char **argv) {
  if (argc < 2)
    return command_usage_error("say what to do: run or info");
  if (strcmp(argv[1], "run") == 0)
    return run_objects(global, argc - 1, argv + 1);
  if (strcmp(argv[1], "info") == 0)
    return query_run(global, argc - 1, argv + 1, show_info, NULL);
  if (strcmp(argv[1], "-h") == 0 || strcmp(argv[1], "--help") == 0)
    return command_other_option('h', argv);
  return command_usage_error("'%s' is neither run nor info", argv[1]);
}

const struct command jit_command = {
    .name = "jit",
    .summary = "run objects on the agent's machine, confined, and profile them",
    .help = "Usage: sonde [-H ADDRESS] jit run [OPTIONS] OBJECT.o... [-- ARGUMENT...]\n"
            "       sonde [-H ADDRESS] jit info [--json]\n"
            "\n"
            "run links the objects here, with llvm-jitlink 14 or 19, and calls their main in a\n"
            "confined process on the agent's machine. It exits with main's status. Compile with\n"
            "`cc -O2 -fPIC -c`. info shows the target to compile for, and the limits there.\n"
            "\n"
            "      --profile FILE   also write a profile: .html, .svg, .folded, .pb.gz or .pprof\n"
            "  -F, --freq HZ        samples for each second of CPU time (default: 999)\n"
            "      --deadline TIME  end main after this long, such as 10, 500ms or 5m\n"
            "  -l, --library NAME   first load a library of the agent's machine, such as\n"
            "                       libz.so.1; may be repeated\n"
            "\n"
            "SONDE_LLVM=14 or 19 picks the linker. The agent needs --allow execute.\n",
    .run = dispatch,
};
