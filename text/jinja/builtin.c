/* Argument binding for builtins; the tests, the global functions, and the dict and loop methods. */
#include "text/jinja/builtin.h"

#include <stdckdint.h>
#include <time.h>

constexpr int MAX_RANGE = 100000; /* as in Jinja's sandbox */

const builtin *builtin_find(const builtin *table, value name) {
    for (; table->name; table++) {
        if (string_equals(name, table->name)) return table;
    }
    return nullptr;
}

value builtin_run(jinja_context *c, const builtin *b, value self, call_arguments arguments) {
    builtin_call call = {.self = self, .raw_arguments = arguments, .variant = b->variant};
    jinja_enter(c);
    if (strcmp(b->parameters, "*") != 0) {
        size_t unbound_count = arguments.positional.n;
        if (arguments.named.kind == VALUE_DICT) unbound_count += arguments.named.dict->keys.n;
        const char *name = b->parameters;
        for (size_t i = 0; *name && unbound_count; i++) {
            size_t length = strcspn(name, " ");
            const value *argument =
                i < arguments.positional.n ? &arguments.positional.items[i] : nullptr;
            if (!argument && arguments.named.kind == VALUE_DICT) {
                value key = EMPTY_STRING;
                string_append_utf8(c, &key, name, length, 0);
                argument = dict_find(c, arguments.named, key);
            }
            if (argument) call.arg[i] = *argument, unbound_count--;
            name += length + (name[length] == ' ');
        }
        if (unbound_count)
            jinja_fail(c, "%s takes only the arguments (%s)", b->name, b->parameters);
    }
    value result = b->run(c, &call);
    c->depth--;
    return result;
}

value builtin_run_filter(jinja_context *c, value name, value self, call_arguments arguments) {
    const builtin *filter = builtin_find(JINJA_FILTERS, name);
    if (!filter && (filter = builtin_find(JINJA_STRING_FILTERS, name)))
        self = value_to_str(c, self);
    if (!filter) {
        jinja_fail(c, "the filter '%s' is not supported", string_to_utf8(c, value_to_str(c, name)));
    }
    return builtin_run(c, filter, self, arguments);
}

value builtin_run_test(jinja_context *c, value name, value self, call_arguments arguments) {
    const builtin *test = builtin_find(JINJA_TESTS, name);
    if (!test)
        jinja_fail(c, "the test '%s' is not supported", string_to_utf8(c, value_to_str(c, name)));
    return builtin_run(c, test, self, arguments);
}

#define KIND(name) (1 << VALUE_##name)
constexpr int COLLECTIONS = KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(DICT);

static value is_kind(jinja_context *, const builtin_call *call) {
    return BOOL_VALUE(call->variant >> call->self.kind & 1);
}

static value is_boolean(jinja_context *, const builtin_call *call) {
    return BOOL_VALUE(call->self.kind == VALUE_BOOL && call->self.integer == call->variant);
}

static value apply_comparison(jinja_context *c, const builtin_call *call) {
    return value_apply_operator(c, (value_operator)call->variant, call->self, call->arg[0]);
}

static value is_same(jinja_context *c, const builtin_call *call) {
    return BOOL_VALUE(call->self.kind == call->arg[0].kind &&
                      value_equal(c, call->self, call->arg[0]));
}

static value has_remainder(jinja_context *c, const builtin_call *call) {
    value divisor = value_is_present(call->arg[0]) ? call->arg[0] : INT_VALUE(2);
    value remainder = value_apply_operator(c, OP_MODULO, call->self, divisor);
    return BOOL_VALUE(value_equal(c, remainder, INT_VALUE(call->variant)));
}

static value has_case(jinja_context *c, const builtin_call *call) {
    value name = string_create(c, call->variant ? "isupper" : "islower");
    return builtin_run(c, builtin_find(JINJA_STRING_METHODS, name), value_to_str(c, call->self),
                       call->raw_arguments);
}

const builtin JINJA_TESTS[] = {
    {"defined", is_kind, "", ~KIND(UNDEFINED)},
    {"undefined", is_kind, "", KIND(UNDEFINED)},
    {"none", is_kind, "", KIND(NONE)},
    {"string", is_kind, "", KIND(STRING)},
    {"mapping", is_kind, "", KIND(DICT)},
    {"iterable", is_kind, "", COLLECTIONS | KIND(LOOP)},
    {"sequence", is_kind, "", COLLECTIONS},
    {"boolean", is_kind, "", KIND(BOOL)},
    {"integer", is_kind, "", KIND(INT)},
    {"float", is_kind, "", KIND(FLOAT)},
    {"number", is_kind, "", KIND(BOOL) | KIND(INT) | KIND(FLOAT)},
    {"callable", is_kind, "", KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(BUILTIN)},
    {"false", is_boolean, "", false},
    {"true", is_boolean, "", true},
    {"even", has_remainder, "", 0},
    {"odd", has_remainder, "", 1},
    {"divisibleby", has_remainder, "num", 0},
    {"lower", has_case, "", false},
    {"upper", has_case, "", true},
    {"sameas", is_same, "other"},
    {"in", apply_comparison, "seq", OP_IN},
    {"equalto", apply_comparison, "b", OP_EQ},
    {"eq", apply_comparison, "b", OP_EQ},
    {"==", apply_comparison, "b", OP_EQ},
    {"ne", apply_comparison, "b", OP_NE},
    {"!=", apply_comparison, "b", OP_NE},
    {"lessthan", apply_comparison, "b", OP_LT},
    {"lt", apply_comparison, "b", OP_LT},
    {"<", apply_comparison, "b", OP_LT},
    {"le", apply_comparison, "b", OP_LE},
    {"<=", apply_comparison, "b", OP_LE},
    {"greaterthan", apply_comparison, "b", OP_GT},
    {"gt", apply_comparison, "b", OP_GT},
    {">", apply_comparison, "b", OP_GT},
    {"ge", apply_comparison, "b", OP_GE},
    {">=", apply_comparison, "b", OP_GE},
    {},
};

static value raise_exception(jinja_context *c, const builtin_call *call) {
    jinja_fail(c, "%s", string_to_utf8(c, value_to_str(c, call->arg[0])));
}

static value strftime_now(jinja_context *c, const builtin_call *call) {
    value format = value_as_string(c, call->arg[0]), result = EMPTY_STRING;
    rune taint_flag = 0;
    for (size_t i = 0; i < format.n; i++) taint_flag |= format.runes[i] & RUNE_FROM_INPUT;
    char text[1024];
    struct tm now;
    localtime_r(&(time_t){time(nullptr)}, &now);
    jinja_charge_work(c, sizeof text);
    string_append_utf8(c, &result, text,
                       strftime(text, sizeof text, string_to_utf8(c, format), &now), taint_flag);
    return result;
}

static value make_range(jinja_context *c, const builtin_call *call) {
    bool has_start = value_is_present(call->arg[1]);
    int64_t at = has_start ? value_as_integer(c, call->arg[0]) : 0;
    int64_t stop = value_as_integer(c, call->arg[has_start]);
    int64_t step = value_is_present(call->arg[2]) ? value_as_integer(c, call->arg[2]) : 1;
    if (!step) jinja_fail(c, "a range's step cannot be zero");
    value list = EMPTY_LIST;
    while (step > 0 ? at < stop : at > stop) {
        if (list.n == MAX_RANGE) jinja_fail(c, "a range has more than %d items", MAX_RANGE);
        list_push(c, &list, INT_VALUE(at));
        if (ckd_add(&at, at, step)) break;
    }
    return list;
}

static void add_pairs(jinja_context *c, value d, value source) {
    value pairs = source.kind == VALUE_DICT ? dict_get_pairs(c, source) : value_to_list(c, source);
    for (size_t i = 0; i < pairs.n; i++) {
        value pair = value_to_list(c, pairs.items[i]);
        if (pair.n != 2) jinja_fail(c, "dict needs (key, value) pairs");
        dict_set(c, d, pair.items[0], pair.items[1]);
    }
}

static value make_dict(jinja_context *c, const builtin_call *call) {
    value d = dict_create(c);
    add_pairs(c, d, call->self);
    if (call->raw_arguments.positional.n) add_pairs(c, d, call->raw_arguments.positional.items[0]);
    add_pairs(c, d, call->raw_arguments.named);
    d.kind = (uint8_t)call->variant;
    return d;
}

const builtin JINJA_FUNCTIONS[] = {
    {"raise_exception", raise_exception, "message"},
    {"strftime_now", strftime_now, "format"},
    {"range", make_range, "start stop step"},
    {"namespace", make_dict, "*", VALUE_NAMESPACE},
    {"dict", make_dict, "*", VALUE_DICT},
    {},
};

static value dict_get(jinja_context *c, const builtin_call *call) {
    const value *item = dict_find(c, call->self, call->arg[0]);
    return item ? *item : call->raw_arguments.positional.n > 1 ? call->arg[1] : NONE;
}

enum { VIEW_ITEMS, VIEW_KEYS, VIEW_VALUES };

static value dict_get_view(jinja_context *c, const builtin_call *call) {
    if (call->variant == VIEW_ITEMS) return dict_get_pairs(c, call->self);
    return call->variant == VIEW_KEYS ? call->self.dict->keys : call->self.dict->values;
}

const builtin JINJA_DICT_METHODS[] = {
    {"get", dict_get, "key default"},       {"items", dict_get_view, "", VIEW_ITEMS},
    {"keys", dict_get_view, "", VIEW_KEYS}, {"values", dict_get_view, "", VIEW_VALUES},
    {"copy", make_dict, "", VALUE_DICT},    {},
};

static value loop_cycle(jinja_context *c, const builtin_call *call) {
    value choices = call->raw_arguments.positional;
    if (!choices.n) jinja_fail(c, "loop.cycle needs at least one argument");
    return choices.items[call->self.integer % choices.n];
}

const builtin JINJA_LOOP_METHODS[] = {{"cycle", loop_cycle, "*"}, {}};
