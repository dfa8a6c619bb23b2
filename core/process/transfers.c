#include "process/transfers.h"

#include "base/text.h"
#include "process/procfs.h"
#include "process/tracee.h"
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>

enum {
  MOST_BYTES = 0x7ffff000, // the kernel moves no more in one call
  MOST_PIECES = 1024,
  MESSAGE_BYTES = 64, // struct mmsghdr
  EVENT_BYTES = 32,   // struct io_event
  RING_GET_EVENTS = 1,
  RING_REGISTERED_ARGUMENT = 1 << 6,
};

// The kernel's own layout, whose lengths are wider than musl's.
struct message_header {
  uint64_t name, name_size, vector, vector_count, control, control_size, flags;
};

bool transfer_is_ring_wait(const struct system_call *call) {
  // With nothing to submit, a wait for one event fails instead.
  return call->number == SYS_io_uring_enter && call->result == (uint32_t)call->arguments[1] &&
         (uint32_t)call->arguments[2] > (call->result == 0) &&
         (call->arguments[3] & RING_GET_EVENTS);
}

// Finds the byte at `offset`, and how many follow it in its piece. False past the end.
static bool vector_seek(uint32_t tid, const struct transfer *transfer, uint64_t offset,
                        uint64_t *address, uint64_t *size) {
  struct iovec pieces[MOST_PIECES];
  if (transfer->vector_count > MOST_PIECES ||
      !tracee_read(tid, transfer->vector, pieces, transfer->vector_count * sizeof *pieces))
    return false;
  for (size_t i = 0; i < transfer->vector_count; offset -= pieces[i++].iov_len)
    if (offset < pieces[i].iov_len) {
      *address = (uintptr_t)pieces[i].iov_base + offset;
      *size = pieces[i].iov_len - offset;
      return true;
    }
  return false;
}

bool transfer_next(uint32_t tid, const struct transfer *transfer, struct system_call *part) {
  uint64_t done = (uint64_t)transfer->call.result, *arguments = part->arguments;
  *part = transfer->part;
  if (part->number == SYS_io_uring_enter) {
    arguments[1] = 0;
    return true;
  }
  if (done >= transfer->total)
    return false;
  if (transfer->vector) {
    if (!vector_seek(tid, transfer, done, &arguments[1], &arguments[2]))
      return false;
    arguments[2] = MIN(arguments[2], transfer->total - done);
  } else if (part->number == SYS_sendfile) {
    arguments[3] = transfer->total - done;
  } else if (part->number == SYS_splice || part->number == SYS_copy_file_range) {
    arguments[4] = transfer->total - done;
  } else if (part->number == SYS_recvmmsg || part->number == SYS_sendmmsg) {
    arguments[1] += done * MESSAGE_BYTES;
    arguments[2] = transfer->total - done;
  } else if (part->number == SYS_io_getevents) {
    arguments[1] -= done;
    arguments[2] -= done;
    arguments[3] += done * EVENT_BYTES;
  } else {
    size_t buffer = part->number == SYS_getrandom ? 0 : 1;
    arguments[buffer] += done;
    arguments[buffer + 1] = transfer->total - done;
  }
  return true;
}

bool transfer_advance(struct transfer *transfer, int64_t result) {
  if (result == -EINTR || (-result >= CALL_RESTART_FIRST && -result <= CALL_RESTART_LAST))
    return true;
  if (result <= 0 || transfer->part.number == SYS_io_uring_enter)
    return false;
  transfer->call.result += result;
  return true;
}

// Fills in where the bytes are, and the flags of a socket call.
static bool bytes_find(uint32_t tid, struct transfer *transfer, uint64_t *flags) {
  const uint64_t *arguments = transfer->call.arguments;
  long number = transfer->call.number;
  struct message_header header;
  struct timespec left;
  transfer->total = MOST_BYTES;
  switch (number) {
  case SYS_sendto:
  case SYS_recvfrom:
    *flags = arguments[3];
    __attribute__((fallthrough));
  case SYS_read:
  case SYS_pread64:
  case SYS_write:
    transfer->total = MIN(arguments[2], transfer->total);
    return true;
  case SYS_sendfile:
    transfer->total = MIN(arguments[3], transfer->total);
    return true;
  case SYS_getrandom:
    transfer->total = MIN(arguments[1], transfer->total);
    return CALL_KEEPS_FIRST_ARGUMENT;
  case SYS_splice:
  case SYS_copy_file_range:
    transfer->total = MIN(arguments[4], transfer->total);
    return true;
  case SYS_recvmmsg:
  case SYS_sendmmsg:
    *flags = arguments[3];
    transfer->total = MIN((uint32_t)arguments[2], (uint32_t)MOST_PIECES);
    // The kernel keeps the timeout up to date, and zero ends the call.
    return number == SYS_sendmmsg || !arguments[4] ||
           (tracee_read(tid, arguments[4], &left, sizeof left) && (left.tv_sec || left.tv_nsec));
  case SYS_io_getevents:
    transfer->total = arguments[1];
    return !arguments[4] && CALL_KEEPS_FIRST_ARGUMENT;
  case SYS_pwritev2:
    if (arguments[3] != UINT64_MAX || (uint32_t)arguments[5])
      return false;
    __attribute__((fallthrough));
  case SYS_preadv:
  case SYS_preadv2:
  case SYS_readv:
  case SYS_writev:
    transfer->vector = arguments[1];
    transfer->vector_count = arguments[2];
    return true;
  case SYS_sendmsg:
  case SYS_recvmsg:
    *flags = arguments[2];
    if ((number == SYS_recvmsg && !(*flags & MSG_WAITALL)) ||
        !tracee_read(tid, arguments[1], &header, sizeof header))
      return false;
    transfer->vector = header.vector;
    transfer->vector_count = header.vector_count;
    // A receive also ends where descriptors were passed.
    return header.vector && (number == SYS_sendmsg || !header.control_size);
  default:
    return false;
  }
}

static bool is_endless_device(const char *name) {
  return strcmp(name, "/dev/urandom") == 0 || strcmp(name, "/dev/random") == 0 ||
         strcmp(name, "/dev/zero") == 0;
}

// A device or a kernel setting may take each write as a record of its own.
static bool takes_a_stream(const char *name) {
  if (text_starts_with(name, "/dev/"))
    return is_endless_device(name) || text_starts_with(name, "/dev/pts/") ||
           text_starts_with(name, "/dev/tty");
  return text_starts_with(name, "pipe:") ||
         (name[0] == '/' && !text_starts_with(name, "/proc/") && !text_starts_with(name, "/sys/"));
}

// -1 if it cannot be had.
static int socket_number(uint32_t pid, const struct system_call *call, int option) {
  int value;
  return tracee_socket_option(pid, call->arguments[0], option, &value, sizeof value) ? value : -1;
}

// The rest goes piece by piece, so that nothing has to be written to the process's memory.
static bool socket_part_choose(uint32_t pid, struct transfer *transfer, bool is_read,
                               uint64_t flags) {
  static const uint64_t once = MSG_DONTWAIT | MSG_PEEK | MSG_OOB | MSG_ZEROCOPY | MSG_ERRQUEUE;
  struct system_call *part = &transfer->part;
  if (flags & once)
    return false;
  if (part->number == SYS_sendfile || part->number == SYS_recvmmsg)
    return part->number == SYS_sendfile || !(flags & MSG_WAITFORONE);
  // On a stream, the last message may itself be cut short.
  if (part->number == SYS_sendmmsg)
    return socket_number(pid, part, SO_TYPE) > SOCK_STREAM;
  if (is_read && !(flags & MSG_WAITALL)) {
    int least = socket_number(pid, part, SO_RCVLOWAT);
    if (least <= 1)
      return false;
    transfer->total = MIN(transfer->total, (uint64_t)least);
    flags |= MSG_WAITALL;
  }
  if (is_read && socket_number(pid, part, SO_TYPE) != SOCK_STREAM)
    return false;
  part->number = is_read ? SYS_recvfrom : SYS_sendto;
  // A call that has sent some bytes raises no SIGPIPE.
  part->arguments[3] = is_read ? flags : (flags & ~(uint64_t)MSG_FASTOPEN) | MSG_NOSIGNAL;
  part->arguments[4] = part->arguments[5] = 0;
  return true;
}

static bool is_a_read(long number) {
  return number == SYS_read || number == SYS_pread64 || number == SYS_readv ||
         number == SYS_preadv || number == SYS_preadv2 || number == SYS_recvfrom ||
         number == SYS_recvmsg;
}

static bool part_choose(uint32_t pid, uint32_t tid, struct transfer *transfer, uint64_t flags) {
  char name[32];
  long number = transfer->call.number;
  uint64_t fd = transfer->call.arguments[0];
  bool is_read = is_a_read(number);
  tracee_file_name(tid, fd, name, sizeof name);
  // What a socket or a terminal has to give depends on the moment anyway. With the flag, the rest
  // ends where the call itself would have: at an empty or a full pipe.
  if (number == SYS_splice) {
    transfer->part.arguments[5] |= SPLICE_F_NONBLOCK;
    return text_starts_with(name, "/dev/") ? is_endless_device(name) : takes_a_stream(name);
  }
  if (text_starts_with(name, "socket:"))
    return socket_part_choose(pid, transfer, is_read, flags) && tracee_file_blocks(tid, fd);
  if (transfer->vector)
    transfer->part.number = is_read ? SYS_read : SYS_write;
  return is_read ? is_endless_device(name)
                 : (number != SYS_sendfile || name[0] == '/') && takes_a_stream(name) &&
                       tracee_file_blocks(tid, fd);
}

bool transfer_find(uint32_t pid, uint32_t tid, const struct user_regs_struct *registers,
                   const struct system_call *call, struct transfer *transfer) {
  struct system_call next;
  uint64_t flags = 0;
  long number = call->number;
  bool is_ring = transfer_is_ring_wait(call);
  *transfer = (struct transfer){.call = *call, .part = *call};
  if (!(is_ring || (call->result > 0 && bytes_find(tid, transfer, &flags) &&
                    transfer_next(tid, transfer, &next))) ||
      !call_confirm(tid, registers, &transfer->call))
    return false;
  transfer->part = transfer->call;
  return is_ring || number == SYS_getrandom || number == SYS_io_getevents ||
         number == SYS_copy_file_range || part_choose(pid, tid, transfer, flags);
}

// A filter may kill the thread for a call that the program never makes.
static bool has_call_filter(uint32_t tid) {
  uint64_t mode = 0;
  proc_status_number(tid, "Seccomp", false, &mode);
  return mode;
}

static enum transfer_outlook bytes_foresee(uint32_t pid, uint32_t tid,
                                           const struct system_call *call) {
  struct transfer transfer = {.call = *call, .part = *call};
  uint64_t flags = 0;
  bool has_bytes = bytes_find(tid, &transfer, &flags);
  char name[32];
  tracee_file_name(tid, call->arguments[0], name, sizeof name);
  if (text_starts_with(name, "socket:")) {
    // If this cannot be had, nor can its timeout.
    int least = socket_number(pid, call, SO_RCVLOWAT);
    if (least < 0 || (least > 1 && is_a_read(call->number)))
      return TRANSFER_AT_RISK;
    if (is_a_read(call->number) && !(flags & MSG_WAITALL))
      return TRANSFER_NONE;
  } else if (is_a_read(call->number) && !text_starts_with(name, "/dev/")) {
    // A terminal, unlike these, may be waiting for a count of bytes or for a time.
    return TRANSFER_NONE;
  }
  return has_bytes && part_choose(pid, tid, &transfer, flags) &&
                 (transfer.part.number == call->number || !has_call_filter(tid))
             ? TRANSFER_CONTINUED
             : TRANSFER_AT_RISK;
}

enum transfer_outlook transfer_foresee(uint32_t pid, uint32_t tid, const struct system_call *call) {
  switch (call->number) {
  case SYS_recvmmsg:
  case SYS_sendmmsg:
  case SYS_splice:
  case SYS_copy_file_range:
  case SYS_preadv2:
  case SYS_pwritev2:
  case SYS_ioctl: // each driver does as it likes
  case SYS_close: // of a socket that lingers
    return TRANSFER_AT_RISK;
  // These return at a stop if they have any of the events that they wait for.
  case SYS_io_getevents:
  case SYS_io_pgetevents:
    return call->arguments[1] > 1 ? TRANSFER_AT_RISK : TRANSFER_NONE;
  case SYS_io_uring_enter:
    return (uint32_t)call->arguments[2] > 1 || (call->arguments[3] & RING_REGISTERED_ARGUMENT)
               ? TRANSFER_AT_RISK
               : TRANSFER_NONE;
  case SYS_write:
  case SYS_writev:
  case SYS_sendto:
  case SYS_sendmsg:
  case SYS_sendfile:
    return bytes_foresee(pid, tid, call);
  default:
    return is_a_read(call->number) ? bytes_foresee(pid, tid, call) : TRANSFER_NONE;
  }
}
