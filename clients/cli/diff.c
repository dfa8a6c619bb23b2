#include "cli/command.h"
#include "cli/report.h"

static int run(UNUSED const struct global_options *global, int argc, char **argv) {
  return report_run(argc, argv, true);
}

const struct command diff_command = {
    .name = "diff",
    .summary = "compare two saved profiles",
    .help = "Usage: sonde diff [OPTIONS] OLD NEW\n"
            "\n"
            "Lists the functions whose time changed most, and marks the changes that are within\n"
            "sampling noise. OLD and NEW are anything that `sonde report` reads.\n"
            "\n"
            "  -o, --output FILE    also write a differential flame graph (.html, .svg) or stacks\n"
            "                       with both counts (.folded, -); may be repeated\n"
            "      --shares         compare shares, for captures of unequal amounts of work\n"
            "      --fail-above N%  exit with 3 if the total, or a function, really grew by more\n"
            "                       than N% of the old total\n" REPORT_OPTIONS_HELP,
    .run = run,
};
