#include "text/jinja/value.h"

#include <utf8proc.h>

/* Marks the slot after a string; the low bits hold the spare capacity. */
constexpr uint32_t RUNE_SPARE_CAPACITY = 0x40000000u;
constexpr int MAX_UNINDEXED_KEYS = 8;

/* Extends *s by n > 0 runes, and returns them for the caller to fill. */
static rune *string_extend(jinja_context *c, value *s, size_t n) {
    jinja_charge_work(c, n);
    size_t spare_capacity = s->n && s->runes[s->n] & RUNE_SPARE_CAPACITY
                                ? s->runes[s->n] & (RUNE_SPARE_CAPACITY - 1)
                                : 0;
    if (spare_capacity < n) {
        jinja_charge_work(c, s->n);
        spare_capacity = n + (s->n + n) / 2 + 7;
        rune *runes = jinja_alloc(c, s->n + spare_capacity + 1, sizeof *runes);
        s->runes = s->n ? memcpy(runes, s->runes, s->n * sizeof *runes) : runes;
    }
    s->n += (uint32_t)n;
    s->runes[s->n] = RUNE_SPARE_CAPACITY | (rune)(spare_capacity - n);
    return s->runes + s->n - n;
}

void string_append(jinja_context *c, value *s, value tail) {
    if (tail.n) memcpy(string_extend(c, s, tail.n), tail.runes, tail.n * sizeof(rune));
}

void string_push(jinja_context *c, value *s, rune r) {
    *string_extend(c, s, 1) = r;
}

void string_append_utf8(jinja_context *c, value *s, const char *text, size_t n, rune taint_flag) {
    const uint8_t *in = (const uint8_t *)text;
    if (utf8_get_valid_length(text, n) < n) jinja_fail(c, "a string is not valid UTF-8");
    size_t rune_count = 0;
    for (size_t at = 0; at < n; at++) rune_count += (in[at] & 0xc0) != 0x80;
    if (!rune_count) return;
    rune *out = string_extend(c, s, rune_count);
    for (size_t at = 0; at < n;) {
        int32_t code_point = in[at];
        at += code_point < 0x80 ? 1
                                : (size_t)utf8proc_iterate(in + at, (ssize_t)(n - at), &code_point);
        *out++ = (rune)code_point | taint_flag;
    }
}

value string_create(jinja_context *c, const char *text) {
    value s = EMPTY_STRING;
    string_append_utf8(c, &s, text, strlen(text), 0);
    return s;
}

value string_slice(value s, size_t start, size_t end) {
    if (end <= start) return EMPTY_STRING;
    return (value){.kind = VALUE_STRING, .n = (uint32_t)(end - start), .runes = s.runes + start};
}

value string_freeze(jinja_context *c, value s) {
    value copy = EMPTY_STRING;
    string_append(c, &copy, s);
    if (copy.n) copy.runes[copy.n] = RUNE_SPARE_CAPACITY;
    return copy;
}

bool string_equals(value s, const char *ascii) {
    if (s.kind != VALUE_STRING) return false;
    for (size_t i = 0; i < s.n; i++) {
        if (!ascii[i] || RUNE_CODE_POINT(s.runes[i]) != ascii[i]) return false;
    }
    return !ascii[s.n];
}

static size_t get_common_prefix_length(jinja_context *c, value a, value b) {
    size_t n = 0;
    while (n < MIN(a.n, b.n) && RUNE_CODE_POINT(a.runes[n]) == RUNE_CODE_POINT(b.runes[n])) n++;
    jinja_charge_work(c, n + 1);
    return n;
}

bool string_matches_at(jinja_context *c, value s, size_t at, value substring) {
    return at <= s.n && substring.n <= s.n - at &&
           get_common_prefix_length(c, string_slice(s, at, s.n), substring) == substring.n;
}

int64_t string_find(jinja_context *c, value s, value substring, size_t from) {
    for (size_t at = from; at + substring.n <= s.n; at++) {
        if (string_matches_at(c, s, at, substring)) return (int64_t)at;
    }
    return -1;
}

const char *string_to_utf8(jinja_context *c, value s) {
    uint8_t *text = jinja_alloc(c, (size_t)s.n + 1, 4), *end = text;
    for (size_t i = 0; i < s.n; i++) end += utf8proc_encode_char(RUNE_CODE_POINT(s.runes[i]), end);
    *end = '\0';
    return (const char *)text;
}

bool rune_is_space(rune r) {
    int32_t code_point = RUNE_CODE_POINT(r);
    if (code_point < 0x85)
        return (code_point >= '\t' && code_point <= '\r') ||
               (code_point >= 0x1c && code_point <= ' ');
    utf8proc_category_t category = utf8proc_category(code_point);
    return code_point == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

void list_push(jinja_context *c, value *list, value item) {
    jinja_charge_work(c, STEP_WORK / 2);
    uint32_t n = list->n,
             spare_capacity =
                 list->items && list->items[n].kind == VALUE_SPARE_CAPACITY ? list->items[n].n : 0;
    if (!spare_capacity) {
        spare_capacity = n + 2;
        value *items = jinja_alloc(c, (size_t)n + spare_capacity + 1, sizeof *items);
        list->items = list->items ? memcpy(items, list->items, n * sizeof *items) : items;
    }
    list->items[list->n++] = item;
    list->items[list->n] = (value){.kind = VALUE_SPARE_CAPACITY, .n = spare_capacity - 1};
}

value list_create_pair(jinja_context *c, value first, value second) {
    value pair = {.kind = VALUE_LIST, .subtype = SUBTYPE_TUPLE};
    list_push(c, &pair, first);
    list_push(c, &pair, second);
    return pair;
}

value dict_create(jinja_context *c) {
    return (value){.kind = VALUE_DICT, .dict = JINJA_NEW(c, dict, EMPTY_LIST, EMPTY_LIST)};
}

static uint32_t *dict_find_slot(jinja_context *c, const dict *d, value key) {
    uint64_t hash = 0;
    if (key.kind == VALUE_STRING) {
        jinja_charge_work(c, key.n);
        for (size_t i = 0; i < key.n; i++)
            hash = hash * 0x100000001b3u + RUNE_CODE_POINT(key.runes[i]);
    } else if (value_is_number(key)) {
        double real = value_as_float(c, key) + 0.0; /* -0.0 becomes 0.0. */
        memcpy(&hash, &real, sizeof hash);
    }
    for (uint64_t at = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15u >> 32;; at++) {
        uint32_t *slot = &d->slots[at & d->mask];
        if (!*slot || value_equal(c, d->keys.items[*slot - 1], key)) return slot;
    }
}

const value *dict_find(jinja_context *c, value d, value key) {
    const value *values = d.dict->values.items;
    if (d.dict->slots) {
        uint32_t slot = *dict_find_slot(c, d.dict, key);
        return slot ? &values[slot - 1] : nullptr;
    }
    for (size_t i = 0; i < d.dict->keys.n; i++) {
        if (value_equal(c, d.dict->keys.items[i], key)) return &values[i];
    }
    return nullptr;
}

void dict_set(jinja_context *c, value d, value key, value item) {
    value *old = (value *)dict_find(c, d, key);
    if (old) {
        *old = item;
        return;
    }
    dict *t = d.dict;
    list_push(c, &t->keys, key);
    list_push(c, &t->values, item);
    if (t->keys.n <= MAX_UNINDEXED_KEYS) return;
    uint32_t first = t->keys.n - 1;
    if (2 * t->keys.n > t->mask) {
        t->mask = MAX(2 * t->mask + 1, 4 * MAX_UNINDEXED_KEYS - 1);
        size_t byte_count = ((size_t)t->mask + 1) * sizeof *t->slots;
        t->slots = memset(jinja_alloc(c, byte_count, 1), 0, byte_count);
        first = 0;
    }
    for (uint32_t i = first; i < t->keys.n; i++) *dict_find_slot(c, t, t->keys.items[i]) = i + 1;
}

static void list_clear(value *list) {
    if (list->n)
        list->items[0] = (value){VALUE_SPARE_CAPACITY, .n = list->n + list->items[list->n].n};
    list->n = 0;
}

void dict_clear(value d) {
    list_clear(&d.dict->keys);
    list_clear(&d.dict->values);
    d.dict->slots = nullptr;
    d.dict->mask = 0;
}

value dict_get_pairs(jinja_context *c, value d) {
    value pairs = EMPTY_LIST;
    for (size_t i = 0; i < d.dict->keys.n; i++) {
        list_push(c, &pairs, list_create_pair(c, d.dict->keys.items[i], d.dict->values.items[i]));
    }
    return pairs;
}

static const char *value_get_type_name(value v) {
    static const char *const NAMES[] = {"an undefined value",
                                        "none",
                                        "a boolean",
                                        "an integer",
                                        "a float",
                                        "a string",
                                        "a list",
                                        "a dict",
                                        "a namespace",
                                        "a loop",
                                        "a macro",
                                        "a function"};
    return NAMES[v.kind];
}

void value_fail_type(jinja_context *c, const char *action, value v) {
    if (v.kind == VALUE_UNDEFINED && v.subject) {
        jinja_fail(c, "'%.100s' is undefined", string_to_utf8(c, value_to_str(c, *v.subject)));
    }
    jinja_fail(c, "%s %s", action, value_get_type_name(v));
}

bool value_is_truthy(value v) {
    switch (v.kind) {
    case VALUE_UNDEFINED:
    case VALUE_NONE: return false;
    case VALUE_BOOL:
    case VALUE_INT: return v.integer;
    case VALUE_FLOAT: return v.real != 0;
    case VALUE_STRING:
    case VALUE_LIST: return v.n || v.subtype == SUBTYPE_GENERATOR;
    case VALUE_DICT: return v.dict->keys.n;
    default: return true;
    }
}

static bool containers_equal(jinja_context *c, value a, value b) {
    if (a.kind == VALUE_LIST) {
        if (a.n != b.n || (a.subtype == SUBTYPE_TUPLE) != (b.subtype == SUBTYPE_TUPLE))
            return false;
        for (size_t i = 0; i < a.n; i++) {
            if (!value_equal(c, a.items[i], b.items[i])) return false;
        }
        return true;
    }
    for (size_t i = 0; i < a.dict->keys.n; i++) {
        const value *other = dict_find(c, b, a.dict->keys.items[i]);
        if (!other || !value_equal(c, a.dict->values.items[i], *other)) return false;
    }
    return a.dict->keys.n == b.dict->keys.n;
}

bool value_equal(jinja_context *c, value a, value b) {
    jinja_charge_work(c, 2);
    if (value_is_integer(a) && value_is_integer(b)) return a.integer == b.integer;
    if (value_is_number(a) && value_is_number(b))
        return value_as_float(c, a) == value_as_float(c, b);
    if (a.kind != b.kind) return false;
    if (a.kind == VALUE_STRING) return a.n == b.n && get_common_prefix_length(c, a, b) == a.n;
    if (a.kind != VALUE_LIST && a.kind != VALUE_DICT) return a.integer == b.integer;
    jinja_enter(c);
    bool equal = containers_equal(c, a, b);
    c->depth--;
    return equal;
}

#define SIGN_OF_DIFFERENCE(a, b) (((a) > (b)) - ((a) < (b)))

int value_compare(jinja_context *c, value a, value b) {
    if (value_is_integer(a) && value_is_integer(b)) return SIGN_OF_DIFFERENCE(a.integer, b.integer);
    if (value_is_number(a)) return SIGN_OF_DIFFERENCE(value_as_float(c, a), value_as_float(c, b));
    if (a.kind != VALUE_STRING && a.kind != VALUE_LIST) value_fail_type(c, "cannot order", a);
    if (a.kind != b.kind) value_fail_type(c, "cannot order a string or list against", b);
    size_t at = 0;
    if (a.kind == VALUE_STRING) {
        at = get_common_prefix_length(c, a, b);
    } else {
        while (at < MIN(a.n, b.n) && value_equal(c, a.items[at], b.items[at])) at++;
    }
    if (at == MIN(a.n, b.n)) return SIGN_OF_DIFFERENCE(a.n, b.n);
    if (a.kind == VALUE_STRING) return RUNE_CODE_POINT(a.runes[at]) - RUNE_CODE_POINT(b.runes[at]);
    jinja_enter(c);
    int order = value_compare(c, a.items[at], b.items[at]);
    c->depth--;
    return order;
}

int64_t value_as_integer(jinja_context *c, value v) {
    if (!value_is_integer(v)) value_fail_type(c, "expected an integer, not", v);
    return v.integer;
}

double value_as_float(jinja_context *c, value v) {
    if (!value_is_number(v)) value_fail_type(c, "expected a number, not", v);
    return v.kind == VALUE_FLOAT ? v.real : (double)v.integer;
}

value value_as_string(jinja_context *c, value v) {
    if (v.kind != VALUE_STRING) value_fail_type(c, "expected a string, not", v);
    return v;
}

value value_to_list(jinja_context *c, value v) {
    if (v.kind == VALUE_DICT) return v.dict->keys;
    if (v.kind == VALUE_LIST) return (value){.kind = VALUE_LIST, .n = v.n, .items = v.items};
    if (v.kind != VALUE_STRING && v.kind != VALUE_UNDEFINED)
        value_fail_type(c, "cannot loop over", v);
    value items = EMPTY_LIST;
    for (size_t i = 0; i < v.n; i++) list_push(c, &items, string_slice(v, i, i + 1));
    return items;
}
