#include "runtimes/facts.h"

#include "base/clock.h"
#include "base/cursor.h"
#include "base/hash.h"
#include <errno.h>

// Limit: cached answers about runtimes' code, over all processes. Past it: those not used lately
// are dropped, and asked for again.
#define LIMIT_RUNTIME_FACTS_BYTES (4 * MIB)

enum {
  // The last samples of a process are read once it is gone. What held this recently is believed.
  LAST_CHECK_MS = 500,
};

static struct list all = LIST_INITIALIZER(all);
static size_t total_bytes;

static uint64_t key_of(const struct runtime_question *question) {
  return (hash_u64(question->object + hash_secret) ^ question->cookie) + (question->type << 56);
}

static size_t size_of(const struct runtime_fact *fact) {
  return sizeof *fact + fact->guard_count * sizeof(struct runtime_guard) +
         fact->place_count * sizeof(struct runtime_place) + fact->payload_size;
}

static size_t cost_of(const struct runtime_fact *fact) {
  return fact ? size_of(fact) + RUNTIME_ITEM_OVERHEAD_BYTES : 0;
}

static struct runtime_fact *get(const struct runtime_facts *facts,
                                const struct runtime_question *question) {
  struct runtime_fact *fact = table_get(&facts->table, key_of(question));
  return fact && memcmp(&fact->question, question, offsetof(struct runtime_question, hints)) == 0
             ? fact
             : NULL;
}

// Replaces any earlier one. Its data is left to the caller. NULL when out of memory.
static struct runtime_fact *put(struct runtime_facts *facts, const struct runtime_fact *header) {
  uint64_t key = key_of(&header->question);
  struct runtime_fact *old = table_get(&facts->table, key), *fact = malloc(size_of(header));
  if (!fact || table_put(&facts->table, key, fact) < 0) {
    free(fact);
    return NULL;
  }
  *fact = *header;
  fact->is_used = true;
  total_bytes += cost_of(fact) - cost_of(old);
  free(old);
  if (!list_is_linked(&facts->link))
    list_append(all.next, &facts->link);
  return fact;
}

// Keeps those that were used since the last time, while they fit in `room`. Returns what is left of
// that.
static size_t drop_facts(struct runtime_facts *facts, size_t room) {
  struct table kept = {0};
  TABLE_FOR_EACH (entry, &facts->table) {
    struct runtime_fact *fact = entry->value;
    if (fact->is_used && cost_of(fact) <= room && table_put(&kept, entry->key, fact) == 0) {
      fact->is_used = false;
      room -= cost_of(fact);
    } else {
      total_bytes -= cost_of(fact);
      free(fact);
    }
  }
  table_free(&facts->table);
  facts->table = kept;
  if (!kept.count)
    list_remove(&facts->link);
  return room;
}

void runtime_facts_free(struct runtime_facts *facts) {
  helper_call_cancel(&facts->call);
  drop_facts(facts, 0);
  buffer_free(&facts->next);
  buffer_free(&facts->asked);
  runtime_names_unref(facts->names);
}

void runtime_facts_trim(void) {
  const struct runtime_names *emptied = runtime_names_trim();
  if (LIKELY(!emptied && total_bytes <= LIMIT_RUNTIME_FACTS_BYTES))
    return;
  size_t room = LIMIT_RUNTIME_FACTS_BYTES / 4 * 3;
  LIST_FOR_EACH (link, &all) {
    struct runtime_facts *facts = CONTAINER_OF(link, struct runtime_facts, link);
    if (facts->names == emptied)
      drop_facts(facts, 0);
    else
      room = drop_facts(facts, room);
  }
}

enum runtime_lookup runtime_facts_find(struct runtime_facts *facts,
                                       const struct runtime_question *question, uint64_t time_ns,
                                       const struct runtime_fact **fact) {
  struct runtime_fact *found = get(facts, question);
  if (!found)
    return RUNTIME_UNASKED;
  found->is_used = true;
  if (!found->is_known)
    return time_ns <= found->checked_ns ? RUNTIME_UNKNOWN : RUNTIME_UNASKED;
  if (time_ns < found->since_ns)
    return RUNTIME_UNKNOWN;
  *fact = found;
  return time_ns <= found->checked_ns ? RUNTIME_FOUND : RUNTIME_UNCHECKED;
}

void runtime_facts_ask(struct runtime_facts *facts, const struct runtime_question *question) {
  struct buffer *request = &facts->next;
  size_t most = sizeof(struct runtime_asked) + RUNTIME_MOST_GUARDS * sizeof(struct runtime_guard);
  if (request->size + most > HELPER_REQUEST_BYTES ||
      !buffer_reserve(request, sizeof(struct runtime_request) + most))
    return;
  struct runtime_fact *fact = get(facts, question);
  fact = fact ? fact : put(facts, &(struct runtime_fact){*question});
  if (!fact || fact->is_asked)
    return;
  fact->is_asked = true;
  request->size = MAX(request->size, sizeof(struct runtime_request));
  struct runtime_asked asked = {*question, fact->guard_count};
  buffer_append(request, &asked, sizeof asked);
  buffer_append(request, fact->data, fact->guard_count * sizeof(struct runtime_guard));
}

static bool says_the_same(const struct runtime_fact *old, const struct runtime_fact *header,
                          const struct runtime_place *places, const void *payload) {
  return old && old->is_known && old->place_count == header->place_count &&
         old->payload_size == header->payload_size &&
         memcmp(runtime_fact_places(old), places, old->place_count * sizeof *places) == 0 &&
         memcmp(runtime_fact_payload(old), payload, old->payload_size) == 0;
}

// Returns whether it has replaced the fact.
static bool take_new(struct runtime_facts *facts, struct runtime_fact header,
                     const struct runtime_reply *reply, struct cursor *replies) {
  struct runtime_place places[LIMIT_RUNTIME_INLINED_FUNCTIONS];
  if (reply->guard_count > RUNTIME_MOST_GUARDS || reply->function_count > ARRAY_SIZE(places))
    cursor_fail(replies);
  size_t guard_bytes = reply->guard_count * sizeof(struct runtime_guard);
  const uint8_t *guards = cursor_take(replies, guard_bytes);
  for (size_t i = 0; i < reply->function_count && !replies->failed; i++) {
    uint32_t first_line = (uint32_t)cursor_varint(replies);
    places[i].line = (uint32_t)cursor_varint(replies);
    const char *name = cursor_string(replies), *file = cursor_string(replies);
    places[i].function = runtime_names_add(facts->names, name, file, first_line);
  }
  const uint8_t *payload = cursor_take(replies, reply->payload_size);
  if (replies->failed)
    return false;
  if (header.question.type == RUNTIME_QUESTION_ATTACH) {
    if (reply->payload_size == sizeof facts->build)
      memcpy(&facts->build, payload, sizeof facts->build);
    return false;
  }
  header.is_known = true;
  header.checked_ns = reply->guard_count ? header.checked_ns : UINT64_MAX;
  header.guard_count = (uint8_t)reply->guard_count;
  header.place_count = (uint8_t)reply->function_count;
  header.payload_size = reply->payload_size;
  // A guard can share its word with something that changes.
  const struct runtime_fact *old = get(facts, &header.question);
  if (says_the_same(old, &header, places, payload))
    header.since_ns = old->since_ns;
  struct runtime_fact *fact = put(facts, &header);
  if (!fact)
    return false;
  uint8_t *at = mempcpy(fact->data, guards, guard_bytes);
  at = mempcpy(at, places, fact->place_count * sizeof *places);
  memcpy(at, payload, fact->payload_size);
  return true;
}

static void take_reply(struct runtime_facts *facts, const struct runtime_question *question,
                       struct cursor *replies) {
  struct runtime_reply reply = {RUNTIME_REPLY_NONE};
  const uint8_t *bytes = cursor_take(replies, sizeof reply);
  if (bytes)
    memcpy(&reply, bytes, sizeof reply);
  struct runtime_fact header = {*question, facts->freed_ns, facts->asked_ns};
  struct runtime_fact *old = get(facts, question);
  // It was dropped meanwhile, and will be asked for again.
  if (reply.status == RUNTIME_REPLY_SAME && !(old && old->is_known))
    return;
  if (old && old->is_known) {
    if (reply.status == RUNTIME_REPLY_SAME ||
        (reply.status == RUNTIME_REPLY_GONE &&
         facts->asked_ns - old->checked_ns < LAST_CHECK_MS * NS_PER_MS)) {
      old->checked_ns = facts->asked_ns;
      old->is_asked = false;
      return;
    }
    // The samples since it was last checked may be of either object.
    header.since_ns = MAX(facts->asked_ns, facts->freed_ns);
  }
  if (reply.status != RUNTIME_REPLY_NEW || !take_new(facts, header, &reply, replies))
    put(facts, &header);
}

static void take_replies(struct runtime_facts *facts, struct cursor replies) {
  struct cursor request = cursor_make(facts->asked.data, facts->asked.size);
  cursor_take(&request, sizeof(struct runtime_request));
  uint64_t frees = cursor_u64(&replies);
  if (!replies.failed && frees != facts->build.frees.value) {
    facts->build.frees.value = frees;
    facts->freed_ns = clock_now_ns();
  }
  const struct runtime_asked *asked;
  while ((asked = (const void *)cursor_take(&request, sizeof *asked))) {
    cursor_take(&request, asked->guard_count * sizeof(struct runtime_guard));
    take_reply(facts, &asked->question, &replies);
  }
  buffer_free(&facts->asked);
}

static helper_handler on_answer;

static void send_next(struct runtime_facts *facts) {
  facts->asked = facts->next;
  facts->next = (struct buffer){0};
  list_remove(&facts->link);
  list_append(all.next, &facts->link);
  struct runtime_request header = {facts->build, facts->tid, facts->pid};
  memcpy(facts->asked.data, &header, sizeof header);
  facts->asked_ns = MAX(clock_now_ns(), facts->latest_sample_ns);
  struct helper_request request = {facts->procedure, facts->asked.data, facts->asked.size,
                                   helper_key(HELPER_KEY_PROCESS, facts->pid)};
  if (helper_call_start(&facts->call, &request, on_answer) < 0)
    take_replies(facts, cursor_make(NULL, 0));
}

static void on_answer(struct helper_call *call, int result, struct helper_data *answer) {
  struct runtime_facts *facts = CONTAINER_OF(call, struct runtime_facts, call);
  take_replies(facts, result < 0 ? cursor_make(NULL, 0)
                                 : cursor_make(answer->bytes.data, answer->bytes.size));
  if (facts->next.size)
    send_next(facts);
}

int runtime_facts_send(struct runtime_facts *facts, uint32_t tid, uint64_t time_ns) {
  facts->tid = tid;
  facts->latest_sample_ns = MAX(facts->latest_sample_ns, time_ns);
  if (helper_call_is_pending(&facts->call))
    return -EINPROGRESS;
  if (!facts->next.size) {
    buffer_free(&facts->next);
    return -ENOMEM;
  }
  send_next(facts);
  return helper_call_is_pending(&facts->call) ? -EINPROGRESS : -EAGAIN;
}
