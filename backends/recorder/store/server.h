// The store's process: takes each request from the agent, and answers it.
#pragma once

#include "backends/recorder/store/message.h"

// The helper's main function.
int store_serve(const void *settings, int fd);
