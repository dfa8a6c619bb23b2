// CPython: its frames are in the heap, and are read at the instant of the sample.
#pragma once

#include "runtimes/memory.h"
#include "runtimes/runtime.h"

#include "runtimes/python/capture.h"

#define PY_COLD_EVAL "_PyEval_EvalFrameDefault.cold"

enum {
  PY_SYMBOL_GET_VERSION,
  PY_SYMBOL_RUNTIME,
  PY_SYMBOL_EVAL,
  PY_SYMBOL_COLD_EVAL, // its rare paths, if the file is not stripped
  PY_SYMBOL_VERSION,
  PY_SYMBOL_SINCE_3_8,
  PY_SYMBOL_SINCE_3_9,
  PY_SYMBOL_SINCE_3_10,
  PY_SYMBOL_TRACES_REFERENCES,
};

enum {
  PY_FIRST_WITH_TRAMPOLINES = 12,
  PY_FIRST_WITH_JIT = 13,
};

enum {
  PY_QUESTION_CODE = RUNTIME_QUESTION_FIRST // a function, and a table of lines
};

void python_recognize(const struct runtime_file *file, struct runtime_build *build);
bool python_answer(const struct runtime_build *build, const struct runtime_question *question,
                   struct runtime_answer *answer);
