/* suggestions.h: finds changes of options that would make a memory plan fit. */
#pragma once
#include "engine/memory/types.h"

/* For a plan that does not fit: appends each such change to plan->error, and stores the first in
 * plan->suggestion. */
void suggestions_add_to_plan(const memory_plan_inputs *inputs, memory_plan *plan);
