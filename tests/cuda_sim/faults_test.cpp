/* Checks that the simulator detects deliberately faulty kernels. */
#include <sys/wait.h>
#include <unistd.h>

#include "kernels/cuda/common.cuh"

extern "C" {
#include "kernels/cuda/device.h"
#include "tests/support/testing.h"
}

constexpr int N = 64;

struct buffers {
    uint32_t *in, *out;
    bool is_faulty;
};

/* Runs a kernel that should reverse N words, twice so that the second launch uses PDL. Returns
 * whether the output is correct. */
static bool run_reverse_kernel(void (*kernel)(buffers), bool is_faulty) {
    cuda_stream stream;
    uint32_t words[N];
    buffers b = {nullptr, nullptr, is_faulty};
    for (int i = 0; i < N; i++) words[i] = i;
    cuda_stream_init(&stream, 0);
    cudaMalloc((void **)&b.in, sizeof words);
    cudaMalloc((void **)&b.out, sizeof words);
    cuda_stream_memcpy(&stream, b.in, words, sizeof words, cudaMemcpyHostToDevice);
    for (int i = 0; i < 2; i++) launch(&stream, "test", kernel, {dim3(1), N, sizeof words}, b);
    cuda_stream_memcpy(&stream, words, b.out, sizeof words, cudaMemcpyDeviceToHost);
    bool ok = cuda_stream_synchronize(&stream);
    for (int i = 0; i < N; i++) ok &= words[i] == (uint32_t)(N - 1 - i);
    return ok;
}

/* Forks, because most faults abort the process. */
static bool passes_in_subprocess(void (*kernel)(buffers), bool is_faulty, const char *reverse) {
    int status = 0;
    pid_t child = fork();
    if (child == 0) {
        signal(SIGABRT, SIG_DFL);
        close(STDERR_FILENO);
        setenv("GALLOP_SIM_REVERSE", reverse, 1);
        _exit(run_reverse_kernel(kernel, is_faulty) ? 0 : 1);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    return status == 0;
}

static void assert_fault_detected(void (*kernel)(buffers)) {
    assert_true(passes_in_subprocess(kernel, false, "0") &&
                passes_in_subprocess(kernel, false, "1"));
    assert_false(passes_in_subprocess(kernel, true, "0") &&
                 passes_in_subprocess(kernel, true, "1"));
}

static uint32_t &get_own_word(uint32_t *words) {
    return words[thread_index()];
}

static uint32_t &get_mirrored_word(uint32_t *words) {
    return words[N - 1 - thread_index()];
}

TEST(a_missing_barrier_is_detected) {
    assert_fault_detected([](buffers b) {
        auto *shared = (uint32_t *)get_shared_memory();
        pdl_launch_dependents_and_wait();
        get_own_word(shared) = get_own_word(b.in);
        if (!b.is_faulty) __syncthreads();
        get_own_word(b.out) = get_mirrored_word(shared);
    });
}

TEST(an_insufficient_cp_async_wait_is_detected) {
    assert_fault_detected([](buffers b) {
        auto *shared = (uint32_t *)get_shared_memory();
        pdl_launch_dependents_and_wait();
        cp_async_4(&get_own_word(shared), &get_mirrored_word(b.in), true);
        cp_async_commit_group();
        if (!b.is_faulty) cp_async_commit_group();
        cp_async_wait_group<1>();
        get_own_word(b.out) = get_own_word(shared);
        cp_async_wait_group<0>();
    });
}

TEST(a_buffer_overflow_is_detected) {
    assert_fault_detected([](buffers b) {
        pdl_launch_dependents_and_wait();
        if (b.is_faulty) b.out[N] = 0;
        get_own_word(b.out) = get_mirrored_word(b.in);
    });
}

TEST(a_misaligned_access_is_detected) {
    assert_fault_detected([](buffers b) {
        pdl_launch_dependents_and_wait();
        *(uint4 *)(get_shared_memory() + 16) = *(const uint4 *)(b.in + (b.is_faulty ? 2 : 4));
        get_own_word(b.out) = get_mirrored_word(b.in);
    });
}

TEST(a_divergent_shuffle_is_detected) {
    assert_fault_detected([](buffers b) {
        pdl_launch_dependents_and_wait();
        if (!b.is_faulty || lane_index() < 16) warp_reduce_sum(1, 2);
        get_own_word(b.out) = get_mirrored_word(b.in);
    });
}

TEST(a_missing_pdl_wait_is_detected) {
    assert_fault_detected([](buffers b) {
        if (!b.is_faulty) pdl_launch_dependents_and_wait();
        get_own_word(b.out) = get_mirrored_word(b.in);
    });
    assert_fault_detected([](buffers b) {
        cp_async_4(&get_own_word((uint32_t *)get_shared_memory()), b.is_faulty ? b.out : b.in,
                   true);
        cp_async_commit_group();
        pdl_launch_dependents_and_wait();
        cp_async_wait_group<0>();
        get_own_word(b.out) = get_mirrored_word(b.in);
    });
}

int main() {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_missing_barrier_is_detected),
        cmocka_unit_test(an_insufficient_cp_async_wait_is_detected),
        cmocka_unit_test(a_buffer_overflow_is_detected),
        cmocka_unit_test(a_misaligned_access_is_detected),
        cmocka_unit_test(a_divergent_shuffle_is_detected),
        cmocka_unit_test(a_missing_pdl_wait_is_detected),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
