// Finds the files that a held command will start with, so that they have their probes before it
// runs: its program, or a script's interpreter, and that one's dynamic loader.
#pragma once

#include "helper/call.h"
#include <limits.h>

enum {
  PROGRAM_FILES = 2
};

struct program_request {
  uint32_t pid;
  char name[PATH_MAX]; // as execvp takes it
};

struct program_file {
  uint64_t device, inode;
  char path[PATH_MAX]; // as the process sees it
};

// Answers with up to PROGRAM_FILES of those.
helper_procedure program_find_files;
