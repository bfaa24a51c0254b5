/* executor.h: runs the scheduler's batches on one worker per pipeline stage.
 * Not thread-safe, except for executor_is_healthy. */
#pragma once
#include "engine/memory_plan.h"

typedef struct executor executor;

/* Plans memory and loads the model; fails if the plan does not fit. For pipeline parallelism, the
 * program must call worker_main_child when it is started as `PROGRAM stage INDEX`. */
executor *executor_create(const engine_config *options, error_msg *err);
void executor_destroy(executor *e);                             /* Accepts nullptr. */
const memory_plan *executor_get_memory_plan(const executor *e); /* Includes the names in `info`. */

/* Starts executing `batch`. `result` must be the one later passed to executor_collect for this
 * batch. At most one batch per stage may be in flight. After either function fails, only
 * executor_destroy may be called. */
bool executor_submit(executor *e, const batch_header *batch, step_result *result, error_msg *err);
/* Waits for the result of the oldest batch in flight. */
bool executor_collect(executor *e, step_result *result, error_msg *err);

/* Returns false, with the stage index in *err, once a worker has exited or timed out, even with no
 * batch in flight. Thread-safe. */
bool executor_is_healthy(executor *e, error_msg *err);
