#include "base/clock.h"
#include "base/log.h"
#include "base/screen.h"
#include "base/text.h"
#include "cli/sampling.h"
#include "top/intake.h"
#include "top/table.h"
#include "top/terminal.h"
#include <errno.h>
#include <pthread.h>
#include <stdio.h>

// Limit: updates in one window. Past it: refused.
#define LIMIT_TOP_WINDOW_UPDATES 600
// Limit: the least `--delay`. Past it: less is refused.
#define LIMIT_TOP_DELAY_MIN_MS 100
// Limit: modules whose names are loaded. Past it: those with no recent sample are unloaded.
#define LIMIT_TOP_LOADED_MODULES 256
// Limit: modules ever seen. Past it: the capture starts afresh.
#define LIMIT_TOP_MODULES (64 * 1024)
// Limit: functions of language runtimes ever seen. Past it: the capture starts afresh.
#define LIMIT_TOP_FUNCTIONS (512 * 1024)

enum {
  OPTION_WINDOW = OPTION_FIRST_OWN,
  OPTION_SORT,

  DEFAULT_WINDOW_S = 5,
  RESIZE_CHECK_MS = 100,
  PRINTED_ROWS = 20,
  PRINTED_COLUMNS = 160,
  OTHER_SCREEN_LINES = 4, // the title, the summary, the heading and the keys
};

struct top {
  struct capture capture;
  uint64_t delay_ns, window_ns;
  size_t row_limit; // 0 for the default
  enum view_order order;

  struct intake intake;
  struct window window;
  struct view view;
  struct buffer title;
  uint64_t updated_ns, lost;
  bool has_screen, is_paused;
  size_t first_row;
};

static void top_free(struct top *top) {
  terminal_leave();
  capture_free(&top->capture);
  window_free(&top->window);
  view_free(&top->view);
  buffer_free(&top->title);
}

static int parse_option(void *context, int option, struct error *error) {
  struct top *top = context;
  uint64_t rows;
  bool is_by_total;
  switch (option) {
  case 'n':
    if (text_to_u64(optarg, INT32_MAX, &rows) < 0 || !rows)
      return ERROR(error, -EINVAL, "'%s' is not a number of rows above 0", optarg);
    top->row_limit = (size_t)rows;
    return 0;
  case 'd':
    return duration_parse(optarg, &top->delay_ns, error);
  case OPTION_WINDOW:
    return duration_parse(optarg, &top->window_ns, error);
  case OPTION_SORT:
    if (sort_order_parse(optarg, &is_by_total, error) < 0)
      return -EINVAL;
    top->order = is_by_total ? BY_TOTAL : BY_SELF;
    return 0;
  case OPTION_NO_INLINE:
  case OPTION_DEBUG_DIR:
    return symbol_option_parse(option, optarg, &top->capture.symbols, error);
  default:
    return sampling_option_parse(&top->capture, option, error);
  }
}

static int parse_options(struct top *top, int argc, char **argv) {
  static const struct option known[] = {
      SAMPLING_LONG_OPTIONS,
      {"rows", required_argument, NULL, 'n'},
      {"delay", required_argument, NULL, 'd'},
      {"window", required_argument, NULL, OPTION_WINDOW},
      {"sort", required_argument, NULL, OPTION_SORT},
      SYMBOL_LONG_OPTIONS,
      {"help", no_argument, NULL, 'h'},
      {0},
  };
  int status =
      command_parse_options(argc, argv, "+:hn:d:" SAMPLING_SHORT_OPTIONS, known, parse_option, top);
  if (status != KEEP_GOING || (status = sampling_check(&top->capture, argv)) != KEEP_GOING)
    return status;
  if (top->delay_ns < LIMIT_TOP_DELAY_MIN_MS * NS_PER_MS)
    return command_usage_error("--delay must be at least %d ms", LIMIT_TOP_DELAY_MIN_MS);
  uint64_t updates = (top->window_ns - 1) / top->delay_ns + 1;
  if (updates > LIMIT_TOP_WINDOW_UPDATES)
    return command_usage_error("--window can be at most %d times --delay",
                               LIMIT_TOP_WINDOW_UPDATES);
  top->window.length = (size_t)updates;
  return KEEP_GOING;
}

static int update(struct top *top) {
  uint64_t now_ns = clock_now_ns();
  AUTO_PROFILE struct profile *profile = intake_take(&top->intake, &top->capture);
  uint64_t lost = MAX(intake_lost(&top->intake, &top->capture), top->lost);
  int result = profile
                   ? window_add(&top->window, profile, now_ns - top->updated_ns, lost - top->lost)
                   : -ENOMEM;
  top->updated_ns = now_ns;
  top->lost = lost;
  if (result == 0 && !top->is_paused)
    result = view_take(&top->view, &top->window);
  view_sort(&top->view, top->order);
  return result;
}

static size_t screen_rows(const struct top *top) {
  size_t rows = MAX(terminal_size().rows, OTHER_SCREEN_LINES + 1U) - OTHER_SCREEN_LINES;
  return top->row_limit ? MIN(rows, top->row_limit) : rows;
}

static void draw(struct top *top) {
  size_t rows = screen_rows(top);
  top->first_row = MIN(top->first_row, top->view.count - MIN(top->view.count, rows));
  struct table_layout layout = {top->first_row, rows, terminal_size().columns, true, top->order};
  AUTO_BUFFER struct buffer lines = {0};
  AUTO_BUFFER struct buffer title = {0};
  buffer_printf(&title, "sonde top%s%s: %s", top->is_paused ? " [paused]" : "",
                top->intake.restarts ? " [restarted]" : "", buffer_text(&top->title));
  table_write_line(&layout, "1", buffer_text(&title), &lines);
  table_write(&layout, &top->view, top->lost, &lines);
  for (size_t row = MIN(rows, top->view.count) + OTHER_SCREEN_LINES; row < terminal_size().rows;
       row++)
    table_write_line(&layout, "", "", &lines);
  table_write_line(&layout, "2", "s by self   t by total   p pause   arrows scroll   q quit",
                   &lines);
  terminal_draw(&lines);
}

static void print(struct top *top) {
  struct table_layout layout = {.row_count = top->row_limit ? top->row_limit : PRINTED_ROWS,
                                .columns =
                                    top->has_screen ? terminal_size().columns : PRINTED_COLUMNS};
  AUTO_BUFFER struct buffer lines = {0};
  table_write(&layout, &top->view, top->lost, &lines);
  // Such as a pipe into head(1).
  if (puts(buffer_text(&lines)) < 0 || fflush(stdout) != 0) {
    run_stop(&top->capture.run);
    if (errno == EPIPE)
      clearerr(stdout);
  }
}

static void obey(struct top *top, int key) {
  size_t step = key == KEY_PAGE_UP || key == KEY_PAGE_DOWN ? screen_rows(top) : 1;
  switch (key) {
  case 's':
  case 't':
    top->order = key == 's' ? BY_SELF : BY_TOTAL;
    top->first_row = 0;
    view_sort(&top->view, top->order);
    break;
  case 'p':
  case ' ':
    top->is_paused = !top->is_paused;
    break;
  case 'k':
  case KEY_UP:
  case KEY_PAGE_UP:
    top->first_row -= MIN(top->first_row, step);
    break;
  case 'j':
  case KEY_DOWN:
  case KEY_PAGE_DOWN:
    top->first_row += step;
    break;
  case KEY_HOME:
    top->first_row = 0;
    break;
  case 'q':
  case 'Q':
    run_stop(&top->capture.run);
    break;
  default:
    break;
  }
}

static int watch(struct top *top) {
  top->updated_ns = top->capture.run.start_ns;
  for (;;) {
    uint64_t waited_ns = MIN(clock_now_ns() - top->updated_ns, top->delay_ns);
    uint64_t wait_ms = (top->delay_ns - waited_ns) / NS_PER_MS + 1;
    struct pollfd keys = {terminal_key_fd(), POLLIN};
    if (!capture_step(&top->capture, &keys,
                      (int)MIN(wait_ms, top->has_screen ? RESIZE_CHECK_MS : INT32_MAX)))
      return update(top);
    if (keys.revents)
      terminal_read();
    for (int key; (key = terminal_next_key());)
      obey(top, key);
    bool is_due = clock_now_ns() - top->updated_ns >= top->delay_ns;
    if (is_due && update(top) < 0)
      return -ENOMEM;
    if (is_due && !top->has_screen)
      print(top);
    if (top->has_screen && (terminal_needs_redraw() || is_due || keys.revents))
      draw(top);
  }
}

static const struct capture *starting;

// A command would write over the screen and take its keys. The transport is forked before there is
// a client, and keeps its standard error.
static void after_fork(void) {
  if (starting && starting->run.client)
    terminal_disconnect_streams(STDIN_FILENO);
}

static int start(struct top *top, const struct global_options *global) {
  struct capture *capture = &top->capture;
  if (top->has_screen)
    pthread_atfork(NULL, NULL, after_fork);
  starting = capture;
  struct error error;
  int result = capture_start(capture, global->address, global->token_file, &error);
  starting = NULL;
  if (result < 0)
    return command_fail("%s", error.message);
  AUTO_BUFFER struct buffer target = {0};
  target_describe(&capture->request.target, capture->command, &target);
  buffer_printf(&top->title, "%s of %s",
                capture->started.wall_clock ? "wall clock" : capture->started.event,
                buffer_text(&target));
  if (top->title.size && !top->title.failed)
    text_make_printable((char *)buffer_text(&top->title));
  if (capture->started.notice[0])
    log_info("%s", capture->started.notice);
  if (!top->has_screen)
    log_info("sampling %s", buffer_text(&top->title));
  int status = run_release(&capture->run);
  if (status)
    return status;
  top->has_screen = top->has_screen && terminal_enter() == 0;
  return KEEP_GOING;
}

static int run(const struct global_options *global, int argc, char **argv) {
  CLEANUP(top_free)
  struct top top = {
      .capture.symbols = {.source_lines = true, .inlined_frames_only = true},
      .delay_ns = NS_PER_S,
      .window_ns = DEFAULT_WINDOW_S * NS_PER_S,
      .intake.limits = {LIMIT_TOP_LOADED_MODULES, LIMIT_TOP_MODULES, LIMIT_TOP_FUNCTIONS},
      .has_screen = screen_is_at(STDOUT_FILENO),
  };
  int status = parse_options(&top, argc, argv);
  if (status != KEEP_GOING || (status = start(&top, global)) != KEEP_GOING)
    return status;
  int result = watch(&top);
  terminal_leave();
  if (result < 0)
    return command_fail("out of memory");
  print(&top);
  capture_show_notices(&top.capture);
  if (top.capture.call.result < 0)
    log_error("%s", top.capture.call.error.message);
  else if (client_saw_shutdown(top.capture.run.client))
    log_info("the agent is shutting down");
  else if (strcmp(capture_totals(&top.capture)->end_reason, "exit") == 0)
    log_info("the target has exited");
  return run_finish(&top.capture.run, capture_totals(&top.capture)->end_reason, EXIT_SUCCESS);
}

const struct command top_command = {
    .name = "top",
    .summary = "watch a target's hottest functions, live",
    .help =
        "Usage: sonde [-H ADDRESS] top [OPTIONS] TARGET\n"
        "\n"
        "Shows the functions with the most samples in the last few seconds. Self counts\n"
        "a function's own code, and total adds what it calls. When the output is not a\n"
        "terminal, a plain table is printed at each update.\n"
        "\n"
        "Keys: s and t sort by self and total, p pauses, the arrows scroll, q quits.\n"
        "\n"
        "  -n, --rows N         show at most this many (default: a screenful, or 20)\n"
        "  -d, --delay TIME     between updates (default: 1)\n"
        "      --window TIME    how far back the shares reach (default: 5)\n"
        "      --sort ORDER     self (the default) or total\n" SAMPLING_HELP
        "      --no-inline      count inlined code as the function that holds it\n" DEBUG_DIR_HELP
        "\n" TARGET_HELP,
    .run = run,
};
