// An intrusive, circular, doubly linked list. A zeroed link counts as not linked.
#pragma once

#include "base/macros.h"

struct list {
  struct list *next, *previous;
};

#define LIST_INITIALIZER(name)                                                                     \
  { &(name), &(name) }

static inline void list_init(struct list *head) {
  head->next = head->previous = head;
}

static inline bool list_is_empty(const struct list *head) {
  return head->next == head;
}

static inline bool list_is_linked(const struct list *link) {
  return link->next != NULL;
}

// Inserts `link` before `position`; before the head is the end of the list.
static inline void list_append(struct list *position, struct list *link) {
  link->next = position;
  link->previous = position->previous;
  position->previous->next = link;
  position->previous = link;
}

static inline void list_remove(struct list *link) {
  if (!link->next)
    return;
  link->next->previous = link->previous;
  link->previous->next = link->next;
  link->next = link->previous = NULL;
}

// The body may remove the current link, and no other.
#define LIST_FOR_EACH(link, head)                                                                  \
  for (struct list * (link) = (head)->next, *link##_next = (link)->next; (link) != (head);         \
       (link) = link##_next, link##_next = (link)->next)
