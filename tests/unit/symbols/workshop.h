// A scratch folder in which a test builds real programs and names their addresses.
#pragma once

#include "symbols/module_names.h"
#include <criterion/criterion.h>

// The deepest stack within one function of program.c.
#define C_STACK "hidden;inlined_outer;inlined_inner"

// For a suite's .init and .fini. Commands run in the folder, with $F naming the fixtures.
void workshop_enter(void);
void workshop_leave(void);

// Runs a shell command that must succeed. Its output is valid until the next call.
const char *shell(const char *format, ...) PRINTF_LIKE(1);

struct extent {
  uint64_t start, size;
};

// According to nm.
struct extent extent_of(const char *file, const char *symbol);
uint64_t address_of(const char *file, const char *symbol);
const char *build_id_of(const char *file);

// Serves a file as the agent does, and counts.
struct served_file {
  int fd;
  size_t reads, bytes;
  bool is_cut_off;
};

struct remote_file serve(struct served_file *served, const char *file);

// The workshop frees these. Debug files are also sought in the folder "debug".
struct module_names *open_source(const struct module_source *source, bool source_lines);
struct module_names *open_local(const char *file, bool source_lines);

// Each is valid until the next call. The real function's name; all names, as "outer;inner".
const char *name_at(struct module_names *names, uint64_t address);
const char *stack_at(struct module_names *names, uint64_t address);

// Whether some address of the function has a stack that starts with `stack`.
bool has_stack(struct module_names *names, struct extent function, const char *stack);
void expect_unnamed(struct module_names *names, uint64_t address, const char *module,
                    uint64_t start);

#define EXPECT_NAME(names, address, wanted)                                                        \
  expect_name_on_line(names, address, wanted, __FILE__, __LINE__)
void expect_name_on_line(struct module_names *names, uint64_t address, const char *wanted,
                         const char *file, int line);
