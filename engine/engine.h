/* engine.h: a loaded model and the thread that runs its scheduler. All functions are
 * thread-safe. */
#pragma once
#include "base/error.h"
#include "engine/config.h"
#include "engine/generation_request.h"
#include "engine/info.h"
#include "engine/stats.h"

typedef struct engine engine;

/* Loads the model, runs the kernel self-check on a GPU, and starts the engine thread. */
engine *engine_create(const engine_config *options, error_msg *err);
/* Cancels all unfinished sequences. Accepts nullptr. */
void engine_destroy(engine *e);

const engine_info *engine_get_info(const engine *e);

typedef enum {
    SUBMIT_OK,
    SUBMIT_INVALID,       /* an empty prompt, or a token id outside the vocabulary */
    SUBMIT_TOO_LONG,      /* the prompt length plus max_tokens exceeds max_seq_len */
    SUBMIT_BUSY,          /* the waiting queue would exceed ENGINE_MAX_WAITING */
    SUBMIT_ENGINE_FAILED, /* see engine_is_healthy */
} submit_status;

/* Enqueues all `count` requests, or none, with the cause in *err. On success ids[i] identifies
 * requests[i] for engine_cancel. A callback may run before this function returns. */
submit_status engine_submit(engine *e, const generation_request *requests, int32_t count,
                            uint64_t *ids, error_msg *err);
/* Finishes the sequence within one step, through on_finish. Ignores a finished id. */
void engine_cancel(engine *e, uint64_t id);

/* Empties the prefix cache. False, changing nothing, if any sequence is running or waiting. */
bool engine_flush_cache(engine *e);

/* False, with the cause in *err, once a device or stage has failed. The failure is permanent: every
 * unfinished sequence finishes with FINISH_FAILED. */
bool engine_is_healthy(engine *e, error_msg *err);

/* Up to date whenever on_finish is called. */
engine_stats engine_get_stats(engine *e);
