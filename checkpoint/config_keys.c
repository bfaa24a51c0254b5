#include "checkpoint/config_keys.h"

#include <stdio.h>

#include "base/mem.h"

/* Returns the '=' or space after `name` in its entry, or nullptr. */
static const char *find_entry(const char *keys, const char *name) {
    size_t length = strlen(name);
    for (const char *entry = keys; *entry; entry += strcspn(entry, " ") + 1) {
        if (strcspn(entry, "= ") == length && strncmp(entry, name, length) == 0)
            return entry + length;
    }
    return nullptr;
}

bool config_keys_has_entry(const char *keys, const char *name) {
    return find_entry(keys, name);
}

static bool is_unset(const cJSON *item) {
    return cJSON_IsNull(item) || ((cJSON_IsArray(item) || cJSON_IsObject(item)) && !item->child);
}

static bool matches_value(const cJSON *item, const char *value, size_t length) {
    if (cJSON_IsString(item))
        return strlen(item->valuestring) == length &&
               strncmp(item->valuestring, value, length) == 0;
    if (!cJSON_IsNumber(item) && !cJSON_IsBool(item)) return false;
    double actual = cJSON_IsBool(item) ? cJSON_IsTrue(item) : item->valuedouble;
    if (strncmp(value, "true", length) == 0) return actual == 1;
    if (strncmp(value, "false", length) == 0) return actual == 0;
    char *end;
    return strtod(value, &end) == actual && end == value + length;
}

bool config_keys_check_value(const char *keys, const char *name, const cJSON *item,
                             error_msg *err) {
    const char *entry = find_entry(keys, name);
    if (!entry || *entry != '=' || is_unset(item)) return true;
    bytes supported = {};
    bool is_supported = false;
    for (const char *value = entry + 1; *value != ' ' && !is_supported;) {
        size_t length = strcspn(value, "| ");
        is_supported = matches_value(item, value, length);
        bytes_printf(&supported, "%s%.*s", supported.n ? " or " : "", (int)length, value);
        value += length + (value[length] == '|');
    }
    if (!is_supported && supported.n) {
        char *actual = cJSON_PrintUnformatted(item);
        error_format(err, "%s is %.100s; gallop implements only %s", item->string, actual,
                     supported.data);
        free(actual);
    } else if (!is_supported) {
        error_format(err, "%s is set; gallop does not implement it", item->string);
    }
    bytes_free(&supported);
    return is_supported;
}

static void append_ignored_key(ignored_keys *ignored, const char *parent, const char *name) {
    size_t length = strlen(ignored->text), capacity = sizeof ignored->text - length;
    int appended = snprintf(ignored->text + length, capacity, "%s%s%s%s", length ? ", " : "",
                            parent ? parent : "", parent ? "." : "", name);
    if ((size_t)appended >= capacity) memcpy(ignored->text + sizeof ignored->text - 4, "...", 4);
}

bool config_keys_check(const cJSON *object, const char *keys, ignored_keys *ignored,
                       error_msg *err) {
    if (!object) return true;
    if (!cJSON_IsObject(object)) return error_set(err, "%s must be an object", object->string);
    const cJSON *item;
    cJSON_ArrayForEach (item, object) {
        const char *name = item->string;
        /* A leading underscore marks transformers' bookkeeping, such as _name_or_path. */
        if (is_unset(item) || name[0] == '_') continue;
        if (find_entry(keys, name)) {
            const cJSON *last_duplicate = json_get(object, name);
            if (item == last_duplicate && !config_keys_check_value(keys, name, item, err))
                return false;
        } else if (ignored) {
            append_ignored_key(ignored, object->string, name);
        } else {
            return error_set(err, "%s.%s is set; gallop does not implement it", object->string,
                             name);
        }
    }
    return true;
}
