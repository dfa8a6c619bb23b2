// A plug-in whose methods each break one rule. Its macros make it break the seal.
#include <fcntl.h>
#include <sonde/backend.h>
#include <stdlib.h>
#include <sys/inotify.h>
#include <sys/statvfs.h>
#include <unistd.h>

static const struct sonde_host *host;
static void *volatile kept;

static void behave(struct sonde_call *call, const void *request) {
  (void)request;
#ifdef WITH_IMPORT
  inotify_init1(0);
#endif
#ifdef WITH_INSTRUCTION
  __asm__ volatile("syscall");
#endif
  struct statvfs disk;
  if (statvfs("/", &disk) < 0 || access("/etc/faulty", R_OK) < 0)
    abort();
  host->reply(call, NULL);
}

static void never_reply(struct sonde_call *call, const void *request) {
  (void)call, (void)request;
}

static void leak_memory(struct sonde_call *call, const void *request) {
  kept = malloc(1);
  behave(call, request);
}

static void leak_descriptor(struct sonde_call *call, const void *request) {
  open("/etc/faulty", O_RDONLY);
  behave(call, request);
}

static void block(struct sonde_call *call, const void *request) {
  int ends[2];
  char byte;
  if (pipe2(ends, 0) == 0 && read(ends[0], &byte, 1) < 0)
    abort();
  behave(call, request);
}

static void cancelled(void *context) {
  struct sonde_call **held = context;
  host->reply(*held, NULL);
  host->reply(*held, NULL);
}

// The first reply frees the call.
static void reply_twice_on_cancel(struct sonde_call *call, const void *request) {
  static struct sonde_call *held;
  (void)request;
  held = call;
  host->observe(call, &(struct sonde_call_observer){.cancelled = cancelled}, &held);
}

static int init(const struct sonde_host *given) {
  host = given;
  return 0;
}

static const struct sonde_method methods[] = {
    {"Behave", 1, 0, SONDE_RIGHT_STATUS, .handle = behave},
    {"NeverReply", 2, 0, SONDE_RIGHT_STATUS, .handle = never_reply},
    {"LeakMemory", 3, 0, SONDE_RIGHT_STATUS, .handle = leak_memory},
    {"LeakDescriptor", 4, 0, SONDE_RIGHT_STATUS, .handle = leak_descriptor},
    {"Block", 5, 0, SONDE_RIGHT_STATUS, .handle = block},
    {"Erase", 6, 0, SONDE_RIGHT_STATUS, .handle = behave},
    {"UseAfterFree", 7, 0, SONDE_RIGHT_STATUS, .handle = reply_twice_on_cancel},
};

const struct sonde_backend sonde_backend = {SONDE_BACKEND_HEADER, "faulty", 1,
                                            SONDE_METHODS(methods), .init = init};
