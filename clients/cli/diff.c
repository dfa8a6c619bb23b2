#include "cli/command.h"
#include "cli/report.h"

static int run(UNUSED const struct global_options *global, int argc, char **argv) {
  return report_run(argc, argv, 2);
}

const struct command diff_command = {
    .name = "diff",
    .summary = "compare two saved profiles",
    .help =
        "Usage: sonde diff [OPTIONS] OLD NEW\n"
        "\n"
        "Lists the functions whose share of the profile changed most, in percentage points.\n"
        "OLD and NEW are anything that `sonde report` reads.\n"
        "\n"
        "  -o, --output FILE  also write a differential flame graph (.html, .svg) or stacks\n"
        "                     with both counts (.folded, -); may be repeated\n" REPORT_OPTIONS_HELP,
    .run = run,
};
