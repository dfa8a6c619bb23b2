#include "formats/wait_listing.h"

#include "base/clock.h"
#include "base/text.h"
#include "formats/flat_profile.h"
#include "profile/amount.h"
#include "profile/meanwhile.h"
#include "profile/ranking.h"
#include <errno.h>
#include <stdio.h>

enum {
  LABEL_COLUMNS = 13,
  LENGTH_COLUMNS = 9,
  STACK_LINES = 2,
  IDLE_ROWS = 3,
  NOTABLE_RUNNABLE_MS = 1,
};

struct lister {
  const struct profile *profile;
  const struct wait_listing_options *options;
  struct buffer *out;
  struct wait_groups groups;
  struct meanwhile meanwhile;
  struct stack_frames frames;
  bool spans_days;
};

static void lister_free(struct lister *lister) {
  wait_groups_free(&lister->groups);
  meanwhile_free(&lister->meanwhile);
  stack_frames_free(&lister->frames);
}

static struct amount time_text(uint64_t time_ns) {
  return amount_in("nanoseconds", (double)time_ns);
}

static struct amount count_text(uint64_t count) {
  return amount_in("count", (double)count);
}

static const char *plural(uint64_t count) {
  return count == 1 ? "" : "s";
}

// In local time, to the millisecond.
static struct amount clock_text(uint64_t unix_ns, bool has_day) {
  struct tm at = {0};
  char day[32] = "";
  localtime_r(&(time_t){(time_t)(unix_ns / NS_PER_S)}, &at);
  strftime(day, sizeof day, "%F ", &at);
  struct amount text;
  snprintf(text.text, sizeof text.text, "%s%02d:%02d:%02d.%03u", has_day ? day : "", at.tm_hour,
           at.tm_min, at.tm_sec, (unsigned)(unix_ns / NS_PER_MS % 1000));
  return text;
}

static size_t column_of(const struct buffer *out) {
  const uint8_t *line = out->size ? memrchr(out->data, '\n', out->size) : NULL;
  size_t column = 0;
  for (; line && ++line < out->data + out->size;)
    column += (*line & 0xc0) != 0x80;
  return column;
}

static bool says_little(struct stack_judge *judge, const struct stack_frame *frame) {
  return !stack_judge_is_own(judge, frame) &&
         (frame->code == PROFILE_CODE_KERNEL || name_is_offset(frame->name) ||
          stack_judge_is_plumbing(judge, frame));
}

// Of a stack with none of the program's own frames: all of user space from what names the wait, or
// else the kernel's without its scheduler.
static void keep_system_gist(struct stack_judge *judge, struct stack_frames *frames) {
  struct stack_frame *all = frames->all;
  size_t first = 0, end = frames->count;
  while (first < end && all[first].code == PROFILE_CODE_KERNEL)
    first++;
  if (first < end)
    first = MAX(first, stack_judge_verdict(judge, frames, false).named_by);
  else
    for (size_t i = first = 0; i + 1 < end; i++)
      first = strstr(all[i].name, "wake") || strstr(all[i].name, "schedule") ? i + 1 : first;
  while (first + 1 < end && text_starts_with(all[first].name, "__"))
    first++;
  while (end > first + 1 && name_starts_threads(all[end - 1].name))
    end--;
  for (frames->count = 0; first < end; first++)
    all[frames->count++] = all[first];
}

// Leaves the frames from the call by which the program waits or wakes, out to its thread's first
// function.
static void keep_gist(struct stack_judge *judge, struct stack_frames *frames) {
  struct stack_frame *all = frames->all;
  size_t own = SIZE_MAX, call = SIZE_MAX, end = 0;
  for (size_t i = 0; i < frames->count; i++) {
    bool is_own = stack_judge_is_own(judge, &all[i]);
    own = is_own ? MIN(own, i) : own;
    bool names_inner = i && call == i - 1 && text_starts_with(all[call].name, "__") &&
                       !name_is_offset(all[i].name);
    if (i < own && (names_inner || !says_little(judge, &all[i])))
      call = i;
    // What calls a script's outermost function is its runtime.
    if (is_own &&
        (!end || all[i].code == PROFILE_CODE_RUNTIME || all[end - 1].code != PROFILE_CODE_RUNTIME))
      end = i + 1;
  }
  if (!end) {
    keep_system_gist(judge, frames);
    return;
  }
  frames->count = 0;
  for (size_t i = MIN(call, own); i < end; i++)
    if (i == call || !says_little(judge, &all[i]))
      all[frames->count++] = all[i];
}

static void append_gist(struct lister *lister, uint32_t stack, size_t lines) {
  struct buffer *out = lister->out;
  size_t columns = lister->options->columns;
  stack_frames_read(&lister->frames, lister->profile, stack);
  keep_gist(lister->groups.judge, &lister->frames);
  buffer_append_text(out, lister->frames.count ? "" : "(no stack)");
  for (size_t i = 0; i < lister->frames.count; i++) {
    const char *name = lister->frames.all[i].name;
    bool fits = !i || column_of(out) + text_count_characters(name) + strlen(" <  < ...") <= columns;
    if (!fits && !--lines) {
      buffer_append_text(out, " < ...");
      break;
    }
    if (!fits)
      buffer_printf(out, "\n%*s", LABEL_COLUMNS - 1, "");
    size_t size = text_prefix_size(name, columns - LABEL_COLUMNS - strlen("< ..."));
    buffer_printf(out, "%s%.*s%s", i ? " < " : "", (int)size, name, name[size] ? "..." : "");
  }
}

static void append_stack(struct lister *lister, uint32_t stack) {
  if (!lister->options->shows_whole_stacks) {
    append_gist(lister, stack, STACK_LINES);
    return;
  }
  stack_frames_read(&lister->frames, lister->profile, stack);
  for (size_t i = 0; i < lister->frames.count; i++) {
    const struct stack_frame *frame = &lister->frames.all[i];
    buffer_printf(lister->out, "\n%*s%s  %s", LABEL_COLUMNS + 2, "", frame->name,
                  *frame->file ? frame->file : frame->module);
    if (*frame->file && frame->line)
      buffer_printf(lister->out, ":%u", frame->line);
  }
}

static void append_label(struct lister *lister, const char *label) {
  buffer_printf(lister->out, "\n  %-*s", LABEL_COLUMNS - 2, label);
}

static void append_thread(struct lister *lister, uint32_t index) {
  buffer_append_text(lister->out, thread_label(lister->profile, index).text);
}

static void append_waker(struct lister *lister, const char *label,
                         const struct profile_wait *wait) {
  static const char *const causes[_sonde_WaitCause_ARRAYSIZE] = {
      [sonde_WaitCause_WAIT_CAUSE_THREAD] = "a thread",
      [sonde_WaitCause_WAIT_CAUSE_OUTSIDE] = "a thread outside the target",
      [sonde_WaitCause_WAIT_CAUSE_INTERRUPT] = "an interrupt",
      [sonde_WaitCause_WAIT_CAUSE_TIMER] = "a timer",
  };
  if (!causes[wait->cause])
    return;
  append_label(lister, label);
  if (wait->waker_thread == PROFILE_NONE) {
    buffer_append_text(lister->out, causes[wait->cause]);
  } else {
    append_thread(lister, wait->waker_thread);
    buffer_append_text(lister->out, wait->cause == sonde_WaitCause_WAIT_CAUSE_OUTSIDE
                                        ? ", outside the target"
                                        : "");
  }
  if (wait->waker_stack != PROFILE_NONE &&
      (wait->cause == sonde_WaitCause_WAIT_CAUSE_THREAD || lister->options->shows_whole_stacks)) {
    buffer_append_text(lister->out, lister->options->shows_whole_stacks ? "" : " in ");
    append_stack(lister, wait->waker_stack);
  }
}

// Over all of the group's waits that were ended from the same place as its longest.
static void append_meanwhile(struct lister *lister, const struct wait_group *group) {
  const struct wait_groups *groups = &lister->groups;
  const uint32_t *members = groups->members + group->first;
  CLEANUP(table_free) struct table added = {0};
  uint64_t site =
      stack_site(groups->sites, groups->waits[groups->notes[members[0]].origin].waker_stack);
  lister->meanwhile.count = 0;
  for (uint32_t i = 0; i < group->count; i++) {
    uint32_t origin = groups->notes[members[i]].origin;
    if (stack_site(groups->sites, groups->waits[origin].waker_stack) != site ||
        table_get(&added, origin))
      continue;
    lister->out->failed |= table_put(&added, origin, lister) < 0;
    meanwhile_add(&lister->meanwhile, &groups->waits[origin]);
  }
  struct meanwhile_summary summary = meanwhile_summarize(&lister->meanwhile);
  if (summary.stack == PROFILE_NONE)
    return;
  append_label(lister, "meanwhile");
  bool is_whole = lister->options->shows_whole_stacks;
  char evidence[128];
  snprintf(evidence, sizeof evidence, " (%.0f%% of %.30s sample%s)", 100 * summary.share,
           count_text(summary.count).text, plural(summary.count));
  buffer_printf(lister->out, "%s%s", summary.state, is_whole ? evidence : " in ");
  append_stack(lister, summary.stack);
  if (!is_whole && column_of(lister->out) + strlen(evidence) > lister->options->columns)
    buffer_printf(lister->out, "\n%*s", LABEL_COLUMNS - 1, "");
  buffer_append_text(lister->out, is_whole ? "" : evidence);
}

static void append_group(struct lister *lister, const struct wait_group *group) {
  const struct wait_groups *groups = &lister->groups;
  struct buffer *out = lister->out;
  uint32_t index = groups->members[group->first], origin = groups->notes[index].origin;
  const struct profile_wait *wait = &groups->waits[index];
  bool is_for_cpu = wait_kind_is_for_cpu(group->kind);
  bool is_after_wake = is_for_cpu && wait->state != sonde_ThreadState_THREAD_RUNNABLE;
  struct amount longest = time_text(group->longest_ns);
  uint64_t start_ns = is_after_wake ? profile_wait_end(wait) : wait->start_unix_ns;
  buffer_printf(
      out, "%s%*s%s %7s %9s  %-18s", longest.text,
      (int)(LENGTH_COLUMNS - MIN(text_count_characters(longest.text), LENGTH_COLUMNS - 1U)), "",
      clock_text(start_ns, lister->spans_days).text, count_text(group->count).text,
      time_text(group->total_ns).text, wait_kind_phrase(group->kind));
  append_thread(lister, wait->thread);
  if (group->thread_count > 1)
    buffer_printf(out, " and %u more", group->thread_count - 1);
  append_label(lister, group->class == WAIT_IS_IDLE ? "idle in" : "waited in");
  append_stack(lister, wait->stack);
  unsigned cut =
      wait->flags & (is_after_wake ? WAIT_IS_UNFINISHED : WAIT_BEGAN_EARLIER | WAIT_IS_UNFINISHED);
  if (cut) {
    append_label(lister, "at least");
    buffer_append_text(out, cut == WAIT_BEGAN_EARLIER   ? "it began before the capture"
                            : cut == WAIT_IS_UNFINISHED ? "it was still waiting at the end"
                                                        : "it lasted through the whole capture");
  }
  if (!is_for_cpu && wait->runnable_ns >= NOTABLE_RUNNABLE_MS * NS_PER_MS) {
    append_label(lister, "and then");
    buffer_printf(
        out, "%s for %s", time_text(wait->runnable_ns).text,
        wait_kind_phrase(wait->flags & WAIT_WAS_THROTTLED ? WAIT_FOR_QUOTA : WAIT_FOR_CPU));
  }
  if (!is_for_cpu) {
    append_waker(lister, "woken by", wait);
    if (origin != index)
      append_waker(lister, "held by", &groups->waits[origin]);
    append_meanwhile(lister, group);
  }
  buffer_append_text(out, "\n\n");
}

static void append_idle(struct lister *lister, uint32_t first) {
  const struct wait_groups *groups = &lister->groups;
  uint64_t waits = 0;
  for (uint32_t i = first; i < groups->count; i++)
    waits += groups->all[i].count;
  buffer_printf(lister->out, "Idle: %s wait%s at %u place%s; --idle lists them.",
                count_text(waits).text, plural(waits), groups->count - first,
                plural(groups->count - first));
  // The largest pools.
  uint32_t shown[IDLE_ROWS];
  for (uint32_t row = 0; row < MIN(groups->count - first, (uint32_t)IDLE_ROWS); row++) {
    shown[row] = PROFILE_NONE;
    for (uint32_t i = first; i < groups->count; i++) {
      bool is_new = true;
      for (uint32_t earlier = 0; earlier < row; earlier++)
        is_new &= shown[earlier] != i;
      if (is_new && (shown[row] == PROFILE_NONE ||
                     groups->all[i].total_ns > groups->all[shown[row]].total_ns))
        shown[row] = i;
    }
    const struct wait_group *group = &groups->all[shown[row]];
    const struct profile_wait *wait = &groups->waits[groups->members[group->first]];
    buffer_printf(lister->out, "\n%5u thread%-1s  %s: ", group->thread_count,
                  plural(group->thread_count), profile_thread(lister->profile, wait->thread)->comm);
    append_gist(lister, wait->stack, 1);
  }
  buffer_append_text(lister->out, "\n");
}

static void append_table(struct lister *lister) {
  const struct profile_info *info = profile_info(lister->profile);
  const struct wait_listing_options *options = lister->options;
  const struct wait_groups *groups = &lister->groups;
  struct buffer *out = lister->out;
  uint32_t waits = 0, listed = 0;
  for (uint32_t i = 0; i < groups->count; i++) {
    waits += groups->all[i].count;
    listed += options->shows_idle || groups->all[i].class != WAIT_IS_IDLE;
  }
  lister->spans_days = info->duration_ns >= 24 * NS_PER_S * 3600;
  buffer_printf(out, "%s: %s wait%s of at least %g ms in %s from %s\n\n", info->title,
                waits ? count_text(waits).text : "no", plural(waits),
                (double)options->longer_than_ns / 1e6, time_text(info->duration_ns).text,
                clock_text(info->start_unix_ns, true).text);
  if (listed)
    buffer_printf(out, "%-9s%-*s %7s %9s  %-18s%s\n", "Longest", lister->spans_days ? 23 : 12, "At",
                  "Waits", "Total", "Waiting for", "Thread");
  else
    buffer_printf(out, "%s%s\n%s", waits ? "All of them were idle.\n" : "",
                  options->is_filtered
                      ? "No other wait passes the filters."
                      : "To see shorter waits, lower --longer-than as you record. If threads "
                        "were\nbusy, `sonde report` shows where they ran.",
                  waits ? "\n" : "");
  meanwhile_init(&lister->meanwhile, groups);
  for (uint32_t i = 0; i < MIN(listed, options->rows); i++)
    append_group(lister, &groups->all[i]);
  if (listed > options->rows)
    buffer_printf(out, "%zu more place%s; -n 0 lists all.\n", listed - options->rows,
                  plural(listed - options->rows));
  if (listed < groups->count)
    append_idle(lister, listed);
}

static void put_stack(struct lister *lister, struct json_stream *json, const char *key,
                      uint32_t stack) {
  stack_frames_read(&lister->frames, lister->profile, stack);
  json_stream_open(json, key, '[');
  for (size_t i = lister->frames.count; i-- > 0;)
    json_stream_text(json, NULL, lister->frames.all[i].name);
  json_stream_close(json, ']');
}

static void put_thread_and_stack(struct lister *lister, struct json_stream *json, uint32_t index,
                                 uint32_t stack) {
  const struct profile_thread *thread = profile_thread(lister->profile, index);
  json_stream_number(json, "pid", thread->pid);
  json_stream_number(json, "tid", thread->tid);
  json_stream_text(json, "comm", thread->comm);
  put_stack(lister, json, "stack", stack);
}

static void put_waker(struct lister *lister, struct json_stream *json, const char *key,
                      const struct profile_wait *wait) {
  if (wait->waker_thread == PROFILE_NONE) {
    json_stream_raw(json, key, "null");
    return;
  }
  json_stream_open(json, key, '{');
  put_thread_and_stack(lister, json, wait->waker_thread, wait->waker_stack);
  json_stream_close(json, '}');
}

static void put_flag(struct json_stream *json, const char *key, bool is_set) {
  json_stream_raw(json, key, is_set ? "true" : "false");
}

static void put_wait(struct lister *lister, struct json_stream *json, uint32_t index) {
  const struct profile_wait *wait = &lister->groups.waits[index];
  const struct wait_note *note = &lister->groups.notes[index];
  const struct wait_group *group = &lister->groups.all[note->group];
  json_stream_open(json, NULL, '{');
  json_stream_number(json, "start_unix_ns", wait->start_unix_ns);
  json_stream_number(json, "duration_ns", wait->duration_ns);
  json_stream_number(json, "runnable_ns", wait->runnable_ns);
  json_stream_text(json, "state", thread_state_name(wait->state));
  json_stream_text(json, "kind",
                   wait_kind_name(wait_kind_is_for_cpu(note->kind) ? group->kind : note->kind));
  put_flag(json, "idle", note->was_idle);
  put_flag(json, "throttled", group->kind == WAIT_FOR_QUOTA || (wait->flags & WAIT_WAS_THROTTLED));
  put_flag(json, "began_earlier", wait->flags & WAIT_BEGAN_EARLIER);
  put_flag(json, "unfinished", wait->flags & WAIT_IS_UNFINISHED);
  put_thread_and_stack(lister, json, wait->thread, wait->stack);
  json_stream_text(json, "cause", wait_cause_name(wait->cause));
  put_waker(lister, json, "waker", wait);
  if (wait->cause == sonde_WaitCause_WAIT_CAUSE_INTERRUPT)
    put_stack(lister, json, "interrupt_stack", wait->waker_stack);
  if (note->origin != index)
    put_waker(lister, json, "holder", &lister->groups.waits[note->origin]);
  json_stream_close(json, '}');
}

static int longest_first(const void *left, const void *right, void *waits) {
  const struct profile_wait *a = (const struct profile_wait *)waits + *(const uint32_t *)left;
  const struct profile_wait *b = (const struct profile_wait *)waits + *(const uint32_t *)right;
  return (a->duration_ns < b->duration_ns) - (a->duration_ns > b->duration_ns) ?: (a > b) - (a < b);
}

static int append_json(struct lister *lister, struct error *error) {
  const struct wait_groups *groups = &lister->groups;
  size_t count = groups->count
                     ? groups->all[groups->count - 1].first + groups->all[groups->count - 1].count
                     : 0;
  qsort_r(groups->members, count, sizeof *groups->members, longest_first, (void *)groups->waits);
  struct json_stream json = {lister->out};
  json_stream_open(&json, NULL, '{');
  json_stream_open(&json, "waits", '[');
  for (size_t i = 0; i < MIN(count, lister->options->rows); i++) {
    put_wait(lister, &json, groups->members[i]);
    if (!profile_bytes_fit(lister->out->size))
      return ERROR(error, -EFBIG,
                   "the list would be too large; narrow it with -n, --longer-than or a filter");
  }
  json_stream_close(&json, ']');
  json_stream_close(&json, '}');
  buffer_append_byte(lister->out, '\n');
  return 0;
}

int wait_listing_write(const struct profile *profile, const struct wait_listing_options *options,
                       struct buffer *out, struct error *error) {
  CLEANUP(lister_free) struct lister lister = {profile, options, out};
  int result = 0;
  if (wait_groups_build(&lister.groups, profile, options->chosen) < 0)
    out->failed = true;
  else if (options->as_json)
    result = append_json(&lister, error);
  else
    append_table(&lister);
  return out->failed || lister.frames.failed || lister.meanwhile.failed
             ? ERROR(error, -ENOMEM, "out of memory")
             : result;
}
