/* scheduler_fixture.h: the real scheduler, driving a fake model. */
#pragma once
#include "tests/support/fake_model.h"
#include "tests/support/reply.h"

typedef struct {
    scheduler *scheduler;
    fake_model model;
    const batch_header *in_flight[4];
    uint64_t last_id;
} scheduler_fixture;

scheduler_config scheduler_fixture_make_config(speculate_mode mode, int32_t page_count);
scheduler_fixture scheduler_fixture_create(scheduler_config config);
/* Asserts that every page was released. */
void scheduler_fixture_free(scheduler_fixture *fixture);

uint64_t scheduler_fixture_submit(scheduler_fixture *fixture, generation_request request);
/* Builds or completes one batch. False once no work remains; fails the test on a deadlock. */
bool scheduler_fixture_advance(scheduler_fixture *fixture);
void scheduler_fixture_run(scheduler_fixture *fixture);

int_vec make_random_tokens(uint64_t *random, int32_t count);
