#include "bench/servers.h"

#include "base/clock.h"
#include "base/sibling.h"
#include "bench/harness.h"
#include <inttypes.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <sys/resource.h>

enum {
  FRAME_BYTES = 480,
  THREAD_STACK_BYTES = 64 * KIB,
  // Longer than reading the clock, and shorter than a host's turn for another machine.
  SHORTEST_GAP_NS = 500,
  LONGEST_GAP_NS = 500000,
};

// The first answer, which no request asks for, says that the server is ready.
static bool answer_and_read(uint64_t first, uint64_t second, uint64_t *units) {
  char line[32] = "";
  if (dprintf(STDOUT_FILENO, "%" PRIu64 " %" PRIu64 "\n", first, second) < 0 ||
      read(STDIN_FILENO, line, sizeof line - 1) <= 0)
    return false;
  *units = strtoull(line, NULL, 10);
  return true;
}

static long preemptions(void) {
  struct rusage usage;
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nivcsw;
}

static void spin(void) {
  for (uint64_t lost_ns = 0, ran_ns = 0, us; answer_and_read(lost_ns, ran_ns, &us);) {
    lost_ns = ran_ns = 0;
    long seen = preemptions();
    for (uint64_t earlier_ns = clock_now_ns(); ran_ns < us * NS_PER_US;) {
      uint64_t gap_ns = clock_now_ns() - earlier_ns;
      earlier_ns += gap_ns;
      if (gap_ns >= SHORTEST_GAP_NS) {
        // A gap in which another program ran says nothing of interrupts.
        long before = seen;
        seen = preemptions();
        earlier_ns = clock_now_ns();
        if (seen != before || gap_ns > LONGEST_GAP_NS)
          continue;
        lost_ns += gap_ns;
      }
      ran_ns += gap_ns;
    }
  }
}

__attribute__((noinline)) static void descend(size_t frames) {
  volatile char frame[FRAME_BYTES];
  for (size_t i = 0; i < sizeof frame; i++)
    frame[i] = (char)(frames + i);
  if (frames)
    descend(frames - 1);
  else
    spin();
  frame[0] = frame[1];
}

static void *spinner_thread(void *server) {
  descend(((const struct bench_server *)server)->stack_bytes / FRAME_BYTES);
  return NULL;
}

// On a thread of its own, whose stack holds nothing of the benchmark's.
int spinner_main(void *server) {
  pthread_t thread;
  return pthread_create(&thread, NULL, spinner_thread, server) || pthread_join(thread, NULL);
}

static void *pass_on(void *own_turn) {
  for (sem_t *turn = own_turn; sem_wait(turn) == 0;)
    sem_post(turn + 1);
  return NULL;
}

int switcher_main(void *server) {
  unsigned others = ((const struct bench_server *)server)->thread_count - 1;
  sem_t *turns = calloc(others + 1, sizeof *turns); // the threads outlive this function
  if (!turns)
    return EXIT_FAILURE;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes,
                            MAX((size_t)THREAD_STACK_BYTES, (size_t)PTHREAD_STACK_MIN));
  for (unsigned i = 0; i <= others; i++)
    sem_init(&turns[i], 0, 0);
  pthread_t thread;
  for (unsigned i = 0; i < others; i++)
    if (pthread_create(&thread, &attributes, pass_on, &turns[i])) {
      dprintf(STDERR_FILENO, "cannot start that many threads\n");
      return EXIT_FAILURE;
    }
  for (uint64_t laps; answer_and_read(0, 0, &laps);)
    while (laps--) {
      sem_post(&turns[0]);
      sem_wait(&turns[others]);
    }
  return EXIT_SUCCESS;
}

const struct bench_server bench_two_switching_threads = {
    "2 threads that only switch", {"the threads"}, .function = switcher_main, .thread_count = 2};

static int built_in_main(UNUSED void *server) {
  for (uint64_t units, sum = 0; answer_and_read(sum, 0, &units);)
    sum = (uint64_t)bench_compute(units, BENCH_FEW_WORDS);
  return EXIT_SUCCESS;
}

static const char sqlite_table[] =
    "CREATE TABLE t(k INTEGER PRIMARY KEY, v TEXT);"
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i+1 FROM n WHERE i<8)"
    " INSERT INTO t SELECT i, hex(i*2654435761) FROM n; SELECT 0;";

// Each prints a line at its start. A unit takes some tens of microseconds.
static const struct bench_server servers[] = {
    {"sqlite3",
     {"sqlite3", "-batch", "-init", "/dev/null", "-cmd", sqlite_table, ":memory:"},
     "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i+1 FROM n WHERE i<",
     ") SELECT sum((SELECT length(group_concat(w)) FROM"
     " (SELECT printf('%x-%s', (a.k*i)%61, substr(b.v,1,4)) AS w, count(*) AS c"
     " FROM t a JOIN t b ON b.k=(a.k*i)%8+1 GROUP BY w ORDER BY c, w))) FROM n;"},
    {"the built-in workload", {"the built-in workload"}, .function = built_in_main},
    {"python3",
     {"python3", "-I", "-u", "-c",
      "import json, sys\n"
      "print()\n"
      "for line in sys.stdin:\n"
      "  print(sum(len(json.loads(json.dumps({str(k): k for k in range(8)})))"
      " for _ in range(int(line))))"}},
    {"perl",
     {"perl", "-e",
      "$| = 1; print qq(\\n); while (<STDIN>) { my $n; for my $i (1 .. $_) {"
      " $n += () = join(q( ), sort map { $_ * $i % 97 } 1 .. 20) =~ /\\d+/g } print qq($n\\n) }"}},
    {"node",
     {"node", "-e",
      "const fs = require('fs'), line = Buffer.alloc(32);"
      "for (let n = 0, size; fs.writeSync(1, n + '\\n'), size = fs.readSync(0, line);)"
      "  for (let i = parseInt(line.toString('utf8', 0, size)); i--;)"
      "    n += JSON.parse(JSON.stringify(Array.from({length: 20}, (_, j) => ({id: i * j % 97}))))"
      "      .sort((a, b) => a.id - b.id)[3].id;"}},
};

const struct bench_server *bench_server_at(size_t index) {
  return index < ARRAY_SIZE(servers) ? &servers[index] : NULL;
}

bool bench_server_is_installed(const struct bench_server *server) {
  return server->function || program_is_installed(server->arguments[0]);
}

const struct bench_server *bench_server_usual(void) {
  return &servers[bench_server_is_installed(&servers[0]) ? 0 : 1];
}
