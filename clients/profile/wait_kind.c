// A stack is read from its innermost frame out to the program's own code. Each frame may refine
// what those within it said: a futex becomes a condition variable, and that a pool's wait for work.
#include "profile/wait_kind.h"

#include "base/hash.h"
#include <regex.h>
#include <stdio.h>
#include <string.h>

// Steps on the way to a kind.
enum {
  IN_FUTEX = WAIT_KINDS,
  IN_PTHREAD_COND,
  IN_SEMAPHORE,
  IN_NAMED_LOCK, // a lock, unless it turns out to be the inside of a queue or a condition
  IN_RUBY_SLEEP, // which ends by taking the interpreter's lock
  // Facts of a frame that refine nothing.
  MARKS_SYSTEM,
  MARKS_TASK,
  MARKS_PLUMBING,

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

// The first that matches a frame, and refines the kind so far, holds.
// clang-format off
static const struct rule {
  unsigned kind, refines;
  const char *pattern;
} rules[] = {
  {MARKS_SYSTEM, 0,
   "^(\\[kernel|\\[vdso|ld-|lib(c|pthread|stdc\\+\\+|gcc_s|jvm|java|jli|nio|net)[.-])|"
   "^[^:]*!(__|_start$|start_thread$|clone3?$|pthread_|std::|core::|runtime[./]|syscall\\.|"
   "internal/|uv_|v8::|node::|Builtins_)|^:javascript!.* \\((node:)?[a-z_/]+\\)$|"
   "^:java!(java|jdk|sun)\\.|^:(ruby|php)![^ ]*( \\(<internal:.*)?$|"
   PYTHON_FUNCTION(".*", "threading|queues?|selectors|socket|ssl|synchronize|connection|subprocess")},
  {MARKS_TASK, 0,
   "ThreadPoolExecutor\\.runWorker$|ForkJoinTask\\.doExec$|!uv__queue_work$|^:javascript!|"
   PYTHON_FUNCTION("_?run|process_request_thread|handle_one_request",
                   "thread|events|socketserver|server")},
  {MARKS_PLUMBING, 0, "^((lib)?(python|ruby|php)(-fpm)?[-0-9.!]|_[a-z]+\\.cpython-)"},

  {WAIT_FOR_INTERPRETER, PRIMITIVE,
   "!((take|drop)_gil|PyEval_(Restore|Acquire)Thread|PyGILState_Ensure|gvl_(acquire|yield).*|"
   "thread_sched_(to_running.*|yield))$"},
  {WAIT_FOR_SAFEPOINT, UNSETTLED,
   "!(SafepointSynchronize::block|VMThread::(execute|wait_until_executed))"},
  {WAIT_FOR_LOCK, UNSETTLED,
   WORD "(lll_lock_wait|pthread_(mutex|rwlock)_[a-z_]*lock|mtx_(timed)?lock|futex_lock_pi|"
   "(flock|lockf|fcntl_setlk)(64)?$|rwsem_down_|(lock|read|write)_contended|lock_[a-z_]*slow|"
   "LockSlow|LWLockAcquire|ProcSleep|ngx_shmtx_lock)|!runtime\\.lock2$|"
   "!ObjectMonitor::([Ee]nter|[Rr]eenter)|Runtime1?::(complete_)?monitor_?(enter|locking)|"
   "^:java!java\\.util\\.concurrent\\.locks\\..*\\.(lock(Interruptibly)?|(try|read|write)Lock)$|"
   "^:ruby!.*(Mutex|Monitor)#(lock|enter|synchronize|mon_)"},
  {WAIT_FOR_DISK, NOTHING | OF(WAIT_FOR_READER) | OF(WAIT_FOR_WRITER),
   WORD "(io_schedule|[Ff](data)?sync|msync|sync_file_range|jbd2_|folio_wait|balance_dirty_pages)"},

  {WAIT_FOR_WORK, UNSETTLED | OF(WAIT_FOR_EVENTS) | OF(WAIT_FOR_WRITER) | OF(WAIT_FOR_CHILD),
   "!runtime\\.(stopm|stoplockedm|find[Rr]unnable|sysmon|templateThread|notetsleepg)$|"
   "!(fcgi_accept_request|JVM_WaitForReferencePendingList)$|"
   "ThreadPoolExecutor\\.getTask$|ForkJoinPool\\.awaitWork$|"
   "^:java!java\\..*(Reference\\.waitForReferencePendingList|ReferenceQueue\\.remove|"
   "TimerThread\\.mainLoop|\\.waitForProcessExit0)$|"
   PYTHON_FUNCTION("(_process)?_?worker|_handle_(workers|tasks|results)|handle_one_request",
                   "thread|pool|process|server")},
  {WAIT_FOR_WORK, SIGNALLED,
   WORD "(idle|[Ww]ait_?([Ff]or_?)?([Ww]ork|[Jj]ob)|([Gg]et|[Nn]ext)_?([Ww]ork|[Jj]ob|[Tt]ask)|"
   "BlockingPop)([^a-z]|$)"},
  {WAIT_FOR_EVENTS, NOTHING | OF(WAIT_FOR_POLL),
   WORD "(ep_poll|epoll_?p?wait|accept[04]?( |$)|sig(timed)?wait|sigsuspend|pause$|"
   "(inotify|timerfd|signalfd|n_tty)_read|aeApiPoll|g_main_context_(poll|iterate))|"
   PYTHON_FUNCTION("_run_once|serve_forever", "base_events|socketserver")},

  {WAIT_FOR_CONDITION, NOTHING, "!(eventfd_read|do_semtimedop)$"},
  {WAIT_FOR_READER, SIGNALLED,
   "^:java!java\\..*(Queue|Deque)\\.put|^:ruby!.*SizedQueue#(push|<<)|"
   PYTHON_FUNCTION("put", "queues?")},
  {WAIT_FOR_READER, NOTHING | OF(WAIT_FOR_POLL), WORD "(write|send|wait_writable|implWrite)"},
  {WAIT_FOR_WRITER, NOTHING | OF(WAIT_FOR_POLL),
   WORD "(f?read([^y]|$)|recv|receive|f?gets|connect([^i]|$)|curl_easy_perform|PQgetResult)"},
  {WAIT_FOR_SLEEP, NOTHING, WORD "(nano|u)?sleep$"},
  {WAIT_FOR_SLEEP, SIGNALLED, "!JVM_Sleep|^:java!java\\.lang\\.Thread\\.sleep"},
  {IN_RUBY_SLEEP, SIGNALLED, "^:ruby!Kernel[#.]sleep"},
  {WAIT_FOR_POLL, NOTHING, WORD "(p?poll|p?select6?|io_cqring_wait|io_p?getevents)$"},
  {WAIT_FOR_CHILD, NOTHING, WORD "(do_wait|wait4|waitp?id)$"},
  {WAIT_FOR_CHILD, OF(WAIT_FOR_EVENTS), "!node::SyncProcessRunner::"},
  {IN_PTHREAD_COND, NOTHING | OF(IN_FUTEX), WORD "pthread_cond_"},
  {IN_SEMAPHORE, NOTHING | OF(IN_FUTEX), WORD "sem_(timed|clock)?wait"},
  {IN_FUTEX, NOTHING, WORD "futex"},

  {WAIT_FOR_CONDITION, PRIMITIVE | OF(IN_NAMED_LOCK),
   "!(JVM_MonitorWait|Unsafe_Park)$|^:java!.*\\.(park|wait0?)$|"
   "^:ruby!.*(Queue#|ConditionVariable#|Mutex#sleep|Thread#(join|value))|"
   PYTHON_FUNCTION("wait|join|_wait_for_tstate_lock|get", "threading|queues?")},
  // What is left has come straight from a script's own code, even in a stripped runtime. CPython
  // has a condition variable only for the interpreter, and its other locks are semaphores.
  {WAIT_FOR_INTERPRETER, OF(IN_PTHREAD_COND), "^:(python|ruby)!|^(lib)?python[0-9.]"},
  {IN_NAMED_LOCK, OF(IN_SEMAPHORE), "^:python!"},
  {WAIT_FOR_LOCK, OF(IN_PTHREAD_COND), "^:java![^[]"},
  {IN_NAMED_LOCK, PRIMITIVE | OF(WAIT_FOR_CONDITION) | OF(WAIT_FOR_SLEEP),
   WORD "([Ll]ock|(rd|wr)lock|lock_shared|acquire)( |\\(|$)"},
};
// clang-format on

enum {
  IS_SYSTEM = 1, // the bits of the first rules
  IS_TASK = 2,
  IS_PLUMBING = 4,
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
  return frame->code != PROFILE_CODE_KERNEL &&
         !(rules_matching(judge, frame) & (IS_SYSTEM | IS_PLUMBING));
}

bool stack_judge_is_plumbing(struct stack_judge *judge, const struct stack_frame *frame) {
  return rules_matching(judge, frame) & IS_PLUMBING;
}

static unsigned refine(unsigned kind, uint32_t matches, bool is_own) {
  for (size_t i = 0; i < ARRAY_SIZE(rules); i++)
    if ((matches >> i & 1) && (rules[i].refines & OF(kind)))
      return rules[i].kind;
  return is_own && kind >= IN_FUTEX && kind <= IN_SEMAPHORE ? WAIT_FOR_CONDITION : kind;
}

struct stack_verdict stack_judge_verdict(struct stack_judge *judge,
                                         const struct stack_frames *frames,
                                         bool is_woken_by_thread) {
  struct stack_verdict verdict = {0};
  unsigned kind = WAIT_FOR_UNKNOWN;
  bool is_settled = false, has_plumbing = false, is_whole = frames->count;
  for (size_t i = 0; i < frames->count; i++) {
    const struct stack_frame *frame = &frames->all[i];
    uint32_t matches = rules_matching(judge, frame);
    bool is_own = stack_judge_is_own(judge, frame);
    unsigned refined = is_settled ? kind : refine(kind, matches, is_own);
    verdict.named_by = refined == kind ? verdict.named_by : i;
    kind = refined;
    // A profile interns its text, so equal names are equal pointers.
    if (is_own || (!verdict.depth && frame->code != PROFILE_CODE_KERNEL))
      verdict.place =
          hash_u64((is_own && !verdict.depth ? 0 : verdict.place) ^ (uintptr_t)frame->name);
    verdict.depth += is_own;
    has_plumbing |= matches & IS_PLUMBING;
    verdict.is_in_task |= matches & IS_TASK;
    is_settled |=
        is_own && (frame->code == PROFILE_CODE_RUNTIME || verdict.depth == OWN_NATIVE_FRAMES_READ);
    is_whole &= strcmp(frame->name, PROFILE_TRUNCATED_NAME) != 0 &&
                strcmp(frame->name, PROFILE_RARE_NAME) != 0;
  }
  if (kind == IN_RUBY_SLEEP)
    kind = is_woken_by_thread ? WAIT_FOR_INTERPRETER : WAIT_FOR_SLEEP;
  verdict.kind = kind == IN_NAMED_LOCK ? WAIT_FOR_LOCK
                 : kind >= WAIT_KINDS  ? WAIT_FOR_CONDITION
                                       : (enum wait_kind)kind;
  // An interpreter without its script's frames may be anywhere in that script.
  is_whole &= verdict.depth || !has_plumbing;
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
