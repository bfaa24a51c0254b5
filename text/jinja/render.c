/* A tree-walking interpreter for a template's AST. */
#include <utf8proc.h>

#include "text/jinja/builtin.h"
#include "text/jinja/syntax.h"

typedef struct scope {
    value names; /* a dict, created on the first assignment */
    value loop;  /* the `loop` variable, in a loop body */
    struct scope *outer;
} scope;

typedef enum { FLOW_NORMAL, FLOW_BREAK, FLOW_CONTINUE } control_flow;

static value evaluate_expression(jinja_context *c, scope *s, const node *n);
static control_flow execute_statements(jinja_context *c, scope *s, const node *n, value *out);

static scope *create_scope(jinja_context *c, scope *outer) {
    return JINJA_NEW(c, scope, .outer = outer);
}

static void define_variable(jinja_context *c, scope *s, value name, value v) {
    if (s->names.kind != VALUE_DICT) s->names = dict_create(c);
    dict_set(c, s->names, name, v);
}

static value find_variable(jinja_context *c, const scope *s, const value *name) {
    for (; s; s = s->outer) {
        jinja_charge_work(c, 1);
        const value *found = s->names.kind == VALUE_DICT ? dict_find(c, s->names, *name) : nullptr;
        if (found) return *found;
        if (s->loop.kind == VALUE_LOOP && string_equals(*name, "loop")) return s->loop;
    }
    const builtin *function = builtin_find(JINJA_FUNCTIONS, *name);
    if (function) return (value){.kind = VALUE_BUILTIN, .builtin = function};
    return (value){.kind = VALUE_UNDEFINED, .subject = name};
}

static void assign_target(jinja_context *c, scope *s, const node *target, value v) {
    if (target->kind == NODE_NAME) {
        define_variable(c, s, target->value, v);
    } else if (target->kind == NODE_ATTRIBUTE) {
        value object = evaluate_expression(c, s, target->a);
        if (object.kind != VALUE_NAMESPACE)
            value_fail_type(c, "cannot set an attribute of", object);
        dict_set(c, object, target->value, v);
    } else {
        value items = value_to_list(c, v);
        const node *part = target->a;
        size_t i = 0;
        for (; part && i < items.n; part = part->next) assign_target(c, s, part, items.items[i++]);
        if (part || i < items.n) jinja_fail(c, "cannot unpack %u values here", items.n);
    }
}

static call_arguments evaluate_arguments(jinja_context *c, scope *s, const node *n) {
    call_arguments arguments = {EMPTY_LIST, UNDEFINED};
    for (; n; n = n->next) {
        if (n->kind != NODE_NAMED) {
            list_push(c, &arguments.positional, evaluate_expression(c, s, n));
            continue;
        }
        if (arguments.named.kind != VALUE_DICT) arguments.named = dict_create(c);
        dict_set(c, arguments.named, n->value, evaluate_expression(c, s, n->a));
    }
    return arguments;
}

static value capture_output(jinja_context *c, scope *s, const node *body) {
    value out = EMPTY_STRING;
    execute_statements(c, s, body, &out);
    return out;
}

static value call_macro(jinja_context *c, value macro, call_arguments arguments) {
    scope *s = create_scope(c, macro.scope);
    value positional = arguments.positional, named = arguments.named;
    size_t i = 0, named_count = named.kind == VALUE_DICT ? named.dict->keys.n : 0,
           used_named_count = 0;
    for (const node *parameter = macro.macro->a; parameter; parameter = parameter->next, i++) {
        const value *v = i < positional.n ? &positional.items[i] : nullptr;
        if (!v && named_count && (v = dict_find(c, named, parameter->value))) used_named_count++;
        value missing = {.kind = VALUE_UNDEFINED, .subject = &parameter->value};
        define_variable(c, s, parameter->value,
                        v              ? *v
                        : parameter->a ? evaluate_expression(c, s, parameter->a)
                                       : missing);
    }
    if (named_count && string_equals(named.dict->keys.items[0], "caller")) {
        define_variable(c, s, named.dict->keys.items[0], named.dict->values.items[0]);
        used_named_count++;
    }
    if (i < positional.n || used_named_count < named_count) {
        jinja_fail(c, "the macro %s got an unexpected argument",
                   string_to_utf8(c, macro.macro->value));
    }
    return capture_output(c, s, macro.macro->b);
}

static value evaluate_call(jinja_context *c, scope *s, const node *n) {
    value input = evaluate_expression(c, s, n->a);
    call_arguments arguments = evaluate_arguments(c, s, n->b);
    c->line = n->line;
    if (n->kind == NODE_FILTER) return builtin_run_filter(c, n->value, input, arguments);
    if (n->kind == NODE_TEST) return builtin_run_test(c, n->value, input, arguments);
    if (input.kind == VALUE_MACRO) return call_macro(c, input, arguments);
    if (input.kind != VALUE_BUILTIN) value_fail_type(c, "cannot call", input);
    return builtin_run(c, input.builtin, input.subject ? *input.subject : UNDEFINED, arguments);
}

static value evaluate_operators(jinja_context *c, scope *s, const node *n) {
    value left = evaluate_expression(c, s, n->a), result = left;
    for (const node *operation = n->b; operation; operation = operation->next) {
        value right = evaluate_expression(c, s, operation->a);
        result = value_apply_operator(c, (value_operator)operation->variant, left, right);
        if (n->variant && !value_is_truthy(result)) break;
        left = n->variant ? right : result;
    }
    return result;
}

static value evaluate_dict(jinja_context *c, scope *s, const node *n) {
    value d = dict_create(c);
    for (n = n->a; n; n = n->next->next) {
        value key = evaluate_expression(c, s, n);
        dict_set(c, d, key, evaluate_expression(c, s, n->next));
    }
    return d;
}

/* Evaluates the node kinds whose first operand, n->a, has been evaluated to `a`. */
static value evaluate_with_operand(jinja_context *c, scope *s, const node *n, value a) {
    switch (n->kind) {
    case NODE_ATTRIBUTE: return value_get_attribute(c, a, n->value);
    case NODE_ITEM: return value_get_item(c, a, evaluate_expression(c, s, n->b));
    case NODE_NOT: return BOOL_VALUE(!value_is_truthy(a));
    case NODE_AND: return value_is_truthy(a) ? evaluate_expression(c, s, n->b) : a;
    case NODE_OR: return value_is_truthy(a) ? a : evaluate_expression(c, s, n->b);
    case NODE_CONDITIONAL:
        return value_is_truthy(a) ? evaluate_expression(c, s, n->b)
               : n->c             ? evaluate_expression(c, s, n->c)
                                  : UNDEFINED;
    default: {
        const value *bounds = evaluate_arguments(c, s, n->b).positional.items;
        return bounds ? value_slice(c, a, bounds[0], bounds[1], bounds[2]) : a;
    }
    }
}

static value evaluate_expression(jinja_context *c, scope *s, const node *n) {
    c->line = n->line;
    jinja_enter(c);
    value v;
    switch (n->kind) {
    case NODE_LITERAL: v = n->value; break;
    case NODE_NAME: v = find_variable(c, s, &n->value); break;
    case NODE_LIST:
        v = evaluate_arguments(c, s, n->a).positional;
        v.subtype = (uint8_t)n->variant;
        break;
    case NODE_DICT: v = evaluate_dict(c, s, n); break;
    case NODE_CALL:
    case NODE_FILTER:
    case NODE_TEST: v = evaluate_call(c, s, n); break;
    case NODE_OPERATORS: v = evaluate_operators(c, s, n); break;
    case NODE_CAPTURE: v = capture_output(c, create_scope(c, s), n->a); break;
    case NODE_MACRO: v = (value){.kind = VALUE_MACRO, .macro = n, .scope = s}; break;
    default: v = evaluate_with_operand(c, s, n, evaluate_expression(c, s, n->a));
    }
    c->depth--;
    return v;
}

static control_flow execute_for(jinja_context *c, scope *s, const node *n, value *out) {
    value items = value_to_list(c, evaluate_expression(c, s, n->b));
    if (n->d) {
        value all = items;
        scope *filter_scope = create_scope(c, s);
        items = EMPTY_LIST;
        for (size_t i = 0; i < all.n; i++) {
            assign_target(c, filter_scope, n->a, all.items[i]);
            if (value_is_truthy(evaluate_expression(c, filter_scope, n->d)))
                list_push(c, &items, all.items[i]);
        }
    }
    if (!items.n) return execute_statements(c, create_scope(c, s), n->e, out);
    scope *body = create_scope(c, s);
    for (uint32_t i = 0; i < items.n; i++) {
        /* Each iteration starts with an empty scope, but reuses its memory. */
        if (body->names.kind == VALUE_DICT) dict_clear(body->names);
        body->loop =
            (value){.kind = VALUE_LOOP, .n = items.n, .integer = i, .subject = items.items};
        assign_target(c, body, n->a, items.items[i]);
        if (execute_statements(c, body, n->c, out) == FLOW_BREAK) break;
    }
    return FLOW_NORMAL;
}

static control_flow execute_statements(jinja_context *c, scope *s, const node *n, value *out) {
    jinja_enter(c);
    control_flow next = FLOW_NORMAL;
    for (; n && next == FLOW_NORMAL; n = n->next) {
        switch (n->kind) {
        case NODE_OUTPUT:
            string_append(c, out, value_to_str(c, evaluate_expression(c, s, n->a)));
            break;
        case NODE_SET: assign_target(c, s, n->a, evaluate_expression(c, s, n->b)); break;
        case NODE_IF:
            next = execute_statements(
                c, s, value_is_truthy(evaluate_expression(c, s, n->a)) ? n->b : n->c, out);
            break;
        case NODE_FOR: next = execute_for(c, s, n, out); break;
        case NODE_SCOPE: next = execute_statements(c, create_scope(c, s), n->a, out); break;
        default: next = n->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
        }
    }
    c->depth--;
    return next;
}

static value convert_json_string(jinja_context *c, const char *text,
                                 const char *const *trusted_strings, rune taint_flag) {
    for (; trusted_strings && *trusted_strings; trusted_strings++) {
        if (strcmp(text, *trusted_strings) == 0) taint_flag = 0;
    }
    value s = EMPTY_STRING;
    string_append_utf8(c, &s, text, strlen(text), taint_flag);
    return s;
}

static value convert_json_number(const cJSON *item) {
    const char *source_text = item->valuestring;
    int64_t integer;
    value real = FLOAT_VALUE(item->valuedouble);
    if (source_text && strpbrk(source_text, ".eE")) return real;
    if (json_as_int(item, INT64_MIN, INT64_MAX, &integer)) return INT_VALUE(integer);
    real.digits = source_text;
    return real;
}

static value convert_json(jinja_context *c, const cJSON *item, const char *const *trusted_strings,
                          rune taint_flag) {
    if (cJSON_IsString(item))
        return convert_json_string(c, item->valuestring, trusted_strings, taint_flag);
    if (cJSON_IsNumber(item)) return convert_json_number(item);
    if (cJSON_IsBool(item)) return BOOL_VALUE(cJSON_IsTrue(item));
    if (!cJSON_IsArray(item) && !cJSON_IsObject(item)) return NONE;
    jinja_enter(c);
    value v = cJSON_IsArray(item) ? EMPTY_LIST : dict_create(c);
    for (item = item->child; item; item = item->next) {
        value member = convert_json(c, item, trusted_strings, taint_flag);
        if (v.kind == VALUE_LIST) {
            list_push(c, &v, member);
        } else {
            dict_set(c, v, convert_json_string(c, item->string, nullptr, taint_flag), member);
        }
    }
    c->depth--;
    return v;
}

/* The number of characters plus the number of values in `item`. */
static int64_t get_json_size(const cJSON *item) {
    if (!item) return 0;
    int64_t size = 1 + (item->string ? (int64_t)strlen(item->string) : 0);
    if (item->valuestring) size += (int64_t)strlen(item->valuestring);
    for (item = item->child; item; item = item->next) size += get_json_size(item);
    return size;
}

static bool try_render(jinja_context *c, const jinja_template *t, const jinja_variables *variables,
                       value *out) {
    if (setjmp(c->on_failure)) return false;
    scope *trusted = create_scope(c, nullptr), *input = create_scope(c, trusted);
    trusted->names = convert_json(c, variables->trusted, nullptr, 0);
    input->names = convert_json(c, variables->input, variables->trusted_strings, RUNE_FROM_INPUT);
    execute_statements(c, input, t->body, out);
    return true;
}

static void write_utf8(value s, bytes *out, bytes *from_input) {
    uint8_t text[4096], flags[sizeof text];
    size_t at = 0;
    do {
        size_t n = 0;
        for (; at < s.n && n + 4 <= sizeof text; at++) {
            memset(flags + n, (s.runes[at] & RUNE_FROM_INPUT) != 0, 4);
            n += (size_t)utf8proc_encode_char(RUNE_CODE_POINT(s.runes[at]), text + n);
        }
        bytes_append(out, text, n);
        bytes_append(from_input, flags, n);
    } while (at < s.n);
}

bool jinja_render(const jinja_template *t, const jinja_variables *variables, bytes *out,
                  bytes *from_input, error_msg *err) {
    int64_t size = get_json_size(variables->input);
    jinja_context c = {
        .remaining_bytes = MIN(JINJA_BASE_BYTES + JINJA_BYTES_PER_INPUT * size, JINJA_MAX_BYTES),
        .remaining_work = STEP_WORK * (JINJA_BASE_STEPS + JINJA_STEPS_PER_INPUT * size),
        .line = 1,
        .err = err};
    value text = EMPTY_STRING;
    bool ok = try_render(&c, t, variables, &text);
    if (ok) write_utf8(text, out, from_input);
    jinja_context_free(&c);
    return ok;
}
