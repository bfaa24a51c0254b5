/* The costs of a step that can be counted without a GPU: bytes read, kernels launched, and the
 * occupancy that shared memory allows. */
#include "tests/support/testing.h"

#include "kernels/batch/builder.h"
#include "tests/cuda_sim/sim.h"
#include "tests/support/engine_fixture.h"

enum { MATRIX_COUNT = 7, KV_HEAD_COUNT = 8, HEAD_DIM = 128, PAGE_SIZE = 16, PAGE_COUNT = 68 };
enum { HIDDEN, QUERY, ATTENTION_OUTPUT };

typedef struct {
    weight_type type;
    int32_t hidden_size, intermediate_size, head_count;
} layer_shape;

static const layer_shape QWEN3_8B = {WEIGHT_BF16, 4096, 12288, 32};

typedef struct {
    compute_backend *backend;
    rms_norm attention_norm, mlp_norm;
    qkv_op qkv;
    attention_op attention;
    const backend_matrix *o;
    mlp_weights mlp;
    const void *weights[MATRIX_COUNT], *kv;
} layer;

static layer layer_create(layer_shape s) {
    error_msg err;
    int32_t hidden = s.hidden_size, q = s.head_count * HEAD_DIM, kv = KV_HEAD_COUNT * HEAD_DIM;
    backend_limits limits = {hidden,
                             s.intermediate_size,
                             .q_size = q,
                             .kv_size = kv,
                             .buffers = {[HIDDEN] = {hidden},
                                         [QUERY] = {q, BUFFER_TYPE_HEADS},
                                         [ATTENTION_OUTPUT] = {q, BUFFER_TYPE_HEADS}},
                             .max_rows = 64,
                             .max_sequences = 1,
                             .max_kv_length = PAGE_COUNT * PAGE_SIZE,
                             .max_batch_bytes = 8192,
                             .page_count = PAGE_COUNT,
                             .page_size = PAGE_SIZE};
    layer l = {backend_cuda.create(&(backend_config){limits, .thread_count = 2}, &err)};
    assert_ok(l.backend, &err);
    float *zeros = mem_alloc((size_t)s.intermediate_size + hidden + q, sizeof *zeros);
    const backend_matrix **matrices[] = {&l.qkv.q,    &l.qkv.k,  &l.qkv.v,   &l.o,
                                         &l.mlp.gate, &l.mlp.up, &l.mlp.down};
    int32_t row_count[] = {q, kv, kv, hidden, s.intermediate_size, s.intermediate_size, hidden};
    int32_t column_count[] = {hidden, hidden, hidden, q, hidden, hidden, s.intermediate_size};
    for (int32_t i = 0; i < MATRIX_COUNT; i++) {
        weight_view w = {s.type, row_count[i], column_count[i], .data = (const uint8_t *)zeros};
        assert_ok(*matrices[i] = l.backend->create_matrix(l.backend, &w, &err), &err);
        l.weights[i] = sim_watch_last_allocation();
    }
    l.attention_norm.weight = l.backend->create_vector(l.backend, zeros, hidden, &err);
    l.mlp_norm.weight = l.backend->create_vector(l.backend, zeros, hidden, &err);
    l.qkv.rope_frequencies = l.backend->create_vector(l.backend, zeros, HEAD_DIM / 2, &err);
    l.qkv.kv = (backend_kv_layer){.head_count = KV_HEAD_COUNT, .head_dim = HEAD_DIM};
    assert_ok(l.qkv.kv.cache =
                  l.backend->create_kv_cache(l.backend, 1, KV_HEAD_COUNT, HEAD_DIM, &err),
              &err);
    l.attention = (attention_op){l.qkv.kv, s.head_count, .scale = 1, .is_causal = true};
    l.kv = sim_watch_last_allocation();
    free(zeros);
    return l;
}

static void run_layer(compute_backend *backend, const batch_header *p, void *context) {
    (void)p;
    const layer *l = context;
    backend->qkv_rope(backend, PASS_TARGET, (backend_input){HIDDEN, l->attention_norm}, &l->qkv,
                      QUERY);
    backend->attention(backend, PASS_TARGET, QUERY, &l->attention, ATTENTION_OUTPUT);
    backend->linear(backend, PASS_TARGET, (backend_input){ATTENTION_OUTPUT}, l->o,
                    (backend_output){HIDDEN, OUTPUT_ADD, &l->mlp_norm});
    backend->gated_mlp(backend, PASS_TARGET, (backend_input){HIDDEN, l->mlp_norm}, &l->mlp,
                       (backend_output){HIDDEN, OUTPUT_ADD, &l->attention_norm});
}

/* Runs a tree of four branches through the layer, and checks the bytes read. */
static sim_counts check_tree(layer_shape shape, int32_t context_length, int32_t row_count) {
    layer l = layer_create(shape);
    int32_t tokens[BATCH_MAX_TREE_ROWS] = {}, parents[BATCH_MAX_TREE_ROWS], pages[PAGE_COUNT];
    for (int32_t i = 0; i < row_count; i++) parents[i] = i ? MAX(i - 4, 0) : -1;
    for (int32_t i = 0; i < PAGE_COUNT; i++) pages[i] = PAGE_COUNT - 1 - i;
    batch_builder builder = {};
    batch_builder_begin(&builder, PAGE_SIZE);
    batch_builder_add_sequence(&builder,
                               &(batch_sequence_input){SEQ_DECODE, context_length, row_count,
                                                       tokens, parents, pages, PAGE_COUNT});
    error_msg err;
    sim_read_and_reset_counts();
    assert_ok(backend_run_step(l.backend, batch_builder_end(&builder), run_layer, &l,
                               &(step_result){}, &err),
              &err);
    sim_counts counts = sim_read_and_reset_counts();
    assert_int_equal(counts.kernel_count, 1 + 6); /* Only the first RMSNorm is unfused. */
    assert_int_equal(counts.bank_conflict_count, 0);

    size_t weight_bytes = 0;
    for (int32_t i = 0; i < MATRIX_COUNT; i++) {
        sim_traffic traffic = sim_read_and_reset_traffic(l.weights[i]);
        assert_int_equal(traffic.unique_read_bytes, traffic.byte_count);
        assert_int_equal(traffic.repeated_read_bytes, 0);
        weight_bytes += traffic.byte_count;
    }
    /* Each tile of 64 queries per KV head reads the committed keys once, and each row reads its own
     * suffix. */
    size_t key_bytes = backend_cuda.get_kv_token_bytes(KV_HEAD_COUNT, HEAD_DIM);
    size_t reader_count = CEIL_DIV(row_count * shape.head_count / KV_HEAD_COUNT, 64);
    sim_traffic kv = sim_read_and_reset_traffic(l.kv);
    assert_int_equal(kv.unique_read_bytes, (context_length + row_count) * key_bytes);
    size_t suffix_key_count = row_count > 1 ? 32 * row_count : 0;
    assert_in_range(kv.repeated_read_bytes, 0,
                    ((reader_count - 1) * context_length + suffix_key_count) * key_bytes);
    print_message("%s, %d rows: %zu bytes of weights read once; %zu of KV, and %zu reread; "
                  "blocks per SM >= %d\n",
                  weight_get_type_name(shape.type), row_count, weight_bytes, kv.unique_read_bytes,
                  kv.repeated_read_bytes, (int)counts.min_blocks_per_sm);
    batch_builder_free(&builder);
    l.backend->destroy(l.backend);
    return counts;
}

TEST(a_layer_of_qwen3_8b_reads_each_weight_once_for_a_full_tree) {
    sim_counts counts = check_tree(QWEN3_8B, 1024, 64);
    assert_int_equal(counts.pdl_launch_count, counts.kernel_count - 1);
}

TEST(every_gpu_has_the_expected_occupancy) {
    static const char *const architectures[] = {"80", "86", "89", "90", "120"};
    static const int32_t block_count[] = {2, 1, 1, 2, 1};
    for (size_t i = 0; i < COUNT_OF(architectures); i++) {
        setenv("GALLOP_SIM_ARCH", architectures[i], 1);
        for (int32_t row_count = 1; row_count <= 64; row_count *= 8) {
            layer_shape shape = {row_count == 8 ? WEIGHT_Q4_K : WEIGHT_BF16, 256, 12288, 8};
            sim_counts counts = check_tree(shape, 300, row_count);
            assert_true(counts.min_blocks_per_sm >= block_count[i]);
            assert_int_equal(counts.pdl_launch_count > 0, i >= 3);
        }
    }
    unsetenv("GALLOP_SIM_ARCH");
}

TEST(pdl_can_be_disabled) {
    setenv("GALLOP_CUDA_OVERLAP", "0", 1);
    assert_int_equal(check_tree((layer_shape){WEIGHT_BF16, 64, 64, 8}, 0, 1).pdl_launch_count, 0);
    unsetenv("GALLOP_CUDA_OVERLAP");
}

/* The demo target has four layers, two of which supply auxiliary hidden states; the draft has two
 * layers. */
TEST(a_speculative_step_is_one_graph_launch) {
    static const int32_t prompt[] = {5, 6, 7};
    engine_fixture *r =
        engine_fixture_create("dflash", (engine_config){.speculate = SPECULATE_CHAIN});
    reply answer = {};
    engine_fixture_submit(r, reply_make_request(&answer, prompt, COUNT_OF(prompt), 100));
    for (int32_t i = 0; i < 3; i++) assert_true(engine_fixture_step(r));
    sim_read_and_reset_counts();
    assert_true(engine_fixture_step(r));
    sim_counts counts = sim_read_and_reset_counts();
    assert_int_equal(counts.graph_launch_count, 1);
    assert_int_equal(counts.host_launch_count, 0);
    assert_int_equal(counts.copy_count, 3); /* the batch, the sampled tokens and the proposal */
    assert_int_equal(counts.wait_count, 1);
    int32_t verify = 1 + 4 * 6 + 2 * 2 + 2, draft_context = 1 + 1 + 2, draft = 1 + 2 * 6 + 3;
    assert_int_equal(counts.kernel_count, verify + draft_context + draft);
    engine_fixture_run(r);
    reply_free(&answer);
    engine_fixture_destroy(r);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_layer_of_qwen3_8b_reads_each_weight_once_for_a_full_tree),
        cmocka_unit_test(every_gpu_has_the_expected_occupancy),
        cmocka_unit_test(pdl_can_be_disabled),
        cmocka_unit_test(a_speculative_step_is_one_graph_launch),
    };
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
