#include "engine/request_queues.h"

#include <assert.h>
#include <utlist.h>

static void update_waiting_counts(request_queues *queues, const sequence *seq, int32_t delta) {
    queues->waiting_count += delta;
    queues->waiting_token_count += delta * (int64_t)seq->tokens.n;
}

static void remove_from_waiting(request_queues *queues, sequence *seq) {
    DL_DELETE(queues->waiting, seq);
    update_waiting_counts(queues, seq, -1);
}

static void remove_from_running(request_queues *queues, sequence *seq) {
    DL_DELETE(queues->running, seq);
    queues->running_count--;
    seq->is_running = false;
}

void request_queues_add(request_queues *queues, sequence *seq) {
    HASH_ADD(hh, queues->by_id, id, sizeof seq->id, seq);
    DL_APPEND(queues->waiting, seq);
    update_waiting_counts(queues, seq, 1);
}

sequence *request_queues_find(request_queues *queues, uint64_t id) {
    sequence *seq;
    HASH_FIND(hh, queues->by_id, &id, sizeof id, seq);
    return seq;
}

void request_queues_move_to_running(request_queues *queues, sequence *seq) {
    remove_from_waiting(queues, seq);
    DL_APPEND(queues->running, seq);
    queues->running_count++;
    seq->is_running = true;
}

void request_queues_move_to_waiting(request_queues *queues, sequence *seq) {
    remove_from_running(queues, seq);
    DL_PREPEND(queues->waiting, seq);
    update_waiting_counts(queues, seq, 1);
}

void request_queues_move_to_finished(request_queues *queues, sequence *seq) {
    if (seq->is_running) {
        remove_from_running(queues, seq);
    } else {
        remove_from_waiting(queues, seq);
    }
    assert(queues->by_id);
    HASH_DELETE(hh, queues->by_id, seq);
    DL_APPEND(queues->finished, seq);
}

sequence *request_queues_pop_finished(request_queues *queues) {
    sequence *seq = queues->finished;
    if (seq) DL_DELETE(queues->finished, seq);
    return seq;
}
