/* oneOf is equivalent to anyOf if the branches are disjoint. They are provably disjoint if they
 * differ in type, in their constants, or in a discriminator property, which is then made
 * required. */
#include "text/grammar/schema.h"

static const schema *find_enum_schema(const conjunction *all) {
    for (size_t i = 0; i < all->n; i++) {
        const schema *s = all->clauses[i].schema;
        if (s->constant || s->enumeration) return s;
    }
    return nullptr;
}

static const cJSON *get_next_enum_value(const schema *s, const cJSON *previous) {
    if (s->constant) return previous ? nullptr : s->constant;
    return previous ? previous->next : s->enumeration->child;
}

/* A superset of the types of the values that `all` allows. */
static unsigned get_possible_types(compiler *c, const conjunction *all) {
    const schema *s = find_enum_schema(all);
    unsigned types = s ? 0 : TYPE_ANY;
    for (const cJSON *value = nullptr; s && (value = get_next_enum_value(s, value));) {
        pool_charge_work(c->pool, 1);
        types |= schema_get_value_type(value);
    }
    return types & conjunction_get_types(all);
}

static bool may_overlap(compiler *c, const conjunction *a, const conjunction *b) {
    if (!(get_possible_types(c, a) & get_possible_types(c, b))) return false;
    const schema *left = find_enum_schema(a), *right = find_enum_schema(b);
    if (!left || !right) return true;
    for (const cJSON *x = nullptr; (x = get_next_enum_value(left, x));) {
        for (const cJSON *y = nullptr; (y = get_next_enum_value(right, y));) {
            pool_charge_work(c->pool, 1 + (cJSON_IsString(x) ? strlen(x->valuestring) / 64 : 0));
            bool are_containers = x->child && y->child; /* too costly to compare */
            if (are_containers || cJSON_Compare(x, y, true)) return true;
        }
    }
    return false;
}

static const cJSON *find_member(compiler *c, const cJSON *list, const char *name) {
    const cJSON *item, *found = nullptr;
    size_t work = 1 + strlen(name) / 64;
    cJSON_ArrayForEach (item, list) {
        const char *text = cJSON_IsObject(list) ? item->string : cJSON_GetStringValue(item);
        pool_charge_work(c->pool, work);
        if (text && strcmp(text, name) == 0) found = item;
    }
    return found;
}

static bool is_required(compiler *c, const conjunction *all, const char *name) {
    for (size_t i = 0; i < all->n; i++) {
        if (find_member(c, all->clauses[i].schema->required, name)) return true;
    }
    return false;
}

static void add_property(compiler *c, const conjunction *all, const char *name, conjunction *out) {
    for (size_t i = 0; i < all->n; i++) {
        const schema *s = all->clauses[i].schema;
        const cJSON *declared = find_member(c, s->properties, name);
        conjunction_add(c, out,
                        declared || s->pattern_properties ? declared : s->additional_properties);
    }
}

/* The name of a property of `branch` whose values `other` never allows, or nullptr. */
static const char *find_discriminator(compiler *c, const conjunction *branch,
                                      const conjunction *other) {
    for (size_t i = 0; i < branch->n; i++) {
        const cJSON *property;
        cJSON_ArrayForEach (property, branch->clauses[i].schema->properties) {
            if (!property->string) continue;
            pool_charge_work(c->pool, 16 + strlen(property->string) / 8);
            conjunction a = {}, b = {};
            add_property(c, branch, property->string, &a);
            add_property(c, other, property->string, &b);
            if (!may_overlap(c, &a, &b) && ((find_enum_schema(&a) && find_enum_schema(&b)) ||
                                            is_required(c, branch, property->string))) {
                return property->string;
            }
        }
    }
    return nullptr;
}

static void require_property(compiler *c, conjunction *all, const char *name) {
    void **cached = hash_table_find_or_insert(c, &c->discriminators, name, strlen(name));
    if (!*cached) {
        cJSON *nodes = *cached = compiler_alloc(c, 3, sizeof *nodes); /* {"required": [name]} */
        nodes[0] = (cJSON){.type = cJSON_Object, .child = &nodes[1]};
        nodes[1] = (cJSON){.type = cJSON_Array, .string = "required", .child = &nodes[2]};
        nodes[2] = (cJSON){.type = cJSON_String, .valuestring = (char *)name};
    }
    conjunction_add(c, all, *cached);
}

void one_of_make_disjoint(compiler *c, const cJSON *branches, const cJSON *chosen,
                          conjunction *branch) {
    for (const cJSON *json = branches->child; json; json = json->next) {
        if (json == chosen) continue;
        conjunction other = {};
        conjunction_add(c, &other, json);
        if (!may_overlap(c, branch, &other)) continue;
        bool are_objects =
            (get_possible_types(c, branch) & get_possible_types(c, &other)) == TYPE_OBJECT;
        const char *discriminator = are_objects ? find_discriminator(c, branch, &other) : nullptr;
        if (!discriminator) {
            compiler_fail(c, "\"oneOf\" cannot be enforced when a value may match two branches: "
                             "give them a constant property that differs, or use anyOf");
        }
        require_property(c, branch, discriminator);
    }
}
