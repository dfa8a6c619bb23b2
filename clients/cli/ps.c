#include "base/array.h"
#include "base/clock.h"
#include "base/table.h"
#include "base/text.h"
#include "cli/query.h"
#include "lib/processes.h"
#include <errno.h>
#include <stdio.h>
#include <sys/ioctl.h>

enum {
  INTERVAL_MS = 300
};

struct row {
  sonde_Process process;
  double cpu_percent;
};

struct listing {
  struct row *rows;
  size_t count, capacity;
  uint64_t time_ns;
};

static void listing_free(struct listing *listing) {
  free(listing->rows);
}

static int add_row(void *context, const sonde_Process *process) {
  struct listing *listing = context;
  if (ARRAY_RESERVE(listing->rows, listing->capacity, listing->count + 1) < 0)
    return -ENOMEM;
  listing->rows[listing->count++] = (struct row){*process};
  return 0;
}

static int listing_fetch(struct client *client, struct listing *listing) {
  struct error error;
  listing->time_ns = clock_now_ns();
  return processes_list(client, add_row, listing, &error) < 0 ? command_fail("%s", error.message)
                                                              : EXIT_SUCCESS;
}

static int compare_rows(const void *first, const void *second) {
  const struct row *a = first, *b = second;
  if (a->cpu_percent != b->cpu_percent)
    return a->cpu_percent < b->cpu_percent ? 1 : -1;
  if (a->process.cpu_ns != b->process.cpu_ns)
    return a->process.cpu_ns < b->process.cpu_ns ? 1 : -1;
  return (a->process.pid > b->process.pid) - (a->process.pid < b->process.pid);
}

static void listing_rank(struct listing *now, struct listing *before) {
  struct table earlier = {0};
  for (size_t i = 0; i < before->count; i++)
    table_put(&earlier, before->rows[i].process.pid, &before->rows[i].process);
  for (size_t i = 0; i < now->count; i++) {
    struct row *row = &now->rows[i];
    const sonde_Process *was = table_get(&earlier, row->process.pid);
    uint64_t used_ns =
        row->process.cpu_ns - (was && was->cpu_ns <= row->process.cpu_ns ? was->cpu_ns : 0);
    row->cpu_percent = 100.0 * (double)used_ns / (double)(now->time_ns - before->time_ns);
  }
  table_free(&earlier);
  if (now->count)
    qsort(now->rows, now->count, sizeof *now->rows, compare_rows);
}

static void print_table(const struct listing *listing) {
  struct winsize terminal = {0};
  ioctl(STDOUT_FILENO, TIOCGWINSZ, &terminal);
  printf("%7s %6s %5s %9s %7s %7s %s %-15s %s\n", "PID", "UID", "%CPU", "CPU-S", "RSS-MIB",
         "THREADS", "S", "NAME", "COMMAND");
  for (size_t i = 0; i < listing->count; i++) {
    sonde_Process process = listing->rows[i].process;
    int used =
        printf("%7u %6u %5.0f %9.1f %7.1f %7u %s %-15s ", process.pid, process.uid,
               listing->rows[i].cpu_percent, (double)process.cpu_ns / 1e9,
               (double)process.rss_bytes / MIB, process.threads, process.state, process.comm);
    if (terminal.ws_col && used + (int)strlen(process.command) > terminal.ws_col) {
      process.command[MAX(terminal.ws_col - used, 0)] = 0;
      text_make_printable(process.command);
    }
    puts(process.command);
  }
}

static void build_json(const struct listing *listing, struct json_builder *json) {
  json->root = json_object_new_array();
  for (size_t i = 0; i < listing->count; i++) {
    const sonde_Process *process = &listing->rows[i].process;
    json_object *row = json_add(json, json->root, NULL, json_object_new_object());
    json_add_number(json, row, "pid", process->pid);
    json_add_number(json, row, "parent_pid", process->parent_pid);
    json_add_number(json, row, "uid", process->uid);
    json_add_text(json, row, "comm", process->comm);
    json_add_text(json, row, "command", process->command);
    json_add_text(json, row, "state", process->state);
    json_add_number(json, row, "threads", process->threads);
    json_add_number(json, row, "cpu_percent", (uint64_t)(listing->rows[i].cpu_percent + 0.5));
    json_add_number(json, row, "cpu_ns", process->cpu_ns);
    json_add_number(json, row, "rss_bytes", process->rss_bytes);
  }
}

static int show_processes(struct client *client, struct json_builder *json) {
  CLEANUP(listing_free) struct listing before = {0};
  CLEANUP(listing_free) struct listing now = {0};
  int status = listing_fetch(client, &before);
  if (status)
    return status;
  poll(NULL, 0, INTERVAL_MS);
  status = listing_fetch(client, &now);
  if (status)
    return status;
  listing_rank(&now, &before);
  if (json)
    build_json(&now, json);
  else
    print_table(&now);
  return EXIT_SUCCESS;
}

static int run(const struct global_options *global, int argc, char **argv) {
  return query_run(global, argc, argv, show_processes, NULL);
}

const struct command ps_command = {
    .name = "ps",
    .summary = "list the processes on the agent's machine, busiest first",
    .help = "Usage: sonde [-H ADDRESS] ps [--json]\n\n"
            "Lists the processes on the agent's machine, by their CPU use over the next 0.3 s.\n",
    .run = run,
};
