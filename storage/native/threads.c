// Shares the items of one call among threads, which never need Python's lock.

#include <pthread.h>
#include <stdatomic.h>

#include "native.h"

enum { MAX_THREADS = 64, STACK_BYTES = 1 << 20 };

typedef struct {
    Work work;
    const void* job;
    int64_t count, step;
    _Atomic int64_t taken;
} Queue;

static void* take_turns(void* shared) {
    Queue* queue = shared;
    for (int64_t start; (start = atomic_fetch_add(&queue->taken, queue->step)) < queue->count;)
        queue->work(queue->job, start, queue->count - start < queue->step ? queue->count : start + queue->step);
    return NULL;
}

void tw_in_parallel(Work work, const void* job, int64_t count, int64_t step, int64_t threads) {
    Queue queue = {work, job, count, step, 0};
    pthread_t helpers[MAX_THREADS - 1];
    int64_t started = 0;
    pthread_attr_t settings;
    if (!pthread_attr_init(&settings)) {
        pthread_attr_setstacksize(&settings, STACK_BYTES);
        // Where the file system answers at once, the work runs out before many have started.
        while (started + 1 < threads && started + 1 < MAX_THREADS && (started + 1) * step < count &&
               queue.taken < count && !pthread_create(helpers + started, &settings, take_turns, &queue))
            started++;
        pthread_attr_destroy(&settings);
    }
    take_turns(&queue);
    while (started) pthread_join(helpers[--started], NULL);
}
