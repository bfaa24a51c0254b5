/* check.h: the self-check, which compares each operation of a backend with the reference. */
#pragma once
#include "kernels/backend.h"

/* `error_ratio` is the operation's maximum error divided by its tolerance; above 1 it failed. */
typedef void check_report_fn(void *context, const char *operation, double error_ratio);

/* Creates small backends of `platform`, with all settings but the limits taken from `base_config`,
 * and runs them on ragged shapes. Fails at the first mismatch, naming the operation. `report`,
 * which may be nullptr, is called at the end for each operation that ran. */
bool backend_run_self_check(const backend_platform *platform, const backend_config *base_config,
                            check_report_fn *report, void *context, error_msg *err);
