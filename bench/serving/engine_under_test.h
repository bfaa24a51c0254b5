/* engine_under_test.h: starts, flushes and stops one engine, in one speculation mode and with one
 * pipeline stage count. */
#pragma once
#include "bench/serving/memory.h"
#include "bench/serving/process.h"
#include "bench/serving/settings.h"
#include "kernels/batch/batch.h"

/* Counters that an engine reports. Those that it lacks stay 0. */
typedef struct {
    double step_count, key_count, verify_s, draft_s, host_s; /* over decode-only steps */
    double round_count, drafted_round_count;                 /* gallop only */
    double draft_count;                                      /* llama.cpp's round count */
    double proposed_count_by_depth[BATCH_MAX_TREE_DEPTH],
        accepted_count_by_depth[BATCH_MAX_TREE_DEPTH];
} engine_counters;

typedef enum { ENGINE_GALLOP, ENGINE_LLAMA, ENGINE_PEER } engine_kind;

/* Settings passed to every engine that the benchmark starts. */
typedef struct {
    int32_t context, slot_count;
    bool on_gpu; /* reported by gallop, which starts first */
} shared_settings;

typedef struct {
    engine_kind kind;
    const char *name;
    bool speculative;
    int32_t stage_count; /* 0 for a peer */
    char *label;
    bool is_mode_unknown; /* of a peer; `speculative` is then false */

    /* Set by engine_under_test_start. */
    cJSON *info;            /* gallop's /server_info response */
    bytes log;              /* gallop's start-up log */
    char *version;          /* may be nullptr */
    string_list command;    /* empty for a peer */
    real_vec ready_s;       /* time from launch to ready, per start */
    const char *flush_path; /* of a peer; nullptr if its prefix cache cannot be flushed */

    /* Valid while the engine runs. */
    endpoint server;
    process child;
    memory_monitor memory;
    char *slot_directory;
} engine_under_test;

/* Returns the total thread count of gallop's stages. llama.cpp gets the same count. */
int32_t engine_under_test_get_thread_count(const sweep_settings *s, int32_t stage_count);
/* Queries a peer's model name, speculation mode and cache flush route. Call once. */
void engine_under_test_discover_peer(engine_under_test *engine, const peer *p);
/* Blocks until the server is ready. Call engine_under_test_stop even after a failure. */
bool engine_under_test_start(engine_under_test *engine, const sweep_settings *s,
                             shared_settings *shared, error_msg *err);
bool engine_under_test_flush_cache(const engine_under_test *engine, const shared_settings *shared,
                                   error_msg *err);
/* Adds `sign` times the engine's counters to *totals: pass -1 before an interval and 1 after it. */
bool engine_under_test_add_counters(const engine_under_test *engine, double sign,
                                    engine_counters *totals, error_msg *err);
void engine_under_test_stop(engine_under_test *engine);
void engine_under_test_free(engine_under_test *engine);
