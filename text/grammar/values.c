/* Compiles the values that a conjunction allows, per JSON type. */
#include "text/grammar/schema.h"

expr compile_comma(compiler *c) {
    return SEQ(c->pool, expr_text(c->pool, ","), c->whitespace);
}

expr compile_colon(compiler *c) {
    return SEQ(c->pool, expr_text(c->pool, ":"), OPTIONAL(c->pool, expr_text(c->pool, " ")));
}

expr compile_key(compiler *c, const char *name) {
    return string_compile_literal(c, name, ENCODING_JSON);
}

static expr compile_format(compiler *c, const schema *s, string_encoding encoding) {
    const char *name = s->format->valuestring, *pattern = format_get_pattern(name);
    /* Zod emits custom formats together with a pattern, and its "time" has no time zone. */
    if (s->pattern && (!pattern || strcmp(name, "time") == 0)) return EXPR_ANYTHING;
    if (!pattern) compiler_fail(c, "\"format\": \"%.100s\" cannot be enforced", name);
    return *pattern ? regex_compile(c, pattern, encoding) : EXPR_ANYTHING;
}

static expr compile_string(compiler *c, const conjunction *all, value_form form) {
    expr_pool *p = c->pool;
    string_encoding encoding = form == FORM_XML_VALUE ? ENCODING_RAW : ENCODING_JSON;
    uint32_t min = 0, max = UNBOUNDED;
    expr matching = EXPR_ANYTHING;
    for (size_t i = 0; i < all->n; i++) {
        const schema *s = all->clauses[i].schema;
        min = MAX(min, schema_get_count(s->min_length, 0));
        max = MIN(max, schema_get_count(s->max_length, UNBOUNDED));
        if (s->pattern)
            matching = AND(p, matching, regex_compile(c, s->pattern->valuestring, encoding));
        if (s->format) matching = AND(p, matching, compile_format(c, s, encoding));
    }
    expr character =
        matching == EXPR_ANYTHING && form == FORM_JSON ? c->any_json_char : c->any_char[encoding];
    return string_add_delimiters(c, AND(p, matching, expr_repeat(p, character, min, max)),
                                 encoding);
}

static expr compile_number(compiler *c, const conjunction *all, bool is_integer) {
    expr_pool *p = c->pool;
    size_t base = p->operand_stack.n;
    for (size_t i = 0; i < all->n; i++) {
        const schema *s = all->clauses[i].schema;
        const cJSON *bounds[] = {s->minimum, s->maximum, s->exclusive_minimum,
                                 s->exclusive_maximum};
        for (int j = 0; j < 4; j++) {
            /* In draft 4 the exclusive keywords are flags on the other two. */
            bool is_exclusive = j >= 2 || cJSON_IsTrue(bounds[j + 2]);
            if (cJSON_IsNumber(bounds[j]))
                expr_push(p, number_compile_bound(c, bounds[j], j % 2, is_exclusive));
        }
        if (s->multiple_of) expr_push(p, number_compile_multiple(c, s->multiple_of));
    }
    expr_push(p, number_compile_syntax(c, is_integer, p->operand_stack.n > base));
    return expr_join(p, KIND_AND, base);
}

/* Compiles the next array item and advances each clause's tuple cursor. */
static expr compile_item(compiler *c, const conjunction *all, const cJSON **tuple_cursors) {
    conjunction item = {};
    for (size_t i = 0; i < all->n; i++) {
        const schema *s = all->clauses[i].schema;
        const cJSON *additional_items = cJSON_IsArray(s->items) ? s->additional_items : s->items;
        conjunction_add(c, &item, tuple_cursors[i] ? tuple_cursors[i] : additional_items);
        if (tuple_cursors[i]) tuple_cursors[i] = tuple_cursors[i]->next;
    }
    return compile_value(c, &item, FORM_JSON);
}

static expr compile_array(compiler *c, const conjunction *all) {
    expr_pool *p = c->pool;
    const cJSON *tuple_cursors[MAX_CLAUSES];
    uint32_t min = 0, max = UNBOUNDED, leading_count = 1; /* items that are compiled one by one */
    bool is_unique = false;
    for (size_t i = 0; i < all->n; i++) {
        const schema *s = all->clauses[i].schema;
        const cJSON *tuple = cJSON_IsArray(s->items) ? s->items : s->prefix_items;
        if (s->prefix_items && tuple != s->prefix_items) {
            compiler_fail(c, "\"items\" must be a schema when used with \"prefixItems\"");
        }
        tuple_cursors[i] = tuple ? tuple->child : nullptr;
        leading_count = MAX(leading_count, (uint32_t)cJSON_GetArraySize(tuple));
        min = MAX(min, schema_get_count(s->min_items, 0));
        max = MIN(max, schema_get_count(s->max_items, UNBOUNDED));
        is_unique |= cJSON_IsTrue(s->unique_items);
    }
    if (is_unique && max > 1) compiler_fail(c, "the keyword \"uniqueItems\" cannot be enforced");
    if (min > max) return EXPR_NOTHING;
    expr *leading = compiler_alloc(c, leading_count, sizeof *leading), comma = compile_comma(c);
    leading_count = MIN(leading_count, max);
    for (uint32_t i = 0; i < leading_count; i++) leading[i] = compile_item(c, all, tuple_cursors);
    expr rest =
        expr_repeat(p, SEQ(p, comma, compile_item(c, all, tuple_cursors)),
                    min - MIN(min, leading_count), max == UNBOUNDED ? max : max - leading_count);
    for (uint32_t i = leading_count; i--;) {
        rest = i ? SEQ(p, comma, leading[i], rest) : SEQ(p, leading[i], rest, c->whitespace);
        if (i >= min) rest = OPTIONAL(p, rest);
    }
    return SEQ(p, expr_text(p, "["), c->whitespace, rest, expr_text(p, "]"));
}

/* XML parameters also accept Python's literals, which their chat templates render. */
static expr compile_keyword_literal(compiler *c, const char *json, const char *python,
                                    value_form form) {
    return OR(c->pool, expr_text(c->pool, json),
              expr_text(c->pool, form == FORM_XML_VALUE ? python : json));
}

static expr compile_literal(compiler *c, const cJSON *value, value_form form) {
    expr_pool *p = c->pool;
    if (cJSON_IsString(value)) {
        return string_compile_literal(c, value->valuestring,
                                      form == FORM_XML_VALUE ? ENCODING_RAW : ENCODING_JSON);
    }
    if (cJSON_IsNumber(value)) return number_compile_literal(c, value);
    if (cJSON_IsNull(value)) return compile_keyword_literal(c, "null", "None", form);
    if (cJSON_IsTrue(value)) return compile_keyword_literal(c, "true", "True", form);
    if (cJSON_IsFalse(value)) return compile_keyword_literal(c, "false", "False", form);
    size_t base = p->operand_stack.n;
    bool is_object = cJSON_IsObject(value);
    expr_push(p, expr_text(p, is_object ? "{" : "["));
    for (const cJSON *item = value->child; item; item = item->next) {
        expr_push(p, item == value->child ? c->whitespace : compile_comma(c));
        if (is_object) expr_push(p, SEQ(p, compile_key(c, item->string), compile_colon(c)));
        expr_push(p, compile_literal(c, item, FORM_JSON));
    }
    expr_push(p, SEQ(p, c->whitespace, expr_text(p, is_object ? "}" : "]")));
    return expr_join(p, KIND_SEQUENCE, base);
}

/* Compiles the const and enum values that have one of *types, and narrows *types to their types.
 * Returns EXPR_ANYTHING if neither keyword is present. */
static expr compile_enum(compiler *c, const conjunction *all, unsigned *types, value_form form) {
    expr_pool *p = c->pool;
    expr enum_values = EXPR_ANYTHING;
    for (size_t i = 0; i < 2 * all->n; i++) {
        const schema *s = all->clauses[i / 2].schema;
        const cJSON *keyword = i % 2 ? s->enumeration : s->constant;
        if (!keyword) continue;
        if (form == FORM_XML_OBJECT) {
            compiler_fail(c, "\"%s\" cannot be enforced on a tool's whole arguments",
                          keyword->string);
        }
        expr values = EXPR_NOTHING;
        unsigned seen = 0;
        for (const cJSON *value = i % 2 ? keyword->child : keyword; value;
             value = i % 2 ? value->next : nullptr) {
            pool_charge_work(p, 1);
            seen |= schema_get_value_type(value);
            if (!(*types & schema_get_value_type(value))) continue;
            values = expr_merge(p, values, compile_literal(c, value, form));
        }
        *types &= seen;
        enum_values = AND(p, enum_values, values);
    }
    return enum_values;
}

static expr compile_types(compiler *c, const conjunction *all, value_form form) {
    expr_pool *p = c->pool;
    unsigned types = conjunction_get_types(all), constrained = 0;
    if (form == FORM_OBJECT || form == FORM_XML_OBJECT) types &= TYPE_OBJECT;
    if (form == FORM_KEY) types &= TYPE_STRING;
    for (size_t i = 0; i < all->n; i++) constrained |= all->clauses[i].schema->constrained;
    expr enum_values = compile_enum(c, all, &types, form);
    if (enum_values != EXPR_ANYTHING && !(types & constrained)) return enum_values;

    size_t base = p->operand_stack.n;
    if (types & TYPE_NULL) expr_push(p, compile_keyword_literal(c, "null", "None", form));
    if (types & TYPE_BOOLEAN) expr_push(p, compile_keyword_literal(c, "true", "True", form));
    if (types & TYPE_BOOLEAN) expr_push(p, compile_keyword_literal(c, "false", "False", form));
    if (types & (TYPE_INTEGER | TYPE_FRACTION)) {
        expr_push(p, compile_number(c, all, !(types & TYPE_FRACTION)));
    }
    if (types & TYPE_STRING) expr_push(p, compile_string(c, all, form));
    if (types & TYPE_ARRAY) expr_push(p, compile_array(c, all));
    if (types & TYPE_OBJECT) expr_push(p, compile_object(c, all, form == FORM_XML_OBJECT));
    return AND(p, enum_values, expr_join(p, KIND_OR, base));
}

static expr compile_branches(compiler *c, const conjunction *all, value_form form) {
    for (size_t i = 0; i < all->n; i++) {
        const schema *s = all->clauses[i].schema;
        uintptr_t decided_count = MAX(all->clauses[i].decided_count, !s->any_of);
        const cJSON *branches = decided_count == 0   ? s->any_of
                                : decided_count == 1 ? s->one_of
                                                     : nullptr;
        if (!branches) continue;
        size_t base = c->pool->operand_stack.n;
        for (const cJSON *chosen = branches->child; chosen; chosen = chosen->next) {
            conjunction branch = *all;
            branch.clauses[i].decided_count = decided_count + 1;
            conjunction_add(c, &branch, chosen);
            if (branches == s->one_of) one_of_make_disjoint(c, branches, chosen, &branch);
            expr_push(c->pool, compile_value(c, &branch, form));
        }
        return expr_join(c->pool, KIND_OR, base);
    }
    return compile_types(c, all, form);
}

typedef struct {
    bool is_started;
    expr value; /* 0 until compiled */
    expr rule;  /* forward reference to `value`, if it is recursive */
} memo_entry;

constexpr int FORM_COUNT = FORM_KEY + 1;

expr compile_value(compiler *c, const conjunction *all, value_form form) {
    void **cached =
        hash_table_find_or_insert(c, &c->values, all->clauses, all->n * sizeof *all->clauses);
    if (!*cached) *cached = compiler_alloc(c, FORM_COUNT, sizeof(memo_entry));
    memo_entry *m = (memo_entry *)*cached + form;
    if (m->value) return m->value;
    if (m->is_started) return m->rule ? m->rule : (m->rule = expr_rule(c->pool));
    m->is_started = true;
    compiler_enter(c);
    m->value = compile_branches(c, all, form);
    c->depth--;
    if (m->rule) expr_define_rule(c->pool, m->rule, m->value);
    return m->value;
}
