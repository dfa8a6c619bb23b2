// CPython: its frames are in the heap, and are read at the instant of the sample.
#pragma once

#include "runtimes/memory.h"
#include "runtimes/runtime.h"

#include "runtimes/python/capture.h"

enum {
  PY_SYMBOL_GET_VERSION,
  PY_SYMBOL_RUNTIME,
  PY_SYMBOL_EVAL,
  PY_SYMBOL_VERSION,
  PY_SYMBOL_SINCE_3_8,
  PY_SYMBOL_SINCE_3_9,
  PY_SYMBOL_SINCE_3_10,
  PY_SYMBOL_TRACES_REFERENCES,
};

enum {
  PY_QUESTION_CODE = RUNTIME_QUESTION_FIRST // a function, and a table of lines
};

void python_recognize(const struct runtime_file *file, struct runtime_build *build);
bool python_answer(const struct runtime_build *build, const struct runtime_question *question,
                   struct runtime_answer *answer);
