/* schema.h: JSON Schema. With $ref and allOf a value must satisfy several schemas, so the unit
 * of compilation is a conjunction; anyOf and oneOf expand it into one conjunction per branch. */
#pragma once
#include "text/grammar/compiler.h"

typedef enum {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_INTEGER = 4,
    TYPE_FRACTION = 8, /* non-integer numbers */
    TYPE_STRING = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_ANY = 127,
} json_type;

/* The enforced keywords of one schema; nullptr where absent. */
typedef struct {
    const cJSON *ref, *all_of, *any_of, *one_of, *type, *nullable, *negated, *constant,
        *enumeration;
    const cJSON *minimum, *maximum, *exclusive_minimum, *exclusive_maximum, *multiple_of;
    const cJSON *min_length, *max_length, *pattern, *format;
    const cJSON *items, *prefix_items, *additional_items, *min_items, *max_items, *unique_items;
    const cJSON *properties, *required, *additional_properties, *pattern_properties;
    const cJSON *property_names, *min_properties, *max_properties;
    unsigned types;
    unsigned constrained; /* the types restricted by keywords other than const and enum */
} schema;

typedef struct {
    const schema *schema;
    /* how many of anyOf and oneOf, in that order, have a branch selected */
    uintptr_t decided_count;
} clause;

constexpr int MAX_CLAUSES = 32;
typedef struct {
    size_t n;
    clause clauses[MAX_CLAUSES];
} conjunction;

typedef enum {
    FORM_JSON,
    FORM_OBJECT,     /* JSON, and only an object: a tool's arguments */
    FORM_XML_VALUE,  /* a string is raw; anything else is JSON */
    FORM_XML_OBJECT, /* only an object, as <parameter> tags */
    FORM_KEY,        /* JSON, and only a string, in its canonical (shortest) encoding */
} value_form;

/* schema.c */
void conjunction_add(compiler *c, conjunction *all, const cJSON *json); /* nullptr adds nothing. */
unsigned conjunction_get_types(const conjunction *all);
unsigned schema_get_value_type(const cJSON *value);
uint32_t schema_get_count(const cJSON *keyword, uint32_t default_value);

/* one_of.c: `branch` contains `chosen`, an element of `branches`. Adds the constraints that make
 * it disjoint from the other branches. Fails if disjointness cannot be proved. */
void one_of_make_disjoint(compiler *c, const cJSON *branches, const cJSON *chosen,
                          conjunction *branch);

/* values.c */
expr compile_value(compiler *c, const conjunction *all, value_form form);
expr compile_comma(compiler *c); /* The comma and colon include trailing whitespace. */
expr compile_colon(compiler *c);
expr compile_key(compiler *c, const char *name); /* Quoted. */
/* objects.c */
expr compile_object(compiler *c, const conjunction *all, bool is_xml);
