#include "backends/perftool/command_line.h"
#include "backends/perftool/event_list.h"
#include "backends/perftool/pipe_format.h"
#include "backends/perftool/standard_error.h"
#include "sonde/backend.h"
#include <criterion/criterion.h>
#include <errno.h>

static struct error error;

static bool pmu_exists(const char *name) {
  return strcmp(name, "cpu") == 0 || strcmp(name, "uprobe") == 0;
}

static void expect_events(const char *const *lists, int expected) {
  for (; *lists; lists++)
    cr_expect_eq(event_list_check(*lists, pmu_exists, &error), expected, "%s", *lists);
}

#define EXPECT_EVENTS(expected, ...)                                                               \
  expect_events((const char *const[]){__VA_ARGS__, NULL}, expected)

Test(events, the_usual_forms_pass) {
  EXPECT_EVENTS(0, "cycles", "cycles:upp,L1-dcache-load-misses", "r01c2", "cpu_clk_unhalted.core",
                "{cycles,instructions:u}:S,faults", "cpu//", "cpu/mem-loads,ldlat=30/P",
                "cpu/event=0x3c,umask=0/u,cs");
}

Test(events, tracepoints_are_told_apart) {
  EXPECT_EVENTS(1, "sched:sched_switch", "cycles,sched:*", "{cs,kmem:kfree:k}", "x:Pump");
}

Test(events, nothing_can_name_a_file) {
  EXPECT_EVENTS(-EINVAL, "a.c", "a.o", "a.obj", "a.bpf", "A.O", "a.o.b", "a.c:u", "cs,a.o", "{a.o}",
                "a.o/x=1/", "cpu/a.o/", "sched:a.c", "/tmp/a", "./a", "../a", "a..b", "cpu/../x/",
                "tmp/a/", "%sdt_a:b", "cpu/name='a'/", "cpu/@sink/");
}

Test(events, nothing_can_be_an_option_or_another_word) {
  EXPECT_EVENTS(-EINVAL, "", "-a", "--output=x", "cs,-a", "cs -a", "cs\n", "cs;id", "$(id)", "cs,",
                "{cs", "cs}", "{{cs}}", "cpu/", "cpu/x=/", "cs:", "a:b:c:d");
}

Test(events, nothing_can_probe_code_load_bpf_or_copy_stacks) {
  EXPECT_EVENTS(-EINVAL, "uprobe/config1=1/", "upro/config1=1/", "u*/config1=1/", "mem:0x1000",
                "mem:4096:w", "cycles:b", "cycles:uR", "cpu//b", "cpu/call-graph=dwarf/",
                "cpu/call-graph/", "cpu/stack-size=8192/", "cycles/call-graph=dwarf/");
}

Test(request, stack_copies_and_tracepoints_need_their_rights) {
  sonde_PerfRequest request = {.call_graph = sonde_PerfCallGraph_PERF_CALL_GRAPH_DWARF};
  cr_assert_eq(perf_request_check(&request, ~(uint32_t)SONDE_RIGHT_DEBUG, pmu_exists, &error),
               -EACCES);
  cr_assert_eq(perf_request_check(&request, SONDE_RIGHT_DEBUG, pmu_exists, &error), 0);
  request = (sonde_PerfRequest){.events = "sched:sched_switch"};
  cr_assert_eq(perf_request_check(&request, ~(uint32_t)SONDE_RIGHT_TRACE, pmu_exists, &error),
               -EACCES);
  cr_assert_eq(perf_request_check(&request, SONDE_RIGHT_TRACE, pmu_exists, &error),
               EVENTS_HAVE_TRACEPOINT);
}

Test(request, only_samples_of_a_programs_data_need_the_debug_right) {
  EXPECT_EVENTS(EVENTS_HAVE_TRACEPOINT | EVENTS_COPY_MEMORY, "syscalls:sys_enter_write", "*:*",
                "cs,sys*:*shmdt:u", "{syscalls:sys_enter_*,cs}");
  EXPECT_EVENTS(EVENTS_HAVE_TRACEPOINT, "syscalls:sys_exit_*", "syscalls:sys_enter_openat",
                "raw_syscalls:*");
  sonde_PerfRequest request = {.events = "syscalls:*"};
  cr_assert_eq(perf_request_check(&request, SONDE_RIGHT_TRACE, pmu_exists, &error), -EACCES);
  cr_assert_gt(
      perf_request_check(&request, SONDE_RIGHT_TRACE | SONDE_RIGHT_DEBUG, pmu_exists, &error), 0);
  request.tool = sonde_PerfTool_PERF_TOOL_STAT;
  cr_assert_gt(perf_request_check(&request, SONDE_RIGHT_TRACE, pmu_exists, &error), 0);
}

Test(request, values_out_of_range_are_refused) {
  static const sonde_PerfRequest requests[] = {
      {.tool = (sonde_PerfTool)3},
      {.tool = (sonde_PerfTool)-1},
      {.call_graph = (sonde_PerfCallGraph)-1},
      {.stack_bytes = 8192},
      {.call_graph = sonde_PerfCallGraph_PERF_CALL_GRAPH_DWARF, .stack_bytes = 65536},
      {.hz = 1, .period = 1},
      {.duration_ns = UINT64_MAX},
      {.grace_ms = LIMIT_PERF_GRACE_MS + 1},
      {.interval_ms = 1},
      {.tool = sonde_PerfTool_PERF_TOOL_STAT, .hz = 1},
  };
  for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
    cr_expect_eq(perf_request_check(&requests[i], UINT32_MAX, pmu_exists, &error), -EINVAL, "%zu",
                 i);
}

static void expect_command_line(const sonde_PerfRequest *request, const struct target *target,
                                const char *expected) {
  AUTO_BUFFER struct buffer line = {0};
  perf_command_line(request, target, "-a b", true, &line);
  for (size_t i = 0; i < line.size; i++)
    line.data[i] = line.data[i] ? line.data[i] : '|';
  cr_assert_str_eq(buffer_text(&line), expected);
}

Test(command_line, a_cgroup_stays_one_value_and_comes_after_every_event) {
  static const struct target target = {.kind = TARGET_CGROUP, .cpus = {{0x5}}};
  expect_command_line(
      &(sonde_PerfRequest){sonde_PerfTool_PERF_TOOL_STAT, .target.cpus = "0,2", .events = "cs,r1"},
      &target,
      "perf|--no-pager|stat|--log-fd=1|--control=fd:3,4|--event=cs,r1|--all-cpus|--cpu=0,2|"
      "--cgroup=-a b|");
}

// perf mem has short options of its own, such as -p and -t, that mean something else.
Test(command_line, perf_mem_gets_long_options_and_threads_without_their_processes) {
  static const struct target target = {
      .processes = {{.pid = 5}}, .process_count = 1, .tids = {6, 7}, .tid_count = 2};
  expect_command_line(&(sonde_PerfRequest){sonde_PerfTool_PERF_TOOL_MEM, .period = 9}, &target,
                      "perf|--no-pager|mem|record|--output=-|--no-bpf-event|--no-buildid-cache|"
                      "--buildid-mmap|--count=9|--control=fd:3,4|--tid=6,7|--no-inherit|");
}

Test(standard_error, becomes_one_printable_line_of_bounded_length) {
  static const char text[] = "Error:\nno  such\n\tthing\033\n[ perf record: Woken up 1 times ]\n"
                             " Usage: perf\n  -e\n";
  struct standard_error errors = {0};
  standard_error_add(&errors, text, strlen(text));
  char line[32];
  standard_error_summarize(&errors, line, sizeof line);
  cr_assert_str_eq(line, "no such thing?");
  for (size_t i = 0; i < LIMIT_PERF_STANDARD_ERROR_BYTES; i++)
    standard_error_add(&errors, text, strlen(text));
  standard_error_summarize(&errors, line, 11);
  cr_assert_str_eq(line, "no such...");
}

Test(pipe_format, data_is_cut_only_after_a_record_and_its_payload) {
  // The header; a sample; tracing data with 8 more bytes; AUX data with 16; a record of size 0.
  static const uint64_t words[] = {
      1, 16, 9 | 16ULL << 48, 0, 66 | 16ULL << 48, 8, 0, 71 | 16ULL << 48, 16, 0, 0, 9, 0};
  static const size_t ends[] = {0, 16, 32, 56, 88, SIZE_MAX};
  for (size_t size = 0, end = 0, whole = 0; size <= sizeof words; size++) {
    end += size == ends[end + 1];
    whole = pipe_format_whole_size((const uint8_t *)words, size, whole);
    cr_assert_eq(whole, ends[end], "%zu", size);
    cr_assert_eq(pipe_format_whole_size((const uint8_t *)words, size, 0), whole);
  }
}

Test(request, a_unit_can_keep_to_some_cpus_and_a_process_cannot) {
  sonde_PerfRequest request = {sonde_PerfTool_PERF_TOOL_STAT, .target = {.cpus = "0", .unit = "a"}};
  cr_expect_eq(perf_request_check(&request, 0, NULL, &error), 0);
  request.target = (sonde_Target){.cpus = "0", .pids_count = 1, .pids = {1}};
  cr_expect_eq(perf_request_check(&request, 0, NULL, &error), -EINVAL);
}
