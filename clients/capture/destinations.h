// The files that a profile is written to, and the options that choose them and their contents.
#pragma once

#include "capture/capture.h"
#include "formats/capture_file.h"
#include "formats/output.h"
#include "run/arguments.h"
#include "symbols/module_names.h"

enum {
  OPTION_STATS = OPTION_FIRST_OWN,
  OPTION_AFTER_DESTINATIONS,
};

#define DESTINATION_SHORT_OPTIONS "o:q"
#define DESTINATION_LONG_OPTIONS                                                                   \
  {"output", required_argument, NULL, 'o'}, {"stats", required_argument, NULL, OPTION_STATS},      \
      SYMBOL_LONG_OPTIONS, {                                                                       \
    "quiet", no_argument, NULL, 'q'                                                                \
  }
#define DESTINATION_HELP                                                                           \
  "  -o, --output FILE    .html (default: sonde.html); .sonde, the whole capture; .svg, "          \
  ".folded,\n"                                                                                     \
  "                       .pb.gz, .pprof, .speedscope.json or .firefox.json; - is folded stacks\n" \
  "                       on standard output; may be repeated\n"                                   \
  "      --stats FILE     also write the quality line as JSON\n" SYMBOL_HELP                       \
  "  -q, --quiet          print only errors\n"

struct destinations {
  struct destination *all;
  size_t count, profile_count;
  // What they need of the profile.
  struct symbol_options symbols;
  enum profile_times times;
  bool is_quiet;

  // While a capture is saved as it goes.
  bool is_following;
  struct aggregate unsaved;
  struct capture_writer writer;
  uint64_t saved_ns;
};

// With room for all that `argc` arguments can give. Returns 0 or -ENOMEM.
int destinations_init(struct destinations *destinations, int argc);
void destinations_free(struct destinations *destinations);

// Returns 0, OPTION_NOT_TAKEN if `option` is none of the above, or -EINVAL.
int destinations_parse(struct destinations *destinations, int option, const char *value,
                       struct error *error);
// After the options. A failure is wrong usage.
int destinations_check(struct destinations *destinations, struct error *error);
bool destinations_use_standard_output(const struct destinations *destinations);
// Proves that each can be written.
int destinations_open(struct destinations *destinations, struct error *error);

// Before a capture starts: has it gather what the outputs need.
void destinations_follow(struct destinations *destinations, struct capture *capture);
// After each of its steps, the last one too: adds to any .sonde file, if that is due.
void destinations_save(struct destinations *destinations, struct capture *capture);

// Writes each. False after saying what failed.
bool destinations_write(struct destinations *destinations, const struct profile *profile,
                        const struct buffer *statistics);
// Unless quiet: the hottest functions, and how to list any waits.
void destinations_list(const struct destinations *destinations, const struct profile *profile);
// Unless quiet: what was written, and the quality line.
void destinations_sum_up(const struct destinations *destinations, const struct profile *profile);
