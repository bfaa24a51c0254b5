/* runner.h: runs every operation of a backend on one check case. */
#pragma once
#include "kernels/backend.h"
#include "kernels/check/case.h"

constexpr int CHECK_MAX_OPERATIONS = 32;

/* The maximum error ratio of each operation that has run. Zero-initialize it. */
typedef struct {
    struct {
        const char *name;
        double error_ratio;
    } operations[CHECK_MAX_OPERATIONS];
} check_summary;

/* Fails at the first mismatch, with a message that starts with the operation's name. */
bool check_case_run(const backend_platform *platform, const backend_config *base_config,
                    const check_case *c, check_summary *summary, error_msg *err);
