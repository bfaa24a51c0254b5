/* Python's string methods and formatting, and the filters that work on text. */
#include <stdio.h>
#include <utf8proc.h>

#include "text/jinja/builtin.h"

enum { LEFT = 1, RIGHT = 2 };

static bool should_strip(jinja_context *c, value s, size_t at, value set) {
    jinja_charge_work(c, 1);
    if (!value_is_present(set)) return rune_is_space(s.runes[at]);
    return string_find(c, value_as_string(c, set), string_slice(s, at, at + 1), 0) >= 0;
}

static value strip_string(jinja_context *c, const builtin_call *call) {
    value s = call->self;
    size_t start = 0, end = s.n;
    while (call->variant & LEFT && start < end && should_strip(c, s, start, call->arg[0])) start++;
    while (call->variant & RIGHT && start < end && should_strip(c, s, end - 1, call->arg[0])) end--;
    value stripped = string_slice(s, start, end);
    stripped.subtype = s.subtype;
    return stripped;
}

static bool has_affix(jinja_context *c, value s, value affix, int side) {
    jinja_charge_work(c, 1);
    affix = value_as_string(c, affix);
    return affix.n <= s.n && string_matches_at(c, s, side == LEFT ? 0 : s.n - affix.n, affix);
}

static value has_any_affix(jinja_context *c, const builtin_call *call) {
    value affixes = call->arg[0];
    if (affixes.kind != VALUE_LIST) affixes = list_create_pair(c, affixes, affixes);
    for (size_t i = 0; i < affixes.n; i++) {
        if (has_affix(c, call->self, affixes.items[i], call->variant)) return BOOL_VALUE(true);
    }
    return BOOL_VALUE(false);
}

static value remove_affix(jinja_context *c, const builtin_call *call) {
    value s = call->self, affix = call->arg[0];
    if (!has_affix(c, s, affix, call->variant)) return s;
    return call->variant == LEFT ? string_slice(s, affix.n, s.n)
                                 : string_slice(s, 0, s.n - affix.n);
}

static value reverse_sequence(jinja_context *c, value v) {
    return value_slice(c, v, NONE, NONE, INT_VALUE(-1));
}

/* The maximum number of splits or replacements; a missing or negative `count` means no limit. */
static uint64_t get_split_limit(jinja_context *c, value count) {
    return value_is_present(count) ? (uint64_t)value_as_integer(c, count) : UINT64_MAX;
}

static value split_on_spaces(jinja_context *c, value s, uint64_t limit) {
    value parts = EMPTY_LIST;
    jinja_charge_work(c, s.n);
    for (size_t at = 0, end;; at = end) {
        while (at < s.n && rune_is_space(s.runes[at])) at++;
        if (at == s.n) return parts;
        for (end = at; end < s.n && (parts.n == limit || !rune_is_space(s.runes[end]));) end++;
        list_push(c, &parts, string_slice(s, at, end));
    }
}

static value split_on(jinja_context *c, value s, value separator, uint64_t limit) {
    if (!value_is_present(separator)) return split_on_spaces(c, s, limit);
    if (!value_as_string(c, separator).n) jinja_fail(c, "cannot split on an empty string");
    value parts = EMPTY_LIST;
    size_t at = 0;
    for (int64_t found; parts.n < limit && (found = string_find(c, s, separator, at)) >= 0;) {
        list_push(c, &parts, string_slice(s, at, (size_t)found));
        at = (size_t)found + separator.n;
    }
    list_push(c, &parts, string_slice(s, at, s.n));
    return parts;
}

static value split_from(jinja_context *c, int side, value s, value separator, uint64_t limit) {
    if (side == LEFT) return split_on(c, s, separator, limit);
    if (value_is_present(separator)) separator = reverse_sequence(c, separator);
    value parts = reverse_sequence(c, split_on(c, reverse_sequence(c, s), separator, limit));
    for (size_t i = 0; i < parts.n; i++) parts.items[i] = reverse_sequence(c, parts.items[i]);
    return parts;
}

static value split_string(jinja_context *c, const builtin_call *call) {
    return split_from(c, call->variant, call->self, call->arg[0], get_split_limit(c, call->arg[1]));
}

static value partition_string(jinja_context *c, const builtin_call *call) {
    value parts = split_from(c, call->variant, call->self, value_as_string(c, call->arg[0]), 1);
    bool found = parts.n == 2;
    value before = found || call->variant == LEFT ? parts.items[0] : EMPTY_STRING;
    value after = found || call->variant == RIGHT ? parts.items[parts.n - 1] : EMPTY_STRING;
    value triple =
        list_create_pair(c, before, string_slice(call->self, before.n, call->self.n - after.n));
    list_push(c, &triple, after);
    return triple;
}

static value split_into_lines(jinja_context *c, value s, bool keep_ends) {
    value lines = EMPTY_LIST;
    size_t start = 0;
    jinja_charge_work(c, s.n);
    for (size_t at = 0; at < s.n; at++) {
        int32_t code_point = RUNE_CODE_POINT(s.runes[at]);
        if (!(code_point >= '\n' && code_point <= '\r') &&
            !(code_point >= 0x1c && code_point <= 0x1e) && code_point != 0x85 &&
            code_point != 0x2028 && code_point != 0x2029) {
            continue;
        }
        size_t end = at;
        at += code_point == '\r' && at + 1 < s.n && RUNE_CODE_POINT(s.runes[at + 1]) == '\n';
        list_push(c, &lines, string_slice(s, start, keep_ends ? at + 1 : end));
        start = at + 1;
    }
    if (start < s.n) list_push(c, &lines, string_slice(s, start, s.n));
    return lines;
}

static value splitlines(jinja_context *c, const builtin_call *call) {
    return split_into_lines(c, call->self, value_is_truthy(call->arg[0]));
}

static value join_with(jinja_context *c, value separator, value parts) {
    value all = EMPTY_STRING;
    jinja_charge_work(c, parts.n);
    for (size_t i = 0; i < parts.n; i++) {
        if (i) string_append(c, &all, separator);
        string_append(c, &all, value_as_string(c, parts.items[i]));
    }
    return all;
}

static value join_strings(jinja_context *c, const builtin_call *call) {
    return join_with(c, call->self, value_to_list(c, call->arg[0]));
}

static value replace_substring(jinja_context *c, const builtin_call *call) {
    value s = call->self, old = value_to_str(c, call->arg[0]), parts = EMPTY_LIST;
    uint64_t limit = get_split_limit(c, call->arg[2]);
    if (old.n) {
        parts = split_on(c, s, old, limit);
    } else { /* "" matches before each character and at the end. */
        for (size_t i = 0; i <= s.n && i < limit; i++) {
            list_push(c, &parts, string_slice(s, i ? i - 1 : 0, i));
        }
        list_push(c, &parts, string_slice(s, parts.n ? parts.n - 1 : 0, s.n));
    }
    return join_with(c, value_to_str(c, call->arg[1]), parts);
}

static value find_substring(jinja_context *c, const builtin_call *call) {
    value s = call->self, part = value_as_string(c, call->arg[0]);
    if (call->variant == RIGHT) {
        int64_t at = string_find(c, reverse_sequence(c, s), reverse_sequence(c, part), 0);
        return INT_VALUE(at < 0 ? -1 : s.n - part.n - at);
    }
    int64_t from = value_is_present(call->arg[1]) ? value_as_integer(c, call->arg[1]) : 0;
    return INT_VALUE(string_find(c, s, part, (size_t)(from < 0 ? MAX(from + s.n, 0) : from)));
}

static value count_substring(jinja_context *c, const builtin_call *call) {
    value part = value_as_string(c, call->arg[0]);
    return INT_VALUE(part.n ? split_on(c, call->self, part, UINT64_MAX).n - 1 : call->self.n + 1);
}

#define CATEGORY(name) (1 << UTF8PROC_CATEGORY_##name)
constexpr int CASED = CATEGORY(LU) | CATEGORY(LL) | CATEGORY(LT);
constexpr int LETTERS = CASED | CATEGORY(LM) | CATEGORY(LO);

static bool is_in_categories(rune r, int categories) {
    return categories >> utf8proc_category(RUNE_CODE_POINT(r)) & 1;
}

typedef enum { LOWER, UPPER, CAPITALIZE, TITLE_METHOD, TITLE_FILTER } case_mode;

static bool should_capitalize(value s, size_t at, case_mode mode) {
    if (mode == LOWER || mode == UPPER) return mode == UPPER;
    if (!at || mode == CAPITALIZE) return !at;
    rune before = s.runes[at - 1];
    if (mode == TITLE_METHOD) return !is_in_categories(before, CASED);
    return rune_is_space(before) ||
           (RUNE_CODE_POINT(before) > ' ' && RUNE_CODE_POINT(before) < 0x80 &&
            strchr("-({[<", RUNE_CODE_POINT(before)));
}

static value convert_case(jinja_context *c, value s, case_mode mode) {
    value out = EMPTY_STRING;
    for (size_t i = 0; i < s.n; i++) {
        int32_t code_point = RUNE_CODE_POINT(s.runes[i]);
        rune taint_flag = s.runes[i] & RUNE_FROM_INPUT;
        if (!should_capitalize(s, i, mode)) {
            string_push(c, &out, (rune)utf8proc_tolower(code_point) | taint_flag);
        } else if (code_point == 0xdf) {
            string_append_utf8(c, &out, "SS", 2, taint_flag);
        } else {
            string_push(c, &out, (rune)utf8proc_toupper(code_point) | taint_flag);
        }
    }
    return out;
}

value string_to_lower(jinja_context *c, value s) {
    return convert_case(c, s, LOWER);
}

static value change_case(jinja_context *c, const builtin_call *call) {
    return convert_case(c, call->self, (case_mode)call->variant);
}

/* Whether the string is non-empty and all its characters are in the Unicode categories of
 * call->variant; variant 0 selects whitespace. */
static value is_all_in_categories(jinja_context *c, const builtin_call *call) {
    value s = call->self;
    jinja_charge_work(c, s.n);
    for (size_t i = 0; i < s.n; i++) {
        bool fits =
            call->variant ? is_in_categories(s.runes[i], call->variant) : rune_is_space(s.runes[i]);
        if (!fits) return BOOL_VALUE(false);
    }
    return BOOL_VALUE(s.n);
}

static value is_cased(jinja_context *c, const builtin_call *call) {
    int seen = 0;
    jinja_charge_work(c, call->self.n);
    for (size_t i = 0; i < call->self.n; i++) {
        seen |= 1 << utf8proc_category(RUNE_CODE_POINT(call->self.runes[i]));
    }
    return BOOL_VALUE((seen & CASED) == call->variant);
}

static int32_t get_code_point(value s, size_t at) {
    return at < s.n ? RUNE_CODE_POINT(s.runes[at]) : 0;
}

/* The argument for a replacement field: {}, {0} or {name}. */
static value get_format_argument(jinja_context *c, value field, call_arguments from, size_t *next) {
    const value *named = from.named.kind == VALUE_DICT ? dict_find(c, from.named, field) : nullptr;
    if (named) return *named;
    size_t index = field.n ? (size_t)(get_code_point(field, 0) - '0') : (*next)++;
    if (field.n > 1 || (field.n && index > 9) || index >= from.positional.n) {
        jinja_fail(c, "format has no argument for {%s}", string_to_utf8(c, field));
    }
    return from.positional.items[index];
}

static value format_braces(jinja_context *c, const builtin_call *call) {
    value s = call->self, out = EMPTY_STRING;
    jinja_charge_work(c, s.n);
    for (size_t at = 0, next = 0; at < s.n; at++) {
        int32_t code_point = get_code_point(s, at);
        bool doubled =
            (code_point == '{' || code_point == '}') && get_code_point(s, at + 1) == code_point;
        if (code_point != '{' || doubled) {
            string_push(c, &out, s.runes[at]);
            at += doubled;
            continue;
        }
        size_t start = at + 1;
        while (at < s.n && get_code_point(s, at) != '}') at++;
        if (at == s.n) jinja_fail(c, "format has a { that is not closed");
        value field =
            get_format_argument(c, string_slice(s, start, at), call->raw_arguments, &next);
        string_append(c, &out, value_to_str(c, field));
    }
    return out;
}

/* Formats one conversion such as %s or %05.2f, and advances *at from the % to its type letter. */
static value format_conversion(jinja_context *c, value format, size_t *at, value argument) {
    char spec[16] = "%", text[512];
    size_t n = 1;
    int32_t letter;
    /* At most two consecutive digits, which bounds the length of the result. */
    for (int digit_count = 0; (letter = get_code_point(format, ++*at)) && letter < 'A' && n < 8;) {
        digit_count = letter >= '0' ? digit_count + (digit_count || letter > '0') : 0;
        if (!strchr("0123456789.+-", letter) || digit_count > 2) break;
        spec[n++] = (char)letter;
    }
    if (n == 1 && (letter == 's' || letter == 'r')) {
        return letter == 's' ? value_to_str(c, argument) : value_to_repr(c, argument);
    }
    size_t valid_length = 1 + strspn(spec + 1, "+-");
    valid_length += strspn(spec + valid_length, "0123456789");
    if (spec[valid_length] == '.')
        valid_length += 1 + strspn(spec + valid_length + 1, "0123456789");
    jinja_charge_work(c, sizeof text);
    if (valid_length == n && (letter == 'd' || letter == 'i')) {
        memcpy(spec + n, "lld", 4);
        snprintf(text, sizeof text, spec, (long long)value_as_integer(c, argument));
    } else if (valid_length == n && (letter == 'f' || letter == 'g' || letter == 'e')) {
        spec[n] = (char)letter;
        snprintf(text, sizeof text, spec, value_as_float(c, argument));
    } else {
        jinja_fail(c, "%% formats only %%s, %%r, %%d, %%e, %%f and %%g");
    }
    return string_create(c, text);
}

value string_format_percent(jinja_context *c, value format, value arguments) {
    const value *next = arguments.subtype == SUBTYPE_TUPLE ? arguments.items : &arguments;
    size_t remaining_count = arguments.subtype == SUBTYPE_TUPLE ? arguments.n : 1;
    value out = EMPTY_STRING;
    jinja_charge_work(c, format.n);
    for (size_t at = 0; at < format.n; at++) {
        if (get_code_point(format, at) != '%') {
            string_push(c, &out, format.runes[at]);
        } else if (get_code_point(format, at + 1) == '%') {
            string_push(c, &out, format.runes[at++]);
        } else {
            if (!remaining_count--) jinja_fail(c, "%% has too few arguments");
            string_append(c, &out, format_conversion(c, format, &at, *next++));
        }
    }
    if (remaining_count) jinja_fail(c, "%% has too many arguments");
    return out;
}

static value format_percent(jinja_context *c, const builtin_call *call) {
    value arguments = call->raw_arguments.positional;
    arguments.subtype = SUBTYPE_TUPLE;
    return string_format_percent(c, call->self, arguments);
}

static value indent_lines(jinja_context *c, const builtin_call *call) {
    value margin = value_is_present(call->arg[0]) ? call->arg[0] : INT_VALUE(4);
    if (margin.kind != VALUE_STRING) {
        margin = value_apply_operator(c, OP_MULTIPLY, string_create(c, " "), margin);
    }
    value s = call->self, out = EMPTY_STRING;
    string_push(c, &s, '\n');
    value lines = split_into_lines(c, s, false);
    for (size_t i = 0; i < lines.n; i++) {
        if (i) string_push(c, &out, '\n');
        if (i ? lines.items[i].n || value_is_truthy(call->arg[2]) : value_is_truthy(call->arg[1])) {
            string_append(c, &out, margin);
        }
        string_append(c, &out, lines.items[i]);
    }
    return out;
}

static value set_subtype(jinja_context *, const builtin_call *call) {
    value s = call->self;
    s.subtype |= (uint8_t)call->variant;
    return s;
}

static value escape_html(jinja_context *c, const builtin_call *call) {
    return value_escape_html(c, call->self);
}

const builtin JINJA_STRING_METHODS[] = {
    {"strip", strip_string, "chars", LEFT | RIGHT},
    {"lstrip", strip_string, "chars", LEFT},
    {"rstrip", strip_string, "chars", RIGHT},
    {"startswith", has_any_affix, "prefix", LEFT},
    {"endswith", has_any_affix, "suffix", RIGHT},
    {"removeprefix", remove_affix, "prefix", LEFT},
    {"removesuffix", remove_affix, "suffix", RIGHT},
    {"split", split_string, "sep maxsplit", LEFT},
    {"rsplit", split_string, "sep maxsplit", RIGHT},
    {"partition", partition_string, "sep", LEFT},
    {"rpartition", partition_string, "sep", RIGHT},
    {"splitlines", splitlines, "keepends"},
    {"join", join_strings, "iterable"},
    {"replace", replace_substring, "old new count"},
    {"find", find_substring, "sub start", LEFT},
    {"rfind", find_substring, "sub", RIGHT},
    {"count", count_substring, "sub"},
    {"lower", change_case, "", LOWER},
    {"upper", change_case, "", UPPER},
    {"capitalize", change_case, "", CAPITALIZE},
    {"title", change_case, "", TITLE_METHOD},
    {"isspace", is_all_in_categories, "", 0},
    {"isdigit", is_all_in_categories, "", CATEGORY(ND)},
    {"isalpha", is_all_in_categories, "", LETTERS},
    {"isalnum", is_all_in_categories, "", LETTERS | CATEGORY(ND) | CATEGORY(NL) | CATEGORY(NO)},
    {"islower", is_cased, "", CATEGORY(LL)},
    {"isupper", is_cased, "", CATEGORY(LU)},
    {"format", format_braces, "*"},
    {},
};

/* These filters receive str() of their operand. */
const builtin JINJA_STRING_FILTERS[] = {
    {"trim", strip_string, "chars", LEFT | RIGHT},
    {"string", set_subtype, "", SUBTYPE_PLAIN},
    {"safe", set_subtype, "", SUBTYPE_MARKUP},
    {"escape", escape_html, ""},
    {"e", escape_html, ""},
    {"lower", change_case, "", LOWER},
    {"upper", change_case, "", UPPER},
    {"capitalize", change_case, "", CAPITALIZE},
    {"title", change_case, "", TITLE_FILTER},
    {"replace", replace_substring, "old new count"},
    {"indent", indent_lines, "width first blank"},
    {"format", format_percent, "*"},
    {},
};
