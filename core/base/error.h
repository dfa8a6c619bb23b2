// A failure that a person will read: a negative errno is returned, and a sentence that names the
// cause and, where there is one, the cure is left here.
#pragma once

#include "base/macros.h"

struct error {
  char message[512];
};

void error_format(struct error *error, const char *format, ...) PRINTF_LIKE(2);

// Sets the message and yields `code`. The message may quote itself, and may use %m.
#define ERROR(error, code, ...) (error_format(error, __VA_ARGS__), (code))

// Whether a negative errno means that we lack memory or descriptors, and so says nothing about the
// thing that was asked for.
bool error_is_shortage(int result);
