// What the loop knows of the runtime in one process: a helper's answers, cached. A forked process
// has its own, as it can put other objects at the same addresses.
//
// An answer with guards is used only for samples from before it was last seen to hold, so an object
// that is freed and reused never gives its old name.
#pragma once

#include "helper/call.h"
#include "runtimes/answer.h"

// A function's number among the names, and a line.
struct runtime_place {
  uint32_t function, line;
};

struct runtime_fact {
  struct runtime_question question;
  uint64_t since_ns, checked_ns; // it holds for samples between these
  uint32_t payload_size;
  uint8_t guard_count, place_count;
  bool is_known : 1, is_asked : 1, is_used : 1;
  uint64_t data[]; // the guards, the places and the payload
};

static inline const struct runtime_place *runtime_fact_places(const struct runtime_fact *fact) {
  return (const void *)(fact->data + (size_t)2 * fact->guard_count);
}

static inline const void *runtime_fact_payload(const struct runtime_fact *fact) {
  return runtime_fact_places(fact) + fact->place_count;
}

// Zeroed, with the first five fields set, is empty.
struct runtime_facts {
  const struct runtime *runtime;
  helper_procedure *procedure; // calls runtime_answer_all
  struct runtime_build build;
  struct runtime_names *names;
  uint32_t pid, tid; // through which the target is read

  struct list link; // among all that have facts, by when each last asked
  struct table table;
  struct buffer next, asked; // the request that is being gathered, and the one that is awaited
  struct helper_call call;
  uint64_t freed_ns; // an earlier sample may be of an object that has since been replaced
  uint64_t asked_ns, latest_sample_ns;
};

void runtime_facts_free(struct runtime_facts *facts);
// Keeps all facts and names within their limits. They stay valid until this is next called, or the
// loop has a turn.
void runtime_facts_trim(void);

enum runtime_lookup {
  RUNTIME_FOUND,
  RUNTIME_UNKNOWN,   // the target has no answer for that time
  RUNTIME_UNCHECKED, // probably still right, but a helper must say
  RUNTIME_UNASKED,
};

// Sets `*fact` for RUNTIME_FOUND and RUNTIME_UNCHECKED.
enum runtime_lookup runtime_facts_find(struct runtime_facts *facts,
                                       const struct runtime_question *question, uint64_t time_ns,
                                       const struct runtime_fact **fact);
// Adds a question to the next request, if there is room. If not, a later walk will add it.
void runtime_facts_ask(struct runtime_facts *facts, const struct runtime_question *question);
// Sends that request, now or after the one before it. Returns -EINPROGRESS, -EAGAIN if it has been
// answered or refused already, or -ENOMEM.
int runtime_facts_send(struct runtime_facts *facts, uint32_t tid, uint64_t time_ns);
