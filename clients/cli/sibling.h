// The other programs of this installation.
#pragma once

// Becomes the program of this name that lies next to the running one, or else in PATH. Returns
// only on failure, with errno set.
void sibling_exec(const char *name, char *const *arguments);
