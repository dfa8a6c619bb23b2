// Lines from standard input: with editing and history on a terminal, if libedit is installed.
#pragma once

// The caller frees the line. NULL at the end of the input.
char *line_editor_read(const char *prompt);
