/* recurrence.h: launch arguments for the gated delta net and the attention output gate. */
#pragma once
#include "kernels/cuda/launch.h"

C_LINKAGE_BEGIN

/* A delta_net_op after its input projections. */
typedef struct {
    delta_net_memory memory; /* its stride has no padding */
    cuda_range rows, sequences;
    const float *conv, *rates, *a_bias, *norm;
    float epsilon;
    bool tiles_key_heads;
    const float *z;
    float *state_outputs; /* [row][z_stride] */
    int32_t z_stride;
    uint16_t *attention_output;
    int32_t attention_output_stride;
} cuda_delta_net_args;
void cuda_launch_delta_net(cuda_stream *stream, const cuda_delta_net_args *delta);
/* attention_output *= sigmoid(gates) */
void cuda_launch_output_gate(cuda_stream *stream, const cuda_rows *gates,
                             uint16_t *attention_output, int32_t attention_output_stride);

C_LINKAGE_END
