#include "checkpoint/quantization.h"

#include <math.h>

#include "checkpoint/file_names.h"

/* Finds the tensor named as `name` with its last component replaced by `suffix`. */
static stored_tensor *find_module_tensor(const tensor_table *table, const char *name,
                                         const char *suffix) {
    const char *dot = strrchr(name, '.');
    char *other = mem_format("%.*s%s", dot ? (int)(dot + 1 - name) : 0, name, suffix);
    stored_tensor *tensor = tensor_table_find(table, other);
    free(other);
    return tensor;
}

static bool has_dtype(const stored_tensor *tensor, const char *dtype) {
    return strcmp(tensor->type_name, dtype) == 0;
}

stored_tensor *quantization_find_codes(const quantization_config *config, const tensor_table *table,
                                       const char *name) {
    if (!config->schemes.n) return nullptr;
    stored_tensor *tensor = tensor_table_find(table, name);
    if (tensor)
        return has_dtype(tensor, "F8_E4M3") || has_dtype(tensor, "I8") || has_dtype(tensor, "U8")
                   ? tensor
                   : nullptr;
    if (!file_name_has_suffix(name, ".weight")) return nullptr;
    tensor = find_module_tensor(table, name, "qweight");
    return tensor ? tensor : find_module_tensor(table, name, "weight_packed");
}

/* `dtype` is nullptr for any float. */
static bool acquire_typed(tensor_table *table, stored_tensor *tensor, const char *dtype,
                          int64_t row_count, int64_t column_count, error_msg *err) {
    if (dtype ? !has_dtype(tensor, dtype)
              : !tensor->is_weight || weight_get_block_cols(tensor->type) > 1)
        return error_set(err, "%s: %s is of type %s, not %s", tensor->path, tensor->name,
                         tensor->type_name, dtype ? dtype : "a float");
    /* ModelOpt stores per-channel scales as [n], and block scales as [rows, 1, columns, 1]. */
    bool is_flat =
        tensor_get_column_count(tensor) == 1 || (tensor->dim_count == 1 && column_count == 1);
    if (is_flat &&
        tensor_get_row_count(tensor) * tensor_get_column_count(tensor) == row_count * column_count)
        return tensor_table_acquire(table, tensor, tensor_get_row_count(tensor),
                                    tensor_get_column_count(tensor), err);
    return tensor_table_acquire(table, tensor, row_count, column_count, err);
}

static const stored_tensor *acquire_module_tensor(tensor_table *table, const stored_tensor *codes,
                                                  const char *suffix, const char *dtype,
                                                  int64_t row_count, int64_t column_count,
                                                  error_msg *err) {
    stored_tensor *tensor = find_module_tensor(table, codes->name, suffix);
    if (!tensor) {
        error_format(err, "%s: %s has no %s tensor in its module", codes->path, codes->name,
                     suffix);
        return nullptr;
    }
    return acquire_typed(table, tensor, dtype, row_count, column_count, err) ? tensor : nullptr;
}

/* Fails if g_idx shows that a group's columns are not contiguous, as with desc_act. */
static bool check_group_order(tensor_table *table, const stored_tensor *codes, const char *suffix,
                              const weight_view *w, error_msg *err) {
    if (!find_module_tensor(table, codes->name, suffix)) return true;
    const stored_tensor *groups =
        acquire_module_tensor(table, codes, suffix, "I32", 1, w->column_count, err);
    for (int32_t col = 0; groups && col < w->column_count; col++)
        if (tensor_get_integer(groups, (size_t)col) != col / w->scales.group_cols)
            return error_set(err,
                             "%s: %s reorders columns (desc_act), which gallop does not implement; "
                             "use an AWQ or GGUF copy",
                             groups->path, groups->name);
    return groups != nullptr;
}

static void skip_if_zero(const tensor_table *table, const stored_tensor *codes,
                         const char *suffix) {
    stored_tensor *tensor = find_module_tensor(table, codes->name, suffix);
    size_t i = 0;
    while (tensor && i < tensor->byte_count && !tensor->data[i]) i++;
    if (tensor && i == tensor->byte_count) tensor->is_used = true;
}

static weight_scales make_scale_groups(const quantization_scheme *scheme, const weight_view *w) {
    int32_t group_cols = scheme->group_cols > 0 ? scheme->group_cols : w->column_count;
    return (weight_scales){.group_rows = scheme->group_rows > 0 ? scheme->group_rows : w->row_count,
                           .group_cols = group_cols,
                           .column_count = CEIL_DIV(w->column_count, group_cols),
                           .zeros_format = scheme->zeros_format};
}

static bool is_awq_or_gptq(weight_type type) {
    return type == WEIGHT_AWQ || type == WEIGHT_GPTQ;
}

static const stored_tensor *acquire_awq_or_gptq(tensor_table *table, stored_tensor *codes,
                                                weight_view *w, error_msg *err) {
    bool is_awq = w->type == WEIGHT_AWQ;
    const stored_tensor *zeros = acquire_module_tensor(
        table, codes, "qzeros", "I32", w->scales.column_count, w->row_count / 8, err);
    if (!zeros || !check_group_order(table, codes, "g_idx", w, err) ||
        !acquire_typed(table, codes, "I32", is_awq ? w->column_count : w->column_count / 8,
                       is_awq ? w->row_count / 8 : w->row_count, err))
        return nullptr;
    skip_if_zero(table, codes, "bias"); /* AutoGPTQ saves one for a layer that has none. */
    w->scales.zeros = zeros->data;
    return acquire_module_tensor(table, codes, "scales", nullptr, w->scales.column_count,
                                 w->row_count, err);
}

/* The dtype of row-major codes; 8-bit integers may be packed or not. */
static const char *get_codes_dtype(weight_type type, const stored_tensor *codes) {
    switch (type) {
    case WEIGHT_FP8: return "F8_E4M3";
    case WEIGHT_INT4: return "I32";
    case WEIGHT_INT8: return file_name_has_suffix(codes->name, "_packed") ? "I32" : "I8";
    default: return "U8";
    }
}

static int64_t get_codes_width(weight_type type, const stored_tensor *codes, int32_t column_count) {
    return (int64_t)weight_get_bytes(type, column_count) / (has_dtype(codes, "I32") ? 4 : 1);
}

static const char *get_scales_name(const tensor_table *table, const stored_tensor *codes) {
    /* Despite its name, the fp8 method's weight_scale_inv is a multiplier too. */
    return find_module_tensor(table, codes->name, "weight_scale_inv") ? "weight_scale_inv"
                                                                      : "weight_scale";
}

/* compressed-tensors stores a divisor, and ModelOpt a multiplier. */
static bool read_global_scale(tensor_table *table, const stored_tensor *codes, weight_view *w,
                              error_msg *err) {
    bool is_divisor = file_name_has_suffix(codes->name, "_packed");
    const stored_tensor *tensor = acquire_module_tensor(
        table, codes, is_divisor ? "weight_global_scale" : "weight_scale_2", nullptr, 1, 1, err);
    if (!tensor) return false;
    float value;
    weight_read_row(&(weight_view){tensor->type, 1, 1, .data = tensor->data}, 0, &value);
    w->scales.global_scale = is_divisor ? 1 / value : value;
    return isfinite(w->scales.global_scale) ||
           error_set(err, "%s: %s is %g, which gives no finite weights", tensor->path, tensor->name,
                     value);
}

static bool acquire_zero_points(tensor_table *table, const stored_tensor *codes, weight_view *w,
                                error_msg *err) {
    const stored_tensor *zeros = find_module_tensor(table, codes->name, "weight_zero_point");
    bool is_packed = zeros && has_dtype(zeros, "I32") && w->scales.group_rows == 1;
    int32_t rows_per_value = !is_packed ? w->scales.group_rows : w->type == WEIGHT_INT4 ? 8 : 4;
    zeros =
        acquire_module_tensor(table, codes, "weight_zero_point", is_packed ? "I32" : "I8",
                              CEIL_DIV(w->row_count, rows_per_value), w->scales.column_count, err);
    if (!zeros) return false;
    w->scales.zeros = zeros->data;
    w->scales.zeros_format = is_packed ? WEIGHT_ZEROS_PACKED : WEIGHT_ZEROS_INT8;
    return true;
}

static const stored_tensor *acquire_row_major(const quantization_scheme *scheme,
                                              tensor_table *table, stored_tensor *codes,
                                              weight_view *w, error_msg *err) {
    w->row_bytes = weight_get_bytes(w->type, w->column_count);
    w->scales.has_signed_codes = has_dtype(codes, "I8");
    if (!acquire_typed(table, codes, get_codes_dtype(w->type, codes), w->row_count,
                       get_codes_width(w->type, codes, w->column_count), err) ||
        !check_group_order(table, codes, "weight_g_idx", w, err) ||
        (scheme->has_zero_points && !acquire_zero_points(table, codes, w, err)) ||
        (w->type == WEIGHT_NVFP4_PLANAR && !read_global_scale(table, codes, w, err)))
        return nullptr;
    if (!scheme->has_zero_points) skip_if_zero(table, codes, "weight_zero_point");
    stored_tensor *shape = find_module_tensor(table, codes->name, "weight_shape");
    if (shape) shape->is_used = true; /* The shape of `codes` is already checked. */
    const char *dtype = w->type == WEIGHT_NVFP4_PLANAR   ? "F8_E4M3"
                        : w->type == WEIGHT_MXFP4_PLANAR ? "U8"
                                                         : nullptr;
    return acquire_module_tensor(table, codes, get_scales_name(table, codes), dtype,
                                 CEIL_DIV(w->row_count, w->scales.group_rows),
                                 w->scales.column_count, err);
}

static bool matches_tensors(const quantization_scheme *scheme, const tensor_table *table,
                            const stored_tensor *codes, const weight_view *w) {
    const stored_tensor *scales =
        find_module_tensor(table, codes->name, get_scales_name(table, codes));
    weight_scales groups = make_scale_groups(scheme, w);
    return scales && has_dtype(codes, get_codes_dtype(scheme->type, codes)) &&
           tensor_get_column_count(codes) ==
               get_codes_width(scheme->type, codes, w->column_count) &&
           tensor_get_row_count(scales) * tensor_get_column_count(scales) ==
               (int64_t)CEIL_DIV(w->row_count, groups.group_rows) * groups.column_count;
}

/* A config's patterns use the module names of the program that wrote it, which may differ from the
 * tensor names. If the matched scheme does not fit the tensors' types and shapes, use one that
 * does. */
static const quantization_scheme *select_scheme(const quantization_config *config,
                                                const tensor_table *table, const char *name,
                                                const stored_tensor *codes, const weight_view *w) {
    const quantization_scheme *schemes = config->schemes.items;
    if (config->schemes.n == 1) return schemes;
    const quantization_scheme *matched = quantization_config_match(config, name);
    if (matched && matches_tensors(matched, table, codes, w)) return matched;
    for (size_t i = 0; i < config->schemes.n; i++)
        if (matches_tensors(&schemes[i], table, codes, w)) return &schemes[i];
    return matched ? matched : schemes;
}

bool quantization_make_view(const quantization_config *config, tensor_table *table,
                            const char *name, stored_tensor *codes, weight_view *w,
                            error_msg *err) {
    const quantization_scheme *scheme = select_scheme(config, table, name, codes, w);
    w->type = scheme->type;
    if (w->column_count % 32 || (is_awq_or_gptq(w->type) && w->row_count % 8))
        return error_set(err, "%s: %s is [%d, %d], which is not whole blocks of %s", codes->path,
                         codes->name, w->row_count, w->column_count, weight_get_type_name(w->type));
    w->data = codes->data;
    w->scales = make_scale_groups(scheme, w);
    const stored_tensor *scales = is_awq_or_gptq(w->type)
                                      ? acquire_awq_or_gptq(table, codes, w, err)
                                      : acquire_row_major(scheme, table, codes, w, err);
    if (!scales) return false;
    w->scales.type = scales->type;
    w->scales.data = scales->data;
    return true;
}

bool quantization_read_gguf_scale(tensor_table *table, const stored_tensor *codes, weight_view *w,
                                  error_msg *err) {
    w->scales.global_scale = 1;
    return !find_module_tensor(table, codes->name, "weight_scale_2") ||
           read_global_scale(table, codes, w, err);
}

bool quantization_is_activation_scale(const char *name) {
    static const char *const SUFFIXES[] = {".input_scale",       ".input_global_scale",
                                           ".input_zero_point",  ".output_scale",
                                           ".output_zero_point", ".q_scale",
                                           ".k_scale",           ".v_scale",
                                           ".kv_scale",          ".q_zero_point",
                                           ".k_zero_point",      ".v_zero_point"};
    for (size_t i = 0; i < COUNT_OF(SUFFIXES); i++)
        if (file_name_has_suffix(name, SUFFIXES[i])) return true;
    return false;
}

weight_view quantization_make_synthetic_view(const quantization_config *config, const char *name,
                                             const weight_view *w) {
    const quantization_scheme *scheme = w->row_count > 1 && w->column_count % 32 == 0
                                            ? quantization_config_match(config, name)
                                            : nullptr;
    if (!scheme) return *w;
    weight_view quantized = {scheme->type, w->row_count, w->column_count,
                             .scales = make_scale_groups(scheme, w)};
    quantized.scales.type = is_awq_or_gptq(scheme->type) ? WEIGHT_F16 : w->type;
    return quantized;
}
