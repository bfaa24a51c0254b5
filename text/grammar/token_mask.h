/* token_mask.h: the result of computing a bitmask of allowed tokens for constrained decoding. */
#pragma once

typedef enum {
    MASK_ANY,      /* every token is allowed; the mask was not written */
    MASK_WRITTEN,  /* the mask has a bit set for each allowed token */
    MASK_REJECTED, /* `draft_path` itself violates the constraint */
} mask_status;
