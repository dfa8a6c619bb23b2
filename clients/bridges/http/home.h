// The page at /, which is the same for every machine and so needs no token.
#pragma once

#include "bridges/http/reply.h"

void home_write(struct reply *reply);
