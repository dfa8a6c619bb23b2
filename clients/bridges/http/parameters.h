// From a URL's query to a question. A name that a route does not know is refused: a misspelt
// target would otherwise profile the whole machine.
#pragma once

#include "bridges/http/question.h"

// Limit: a capture's length. Past it: 400.
#define LIMIT_HTTP_PROFILE_S 600U
// Limit: the rate of a capture over HTTP. Past it: 400.
#define LIMIT_HTTP_RATE_HZ 10000U

struct MHD_Connection;

// `question` starts with the server's defaults. Returns 0 or -EINVAL.
typedef int parameters_parser(struct MHD_Connection *connection, struct question *question,
                              struct error *error);

parameters_parser parameters_parse_profile, parameters_parse_history;

// As rate_parse, within the server's own limit.
int parameters_parse_rate(const char *text, uint32_t *hz, struct error *error);
