/* config_keys.h: decides which keys of a config are accepted, refused or ignored.
 *
 * A key list names the keys that transformers, vLLM, SGLang or llama.cpp reads for a model type.
 * Each entry is followed by a space, and the first entry for a key applies:
 *   key       gallop implements every value, or no value affects the logits
 *   key=a|b   gallop implements only these values; false and true also match 0 and 1
 *   key=      gallop implements no value
 * null, [] and {} are equivalent to an absent key. */
#pragma once
#include "base/json.h"

/* Comma-separated names for the log; ends in "..." if they do not all fit. */
typedef struct {
    char text[768];
} ignored_keys;

/* Fails if the entry of `keys` for `name` excludes the value of `item`. */
bool config_keys_check_value(const char *keys, const char *name, const cJSON *item, error_msg *err);
/* Checks the value of each member of `object`. A member that is not in `keys` is appended to
 * `ignored`, or is an error if `ignored` is nullptr. */
bool config_keys_check(const cJSON *object, const char *keys, ignored_keys *ignored,
                       error_msg *err);
/* Whether `keys` has an entry of any form for `name`. */
bool config_keys_has_entry(const char *keys, const char *name);
