// The round trip of a breakpoint: from one hit, through whoever drives the debugger, to the next.
// The target times itself, so that no debugger's start counts.
#include "base/clock.h"
#include "base/sibling.h"
#include "bench/suite.h"
#include "debug/debugger.h"
#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>

enum {
  HITS_PER_SECOND = 2000,
  POLL_MS = 100,
};

enum driver {
  DRIVER_SERVICE,
  DRIVER_BRIDGE,
  DRIVER_GDBSERVER,
  DRIVER_COUNT,
};

static const char *const rows[DRIVER_COUNT] = {"libsonde and sonded", "gdb, sonde gdb and sonded",
                                               "gdb and gdbserver"};
static const struct bench_measure round_trip = {"round_trip_us", "round trip", BENCH_MICROSECONDS};
static const struct bench_measure ratio = {"ratio", "time over gdbserver's", BENCH_RATIO};

// Shared with the target.
struct trial {
  unsigned hits;
  uint32_t code; // the start of stop_here, until it has a breakpoint
  uint64_t elapsed_ns;
};

struct suite {
  struct bench_table *times, *ratios;
  struct trial *trial;
  size_t driver_count, measured;
  double round_trips_us[DRIVER_COUNT];
};

static __attribute__((noinline, aligned(4))) void stop_here(void) {
  __asm__ volatile("nop");
}

static uint32_t first_code(void) {
  return *(const volatile uint32_t *)stop_here;
}

static int target_run(void *context) {
  struct trial *trial = context;
  prctl(PR_SET_PTRACER, getppid());
  while (first_code() == trial->code)
    usleep(1000);
  stop_here();
  uint64_t start_ns = clock_now_ns();
  for (unsigned i = 0; i < trial->hits; i++)
    stop_here();
  trial->elapsed_ns = clock_now_ns() - start_ns;
  return 0;
}

static int service_drive(struct debugger *debugger, pid_t pid) {
  sonde_DebugBreakpoint breakpoint = {.address = (uintptr_t)stop_here};
  int result = debugger_attach(debugger, (uint32_t)pid);
  if (result == 0)
    result =
        debugger_call(debugger, sonde_DebugMethod_DEBUG_ADD_BREAKPOINT, &breakpoint, &breakpoint);
  struct debug_event event;
  for (event.type = sonde_DebugRecord_DEBUG_RECORD_STOPPED; result == 0 && !debugger->is_over;) {
    if (event.type == sonde_DebugRecord_DEBUG_RECORD_STOPPED)
      result =
          debugger_call(debugger, sonde_DebugMethod_DEBUG_RESUME, &(sonde_DebugThreads){0}, NULL);
    while (result == 0 && !debugger_next_event(debugger, &event) && !debugger->is_over)
      debugger_poll(debugger, NULL, POLL_MS);
  }
  return result;
}

static int run_service(struct bench *bench, pid_t pid, struct error *error) {
  AUTO_BENCH_AGENT struct bench_agent agent = {0};
  int result = bench_agent_start(bench, &agent, NULL, error);
  if (result < 0)
    return result;
  CLEANUP(debugger_free) struct debugger debugger = {agent.client, .symbols.source_lines = true};
  result = service_drive(&debugger, pid);
  *error = debugger.error;
  return result;
}

// gdb gives its command to a shell, so the path travels in the environment.
static int run_gdb(struct bench *bench, enum driver driver, pid_t pid, struct error *error) {
  char variable[PATH_MAX + 16], remote[96], place[48];
  snprintf(variable, sizeof variable, "SONDE=%s", bench->sonde);
  snprintf(remote, sizeof remote, "target remote | %s %d",
           driver == DRIVER_BRIDGE ? "\"$SONDE\" gdb -p" : "gdbserver --attach -", pid);
  snprintf(place, sizeof place, "break *%p", (void *)stop_here);
  AUTO_BENCH_PROCESS struct bench_process gdb = {0};
  return bench_run(bench, &gdb,
                   BENCH_COMMAND("env", "-u", "SONDE_HOST", variable, "gdb", "-nx", "-batch",
                                 "-readnever", "-ex", "set sysroot /", "-ex", remote, "-ex", place,
                                 "-ex", "ignore 1 2000000000", "-ex", "continue"),
                   error);
}

static int run_case(struct bench *bench, size_t driver, void *context, struct error *error) {
  struct suite *suite = context;
  struct trial *trial = suite->trial;
  *trial = (struct trial){(unsigned)(bench->seconds * HITS_PER_SECOND) + 1, first_code()};
  AUTO_BENCH_PROCESS struct bench_process target = {.function = target_run, .context = trial};
  int result = bench_start(bench, &target, BENCH_COMMAND("target"), error);
  if (result == 0)
    result = driver == DRIVER_SERVICE ? run_service(bench, target.pid, error)
                                      : run_gdb(bench, (enum driver)driver, target.pid, error);
  if (result < 0)
    return result;
  if (!trial->elapsed_ns)
    return ERROR(error, -EIO, "%s did not run the target to its end", rows[driver]);
  suite->round_trips_us[driver] = (double)trial->elapsed_ns / 1e3 / trial->hits;
  bench_record(suite->times, rows[driver], &round_trip, suite->round_trips_us[driver]);
  if (suite->ratios && ++suite->measured % DRIVER_COUNT == 0)
    for (size_t i = 0; i < DRIVER_GDBSERVER; i++)
      bench_record_at_most(suite->ratios, rows[i], &ratio,
                           suite->round_trips_us[i] / suite->round_trips_us[DRIVER_GDBSERVER], 1);
  return 0;
}

static int run(struct bench *bench, struct error *error) {
  struct suite suite = {bench_table(bench, "breakpoints", "From one breakpoint hit to the next")};
  suite.driver_count = !program_is_installed("gdb")         ? DRIVER_BRIDGE
                       : !program_is_installed("gdbserver") ? DRIVER_GDBSERVER
                                                            : DRIVER_COUNT;
  if (suite.driver_count == DRIVER_COUNT)
    suite.ratios = bench_table(bench, "breakpoint_targets", "Breakpoints beside gdbserver");
  else
    bench_note(suite.times, "Install gdb and gdbserver for the comparison.");
  bench_note(suite.times, "sonded unwinds the thread's whole stack at every hit.");
  suite.trial =
      mmap(NULL, sizeof *suite.trial, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (suite.trial == MAP_FAILED)
    return ERROR(error, -ENOMEM, "out of memory");
  int result = bench_rounds(bench, suite.driver_count, run_case, &suite, error);
  munmap(suite.trial, sizeof *suite.trial);
  return result;
}

const struct bench_suite debug_suite = {
    .name = "debug",
    .summary = "breakpoint round trips, beside gdbserver",
    .run = run,
};
