#include "tests/support/scheduler_fixture.h"

#include "tests/support/testing.h"

scheduler_config scheduler_fixture_make_config(speculate_mode mode, int32_t page_count) {
    return (scheduler_config){.page_count = page_count,
                              .page_size = 16,
                              .max_running = 32,
                              .max_batch_tokens = 2048,
                              .max_in_flight = 1,
                              .vocab_size = FAKE_VOCAB_SIZE,
                              .prefix_cache = true,
                              .speculation = {.mode = mode,
                                              .block_size = mode == SPECULATE_OFF ? 0 : 16,
                                              .tree_rows = mode == SPECULATE_TREE ? 16 : 64,
                                              .verify_s = 0.01,
                                              .draft_s = 0.002,
                                              .row_cost_fraction = 0.04,
                                              .kv_token_cost_fraction = 1e-5}};
}

scheduler_fixture scheduler_fixture_create(scheduler_config config) {
    return (scheduler_fixture){.scheduler = scheduler_create(&config),
                               .model = fake_model_create(&config)};
}

void scheduler_fixture_free(scheduler_fixture *fixture) {
    assert_int_equal(scheduler_get_stats(fixture->scheduler).used_token_count, 0);
    scheduler_destroy(fixture->scheduler);
    fake_model_free(&fixture->model);
}

uint64_t scheduler_fixture_submit(scheduler_fixture *fixture, generation_request request) {
    scheduler_add_sequence(fixture->scheduler, sequence_create(&request, ++fixture->last_id));
    return fixture->last_id;
}

bool scheduler_fixture_advance(scheduler_fixture *fixture) {
    int32_t in_flight_count = scheduler_get_in_flight_count(fixture->scheduler);
    const batch_header *next = scheduler_build_batch(fixture->scheduler);
    if (next) {
        fixture->in_flight[in_flight_count] = next;
    } else if (in_flight_count) {
        fake_model_run(&fixture->model, fixture->in_flight[0],
                       scheduler_get_result_buffer(fixture->scheduler));
        memmove(fixture->in_flight, fixture->in_flight + 1,
                sizeof fixture->in_flight - sizeof *fixture->in_flight);
        scheduler_complete_batch(fixture->scheduler, 0);
    }
    reply_collect_finished(fixture->scheduler);
    engine_stats stats = scheduler_get_stats(fixture->scheduler);
    assert_true(next || in_flight_count || stats.running_count + stats.waiting_count == 0);
    return next || in_flight_count;
}

void scheduler_fixture_run(scheduler_fixture *fixture) {
    while (scheduler_fixture_advance(fixture)) continue;
}

int_vec make_random_tokens(uint64_t *random, int32_t count) {
    int_vec tokens = {};
    for (int32_t i = 0; i < count; i++) vec_push(&tokens, random_below(random, FAKE_VOCAB_SIZE));
    return tokens;
}
