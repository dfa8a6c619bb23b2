// What `sonde serve` makes of a request that libmicrohttpd has taken apart. Each line of the input
// is NAME=VALUE: a parameter of the query, or a header. The header "Password" is that of basic
// authentication.
// No one may be admitted without the token, or from another site.
#include "base/clock.h"
#include "base/text.h"
#include "bridges/http/guard.h"
#include "bridges/http/parameters.h"
#include "bridges/http/pyroscope.h"
#include "fuzz/harness.h"
#include "fuzz/input.h"
#include "run/arguments.h"
#include <assert.h>
#include <microhttpd.h>

#define TOKEN "secret"
#define LISTEN_HOST "box"

enum {
  FIELDS = 16
};

struct MHD_Connection {
  struct {
    char *name, *value; // the value is NULL for a line with no '='
  } fields[FIELDS];
  size_t count;
  bool is_stranger;
};

// The linker puts these in place of the real ones.
int visit_fields(struct MHD_Connection *request, enum MHD_ValueKind kind,
                 MHD_KeyValueIteratorN visit,
                 void *context) __asm__("__wrap_MHD_get_connection_values_n");
const char *find_field(struct MHD_Connection *request, enum MHD_ValueKind kind,
                       const char *name) __asm__("__wrap_MHD_lookup_connection_value");
char *copy_login(struct MHD_Connection *request,
                 char **password) __asm__("__wrap_MHD_basic_auth_get_username_password");
void free_login(void *text) __asm__("__wrap_MHD_free");

const union MHD_ConnectionInfo *describe(struct MHD_Connection *request,
                                         enum MHD_ConnectionInfoType type,
                                         ...) __asm__("__wrap_MHD_get_connection_info");
int find_user(int fd, uid_t *user) __asm__("__wrap_peer_find_user");

const union MHD_ConnectionInfo *describe(struct MHD_Connection *request,
                                         enum MHD_ConnectionInfoType type UNUSED, ...) {
  static union MHD_ConnectionInfo info;
  info.connect_fd = request->is_stranger;
  return &info;
}

int find_user(int fd, uid_t *user) {
  *user = geteuid() + (uid_t)fd;
  return 0;
}

int visit_fields(struct MHD_Connection *request, enum MHD_ValueKind kind,
                 MHD_KeyValueIteratorN visit, void *context) {
  for (size_t i = 0; i < request->count; i++) {
    const char *name = request->fields[i].name, *value = request->fields[i].value;
    if (visit(context, kind, name, strlen(name), value, value ? strlen(value) : 0) == MHD_NO)
      break;
  }
  return (int)request->count;
}

const char *find_field(struct MHD_Connection *request, enum MHD_ValueKind kind UNUSED,
                       const char *name) {
  for (size_t i = 0; i < request->count; i++)
    if (strcasecmp(request->fields[i].name, name) == 0)
      return request->fields[i].value;
  return NULL;
}

char *copy_login(struct MHD_Connection *request, char **password) {
  const char *given = find_field(request, MHD_HEADER_KIND, "Password");
  *password = given ? strdup(given) : NULL;
  return given ? strdup("user") : NULL;
}

void free_login(void *text) {
  free(text);
}

// Each text gets an allocation of its own size.
static struct MHD_Connection request_make(const uint8_t *data, size_t size) {
  struct MHD_Connection request = {0};
  AUTO_FREE char *text = input_text(data, size);
  for (char *rest = text, *line; request.count < FIELDS && (line = strsep(&rest, "\n"));) {
    request.fields[request.count].name = strdup(strsep(&line, "="));
    request.fields[request.count++].value = line ? strdup(line) : NULL;
  }
  return request;
}

static void request_free(struct MHD_Connection *request) {
  for (size_t i = 0; i < request->count; i++) {
    free(request->fields[i].name);
    free(request->fields[i].value);
  }
}

static bool is_accepted(parameters_parser *parse, const uint8_t *data, size_t size,
                        struct question *question) {
  CLEANUP(request_free) struct MHD_Connection request = request_make(data, size);
  struct error error = {""};
  int result = parse(&request, question, &error);
  assert(result == 0 ? question->format != NULL : error.message[0]);
  return result == 0;
}

static void run_profile(const uint8_t *data, size_t size) {
  struct question question = {0};
  const sonde_ProfileRequest *capture = &question.capture;
  if (!is_accepted(parameters_parse_profile, data, size, &question))
    return;
  assert(capture->duration_ns && capture->duration_ns <= LIMIT_HTTP_PROFILE_S * NS_PER_S);
  assert(capture->hz <= LIMIT_HTTP_RATE_HZ && question.mode <= CAPTURE_MODE_INTERRUPT);
  int result =
      target_check(&capture->target, (char *const[]){(char[]){"true"}}, &(struct error){0});
  assert(result == 0);
}

static void run_history(const uint8_t *data, size_t size) {
  struct question question = {0};
  const sonde_RecorderDump *window = &question.window;
  if (!is_accepted(parameters_parse_history, data, size, &question))
    return;
  assert(!window->last_ns != !window->from_unix_ns);
  assert(!window->to_unix_ns || window->from_unix_ns < window->to_unix_ns);
}

static bool is_admitted(const struct guard *guard, struct MHD_Connection *request) {
  struct reply refusal = {0};
  bool admitted = guard_admits(guard, request, false, &refusal);
  assert(admitted == !refusal.head.status);
  buffer_free(&refusal.body);
  return admitted;
}

static bool header_has(struct MHD_Connection *request, const char *name, const char *part) {
  const char *value = find_field(request, MHD_HEADER_KIND, name);
  return value && strstr(value, part);
}

// Looser than the guard, but false for any name that another site could own.
static bool may_be_local(const char *authority) {
  size_t length = strcspn(authority, ":");
  return text_starts_with(authority, "[::1]") || strncasecmp(authority, LISTEN_HOST, length) == 0 ||
         strncasecmp(authority, "localhost.", length) == 0 ||
         (text_starts_with(authority, "127.") && strspn(authority, "0123456789.") == length);
}

static void run_guard(const uint8_t *data, size_t size) {
  CLEANUP(request_free) struct MHD_Connection request = request_make(data, size);
  if (is_admitted(&(struct guard){TOKEN, LISTEN_HOST}, &request))
    assert(header_has(&request, "Authorization", " " TOKEN) ||
           header_has(&request, "Password", TOKEN));
  const char *authority = find_field(&request, MHD_HEADER_KIND, "Host");
  if (is_admitted(&(struct guard){"", LISTEN_HOST}, &request))
    assert((!authority || may_be_local(authority)) &&
           !header_has(&request, "Sec-Fetch-Site", "-site"));
  request.is_stranger = true;
  bool admitted = is_admitted(&(struct guard){"", LISTEN_HOST}, &request);
  assert(!admitted);
}

// A server's answer to a push. Only one that calls the profile invalid may lose it.
static void run_answer(const uint8_t *data, size_t size) {
  AUTO_FREE char *body = input_text(data, size);
  static const long statuses[] = {307, 400, 413, 422, 429, 503};
  for (size_t i = 0; i < ARRAY_SIZE(statuses); i++) {
    enum push_outcome outcome = pyroscope_judge(PYROSCOPE_PUSH, statuses[i], body);
    assert(outcome != PUSH_ACCEPTED &&
           (outcome != PUSH_REJECTED || strstr(body, "invalid_argument")));
  }
}

HARNESS_OF_PARTS({'a', run_answer}, {'p', run_profile}, {'h', run_history}, {'g', run_guard})
