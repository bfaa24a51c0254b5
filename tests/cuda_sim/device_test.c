/* CUDA-specific tests: code paths that the conformance suite's sizes do not reach, and missing
 * drivers, devices or libraries. */
#include "tests/support/testing.h"

#include "kernels/check/runner.h"
#include "kernels/cuda/device.h"
#include "kernels/quantization/half.h"

static const check_shape small_shape = {
    WEIGHT_BF16,     .hidden_size = 64,  .intermediate_size = 96, .vocab_size = 77,
    .head_count = 2, .kv_head_count = 1, .head_dim = 64,          .page_size = 16,
    .window = 7,     .has_biases = true, .has_head_norms = true};
static const check_batch long_prompt = {{{SEQ_DECODE, 40, 5}, {SEQ_PREFILL, 9, 70}},
                                        .block_size = 3};
static const backend_limits tiny_limits = {64,
                                           64,
                                           .q_size = 64,
                                           .kv_size = 64,
                                           .max_rows = 1,
                                           .max_sequences = 1,
                                           .max_kv_length = 16,
                                           .page_count = 1 << 20,
                                           .page_size = 16};

static void assert_case_matches(const check_case *c, backend_config config) {
    error_msg err;
    config.thread_count = 3;
    assert_ok(check_case_run(&backend_cuda, &config, c, &(check_summary){}, &err), &err);
}

/* On the GPU with the least shared memory. */
TEST(head_dim_256_matches_the_reference) {
    check_case c = {small_shape, {long_prompt}};
    setenv("GALLOP_SIM_ARCH", "86", 1);
    c.shape.head_dim = 256;
    assert_case_matches(&c, (backend_config){});
    c.shape.kv_8bit = true;
    assert_case_matches(&c, (backend_config){});
}

TEST(the_largest_pipeline_stages_fit_every_gpu) {
    static const char *const architectures[] = {"80", "86", "90"};
    check_case c = {small_shape, {{{{SEQ_DECODE, 0, 41}}, .block_size = 25}}};
    c.shape.type = WEIGHT_Q8_0;
    c.shape.intermediate_size = 800;
    for (size_t i = 0; i < COUNT_OF(architectures); i++) {
        setenv("GALLOP_SIM_ARCH", architectures[i], 1);
        assert_case_matches(&c, (backend_config){});
    }
}

TEST(split_k_with_more_rows_than_the_workspace_holds_matches_the_reference) {
    check_case c = {small_shape, {{{{SEQ_PREFILL, 0, 200}}, .block_size = 2}}};
    c.shape.hidden_size = 32;
    c.shape.intermediate_size = 32;
    c.shape.head_count = 32;
    c.shape.kv_head_count = 1;
    assert_case_matches(&c, (backend_config){});
}

/* More tiles than the sampling kernel has threads, in a matrix larger than a staging buffer. */
TEST(a_large_vocabulary_matches_the_reference) {
    check_case c = {
        small_shape, {{{{SEQ_DECODE, 0, 3}}, .block_size = 2}}, .sampling_case_count = 3};
    c.shape.hidden_size = 256;
    c.shape.vocab_size = 66001;
    assert_case_matches(&c, (backend_config){});
}

TEST(float16_becomes_bf16_only_if_no_value_changes) {
    error_msg err;
    compute_backend *backend = backend_cuda.create(&(backend_config){tiny_limits}, &err);
    assert_ok(backend, &err);
    uint16_t values[40][16] = {{f16_from_float(1.5f), f16_from_float(0x1p-20f)}};
    weight_view w = {WEIGHT_F16, 40, 16, sizeof values[0], (const uint8_t *)values};
    assert_int_equal(as_cuda_matrix(backend->create_matrix(backend, &w, &err))->format, CUDA_BF16);
    values[39][15] = f16_from_float(1 + 0x1p-10f);
    assert_int_equal(as_cuda_matrix(backend->create_matrix(backend, &w, &err))->format, CUDA_F16);
    backend->destroy(backend);
}

TEST(a_second_device_works) {
    error_msg err;
    backend_device devices[2];
    setenv("GALLOP_SIM_DEVICES", "2", 1);
    for (int32_t i = 0; i < 2; i++) assert_ok(backend_cuda.describe(i, &devices[i], &err), &err);
    assert_string_not_equal(devices[0].id, devices[1].id);
    assert_case_matches(&(check_case){small_shape, {long_prompt}},
                        (backend_config){.device_index = 1});
}

TEST(a_slow_device_can_be_measured) {
    error_msg err;
    double bytes_per_s = 0, flops_per_s = 0;
    assert_ok(backend_cuda.measure(0, 1, &bytes_per_s, &flops_per_s, &err), &err);
    assert_true(bytes_per_s > 0 && flops_per_s > 0);
    setenv("GALLOP_SIM_NO_CUBLAS", "1", 1);
    assert_false(backend_cuda.measure(0, 1, &bytes_per_s, &flops_per_s, &err));
}

TEST(an_integrated_gpu_counts_the_page_cache_as_free) {
    error_msg err;
    backend_device device, host;
    setenv("GALLOP_SIM_INTEGRATED", "1", 1);
    setenv("GALLOP_SIM_MEMORY_MIB", "64", 1);
    assert_ok(backend_cuda.describe(0, &device, &err), &err);
    assert_int_equal(device.free_bytes, 64 << 20);
    setenv("GALLOP_SIM_MEMORY_MIB", "1000000000", 1);
    assert_ok(backend_cuda.describe(0, &device, &err), &err);
    assert_ok(backend_cpu.describe(0, &host, &err), &err);
    assert_int_equal(device.total_bytes, host.total_bytes);
    assert_true(device.free_bytes > 64 << 20 && device.free_bytes < host.total_bytes);
}

TEST(a_missing_gpu_is_no_error_but_an_old_driver_is) {
    error_msg err;
    setenv("GALLOP_SIM_DEVICES", "0", 1);
    assert_int_equal(backend_cuda.get_device_count(&err), 0);
    setenv("GALLOP_SIM_DRIVER", "0", 1);
    assert_int_equal(backend_cuda.get_device_count(&err), 0);
    setenv("GALLOP_SIM_DRIVER", "11040", 1);
    assert_int_equal(backend_cuda.get_device_count(&err), -1);
    assert_contains(err.text, "the driver is for CUDA 11.4");
}

TEST(an_unsupported_compute_capability_is_rejected) {
    error_msg err;
    setenv("GALLOP_SIM_ARCH", "75", 1);
    assert_null(backend_cuda.create(&(backend_config){tiny_limits}, &err));
    assert_contains(err.text, "compute capability 7.5");
}

TEST(out_of_memory_reports_the_requested_size) {
    error_msg err;
    compute_backend *backend = backend_cuda.create(&(backend_config){tiny_limits}, &err);
    assert_ok(backend, &err);
    assert_null(backend->create_kv_cache(backend, 1, 1, 64, &err));
    assert_contains(err.text, "cannot allocate 4096 MiB");
    backend->destroy(backend);
    setenv("GALLOP_SIM_MEMORY_MIB", "0", 1);
    assert_null(backend_cuda.create(&(backend_config){tiny_limits}, &err));
    assert_contains(err.text, "out of memory");
}

static int reset_simulator_environment(void **state) {
    static const char *const names[] = {"GALLOP_SIM_ARCH",      "GALLOP_SIM_DEVICES",
                                        "GALLOP_SIM_DRIVER",    "GALLOP_SIM_MEMORY_MIB",
                                        "GALLOP_SIM_NO_CUBLAS", "GALLOP_SIM_INTEGRATED"};
    (void)state;
    for (size_t i = 0; i < COUNT_OF(names); i++) unsetenv(names[i]);
    return 0;
}

#define ISOLATED_TEST(name) cmocka_unit_test_teardown(name, reset_simulator_environment)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        ISOLATED_TEST(an_integrated_gpu_counts_the_page_cache_as_free),
        ISOLATED_TEST(head_dim_256_matches_the_reference),
        ISOLATED_TEST(the_largest_pipeline_stages_fit_every_gpu),
        ISOLATED_TEST(split_k_with_more_rows_than_the_workspace_holds_matches_the_reference),
        ISOLATED_TEST(a_large_vocabulary_matches_the_reference),
        ISOLATED_TEST(float16_becomes_bf16_only_if_no_value_changes),
        ISOLATED_TEST(a_second_device_works),
        ISOLATED_TEST(a_slow_device_can_be_measured),
        ISOLATED_TEST(a_missing_gpu_is_no_error_but_an_old_driver_is),
        ISOLATED_TEST(an_unsupported_compute_capability_is_rejected),
        ISOLATED_TEST(out_of_memory_reports_the_requested_size),
    };
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
