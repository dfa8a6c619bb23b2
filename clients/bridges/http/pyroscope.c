#include "bridges/http/pyroscope.h"

#include "base/text.h"
#include "proto/record.h"
#include <string.h>

const char *const pyroscope_paths[] = {
    [PYROSCOPE_PUSH] = "/push.v1.PusherService/Push",
    [PYROSCOPE_INGEST] = "/ingest",
};

// Fields of push.v1 and types.v1.
enum {
  REQUEST_SERIES = 1,
  SERIES_LABEL = 1,
  SERIES_SAMPLE = 2,
  LABEL_NAME = 1,
  LABEL_VALUE = 2,
  SAMPLE_PROFILE = 1,
};

static void put_field(struct buffer *out, unsigned field, const void *data, size_t size) {
  record_append(out, field << 3 | PB_WT_STRING, data, size);
}

static void put_message(struct buffer *out, unsigned field, const struct buffer *message) {
  put_field(out, field, message->data, message->size);
  out->failed |= message->failed;
}

static void add_default(struct buffer *out, const struct pyroscope_series *series,
                        const char *prefix, const char *value) {
  for (size_t i = 0; i < series->label_count; i++)
    if (text_starts_with(series->labels[i], prefix))
      return;
  if (value[0])
    buffer_printf(out, "%s%s", out->size ? "," : "", prefix);
  for (; *value; value++)
    buffer_append_byte(out, strchr(PYROSCOPE_LABEL_STOPS, *value) ? '_' : (uint8_t)*value);
}

// NAME=VALUE, with commas between.
static void list_labels(const struct pyroscope_series *series,
                        const struct pyroscope_profile *profile, struct buffer *out) {
  for (size_t i = 0; i < series->label_count; i++)
    buffer_printf(out, "%s%s", i ? "," : "", series->labels[i]);
  add_default(out, series, "host=", profile->host);
  add_default(out, series, "recorder=", profile->recorder);
}

void pyroscope_write_name(const struct pyroscope_series *series,
                          const struct pyroscope_profile *profile, struct buffer *out) {
  AUTO_BUFFER struct buffer labels = {0};
  list_labels(series, profile, &labels);
  buffer_printf(out, "%s{%s}", series->service, buffer_text(&labels));
  out->failed |= labels.failed;
}

// With the labels that the server adds on the other route, so both lead to the same series.
void pyroscope_write_push(const struct pyroscope_series *series,
                          const struct pyroscope_profile *profile, struct buffer *out) {
  AUTO_BUFFER struct buffer labels = {0};
  AUTO_BUFFER struct buffer message = {0};
  AUTO_BUFFER struct buffer part = {0};
  list_labels(series, profile, &labels);
  add_default(&labels, series, "pyroscope_spy=", "sonde");
  buffer_printf(&labels, ",__name__=%s,__delta__=false,service_name=%s",
                profile->is_wall ? "wall" : "process_cpu", series->service);
  buffer_text(&labels);
  for (char *rest = labels.failed ? NULL : (char *)labels.data, *value;
       (value = strsep(&rest, ","));) {
    const char *name = strsep(&value, "=");
    put_field(&part, LABEL_NAME, name, strlen(name));
    put_field(&part, LABEL_VALUE, value, value ? strlen(value) : 0);
    put_message(&message, SERIES_LABEL, &part);
    buffer_clear(&part);
  }
  put_message(&part, SAMPLE_PROFILE, &profile->pprof);
  put_message(&message, SERIES_SAMPLE, &part);
  put_message(out, REQUEST_SERIES, &message);
  out->failed |= labels.failed;
}

// The server writes all three times in one form and zone, so they compare as text.
static bool is_ahead_of_server(const char *body) {
  static const char given[] = "profile timestamp: ", last[] = "ends at ";
  const char *time = strstr(body, given), *end = time ? strstr(time, last) : NULL;
  return end &&
         strncmp(time + strlen(given), end + strlen(last), strlen("2006-01-02 15:04:05")) >= 0;
}

// A profile that the server calls invalid is given up only if nothing that we or the user can
// change is the cause. The words are those of Pyroscope's pkg/validation.
static enum push_outcome judge_invalid(const char *body) {
  if (strstr(body, "exceeds the size limit") || strstr(body, "exceeds the samples count limit") ||
      strstr(body, "size exceeds"))
    return PUSH_TOO_LARGE;
  if (is_ahead_of_server(body))
    return PUSH_FAILED;
  if (strstr(body, "invalid labels") || strstr(body, "label name") ||
      strstr(body, "label value too long"))
    return PUSH_MISDIRECTED;
  return PUSH_REJECTED;
}

enum push_outcome pyroscope_judge(enum pyroscope_route route, long status, const char *body) {
  if (status / 100 == 2)
    return PUSH_ACCEPTED;
  if (status == 413)
    return PUSH_TOO_LARGE;
  if (status == 429)
    return strstr(body, "series limit")      ? PUSH_TOO_MANY_SERIES
           : strstr(body, "push rate limit") ? PUSH_THROTTLED
                                             : PUSH_FAILED;
  // Any other 400 on this route is a proxy's, which knows nothing of the profile.
  if (strstr(body, "invalid_argument") || (status == 400 && route == PYROSCOPE_INGEST))
    return judge_invalid(body);
  if (status == 422)
    return judge_invalid(body) == PUSH_TOO_LARGE ? PUSH_TOO_LARGE : PUSH_FAILED;
  return status == 408 || status == 425 || status >= 499 ? PUSH_FAILED : PUSH_MISDIRECTED;
}
