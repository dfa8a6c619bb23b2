#include "formats/output.h"

#include "base/text.h"
#include "formats/folded.h"
#include <errno.h>
#include <string.h>

struct profile_format {
  const char *extension;
  int (*write)(const struct profile *profile, const struct profile *old, struct buffer *out,
               struct error *error);
};

static const struct profile_format formats[] = {
    {".folded", folded_write},
};

const struct profile_format *profile_format_for(const char *path, struct error *error) {
  size_t length = strlen(path);
  for (size_t i = 0; i < ARRAY_SIZE(formats); i++) {
    size_t tail = strlen(formats[i].extension);
    if (length >= tail && strcasecmp(path + length - tail, formats[i].extension) == 0)
      return &formats[i];
  }
  if (strcmp(path, "-") == 0)
    return &formats[0];
  error_format(error, "cannot tell a format from the name %s; end it in .folded", path);
  return NULL;
}

int profile_write(const struct profile *profile, const struct profile_format *format,
                  struct output_file *file, struct error *error) {
  AUTO_BUFFER struct buffer out = {0};
  int result = format->write(profile, NULL, &out, error);
  if (result == 0 && out.failed)
    result = ERROR(error, -ENOMEM, "out of memory");
  return result < 0 ? result : output_file_commit(file, out.data, out.size, error);
}
