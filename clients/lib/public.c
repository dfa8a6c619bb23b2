#include "lib/public.h"

#include "lib/raw_message.h"
#include <errno.h>

const char *sonde_version(void) {
  return SONDE_VERSION;
}

static const char *unless_empty(const char *text) {
  return text && text[0] ? text : NULL;
}

int sonde_client_connect(const char *address, const char *token_file,
                         struct sonde_client **connected, struct sonde_error *error) {
  struct error inner = {"out of memory"};
  struct sonde_client *client = calloc(1, sizeof *client);
  int result = client ? client_connect(unless_empty(address), unless_empty(token_file),
                                       &client->connection, &inner)
                      : -ENOMEM;
  if (result < 0)
    sonde_client_close(client);
  *connected = result < 0 ? NULL : client;
  return public_result(result, &inner, error);
}

void sonde_client_close(struct sonde_client *client) {
  if (client)
    client_close(client->connection);
  free(client);
}

int sonde_client_service_version(const struct sonde_client *client, const char *service) {
  const sonde_HelloReply *hello = client_hello(client->connection);
  for (size_t i = 0; i < hello->services_count; i++)
    if (strcmp(hello->services[i].name, service) == 0)
      return (int)MIN(hello->services[i].version, INT32_MAX);
  return -ENOENT;
}

struct exchange {
  struct client_call call;
  struct raw_message request, reply, end;
  sonde_receiver *receive;
  void *context;
  bool has_given_reply, wants_stop;
  int failure; // the receiver's, after which it gets nothing more
};

static void give(struct exchange *exchange, enum sonde_part part, const uint8_t *bytes,
                 size_t size) {
  if (exchange->failure)
    return;
  int result = exchange->receive(exchange->context, part, size ? bytes : (const uint8_t *)"", size);
  exchange->wants_stop |= result > 0;
  exchange->failure = MIN(result, 0);
}

static void give_reply(struct exchange *exchange) {
  if (!exchange->call.has_replied || exchange->has_given_reply)
    return;
  exchange->has_given_reply = true;
  give(exchange, SONDE_PART_REPLY, exchange->reply.bytes.data, exchange->reply.bytes.size);
}

static int data_received(void *context, const uint8_t *data, size_t size) {
  struct exchange *exchange = context;
  give_reply(exchange);
  give(exchange, SONDE_PART_DATA, data, size);
  return 0;
}

static int exchange_run(struct exchange *exchange, struct client *client) {
  struct client_call *call = &exchange->call;
  client_start(client, call);
  for (bool has_cancelled = false; !call->is_done && !exchange->failure;) {
    client_poll(client, NULL, 0, 1000);
    client_probe_silence(client);
    give_reply(exchange);
    if (!call->is_done)
      give(exchange, SONDE_PART_TICK, NULL, 0);
    if (exchange->wants_stop && !has_cancelled)
      client_cancel(client, call);
    has_cancelled = exchange->wants_stop;
  }
  if (call->is_done && call->result == 0 && call->is_stream)
    give(exchange, SONDE_PART_END, exchange->end.bytes.data, exchange->end.bytes.size);
  client_abandon(client, call);
  if (exchange->failure)
    return ERROR(&call->error, exchange->failure, "the receiver failed: %s",
                 strerror(-exchange->failure));
  return call->result;
}

int sonde_client_call(struct sonde_client *client, const char *service, uint16_t method,
                      const void *request, size_t request_size, sonde_receiver *receive,
                      void *context, struct sonde_error *error) {
  struct exchange exchange = {.call = {.service = service,
                                       .method = method,
                                       .request_type = raw_message_type,
                                       .request = &exchange.request.message,
                                       .reply_type = raw_message_type,
                                       .reply = &exchange.reply.message,
                                       .end_type = raw_message_type,
                                       .end = &exchange.end.message,
                                       .received = data_received,
                                       .context = &exchange},
                              .receive = receive,
                              .context = context};
  raw_message_init(&exchange.request);
  raw_message_init(&exchange.reply);
  raw_message_init(&exchange.end);
  // Only read, and never freed.
  exchange.request.bytes = (struct buffer){.data = (uint8_t *)request, .size = request_size};
  int result = exchange_run(&exchange, client->connection);
  buffer_free(&exchange.reply.bytes);
  buffer_free(&exchange.end.bytes);
  return public_result(result, &exchange.call.error, error);
}
