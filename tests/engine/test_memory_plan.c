/* Each stage's backend allocates exactly the bytes in the memory plan. */
#include "tests/support/engine_fixture.h"
#include "tests/support/testing.h"

static void assert_allocations_match_plan(engine_config options) {
    const backend_platform *platform = engine_fixture_get_platform();
    model_source source;
    stage_device devices[4] = {};
    memory_plan *m = mem_alloc(1, sizeof *m);
    error_msg err;
    for (int32_t i = 0; i < options.stage_count; i++) {
        devices[i] = (stage_device){{.total_bytes = 1 << 30, .free_bytes = 1 << 30}, i};
    }
    assert_ok(memory_plan_open_model(&source, &options, CHECKPOINT_WEIGHTS, &err), &err);
    assert_ok(memory_plan_compute(&source, &options, platform, devices, m, &err), &err);
    assert_ok(m->fits, &m->error);
    for (int32_t i = 0; i < options.stage_count; i++) {
        const stage_memory *planned = &m->info.stages[i];
        compute_backend *backend =
            platform->create(&(backend_config){m->limits[i], .thread_count = 1}, &err);
        assert_ok(backend, &err);
        model *loaded = model_load(&source, (layer_range){planned->first_layer, planned->end_layer},
                                   backend, &err);
        assert_ok(loaded, &err);
        size_t library_bytes =
            platform->runtime_bytes + (options.stage_count > 1) * platform->communicator_bytes;
        assert_int_equal(backend->get_allocated_bytes(backend) + library_bytes,
                         stage_memory_get_total_bytes(planned));
        model_destroy(loaded);
        backend->destroy(backend);
    }
    model_source_close(&source);
    free(m);
}

TEST(every_stage_allocates_its_plan_to_the_byte) {
    const char *const drafts[] = {nullptr, DEMO_DIR "/dflash", DEMO_DIR "/dflash2"};
    for (int32_t i = 0; i < 12; i++) {
        assert_allocations_match_plan((engine_config){
            DEMO_DIR "/target", drafts[i % 3], .stage_count = 1 + i % 4, .quantize = i / 3,
            .kv_8bit = i / 6, .max_running = 4, .max_total_tokens = 1000 + 100 * i});
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_stage_allocates_its_plan_to_the_byte)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
