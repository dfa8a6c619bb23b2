// The limits of `sonde top`.
#pragma once

enum {
  // Updates that one window spans.
  LIMIT_TOP_WINDOW_UPDATES = 600,
  // Remembered stack nodes or threads, past which those that the agent has forgotten are dropped.
  LIMIT_TOP_TABLE_ROWS = 256 * 1024,
  // Modules whose names are loaded, past which those with no recent sample are unloaded.
  LIMIT_TOP_LOADED_MODULES = 256,
  // Modules ever seen, past which the capture starts afresh.
  LIMIT_TOP_MODULES = 64 * 1024,
};
