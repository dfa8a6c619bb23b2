#include "bridges/http/graphs.h"

#include "base/text.h"
#include <microhttpd.h>
#include <string.h>
#include <sys/random.h>

// Limit: the graphs that a server keeps, together. Past it: the oldest is forgotten.
#define LIMIT_HTTP_GRAPHS_BYTES (64 * MIB)

static void forget_oldest(struct graphs *graphs) {
  struct reply *oldest = &graphs->kept[graphs->first];
  graphs->bytes -= oldest->body.size;
  buffer_free(&oldest->body);
  graphs->first = (graphs->first + 1) % LIMIT_HTTP_GRAPHS;
  graphs->count--;
}

// Ids are random, so that a link from before a restart does not show another graph.
void graphs_keep(struct graphs *graphs, struct reply *reply) {
  uint8_t id[sizeof reply->head.graph_id / 2];
  struct buffer copy = {0};
  buffer_append(&copy, reply->body.data, reply->body.size);
  if (copy.failed || getrandom(id, sizeof id, GRND_NONBLOCK) != sizeof id) {
    buffer_free(&copy);
    return;
  }
  text_from_bytes_hex(reply->head.graph_id, id, sizeof id);
  while (graphs->count == LIMIT_HTTP_GRAPHS ||
         (graphs->count && graphs->bytes + copy.size > LIMIT_HTTP_GRAPHS_BYTES))
    forget_oldest(graphs);
  graphs->kept[(graphs->first + graphs->count++) % LIMIT_HTTP_GRAPHS] =
      (struct reply){reply->head, copy};
  graphs->bytes += copy.size;
}

void graphs_answer(const struct graphs *graphs, const char *id, struct reply *reply) {
  for (size_t i = 0; id && i < graphs->count; i++) {
    const struct reply *kept = &graphs->kept[(graphs->first + i) % LIMIT_HTTP_GRAPHS];
    if (strcmp(kept->head.graph_id, id) == 0) {
      reply->head = kept->head;
      buffer_append(&reply->body, kept->body.data, kept->body.size);
      return;
    }
  }
  reply_say(reply, MHD_HTTP_NOT_FOUND,
            "the server no longer has this graph; it keeps the latest %u, until it stops",
            LIMIT_HTTP_GRAPHS);
}

void graphs_free(struct graphs *graphs) {
  while (graphs->count)
    forget_oldest(graphs);
}
