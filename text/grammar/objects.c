/* Compiles objects: the named properties in schema order, then any additional properties. */
#include "text/grammar/schema.h"

typedef struct property {
    const char *name;
    bool is_required;
    struct property *previous;
    const cJSON *declared[]; /* its schema in each clause of the conjunction, or nullptr */
} property;

typedef struct {
    compiler *c;
    const conjunction *all;
    bool is_xml;
    hash_table by_name;
    property *last;
    uint32_t named_count, required_count;
    expr keys; /* the keys that propertyNames allows */
    /* The single entry of patternProperties, and the index of its clause in `all`. */
    const cJSON *pattern_property;
    size_t pattern_clause_index;
} object_builder;

static property *find_or_add_property(object_builder *o, const char *name) {
    void **cached = hash_table_find_or_insert(o->c, &o->by_name, name, strlen(name));
    if (*cached) return *cached;
    property *added = compiler_alloc(o->c, 1, sizeof *added + o->all->n * sizeof(cJSON *));
    added->name = name;
    added->previous = o->last;
    o->named_count++;
    return *cached = o->last = added;
}

static void collect_properties(object_builder *o) {
    const cJSON *item;
    conjunction names = {};
    for (size_t i = 0; i < o->all->n; i++) {
        const schema *s = o->all->clauses[i].schema;
        cJSON_ArrayForEach (item, s->properties)
            find_or_add_property(o, item->string)->declared[i] = item;
        conjunction_add(o->c, &names, s->property_names);
    }
    for (size_t i = 0; i < o->all->n; i++) {
        cJSON_ArrayForEach (item, o->all->clauses[i].schema->required) {
            if (!cJSON_IsString(item))
                compiler_fail(o->c, "\"required\" must be an array of strings");
            property *named = find_or_add_property(o, item->valuestring);
            o->required_count += !named->is_required;
            named->is_required = true;
        }
    }
    for (size_t i = 0; i < o->all->n; i++) {
        cJSON_ArrayForEach (item, o->all->clauses[i].schema->pattern_properties) {
            if (o->pattern_property || o->named_count || o->is_xml) {
                compiler_fail(o->c, "\"patternProperties\" can be enforced only with one pattern "
                                    "and no named properties");
            }
            o->pattern_property = item;
            o->pattern_clause_index = i;
        }
    }
    o->keys = names.n ? compile_value(o->c, &names, FORM_KEY) : EXPR_ANYTHING;
    if (names.n && o->is_xml) {
        compiler_fail(o->c, "\"propertyNames\" cannot be enforced on a tool's whole arguments");
    }
}

/* `named` is nullptr for additional properties. */
static expr compile_member(object_builder *o, const property *named, expr key) {
    compiler *c = o->c;
    expr_pool *p = c->pool;
    const char *outer = c->error_location;
    if (named) c->error_location = named->name;
    conjunction all = {};
    for (size_t i = 0; i < o->all->n; i++) {
        const cJSON *declared = named                          ? named->declared[i]
                                : i == o->pattern_clause_index ? o->pattern_property
                                                               : nullptr;
        conjunction_add(c, &all,
                        declared ? declared : o->all->clauses[i].schema->additional_properties);
    }
    expr value = compile_value(c, &all, o->is_xml ? FORM_XML_VALUE : FORM_JSON);
    c->error_location = outer;
    if (!o->is_xml) return SEQ(p, AND(p, key, o->keys), compile_colon(c), value);
    return SEQ(p, expr_text(p, "<parameter="), key, expr_text(p, ">\n"), value,
               expr_text(p, "\n</parameter>\n"));
}

static expr compile_named_key(object_builder *o, const char *name) {
    if (!o->is_xml) return compile_key(o->c, name);
    if (strchr(name, '>'))
        compiler_fail(
            o->c, "this model's XML tool call format does not allow > in the parameter name %.100s",
            name);
    return expr_text(o->c->pool, name);
}

/* If a schema lists properties, additional ones are allowed only when it says so explicitly. */
static bool allows_additional_properties(const object_builder *o) {
    bool lists_properties = false;
    for (size_t i = 0; i < o->all->n; i++) {
        const schema *s = o->all->clauses[i].schema;
        if (s->additional_properties || o->pattern_property) return true;
        lists_properties |= s->properties != nullptr;
    }
    return !lists_properties;
}

static expr compile_additional_keys(object_builder *o) {
    compiler *c = o->c;
    expr_pool *p = c->pool;
    string_encoding encoding = o->is_xml ? ENCODING_RAW : ENCODING_JSON;
    expr names = EXPR_NOTHING;
    for (const property *named = o->last; named; named = named->previous) {
        names = expr_merge(p, names, characters_compile_text(c, named->name, encoding));
    }
    expr key = expr_not(p, names);
    if (o->pattern_property)
        key = AND(p, key, regex_compile(c, o->pattern_property->string, encoding));
    key = AND(p, key, expr_repeat(p, c->any_char[encoding], 0, UNBOUNDED));
    return o->is_xml ? AND(p, key, regex_compile(c, "^[\\w.-]+$", encoding))
                     : string_add_delimiters(c, key, encoding);
}

expr compile_object(compiler *c, const conjunction *all, bool is_xml) {
    expr_pool *p = c->pool;
    object_builder o = {c, all, is_xml};
    collect_properties(&o);
    uint32_t min = 0, max = UNBOUNDED;
    for (size_t i = 0; i < all->n; i++) {
        min = MAX(min, schema_get_count(all->clauses[i].schema->min_properties, 0));
        max = MIN(max, schema_get_count(all->clauses[i].schema->max_properties, UNBOUNDED));
    }
    if (min > MAX(o.required_count, 1)) { /* Duplicate keys cannot be prevented. */
        compiler_fail(c, "\"minProperties\" cannot be enforced above 1 or the number required");
    }
    if (max < o.named_count) {
        compiler_fail(c, "\"maxProperties\" cannot be enforced below the number of properties");
    }
    uint32_t max_additional_count = max == UNBOUNDED ? max : max - o.named_count;
    expr additional = max_additional_count && allows_additional_properties(&o)
                          ? compile_member(&o, nullptr, compile_additional_keys(&o))
                          : EXPR_NOTHING;
    expr comma = is_xml ? EXPR_EMPTY : compile_comma(c),
         next_additional = SEQ(p, comma, additional);

    /* Built from the last property backwards: `members` matches one or more members starting at
     * the current property or later, and `rest` matches what may follow the preceding member. */
    expr rest = expr_repeat(p, next_additional, 0, max_additional_count);
    expr members = SEQ(p, additional,
                       expr_repeat(p, next_additional, 0,
                                   max_additional_count - (max_additional_count != UNBOUNDED)));
    bool may_end = true;
    for (const property *named = o.last; named; named = named->previous) {
        expr from_here =
            SEQ(p, compile_member(&o, named, compile_named_key(&o, named->name)), rest);
        members = named->is_required ? from_here : expr_merge(p, members, from_here);
        may_end &= !named->is_required;
        rest = OR(p, SEQ(p, comma, members), may_end ? EXPR_EMPTY : EXPR_NOTHING);
    }
    if (!is_xml) members = SEQ(p, members, c->whitespace);
    if (!min && !o.required_count) members = OPTIONAL(p, members);
    return is_xml ? members : SEQ(p, expr_text(p, "{"), c->whitespace, members, expr_text(p, "}"));
}
