#include "bridges/http/server.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/text.h"
#include "bridges/http/graphs.h"
#include "bridges/http/home.h"
#include "bridges/http/job.h"
#include "bridges/http/metrics.h"
#include "bridges/http/own_agent.h"
#include "bridges/http/parameters.h"
#include <errno.h>
#include <fcntl.h>
#include <microhttpd.h>
#include <stdio.h>
#include <sys/signalfd.h>

// Limit: connections at once. Past it: more wait to be accepted.
#define LIMIT_HTTP_CONNECTIONS 512U
// Limit: connections from one address. Past it: more are closed.
#define LIMIT_HTTP_PEER_CONNECTIONS 128U
// Limit: for a peer to send or take a byte. Past it: the connection is closed.
#define LIMIT_HTTP_IDLE_S 20U
// Limit: a request's line and headers. Past it: refused.
#define LIMIT_HTTP_REQUEST_BYTES (32 * KIB)
// Limit: to name and write a profile for HTTP. Past it: 504.
#define LIMIT_HTTP_SYMBOL_MS 120000U
// Limit: for the agent's counters or processes. Past it: the agent counts as down.
#define LIMIT_HTTP_QUERY_MS 5000U
// Limit: a certificate chain or a key. Past it: the server does not start.
#define LIMIT_HTTP_PEM_BYTES (1 * MIB)

struct route {
  const char *path;
  answerer *answer;
  // Set for a profile, of which there may be only so many. The requests of any other route all get
  // the same answer, so those that overlap share one job.
  parameters_parser *parse;
  bool is_public;
};

static const struct route routes[] = {
    {"/", .is_public = true},
    {"/healthz", answer_health, .is_public = true},
    {"/metrics", answer_metrics},
    {"/v1/overview", answer_overview},
    {"/v1/graph"},
    {"/debug/pprof/profile", answer_profile, parameters_parse_profile},
    {"/debug/pprof/history", answer_history, parameters_parse_history},
};
static const struct route other_route = {"other"};

// A job, from its start until its reply has left for every request that waits for it.
struct task {
  struct list link;
  const struct route *route;
  struct job job;
  size_t request_count;
  bool is_kept;
};

struct request {
  struct list link; // linked while the connection is suspended
  struct MHD_Connection *connection;
  const struct route *route;
  struct task *task;
  struct reply own_reply; // if there is no task
  bool has_hung_up;
};

struct server {
  struct server_options *options;
  struct MHD_Daemon *daemon;
  struct buffer certificate, key;
  struct own_agent own_agent;
  struct graphs graphs;
  struct server_counters counters;
  struct list tasks, waiting;
  struct error library_message;
  int signal_fd;
  bool is_stopping, agent_is_down;
};

// Tells of a change only, as probes come all day.
static void note_agent(struct server *server, struct reply *reply) {
  bool is_down = reply->head.status != MHD_HTTP_OK;
  if (is_down && !server->agent_is_down && !server->is_stopping)
    log_error("%.*s", (int)strcspn(buffer_text(&reply->body), "\n"), buffer_text(&reply->body));
  else if (!is_down && server->agent_is_down)
    log_info("the agent answers again");
  server->agent_is_down = is_down;
}

static void task_finish(struct server *server, struct task *task) {
  struct reply *reply = &task->job.reply;
  if (task->is_kept && reply->head.status == MHD_HTTP_OK) {
    graphs_keep(&server->graphs, reply);
  } else if (task->route->answer == answer_metrics) {
    note_agent(server, reply);
    metrics_finish(&server->counters, reply);
  } else if (task->route->answer == answer_health) {
    note_agent(server, reply);
    // Anybody may ask, so the reason is only for the log.
    if (server->agent_is_down)
      reply_say(reply, MHD_HTTP_SERVICE_UNAVAILABLE, "the agent does not answer");
  }
}

static struct task *task_start(struct server *server, const struct route *route,
                               const struct question *question) {
  struct task *task = calloc(1, sizeof *task);
  if (!task)
    return NULL;
  task->route = route;
  task->is_kept = question->is_kept;
  list_append(&server->tasks, &task->link);
  server->counters.profiles += route->parse != NULL;
  job_start(&task->job, route->answer, question,
            route->parse ? question->capture.duration_ns + LIMIT_HTTP_SYMBOL_MS * NS_PER_MS
                         : LIMIT_HTTP_QUERY_MS * NS_PER_MS);
  if (task->job.fd < 0)
    task_finish(server, task);
  return task;
}

static struct task *task_find_running(struct server *server, const struct route *route) {
  LIST_FOR_EACH (at, &server->tasks) {
    struct task *task = CONTAINER_OF(at, struct task, link);
    if (task->route == route && task->job.fd >= 0)
      return task;
  }
  return NULL;
}

static void task_release(struct server *server, struct task *task) {
  if (!task || --task->request_count)
    return;
  job_abort(&task->job, MHD_HTTP_GONE, "nobody waits for this");
  server->counters.profiles -= task->route->parse != NULL;
  buffer_free(&task->job.reply.body);
  list_remove(&task->link);
  free(task);
}

static bool has_body(struct MHD_Connection *connection) {
  const char *length = MHD_lookup_connection_value(connection, MHD_HEADER_KIND, "Content-Length");
  return (length && strcmp(length, "0") != 0) ||
         MHD_lookup_connection_value(connection, MHD_HEADER_KIND, "Transfer-Encoding");
}

// If not, the request has its refusal.
static bool request_admit(struct server *server, struct request *request, const char *method) {
  const struct route *route = request->route;
  struct reply *refusal = &request->own_reply;
  if (!guard_admits(&server->options->guard, request->connection, route->is_public, refusal))
    return false;
  if (route == &other_route)
    reply_say(
        refusal, MHD_HTTP_NOT_FOUND,
        "no such route; there are /, /debug/pprof/profile, /debug/pprof/history, /metrics and "
        "/healthz");
  else if (strcmp(method, "GET") != 0 && (route->parse || strcmp(method, "HEAD") != 0))
    reply_say(refusal, MHD_HTTP_METHOD_NOT_ALLOWED, "use GET");
  else if (has_body(request->connection))
    reply_say(refusal, MHD_HTTP_BAD_REQUEST, "a request has no body; parameters go in the URL");
  return !refusal->head.status;
}

// Gives the request its own reply, or a task.
static void request_begin(struct server *server, struct request *request) {
  const struct route *route = request->route;
  struct reply *reply = &request->own_reply;
  struct question question = server->options->defaults;
  struct error error;
  if (!route->answer && route->is_public)
    home_write(reply);
  else if (!route->answer)
    graphs_answer(&server->graphs,
                  MHD_lookup_connection_value(request->connection, MHD_GET_ARGUMENT_KIND, "id"),
                  reply);
  else if (server->is_stopping)
    reply_say(reply, MHD_HTTP_SERVICE_UNAVAILABLE, "the server is shutting down");
  else if (route->parse && route->parse(request->connection, &question, &error) < 0)
    reply_say(reply, MHD_HTTP_BAD_REQUEST, "%s", error.message);
  else if (route->parse && server->counters.profiles >= server->counters.max_profiles)
    reply_say(reply, MHD_HTTP_TOO_MANY_REQUESTS,
              "as many profiles are under way as --max-profiles allows (%u); try again later",
              (unsigned)server->counters.max_profiles);
  else if ((!route->parse && (request->task = task_find_running(server, route))) ||
           (request->task = task_start(server, route, &question)))
    request->task->request_count++;
  else
    reply_say(reply, MHD_HTTP_SERVICE_UNAVAILABLE, "out of memory");
}

static enum MHD_Result request_answer(struct server *server, struct request *request) {
  const struct reply *reply = request->task ? &request->task->job.reply : &request->own_reply;
  struct MHD_Response *response = reply->body.failed ? NULL : reply_to_response(reply);
  if (!response)
    return MHD_NO;
  server_counters_add_reply(&server->counters, request->route->path, reply->head.status);
  server->counters.sent_bytes += reply->body.size;
  enum MHD_Result result = MHD_queue_response(request->connection, reply->head.status, response);
  MHD_destroy_response(response);
  return result;
}

// Called once the headers are in, again once the request is whole, and after a resumption.
static enum MHD_Result on_request(void *context, struct MHD_Connection *connection,
                                  const char *path, const char *method, const char *version UNUSED,
                                  const char *upload UNUSED, size_t *upload_size UNUSED,
                                  void **state) {
  struct server *server = context;
  struct request *request = *state;
  if (!request) {
    if (!(*state = request = calloc(1, sizeof *request)))
      return MHD_NO;
    *request = (struct request){.connection = connection, .route = &other_route};
    for (size_t i = 0; i < ARRAY_SIZE(routes); i++)
      if (strcmp(path, routes[i].path) == 0)
        request->route = &routes[i];
    // Answering this early closes the connection, with any body unread.
    return request_admit(server, request, method) ? MHD_YES : request_answer(server, request);
  }
  if (request->has_hung_up)
    return MHD_NO;
  if (!request->task && !request->own_reply.head.status)
    request_begin(server, request);
  if (!request->task || request->task->job.fd < 0)
    return request_answer(server, request);
  list_append(&server->waiting, &request->link);
  MHD_suspend_connection(connection);
  return MHD_YES;
}

static void on_request_end(void *context, struct MHD_Connection *connection UNUSED, void **state,
                           enum MHD_RequestTerminationCode code UNUSED) {
  struct request *request = *state;
  if (!request)
    return;
  task_release(context, request->task);
  buffer_free(&request->own_reply.body);
  free(request);
  *state = NULL;
}

// Kept for a failure to start. Later ones are of peers' mistakes, which must not fill the log.
__attribute__((format(printf, 2, 0))) static void
on_library_message(void *context, const char *format, va_list arguments) {
  struct error *first = context;
  if (!first->message[0])
    vsnprintf(first->message, sizeof first->message, format, arguments);
}

// The library does not watch a suspended connection.
static struct pollfd hang_up_pollfd(const struct request *request) {
  return (struct pollfd){
      MHD_get_connection_info(request->connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd,
      POLLRDHUP};
}

static void wait_for_work(struct server *server, uint64_t until_ns) {
  // Every running task has a waiting request.
  struct pollfd fds[2 + 2 * LIMIT_HTTP_CONNECTIONS] = {
      {server->signal_fd, POLLIN},
      {MHD_get_daemon_info(server->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd, POLLIN}};
  nfds_t count = 2;
  LIST_FOR_EACH (at, &server->waiting)
    fds[count++] = hang_up_pollfd(CONTAINER_OF(at, struct request, link));
  LIST_FOR_EACH (at, &server->tasks) {
    const struct job *job = &CONTAINER_OF(at, struct task, link)->job;
    if (job->fd >= 0) {
      fds[count++] = (struct pollfd){job->fd, POLLIN};
      until_ns = MIN(until_ns, job->deadline_ns);
    }
  }
  MHD_UNSIGNED_LONG_LONG library_ms = INT32_MAX;
  MHD_get_timeout(server->daemon, &library_ms);
  uint64_t now_ns = clock_now_ns(), own_ms = (MAX(until_ns, now_ns) - now_ns) / NS_PER_MS + 1;
  poll(fds, count, (int)MIN(MIN(own_ms, library_ms), INT32_MAX));
}

static void advance(struct server *server) {
  for (struct signalfd_siginfo signal; read(server->signal_fd, &signal, sizeof signal) > 0;)
    server->is_stopping |= signal.ssi_signo != SIGCHLD;
  LIST_FOR_EACH (at, &server->tasks) {
    struct task *task = CONTAINER_OF(at, struct task, link);
    if (task->job.fd < 0)
      continue;
    if (server->is_stopping)
      job_abort(&task->job, MHD_HTTP_SERVICE_UNAVAILABLE, "the server is shutting down");
    if (job_advance(&task->job))
      task_finish(server, task);
  }
  LIST_FOR_EACH (at, &server->waiting) {
    struct request *request = CONTAINER_OF(at, struct request, link);
    if (request->task->job.fd >= 0) {
      struct pollfd peer = hang_up_pollfd(request);
      if (poll(&peer, 1, 0) <= 0)
        continue;
      request->has_hung_up = true;
      server->counters.hang_ups++;
      task_release(server, request->task);
      request->task = NULL;
    }
    list_remove(&request->link);
    MHD_resume_connection(request->connection);
  }
  MHD_run(server->daemon);
}

static int read_pem(const char *path, struct buffer *out, struct error *error) {
  AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
  int result = fd < 0 ? -errno : file_read_all(fd, out, LIMIT_HTTP_PEM_BYTES);
  if (result < 0)
    return ERROR(error, result, "cannot read %s: %s", path, strerror(-result));
  if (!strstr(buffer_text(out), "-----BEGIN "))
    return ERROR(error, -EINVAL, "%s is not in PEM format", path);
  return 0;
}

static int start_daemon(struct server *server, struct error *error) {
  struct server_options *options = server->options;
  bool has_tls = options->certificate_file;
  if (has_tls && (read_pem(options->certificate_file, &server->certificate, error) < 0 ||
                  read_pem(options->key_file, &server->key, error) < 0))
    return -EINVAL;
  int fd = listener_open(&options->listener, error);
  if (fd < 0)
    return fd;
  struct MHD_OptionItem items[] = {
      {MHD_OPTION_LISTEN_SOCKET, fd},
      {MHD_OPTION_CONNECTION_LIMIT, LIMIT_HTTP_CONNECTIONS},
      {MHD_OPTION_PER_IP_CONNECTION_LIMIT, LIMIT_HTTP_PEER_CONNECTIONS},
      {MHD_OPTION_CONNECTION_TIMEOUT, LIMIT_HTTP_IDLE_S},
      {MHD_OPTION_CONNECTION_MEMORY_LIMIT, LIMIT_HTTP_REQUEST_BYTES},
      {MHD_OPTION_NOTIFY_COMPLETED, (intptr_t)on_request_end, server},
      {has_tls ? MHD_OPTION_HTTPS_MEM_CERT : MHD_OPTION_END, 0, server->certificate.data},
      {MHD_OPTION_HTTPS_MEM_KEY, 0, server->key.data},
      {MHD_OPTION_HTTPS_PRIORITIES, 0, (void *)"NORMAL:-VERS-TLS1.0:-VERS-TLS1.1"},
      {MHD_OPTION_END},
  };
  unsigned flags = MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME | MHD_USE_ERROR_LOG;
  server->daemon =
      MHD_start_daemon(flags | (has_tls ? MHD_USE_TLS : 0), 0, NULL, NULL, on_request, server,
                       MHD_OPTION_EXTERNAL_LOGGER, on_library_message, &server->library_message,
                       MHD_OPTION_ARRAY, items, MHD_OPTION_END);
  const char *reason = text_trim(server->library_message.message);
  if (!server->daemon && has_tls)
    return ERROR(error, -EINVAL, "cannot serve with the certificate %s and the key %s: %s",
                 options->certificate_file, options->key_file, reason);
  return server->daemon ? 0 : ERROR(error, -EIO, "cannot start the HTTP server: %s", reason);
}

static int catch_signals(struct server *server, struct error *error) {
  sigset_t set;
  struct sigaction hangup;
  sigemptyset(&set);
  sigaddset(&set, SIGTERM);
  sigaddset(&set, SIGINT);
  sigaddset(&set, SIGCHLD);
  // nohup(1) asks for the server to go on.
  if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN)
    sigaddset(&set, SIGHUP);
  signal(SIGPIPE, SIG_IGN);
  signal(SIGCHLD, SIG_DFL);
  sigprocmask(SIG_BLOCK, &set, NULL);
  server->signal_fd = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
  return server->signal_fd < 0 ? ERROR(error, -errno, "cannot catch signals: %m") : 0;
}

static void server_free(struct server *server) {
  if (server->daemon)
    MHD_stop_daemon(server->daemon);
  own_agent_stop(&server->own_agent);
  graphs_free(&server->graphs);
  fd_close(&server->signal_fd);
  buffer_free(&server->certificate);
  buffer_free(&server->key);
}

int server_run(struct server_options *options, struct error *error) {
  CLEANUP(server_free) struct server server = {options, .signal_fd = -1};
  list_init(&server.tasks);
  list_init(&server.waiting);
  server.counters.start_unix_ns = clock_read_ns(CLOCK_REALTIME);
  options->defaults.bound.started_ns = clock_read_ns(CLOCK_BOOTTIME);
  server.counters.max_profiles = options->max_profiles;
  int result = catch_signals(&server, error);
  if (result < 0 || (result = start_daemon(&server, error)) < 0)
    return result;
  log_info("listening on http%s://%s", options->certificate_file ? "s" : "",
           options->listener.bound);
  log_info("the agent is %s",
           options->defaults.address ? options->defaults.address : "a private one");
  if (!options->defaults.address) {
    if ((result = own_agent_start(&server.own_agent, error)) < 0)
      return result;
    options->defaults.address = server.own_agent.address;
  }
  log_never_block();
  while (!server.is_stopping) {
    wait_for_work(&server, own_agent_tend(&server.own_agent));
    advance(&server);
  }
  // The refusals of the requests that were waiting may need one more turn to leave.
  MHD_run(server.daemon);
  return 0;
}
