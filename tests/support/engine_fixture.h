/* engine_fixture.h: the real scheduler and the demo target and draft models on a real backend,
 * driven one step at a time. GALLOP_TEST_BACKEND names the backend; the default is cpu. */
#pragma once
#include "engine/memory_plan.h"
#include "tests/support/reply.h"

typedef struct {
    model_source source;
    memory_plan memory;
    compute_backend *backend;
    model *model;
    scheduler *scheduler;
    uint64_t last_id;
    VEC(proposal) proposals; /* from all steps so far */
} engine_fixture;

const backend_platform *engine_fixture_get_platform(void);
/* Whether the backend is a simulator, on which tests should use smaller inputs. */
bool engine_fixture_is_simulated(void);

/* `draft` names a subdirectory of the demo directory, or is nullptr. */
engine_fixture *engine_fixture_create(const char *draft, engine_config options);
void engine_fixture_destroy(engine_fixture *fixture); /* Asserts that every page was released. */

void engine_fixture_submit(engine_fixture *fixture, generation_request request);
bool engine_fixture_step(engine_fixture *fixture); /* False if no work remained. */
void engine_fixture_run(engine_fixture *fixture);

/* The cases of golden.json, and the integers of a JSON array. */
cJSON *engine_fixture_read_golden(void);
int_vec engine_fixture_parse_ints(const cJSON *list);
