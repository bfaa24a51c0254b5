#include "tests/support/engine_fixture.h"

#include "tests/support/testing.h"

const backend_platform *engine_fixture_get_platform(void) {
    const backend_platform *const platforms[] = {&backend_cpu, &backend_cuda, &backend_reference};
    const char *name = getenv("GALLOP_TEST_BACKEND");
    for (size_t i = 0; i < COUNT_OF(platforms); i++) {
        if (!name || strcmp(name, platforms[i]->name) == 0) return platforms[i];
    }
    fail_msg("GALLOP_TEST_BACKEND: there is no backend named %s", name);
    abort();
}

bool engine_fixture_is_simulated(void) {
    return getenv("GALLOP_TEST_SLOW") != nullptr;
}

/* GALLOP_TEST_DEMO overrides DEMO_DIR, for runs without the source tree. The caller frees the
 * result. */
static char *get_demo_path(const char *name) {
    const char *directory = getenv("GALLOP_TEST_DEMO");
    return mem_format("%s/%s", directory ? directory : DEMO_DIR, name);
}

engine_fixture *engine_fixture_create(const char *draft, engine_config options) {
    engine_fixture *fixture = mem_alloc(1, sizeof *fixture);
    const backend_platform *platform = engine_fixture_get_platform();
    error_msg err;
    backend_device device;
    char *draft_path = draft ? get_demo_path(draft) : nullptr,
         *model_path = get_demo_path("target");
    options.model_path = model_path;
    options.draft_path = draft_path;
    if (!options.max_total_tokens) options.max_total_tokens = 8192;
    if (!options.max_running) options.max_running = 32;
    assert_ok(platform->describe(0, &device, &err), &err);
    assert_ok(memory_plan_open_model(&fixture->source, &options, CHECKPOINT_WEIGHTS, &err), &err);
    assert_ok(model_check(&fixture->source, platform, &err), &err);
    assert_ok(memory_plan_compute(&fixture->source, &options, platform, &(stage_device){device},
                                  &fixture->memory, &err),
              &err);
    assert_ok(fixture->memory.fits, &fixture->memory.error);
    backend_config config = {.limits = fixture->memory.limits[0],
                             .thread_count = MAX(options.thread_count, 1)};
    assert_ok(fixture->backend = platform->create(&config, &err), &err);
    layer_range layers = {0, fixture->source.config.layer_count};
    assert_ok(fixture->model = model_load(&fixture->source, layers, fixture->backend, &err), &err);
    fixture->scheduler = scheduler_create(&fixture->memory.scheduler);
    free(draft_path);
    free(model_path);
    return fixture;
}

void engine_fixture_destroy(engine_fixture *fixture) {
    assert_int_equal(scheduler_get_stats(fixture->scheduler).used_token_count, 0);
    scheduler_destroy(fixture->scheduler);
    model_destroy(fixture->model);
    fixture->backend->destroy(fixture->backend);
    model_source_close(&fixture->source);
    vec_free(&fixture->proposals);
    free(fixture);
}

void engine_fixture_submit(engine_fixture *fixture, generation_request request) {
    scheduler_add_sequence(fixture->scheduler, sequence_create(&request, ++fixture->last_id));
}

bool engine_fixture_step(engine_fixture *fixture) {
    const batch_header *p = scheduler_build_batch(fixture->scheduler);
    if (!p) return false;
    error_msg err;
    step_result *result = scheduler_get_result_buffer(fixture->scheduler);
    assert_ok(model_step(fixture->model, p, result, &err), &err);
    vec_append(&fixture->proposals, result->proposals, batch_get_draft_count(p));
    /* Synthetic latencies make SPECULATE_AUTO deterministic. */
    result->verify_s = 1 + 0.02 * p->passes[PASS_TARGET].row_count;
    result->draft_s = 0.01 * p->passes[PASS_DRAFT].row_count;
    scheduler_complete_batch(fixture->scheduler, 0);
    reply_collect_finished(fixture->scheduler);
    return true;
}

void engine_fixture_run(engine_fixture *fixture) {
    while (engine_fixture_step(fixture)) continue;
}

cJSON *engine_fixture_read_golden(void) {
    error_msg err;
    char *path = get_demo_path("golden.json");
    cJSON *cases = json_read_file(path, &err);
    free(path);
    assert_ok(cases, &err);
    return cases;
}

int_vec engine_fixture_parse_ints(const cJSON *list) {
    int_vec numbers = {};
    const cJSON *item;
    cJSON_ArrayForEach (item, list) vec_push(&numbers, item->valueint);
    return numbers;
}
