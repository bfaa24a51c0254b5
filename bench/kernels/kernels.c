#include "bench/kernels/kernels.h"

#include <math.h>

#include "base/clock.h"
#include "bench/hardware.h"
#include "bench/kernels/probe.h"
#include "bench/progress.h"
#include "bench/statistics.h"
#include "engine/device.h"
#include "engine/memory_plan.h"
#include "kernels/batch/builder.h"

constexpr int PREFILL_ROW_COUNT = 512;
constexpr int LOOKAHEAD_TOKEN_COUNT = 128;
constexpr int KV_COPY_COUNT = 4;
constexpr int MIN_TRIAL_COUNT = 3;
constexpr int MAX_TRIAL_COUNT = 50;
constexpr double SHAPE_BUDGET_S = 0.5;

typedef struct {
    batch_sequence_kind kind;
    int32_t row_count;
} batch_shape;

static const batch_shape BATCH_SHAPES[] = {{SEQ_DECODE, 1},
                                           {SEQ_DECODE, 16},
                                           {SEQ_DECODE, BATCH_MAX_TREE_ROWS},
                                           {SEQ_PREFILL, PREFILL_ROW_COUNT}};

typedef struct {
    model_source source;
    memory_plan plan;
    compute_backend *backend;
    model *model;
    int32_t context_length;
    batch_builder builder;
    sample_output outputs[BATCH_MAX_TREE_ROWS];
    proposal proposed;
    hardware_peaks peaks;
} kernel_benchmark;

static bool load_model(kernel_benchmark *bench, engine_config options, error_msg *err) {
    const backend_platform *platform = device_select_platform(options.device, err);
    if (!platform) return false;
    stage_device stage = {};
    int32_t index = platform->is_accelerator ? options.first_gpu : 0;
    if (!platform->describe(index, &stage.device, err)) return false;
    options.max_running = 1;
    options.tree_nodes = BATCH_MAX_TREE_ROWS;
    options.max_batch_tokens = PREFILL_ROW_COUNT;
    options.max_seq_len = bench->context_length + PREFILL_ROW_COUNT;
    options.max_total_tokens = options.max_seq_len + 4 * LOOKAHEAD_TOKEN_COUNT;
    checkpoint_mode mode = options.random_weights ? CHECKPOINT_RANDOM : CHECKPOINT_WEIGHTS;
    if (!memory_plan_open_model(&bench->source, &options, mode, err)) return false;
    if (options.max_seq_len > bench->source.config.max_positions)
        return error_set(
            err, "--input-len %d and %d prefill rows exceed the model's context length of %d",
            bench->context_length, PREFILL_ROW_COUNT, bench->source.config.max_positions);
    if (!memory_plan_compute(&bench->source, &options, platform, &stage, &bench->plan, err))
        return false;
    if (!bench->plan.fits) return error_set(err, "%s", bench->plan.error.text);

    bench->peaks = hardware_measure_peaks(platform->is_accelerator, index, options.thread_count);
    backend_config config = {.limits = bench->plan.limits[0],
                             .device_index = index,
                             .thread_count = options.thread_count,
                             .no_graphs = options.no_cuda_graphs};
    if (!(bench->backend = platform->create(&config, err))) return false;
    probe_attach(bench->backend);
    bench->model = model_load(&bench->source, (layer_range){0, bench->source.config.layer_count},
                              bench->backend, err);
    return bench->model;
}

static void destroy_benchmark(kernel_benchmark *bench) {
    model_destroy(bench->model);
    if (bench->backend) {
        probe_detach();
        bench->backend->destroy(bench->backend);
    }
    model_source_close(&bench->source);
    batch_builder_free(&bench->builder);
    free(bench);
}

/* Builds a batch of one greedy sequence: a prefill chunk, or a binary draft tree and the next draft
 * block. */
static const batch_header *build_batch(kernel_benchmark *bench, batch_shape shape,
                                       int32_t context_length) {
    const backend_limits *limits = &bench->plan.limits[0];
    int32_t tokens[PREFILL_ROW_COUNT], parents[PREFILL_ROW_COUNT];
    for (int32_t i = 0; i < shape.row_count; i++) {
        tokens[i] = (context_length + i) * 37 % bench->source.config.vocab_size;
        parents[i] = i ? (i - 1) / 2 : -1;
    }
    int_vec pages = {};
    for (int32_t i = 0;
         i < CEIL_DIV(context_length + shape.row_count + LOOKAHEAD_TOKEN_COUNT, limits->page_size);
         i++)
        vec_push(&pages, i);

    bool is_tree = shape.kind == SEQ_DECODE;
    batch_builder *b = &bench->builder;
    batch_builder_begin(b, limits->page_size);
    for (int32_t i = 0; is_tree && shape.row_count > 1 && i < KV_COPY_COUNT; i++)
        batch_builder_add_kv_copy(b, (kv_copy){.source_slot = 2 * i + 1, .destination_slot = i});
    batch_builder_add_sequence(
        b, &(batch_sequence_input){
               .kind = shape.kind,
               .context_length = context_length,
               .row_count = shape.row_count,
               .tokens = tokens,
               .parents = is_tree ? parents : nullptr,
               .pages = pages.items,
               .page_count = (int32_t)pages.n,
               .sampler = {.top_p = 1, .repetition_penalty = 1, .top_logprob_count = -1},
               .state = {.source_slot = context_length ? 0 : -1, .save_slot = -1}});
    for (int32_t row = is_tree ? 0 : shape.row_count - 1; row < shape.row_count; row++)
        batch_builder_add_output(b, row, -1, nullptr, 0);
    if (bench->source.draft_files && is_tree && shape.row_count > 1)
        batch_builder_add_draft(b, (batch_draft){.node_count = shape.row_count - 1},
                                bench->source.draft.block_size,
                                bench->source.draft.placeholder_token);
    vec_free(&pages);
    return batch_builder_end(b);
}

static bool run_step(kernel_benchmark *bench, const batch_header *batch, probe_op op,
                     error_msg *err) {
    probe_select(op);
    return model_step(bench->model, batch, &(step_result){bench->outputs, &bench->proposed}, err);
}

static bool prefill_context(kernel_benchmark *bench, error_msg *err) {
    for (int32_t position = 0; position < bench->context_length && !interrupt_is_requested();
         position += PREFILL_ROW_COUNT) {
        batch_shape chunk = {SEQ_PREFILL, MIN(PREFILL_ROW_COUNT, bench->context_length - position)};
        if (!run_step(bench, build_batch(bench, chunk, position), OP_ALL, err)) return false;
    }
    return true;
}

/* seconds[op] = the median time of a step that runs only `op`, minus that of an empty step.
 * Operations are interleaved, so that each one's weights are evicted from the caches between its
 * runs, as in decoding. */
static bool time_shape(kernel_benchmark *bench, batch_shape shape, op_work *work, double *seconds,
                       error_msg *err) {
    const batch_header *batch = build_batch(bench, shape, bench->context_length);
    probe_start_counting(work);
    bool ok = run_step(bench, batch, OP_ALL, err);
    real_vec samples[OP_SELECTION_COUNT] = {};
    double end_s = clock_get_seconds() + SHAPE_BUDGET_S;
    for (int i = -bench->backend->platform->warmup_step_count;
         ok && i < MAX_TRIAL_COUNT && (i < MIN_TRIAL_COUNT || clock_get_seconds() < end_s); i++)
        for (probe_op op = 0; ok && op < OP_SELECTION_COUNT; op++) {
            if (!work[op].call_count || interrupt_is_requested()) continue;
            double start_s = clock_get_seconds();
            ok = run_step(bench, batch, op, err);
            if (i >= 0) vec_push(&samples[op], clock_get_seconds() - start_s);
        }
    double empty_s = statistics_quantile(&samples[OP_NONE], 0.5);
    for (probe_op op = 0; op < OP_SELECTION_COUNT; op++) {
        seconds[op] = statistics_quantile(&samples[op], 0.5) - (op < OP_NONE ? empty_s : 0);
        if (seconds[op] < 0) seconds[op] = 0;
        vec_free(&samples[op]);
    }
    return ok;
}

static cJSON *create_timing_json(const kernel_benchmark *bench, batch_shape shape, probe_op op,
                                 op_work work, double seconds) {
    double memory_s = work.byte_count / bench->peaks.read_bytes_per_s;
    double compute_s = work.flop_count / bench->peaks.flops_per_s;
    cJSON *entry = cJSON_CreateObject();
    cJSON_AddStringToObject(entry, "op", probe_get_op_name(op));
    cJSON_AddStringToObject(entry, "rows_kind", shape.kind == SEQ_DECODE ? "generated" : "prompt");
    cJSON_AddNumberToObject(entry, "rows", shape.row_count);
    cJSON_AddNumberToObject(entry, "calls", work.call_count);
    cJSON_AddNumberToObject(entry, "bytes", work.byte_count);
    cJSON_AddNumberToObject(entry, "flops", work.flop_count);
    json_add_measurement(entry, "ms", 1e3 * seconds);
    if (work.byte_count > 0 && isfinite(memory_s)) {
        json_add_measurement(entry, "roofline_ms", 1e3 * fmax(memory_s, compute_s));
        cJSON_AddStringToObject(entry, "bound_by", compute_s > memory_s ? "compute" : "memory");
    }
    return entry;
}

static bool add_shape_timings(kernel_benchmark *bench, batch_shape shape, cJSON *kernels,
                              error_msg *err) {
    op_work work[OP_SELECTION_COUNT];
    double seconds[OP_SELECTION_COUNT];
    if (!time_shape(bench, shape, work, seconds, err)) return false;
    for (probe_op op = 0; op < OP_SELECTION_COUNT && !interrupt_is_requested(); op++) {
        if (!work[op].call_count) continue;
        cJSON_AddItemToArray(kernels, create_timing_json(bench, shape, op, work[op], seconds[op]));
    }
    return true;
}

bool kernels_run_benchmark(const engine_config *options, int32_t context_length, cJSON *report,
                           error_msg *err) {
    kernel_benchmark *bench = mem_alloc(1, sizeof *bench);
    bench->context_length = context_length;
    progress bar = progress_begin(COUNT_OF(BATCH_SHAPES));
    progress_set_label(&bar, "loading");
    bool ok = load_model(bench, *options, err) && prefill_context(bench, err);
    cJSON_AddItemToObject(report, "machine", hardware_describe(&bench->peaks));
    cJSON *kernels = cJSON_AddArrayToObject(report, "kernels");
    for (size_t i = 0; ok && i < COUNT_OF(BATCH_SHAPES) && !interrupt_is_requested(); i++) {
        progress_set_label(&bar, "%d rows", BATCH_SHAPES[i].row_count);
        ok = add_shape_timings(bench, BATCH_SHAPES[i], kernels, err);
        progress_advance(&bar, 1);
    }
    progress_end();
    cJSON_AddItemToArray(
        cJSON_AddArrayToObject(report, "notes"),
        cJSON_CreateString("The roofline is the slower of reading the weights and KV at the "
                           "measured bandwidth, and multiplying at the measured floating-point "
                           "peak. Caches and integer arithmetic can exceed it."));
    destroy_benchmark(bench);
    return ok;
}
