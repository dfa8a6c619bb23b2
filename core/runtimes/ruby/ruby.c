// From Ruby's captured frames to functions, each in the native frame that runs it.
#include "runtimes/ruby/ruby.h"

#include "runtimes/descriptors.h"
#include "runtimes/jit.h"
#include "runtimes/runs.h"

enum {
  JIT_FRAME_SEARCH_BYTES = 256
};

static void ruby_remember(struct runtime_walk *walk, const struct runtime_entry *frame,
                          const struct runtime_texts *texts) {
  runtime_remember(walk, frame, texts->of[RUNTIME_TEXT_NAME], texts->of[RUNTIME_TEXT_FILE], 0);
}

static bool place_of(struct runtime_walk *walk, size_t index, struct runtime_place *place) {
  const struct runtime_entry *entry = &walk->entries[index];
  const struct runtime_fact *fact = runtime_ask_with(
      walk, (struct runtime_question){
                RB_QUESTION_FUNCTION, entry->object, entry->cookie, {entry->extra, entry->flags}});
  if (LIKELY(fact && fact->place_count)) {
    *place = (struct runtime_place){
        runtime_fact_places(fact)->function,
        runtime_line_at(runtime_fact_payload(fact), fact->payload_size, entry->position)};
    return true;
  }
  *place = runtime_recall_place(walk, entry);
  return true;
}

static bool is_loop(struct runtime_walk *walk, size_t host) {
  const struct runtime_build *build = &walk->facts->build;
  const struct ruby_layout *layout = ruby_layout_of(build);
  if (host >= walk->native_count || walk->native[host].module != walk->module)
    return false;
  uint64_t address = walk->native[host].address + build->bias;
  return runtime_is_in_loop(walk, host,
                            address >= layout->loop_start && address < layout->loop_end);
}

// YJIT's code is entered in place of the loop, or else by the loop, perhaps through one helper.
static bool is_host(struct runtime_walk *walk, size_t host) {
  if (!walk->jit || walk->native[host].module != walk->jit)
    return is_loop(walk, host);
  return host + 1 < walk->native_count && walk->native[host + 1].module == walk->module &&
         !is_loop(walk, host + 1) &&
         !(walk->facts->build.plan.at[RB_VERSION] == 31 && is_loop(walk, host + 2));
}

static void ruby_frames(struct runtime_walk *walk) {
  const struct runtime_entry *tag = walk->entries;
  // A thread that is not Ruby's, or is another Ractor's, has been given its neighbour's frames.
  if (walk->entry_count && tag->type == RUNTIME_ENTRY_BOUNDARY &&
      runtime_host_of(walk, 0, tag->object) >= walk->native_count) {
    for (size_t i = 0; i < walk->native_count; i++)
      walk->has_failed |= is_loop(walk, i);
    return;
  }
  walk->knows_thread = true;
  runtime_place_runs(walk, &(struct runtime_runs){is_host, place_of, .links_first = true});
}

// However many methods YJIT's code runs, it has one small frame, which the interpreter called
// through a pointer. That frame may or may not have a frame pointer.
static enum runtime_step ruby_leave_jit(struct runtime_walk *walk, struct runtime_cursor *cursor) {
  const struct runtime_build *build = &walk->facts->build;
  struct runtime_symbol code = {build->code_start, build->code_end - build->code_start};
  return runtime_leave_jit(walk, cursor, &code, 1, JIT_FRAME_SEARCH_BYTES);
}

const struct runtime ruby_runtime = {
    .name = "Ruby",
    .language = "ruby",
    .versions = "3.1 to 4.0",
    .library = "libruby",
    .shows_file = true,
    .symbols =
        (const char *const[]){
            [RB_SYMBOL_ID_NAME] = "rb_id2name", [RB_SYMBOL_VERSION] = "ruby_version", NULL},
    .recognize = ruby_recognize,
    .attach = ruby_attach,
    .answer = ruby_answer,
    .remember = ruby_remember,
    .step = ruby_leave_jit,
    .frames = ruby_frames,
};
