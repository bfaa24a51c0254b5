/* checker.h: runs a backend and the reference on the same inputs and batches, and compares the
 * results. A function that returns false has put the cause in checker->err. */
#pragma once
#include "kernels/batch/builder.h"
#include "kernels/check/case.h"

/* Roundings in attention: four each for Q, K and V, then the weights and the result. Scores reach
 * about 2, which doubles the error from Q and K, and so counts their roundings four times. */
constexpr int ATTENTION_ROUNDINGS = 38;

typedef struct {
    batch_sequence_kind kind;
    int32_t context_length, row_count;
    int_vec tokens, parents, pages;
} checker_sequence;

typedef struct {
    check_model *subject, *reference;
    const check_case *test;
    const check_shape *shape;
    backend_limits limits;
    uint64_t random;
    checker_sequence seqs[CHECK_MAX_SEQS];
    int32_t sequence_count, block_size;
    batch_builder builder;
    double min_magnitude; /* lower bound on the row magnitude that scales the tolerance */
    double error_ratio;   /* the maximum since it was last reset */
    error_msg *err;
} kernel_checker;

/* Call checker_free even after a failure. */
bool checker_init(kernel_checker *checker, const backend_platform *platform,
                  const backend_config *base_config, const check_case *c, error_msg *err);
void checker_free(kernel_checker *checker);

/* Generates random tokens, tree shapes and page tables for a batch. */
void checker_set_batch(kernel_checker *checker, const check_batch *batch);
/* One of the sequences as input for the batch builder, with greedy sampling. */
batch_sequence_input checker_get_sequence_input(const kernel_checker *checker, int32_t seq);
/* The whole batch, with outputs and draft blocks. Valid until the next batch. */
const batch_header *checker_build_batch(kernel_checker *checker);

/* Rows of about this magnitude; some are much larger, and some small enough for the RMSNorm epsilon
 * to matter. The caller frees them. */
float *checker_create_random_rows(kernel_checker *checker, int32_t row_count, int32_t width,
                                  float size);
bool checker_write(kernel_checker *checker, backend_buffer buffer, int32_t row_count, int32_t width,
                   const float *values);
bool checker_write_random(kernel_checker *checker, backend_buffer buffer, int32_t row_count,
                          int32_t width, float size);
bool checker_run_step(kernel_checker *checker, const batch_header *p, forward_fn *forward,
                      uint32_t flags);

/* The tolerance for a result of magnitude 1 whose inputs may each have been rounded rounding_count
 * times. */
double checker_get_tolerance(const kernel_checker *checker, int32_t rounding_count);
/* The message of a failure says "<what> <index>". */
bool checker_compare_value(kernel_checker *checker, const char *what, int32_t index,
                           double expected, double actual, double tolerance);
/* Compares a buffer, with a tolerance relative to each row's magnitude. `added_to` is nullptr, or
 * the residual to which the operation added its result. */
bool checker_compare_buffer(kernel_checker *checker, backend_buffer buffer, int32_t row_count,
                            int32_t width, const float *added_to, int32_t rounding_count);

/* The checks, in layers.c, attention.c, delta_net.c and head.c. case.c gives their order. */

bool check_embed(kernel_checker *checker);
bool check_linear_from_heads(kernel_checker *checker);
bool check_linear_from_float32(kernel_checker *checker);
bool check_gated_mlp(kernel_checker *checker);
bool check_moe(kernel_checker *checker);
bool check_add_rmsnorm(kernel_checker *checker);
bool check_conv1d(kernel_checker *checker);
bool check_qkv_rope(kernel_checker *checker);
bool check_attention(kernel_checker *checker); /* Fills the KV that later comparisons read. */
bool check_attention_masks(kernel_checker *checker);
bool check_copy_kv(kernel_checker *checker);
bool check_output_gate(kernel_checker *checker);
bool check_delta_net(kernel_checker *checker);
bool check_head(kernel_checker *checker);
bool check_sample(kernel_checker *checker);
bool check_verify_tree(kernel_checker *checker);
bool check_accepted_kv(kernel_checker *checker);
bool check_build_draft_tree(kernel_checker *checker);
