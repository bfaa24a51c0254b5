/* sweep_json.h: serializes a sweep's results as JSON, from which the other report formats are
 * rendered. docs/benchmarking.md lists the fields. */
#pragma once
#include "bench/hardware.h"
#include "bench/serving/sweep.h"

/* Adds "engines", "runs" and "notes" to the report. */
void sweep_add_json(cJSON *report, const sweep *s, const hardware_peaks *peaks);
