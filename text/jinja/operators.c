/* Arithmetic, comparison, subscripts and attributes, with Python semantics. */
#include <math.h>
#include <stdckdint.h>

#include "text/jinja/builtin.h"

static value apply_integer_operator(jinja_context *c, value_operator op, int64_t a, int64_t b) {
    int64_t result = 1;
    bool overflow = false;
    switch (op) {
    case OP_ADD: overflow = ckd_add(&result, a, b); break;
    case OP_SUBTRACT: overflow = ckd_sub(&result, a, b); break;
    case OP_MULTIPLY: overflow = ckd_mul(&result, a, b); break;
    case OP_POWER:
        for (; b && !overflow; b /= 2) {
            if (b % 2) overflow = ckd_mul(&result, result, a);
            if (b > 1) overflow |= ckd_mul(&a, a, a);
        }
        break;
    default:
        if (!b) jinja_fail(c, "division by zero");
        overflow = a == INT64_MIN && b == -1;
        if (overflow) break;
        bool round_down = a % b && (a < 0) != (b < 0);
        result = op == OP_MODULO ? a % b + round_down * b : a / b - round_down;
    }
    if (overflow) jinja_fail(c, "an integer overflows 64 bits");
    return INT_VALUE(result);
}

static value apply_float_operator(jinja_context *c, value_operator op, double a, double b) {
    if (op == OP_ADD) return FLOAT_VALUE(a + b);
    if (op == OP_SUBTRACT) return FLOAT_VALUE(a - b);
    if (op == OP_MULTIPLY) return FLOAT_VALUE(a * b);
    if (op == OP_POWER) return FLOAT_VALUE(pow(a, b));
    if (b == 0) jinja_fail(c, "division by zero");
    if (op == OP_DIVIDE) return FLOAT_VALUE(a / b);
    double remainder = fmod(a, b);
    if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
    return FLOAT_VALUE(op == OP_MODULO ? remainder : round((a - remainder) / b));
}

static bool is_sequence(value v) {
    return v.kind == VALUE_STRING || v.kind == VALUE_LIST;
}

static value concatenate(jinja_context *c, value a, value b) {
    if (a.kind != b.kind) value_fail_type(c, "+ cannot concatenate a string or list with", b);
    if (a.kind == VALUE_LIST) {
        for (size_t i = 0; i < b.n; i++) list_push(c, &a, b.items[i]);
        return a;
    }
    if (a.subtype != b.subtype) a = value_escape_html(c, a), b = value_escape_html(c, b);
    string_append(c, &a, b);
    return a;
}

static bool contains(jinja_context *c, value container, value item) {
    if (container.kind == VALUE_DICT) return dict_find(c, container, item);
    if (container.kind == VALUE_STRING) {
        return string_find(c, container, value_as_string(c, item), 0) >= 0;
    }
    value items = value_to_list(c, container);
    for (size_t i = 0; i < items.n; i++) {
        if (value_equal(c, items.items[i], item)) return true;
    }
    return false;
}

value value_apply_operator(jinja_context *c, value_operator op, value a, value b) {
    switch (op) {
    case OP_EQ: return BOOL_VALUE(value_equal(c, a, b));
    case OP_NE: return BOOL_VALUE(!value_equal(c, a, b));
    case OP_LT: return BOOL_VALUE(value_compare(c, a, b) < 0);
    case OP_LE: return BOOL_VALUE(value_compare(c, a, b) <= 0);
    case OP_GT: return BOOL_VALUE(value_compare(c, a, b) > 0);
    case OP_GE: return BOOL_VALUE(value_compare(c, a, b) >= 0);
    case OP_IN: return BOOL_VALUE(contains(c, b, a));
    case OP_NOT_IN: return BOOL_VALUE(!contains(c, b, a));
    case OP_CONCAT:
        a = value_to_str(c, a);
        a.subtype = SUBTYPE_PLAIN;
        string_append(c, &a, value_to_str(c, b));
        return a;
    default: break;
    }
    if (op == OP_ADD && is_sequence(a)) return concatenate(c, a, b);
    if (op == OP_MODULO && a.kind == VALUE_STRING) return string_format_percent(c, a, b);
    if (op == OP_MULTIPLY && (is_sequence(a) || is_sequence(b))) {
        value part = is_sequence(a) ? a : b, all = {.kind = part.kind, .subtype = part.subtype};
        int64_t count = value_as_integer(c, is_sequence(a) ? b : a);
        for (int64_t i = 0; i < count && part.n; i++) all = concatenate(c, all, part);
        return all;
    }
    if (value_is_integer(a) && value_is_integer(b) && op != OP_DIVIDE &&
        (op != OP_POWER || b.integer >= 0)) {
        return apply_integer_operator(c, op, a.integer, b.integer);
    }
    double left = value_as_float(c, a);
    return apply_float_operator(c, op, left, value_as_float(c, b));
}

static value get_loop_attribute(value loop, value name) {
    int64_t at = loop.integer, n = loop.n;
    if (string_equals(name, "index0")) return INT_VALUE(at);
    if (string_equals(name, "index")) return INT_VALUE(at + 1);
    if (string_equals(name, "first")) return BOOL_VALUE(at == 0);
    if (string_equals(name, "last")) return BOOL_VALUE(at == n - 1);
    if (string_equals(name, "length")) return INT_VALUE(n);
    if (string_equals(name, "revindex0")) return INT_VALUE(n - at - 1);
    if (string_equals(name, "revindex")) return INT_VALUE(n - at);
    if (string_equals(name, "previtem") && at > 0) return loop.subject[at - 1];
    if (string_equals(name, "nextitem") && at < n - 1) return loop.subject[at + 1];
    if (string_equals(name, "depth0")) return INT_VALUE(0);
    return string_equals(name, "depth") ? INT_VALUE(1) : UNDEFINED;
}

static value get_method(jinja_context *c, value v, value name) {
    const builtin *methods = v.kind == VALUE_STRING ? JINJA_STRING_METHODS
                             : v.kind == VALUE_DICT ? JINJA_DICT_METHODS
                             : v.kind == VALUE_LOOP ? JINJA_LOOP_METHODS
                                                    : nullptr;
    const builtin *method = methods ? builtin_find(methods, name) : nullptr;
    if (!method) return UNDEFINED;
    value *object = jinja_alloc(c, 1, sizeof v);
    *object = v;
    return (value){.kind = VALUE_BUILTIN, .builtin = method, .subject = object};
}

value value_get_item(jinja_context *c, value v, value key) {
    if (v.kind == VALUE_UNDEFINED) value_fail_type(c, "cannot index", v);
    if (v.kind == VALUE_DICT || v.kind == VALUE_NAMESPACE) {
        const value *item = dict_find(c, v, key);
        if (item) return *item;
    } else if (is_sequence(v) && value_is_integer(key)) {
        int64_t at = key.integer < 0 ? key.integer + v.n : key.integer;
        if (at >= 0 && at < v.n) {
            return v.kind == VALUE_LIST ? v.items[at] : string_slice(v, (size_t)at, (size_t)at + 1);
        }
    }
    value found = v.kind == VALUE_LOOP ? get_loop_attribute(v, key) : UNDEFINED;
    if (found.kind == VALUE_UNDEFINED) found = get_method(c, v, key);
    if (found.kind == VALUE_UNDEFINED) {
        found.subject = memcpy(jinja_alloc(c, 1, sizeof key), &key, sizeof key);
    }
    return found;
}

value value_get_attribute(jinja_context *c, value v, value name) {
    value method = v.kind == VALUE_DICT ? get_method(c, v, name) : UNDEFINED;
    return method.kind == VALUE_BUILTIN ? method : value_get_item(c, v, name);
}

static int64_t resolve_slice_bound(jinja_context *c, value bound, int64_t n, int64_t stride,
                                   bool is_stop) {
    int64_t low = stride < 0 ? -1 : 0, high = low + n;
    if (bound.kind == VALUE_NONE) return (stride < 0) == is_stop ? low : high;
    int64_t at = value_as_integer(c, bound);
    return at < 0 ? MAX(at + n, low) : MIN(at, high);
}

value value_slice(jinja_context *c, value v, value start, value stop, value step) {
    if (!is_sequence(v)) value_fail_type(c, "cannot slice", v);
    int64_t stride = step.kind == VALUE_NONE ? 1 : value_as_integer(c, step);
    if (!stride) jinja_fail(c, "a slice's step cannot be zero");
    stride = MAX(MIN(stride, INT32_MAX), -INT32_MAX);
    int64_t at = resolve_slice_bound(c, start, v.n, stride, false);
    int64_t end = resolve_slice_bound(c, stop, v.n, stride, true);
    value part = {.kind = v.kind, .subtype = v.subtype};
    if (stride == 1 && at < end) {
        if (v.kind == VALUE_STRING) return string_slice(v, (size_t)at, (size_t)end);
        part.n = (uint32_t)(end - at);
        part.items = v.items + at;
        return part;
    }
    for (; stride > 0 ? at < end : at > end; at += stride) {
        v.kind == VALUE_LIST ? list_push(c, &part, v.items[at])
                             : string_push(c, &part, v.runes[at]);
    }
    return part;
}

value list_sort_by_keys(jinja_context *c, value items, value keys, bool reverse) {
    size_t n = items.n, *order = jinja_alloc(c, 2 * n, sizeof *order), *merged = order + n;
    for (size_t i = 0; i < n; i++) order[i] = i;
    for (size_t width = 1; width < n; width *= 2) {
        jinja_charge_work(c, n * STEP_WORK);
        for (size_t start = 0; start < n; start += 2 * width) {
            size_t middle = MIN(start + width, n), end = MIN(middle + width, n);
            for (size_t i = start, left = start, right = middle; i < end; i++) {
                int sign = left < middle && right < end
                               ? value_compare(c, keys.items[order[left]], keys.items[order[right]])
                               : 0;
                bool take_right = left == middle || (reverse ? sign < 0 : sign > 0);
                merged[i] = order[take_right ? right++ : left++];
            }
        }
        memcpy(order, merged, n * sizeof *order);
    }
    value sorted = EMPTY_LIST;
    for (size_t i = 0; i < n; i++) list_push(c, &sorted, items.items[order[i]]);
    return sorted;
}
