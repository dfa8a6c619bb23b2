// Goes on by frame records where rules cannot: onto another stack, or beyond the copy by the chain
// of return addresses that the kernel read. Callers that kept no record become one unknown frame.
#pragma once

#include "unwind/attempt.h"

// For a walk that has stopped short of a root, with the registers of its last frame. May add frames
// and change the verdict. Returns whether rules can take over again, from the walk's registers.
bool records_follow(struct walk *walk);
