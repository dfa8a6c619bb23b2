// An overload has its parameters only in a profile that needs them, so two profiles can spell one
// function as `f` and as `f(int)`.
#pragma once

#include "base/error.h"
#include "profile/profile.h"

// Makes them agree, which may replace either. `f` grows if its symbol says which overload it is;
// otherwise the others become `f`, which is then their sum on both sides. `is_sum` tells profiles
// that will be added from ones that will be compared, where a function's parameters may have
// changed.
int profiles_spell_alike(struct profile **a, struct profile **b, bool is_sum, struct error *error);
