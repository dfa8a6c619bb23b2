#include "trace/format_choice.h"

const struct trace_format *trace_format_for(const char *name, const char *path,
                                            struct error *error) {
  static const struct trace_format *const formats[] = {&text_format, &json_lines_format,
                                                       &timeline_format, &dat_format};
  const char *extension = strcmp(path, "-") == 0 ? text_format.extension : strrchr(path, '.');
  for (size_t i = 0; i < ARRAY_SIZE(formats); i++)
    if (name ? strcasecmp(name, formats[i]->name) == 0
             : extension && strcasecmp(extension, formats[i]->extension) == 0)
      return formats[i];
  if (name)
    error_format(error, "'%s' is not a format; choose text, jsonl, json or dat", name);
  else
    error_format(error,
                 "cannot tell the format of %s; end its name in .txt, .jsonl, .json or .dat, or "
                 "give --format",
                 path);
  return NULL;
}
