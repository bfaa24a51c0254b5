/* Parses schemas, and rejects every keyword that cannot be enforced. */
#include "text/grammar/schema.h"

#include <ctype.h>
#include <math.h>

constexpr int BOOLEAN = cJSON_True | cJSON_False;
constexpr int SCHEMA = cJSON_Object | BOOLEAN;
constexpr int COUNT = 1 << 16; /* a non-negative integer; extends the cJSON type bits */
constexpr int NUMBERS = TYPE_INTEGER | TYPE_FRACTION;
#define AT(field) offsetof(schema, field)

static const struct {
    const char *name;
    size_t offset;
    int accepted_types;         /* cJSON types */
    unsigned constrained_types; /* json_type bits */
} KEYWORDS[] = {
    {"type", AT(type), cJSON_String | cJSON_Array},
    {"$ref", AT(ref), cJSON_String},
    {"allOf", AT(all_of), cJSON_Array},
    {"anyOf", AT(any_of), cJSON_Array},
    {"oneOf", AT(one_of), cJSON_Array},
    {"not", AT(negated), SCHEMA},
    {"nullable", AT(nullable), BOOLEAN},
    {"const", AT(constant), 0xff},
    {"enum", AT(enumeration), cJSON_Array},
    {"minimum", AT(minimum), cJSON_Number, NUMBERS},
    {"maximum", AT(maximum), cJSON_Number, NUMBERS},
    {"exclusiveMinimum", AT(exclusive_minimum), cJSON_Number | BOOLEAN, NUMBERS},
    {"exclusiveMaximum", AT(exclusive_maximum), cJSON_Number | BOOLEAN, NUMBERS},
    {"multipleOf", AT(multiple_of), cJSON_Number, NUMBERS},
    {"minLength", AT(min_length), COUNT, TYPE_STRING},
    {"maxLength", AT(max_length), COUNT, TYPE_STRING},
    {"pattern", AT(pattern), cJSON_String, TYPE_STRING},
    {"format", AT(format), cJSON_String, TYPE_STRING},
    {"items", AT(items), SCHEMA | cJSON_Array, TYPE_ARRAY},
    {"prefixItems", AT(prefix_items), cJSON_Array, TYPE_ARRAY},
    {"additionalItems", AT(additional_items), SCHEMA, TYPE_ARRAY},
    {"minItems", AT(min_items), COUNT, TYPE_ARRAY},
    {"maxItems", AT(max_items), COUNT, TYPE_ARRAY},
    {"uniqueItems", AT(unique_items), BOOLEAN, TYPE_ARRAY},
    {"properties", AT(properties), cJSON_Object, TYPE_OBJECT},
    {"required", AT(required), cJSON_Array, TYPE_OBJECT},
    {"additionalProperties", AT(additional_properties), SCHEMA, TYPE_OBJECT},
    {"patternProperties", AT(pattern_properties), cJSON_Object, TYPE_OBJECT},
    {"propertyNames", AT(property_names), SCHEMA, TYPE_OBJECT},
    {"minProperties", AT(min_properties), COUNT, TYPE_OBJECT},
    {"maxProperties", AT(max_properties), COUNT, TYPE_OBJECT},
};

/* Whether `name` is an annotation keyword, which does not affect validation. */
static bool is_annotation(const char *name) {
    static const char *const NAMES[] = {"title",
                                        "description",
                                        "default",
                                        "examples",
                                        "example",
                                        "$schema",
                                        "$id",
                                        "id",
                                        "$comment",
                                        "$defs",
                                        "definitions",
                                        "deprecated",
                                        "readOnly",
                                        "writeOnly",
                                        "discriminator",
                                        "contentEncoding",
                                        "contentMediaType",
                                        "contentSchema",
                                        "enumNames",
                                        "markdownDescription"};
    for (size_t i = 0; i < COUNT_OF(NAMES); i++) {
        if (strcmp(name, NAMES[i]) == 0) return true;
    }
    return strncmp(name, "x-", 2) == 0;
}

static void read_keyword(compiler *c, schema *s, const cJSON *member) {
    pool_charge_work(c->pool, 16);
    for (size_t i = 0; i < COUNT_OF(KEYWORDS); i++) {
        if (strcmp(member->string, KEYWORDS[i].name) != 0) continue;
        double number = cJSON_GetNumberValue(member);
        int type = (member->type & 0xff) | (number >= 0 && number == floor(number) ? COUNT : 0);
        if (type & KEYWORDS[i].accepted_types) {
            *(const cJSON **)((char *)s + KEYWORDS[i].offset) = member;
            s->constrained |= KEYWORDS[i].constrained_types;
        } else if (!cJSON_IsNull(member)) {
            compiler_fail(c, "\"%s\" has a value of the wrong type", member->string);
        }
        return;
    }
    if (!is_annotation(member->string) && !cJSON_IsNull(member)) {
        compiler_fail(c, "the keyword \"%.100s\" cannot be enforced", member->string);
    }
}

static unsigned parse_type_name(compiler *c, const cJSON *name) {
    static const struct {
        const char *name;
        unsigned types;
    } TYPES[] = {{"null", TYPE_NULL},    {"boolean", TYPE_BOOLEAN}, {"integer", TYPE_INTEGER},
                 {"number", NUMBERS},    {"string", TYPE_STRING},   {"array", TYPE_ARRAY},
                 {"object", TYPE_OBJECT}};
    const char *text = cJSON_IsString(name) ? name->valuestring : "";
    for (size_t i = 0; i < COUNT_OF(TYPES); i++) {
        if (strcmp(text, TYPES[i].name) == 0) return TYPES[i].types;
    }
    compiler_fail(c, "\"type\" cannot be \"%.100s\"", text);
}

static unsigned get_allowed_types(compiler *c, const schema *s) {
    if (s->negated && s->negated->child) {
        compiler_fail(c, "the keyword \"not\" cannot be enforced, except as \"not\": {}");
    }
    if (s->negated && !cJSON_IsFalse(s->negated)) return 0;
    if (!s->type) return TYPE_ANY;
    unsigned types = cJSON_IsString(s->type) ? parse_type_name(c, s->type) : 0;
    for (const cJSON *name = s->type->child; name; name = name->next)
        types |= parse_type_name(c, name);
    return types | (cJSON_IsTrue(s->nullable) ? TYPE_NULL : 0);
}

static const schema *read_schema(compiler *c, const cJSON *json) {
    void **cached = hash_table_find_or_insert(c, &c->schemas, &json, sizeof json);
    if (*cached) return *cached;
    if (!(json->type & SCHEMA)) compiler_fail(c, "a schema must be an object or a boolean");
    schema *s = *cached = compiler_alloc(c, 1, sizeof *s);
    for (const cJSON *member = json->child; member; member = member->next) {
        read_keyword(c, s, member);
    }
    s->types = cJSON_IsFalse(json) ? 0 : get_allowed_types(c, s);
    return s;
}

/* Decodes one segment of a JSON pointer in a URI fragment into `name`. Returns the segment's
 * end. */
static const char *decode_pointer_segment(const char *at, char *name) {
    for (; *at && *at != '/'; at++) {
        if (at[0] == '~' && (at[1] == '0' || at[1] == '1')) {
            *name++ = *++at == '0' ? '~' : '/';
        } else if (at[0] == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            *name++ = (char)strtol((char[]){at[1], at[2], '\0'}, nullptr, 16);
            at += 2;
        } else {
            *name++ = *at;
        }
    }
    *name = '\0';
    return at;
}

static const cJSON *find_child(compiler *c, const cJSON *parent, const char *name) {
    char *end;
    long index = strtol(name, &end, 10);
    const cJSON *found = nullptr;
    for (const cJSON *child = parent->child; child; child = child->next, index -= index >= 0) {
        pool_charge_work(c->pool, 1);
        if (cJSON_IsObject(parent) ? strcmp(child->string, name) == 0 : !index && *name && !*end) {
            found = child;
        }
    }
    return found;
}

static const cJSON *resolve_ref(compiler *c, const char *ref) {
    void **cached = hash_table_find_or_insert(c, &c->refs, ref, strlen(ref));
    if (*cached) return *cached;
    const cJSON *target = ref[0] == '#' && (!ref[1] || ref[1] == '/') ? c->document : nullptr;
    char *name = compiler_alloc(c, strlen(ref) + 1, 1);
    for (const char *at = ref + 1; target && *at;) {
        at = decode_pointer_segment(at + 1, name);
        target = find_child(c, target, name);
    }
    if (!target) compiler_fail(c, "\"$ref\" %.200s cannot be resolved in this schema", ref);
    *cached = (void *)target;
    return target;
}

void conjunction_add(compiler *c, conjunction *all, const cJSON *json) {
    if (!json) return;
    const schema *s = read_schema(c, json);
    for (size_t i = 0; i < all->n; i++) {
        if (all->clauses[i].schema == s) return;
    }
    compiler_enter(c);
    /* Omit a schema that has only $ref or allOf, so that all references to one schema share a
     * memoized result. */
    if (s->types != TYPE_ANY || s->constrained || s->constant || s->enumeration || s->any_of ||
        s->one_of) {
        if (all->n == MAX_CLAUSES) {
            compiler_fail(c, "more than %d schemas apply to one value", MAX_CLAUSES);
        }
        all->clauses[all->n++] = (clause){s};
    }
    if (s->ref) conjunction_add(c, all, resolve_ref(c, s->ref->valuestring));
    const cJSON *subschema;
    cJSON_ArrayForEach (subschema, s->all_of) conjunction_add(c, all, subschema);
    c->depth--;
}

unsigned conjunction_get_types(const conjunction *all) {
    unsigned types = TYPE_ANY;
    for (size_t i = 0; i < all->n; i++) types &= all->clauses[i].schema->types;
    return types;
}

unsigned schema_get_value_type(const cJSON *value) {
    if (cJSON_IsNumber(value)) {
        return value->valuedouble == floor(value->valuedouble) ? TYPE_INTEGER : TYPE_FRACTION;
    }
    return cJSON_IsString(value)   ? TYPE_STRING
           : cJSON_IsArray(value)  ? TYPE_ARRAY
           : cJSON_IsObject(value) ? TYPE_OBJECT
           : cJSON_IsBool(value)   ? TYPE_BOOLEAN
                                   : TYPE_NULL;
}

uint32_t schema_get_count(const cJSON *keyword, uint32_t default_value) {
    return keyword ? (uint32_t)MIN(keyword->valuedouble, INT32_MAX) : default_value;
}
