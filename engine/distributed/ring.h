/* ring.h: the batch and result messages on the ring of channel.h.
 * Every function blocks, and returns false if the channel `fd` has closed. */
#pragma once
#include "base/mem.h"
#include "models/model.h"

typedef VEC(uint64_t) batch_buffer; /* a serialized batch, 8-byte aligned */

/* `verify_s` is the target model's execution time for the batch, summed over earlier stages. */
bool ring_send_batch(int fd, const batch_header *batch, double verify_s);
bool ring_receive_batch(int fd, batch_buffer *buffer, double *verify_s);

/* From the last stage to the executor. The receiver's arrays must be sized for the batch. */
bool ring_send_result(int fd, const batch_header *batch, const step_result *result);
bool ring_receive_result(int fd, step_result *result);
