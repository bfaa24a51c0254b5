/* Injects a failure into each CUDA and cuBLAS call, at early and late occurrences. Each failure
 * must be returned as an error that names it, and must leave a backend that can be destroyed. */
#include "tests/support/testing.h"

#include "kernels/batch/builder.h"
#include "kernels/check/runner.h"
#include "tests/cuda_sim/sim.h"

typedef bool test_operation(error_msg *err);

/* Fails the 1st, 2nd, 5th, 14th... occurrence of `call`, until `run` makes fewer calls than
 * that. */
static void inject_failures(const char *call, test_operation *run) {
    for (int32_t n = 1;; n = 3 * n - 1) {
        char *setting = mem_format("%s:%d", call, n);
        error_msg err;
        setenv("GALLOP_SIM_FAIL", setting, 1);
        sim_read_and_reset_counts();
        bool ok = run(&err), has_failed = sim_read_and_reset_counts().failure_count > 0;
        unsetenv("GALLOP_SIM_FAIL");
        if (ok && has_failed) fail_msg("%s was not reported", setting);
        if (!has_failed && n == 1) fail_msg("%s is never called", call);
        free(setting);
        if (!has_failed) {
            assert_ok(ok, &err);
            return;
        }
        assert_contains(err.text, "simulated");
    }
}

static bool load_and_step(error_msg *err) {
    static const check_case c = {{WEIGHT_BF16, .hidden_size = 32, .intermediate_size = 32,
                                  .vocab_size = 40, .head_count = 1, .kv_head_count = 1,
                                  .head_dim = 64, .page_size = 16},
                                 {{{{SEQ_DECODE, 3, 2}, {SEQ_PREFILL, 0, 2}}, .block_size = 2}}};
    return check_case_run(&backend_cuda, &(backend_config){.thread_count = 1}, &c,
                          &(check_summary){}, err);
}

static void forward_nothing(compute_backend *, const batch_header *, void *) {}

/* A shape is captured the second time it occurs. */
static bool replay_graph(error_msg *err) {
    static const backend_limits limits = {64,
                                          64,
                                          .q_size = 64,
                                          .kv_size = 64,
                                          .max_rows = 1,
                                          .max_sequences = 1,
                                          .max_kv_length = 16,
                                          .max_batch_bytes = 4096,
                                          .page_count = 1,
                                          .page_size = 16};
    compute_backend *backend = backend_cuda.create(&(backend_config){limits}, err);
    assert_ok(backend, err);
    batch_builder builder = {};
    batch_builder_begin(&builder, limits.page_size);
    const batch_header *p = batch_builder_end(&builder);
    bool ok = true;
    for (int32_t i = 0; ok && i < 3; i++)
        ok = backend_run_step(backend, p, forward_nothing, nullptr, &(step_result){}, err);
    batch_builder_free(&builder);
    backend->destroy(backend);
    return ok;
}

TEST(loading_and_stepping_report_every_failure) {
    static const char *const calls[] = {"cudaDeviceGetAttribute",
                                        "cudaFuncGetAttributes",
                                        "cudaFuncSetAttribute",
                                        "cudaMallocAsync",
                                        "cudaMallocHost",
                                        "cudaMemsetAsync",
                                        "cudaMemcpyAsync",
                                        "cudaStreamCreateWithFlags",
                                        "cudaEventCreateWithFlags",
                                        "cudaEventRecordWithFlags",
                                        "cudaEventSynchronize",
                                        "cudaEventElapsedTime",
                                        "launch"};
    for (size_t i = 0; i < COUNT_OF(calls); i++) inject_failures(calls[i], load_and_step);
}

static bool measure_device(error_msg *err) {
    double bytes_per_s, flops_per_s;
    return backend_cuda.measure(0, 1, &bytes_per_s, &flops_per_s, err);
}

TEST(measuring_reports_a_cublas_failure) {
    error_msg err;
    static const char *const failures[] = {"cublasCreate:1", "cublasGemmEx:1"};
    for (size_t i = 0; i < COUNT_OF(failures); i++) {
        setenv("GALLOP_SIM_FAIL", failures[i], 1);
        sim_read_and_reset_counts();
        assert_false(measure_device(&err));
        assert_contains(err.text, "simulated");
    }
    unsetenv("GALLOP_SIM_FAIL");
}

TEST(graphs_report_every_failure) {
    inject_failures("cudaStreamBeginCapture", replay_graph);
    inject_failures("cudaGraphInstantiateWithFlags", replay_graph);
    inject_failures("cudaGraphLaunch", replay_graph);
}

/* A kernel fault is reported by cudaStreamSynchronize. */
TEST(a_failed_wait_is_reported) {
    error_msg err;
    setenv("GALLOP_SIM_FAIL", "cudaStreamSynchronize:2", 1);
    assert_false(replay_graph(&err));
    assert_contains(err.text, "cudaStreamSynchronize: simulated");
    unsetenv("GALLOP_SIM_FAIL");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(loading_and_stepping_report_every_failure),
        cmocka_unit_test(measuring_reports_a_cublas_failure),
        cmocka_unit_test(graphs_report_every_failure),
        cmocka_unit_test(a_failed_wait_is_reported),
    };
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
