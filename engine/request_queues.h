/* request_queues.h: the scheduler's waiting, running and finished queues, and an index by id.
 * The queues own their sequences. All zeros is empty. */
#pragma once
#include "engine/sequence.h"

typedef struct {
    sequence *waiting, *running; /* utlist lists in first-come, first-served order */
    sequence *finished;
    sequence *by_id; /* uthash table of the waiting and running sequences */
    int32_t waiting_count, running_count;
    int64_t waiting_token_count;
} request_queues;

/* Appends a new sequence to `waiting`. */
void request_queues_add(request_queues *queues, sequence *seq);
/* nullptr if the sequence has finished. */
sequence *request_queues_find(request_queues *queues, uint64_t id);

/* From `waiting` to the back of `running`. */
void request_queues_move_to_running(request_queues *queues, sequence *seq);
/* From `running` to the front of `waiting`, for preemption. */
void request_queues_move_to_waiting(request_queues *queues, sequence *seq);
/* From `waiting` or `running` to `finished`. */
void request_queues_move_to_finished(request_queues *queues, sequence *seq);
/* Passes ownership of the oldest finished sequence to the caller; nullptr if there is none. */
sequence *request_queues_pop_finished(request_queues *queues);
