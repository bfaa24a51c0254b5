/* SIMULATED pipeline efficiency of Qwen3-32B on H100s: the real memory plan, layer partition and
 * scheduler, with a clock that a cost model advances. docs/multi-gpu.md quotes the table. */
#include <math.h>
#include <stdio.h>

#include "engine/memory_plan.h"
#include "tests/support/scheduler_fixture.h"
#include "tests/support/testing.h"

#define SHAPES GALLOP_SOURCE_DIR "/tests/engine/shapes"
constexpr int MAX_GPUS = 8;

/* The first two constants reproduce published H100 latencies of Qwen3-8B: 5.4 ms for one row, and
 * 50 ms for 2,048 rows. */
constexpr double READ_BYTES_PER_S = 2.8e12;
constexpr double MATMUL_FLOPS_PER_S = 630e12;
constexpr double ATTENTION_FLOPS_PER_S = 400e12;
constexpr double TRANSFER_LATENCY_S = 50e-6;
constexpr double TRANSFER_BYTES_PER_S = 25e9; /* PCIe; NVLink is faster */
constexpr double HOST_S = 100e-6;             /* to build a batch */

typedef struct {
    const char *name;
    int32_t stream_count; /* per GPU; 0 for one stream in total */
    int32_t prompt_token_count, output_token_count;
    bool has_draft;
    double min_efficiency; /* With one batch in flight, 8 GPUs would score 0.125. */
} workload;

typedef struct {
    model_source source;
    memory_plan memory;
    scheduler *scheduler;
    fake_model model;
    double now_s, free_at_s[MAX_GPUS], done_at_s[MAX_GPUS];
    step_result results[MAX_GPUS];
    int64_t started_count, completed_count; /* batches */
} cluster;

static double estimate_gemm_s(double weight_bytes, double row_count, double flops_per_byte) {
    if (row_count == 0) return 0;
    return weight_bytes * (1 / READ_BYTES_PER_S + row_count * flops_per_byte / MATMUL_FLOPS_PER_S);
}

static double estimate_attention_s(const model_config *c, const batch_header *p, batch_pass pass) {
    double seconds = 0;
    for (int32_t i = 0; i < p->passes[pass].sequence_count; i++) {
        const batch_sequence *seq = &batch_get_sequences(p, pass)[i];
        seconds += 4 * (seq->context_length + seq->row_count / 2.0) * c->head_dim *
                   (c->kv_head_count / READ_BYTES_PER_S +
                    (double)seq->row_count * c->head_count / ATTENTION_FLOPS_PER_S);
    }
    return seconds;
}

static double count_layer_weights(const model_config *c) {
    return c->hidden_size *
           (3.0 * c->intermediate_size + 2.0 * (c->head_count + c->kv_head_count) * c->head_dim);
}

static double estimate_verify_s(const cluster *c, int32_t stage, const batch_header *p) {
    const model_config *m = &c->source.config;
    const stage_memory *memory = &c->memory.info.stages[stage];
    double layer_s =
        estimate_gemm_s(2 * count_layer_weights(m), p->passes[PASS_TARGET].row_count, 1) +
        estimate_attention_s(m, p, PASS_TARGET);
    double head_s = estimate_gemm_s(2.0 * m->vocab_size * m->hidden_size, p->output_count, 1);
    return (memory->end_layer - memory->first_layer) * layer_s +
           (memory->end_layer == m->layer_count) * head_s;
}

/* The draft model is quantized, so its bytes and FLOPs are counted separately. */
static double estimate_draft_s(const cluster *c, const batch_header *p) {
    const model_config *m = &c->source.draft.layers;
    double weight_count =
        m->layer_count * count_layer_weights(m) + (double)m->vocab_size * m->hidden_size;
    double byte_count = (double)c->memory.info.stages[c->memory.info.stage_count - 1].draft_bytes;
    return estimate_gemm_s(byte_count, p->passes[PASS_DRAFT].row_count,
                           2 * weight_count / fmax(byte_count, 1)) +
           m->layer_count * estimate_attention_s(m, p, PASS_DRAFT);
}

/* Sends are synchronous: a stage starts no other batch until the next stage has received its
 * activations. */
static void submit_batch(cluster *c, const batch_header *p) {
    int32_t gpu_count = c->memory.info.stage_count,
            slot = (int32_t)(c->started_count++ % gpu_count);
    step_result *result = &c->results[slot];
    fake_model_run(&c->model, p, result);
    result->verify_s = 0;
    result->draft_s = estimate_draft_s(c, p);
    double transfer_bytes = 4.0 * p->passes[PASS_TARGET].row_count * c->source.config.hidden_size *
                            (1 + c->memory.info.has_draft);
    c->now_s += HOST_S;
    double time_s = fmax(c->now_s, c->free_at_s[0]);
    for (int32_t stage = 0; stage < gpu_count; stage++) {
        double stage_s = estimate_verify_s(c, stage, p);
        result->verify_s += stage_s;
        time_s += stage_s;
        time_s = stage + 1 == gpu_count
                     ? time_s + result->draft_s
                     : fmax(time_s, c->free_at_s[stage + 1]) + TRANSFER_LATENCY_S +
                           transfer_bytes / TRANSFER_BYTES_PER_S;
        c->free_at_s[stage] = time_s;
    }
    c->done_at_s[slot] = time_s;
}

/* Like the engine: submits a batch if one can be built, and otherwise waits for the oldest. */
static void run_step(cluster *c) {
    const batch_header *next = scheduler_build_batch(c->scheduler);
    if (next) {
        submit_batch(c, next);
        return;
    }
    assert_true(scheduler_get_in_flight_count(c->scheduler));
    int32_t slot = (int32_t)(c->completed_count++ % c->memory.info.stage_count);
    c->now_s = fmax(c->now_s, c->done_at_s[slot]);
    step_result *scheduler_buffer = scheduler_get_result_buffer(c->scheduler),
                simulated = c->results[slot];
    /* The buffers have equal sizes, so they can be swapped. */
    c->results[slot] = *scheduler_buffer;
    *scheduler_buffer = simulated;
    scheduler_complete_batch(c->scheduler, HOST_S);
    reply_collect_finished(c->scheduler);
}

/* One GPU is the baseline, so it gets enough memory for the whole model. */
static cluster *cluster_create(int32_t gpu_count, bool has_draft) {
    cluster *c = mem_alloc(1, sizeof *c);
    engine_config options = {SHAPES "/qwen3-32b.json",
                             has_draft ? SHAPES "/qwen3-32b-draft.json" : nullptr,
                             .speculate = has_draft ? SPECULATE_AUTO : SPECULATE_OFF,
                             .stage_count = gpu_count, .max_running = 256};
    size_t gpu_bytes = (size_t)(gpu_count == 1 ? 160 : 80) << 30;
    stage_device devices[MAX_GPUS];
    for (int32_t i = 0; i < gpu_count; i++) {
        devices[i] = (stage_device){{.total_bytes = gpu_bytes, .free_bytes = gpu_bytes}, i};
    }
    error_msg err;
    assert_ok(memory_plan_open_model(&c->source, &options, CHECKPOINT_SHAPES, &err), &err);
    assert_ok(memory_plan_compute(&c->source, &options, &backend_cuda, devices, &c->memory, &err),
              &err);
    assert_ok(c->memory.fits, &c->memory.error);
    scheduler_config config = c->memory.scheduler;
    config.vocab_size = FAKE_VOCAB_SIZE;
    config.mask_token = 0;
    c->scheduler = scheduler_create(&config);
    c->model = fake_model_create(&config);
    for (int32_t i = 0; i < gpu_count; i++) {
        c->results[i].outputs = mem_alloc((size_t)config.max_batch_tokens, sizeof(sample_output));
        c->results[i].proposals = mem_alloc((size_t)config.max_running, sizeof(proposal));
    }
    return c;
}

static void cluster_destroy(cluster *c) {
    scheduler_finish_all(c->scheduler, FINISH_CANCELLED, nullptr);
    reply_collect_finished(c->scheduler);
    scheduler_destroy(c->scheduler);
    fake_model_free(&c->model);
    model_source_close(&c->source);
    for (int32_t i = 0; i < MAX_GPUS; i++) {
        free(c->results[i].outputs);
        free(c->results[i].proposals);
    }
    free(c);
}

/* Lengths vary around the workload's, so that the streams desynchronize. */
static void submit_request(cluster *c, const workload *w, reply *out, uint64_t *random) {
    int32_t percent = w->stream_count ? 50 + random_below(random, 101) : 100;
    int_vec prompt = make_random_tokens(random, w->prompt_token_count * percent / 100);
    reply_free(out);
    *out = (reply){};
    generation_request request = reply_make_request(out, prompt.items, (int32_t)prompt.n,
                                                    w->output_token_count * percent / 100);
    scheduler_add_sequence(c->scheduler, sequence_create(&request, *random));
    vec_free(&prompt);
}

/* Output tokens per second after warm-up. Each stream submits a new request when its previous one
 * finishes. */
static double measure_throughput(const workload *w, int32_t gpu_count) {
    cluster *c = cluster_create(gpu_count, w->has_draft);
    int32_t stream_count = MAX(w->stream_count * gpu_count, 1);
    int32_t warmup_count = w->stream_count ? stream_count : 0,
            total_count = warmup_count + (w->stream_count ? 256 : 1);
    reply *replies = mem_alloc((size_t)stream_count, sizeof *replies);
    uint64_t random = 1;
    for (int32_t i = 0; i < stream_count; i++) submit_request(c, w, &replies[i], &random);
    double start_s = 0, warmup_token_count = 0;
    for (int32_t finished_count = 0; finished_count < total_count;) {
        run_step(c);
        for (int32_t i = 0; i < stream_count; i++) {
            if (!replies[i].is_finished) continue;
            assert_int_equal(replies[i].summary.reason, FINISH_LENGTH);
            submit_request(c, w, &replies[i], &random);
            if (++finished_count != warmup_count) continue;
            start_s = c->now_s;
            warmup_token_count = (double)scheduler_get_stats(c->scheduler).total_output_token_count;
        }
    }
    double token_count =
        (double)scheduler_get_stats(c->scheduler).total_output_token_count - warmup_token_count;
    double tokens_per_s = token_count / (c->now_s - start_s);
    cluster_destroy(c);
    for (int32_t i = 0; i < stream_count; i++) reply_free(&replies[i]);
    free(replies);
    return tokens_per_s;
}

TEST(pipeline_efficiency_meets_minimum) {
    static const workload WORKLOADS[] = {
        {"One prompt of 16,384 tokens", 0, 16384, 1, false, 0.55},
        {"16 streams per GPU", 16, 512, 256, false, 0.75},
        {"16 streams per GPU, with the draft", 16, 512, 256, true, 0.7},
        {"One stream, with the draft", 0, 64, 512, true, 0.9},
    };
    for (const workload *w = WORKLOADS; w < WORKLOADS + COUNT_OF(WORKLOADS); w++) {
        double single_gpu_throughput = measure_throughput(w, 1);
        bool is_serial =
            !w->stream_count && w->output_token_count > 1; /* It uses one GPU at a time. */
        printf("| %s |", w->name);
        for (int32_t gpu_count = 2; gpu_count <= MAX_GPUS; gpu_count *= 2) {
            double efficiency = measure_throughput(w, gpu_count) / single_gpu_throughput /
                                (is_serial ? 1 : gpu_count);
            printf(" %.0f%% |", 100 * efficiency);
            assert_true(efficiency >= w->min_efficiency);
        }
        printf("\n");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(pipeline_efficiency_meets_minimum)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
