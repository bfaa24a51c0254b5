/* statistics.h: sample statistics and their JSON form. In bench/, NaN means "not measured". */
#pragma once
#include "base/json.h"
#include "base/mem.h"

typedef VEC(double) real_vec;

double statistics_mean(const real_vec *samples);
/* Interpolates linearly, as numpy.quantile does. */
double statistics_quantile(const real_vec *samples, double fraction);
/* Sorts `samples` in place, in ascending order. */
void statistics_sort(real_vec *samples);

/* Rounds `value` to six significant digits. NaN and infinity become null. */
cJSON *json_create_measurement(double value);
void json_add_measurement(cJSON *object, const char *key, double value);
void json_add_measurements(cJSON *object, const char *key, const double *values, size_t n);

/* Returns NaN if `key` is missing or is not a number. */
static inline double json_get_real(const cJSON *object, const char *key) {
    return cJSON_GetNumberValue(json_get(object, key));
}

static inline double json_get_real_at(const cJSON *object, const char *key, int index) {
    return cJSON_GetNumberValue(cJSON_GetArrayItem(json_get(object, key), index));
}
