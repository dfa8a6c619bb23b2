// How far a recorder's history has been pushed to one destination, in a file that outlasts the
// process. What is about to be sent is noted first, so that a push that ends before the answer
// sends the very same profile again.
#pragma once

#include "base/error.h"

struct progress {
  uint64_t next_s;  // all before this Unix time is settled; 0 in a new checkpoint
  uint64_t until_s; // the end of the window from `next_s` that is being sent, or 0
  // Only for a window that goes in parts: its rows, those that are settled, and those with the
  // part that is being sent.
  uint64_t rows, settled_rows, sending_rows;
};

struct checkpoint {
  int fd; // -1 until it is open
  char *path;
  struct progress at;
};

// The folder to use if the user names none. Free it. NULL if the environment gives no hint.
char *checkpoint_default_folder(void);

// Makes the folder if need be, and locks the file that belongs to `identity` against other pushes.
int checkpoint_open(struct checkpoint *checkpoint, const char *folder, const char *identity,
                    struct error *error);
int checkpoint_store(struct checkpoint *checkpoint, struct progress at, struct error *error);
void checkpoint_close(struct checkpoint *checkpoint);
