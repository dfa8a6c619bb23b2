// The whole terminal on standard output, with keys read as they are pressed. It is given back
// however the program ends, short of SIGKILL, and for as long as Ctrl-Z has stopped it.
#pragma once

#include "base/buffer.h"

enum {
  KEY_NONE = 0,
  KEY_UP = 0x100,
  KEY_DOWN,
  KEY_PAGE_UP,
  KEY_PAGE_DOWN,
  KEY_HOME,
};

struct terminal_size {
  size_t rows, columns;
};

// Points those of the standard streams from `first_fd` on that are terminals at /dev/null.
void terminal_disconnect_streams(int first_fd);

// Until it is left, what else is written to the terminal through the standard streams is dropped.
// Returns 0 or a negative errno.
int terminal_enter(void);
// Does nothing unless it was entered.
void terminal_leave(void);

struct terminal_size terminal_size(void);
// True once after each change of size or return from Ctrl-Z.
bool terminal_needs_redraw(void);
// Shows the lines from the top left, and clears the rest.
void terminal_draw(const struct buffer *lines);

// What to poll for keys; -1 if none can come.
int terminal_key_fd(void);
// Reads what has been typed. Then terminal_next_key gives each key, and at last KEY_NONE.
void terminal_read(void);
int terminal_next_key(void);
