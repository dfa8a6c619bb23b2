#include "backends/recorder/store.h"

#include "backends/recorder/store/server.h"
#include "base/clock.h"
#include "base/list.h"
#include "base/log.h"
#include "base/text.h"
#include "budget/cpu_budget.h"
#include <errno.h>
#include <fcntl.h>
#include <poll.h>

// Limit: requests that wait for the disk. Past it: the next fails, and a dump says so.
#define LIMIT_STORE_CALLS 512U

HELPER_DEFINE(STORE_HELPER_NAME, store_serve, struct store_settings)

enum {
  RESPAWN_MS = 2000
};

struct queued {
  struct list link;
  store_handler *handler;
  void *context;
  uint64_t asked_ns;
  int fd;
  size_t size;
  struct store_request request; // with the payload after it
};

static struct {
  const struct sonde_host *host;
  struct store_settings *settings; // NULL unless it is open
  struct helper_packet *packet;    // the last answer
  struct sonde_job *job;
  int socket; // -1 while there is no helper
  enum {
    STORE_STARTING,
    STORE_READY,
    STORE_ANSWERING, // the first in the queue
  } state;
  uint64_t spawned_ns, generation;
  void (*on_loss)(void);
  struct list queue;
  size_t queue_length;
  struct error failure; // why there is no helper
} store = {.socket = -1, .queue = LIST_INITIALIZER(store.queue)};

static int store_spawn(void) {
  store.spawned_ns = clock_now_ns();
  store.state = STORE_STARTING;
  struct helper_launch launch = {STORE_HELPER_NAME, store.settings, sizeof *store.settings, -1};
  int result = helper_spawn(&launch, NULL);
  if (result < 0)
    return ERROR(&store.failure, result, "cannot start the state folder's helper: %s",
                 strerror(-result));
  store.socket = result;
  return 0;
}

static void store_hang_up(void) {
  store.host->job_stop(store.job);
  fd_close(&store.socket);
}

static void answer_failure(struct store_answer *answer) {
  *answer = (struct store_answer){{-EPIPE, store.failure}, .fd = -1};
}

// False if there is none yet.
static bool store_receive(struct store_answer *answer) {
  struct helper_packet *packet = store.packet;
  int result = helper_receive(store.socket, packet);
  if (result == -EAGAIN)
    return false;
  if (result > 0 && packet->type == STORE_PACKET_REPLY && packet->size >= sizeof answer->reply) {
    memcpy(&answer->reply, packet->bytes, sizeof answer->reply);
    answer->payload =
        cursor_make(packet->bytes + sizeof answer->reply, packet->size - sizeof answer->reply);
    answer->fd = helper_fds_take(&packet->fds, 0);
    agent_cpu_budget_add(answer->reply.cpu_ns);
    if (answer->reply.result == 0 && answer->reply.error.message[0])
      log_info("%s", answer->reply.error.message);
    return true;
  }
  helper_fds_close(&packet->fds);
  if (result > 0 && packet->type == STORE_PACKET_FAILURE)
    memcpy(&store.failure, packet->bytes, sizeof store.failure);
  else
    error_format(&store.failure, "the state folder's helper has stopped%s%s",
                 result < 0 ? ": " : "", result < 0 ? strerror(-result) : "");
  store_hang_up();
  answer_failure(answer);
  return true;
}

static void store_await(struct store_answer *answer) {
  while (!store_receive(answer))
    poll(&(struct pollfd){store.socket, POLLIN}, 1, -1);
}

static struct queued *queue_first(void) {
  return list_is_empty(&store.queue) ? NULL : CONTAINER_OF(store.queue.next, struct queued, link);
}

static void queue_answer_first(struct store_answer *answer) {
  struct queued *first = queue_first();
  list_remove(&first->link);
  store.queue_length--;
  if (first->handler)
    first->handler(first->context, answer);
  fd_close(&answer->fd);
  fd_close(&first->fd);
  free(first);
}

static void store_send_first(void) {
  const struct queued *first = queue_first();
  store.state = STORE_ANSWERING;
  int result =
      helper_send(store.socket, STORE_PACKET_REQUEST, &first->request, first->size, first->fd);
  if (result < 0) {
    error_format(&store.failure, "cannot reach the state folder's helper: %s", strerror(-result));
    store_hang_up();
  }
}

static void store_run(void *context UNUSED) {
  struct store_answer answer;
  if (store.socket >= 0 && store_receive(&answer) && store.socket >= 0) {
    bool was_asked = store.state == STORE_ANSWERING;
    store.state = STORE_READY;
    if (was_asked)
      queue_answer_first(&answer);
    if (answer.reply.generation != store.generation) {
      store.generation = answer.reply.generation;
      store.on_loss();
    }
  }
  if (store.socket < 0 && queue_first() &&
      clock_now_ns() - store.spawned_ns > RESPAWN_MS * NS_PER_MS && store.state == STORE_READY)
    store_spawn();
  if (store.socket >= 0 && store.state == STORE_READY && queue_first())
    store_send_first();
  if (store.socket >= 0 && store.host->job_watch(store.job, store.socket, POLLIN, true) < 0) {
    error_format(&store.failure, "the agent ran out of memory");
    store_hang_up();
  }
  if (store.socket >= 0)
    return;
  // What their handlers ask for now is for the next helper.
  store.state = STORE_READY;
  for (size_t count = store.queue_length; count; count--) {
    answer_failure(&answer);
    queue_answer_first(&answer);
  }
}

int store_open(const struct sonde_host *host, const char *path, uint64_t most_bytes,
               void (*on_loss)(void), struct error *error) {
  if (strlen(path) >= sizeof store.settings->path)
    return ERROR(error, -ENAMETOOLONG, "the state folder's path is too long");
  store.host = host;
  store.on_loss = on_loss;
  store.settings = calloc(1, sizeof *store.settings);
  store.packet = malloc(sizeof *store.packet);
  store.job = host->job_new(store_run, NULL);
  if (!store.settings || !store.packet || !store.job)
    return ERROR(error, -ENOMEM, "out of memory");
  TEXT_COPY(store.settings->path, path);
  store.settings->most_bytes = most_bytes;
  struct store_answer answer = {0};
  if (store_spawn() == 0)
    store_await(&answer);
  store.generation = answer.reply.generation;
  store.state = STORE_READY;
  return store.socket < 0 ? ERROR(error, -EIO, "%s", store.failure.message) : 0;
}

void store_ask_now(const struct store_request *request, struct store_answer *answer) {
  answer_failure(answer);
  if (helper_send(store.socket, STORE_PACKET_REQUEST, request, sizeof *request, -1) == 0)
    store_await(answer);
}

void store_close(void) {
  for (struct store_answer answer; queue_first(); queue_answer_first(&answer)) {
    queue_first()->handler = NULL;
    answer_failure(&answer);
  }
  if (store.host)
    store.host->job_free(store.job);
  fd_close(&store.socket);
  free(store.packet);
  store.packet = NULL;
  free(store.settings);
  store.settings = NULL;
}

bool store_is_open(void) {
  return store.settings;
}

uint64_t store_most_bytes(void) {
  return store.settings ? store.settings->most_bytes : UINT64_MAX;
}

bool store_is_idle(void) {
  return !queue_first();
}

uint64_t store_wait_ms(void) {
  return queue_first() ? (clock_now_ns() - queue_first()->asked_ns) / NS_PER_MS : 0;
}

int store_ask(const struct store_request *request, const void *payload, size_t size, int fd,
              store_handler *handler, void *context) {
  if (store.queue_length == LIMIT_STORE_CALLS)
    return -EBUSY;
  AUTO_CLOSE int copy = fd < 0 ? -1 : fcntl(fd, F_DUPFD_CLOEXEC, 0);
  struct queued *queued = fd < 0 || copy >= 0 ? malloc(sizeof *queued + size) : NULL;
  if (!queued)
    return -errno;
  *queued = (struct queued){.handler = handler,
                            context,
                            clock_now_ns(),
                            fd_take(&copy),
                            sizeof *request + size,
                            *request};
  if (size)
    memcpy(queued + 1, payload, size);
  list_append(&store.queue, &queued->link);
  store.queue_length++;
  store.host->job_at(store.job, 0);
  return 0;
}

void store_forget(const void *context) {
  LIST_FOR_EACH (link, &store.queue) {
    struct queued *queued = CONTAINER_OF(link, struct queued, link);
    if (queued->context == context)
      queued->handler = NULL;
  }
}
