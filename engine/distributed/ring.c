#include "engine/distributed/ring.h"

#include "engine/distributed/channel.h"

/* Precedes every batch and result. A batch message continues with `batch_bytes` bytes of batch and,
 * between stages without a communicator, the activations. A result message continues with
 * step_result's `output_count` outputs and `draft_count` proposals. */
typedef struct {
    int32_t batch_bytes;
    int32_t output_count, draft_count;
    double verify_s, draft_s; /* summed over the preceding stages */
} message_header;

bool ring_send_batch(int fd, const batch_header *batch, double verify_s) {
    message_header header = {.batch_bytes = batch->byte_count, .verify_s = verify_s};
    return channel_send(fd, &header, sizeof header) &&
           channel_send(fd, batch, (size_t)batch->byte_count);
}

bool ring_receive_batch(int fd, batch_buffer *buffer, double *verify_s) {
    message_header header;
    if (!channel_receive(fd, &header, sizeof header)) return false;
    *verify_s = header.verify_s;
    vec_reserve(buffer, CEIL_DIV((size_t)header.batch_bytes, sizeof *buffer->items));
    return channel_receive(fd, buffer->items, (size_t)header.batch_bytes);
}

bool ring_send_result(int fd, const batch_header *batch, const step_result *result) {
    message_header header = {0, batch->output_count, batch_get_draft_count(batch), result->verify_s,
                             result->draft_s};
    return channel_send(fd, &header, sizeof header) &&
           channel_send(fd, result->outputs, (size_t)header.output_count * sizeof(sample_output)) &&
           channel_send(fd, result->proposals, (size_t)header.draft_count * sizeof(proposal));
}

bool ring_receive_result(int fd, step_result *result) {
    message_header header;
    if (!channel_receive(fd, &header, sizeof header)) return false;
    result->verify_s = header.verify_s;
    result->draft_s = header.draft_s;
    return channel_receive(fd, result->outputs,
                           (size_t)header.output_count * sizeof(sample_output)) &&
           channel_receive(fd, result->proposals, (size_t)header.draft_count * sizeof(proposal));
}
