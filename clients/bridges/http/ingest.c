#include "bridges/http/ingest.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/text.h"
#include "bridges/http/listener.h"
#include <ctype.h>
#include <curl/curl.h>
#include <errno.h>
#include <gnutls/gnutls.h>
#include <inttypes.h>
#include <string.h>

// Limit: a name, a label or a tenant. Past it: refused.
#define LIMIT_PUSH_TEXT_BYTES 1024U
// Limit: a token or a password. Past it: refused.
#define LIMIT_PUSH_SECRET_BYTES (8 * KIB)
// Limit: to connect. Past it: it is tried again.
#define LIMIT_PUSH_CONNECT_MS 10000U
// Limit: a whole request. Past it: it is tried again.
#define LIMIT_PUSH_REQUEST_MS 60000U
// Limit: for the request in flight at a signal. Past it: it is given up.
#define LIMIT_PUSH_PARTING_MS 5000U

#define LABEL_NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_."

enum {
  EXCERPT_BYTES = 400,                          // of a server's response
  RESPONSE_BYTES = 4 * LIMIT_PUSH_SECRET_BYTES, // room for a secret that begins in the excerpt
};

struct ingest {
  const struct ingest_options *options;
  CURL *curl;
  struct buffer url;
  enum pyroscope_route route;
  struct buffer secret, credentials; // as given, and as sent
};

struct attempt {
  const struct interrupts *interrupts;
  struct buffer request, response;
  uint64_t signal_ns;
  bool was_sent;
};

static bool is_plain(const char *text) {
  char copy[LIMIT_PUSH_TEXT_BYTES + 1];
  TEXT_COPY(copy, text);
  text_make_printable(copy);
  return strcmp(copy, text) == 0 && text_trim(copy)[0];
}

static bool has_label(const struct ingest_options *options, size_t count, const char *name,
                      size_t length) {
  for (size_t i = 0; i < count; i++)
    if (strncmp(options->series.labels[i], name, length) == 0 &&
        options->series.labels[i][length] == '=')
      return true;
  return false;
}

static int check_names(const struct ingest_options *options, struct error *error) {
  if (!is_plain(options->series.service) ||
      options->series.service[strspn(options->series.service, LABEL_NAME_LETTERS "-/")])
    return ERROR(error, -EINVAL, "--service takes a name of letters, digits and _ . - /");
  if (options->tenant && !is_plain(options->tenant))
    return ERROR(error, -EINVAL, "--tenant takes one line of text");
  if (options->user && (!is_plain(options->user) || strchr(options->user, ':')))
    return ERROR(error, -EINVAL, "--user takes a name alone; the password goes in --password-file");
  for (size_t i = 0; i < options->series.label_count; i++) {
    const char *label = options->series.labels[i];
    size_t length = strspn(label, LABEL_NAME_LETTERS);
    if (!length || label[length] != '=' || isdigit((unsigned char)label[0]) ||
        text_starts_with(label, "__"))
      return ERROR(error, -EINVAL,
                   "'%.64s' is not NAME=VALUE, with a name of letters, digits, _ and . that begins "
                   "with neither a digit nor __",
                   label);
    if (!is_plain(label + length + 1) || strpbrk(label, PYROSCOPE_LABEL_STOPS))
      return ERROR(error, -EINVAL,
                   "the label %.*s needs a value of 1 to %u bytes, with no comma or brace",
                   (int)length, label, LIMIT_PUSH_TEXT_BYTES);
    if (text_starts_with(label, "service_name="))
      return ERROR(error, -EINVAL, "give service_name with --service");
    if (has_label(options, i, label, length))
      return ERROR(error, -EINVAL, "the label %.*s is given twice", (int)length, label);
  }
  return 0;
}

// Appends a part of the URL, and tells whether it has that part.
static bool url_part(CURLU *url, CURLUPart which, struct buffer *out) {
  char *part = NULL;
  bool is_there = curl_url_get(url, which, &part, CURLU_NO_DEFAULT_PORT) == CURLUE_OK;
  if (is_there && out)
    buffer_append_text(out, part);
  curl_free(part);
  return is_there;
}

static void url_free(CURLU **url) {
  curl_url_cleanup(*url);
}

// No message quotes the URL before it is known to hold no secret.
static int parse_url(struct ingest *ingest, bool *is_exposed, struct error *error) {
  CLEANUP(url_free) CURLU *url = curl_url();
  AUTO_BUFFER struct buffer scheme = {0};
  AUTO_BUFFER struct buffer host = {0};
  if (!url || curl_url_set(url, CURLUPART_URL, ingest->options->url, 0) != CURLUE_OK ||
      !url_part(url, CURLUPART_SCHEME, &scheme) ||
      (strcmp(buffer_text(&scheme), "http") != 0 && strcmp(buffer_text(&scheme), "https") != 0))
    return ERROR(error, -EINVAL, "give an http:// or https:// URL, such as http://localhost:4040");
  if (url_part(url, CURLUPART_USER, NULL) || url_part(url, CURLUPART_PASSWORD, NULL))
    return ERROR(error, -EINVAL,
                 "every user can read a password in a URL; use --user and --password-file");
  if (url_part(url, CURLUPART_QUERY, NULL) || url_part(url, CURLUPART_FRAGMENT, NULL))
    return ERROR(error, -EINVAL, "the URL takes no ? or #; use --service and --label");
  url_part(url, CURLUPART_HOST, &host);
  *is_exposed = strcmp(buffer_text(&scheme), "http") == 0 && !host_is_loopback(buffer_text(&host));
  url_part(url, CURLUPART_URL, &ingest->url);
  while (text_ends_with(buffer_text(&ingest->url), "/"))
    ingest->url.size--;
  // The first slashes are the scheme's, and a host may be called "ingest".
  const char *path = strchr(buffer_text(&ingest->url) + scheme.size + strlen("://"), '/');
  for (size_t i = 0; path && i < ARRAY_SIZE(pyroscope_paths); i++)
    if (text_ends_with(path, pyroscope_paths[i]))
      ingest->url.size -= strlen(pyroscope_paths[i]);
  buffer_text(&ingest->url);
  return ingest->url.failed ? ERROR(error, -ENOMEM, "out of memory") : 0;
}

// Leaves `out` empty if there is neither a file nor a variable.
static int read_secret(const char *path, const char *variable, struct buffer *out,
                       struct error *error) {
  char text[LIMIT_PUSH_SECRET_BYTES + 2];
  const char *value = getenv(variable), *source = path ? path : variable;
  buffer_clear(out);
  if (!path && (!value || !value[0]))
    return 0;
  ssize_t length = path ? file_read_text(text, sizeof text, "%s", path)
                        : snprintf(text, sizeof text, "%s", value);
  if (length < 0)
    return ERROR(error, -EIO, "cannot read %s: %s", path, strerror((int)-length));
  if (length > LIMIT_PUSH_SECRET_BYTES)
    return ERROR(error, -EFBIG, "the secret in %s is longer than %u bytes", source,
                 LIMIT_PUSH_SECRET_BYTES);
  bool is_text = strlen(text) == (size_t)length;
  const char *secret = text_trim(text);
  if (!is_text || !secret[0] || strpbrk(secret, "\r\n"))
    return ERROR(error, -EILSEQ, "%s must hold the secret as one line of ASCII or UTF-8", source);
  buffer_append_text(out, secret);
  return out->failed ? ERROR(error, -ENOMEM, "out of memory") : 0;
}

// For every request, so that a secret can be replaced under a running push.
static int load_credentials(struct ingest *ingest, struct error *error) {
  const struct ingest_options *options = ingest->options;
  int result =
      options->user
          ? read_secret(options->password_file, "SONDE_PUSH_PASSWORD", &ingest->secret, error)
          : read_secret(options->bearer_file, "SONDE_PUSH_BEARER", &ingest->secret, error);
  buffer_clear(&ingest->credentials);
  if (result < 0 || !options->user) {
    buffer_append_text(&ingest->credentials, buffer_text(&ingest->secret));
    return result;
  }
  if (!ingest->secret.size)
    return ERROR(error, -EINVAL, "--user needs --password-file or $SONDE_PUSH_PASSWORD");
  AUTO_BUFFER struct buffer pair = {0};
  buffer_printf(&pair, "%s:%s", options->user, buffer_text(&ingest->secret));
  gnutls_datum_t encoded;
  if (pair.failed ||
      gnutls_base64_encode2(&(gnutls_datum_t){pair.data, (unsigned)pair.size}, &encoded) < 0)
    return ERROR(error, -ENOMEM, "out of memory");
  buffer_append(&ingest->credentials, encoded.data, encoded.size);
  gnutls_free(encoded.data);
  return 0;
}

int ingest_open(const struct ingest_options *options, struct ingest **opened, struct error *error) {
  if (options->bearer_file && options->user)
    return ERROR(error, -EINVAL, "give either --bearer-file or --user");
  if (options->password_file && !options->user)
    return ERROR(error, -EINVAL, "--password-file needs --user");
  if (options->ca_file && access(options->ca_file, R_OK) < 0)
    return ERROR(error, -EIO, "cannot read %s: %m", options->ca_file);
  struct ingest *ingest = *opened = calloc(1, sizeof *ingest);
  if (!ingest || !(ingest->curl = curl_easy_init()))
    return ERROR(error, -ENOMEM, "cannot start libcurl");
  ingest->options = options;
  bool is_exposed = false;
  int result = check_names(options, error);
  if (result < 0 || (result = parse_url(ingest, &is_exposed, error)) < 0 ||
      (result = load_credentials(ingest, error)) < 0)
    return result;
  if (is_exposed && ingest->secret.size)
    log_info("the URL is not https://, so the credentials cross the network unencrypted");
  return 0;
}

void ingest_close(struct ingest *ingest) {
  if (!ingest)
    return;
  curl_easy_cleanup(ingest->curl);
  buffer_free(&ingest->url);
  buffer_free(&ingest->secret);
  buffer_free(&ingest->credentials);
  free(ingest);
}

const char *ingest_url(const struct ingest *ingest) {
  return (const char *)ingest->url.data;
}

static void build_request(const struct ingest *ingest, const struct pyroscope_profile *profile,
                          struct buffer *url, struct buffer *body) {
  buffer_printf(url, "%s%s", ingest_url(ingest), pyroscope_paths[ingest->route]);
  if (ingest->route == PYROSCOPE_PUSH) {
    pyroscope_write_push(&ingest->options->series, profile, body);
    return;
  }
  AUTO_BUFFER struct buffer name = {0};
  pyroscope_write_name(&ingest->options->series, profile, &name);
  char *escaped = curl_easy_escape(ingest->curl, buffer_text(&name), 0);
  buffer_printf(url, "?name=%s&from=%" PRIu64 "&until=%" PRIu64 "&format=pprof&spyName=sonde",
                escaped ? escaped : "", profile->from_s, profile->until_s);
  url->failed |= name.failed || !escaped;
  curl_free(escaped);
  buffer_append(body, profile->pprof.data, profile->pprof.size);
}

static bool add_header(struct curl_slist **headers, const char *start, const char *value) {
  AUTO_BUFFER struct buffer line = {0};
  buffer_printf(&line, "%s%s", start, value);
  struct curl_slist *longer = curl_slist_append(*headers, buffer_text(&line));
  *headers = longer ? longer : *headers;
  return longer && !line.failed;
}

static bool build_headers(struct ingest *ingest, struct curl_slist **headers) {
  const struct ingest_options *options = ingest->options;
  return add_header(headers, "Content-Type: ",
                    ingest->route == PYROSCOPE_PUSH ? "application/proto"
                                                    : "application/octet-stream") &&
         add_header(headers, "Expect:", "") &&
         (!options->tenant || add_header(headers, "X-Scope-OrgID: ", options->tenant)) &&
         (!ingest->secret.size ||
          add_header(headers, options->user ? "Authorization: Basic " : "Authorization: Bearer ",
                     buffer_text(&ingest->credentials)));
}

static int on_connected(void *context, char *peer UNUSED, char *own UNUSED, int peer_port UNUSED,
                        int own_port UNUSED) {
  ((struct attempt *)context)->was_sent = true;
  return CURL_PREREQFUNC_OK;
}

static size_t on_body(char *data, size_t size UNUSED, size_t count, void *context) {
  struct buffer *response = &((struct attempt *)context)->response;
  buffer_append(response, data, MIN(count, RESPONSE_BYTES - response->size));
  return response->size < RESPONSE_BYTES ? count : 0;
}

// A request that has left gets a while for its answer, which settles its window.
static int on_progress(void *context, curl_off_t to_get UNUSED, curl_off_t got UNUSED,
                       curl_off_t to_put UNUSED, curl_off_t put UNUSED) {
  struct attempt *attempt = context;
  if (!attempt->interrupts->signal)
    return 0;
  if (!attempt->signal_ns)
    attempt->signal_ns = clock_now_ns();
  return !attempt->was_sent || attempt->interrupts->insisted ||
         clock_now_ns() - attempt->signal_ns > LIMIT_PUSH_PARTING_MS * NS_PER_MS;
}

// Redirects are not followed: the credentials are for this URL alone.
static CURLcode perform(struct ingest *ingest, struct attempt *attempt, const char *url,
                        struct curl_slist *headers, char detail[static CURL_ERROR_SIZE]) {
  CURL *curl = ingest->curl;
  curl_easy_reset(curl);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail);
  curl_easy_setopt(curl, CURLOPT_URL, url);
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "sonde/" SONDE_VERSION);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
  curl_easy_setopt(curl, CURLOPT_POSTFIELDS, attempt->request.data);
  curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)attempt->request.size);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT_MS, (long)LIMIT_PUSH_CONNECT_MS);
  curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, (long)LIMIT_PUSH_REQUEST_MS);
  curl_easy_setopt(curl, CURLOPT_PREREQFUNCTION, on_connected);
  curl_easy_setopt(curl, CURLOPT_PREREQDATA, attempt);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, attempt);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, attempt);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  if (ingest->options->ca_file) {
    curl_easy_setopt(curl, CURLOPT_CAINFO, ingest->options->ca_file);
    curl_easy_setopt(curl, CURLOPT_CAPATH, NULL);
  }
  CURLcode code = curl_easy_perform(curl);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, NULL);
  return code;
}

// A server may quote the request.
static void blot_out(struct buffer *text, const struct buffer *secret) {
  if (!text->size || !secret->size)
    return;
  uint8_t *end = text->data + text->size;
  for (uint8_t *at = text->data; (at = memmem(at, (size_t)(end - at), secret->data, secret->size));
       at += secret->size)
    memset(at, '*', secret->size);
}

static void judge_status(struct ingest *ingest, struct attempt *attempt, long status,
                         struct ingest_result *result) {
  result->outcome = pyroscope_judge(ingest->route, status, buffer_text(&attempt->response));
  const char *advice = result->outcome != PUSH_MISDIRECTED ? ""
                       : status < 400 ? " (a redirect is not followed: give the final URL)"
                       : status == 401 || status == 403 || status == 407
                           ? " (check the credentials and --tenant)"
                       : status == 400 ? " (check the URL and the labels)"
                                       : " (check the URL)";
  curl_off_t retry_after_s = 0;
  curl_easy_getinfo(ingest->curl, CURLINFO_RETRY_AFTER, &retry_after_s);
  result->retry_after_s = (uint64_t)MAX(retry_after_s, 0);
  blot_out(&attempt->response, &ingest->credentials);
  blot_out(&attempt->response, &ingest->secret);
  char excerpt[EXCERPT_BYTES];
  TEXT_COPY(excerpt, buffer_text(&attempt->response));
  const char *trimmed = text_trim(excerpt);
  error_format(&result->error, "the server answered %ld%s%s%s", status, advice,
               trimmed[0] ? ": " : "", trimmed);
}

// Returns the status, or 0 if none came.
static long try_route(struct ingest *ingest, const struct pyroscope_profile *profile,
                      const struct interrupts *interrupts, struct ingest_result *result) {
  AUTO_BUFFER struct buffer url = {0};
  struct curl_slist *headers = NULL;
  struct attempt attempt = {interrupts};
  char detail[CURL_ERROR_SIZE] = "";
  long status = 0;
  CURLcode code = CURLE_OUT_OF_MEMORY;
  build_request(ingest, profile, &url, &attempt.request);
  if (!url.failed && !attempt.request.failed && build_headers(ingest, &headers)) {
    code = perform(ingest, &attempt, buffer_text(&url), headers, detail);
    curl_easy_getinfo(ingest->curl, CURLINFO_RESPONSE_CODE, &status);
  }
  // The status is the acknowledgement, whatever becomes of the rest of the response.
  if (status >= 200) {
    judge_status(ingest, &attempt, status, result);
  } else {
    error_format(&result->error, "cannot send to %s: %s", ingest_url(ingest),
                 detail[0] ? detail : curl_easy_strerror(code));
    bool is_distrusted = code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
    result->outcome = is_distrusted ? PUSH_MISDIRECTED : PUSH_FAILED;
  }
  curl_slist_free_all(headers);
  buffer_free(&attempt.request);
  buffer_free(&attempt.response);
  return status;
}

struct ingest_result ingest_send(struct ingest *ingest, const struct pyroscope_profile *profile,
                                 const struct interrupts *interrupts) {
  struct ingest_result result = {PUSH_FAILED};
  if (load_credentials(ingest, &result.error) < 0)
    return result;
  // Each profile tries the better route first: a 404 can also be a proxy's, during an outage.
  ingest->route = PYROSCOPE_PUSH;
  long status = try_route(ingest, profile, interrupts, &result);
  if (status == 404 || status == 405 || status == 501) {
    ingest->route = PYROSCOPE_INGEST;
    try_route(ingest, profile, interrupts, &result);
  }
  return result;
}
