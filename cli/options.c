#include "cli/options.h"

#include <math.h>
#include <stdio.h>
#include <strings.h>

#include "base/bytes.h"
#include "base/log.h"

/* Returns the index of argument[0..n) in `list`, or -1. */
static int32_t find_in_list(const char *list, char separator, const char *argument, size_t n) {
    for (int32_t index = 0;; index++) {
        const char *end = strchrnul(list, separator);
        if ((size_t)(end - list) == n && strncmp(list, argument, n) == 0) return index;
        if (!*end) return -1;
        list = end + 1;
    }
}

static bool parse_real(const option *o, const char *text, const char *terminators,
                       const char **rest, double *out) {
    char *end;
    *out = strtod(text, &end);
    *rest = end;
    return end > text && strchr(terminators, *end) && *out >= o->min && *out <= o->max;
}

static bool parse_ints(const option *o, const char *text, void *field, error_msg *err) {
    bool is_list = o->type == OPTION_INT_LIST;
    if (is_list) ((int_vec *)field)->n = 0;
    for (;; text++) {
        double value;
        if (!parse_real(o, text, is_list ? "," : "", &text, &value) || value != floor(value)) {
            return error_set(err, "must be %s from %.0f to %.0f",
                             is_list ? "a comma-separated list of integers" : "an integer", o->min,
                             o->max);
        }
        if (is_list) {
            vec_push((int_vec *)field, (int32_t)value);
        } else {
            *(int32_t *)field = (int32_t)value;
        }
        if (!*text) return true;
    }
}

/* As in vLLM, an uppercase suffix (K) is binary and a lowercase one (k) is decimal. KB is decimal
 * and KiB is binary. */
static bool parse_size(const option *o, const char *text, int64_t *out, error_msg *err) {
    static const char PREFIXES[] = "kmgtKMGT";
    char *unit;
    double value = strtod(text, &unit);
    unit += *unit == ' ';
    const char *prefix = *unit ? strchr(PREFIXES, *unit) : nullptr;
    const char *rest = unit + (prefix != nullptr);
    bool is_binary = prefix && (strcasecmp(rest, "ib") == 0 || (!*rest && prefix >= PREFIXES + 4));
    if (prefix) value *= pow(is_binary ? 1024 : 1000, (double)((prefix - PREFIXES) % 4 + 1));
    if (!(value >= 1 && value < 0x1p62) || (!is_binary && *rest && strcasecmp(rest, "b") != 0)) {
        return error_set(err, "must be a size such as 80GiB, 500MB or 1048576");
    }
    if (!*unit && value < o->min)
        return error_set(err, "needs a unit, such as %gGiB or %gMiB", value, value);
    *out = (int64_t)value;
    return true;
}

static bool store_value(const option *o, const char *text, void *field, error_msg *err) {
    switch (o->type) {
    case OPTION_FLAG: *(bool *)field = true; return true;
    case OPTION_TEXT:
        *(const char **)field = text;
        return *text || error_set(err, "must not be empty");
    case OPTION_TEXT_LIST: vec_push((text_vec *)field, text); return true;
    case OPTION_INT:
    case OPTION_INT_LIST: return parse_ints(o, text, field, err);
    case OPTION_REAL:
        return parse_real(o, text, "", &text, field) ||
               error_set(err, "must be a number from %g to %g", o->min, o->max);
    case OPTION_SIZE: return parse_size(o, text, field, err);
    case OPTION_CHOICE:
        *(int32_t *)field = find_in_list(o->value, '|', text, strlen(text));
        return *(int32_t *)field >= 0 || error_set(err, "must be one of %s", o->value);
    case OPTION_IGNORED:
        return !o->value || !o->help || find_in_list(o->value, '|', text, strlen(text)) >= 0 ||
               error_set(err, "%s", o->help);
    }
    return false;
}

static bool has_value(const option *o) {
    return o->type != OPTION_FLAG && (o->type != OPTION_IGNORED || o->value);
}

static void print_option(const option *o) {
    int name_length = (int)strcspn(o->names, " ");
    bool shows_value = has_value(o) && o->names[0] == '-';
    int width = printf("  %.*s %s", name_length, o->names, shows_value ? o->value : "");
    if (width > 31) printf("\n");
    printf("%*s%s\n", width > 31 ? 32 : 32 - width, "", o->help);
    if (o->names[name_length]) printf("%32salso%s\n", "", o->names + name_length);
}

static void print_help(const char *command, const char *summary, const option_group *groups,
                       int32_t group_count) {
    printf("Usage: gallop %s [options]\n%s\n", command, summary);
    for (int32_t i = 0; i < group_count; i++) {
        printf("\n%s:\n", groups[i].title);
        for (const option *o = groups[i].options; o->names; o++) {
            if (o->type != OPTION_IGNORED) print_option(o);
        }
    }
}

/* Finds the option named argument[0..n), or the positional option if n is 0. Underscores match
 * dashes. */
static const option *find_option(const option_group *groups, int32_t group_count,
                                 const char *argument, size_t n, const option_group **group) {
    char name[128];
    if (n >= sizeof name) return nullptr;
    for (size_t i = 0; i < n; i++) name[i] = argument[i] == '_' ? '-' : argument[i];
    for (*group = groups; *group < groups + group_count; ++*group) {
        for (const option *o = (*group)->options; o->names; o++) {
            if (n ? find_in_list(o->names, ' ', name, n) >= 0 : o->names[0] != '-') return o;
        }
    }
    return nullptr;
}

/* Parses the option at argv[*index], and advances *index past its values. */
static bool parse_option(const option_group *groups, int32_t group_count, char **argv, int *index,
                         bool *had_positional, bytes *ignored, error_msg *err) {
    int first = (*index)++;
    const char *argument = argv[first];
    bool is_named = argument[0] == '-';
    int name_length = is_named ? (int)strcspn(argument, "=") : 0;
    const option_group *group;
    const option *o = find_option(groups, group_count, argument, (size_t)name_length, &group);
    if (!o && is_named) return error_set(err, "unknown option %.*s", name_length, argument);
    if (!o || (o->names[0] != '-' && *had_positional))
        return error_set(err, "unexpected argument %s", argument);
    *had_positional |= o->names[0] != '-';
    const char *value = !is_named               ? argument
                        : argument[name_length] ? argument + name_length + 1
                                                : nullptr;
    if (value && !has_value(o)) return error_set(err, "%.*s takes no value", name_length, argument);
    if (!value && has_value(o)) {
        if (!argv[*index] || strncmp(argv[*index], "--", 2) == 0)
            return error_set(err, "%s needs a value", argument);
        value = argv[(*index)++];
    }
    if (o->type == OPTION_IGNORED) {
        bool is_list = o->value && strcmp(o->value, "...") == 0;
        while (is_list && argv[*index] && argv[*index][0] >= '0' && argv[*index][0] <= '9')
            ++*index;
        bytes_printf(ignored, " %.*s", name_length, argument);
    }
    if (!store_value(o, value ? value : "", (char *)group->values + o->offset, err)) {
        return error_prefix(err, "%.*s %s", name_length, argument, value);
    }
    for (int i = first; group->consumed_arguments && i < *index; i++)
        vec_push(group->consumed_arguments, argv[i]);
    return true;
}

parse_result options_parse(const char *summary, const option_group *groups, int32_t group_count,
                           int argc, char **argv) {
    bytes ignored = {};
    bool had_positional = false;
    parse_result result = PARSE_OK;
    error_msg err;
    for (int index = 1; index < argc && result == PARSE_OK;) {
        if (strcmp(argv[index], "--help") == 0 || strcmp(argv[index], "-h") == 0) {
            print_help(argv[0], summary, groups, group_count);
            result = PARSE_HELP_PRINTED;
        } else if (!parse_option(groups, group_count, argv, &index, &had_positional, &ignored,
                                 &err)) {
            log_error("%s (see gallop %s --help)", err.text, argv[0]);
            result = PARSE_ERROR;
        }
    }
    if (ignored.n && result == PARSE_OK)
        log_info("ignoring options that have no effect in gallop:%s", ignored.data);
    bytes_free(&ignored);
    return result;
}

/* Takes ownership of `value`. */
static void append_option(const option *o, char *value, argument_vec *out) {
    bool is_positional = o->names[0] != '-';
    const char *name = is_positional ? strchr(o->names, '-') : o->names;
    int name_length = (int)strcspn(name, " ");
    if (value && value[0] == '-') {
        vec_push(out, mem_format("%.*s=%s", name_length, name, value));
        free(value);
        return;
    }
    if (!is_positional) vec_push(out, mem_format("%.*s", name_length, name));
    if (value) vec_push(out, value);
}

static char *format_choice(const char *choices, int32_t index) {
    for (; index > 0; index--) choices = strchr(choices, '|') + 1;
    return mem_format("%.*s", (int)strcspn(choices, "|"), choices);
}

static char *format_int_list(const int_vec *list) {
    bytes text = {};
    for (size_t i = 0; i < list->n; i++) bytes_printf(&text, i ? ",%d" : "%d", list->items[i]);
    return text.data;
}

static void format_option(const option *o, const void *field, argument_vec *out) {
    const int32_t *integer = field;
    const int64_t *size = field;
    const double *real = field;
    const char *const *text = field;
    const text_vec *texts = field;
    char *value = nullptr;
    switch (o->type) {
    case OPTION_FLAG:
        if (*(const bool *)field) append_option(o, nullptr, out);
        break;
    case OPTION_TEXT_LIST:
        for (size_t i = 0; i < texts->n; i++) append_option(o, mem_strdup(texts->items[i]), out);
        break;
    case OPTION_TEXT: value = *text ? mem_strdup(*text) : nullptr; break;
    case OPTION_INT: value = *integer ? mem_format("%d", *integer) : nullptr; break;
    case OPTION_INT_LIST: value = format_int_list(field); break;
    case OPTION_REAL: value = *real != 0 ? mem_format("%.15g", *real) : nullptr; break;
    case OPTION_SIZE: value = *size ? mem_format("%ldB", (long)*size) : nullptr; break;
    case OPTION_CHOICE: value = *integer ? format_choice(o->value, *integer) : nullptr; break;
    case OPTION_IGNORED: break;
    }
    if (value) append_option(o, value, out);
}

void options_format(option_group group, argument_vec *out) {
    for (const option *o = group.options; o->names; o++)
        format_option(o, (const char *)group.values + o->offset, out);
}
