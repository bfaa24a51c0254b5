/* buffers.h: the activation buffers of a model, as indices into backend_limits.buffers. */
#pragma once
#include "kernels/backend.h"

enum {
    BUFFER_HIDDEN,           /* the residual stream */
    BUFFER_QUERY,            /* after RoPE */
    BUFFER_ATTENTION_OUTPUT, /* before the output projection */
    /* The following buffers exist only if the family or the draft declares them. */
    BUFFER_SUBLAYER,     /* a sublayer's input or output, outside the residual stream */
    BUFFER_AUX_HIDDEN,   /* the draft's input: a sum of projected hidden states of the target */
    BUFFER_FIRST_CUSTOM, /* the first index that a draft type may assign */
};
