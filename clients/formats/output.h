// A file that appears whole or not at all, and the choice of a profile's format by extension.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "profile/profile.h"
#include <stdio.h>

struct output_file;

// Proves now that `path` can be written, leaving nothing visible there. "-" is standard output.
int output_file_open(const char *path, struct output_file **file, struct error *error);
// Writes the contents and puts the file in place.
int output_file_commit(struct output_file *file, const void *data, size_t size,
                       struct error *error);
// Puts the file in place with these first contents, or adds to them. A commit then adds the last.
int output_file_append(struct output_file *file, const void *data, size_t size,
                       struct error *error);
// Puts a nameless file in place, with no copy. False if that cannot be done.
bool output_file_commit_nameless(struct output_file *file, int fd);
// Discards the file unless it was committed. Accepts NULL.
void output_file_free(struct output_file *file);

// `old` is NULL but for a comparison. Returns -EFBIG or -E2BIG for a profile that is too large for
// the memory, or for the format's reader.
typedef int profile_writer(const struct profile *profile, const struct profile *old,
                           struct buffer *out, struct error *error);
// Calls the writer, and if the profile is too large, does so again with its rarest stacks folded.
int profile_encode(const struct profile *profile, const struct profile *old, profile_writer *write,
                   struct buffer *out, struct error *error);

struct profile_format;

// By extension, in any letter case; "-" is folded. NULL, with the choices in `error`, if unknown.
const struct profile_format *profile_format_for(const char *path, struct error *error);
int profile_write(const struct profile *profile, const struct profile_format *format,
                  struct output_file *file, struct error *error);

// The same for a comparison of two profiles, which pprof's format cannot hold.
const struct profile_format *comparison_format_for(const char *path, struct error *error);
int comparison_write(const struct profile *profile, const struct profile *old,
                     const struct profile_format *format, struct output_file *file,
                     struct error *error);

// A table of the `rows` hottest functions, with self and total shares.
void profile_print_hottest(const struct profile *profile, size_t rows, FILE *out);

// Whether the format has a place for source files and lines.
bool profile_format_has_lines(const struct profile_format *format);
// How much of the samples' times it has a place for.
enum profile_times profile_format_times(const struct profile_format *format);
// Whether its waits can be read back.
bool profile_format_has_waits(const struct profile_format *format);
// Whether it is the .sonde file, which can be written as a capture goes.
bool profile_format_is_streamed(const struct profile_format *format);
