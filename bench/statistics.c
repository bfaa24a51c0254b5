#include "bench/statistics.h"

#include <math.h>
#include <stdio.h>

double statistics_mean(const real_vec *samples) {
    double sum = 0;
    for (size_t i = 0; i < samples->n; i++) sum += samples->items[i];
    return samples->n ? sum / samples->n : NAN;
}

static int compare_reals(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

void statistics_sort(real_vec *samples) {
    if (samples->n) qsort(samples->items, samples->n, sizeof *samples->items, compare_reals);
}

double statistics_quantile(const real_vec *samples, double fraction) {
    if (!samples->n) return NAN;
    real_vec sorted = {mem_copy(samples->items, samples->n, sizeof(double)), samples->n};
    statistics_sort(&sorted);
    double rank = fraction * (sorted.n - 1);
    size_t below = (size_t)rank, above = MIN(below + 1, sorted.n - 1);
    double low = sorted.items[below], high = sorted.items[above];
    vec_free(&sorted);
    return low + (rank - below) * (high - low);
}

cJSON *json_create_measurement(double value) {
    if (!isfinite(value)) return cJSON_CreateNull();
    char digits[32];
    snprintf(digits, sizeof digits, "%.6g", value);
    return cJSON_CreateNumber(strtod(digits, nullptr));
}

void json_add_measurement(cJSON *object, const char *key, double value) {
    cJSON_AddItemToObject(object, key, json_create_measurement(value));
}

void json_add_measurements(cJSON *object, const char *key, const double *values, size_t n) {
    cJSON *list = cJSON_AddArrayToObject(object, key);
    for (size_t i = 0; i < n; i++) cJSON_AddItemToArray(list, json_create_measurement(values[i]));
}
