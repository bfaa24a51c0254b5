/* The filters for collections and numbers, and tojson. */
#include <errno.h>
#include <math.h>
#include <stdio.h>

#include "text/jinja/builtin.h"

constexpr value GENERATOR = {.kind = VALUE_LIST, .subtype = SUBTYPE_GENERATOR};

/* Resolves an attribute path such as "function.name" or "items.0"; without `path`, returns
 * `item`. */
static value resolve_path(jinja_context *c, value item, value path) {
    if (!value_is_present(path)) return item;
    if (path.kind != VALUE_STRING) return value_get_item(c, item, path);
    jinja_charge_work(c, path.n);
    for (size_t start = 0, end; start <= path.n; start = end + 1) {
        int64_t index = 0;
        for (end = start; end < path.n && RUNE_CODE_POINT(path.runes[end]) != '.'; end++) {
            int32_t digit = RUNE_CODE_POINT(path.runes[end]) - '0';
            bool fits = index >= 0 && index < INT32_MAX && digit >= 0 && digit <= 9;
            index = fits ? 10 * index + digit : -1;
        }
        bool is_index = index >= 0 && end > start;
        item =
            value_get_item(c, item, is_index ? INT_VALUE(index) : string_slice(path, start, end));
    }
    return item;
}

static value get_sort_keys(jinja_context *c, value items, value path, value case_sensitive) {
    value keys = EMPTY_LIST;
    for (size_t i = 0; i < items.n; i++) {
        value key = resolve_path(c, items.items[i], path);
        if (key.kind == VALUE_STRING && !value_is_truthy(case_sensitive))
            key = string_to_lower(c, key);
        list_push(c, &keys, key);
    }
    return keys;
}

static value filter_length(jinja_context *c, const builtin_call *call) {
    value v = call->self;
    if (v.kind == VALUE_STRING || v.kind == VALUE_LOOP) return INT_VALUE(v.n);
    if (v.kind != VALUE_LIST && v.kind != VALUE_DICT && v.kind != VALUE_UNDEFINED) {
        value_fail_type(c, "cannot take the length of", v);
    }
    return INT_VALUE(value_to_list(c, v).n);
}

static value filter_default(jinja_context *, const builtin_call *call) {
    bool missing = call->self.kind == VALUE_UNDEFINED ||
                   (value_is_truthy(call->arg[1]) && !value_is_truthy(call->self));
    bool has_default = call->arg[0].kind != VALUE_UNDEFINED || call->raw_arguments.positional.n;
    return !missing ? call->self : has_default ? call->arg[0] : EMPTY_STRING;
}

static value filter_list(jinja_context *c, const builtin_call *call) {
    return value_to_list(c, call->self);
}

static value filter_first_or_last(jinja_context *c, const builtin_call *call) {
    value v = call->self.kind == VALUE_STRING ? call->self : value_to_list(c, call->self);
    return value_get_item(c, v, INT_VALUE(call->variant));
}

static value filter_reverse(jinja_context *c, const builtin_call *call) {
    value v = call->self.kind == VALUE_STRING ? call->self : value_to_list(c, call->self);
    return value_slice(c, v, NONE, NONE, INT_VALUE(-1));
}

static value filter_items(jinja_context *c, const builtin_call *call) {
    if (call->self.kind == VALUE_UNDEFINED) return GENERATOR;
    if (call->self.kind != VALUE_DICT) value_fail_type(c, "items needs a dict, not", call->self);
    value pairs = dict_get_pairs(c, call->self);
    pairs.subtype = SUBTYPE_GENERATOR;
    return pairs;
}

static value filter_attr(jinja_context *c, const builtin_call *call) {
    if (call->self.kind == VALUE_DICT) return UNDEFINED;
    return value_get_attribute(c, call->self, value_as_string(c, call->arg[0]));
}

static value filter_join(jinja_context *c, const builtin_call *call) {
    value items = value_to_list(c, call->self), all = EMPTY_STRING;
    value separator = value_to_str(c, call->arg[0]);
    jinja_charge_work(c, items.n);
    for (size_t i = 0; i < items.n; i++) {
        if (i) string_append(c, &all, separator);
        string_append(c, &all, value_to_str(c, resolve_path(c, items.items[i], call->arg[1])));
    }
    return all;
}

/* map and select treat any falsy value, such as none, as an empty list. */
static value get_items_or_empty(jinja_context *c, value v) {
    return value_is_truthy(v) ? value_to_list(c, v) : EMPTY_LIST;
}

static call_arguments skip_arguments(jinja_context *c, call_arguments arguments,
                                     int64_t skipped_count) {
    arguments.positional =
        value_slice(c, arguments.positional, INT_VALUE(skipped_count), NONE, NONE);
    return arguments;
}

static value get_named_argument(jinja_context *c, call_arguments arguments, const char *name) {
    if (arguments.named.kind != VALUE_DICT) return UNDEFINED;
    return value_get_item(c, arguments.named, string_create(c, name));
}

static value filter_map(jinja_context *c, const builtin_call *call) {
    value items = get_items_or_empty(c, call->self), positional = call->raw_arguments.positional,
          out = GENERATOR;
    value path = get_named_argument(c, call->raw_arguments, "attribute"),
          default_value = get_named_argument(c, call->raw_arguments, "default");
    if (!positional.n && !value_is_present(path))
        jinja_fail(c, "map needs a filter or an attribute");
    for (size_t i = 0; i < items.n; i++) {
        value item = items.items[i];
        item = positional.n ? builtin_run_filter(c, positional.items[0], item,
                                                 skip_arguments(c, call->raw_arguments, 1))
                            : resolve_path(c, item, path);
        bool missing = item.kind == VALUE_UNDEFINED && value_is_present(default_value);
        list_push(c, &out, missing ? default_value : item);
    }
    return out;
}

enum { REJECT = 1, BY_ATTRIBUTE = 2 };

static value filter_select(jinja_context *c, const builtin_call *call) {
    value items = get_items_or_empty(c, call->self), positional = call->raw_arguments.positional,
          out = GENERATOR;
    uint32_t path_count = call->variant & BY_ATTRIBUTE ? 1 : 0;
    if (positional.n < path_count) jinja_fail(c, "selectattr and rejectattr need an attribute");
    for (size_t i = 0; i < items.n; i++) {
        jinja_charge_work(c, STEP_WORK);
        value v = resolve_path(c, items.items[i], path_count ? positional.items[0] : NONE);
        if (positional.n > path_count) {
            v = builtin_run_test(c, positional.items[path_count], v,
                                 skip_arguments(c, call->raw_arguments, path_count + 1));
        }
        if (value_is_truthy(v) != (call->variant & REJECT)) list_push(c, &out, items.items[i]);
    }
    return out;
}

static value filter_sort(jinja_context *c, const builtin_call *call) {
    value items = value_to_list(c, call->self),
          keys = get_sort_keys(c, items, call->arg[2], call->arg[1]);
    return list_sort_by_keys(c, items, keys, value_is_truthy(call->arg[0]));
}

static value filter_dictsort(jinja_context *c, const builtin_call *call) {
    if (call->self.kind != VALUE_DICT) value_fail_type(c, "dictsort needs a dict, not", call->self);
    value pairs = dict_get_pairs(c, call->self);
    value keys =
        get_sort_keys(c, pairs, INT_VALUE(string_equals(call->arg[1], "value")), call->arg[0]);
    return list_sort_by_keys(c, pairs, keys, value_is_truthy(call->arg[2]));
}

static value filter_unique(jinja_context *c, const builtin_call *call) {
    value items = value_to_list(c, call->self),
          keys = get_sort_keys(c, items, call->arg[1], call->arg[0]);
    value seen = dict_create(c), out = GENERATOR;
    for (size_t i = 0; i < items.n; i++) {
        if (!dict_find(c, seen, keys.items[i])) list_push(c, &out, items.items[i]);
        dict_set(c, seen, keys.items[i], NONE);
    }
    return out;
}

static value filter_min_or_max(jinja_context *c, const builtin_call *call) {
    value items = value_to_list(c, call->self),
          keys = get_sort_keys(c, items, call->arg[1], call->arg[0]);
    size_t best = 0;
    for (size_t i = 1; i < items.n; i++) {
        if (call->variant * value_compare(c, keys.items[i], keys.items[best]) > 0) best = i;
    }
    return items.n ? items.items[best] : UNDEFINED;
}

static value filter_sum(jinja_context *c, const builtin_call *call) {
    value items = value_to_list(c, call->self);
    value total = value_is_present(call->arg[1]) ? call->arg[1] : INT_VALUE(0);
    jinja_charge_work(c, items.n);
    for (size_t i = 0; i < items.n; i++) {
        total =
            value_apply_operator(c, OP_ADD, total, resolve_path(c, items.items[i], call->arg[0]));
    }
    return total;
}

static value filter_int_or_float(jinja_context *c, const builtin_call *call) {
    value v = call->self;
    if (v.kind == VALUE_UNDEFINED) value_fail_type(c, "expected a number or string, not", v);
    if (v.kind == VALUE_STRING) {
        const char *text = string_to_utf8(c, v);
        char *end;
        errno = 0;
        v = INT_VALUE(strtoll(text, &end, 10));
        if (errno || *end) v = FLOAT_VALUE(strtod(text, &end));
        if (end == text || end[strspn(end, " \t\r\n")] || strpbrk(text, "xX")) v = NONE;
    }
    if (call->variant == VALUE_FLOAT) {
        if (value_is_number(v)) return FLOAT_VALUE(value_as_float(c, v));
        return call->arg[0].kind == VALUE_UNDEFINED ? FLOAT_VALUE(0) : call->arg[0];
    }
    if (value_is_integer(v)) return INT_VALUE(v.integer);
    if (v.kind == VALUE_FLOAT && fabs(v.real) < 0x1p63) return INT_VALUE((int64_t)v.real);
    return call->arg[0].kind == VALUE_UNDEFINED ? INT_VALUE(0) : call->arg[0];
}

static value filter_abs(jinja_context *c, const builtin_call *call) {
    value_operator op = value_as_float(c, call->self) < 0 ? OP_SUBTRACT : OP_ADD;
    return value_apply_operator(c, op, INT_VALUE(0), call->self);
}

static value filter_round(jinja_context *c, const builtin_call *call) {
    int64_t precision = value_is_present(call->arg[0]) ? value_as_integer(c, call->arg[0]) : 0;
    if (precision < 0 || precision > 20) jinja_fail(c, "round takes a precision from 0 to 20");
    double real = value_as_float(c, call->self), scale = pow(10, (double)precision);
    if (string_equals(call->arg[1], "ceil")) return FLOAT_VALUE(ceil(real * scale) / scale);
    if (string_equals(call->arg[1], "floor")) return FLOAT_VALUE(floor(real * scale) / scale);
    if (value_is_integer(call->self)) return call->self;
    char text[400]; /* printf rounds the exact value, as Python does. */
    jinja_charge_work(c, sizeof text);
    snprintf(text, sizeof text, "%.*f", (int)precision, real);
    return FLOAT_VALUE(strtod(text, nullptr));
}

static value filter_tojson(jinja_context *c, const builtin_call *call) {
    json_style style = {.ensure_ascii = value_is_truthy(call->arg[0]),
                        .indent = call->arg[1],
                        .sort_keys = value_is_truthy(call->arg[3])};
    if (value_is_number(style.indent)) {
        style.indent = value_apply_operator(c, OP_MULTIPLY, string_create(c, " "), style.indent);
    }
    if (value_is_present(call->arg[2])) {
        style.item_separator = value_as_string(c, value_get_item(c, call->arg[2], INT_VALUE(0)));
        style.key_separator = value_as_string(c, value_get_item(c, call->arg[2], INT_VALUE(1)));
    } else {
        style.item_separator = string_create(c, style.indent.kind == VALUE_STRING ? "," : ", ");
        style.key_separator = string_create(c, ": ");
    }
    return value_to_json(c, call->self, &style);
}

const builtin JINJA_FILTERS[] = {
    {"tojson", filter_tojson, "ensure_ascii indent separators sort_keys"},
    {"length", filter_length, ""},
    {"count", filter_length, ""},
    {"default", filter_default, "default_value boolean"},
    {"d", filter_default, "default_value boolean"},
    {"items", filter_items, ""},
    {"join", filter_join, "d attribute"},
    {"list", filter_list, ""},
    {"first", filter_first_or_last, "", 0},
    {"last", filter_first_or_last, "", -1},
    {"reverse", filter_reverse, ""},
    {"attr", filter_attr, "name"},
    {"map", filter_map, "*"},
    {"select", filter_select, "*", 0},
    {"reject", filter_select, "*", REJECT},
    {"selectattr", filter_select, "*", BY_ATTRIBUTE},
    {"rejectattr", filter_select, "*", BY_ATTRIBUTE | REJECT},
    {"sort", filter_sort, "reverse case_sensitive attribute"},
    {"dictsort", filter_dictsort, "case_sensitive by reverse"},
    {"unique", filter_unique, "case_sensitive attribute"},
    {"min", filter_min_or_max, "case_sensitive attribute", -1},
    {"max", filter_min_or_max, "case_sensitive attribute", 1},
    {"sum", filter_sum, "attribute start"},
    {"int", filter_int_or_float, "default", VALUE_INT},
    {"float", filter_int_or_float, "default", VALUE_FLOAT},
    {"abs", filter_abs, ""},
    {"round", filter_round, "precision method"},
    {},
};
