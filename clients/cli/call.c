#include "base/file.h"
#include "base/text.h"
#include "cli/command.h"
#include "lib/client.h"
#include "lib/raw_message.h"
#include "proto/record.h"
#include "run/interrupts.h"
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>

// Limit: nested messages. Past it: deeper ones are shown as bytes.
#define LIMIT_DUMP_LEVELS 16

enum {
  HIGHEST_FIELD = (1 << 29) - 1,
};

struct call {
  bool has_records, is_readable;
  struct raw_message request, reply, end;
  struct client *client;
  struct client_call call;
  struct buffer pending;
};

static void call_free(struct call *call) {
  client_close(call->client);
  buffer_free(&call->request.bytes);
  buffer_free(&call->reply.bytes);
  buffer_free(&call->end.bytes);
  buffer_free(&call->pending);
}

struct field {
  uint64_t number, value;
  pb_wire_type_t type;
  struct cursor bytes;
};

static bool field_take(struct cursor *message, struct field *field) {
  uint64_t key = cursor_varint(message);
  *field = (struct field){key >> 3, .type = (pb_wire_type_t)(key & 7)};
  if (field->type == PB_WT_VARINT)
    field->value = cursor_varint(message);
  else if (field->type == PB_WT_32BIT || field->type == PB_WT_64BIT)
    field->value = cursor_uint(message, field->type == PB_WT_32BIT ? 4 : 8);
  else if (field->type == PB_WT_STRING)
    field->bytes = cursor_slice(message, cursor_varint(message));
  else
    return false;
  return !message->failed && field->number && field->number <= HIGHEST_FIELD;
}

static bool is_message(struct cursor bytes) {
  for (struct field field; cursor_left(&bytes);)
    if (!field_take(&bytes, &field))
      return false;
  return true;
}

static bool is_text(struct cursor bytes) {
  AUTO_FREE char *text = strndup((const char *)bytes.at, cursor_left(&bytes));
  if (!text || strlen(text) != cursor_left(&bytes))
    return false;
  text_make_printable(text);
  return memcmp(text, bytes.at, cursor_left(&bytes)) == 0;
}

static void dump_string(FILE *out, struct cursor bytes) {
  bool is_printable = is_text(bytes);
  fputc('"', out);
  while (cursor_left(&bytes)) {
    uint8_t byte = cursor_u8(&bytes);
    if (byte == '"' || byte == '\\' || byte == '\n')
      fprintf(out, "\\%c", byte == '\n' ? 'n' : byte);
    else if (is_printable || (byte >= ' ' && byte <= '~'))
      fputc(byte, out);
    else
      fprintf(out, "\\%03o", byte);
  }
  fputs("\"\n", out);
}

// Without a schema, bytes could be text or a message. Much short text is also a valid message, and
// few messages are printable, so text is tried first.
static void dump_fields(FILE *out, struct cursor message, int level) {
  for (struct field field; cursor_left(&message) && field_take(&message, &field);) {
    fprintf(out, "%*s%" PRIu64, 2 * level, "", field.number);
    if (field.type == PB_WT_VARINT) {
      fprintf(out, ": %" PRIu64 "\n", field.value);
    } else if (field.type != PB_WT_STRING) {
      fprintf(out, ": 0x%0*" PRIx64 "\n", field.type == PB_WT_32BIT ? 8 : 16, field.value);
    } else if (level < LIMIT_DUMP_LEVELS && !is_text(field.bytes) && is_message(field.bytes)) {
      fputs(" {\n", out);
      dump_fields(out, field.bytes, level + 1);
      fprintf(out, "%*s}\n", 2 * level, "");
    } else {
      fputs(": ", out);
      dump_string(out, field.bytes);
    }
  }
}

static void dump(FILE *out, struct cursor bytes, int level) {
  if (is_message(bytes)) {
    dump_fields(out, bytes, level);
  } else {
    fprintf(out, "%*s", 2 * level, "");
    dump_string(out, bytes);
  }
}

static int dump_record(void *context UNUSED, uint64_t type, struct cursor payload) {
  printf("record %" PRIu64 " {\n", type);
  dump(stdout, payload, 1);
  puts("}");
  return 0;
}

// A stream has standard output to itself, so that it can be decoded.
static void dump_aside(const char *name, struct raw_message *body) {
  if (!body->bytes.size)
    return;
  fprintf(stderr, "%s {\n", name);
  dump(stderr, cursor_make(body->bytes.data, body->bytes.size), 1);
  fputs("}\n", stderr);
  buffer_clear(&body->bytes);
}

static int write_out(struct call *call, const uint8_t *data, size_t size) {
  int result = 0;
  if (call->has_records)
    result = record_feed(&call->pending, data, size, dump_record, NULL);
  else if (call->is_readable)
    dump(stdout, cursor_make(data, size), 0);
  else if (size)
    fwrite(data, 1, size, stdout);
  return fflush(stdout) != 0 || ferror(stdout) ? (errno ? -errno : -EIO) : result;
}

static int data_received(void *context, const uint8_t *data, size_t size) {
  struct call *call = context;
  dump_aside("reply", &call->reply);
  return write_out(call, data, size);
}

static int call_run(struct call *call) {
  const struct interrupts *interrupts = interrupts_catch();
  client_give_up_on(call->client, &interrupts->insisted);
  client_start(call->client, &call->call);
  while (!call->call.is_done && !interrupts->signal) {
    client_poll(call->client, &(struct pollfd){interrupts->fd, POLLIN}, 1, 1000);
    if (call->call.is_stream)
      dump_aside("reply", &call->reply);
    client_probe_silence(call->client);
  }
  client_cancel(call->client, &call->call);
  if (client_wait(call->client, &call->call) < 0)
    return command_fail("%s", call->call.error.message);
  dump_aside("end", &call->end);
  if (call->pending.size)
    return command_fail("the stream ends in the middle of a record");
  call->has_records = false;
  int result =
      call->call.is_stream ? 0 : write_out(call, call->reply.bytes.data, call->reply.bytes.size);
  return result < 0 ? command_fail("cannot write to standard output: %s", strerror(-result))
                    : EXIT_SUCCESS;
}

static int check_service(const struct client *client, const char *name) {
  const sonde_HelloReply *hello = client_hello(client);
  AUTO_BUFFER struct buffer names = {0};
  for (size_t i = 0; i < hello->services_count; i++) {
    if (strcmp(hello->services[i].name, name) == 0)
      return KEEP_GOING;
    buffer_printf(&names, "%s%s", i ? ", " : "", hello->services[i].name);
  }
  return command_fail("the agent has no service '%s'; it has %s, and loads more with --module",
                      name, buffer_text(&names));
}

static int parse_options(struct call *call, int argc, char **argv) {
  static const struct option known[] = {
      {"records", no_argument, NULL, 'r'},
      {"dump", no_argument, NULL, 'd'},
      {"help", no_argument, NULL, 'h'},
      {0},
  };
  call->is_readable = isatty(STDOUT_FILENO);
  for (int option; (option = getopt_long(argc, argv, ":hrd", known, NULL)) != -1;) {
    if (!strchr("rd", option))
      return command_other_option(option, argv);
    call->has_records |= option == 'r';
    call->is_readable |= option == 'd';
  }
  uint64_t method;
  if (argc - optind != 2)
    return command_usage_error("give a service's name and a method's number");
  if (text_to_u64(argv[optind + 1], UINT16_MAX, &method) < 0)
    return command_usage_error("'%s' is not a method's number; the service's .proto file has them",
                               argv[optind + 1]);
  call->call = (struct client_call){.service = argv[optind],
                                    .method = (uint16_t)method,
                                    .request_type = raw_message_type,
                                    .request = &call->request.message,
                                    .reply_type = raw_message_type,
                                    .reply = &call->reply.message,
                                    .end_type = raw_message_type,
                                    .end = &call->end.message,
                                    .received = data_received,
                                    .context = call};
  return KEEP_GOING;
}

static int run(const struct global_options *global, int argc, char **argv) {
  CLEANUP(call_free) struct call call = {0};
  raw_message_init(&call.request);
  raw_message_init(&call.reply);
  raw_message_init(&call.end);
  int status = parse_options(&call, argc, argv);
  if (status != KEEP_GOING)
    return status;
  int result = isatty(STDIN_FILENO)
                   ? 0
                   : file_read_all(STDIN_FILENO, &call.request.bytes, LIMIT_FRAME_BODY_BYTES);
  if (result == -EFBIG)
    return command_fail("a request can have at most %u bytes", LIMIT_FRAME_BODY_BYTES);
  if (result < 0)
    return command_fail("cannot read the request from standard input: %s", strerror(-result));

  struct error error;
  if (client_connect(global->address, global->token_file, &call.client, &error) < 0)
    return command_fail("%s", error.message);
  status = check_service(call.client, call.call.service);
  if (status != KEEP_GOING)
    return status;
  return call_run(&call);
}

const struct command call_command = {
    .name = "call",
    .summary = "call any method of any service, such as a module's",
    .help =
        "Usage: sonde [-H ADDRESS] call [OPTIONS] SERVICE METHOD_NUMBER\n"
        "\n"
        "Sends standard input, an encoded protobuf message, as the request; from a terminal,\n"
        "the request is empty. Writes the encoded reply to standard output or, for a method that\n"
        "streams, the stream's bytes until its end or Ctrl-C.\n"
        "\n"
        "  -d, --dump     show field numbers and values (the default on a terminal)\n"
        "  -r, --records  dump a stream of typed records, as built-in services send\n"
        "\n"
        "  echo 'interval_ms: 500 count: 4' | protoc --encode=pressure.WatchRequest *.proto |\n"
        "    sonde -H ADDRESS call pressure 2 | protoc --decode=pressure.Readings *.proto\n",
    .run = run,
};
