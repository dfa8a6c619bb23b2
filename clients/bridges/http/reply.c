#include "bridges/http/reply.h"

#include "base/text.h"
#include <errno.h>
#include <microhttpd.h>
#include <stdarg.h>
#include <stdio.h>

// A flame graph holds a target's names, so it gets no origin, and with that no way to the token.
#define GRAPH_POLICY "sandbox allow-scripts; frame-ancestors 'none'"
#define DATA_POLICY "default-src 'none'; frame-ancestors 'none'"
// The graphs that the page shows inherit this, and their scripts are inline.
#define HOME_POLICY                                                                                \
  DATA_POLICY "; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "           \
              "connect-src 'self'; form-action 'none'; base-uri 'none'"

static const struct {
  const char *type, *policy;
} contents[] = {
    [CONTENT_TEXT] = {"text/plain; charset=utf-8", DATA_POLICY},
    [CONTENT_METRICS] = {"text/plain; version=0.0.4; charset=utf-8", DATA_POLICY},
    [CONTENT_JSON] = {"application/json", DATA_POLICY},
    [CONTENT_HOME] = {"text/html; charset=utf-8", HOME_POLICY},
    [CONTENT_HTML] = {"text/html; charset=utf-8", GRAPH_POLICY},
    [CONTENT_SVG] = {"image/svg+xml", GRAPH_POLICY},
    [CONTENT_PPROF] = {"application/octet-stream", DATA_POLICY},
};

void reply_say(struct reply *reply, unsigned status, const char *format, ...) {
  char sentence[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(sentence, sizeof sentence, format, arguments);
  va_end(arguments);
  text_make_printable(sentence);
  buffer_free(&reply->body);
  buffer_printf(&reply->body, "%s\n", sentence);
  reply->head = (struct reply_head){status, CONTENT_TEXT};
}

unsigned reply_status_for(int error) {
  switch (-error) {
  case EINVAL:
  case ERANGE:
    return MHD_HTTP_BAD_REQUEST;
  case EACCES:
  case EPERM:
    return MHD_HTTP_FORBIDDEN;
  case ENOENT:
  case ESRCH:
    return MHD_HTTP_NOT_FOUND;
  case ENOSYS:
  case EOPNOTSUPP:
    return MHD_HTTP_NOT_IMPLEMENTED;
  case EBUSY:
  case ENOSPC:
  case ENOMEM:
  case ESHUTDOWN:
  case ECONNRESET:
    return MHD_HTTP_SERVICE_UNAVAILABLE;
  case ETIMEDOUT:
    return MHD_HTTP_GATEWAY_TIMEOUT;
  default:
    return MHD_HTTP_BAD_GATEWAY;
  }
}

struct MHD_Response *reply_to_response(const struct reply *reply) {
  unsigned status = reply->head.status;
  enum content content = reply->head.content;
  bool may_pass = status == MHD_HTTP_TOO_MANY_REQUESTS || status == MHD_HTTP_SERVICE_UNAVAILABLE;
  const char *const headers[][2] = {
      {"Content-Type", contents[content].type},
      {"Content-Security-Policy", contents[content].policy},
      {"Cache-Control", "no-store"},
      {"X-Content-Type-Options", "nosniff"},
      {"Cross-Origin-Resource-Policy", "same-origin"},
      {"Content-Disposition",
       content == CONTENT_PPROF ? "attachment; filename=\"profile.pb.gz\"" : ""},
      {"Sonde-Warning", reply->head.warning},
      {"Sonde-Graph", reply->head.graph_id},
      // pprof shows the text of an error only with this.
      {"X-Go-Pprof", status != MHD_HTTP_OK ? "1" : ""},
      {"WWW-Authenticate", status == MHD_HTTP_UNAUTHORIZED ? "Bearer realm=\"sonde\"" : ""},
      {"Allow", status == MHD_HTTP_METHOD_NOT_ALLOWED ? "GET" : ""},
      {"Retry-After", may_pass ? "1" : ""},
  };
  struct MHD_Response *response =
      MHD_create_response_from_buffer(reply->body.size, reply->body.data, MHD_RESPMEM_PERSISTENT);
  for (size_t i = 0; response && i < ARRAY_SIZE(headers); i++)
    if (headers[i][1][0] && !MHD_add_response_header(response, headers[i][0], headers[i][1])) {
      MHD_destroy_response(response);
      response = NULL;
    }
  return response;
}
