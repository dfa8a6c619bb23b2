#include "base/clock.h"
#include "example.h"
#include "formats/capture_file.h"
#include "formats/input.h"
#include "formats/page.h"
#include "formats/wait_listing.h"
#include "profile/merge.h"
#include "profile/wait_groups.h"
#include <criterion/criterion.h>

#define START_NS (1700000000 * NS_PER_S)
#define FUTEX ";[kernel]!do_futex;[kernel]!futex_wait;[kernel]!schedule"
#define COND ";libc.so.6!pthread_cond_wait;libc.so.6!__futex_abstimed_wait_common" FUTEX
#define SEMAPHORE ";libc.so.6!sem_wait;libc.so.6!libc.so.6+0x85f16" FUTEX
#define MUTEX ";libc.so.6!pthread_mutex_lock;libc.so.6!libc.so.6+0x860eb" FUTEX
#define SLEEP ";libc.so.6!usleep;libc.so.6!clock_nanosleep;[kernel]!do_nanosleep"
#define PARK                                                                                       \
  ";:java!java.util.concurrent.locks.LockSupport.park;:java!jdk.internal.misc.Unsafe.park;libjvm." \
  "so!Unsafe_Park" COND
#define UNLOCK ";libc.so.6!pthread_mutex_unlock;[kernel]!futex_wake"

// Of ten seconds.
static struct profile *new_capture(void) {
  struct profile *profile = profile_new();
  profile_set_info(profile,
                   &(struct profile_info){"app", .time_name = "wall", .start_unix_ns = START_NS,
                                          .duration_ns = 10 * NS_PER_S,
                                          .longer_than_ns = 10 * NS_PER_MS, .has_wakers = true});
  profile_keep_times(profile, PROFILE_TIMES_EXACT);
  return profile;
}

// From the root: "NAME", "MODULE!NAME" or ":LANGUAGE!NAME", with ';' between them.
static uint32_t add_stack(struct profile *profile, const char *text) {
  AUTO_FREE char *copy = strdup(text);
  uint32_t stack = PROFILE_NONE;
  for (char *rest = copy, *frame; (frame = strsep(&rest, ";"));) {
    const char *module = strchr(frame, '!') ? strsep(&frame, "!") : "app";
    struct profile_mapping mapping = {module + (*module == ':'),
                                      .code = *module == ':'   ? PROFILE_CODE_RUNTIME
                                              : *module == '[' ? PROFILE_CODE_KERNEL
                                                               : PROFILE_CODE_NATIVE};
    struct profile_line line = {profile_add_function(profile, &(struct profile_function){frame})};
    stack = profile_add_stack(
        profile, stack,
        profile_add_location(profile, &(struct profile_location){
                                          profile_add_mapping(profile, &mapping), 0, &line, 1}));
  }
  return stack;
}

static uint32_t add_thread(struct profile *profile, uint32_t tid) {
  return profile_add_thread(profile, &(struct profile_thread){"t", 1, tid});
}

static void add_running(struct profile *profile, uint32_t tid, const char *stack, uint64_t at_ms,
                        uint64_t length_ms) {
  profile_add_timed(profile,
                    (struct timed_sample){{add_thread(profile, tid), add_stack(profile, stack),
                                           "running", length_ms, length_ms * NS_PER_MS},
                                          at_ms * NS_PER_MS,
                                          true});
}

static struct profile_wait wait_of(struct profile *profile, uint32_t tid, const char *stack,
                                   uint64_t at_ms, uint64_t length_ms) {
  return (struct profile_wait){
      START_NS + at_ms * NS_PER_MS,     length_ms * NS_PER_MS, .thread = add_thread(profile, tid),
      add_stack(profile, stack),        PROFILE_NONE,          PROFILE_NONE,
      sonde_ThreadState_THREAD_SLEEPING};
}

static void add_woken(struct profile *profile, struct profile_wait wait, uint32_t tid,
                      const char *stack) {
  wait.cause = sonde_WaitCause_WAIT_CAUSE_THREAD;
  wait.waker_thread = add_thread(profile, tid);
  wait.waker_stack = add_stack(profile, stack);
  profile_add_wait(profile, &wait);
}

// Once in each second, by a thread that lives throughout.
static void add_regular(struct profile *profile, uint32_t tid, const char *stack, uint64_t at_ms,
                        uint64_t length_ms) {
  add_running(profile, tid, "main", 0, 1);
  add_running(profile, tid, "main", 9999, 1);
  for (uint64_t second = 0; second < 10; second++) {
    struct profile_wait wait = wait_of(profile, tid, stack, 1000 * second + at_ms, length_ms);
    profile_add_wait(profile, &wait);
  }
}

static struct wait_group group_of(const struct profile *profile, uint32_t wait) {
  CLEANUP(wait_groups_free) struct wait_groups groups;
  cr_assert_eq(wait_groups_build(&groups, profile, NULL), 0);
  return groups.all[groups.notes[wait].group];
}

static int write_table(const struct profile *profile, UNUSED const struct profile *old,
                       struct buffer *out, struct error *error) {
  return wait_listing_write(profile, &(struct wait_listing_options){.rows = 5, .columns = 100}, out,
                            error);
}

static int write_json(const struct profile *profile, UNUSED const struct profile *old,
                      struct buffer *out, struct error *error) {
  return wait_listing_write(
      profile, &(struct wait_listing_options){.rows = SIZE_MAX, .as_json = true}, out, error);
}

Test(waits, a_stack_and_a_share_of_time_tell_idleness_from_problems) {
  static const struct {
    const char *kind;
    bool is_idle_if_rare, is_idle_if_constant;
    const char *stack;
  } cases[] = {
      {"lock", false, false, "worker" MUTEX},
      {"lock", false, false,
       "worker;get_job;libc.so.6!pthread_cond_wait;libc.so.6!__pthread_mutex_cond_lock" FUTEX},
      {"lock", false, false, "worker;lookup;libc.so.6!pthread_rwlock_rdlock" FUTEX},
      {"lock", false, false, "worker;lookup;my_lock;libc.so.6!syscall" FUTEX},
      {"lock", false, false,
       "run;std::sys::sync::mutex::futex::Mutex::lock_contended;libc.so.6!syscall"},
      {"condition", false, true,
       ":java![unknown Java function];:java![unknown Java "
       "function];libjvm.so!libjvm.so+0x1234" COND},
      {"condition", false, true, "python3.99!_PyEval_EvalFrameDefault" SEMAPHORE},
      {"unknown", false, false, "[truncated]"},
      {"read", false, false, "worker;libc.so.6!read;[kernel]!vfs_read;[kernel]!anon_pipe_read"},
      {"read", false, false, "worker;query;net_recv;libc.so.6!poll"},
      {"write", false, false, "logger;libc.so.6!write"},
      {"disk", false, false, "saver;libc.so.6!fsync;[kernel]!request_wait_answer"},
      {"condition", false, true, "worker;serve;await_reply" COND},
      {"sleep", false, true, "worker;serve;retry" SLEEP},
      {"sleep", true, true, "ticker" SLEEP},
      {"poll", false, true, "main;run_thread;libc.so.6!poll;[kernel]!do_sys_poll"},
      {"child", false, true, "main;convert;libc.so.6!waitpid"},
      {"work", true, true, "worker;loop;wait_for_work" COND},
      {"events", true, true, "main;aeMain;aeProcessEvents;libc.so.6!epoll_wait;[kernel]!ep_poll"},
      {"events", true, true, "main;watch;libc.so.6!read;[kernel]!inotify_read"},
      {"work", true, true,
       "runtime.mcall;runtime.schedule;runtime.stopm;runtime.notesleep;runtime.futex" FUTEX},
      {"lock", false, false, "runtime.findRunnable;runtime.lock2;runtime.futexsleep" FUTEX},
      {"interpreter_lock", false, false,
       ":python!_worker (thread.py);python3.11!python3.11+0x1234" COND},
      {"interpreter_lock", false, false, ":python!serve (app.py)" COND},
      {"condition", false, true,
       ":python!main (app.py);:python!dot (app.py);libblas.so!exec_blas" COND},
      {"lock", false, false,
       ":python!serve (app.py);python3.11!PyThread_acquire_lock_timed" SEMAPHORE},
      {"work", true, true,
       ":python!_worker (thread.py);python3.11!PyThread_acquire_lock_timed" SEMAPHORE},
      {"work", true, true,
       ":python!worker (pool.py);:python!SimpleQueue.get (queues.py);:python!SemLock.__enter__ "
       "(synchronize.py)" SEMAPHORE},
      {"condition", false, true,
       ":python!drain (app.py);:python!Queue.get (queue.py);:python!Condition.wait "
       "(threading.py)" SEMAPHORE},
      {"condition", false, false,
       ":python!_WorkItem.run (thread.py);:python!job (app.py);:python!Event.wait "
       "(threading.py)" SEMAPHORE},
      {"sleep", false, false,
       ":python!BaseEventLoop._run_once (base_events.py);:python!Handle._run "
       "(events.py);:python!fetch (app.py)" SLEEP},
      {"lock", false, false, ":java!shop.Cart.price;libjvm.so!libjvm.so+0x1234" COND},
      {"lock", false, false,
       ":java!shop.Cart.price;:java!java.util.concurrent.locks.ReentrantLock.lock" PARK},
      {"work", true, true,
       ":java!java.util.concurrent.ThreadPoolExecutor.runWorker;:java!java.util.concurrent."
       "ThreadPoolExecutor.getTask" PARK},
      {"condition", false, false,
       ":java!java.util.concurrent.ThreadPoolExecutor.runWorker;:java!shop.Pool.borrow" PARK},
      {"safepoint", false, false,
       ":java!shop.Cart.price;libjvm.so!SafepointSynchronize::block;libc.so.6!syscall" FUTEX},
      {"condition", true, true,
       "libjvm.so!CompileBroker::compiler_thread_loop;libjvm.so!Monitor::wait" COND},
      {"lock", false, false, ":ruby!Cart#price (shop.rb);:ruby!Thread::Mutex#synchronize" COND},
      {"sleep", false, true,
       ":ruby!tick (shop.rb);:ruby!Thread::Mutex#synchronize;:ruby!block in tick "
       "(shop.rb);:ruby!Kernel#sleep" COND},
      {"interpreter_lock", false, false,
       ":ruby!Cart#price (shop.rb);libruby-3.1.so!libruby-3.1.so+0x12" COND},
      {"child", false, false,
       ":javascript!convert "
       "(shop.js);node::SyncProcessRunner::Run;uv_run;uv__io_poll;libc.so.6!epoll_pwait"},
      {"work", true, true, "main;fcgi_accept_request;libc.so.6!accept"},
      {"lock", false, false, ":php!save (shop.php);:php!flock;libc.so.6!flock"},
  };
  for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
    for (int is_constant = 0; is_constant < 2; is_constant++) {
      AUTO_PROFILE struct profile *profile = new_capture();
      add_regular(profile, 1, cases[i].stack, 0, is_constant ? 990 : 80);
      struct wait_group group = group_of(profile, 0);
      cr_expect_str_eq(wait_kind_name(group.kind), cases[i].kind, "%s: %s",
                       wait_kind_name(group.kind), cases[i].stack);
      cr_expect_eq(group.class == WAIT_IS_IDLE,
                   is_constant ? cases[i].is_idle_if_constant : cases[i].is_idle_if_rare, "%d: %s",
                   is_constant, cases[i].stack);
    }
}

Test(waits, a_thread_that_returns_to_its_loop_does_not_live_in_a_request) {
  AUTO_PROFILE struct profile *profile = new_capture();
  add_regular(profile, 1, "worker;serve;borrow_connection" COND, 0, 900);
  cr_expect_eq(group_of(profile, 0).class, WAIT_IS_IDLE);
  add_regular(profile, 1, "worker;libc.so.6!accept", 950, 20);
  cr_expect_eq(group_of(profile, 0).class, WAIT_IS_ROUTINE);
}

Test(waits, an_idle_thread_that_is_woken_and_gets_no_cpu_is_a_problem) {
  AUTO_PROFILE struct profile *profile = new_capture();
  struct profile_wait wait = wait_of(profile, 1, "main;libc.so.6!epoll_wait", 0, 900);
  wait.runnable_ns = 70 * NS_PER_MS;
  wait.flags = WAIT_WAS_THROTTLED;
  profile_add_wait(profile, &wait);
  struct wait_group group = group_of(profile, 0);
  cr_expect(group.kind == WAIT_FOR_QUOTA && group.class == WAIT_IS_PROBLEM &&
            group.longest_ns == wait.runnable_ns);
  AUTO_BUFFER struct buffer json = example_write(write_json, profile, NULL);
  cr_expect(strstr(buffer_text(&json), "\"kind\":\"events\",\"idle\":true,\"throttled\":true"));
}

// Thread 3 is the first to wait, but gets the lock from thread 2, which got it from the holder.
static struct profile *convoy(void) {
  struct profile *profile = new_capture();
  add_regular(profile, 9, "pool;take" COND, 0, 999);
  add_regular(profile, 8, "pool;libc.so.6!read", 0, 950);
  add_running(profile, 1, "main;other", 900, 100);
  add_running(profile, 1, "main;refresh;rebuild;sort", 1000, 30);
  add_running(profile, 1, "main;refresh;rebuild;hash", 1030, 30);
  add_running(profile, 1, "main;refresh;log", 1060, 20);
  add_running(profile, 1, "main;other", 1080, 500);
  add_woken(profile, wait_of(profile, 2, "worker;lookup" MUTEX, 1000, 80), 1,
            "main;refresh" UNLOCK);
  add_woken(profile, wait_of(profile, 3, "worker;lookup" MUTEX, 999, 9 + 1), 2, "retry");
  add_woken(profile, wait_of(profile, 3, "worker;lookup" MUTEX, 999, 82), 2,
            "worker;lookup" UNLOCK);
  return profile;
}

Test(waits, the_table_leads_to_the_holder_and_its_work) {
  setenv("TZ", "UTC", 1);
  AUTO_PROFILE struct profile *profile = convoy();
  AUTO_BUFFER struct buffer table = example_write(write_table, profile, NULL);
  const char *text = buffer_text(&table);
  const char *spike = strstr(
      text, "Thread\n82.0 ms  22:13:20.999       2    162 ms  a lock            t (3) and 1 more\n"
            "  waited in  pthread_mutex_lock < lookup < worker\n"
            "  woken by   t (2) in pthread_mutex_unlock < lookup < worker\n"
            "  held by    t (1) in pthread_mutex_unlock < refresh < main\n"
            "  meanwhile  running in rebuild < refresh < main (75% of 80 samples)\n");
  cr_assert(spike, "%s", text);
  cr_expect(strstr(spike, "data to read") && strstr(spike, "Idle: 10 waits at 1 place;"), "%s",
            text);
}

Test(waits, a_runtimes_ways_to_one_wait_are_one_group) {
  AUTO_PROFILE struct profile *profile = new_capture();
  add_regular(profile, 1, ":java!Shop.price;libjvm.so!InterpreterRuntime::monitorenter" COND, 0,
              80);
  add_regular(profile, 2,
              ":java!Shop.price;libjvm.so!ObjectMonitor::enter;libc.so.6!pthread_cond_timedwait", 0,
              64);
  add_regular(profile, 3, ":java!Shop.stock;libjvm.so!InterpreterRuntime::monitorenter" COND, 0,
              80);
  cr_expect(group_of(profile, 0).count == 20 && group_of(profile, 0).thread_count == 2);
}

Test(waits, a_pool_stays_idle_when_most_of_its_waits_are_left_out) {
  AUTO_PROFILE struct profile *profile = new_capture();
  const char *stack = "pool;take;libc.so.6!pthread_cond_wait";
  for (uint32_t tid = 1; tid <= 3; tid++) {
    add_regular(profile, tid, stack, 0, 50);
    profile_add_timed(profile,
                      (struct timed_sample){{add_thread(profile, tid), add_stack(profile, stack),
                                             "sleeping", 9000, 9 * NS_PER_S},
                                            0,
                                            true});
  }
  cr_expect_eq(group_of(profile, 0).class, WAIT_IS_PROBLEM);
  profile_count_dropped_waits(profile, 500);
  cr_expect_eq(group_of(profile, 0).class, WAIT_IS_IDLE);
}

Test(waits, a_rare_sleep_is_a_spike_and_a_frequent_one_is_routine) {
  AUTO_PROFILE struct profile *profile = new_capture();
  add_regular(profile, 1, "main;serve;retry" SLEEP, 0, 80);
  add_regular(profile, 2, "main;sweep;rest" SLEEP, 0, 400);
  cr_expect(group_of(profile, 0).class == WAIT_IS_PROBLEM &&
            group_of(profile, 10).class == WAIT_IS_ROUTINE);
}

Test(waits, files_keep_them) {
  AUTO_PROFILE struct profile *profile = convoy();
  profile_count_dropped_waits(profile, 7);
  AUTO_BUFFER struct buffer expected = example_write(write_json, profile, NULL);
  profile_writer *writers[] = {capture_file_write, page_write};
  for (size_t i = 0; i < ARRAY_SIZE(writers); i++) {
    AUTO_BUFFER struct buffer file = example_write(writers[i], profile, NULL);
    AUTO_PROFILE struct profile *copy = NULL;
    cr_assert_eq(profile_parse(&file, NULL, &copy, &(struct error){0}), 0);
    AUTO_BUFFER struct buffer found = example_write(write_json, copy, NULL);
    cr_expect_str_eq(buffer_text(&found), buffer_text(&expected));
    cr_expect(profile_waits(copy)->dropped == 7 && profile_info(copy)->has_wakers);
  }
}

Test(waits, a_page_spreads_a_span_over_slots_that_each_have_samples) {
  AUTO_PROFILE struct profile *profile = new_capture(), *copy = NULL;
  struct profile_info info = *profile_info(profile);
  info.period_ns = NS_PER_S / 19;
  profile_set_info(profile, &info);
  profile_add_timed(profile,
                    (struct timed_sample){{add_thread(profile, 1), add_stack(profile, "main"),
                                           "sleeping", 190, 190 * info.period_ns},
                                          0,
                                          true});
  AUTO_BUFFER struct buffer file = example_write(page_write, profile, NULL);
  cr_assert_eq(profile_parse(&file, NULL, &copy, &(struct error){0}), 0);
  cr_expect(profile_total(copy) == 190 &&
            profile_sizes(copy).samples == info.duration_ns / profile_info(copy)->slot_ns);
}

Test(waits, folding_keeps_their_stacks_their_own) {
  AUTO_PROFILE struct profile *profile = new_capture();
  char stack[32];
  for (unsigned i = 0; i < 1000; i++) {
    snprintf(stack, sizeof stack, "main;f%u", i);
    add_running(profile, 1, stack, 0, 1);
  }
  add_woken(profile, wait_of(profile, 2, "worker;lookup" MUTEX, 1000, 80), 1,
            "main;refresh" UNLOCK);
  AUTO_BUFFER struct buffer before = example_write(write_json, profile, NULL);
  profile_fold(profile);
  AUTO_BUFFER struct buffer after = example_write(write_json, profile, NULL);
  cr_expect_lt(profile_sizes(profile).stacks, 600);
  cr_expect_str_eq(buffer_text(&after), buffer_text(&before));
}

Test(waits, a_later_dump_finishes_a_wait) {
  AUTO_PROFILE struct profile *first = new_capture(), *second = new_capture();
  struct profile_wait wait = wait_of(first, 1, "worker" MUTEX, 9000, 1000);
  wait.key = 5;
  wait.flags = WAIT_IS_UNFINISHED;
  profile_add_wait(first, &wait);
  wait = wait_of(second, 1, "worker" MUTEX, 9000, 1500);
  wait.key = 5;
  profile_add_wait(second, &wait);
  cr_assert_eq(profile_merge(&first, &second, 1, true, &(struct error){0}), 0);
  const struct wait_table *waits = profile_waits(first);
  cr_expect(waits->count == 1 && waits->rows->duration_ns == 1500 * NS_PER_MS &&
            !waits->rows->flags);
}

Test(waits, a_pool_cannot_crowd_out_a_rare_wait) {
  CLEANUP(wait_table_clear) struct wait_table table = {0};
  for (uint64_t i = 0; i < 1000; i++)
    cr_assert_eq(wait_table_add(&table, &(struct profile_wait){i, i % 200 ? NS_PER_S + i : 80,
                                                               .stack = i % 200 != 0}),
                 0);
  cr_assert_eq(wait_table_thin(&table, 20), 0);
  cr_expect(table.count == 20 && table.dropped == 980);
  for (size_t i = 0; i < table.count; i++)
    cr_expect_eq(table.rows[i].start_unix_ns, i < 5 ? 200 * i : 980 + i);
}
