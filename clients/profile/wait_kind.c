// A stack is read from its innermost frame out to the program's own code. Each frame may refine
// what those within it said: a futex becomes a condition variable, and that a pool's wait for work.
#include "profile/wait_kind.h"

#include <regex.h>
#include <stdio.h>
#include <string.h>

// Steps on the way to a kind.
enum {
  IN_FUTEX = WAIT_KINDS,
  IN_PTHREAD_COND,
  IN_SEMAPHORE,
  IN_NAMED_LOCK, // a lock, unless it turns out to be the inside of a queue or a condition
  // Facts of a frame that refine nothing.
  MARKS_SYSTEM,
  MARKS_TASK,

  OWN_NATIVE_FRAMES_READ = 3, // a native program has wrappers of its own around a wait
};

#define OF(kind) (1U << (kind))
#define NOTHING OF(WAIT_FOR_UNKNOWN)
#define PRIMITIVE (NOTHING | OF(IN_FUTEX) | OF(IN_PTHREAD_COND) | OF(IN_SEMAPHORE))
#define SIGNALLED (PRIMITIVE | OF(WAIT_FOR_CONDITION) | OF(WAIT_FOR_POLL))
#define UNSETTLED (SIGNALLED | OF(WAIT_FOR_SLEEP) | OF(IN_NAMED_LOCK))

// Patterns are for "MODULE!NAME". The module of a script's function is its language after a colon.
#define WORD "[!_.:#]"
#define PYTHON_FUNCTION(names, files) "^:python!(.*\\.)?(" names ") \\((" files ")\\.py\\)$"
#define PYTHON_CODE "^((lib)?python[0-9.]|_[a-z]+\\.cpython-)"

static const struct rule {
  unsigned kind, refines;
  const char *pattern;
} rules[] = {
    {MARKS_SYSTEM, 0,
     "^(\\[kernel|\\[vdso|ld-|lib(c|pthread|stdc\\+\\+|gcc_s|jvm|java|jli|nio|net|ruby)[.-]|ruby[0-"
     "9.]*!)|" PYTHON_CODE "|^[^:]*!(__|_start$|start_thread$|clone3?$|pthread_|std::|core::|"
                           "runtime[./]|syscall\\.|internal/)"
     "|^:java!(java|jdk|sun)\\.|^:(ruby|php)![^ ]*( \\(<internal:.*)?$"
     "|^:python!.* "
     "\\((threading|queue|queues|selectors|socket|ssl|synchronize|connection|subprocess)\\.py\\)$"},
    {MARKS_TASK, 0,
     "ThreadPoolExecutor\\.runWorker$|ForkJoinTask\\.doExec$|!uv__queue_work$|" PYTHON_FUNCTION(
         "run|_run|process_request_thread|handle_one_request",
         "thread|events|socketserver|server")},

    {WAIT_FOR_INTERPRETER, PRIMITIVE,
     "!((take|drop)_gil|PyEval_(Restore|Acquire)Thread|PyGILState_Ensure|gvl_(acquire|yield).*|"
     "thread_sched_(to_running.*|yield))$"},
    {WAIT_FOR_SAFEPOINT, UNSETTLED,
     "!(SafepointSynchronize::block|VMThread::(execute|wait_until_executed))"},
    {WAIT_FOR_LOCK, UNSETTLED,
     WORD
     "(lll_lock_wait|pthread_(mutex|rwlock)_[a-z_]*lock|mtx_(timed)?lock|futex_lock_pi|"
     "(flock|lockf|fcntl_setlk)(64)?$|rwsem_down_|(lock|read|write)_contended|lock_[a-z_]*slow|"
     "LockSlow|LWLockAcquire|ProcSleep|ngx_shmtx_lock)|!runtime\\.lock2$|"
     "!ObjectMonitor::([Ee]nter|[Rr]eenter)|Runtime1?::(complete_)?monitor_?(enter|locking)|"
     "^:java!java\\.util\\.concurrent\\.locks\\..*\\.(lock|lockInterruptibly|tryLock|(read|write)"
     "Lock)$|"
     "^:ruby!.*(Mutex|Monitor)#(lock|enter|synchronize|mon_)"},
    {WAIT_FOR_DISK, NOTHING | OF(WAIT_FOR_READER) | OF(WAIT_FOR_WRITER),
     WORD "(io_schedule|f(data)?sync|msync|sync_file_range|jbd2_|folio_wait|balance_dirty_pages)"},

    {WAIT_FOR_WORK, UNSETTLED | OF(WAIT_FOR_EVENTS) | OF(WAIT_FOR_WRITER) | OF(WAIT_FOR_CHILD),
     "!runtime\\.(stopm|stoplockedm|find[Rr]unnable|sysmon|templateThread|notetsleepg)$|"
     "!fcgi_accept_request$|ThreadPoolExecutor\\.getTask$|ForkJoinPool\\.awaitWork$|"
     "^:java!java\\..*(Reference\\.waitForReferencePendingList|ReferenceQueue\\.remove|"
     "TimerThread\\.mainLoop|\\.waitForProcessExit0)$|" PYTHON_FUNCTION(
         "_worker|worker|_process_worker|_handle_(workers|tasks|results)|handle_one_request",
         "thread|pool|process|server")},
    {WAIT_FOR_WORK, SIGNALLED,
     WORD "(idle|[Ww]ait_?([Ff]or_?)?([Ww]ork|[Jj]ob)|(get|next|Get|Next)_?([Ww]ork|[Jj]ob|[Tt]ask)"
          "|BlockingPop)([^a-z]|$)"},
    {WAIT_FOR_EVENTS, NOTHING | OF(WAIT_FOR_POLL),
     WORD "(ep_poll|epoll_?p?wait|accept[04]?( |$)|sig(timed)?wait|sigsuspend|pause$|"
          "(inotify|timerfd|signalfd|n_tty)_read|aeApiPoll|g_main_context_(poll|iterate))"
          "|" PYTHON_FUNCTION("_run_once|serve_forever", "base_events|socketserver")},

    {WAIT_FOR_READER, SIGNALLED,
     "^:java!java\\..*(Queue|Deque)\\.put|^:ruby!.*SizedQueue#(push|<<)|" PYTHON_FUNCTION(
         "put", "queue|queues")},
    {WAIT_FOR_CONDITION, NOTHING, "!(eventfd_read|do_semtimedop)$"},
    {WAIT_FOR_READER, NOTHING | OF(WAIT_FOR_POLL),
     WORD "(write|send|wait_writable)|Impl\\.implWrite$"},
    {WAIT_FOR_WRITER, NOTHING | OF(WAIT_FOR_POLL),
     WORD "(f?read([^y]|$)|recv|receive|f?gets|connect([^i]|$)|curl_easy_perform|PQgetResult)"},
    {WAIT_FOR_SLEEP, NOTHING, WORD "(nano|u)?sleep$"},
    {WAIT_FOR_SLEEP, SIGNALLED, "^:java!java\\.lang\\.Thread\\.sleep|^:ruby!Kernel[#.]sleep"},
    {WAIT_FOR_POLL, NOTHING, WORD "(p?poll|p?select6?|io_cqring_wait|io_p?getevents)$"},
    {WAIT_FOR_CHILD, NOTHING, WORD "(do_wait|wait4|waitp?id)$"},
    {IN_PTHREAD_COND, NOTHING | OF(IN_FUTEX), WORD "pthread_cond_"},
    {IN_SEMAPHORE, NOTHING | OF(IN_FUTEX), WORD "sem_(timed|clock)?wait"},
    {IN_FUTEX, NOTHING, WORD "futex"},

    // These name no wait, but have been called straight from it.
    {WAIT_FOR_CONDITION, PRIMITIVE | OF(IN_NAMED_LOCK),
     "^:java!.*\\.(park|wait0?)$|^:ruby!.*(Queue#|ConditionVariable#|Mutex#sleep|Thread#(join|"
     "value))|" PYTHON_FUNCTION("wait|join|_wait_for_tstate_lock|get", "threading|queue|queues")},
    // CPython has a condition variable only for the interpreter, and its other locks are
    // semaphores.
    {WAIT_FOR_INTERPRETER, OF(IN_PTHREAD_COND), "^:(python|ruby)!|^(lib)?python[0-9.]"},
    {IN_NAMED_LOCK, OF(IN_SEMAPHORE), "^:python!"},
    {WAIT_FOR_LOCK, OF(IN_PTHREAD_COND), "^:java!"},
    {IN_NAMED_LOCK, PRIMITIVE | OF(WAIT_FOR_CONDITION) | OF(WAIT_FOR_SLEEP),
     WORD "([Ll]ock|(rd|wr)lock|lock_shared|acquire)( |\\(|$)"},
};

enum {
  IS_SYSTEM = 1, // the bits of the first two rules
  IS_TASK = 2,
};
#define IS_MATCHED (1U << 31)
_Static_assert(ARRAY_SIZE(rules) < 32, "each rule has a bit");

struct stack_judge {
  regex_t patterns[ARRAY_SIZE(rules)];
  size_t pattern_count;
  uint32_t matches[]; // by function: a bit for each rule, and IS_MATCHED
};

void stack_judge_free(struct stack_judge *judge) {
  for (size_t i = 0; judge && i < judge->pattern_count; i++)
    regfree(&judge->patterns[i]);
  free(judge);
}

struct stack_judge *stack_judge_new(const struct profile *profile) {
  struct stack_judge *judge =
      calloc(1, sizeof *judge + profile_sizes(profile).functions * sizeof(uint32_t));
  for (; judge && judge->pattern_count < ARRAY_SIZE(rules); judge->pattern_count++)
    if (regcomp(&judge->patterns[judge->pattern_count], rules[judge->pattern_count].pattern,
                REG_EXTENDED | REG_NOSUB) != 0) {
      stack_judge_free(judge);
      return NULL;
    }
  return judge;
}

static uint32_t rules_matching(struct stack_judge *judge, const struct stack_frame *frame) {
  uint32_t *matches = &judge->matches[frame->function];
  if (*matches)
    return *matches;
  char subject[256];
  snprintf(subject, sizeof subject, "%s%.60s!%.190s",
           frame->code == PROFILE_CODE_RUNTIME ? ":" : "", frame->module, frame->name);
  for (size_t i = 0; i < ARRAY_SIZE(rules); i++)
    *matches |= (uint32_t)(regexec(&judge->patterns[i], subject, 0, NULL, 0) == 0) << i;
  return *matches |= IS_MATCHED;
}

bool stack_judge_is_own(struct stack_judge *judge, const struct stack_frame *frame) {
  return frame->code != PROFILE_CODE_KERNEL && !(rules_matching(judge, frame) & IS_SYSTEM);
}

static unsigned refine(unsigned kind, uint32_t matches, bool is_own) {
  for (size_t i = 0; i < ARRAY_SIZE(rules); i++)
    if ((matches >> i & 1) && (rules[i].refines & OF(kind)))
      return rules[i].kind;
  return is_own && kind >= IN_FUTEX && kind <= IN_SEMAPHORE ? WAIT_FOR_CONDITION : kind;
}

struct stack_verdict stack_judge_verdict(struct stack_judge *judge,
                                         const struct stack_frames *frames) {
  struct stack_verdict verdict = {0};
  unsigned kind = WAIT_FOR_UNKNOWN;
  bool is_settled = false, is_whole = frames->count;
  for (size_t i = 0; i < frames->count; i++) {
    const struct stack_frame *frame = &frames->all[i];
    uint32_t matches = rules_matching(judge, frame);
    bool is_own = stack_judge_is_own(judge, frame);
    if (!is_settled)
      kind = refine(kind, matches, is_own);
    verdict.depth += is_own;
    verdict.is_in_task |= matches & IS_TASK;
    is_settled |=
        is_own && (frame->code == PROFILE_CODE_RUNTIME || verdict.depth == OWN_NATIVE_FRAMES_READ);
    is_whole &= strcmp(frame->name, PROFILE_TRUNCATED_NAME) != 0 &&
                strcmp(frame->name, PROFILE_RARE_NAME) != 0;
  }
  verdict.kind = kind == IN_NAMED_LOCK ? WAIT_FOR_LOCK
                 : kind >= WAIT_KINDS  ? WAIT_FOR_CONDITION
                                       : (enum wait_kind)kind;
  verdict.depth = is_whole ? verdict.depth : UINT32_MAX;
  return verdict;
}

static const char *const words[WAIT_KINDS][2] = {
    [WAIT_FOR_CPU] = {"cpu", "a CPU"},
    [WAIT_FOR_QUOTA] = {"cpu_quota", "cgroup CPU quota"},
    [WAIT_FOR_LOCK] = {"lock", "a lock"},
    [WAIT_FOR_INTERPRETER] = {"interpreter_lock", "interpreter lock"},
    [WAIT_FOR_SAFEPOINT] = {"safepoint", "a JVM pause"},
    [WAIT_FOR_DISK] = {"disk", "the disk"},
    [WAIT_FOR_KERNEL] = {"kernel", "the kernel"},
    [WAIT_FOR_CONTINUE] = {"stopped", "SIGCONT or tracer"},
    [WAIT_FOR_READER] = {"write", "room to write"},
    [WAIT_FOR_WRITER] = {"read", "data to read"},
    [WAIT_FOR_CONDITION] = {"condition", "a condition"},
    [WAIT_FOR_POLL] = {"poll", "poll or select"},
    [WAIT_FOR_SLEEP] = {"sleep", "a sleep to end"},
    [WAIT_FOR_CHILD] = {"child", "a child process"},
    [WAIT_FOR_UNKNOWN] = {"unknown", "(unknown)"},
    [WAIT_FOR_EVENTS] = {"events", "events"},
    [WAIT_FOR_WORK] = {"work", "work"},
};

const char *wait_kind_name(enum wait_kind kind) {
  return words[kind][0];
}

const char *wait_kind_phrase(enum wait_kind kind) {
  return words[kind][1];
}
