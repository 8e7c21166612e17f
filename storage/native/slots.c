// Finds the slot of a cache that holds a chunk, by a hash table with a chain of slots in each bucket. See slots.py.

#include "native.h"

enum { NO_SLOT = -1 };

typedef struct {
    int64_t number;  // Of its chunk.
    int64_t next;    // The next slot in its bucket.
} Slot;

// Where the link to a chunk's slot is. That holds NO_SLOT, and ends a chain, if the chunk has none.
static int64_t* link_to(int64_t* buckets, int64_t bits, Slot* slots, int64_t number) {
    int64_t* link = buckets + ((uint64_t)number * 0x9E3779B97F4A7C15 >> (64 - bits));
    while (*link != NO_SLOT && slots[*link].number != number) link = &slots[*link].next;
    return link;
}

void tw_find_slots(int64_t* buckets, int64_t bits, Slot* slots, const int64_t* numbers, int64_t count, int64_t* found) {
    for (int64_t i = 0; i < count; i++) found[i] = *link_to(buckets, bits, slots, numbers[i]);
}

// Puts chunks that have no slot in slots that are empty.
void tw_fill_slots(
    int64_t* buckets, int64_t bits, Slot* slots, const int64_t* numbers, int64_t count, const int64_t* chosen
) {
    for (int64_t i = 0; i < count; i++) {
        *link_to(buckets, bits, slots, numbers[i]) = chosen[i];
        slots[chosen[i]] = (Slot){numbers[i], NO_SLOT};
    }
}

// Empties these slots. Some may be empty already.
void tw_empty_slots(int64_t* buckets, int64_t bits, Slot* slots, const int64_t* chosen, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        int64_t* link = link_to(buckets, bits, slots, slots[chosen[i]].number);
        if (*link == chosen[i]) *link = slots[chosen[i]].next;
    }
}
