// How far a recorder's history has been pushed to one destination, in a file that outlasts the
// process. A window is noted before it is sent, so even a push that is killed between the server's
// acknowledgement and its own note of that does not send it again.
#pragma once

#include "base/error.h"

struct ledger {
  int fd; // -1 until it is open
  char *path;
  uint64_t next_s;          // all before this Unix time is settled; 0 in a new ledger
  uint64_t sending_until_s; // the end of the window from `next_s` that is being sent, or 0
};

// The folder to use if the user names none. Free it. NULL if the environment gives no hint.
char *ledger_default_folder(void);

// Makes the folder if need be, and locks the file that belongs to `identity` against other pushes.
int ledger_open(struct ledger *ledger, const char *folder, const char *identity,
                struct error *error);
int ledger_store(struct ledger *ledger, uint64_t next_s, uint64_t sending_until_s,
                 struct error *error);
void ledger_close(struct ledger *ledger);
