#include "debug/line_editor.h"

#include "base/macros.h"
#include <dlfcn.h>
#include <locale.h>
#include <stdio.h>

static struct {
  bool is_tried;
  char *(*read_line)(const char *prompt);
  int (*add_history)(const char *line);
} editor;

// Loaded only here, so that no other command pays for it and its terminal library.
static void editor_load(void) {
  editor.is_tried = true;
  void *library = dlopen("libedit.so.2", RTLD_NOW);
  if (!library && !(library = dlopen("libedit.so.0", RTLD_NOW)))
    return;
  setlocale(LC_CTYPE, "");
  editor.add_history = (int (*)(const char *))dlsym(library, "add_history");
  editor.read_line =
      editor.add_history ? (char *(*)(const char *))dlsym(library, "readline") : NULL;
}

char *line_editor_read(const char *prompt) {
  bool is_terminal = isatty(STDIN_FILENO);
  if (is_terminal && isatty(STDOUT_FILENO) && !editor.is_tried)
    editor_load();
  char *line = NULL;
  if (editor.read_line) {
    line = editor.read_line(prompt);
    if (line && line[0])
      editor.add_history(line);
    return line;
  }
  if (is_terminal)
    fputs(prompt, stderr);
  size_t capacity = 0;
  clearerr(stdin);
  if (getline(&line, &capacity, stdin) >= 0)
    return line;
  free(line);
  return NULL;
}
